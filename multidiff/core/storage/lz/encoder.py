"""Encodes the LZ stream coding."""

from multidiff.core.language import Bytes, vectorised
from multidiff.core.language.primitives import copy, local
from multidiff.core.matching.match_tree import init_match_tree
from multidiff.core.storage.lz import model as packets
from multidiff.core.storage.lz.model import PacketContext, code_distance, code_kind, code_length, code_literal
from multidiff.core.storage.lz.parser import LzParser, parse_chunk, set_context
from multidiff.core.storage.lz.prices import refresh_prices
from multidiff.core.storage.lz.range_coder import RangeCoder, finish_range_coder, has_overrun, start_range_coder
from multidiff.core.support.arena import Arena, allocate_padded, allocate_struct
from multidiff.core.support.words import encode_zigzag

IS_ENCODING = True

_MATCHES_PER_REFRESH = 64


@vectorised
def encode_lz(stream: Bytes, parent: Bytes, scratch: Arena) -> Bytes:
    """Return the coded `stream`, or an empty span if coding would not make it smaller."""
    parser, coder, context = allocate_struct(scratch, LzParser), local(RangeCoder), local(PacketContext)
    data, model = allocate_padded(scratch, 1 + len(parent) + len(stream)), packets.create_model(len(stream), scratch)
    position = 1 + len(parent)
    reps = packets.get_initial_reps(len(parent))
    kind_history = 0
    match_count = _MATCHES_PER_REFRESH
    data[0] = 0
    copy(parent, data[1:])
    copy(stream, data[position:])
    parser.data, parser.stream_start, parser.model = data, position, model
    init_match_tree(parser.tree, data, scratch)
    start_range_coder(coder, allocate_padded(scratch, len(stream)))
    while position < len(data):
        if match_count >= _MATCHES_PER_REFRESH:
            refresh_prices(parser.prices, model)
            match_count = 0
        for packet in parse_chunk(parser, position, kind_history, reps):
            set_context(parser, context, position, kind_history, reps[0])
            kind = code_kind(coder, model, context, packet.kind)
            if kind == packets.LITERAL:
                code_literal(coder, model, context, data[position])
            else:
                code_length(coder, model, kind, packet.length)
                if kind < packets.FIRST_REP:
                    coded_distance = (
                        encode_zigzag(packet.distance - reps[0]) if kind == packets.DELTA_MATCH else packet.distance - 1
                    )
                    code_distance(coder, model, packets.get_distance_class(kind, packet.length), coded_distance)
                reps, match_count = packets.update_reps(reps, kind, packet.distance), match_count + 1
            position, kind_history = position + packet.length, packets.update_kind_history(kind_history, kind)
            if has_overrun(coder):
                return stream[:0]
    return coder.data[: finish_range_coder(coder)]
