"""A serializer's state for the current object file: its sections, instructions and strings."""

from typing import Annotated

from multidiff.core.codecs.interface import Block, BlockSegment, Codec, Kind
from multidiff.core.codecs.serializing.fields import Serializer, code_varint
from multidiff.core.language import I32, U8, Span, Struct, Vector, Words, helper, inlined
from multidiff.core.language.primitives import bit_mask, fill, is_below, is_encoding, load
from multidiff.core.support.arena import PADDING, Arena, allocate_span, include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.sorting import count_below
from multidiff.core.support.words import count_trailing_zeros, decode_zigzag, encode_zigzag, extract_low_bits

KIND_COUNT = len(Kind)
_Chunk = Annotated[Vector, U8, PADDING]


class SectionRange(Struct):
    """A section's range in the block. An absent section is empty."""

    start: int
    end: int


class ObjectSerializer(Serializer):
    sections: Annotated[Span[SectionRange], KIND_COUNT]
    """For each kind, the first segment that belongs to this codec or is already rebuilt."""
    instruction_starts: Words
    """The instruction offsets of the largest code segment."""
    code_end: int
    address_bias: int
    string_count: int
    string_offsets: Span[I32]
    """The string offsets of the table that `index_strings` processed last."""


@helper
def initialize_serializer(serializer: ObjectSerializer, block: Block, scratch: Arena) -> None:
    serializer.data, serializer.arena = block.data[: len(block.data) - PADDING], scratch
    max_table_size = 0
    for segment in block.segments:
        max_table_size = max(
            max_table_size, segment.size if Kind.SECTION_NAMES <= segment.kind <= Kind.DEBUG_STR else 0
        )
    serializer.string_offsets = allocate_span(scratch, I32, max_table_size + 1)


@helper
def find_next_object_file(block: Block, codec: int, first: int) -> tuple[int, int]:
    """Return the segment range of the next object file that uses `codec`, searching from segment `first`."""
    segments, end, uses_codec = block.segments, first, False
    while end < len(segments) and not (uses_codec and segments[end].image != segments[first].image):
        if segments[end].image != segments[first].image:
            first = end
        uses_codec |= segments[end].codec == codec
        end += 1
    return first if uses_codec else end, end


@helper
def enter_object_file(serializer: ObjectSerializer, block: Block, segments: Span[BlockSegment], codec: int) -> None:
    fill(serializer.sections, 0)
    code_start = serializer.code_end = serializer.address_bias = 0
    for segment in segments:
        section, end = serializer.sections[segment.kind], segment.start + segment.size
        is_rebuilt = segment.codec == Codec.BYTES and segment.kind <= Kind.DEBUG_STR
        if not section.end and (segment.codec == codec or is_rebuilt):
            section.start, section.end = segment.start, end
        if segment.codec == Codec.INSTRUCTIONS and segment.size > serializer.code_end - code_start:
            code_start, serializer.code_end, serializer.address_bias = (
                segment.start,
                end,
                segment.address - segment.start,
            )
    starts = block.instruction_starts
    serializer.instruction_starts = starts[count_below(starts, code_start) : count_below(starts, serializer.code_end)]


@inlined
def get_instruction_address(serializer: ObjectSerializer, instruction: int) -> int:
    """Return the address of `instruction`, or the end of the code if the index is out of range."""
    starts = serializer.instruction_starts
    return (
        starts[instruction] if is_below(instruction, len(starts)) else serializer.code_end
    ) + serializer.address_bias


@helper
def find_instruction(serializer: ObjectSerializer, address: int) -> int:
    """Return the instruction at `address`, or -1 if none starts there and the code does not end there."""
    instruction = count_below(serializer.instruction_starts, address - serializer.address_bias)
    return (
        instruction
        if serializer.instruction_starts and get_instruction_address(serializer, instruction) == address
        else -1
    )


@helper
def index_strings(serializer: ObjectSerializer, kind: int) -> None:
    """Fill `string_offsets`. A string starts at offset 0 and after each NUL, except a NUL in the table's last byte."""
    section, offsets, count = serializer.sections[kind], serializer.string_offsets, 1
    offsets[0] = 0
    for position in range(section.start, section.end - 1, PADDING):
        nul_mask = extract_low_bits(
            bit_mask(load(_Chunk, include_padding(serializer.data), position) == 0), section.end - 1 - position
        )
        while nul_mask:
            offsets[count] = position - section.start + count_trailing_zeros(nul_mask) + 1
            count, nul_mask = count + 1, nul_mask & (nul_mask - 1)
    serializer.string_count = count


@helper
def code_string_offset(serializer: ObjectSerializer, stream: int, offset: int, expected: int) -> tuple[int, int]:
    """Code `offset` as a string index relative to `expected`. Return the offset and that index."""
    offsets = serializer.string_offsets[: serializer.string_count]
    string_index = count_below(offsets, offset + 1) - 1 if is_encoding() else 0
    inner_offset = offset - offsets[string_index]
    code = code_varint(serializer, stream, (encode_zigzag(string_index - expected) << 1) | (inner_offset != 0))
    string_index = expected + decode_zigzag(code >> 1)
    require(is_below(string_index, len(offsets)), "string index {} is not below {}", string_index, len(offsets))
    return offsets[string_index] + (code_varint(serializer, stream, inner_offset) if code & 1 else 0), string_index
