"""Converts records back to machine code. Shapes give the position of every bit, so this needs no instruction set."""

from typing import Annotated

from multidiff.core.codecs.instructions.placement import (
    Instruction,
    PartPlacements,
    ShuffleLayers,
    apply_layers,
    apply_placements,
    compute_layers,
    compute_placements,
)
from multidiff.core.codecs.instructions.records import (
    ADDRESS,
    BRANCH,
    FIRST_VALUE,
    MAX_LENGTH,
    PAGE,
    PAGE_BITS,
    SHAPE_MASK,
    WORD_BRANCH,
    CodeState,
    InstructionRecord,
    Shape,
    get_role,
    get_value,
)
from multidiff.core.codecs.interface import Block, BlockSegment
from multidiff.core.language import (
    I32,
    U8,
    Bytes,
    Ref,
    Span,
    Struct,
    Words,
    callback,
    helper,
    inlined,
    kernel,
    kernel_for,
)
from multidiff.core.language.primitives import address_of, atomic_add, attempt, copy, fail, local, local_span, store
from multidiff.core.support.arena import Arena, allocate_span, allocate_zeros
from multidiff.core.support.failures import require
from multidiff.core.support.processor import is_x86_64_v3_supported
from multidiff.core.support.threads import run_on_threads

CHUNK_RECORD_COUNT = 1 << 15
_CHUNKS_PER_THREAD = 2
"""A thread with less work than this saves less time than its creation takes."""
_RELATIVE_KINDS = (1 << ADDRESS) | (1 << PAGE) | (1 << BRANCH) | (1 << WORD_BRANCH)


class _ShapePlan(Struct):
    index: I32
    """The shape's index in `_Assembler.layers` if it `uses_layers`, and otherwise in `_Assembler.placements`."""
    is_used: bool
    uses_layers: bool
    has_relative_value: bool


class _RecordRange(Struct):
    """A range of one segment's records, which one thread assembles."""

    segment: Ref[BlockSegment]
    records: Span[InstructionRecord]
    starts: Words
    """This span and `records` cover the whole segment, because a branch may target any of its instructions."""
    first: int
    end: int
    failure: int


class _InstructionAssembler(Struct):
    data: Bytes
    shapes: Span[Shape]
    plans: Span[_ShapePlan]
    placements: Span[PartPlacements]
    layers: Span[ShuffleLayers]
    has_avx2: bool
    chunks: Span[_RecordRange]
    claimed_count: Annotated[Words, 1]


@helper
def _plan_shapes(assembler: _InstructionAssembler, records: Span[InstructionRecord], scratch: Arena) -> None:
    """Plan only the shapes of `records`, since most of the ancestors' shapes may be unused."""
    shape_count, layers_count, placements_count = len(assembler.shapes), 0, 0
    assembler.plans = allocate_zeros(scratch, _ShapePlan, shape_count)
    assembler.placements = allocate_span(scratch, PartPlacements, shape_count)
    assembler.layers = allocate_span(scratch, ShuffleLayers, shape_count)
    for record in records:
        assembler.plans[record.header & SHAPE_MASK].is_used = True
    for shape_id, shape in enumerate(assembler.shapes):
        plan = assembler.plans[shape_id]
        if not plan.is_used:
            continue
        kinds = (1 << get_role(shape.roles, FIRST_VALUE)) | (1 << get_role(shape.roles, FIRST_VALUE + 1))
        plan.has_relative_value = kinds & _RELATIVE_KINDS != 0
        plan.uses_layers = assembler.has_avx2 and compute_layers(shape, assembler.layers[layers_count])
        if plan.uses_layers:
            plan.index, layers_count = layers_count, layers_count + 1
        else:
            compute_placements(shape, assembler.placements[placements_count])
            plan.index, placements_count = placements_count, placements_count + 1


@inlined
def _get_start(chunk: _RecordRange, index: int) -> int:
    """Return the offset of instruction `index` of the segment. The index after the last gives the segment's end."""
    return chunk.starts[index] if index < len(chunk.starts) else chunk.segment.start + chunk.segment.size


@inlined
def _adjust_value(chunk: _RecordRange, shape: Shape, index: int, slot: int) -> int:
    """Return value `slot` of record `index` as the machine code holds it."""
    kind, value = get_role(shape.roles, FIRST_VALUE + slot), get_value(chunk.records[index].values, slot)
    end = chunk.starts[index] + shape.length
    end_address = chunk.segment.address - chunk.segment.start + end
    if kind == ADDRESS:
        return value - end_address
    if kind == PAGE:
        return value - ((end_address - 1) >> PAGE_BITS)
    if kind in (BRANCH, WORD_BRANCH):
        target = index + 1 + value
        require(0 <= target <= len(chunk.records), "branch target {} is outside 0 to {}", target, len(chunk.records))
        return (_get_start(chunk, target) - end) >> (2 * (kind == WORD_BRANCH))
    return value


