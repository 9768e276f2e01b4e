"""Decodes the LZ stream coding."""

from multidiff.core.language import Bytes, helper, inlined, vectorised
from multidiff.core.language.primitives import copy, local, unlikely
from multidiff.core.storage.lz import model as packets
from multidiff.core.storage.lz.model import PacketContext, code_distance, code_kind, code_length, code_literal
from multidiff.core.storage.lz.range_coder import RangeCoder, finish_range_coder, has_overrun, start_range_coder
from multidiff.core.support.arena import Arena, copy_with_padding
from multidiff.core.support.copying import copy_match
from multidiff.core.support.failures import require
from multidiff.core.support.words import decode_zigzag


@inlined
def _get_window_byte(parent: Bytes, stream: Bytes, position: int) -> int:
    """Return the byte at `position`. Negative positions address `parent`, and are zero before its start."""
    if position >= 0:
        return stream[position]
    return parent[len(parent) + position] if position >= -len(parent) else 0


@helper
def _copy_from_parent(parent: Bytes, stream: Bytes, position: int, distance: int, length: int) -> int:
    window_size, remaining = position + len(parent), len(stream) - position
    require(distance <= window_size, "LZ distance {} exceeds window size {}", distance, window_size)
    require(length <= remaining, "LZ match length {} exceeds {} remaining bytes", length, remaining)
    inherited = parent[len(parent) + position - distance :][: min(length, distance - position)]
    copy(inherited, stream[position:])
    position += len(inherited)
    return copy_match(stream, position, distance, length - len(inherited)) if length > len(inherited) else position


@vectorised
def decode_lz(stored: Bytes, parent: Bytes, stream: Bytes, scratch: Arena) -> None:
    """Decode `stored` into `stream`, whose length must be the decoded size."""
    coder, context, model = local(RangeCoder), local(PacketContext), packets.create_model(len(stream), scratch)
    start_range_coder(coder, copy_with_padding(scratch, stored))
    reps, position = packets.get_initial_reps(len(parent)), 0
    while position < len(stream):
        require(not has_overrun(coder), "LZ data is truncated at output byte {} of {}", position, len(stream))
        context.position, context.match_byte = position, _get_window_byte(parent, stream, position - reps[0])
        kind = code_kind(coder, model, context, 0)
        if kind == packets.LITERAL:
            stream[position] = code_literal(coder, model, context, 0)
            context.previous_bytes = ((context.previous_bytes & 0xFF) << 8) | stream[position]
            position += 1
        else:
            require(kind < packets.KIND_COUNT, "invalid LZ packet kind {} at byte {}", kind, position)
            length = code_length(coder, model, kind, 1)
            if kind >= packets.FIRST_REP:
                distance = reps[kind - packets.FIRST_REP]
            else:
                coded_distance = code_distance(coder, model, packets.get_distance_class(kind, length), 0)
                distance = (
                    reps[0] + decode_zigzag(coded_distance) if kind == packets.DELTA_MATCH else coded_distance + 1
                )
            if unlikely(distance > position):
                position = _copy_from_parent(parent, stream, position, distance, length)
            else:
                position = copy_match(stream, position, distance, length)
            reps = packets.update_reps(reps, kind, distance)
            context.previous_bytes = stream[position - 1] | (stream[position - 2] << 8 if position > 1 else 0)
        context.kind_history = packets.update_kind_history(context.kind_history, kind)
    finish_range_coder(coder)
