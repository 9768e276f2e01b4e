"""Converts machine code to records, using the front end for each segment's kind."""

from multidiff.core.codecs.instructions.front_ends import aarch64, amdgpu, maxwell, sass, x86
from multidiff.core.codecs.instructions.front_ends.builder import (
    InstructionBuilder,
    ShapeTable,
    convert_branch_distance,
    finish_instruction,
    intern_shape,
    start_instruction,
)
from multidiff.core.codecs.instructions.records import MAX_LENGTH, InstructionRecord, Shape
from multidiff.core.codecs.interface import Block, Kind
from multidiff.core.language import I32, Bytes, Span, Struct, helper, kernel
from multidiff.core.language.primitives import fill, local
from multidiff.core.support.words import load_word

MAXWELL = -1
"""A pseudo segment kind for sm_50 to sm_62. The format has one kind for all SASS, since decoders need no ISA."""


class Disassembler(Struct):
    """Assigns IDs to new shapes in order of first occurrence, starting after the inherited shapes."""

    table: ShapeTable
    sass_usage: sass.OpcodeUsage


@kernel
def init_disassembler(disassembler: Disassembler, block: Block, inherited_shapes: Span[Shape]) -> None:
    for shape in inherited_shapes:
        intern_shape(disassembler.table, shape)
    for segment in block.segments:
        if segment.kind == Kind.SASS:
            sass.collect_used_bits(disassembler.sass_usage, block.data[segment.start : segment.start + segment.size])


@helper
def _get_instruction_length(code: Bytes, offset: int, kind: int, parsed: x86.ParsedInstruction) -> int:
    if kind == Kind.X86_64:
        return x86.parse_instruction(parsed, code[offset:])
    if kind == Kind.AARCH64:
        return aarch64.INSTRUCTION_SIZE
    if kind == MAXWELL:
        return maxwell.get_length(offset)
    return sass.get_length(offset) if kind == Kind.SASS else amdgpu.get_length(load_word(code, offset), kind)


@kernel
def index_instructions(code: Bytes, kind: int, instruction_indexes: Span[I32]) -> int:
    """Map each offset of a segment, including its end, to the index of the instruction that starts there, or to -1.

    `code` starts at the segment and must be padded. Return the number of instructions.
    """
    parsed, size = local(x86.ParsedInstruction), len(instruction_indexes) - 1
    fill(instruction_indexes, 0xFF)
    offset = count = 0
    while offset < size:
        instruction_indexes[offset] = count
        offset += min(_get_instruction_length(code, offset, kind, parsed), MAX_LENGTH)
        count += 1
    instruction_indexes[size] = count
    return count


@kernel
def disassemble_segment(
    disassembler: Disassembler,
    code: Bytes,
    kind: int,
    address: int,
    instruction_indexes: Span[I32],
    records: Span[InstructionRecord],
) -> bool:
    """Fill `records` from `code`. Return False if the shape table overflows, which happens only for non-code bytes."""
    builder, parsed = local(InstructionBuilder), local(x86.ParsedInstruction)
    offset, size = 0, len(instruction_indexes) - 1
    for index, record in enumerate(records):
        full_length = _get_instruction_length(code, offset, kind, parsed)
        length = min(full_length, MAX_LENGTH, size - offset)
        start_instruction(builder, code[offset:], length)
        builder.end_offset, builder.end_address = offset + length, address + offset + length
        if kind == Kind.SASS:
            if length == sass.INSTRUCTION_SIZE:
                sass.extract_fields(builder, disassembler.sass_usage)
        elif length == full_length and kind == Kind.X86_64:
            x86.extract_fields(builder, parsed, code[offset:], length)
        elif length == full_length and kind == Kind.AARCH64:
            aarch64.extract_fields(builder)
        elif length == full_length and kind == MAXWELL:
            maxwell.extract_fields(builder, length)
        elif length == full_length:
            amdgpu.extract_fields(builder, kind)
        convert_branch_distance(builder, instruction_indexes, index)
        shape_id = intern_shape(disassembler.table, builder.shape)
        if shape_id < 0:
            return False
        finish_instruction(builder, shape_id, record)
        offset += length
    return True