@inlined
def _write_instructions(assembler: _InstructionAssembler, chunk: _RecordRange, has_avx2: bool) -> None:
    data, end, buffer = assembler.data, _get_start(chunk, chunk.end), local_span(U8, MAX_LENGTH)
    for index in range(chunk.first, chunk.end):
        record, start = chunk.records[index], chunk.starts[index]
        shape, plan = assembler.shapes[record.header & SHAPE_MASK], assembler.plans[record.header & SHAPE_MASK]
        values = get_value(record.values, 0), get_value(record.values, 1)
        if plan.has_relative_value:
            values = _adjust_value(chunk, shape, index, 0), _adjust_value(chunk, shape, index, 1)
        if has_avx2 and plan.uses_layers:
            instruction = apply_layers(shape, assembler.layers[plan.index], record.header, values)
        else:
            instruction = apply_placements(shape, assembler.placements[plan.index], record.header, values)
        if start + MAX_LENGTH <= end:
            store(Instruction, data, start, instruction)
        else:
            # The bytes from `end` onward belong to another thread or another codec.
            store(Instruction, buffer, 0, instruction)
            copy(buffer[: shape.length], data[start:])


@kernel
def _write_chunk(assembler: _InstructionAssembler, chunk: _RecordRange) -> None:
    _write_instructions(assembler, chunk, False)


@kernel_for("x86_64", "+avx2,+bmi,+bmi2")
def _write_chunk_with_avx2(assembler: _InstructionAssembler, chunk: _RecordRange) -> None:
    _write_instructions(assembler, chunk, True)


@callback
def _run_worker(assembler: _InstructionAssembler) -> int:
    while True:
        chunk_index = atomic_add(assembler.claimed_count, 0, 1)
        if chunk_index >= len(assembler.chunks):
            return 0
        chunk = assembler.chunks[chunk_index]
        if assembler.has_avx2:
            chunk.failure = attempt(_write_chunk_with_avx2, assembler, chunk)
        else:
            chunk.failure = attempt(_write_chunk, assembler, chunk)


@helper
def compute_start_offsets(
    shapes: Span[Shape], records: Span[InstructionRecord], segment: BlockSegment, starts: Words
) -> int:
    """Store in `starts` the offset of each record in `segment`, then the segment's end. Return the record count."""
    position, end, count = segment.start, segment.start + segment.size, 0
    while position < end and count < len(records):
        starts[count] = position
        position += shapes[records[count].header & SHAPE_MASK].length
        count += 1
    require(position == end, "instructions end at offset {}, expected {}", position, end)
    starts[count] = end
    return count


@helper
def _list_chunks(block: Block, codec: int, code: CodeState, scratch: Arena) -> Span[_RecordRange]:
    """Split the current block's records into chunks, and set `block.instruction_starts`."""
    records, chunk_count = code.records[code.inherited_count :], 0
    starts = allocate_span(scratch, int, len(records) + 1)
    chunks: Span[_RecordRange] = allocate_span(
        scratch, _RecordRange, len(block.segments) + len(records) // CHUNK_RECORD_COUNT
    )
    block.instruction_starts = starts[: len(records)]
    for segment in block.segments:
        if segment.codec == codec:
            count = compute_start_offsets(code.shapes, records, segment, starts)
            for first in range(0, count, CHUNK_RECORD_COUNT):
                chunk, chunk_count = chunks[chunk_count], chunk_count + 1
                chunk.segment, chunk.records, chunk.starts = segment, records[:count], starts[:count]
                chunk.first, chunk.end = first, min(first + CHUNK_RECORD_COUNT, count)
            records, starts = records[count:], starts[count:]
    require(not records, "{} instructions are outside every segment", len(records))
    return chunks[:chunk_count]


@kernel
def assemble_block(block: Block, codec: int, code: CodeState, scratch: Arena, thread_count: int) -> None:
    """Write the current block's records to the segments of `codec`. `thread_count` includes the calling thread.

    This sets `block.instruction_starts`, which is allocated in `scratch`.
    """
    assembler, records = local(_InstructionAssembler), code.records[code.inherited_count :]
    assembler.data, assembler.shapes, assembler.has_avx2 = block.data, code.shapes, is_x86_64_v3_supported()
    assembler.chunks = _list_chunks(block, codec, code, scratch)
    _plan_shapes(assembler, records, scratch)
    thread_count = min(thread_count, len(records) // (_CHUNKS_PER_THREAD * CHUNK_RECORD_COUNT))
    run_on_threads(address_of(_run_worker), address_of(assembler), thread_count)
    for chunk in assembler.chunks:
        fail(chunk.failure)
