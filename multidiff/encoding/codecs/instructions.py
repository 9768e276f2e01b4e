"""Encodes a block's machine code with the instruction codec."""

import weakref
from typing import cast

import numpy as np

from multidiff.core.codecs.instructions.aligner import align_records
from multidiff.core.codecs.instructions.encoder import encode_script, extend_code_state, list_start_offsets
from multidiff.core.codecs.instructions.events import PASS_COUNT
from multidiff.core.codecs.instructions.front_ends.disassembler import (
    MAXWELL,
    Disassembler,
    disassemble_segment,
    index_instructions,
    init_disassembler,
)
from multidiff.core.codecs.instructions.inheritance import MIN_MODEL_BITS
from multidiff.core.codecs.instructions.mixed.encoder import encode_mixed_records
from multidiff.core.codecs.instructions.records import (
    LAYOUT_SIZE,
    MIXED,
    SHAPE_MASK,
    CodeState,
    InstructionRecord,
    Shape,
)
from multidiff.core.language import Words, get_dtype
from multidiff.core.language.layout import get_fields
from multidiff.core.support.arena import Arena, ScopedArena, release_arena, reset_arena
from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput, UnsupportedSegmentsError
from multidiff.encoding.write.columns import encode_varint
from multidiff.runtime.errors import Malformed

_SHAPE_DTYPE, _RECORD_DTYPE = get_dtype(Shape), get_dtype(InstructionRecord)
_FREQUENT_SHAPE_COUNT = 128
_BUFFER_BYTES_PER_BYTE, _MIN_BUFFER_SIZE = 24, 256
# Real code has far fewer shapes than instructions. A segment that exceeds these limits is treated as data.
_NEW_SHAPES_ALLOWED, _INSTRUCTIONS_PER_NEW_SHAPE = 1000, 3


class _EncoderState:
    """A block's `CodeState`, and the arena that owns its memory."""

    def __init__(self, inherited: CodeState | None, shapes: Array, records: Array, settings: tuple[int, int]) -> None:
        self._arena = Arena()
        weakref.finalize(self, release_arena, self._arena)
        self.code = extend_code_state(inherited, shapes, records, *settings, self._arena)


def encode_segments(job: CodecInput) -> CodecOutput:
    inherited: CodeState | None = job.state.code if job.state else None
    inherited_shapes = np.asarray(inherited.shapes) if inherited else np.zeros(0, _SHAPE_DTYPE)
    shapes, records = _disassemble_segments(job, inherited_shapes)
    shapes = _sort_shapes(shapes, len(inherited_shapes), records)
    settings = _select_model_settings(job, inherited, len(records))
    state = _EncoderState(inherited, shapes, records, settings)
    try:
        script = _encode_records(state.code, job)
    except Malformed:
        raise UnsupportedSegmentsError(job.segment_indexes) from None
    starts = np.empty(len(records) + 1, np.int64)
    list_start_offsets(state.code, job.segments, starts)
    job.block.instruction_starts = cast(Words, starts[:-1])
    templates = shapes["template"][np.arange(shapes["template"].shape[1]) < shapes["length"][:, None]]
    layouts = _view_as_bytes(shapes)[:, -LAYOUT_SIZE:]
    return CodecOutput(
        [templates.tobytes(), layouts.tobytes(), encode_varint(len(records)) + script, bytes(settings)], state
    )


def _select_model_settings(job: CodecInput, inherited: CodeState | None, record_count: int) -> tuple[int, int]:
    """Return the model's (kind, bits). A child block uses its parent's size, so that it inherits the trained model."""
    kind, extra_bits, max_bits = job.tuning.model
    if inherited and inherited.model_kind == kind:
        return kind, inherited.model_bits
    return kind, min(max(record_count.bit_length() + extra_bits, MIN_MODEL_BITS[kind]), max_bits)


def _encode_records(code: CodeState, job: CodecInput) -> bytes:
    buffer_size = _BUFFER_BYTES_PER_BYTE * int(job.segments["size"].sum()) + _MIN_BUFFER_SIZE
    buffer = np.empty(buffer_size * (1 if code.model_kind == MIXED else PASS_COUNT), np.uint8)
    with ScopedArena() as scratch:
        if code.model_kind == MIXED:
            return bytes(np.asarray(encode_mixed_records(code, buffer, scratch)))
        sources = np.empty(len(code.records) - code.inherited_count, np.int32)
        align_records(code, *job.tuning.search, sources, scratch)
        reset_arena(scratch)
        sizes = np.empty(PASS_COUNT, np.int64)
        script = np.asarray(encode_script(code, sources, buffer, sizes, scratch))
    *sized_streams, last_stream = map(bytes, np.split(script, sizes.cumsum()[:-1]))
    return b"".join(encode_varint(len(stream)) + stream for stream in sized_streams) + last_stream


def compute_instruction_indexes(data: Array, segment: np.void, front_end: int) -> Array:
    """Map each offset in `segment`, including its end, to the index of the instruction that starts there, or to -1."""
    indexes = np.empty(segment["size"] + 1, np.int32)
    index_instructions(data[segment["start"] :], front_end, indexes)
    return indexes


def _disassemble_segments(job: CodecInput, inherited_shapes: Array) -> tuple[Array, Array]:
    """Return the block's new shapes, in order of first occurrence, and its records."""
    disassembler, data, record_arrays = Disassembler(), job.data, []
    init_disassembler(disassembler, job.block, inherited_shapes)
    table = disassembler.table
    for segment_index, segment in zip(job.segment_indexes, job.segments, strict=True):
        front_end = MAXWELL if job.codec_contexts[segment_index] == MAXWELL else segment["kind"]
        indexes, previous_shape_count = compute_instruction_indexes(data, segment, front_end), table.count
        record_arrays.append(np.empty(indexes[-1], _RECORD_DTYPE))
        code = data[segment["start"] :]
        has_succeeded = disassemble_segment(
            disassembler, code, front_end, segment["address"], indexes, record_arrays[-1]
        )
        if (
            not has_succeeded
            or table.count - previous_shape_count > _NEW_SHAPES_ALLOWED + indexes[-1] // _INSTRUCTIONS_PER_NEW_SHAPE
        ):
            raise UnsupportedSegmentsError([segment_index])
    return np.asarray(table.shapes)[len(inherited_shapes) : table.count], np.concatenate(record_arrays)


def _view_as_bytes(shapes: Array) -> Array:
    return shapes.view(np.uint8).reshape(-1, _SHAPE_DTYPE.itemsize)


def _sort_shapes(shapes: Array, inherited_count: int, records: Array) -> Array:
    """Sort `shapes` so that frequent ones get low IDs and similar ones are adjacent. Update `records` in place."""
    shape_ids = records["header"] & SHAPE_MASK
    is_rare = np.ones(len(shapes), bool)
    counts = np.bincount(shape_ids, minlength=inherited_count + len(shapes))[inherited_count:]
    is_rare[np.argsort(-counts, kind="stable")[:_FREQUENT_SHAPE_COUNT]] = False
    sort_keys = np.roll(_view_as_bytes(shapes), -get_fields(Shape)["operation"][0], axis=1)
    order = np.lexsort([*sort_keys.T[::-1], is_rare])
    new_shape_ids = np.concatenate([np.arange(inherited_count), inherited_count + np.argsort(order)])
    records["header"] += new_shape_ids[shape_ids] - shape_ids
    return shapes[order]
