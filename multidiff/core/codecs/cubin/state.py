"""Defines the cubin codec's streams, and its state for the current object file."""

from typing import Annotated

from multidiff.core.codecs.interface import Block, Kind
from multidiff.core.codecs.serializing.object_file import ObjectSerializer
from multidiff.core.language import I32, U8, U16, U32, Bytes, Ref, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import load, size_of
from multidiff.core.support.arena import PADDING, Arena, allocate_span, allocate_struct, allocate_zeros
from multidiff.core.support.failures import require
from multidiff.core.support.words import load_word

UNPARSED, HEADERS, RUNS, RANKS, RULES, ATTRIBUTES, INSTRUCTION_OFFSETS, COLUMNS, MERCURY_DELTAS = range(9)

INSTRUCTION_SIZE = 16
MAX_LINKS = 12
MAX_ENTRY_SIZE, ENTRY_CAPACITY = 34, 48
RULE_LIST_BITS = 14
MAX_RULES = 1 << 18
_HEADER_SIZE, _TYPE_FIELD, _OFFSET_FIELD, _SIZE_FIELD, _INFO_FIELD = 64, 4, 24, 32, 44
_MAX_SCANS_PER_INSTRUCTION = 64


class Link(Struct):
    """A bit field of an instruction that is added into an entry."""

    source: U8
    """A bit offset in the first instruction that the entry covers or, from 128 on, in the last one."""
    width: U8
    destination: U16


class Rule(Struct):
    """Describes how to produce a capsule entry from the instructions that it covers."""

    template: Annotated[Span[U8], ENTRY_CAPACITY]
    size: int
    covered_count: int
    mercury_size: int
    link_count: int
    links: Annotated[Span[Link], MAX_LINKS]
    next_rule: "Ref[Rule]"


class RuleList(Struct):
    """The rules that similar instructions share, most recently used first."""

    first_rule: Ref[Rule]


class CubinSerializer(ObjectSerializer):
    image_start: int
    headers: Bytes
    scan_budget: int
    """The number of instructions that may still be scanned. It bounds the work for a crafted block."""
    mercury_offsets: Span[I32]
    """For each 16-byte instruction in the block, its offset in the Mercury form of its function."""
    linked_sections: Span[I32]
    """Maps each coded code section to its attribute section, and each coded capsule to its code section."""
    entries: Bytes
    run_length: int
    rule_count: int
    last_code_section: int
    last_symbols: Annotated[Words, 2]
    rule_lists: Annotated[Span[RuleList], 1 << RULE_LIST_BITS]


@helper
def create_serializer(block: Block, scratch: Arena) -> CubinSerializer:
    serializer, max_capsule_size, max_table_size = allocate_struct(scratch, CubinSerializer), 0, 0
    serializer.data, serializer.arena = block.data[: len(block.data) - PADDING], scratch
    for segment in block.segments:
        max_capsule_size = max(max_capsule_size, segment.size if segment.kind == Kind.MERCURY else 0)
        max_table_size = max(max_table_size, segment.size if segment.kind == Kind.SECTION_HEADERS else 0)
    instruction_count = len(serializer.data) // INSTRUCTION_SIZE + 1
    serializer.scan_budget = _MAX_SCANS_PER_INSTRUCTION * instruction_count
    serializer.mercury_offsets = allocate_zeros(scratch, I32, instruction_count if max_capsule_size else 0)
    serializer.linked_sections = allocate_span(scratch, I32, max_table_size // _HEADER_SIZE)
    serializer.entries = allocate_span(scratch, U8, max_capsule_size + size_of(Rule))
    return serializer


@inlined
def count_sections(serializer: CubinSerializer) -> int:
    return len(serializer.headers) // _HEADER_SIZE


@helper
def get_section_type(serializer: CubinSerializer, section_index: int) -> int:
    return load(U32, serializer.headers, section_index * _HEADER_SIZE + _TYPE_FIELD)


@helper
def get_section_info(serializer: CubinSerializer, section_index: int) -> int:
    """Return the section index in `sh_info`, or 0 if it is out of range."""
    info = load(U32, serializer.headers, section_index * _HEADER_SIZE + _INFO_FIELD)
    return info if info < count_sections(serializer) else 0


@helper
def get_section_range(serializer: CubinSerializer, section_index: int) -> tuple[int, int]:
    """Return a section's start and end in the block, or zeros if it does not exist or is outside the block."""
    if not 0 < section_index < count_sections(serializer):
        return 0, 0
    offset, size = (
        load_word(serializer.headers, section_index * _HEADER_SIZE + _OFFSET_FIELD),
        load_word(serializer.headers, section_index * _HEADER_SIZE + _SIZE_FIELD),
    )
    image_size = len(serializer.data) - serializer.image_start
    if not (0 <= offset <= image_size and 0 <= size <= image_size - offset):
        return 0, 0
    return serializer.image_start + offset, serializer.image_start + offset + size


@helper
def get_code_range(serializer: CubinSerializer, section_index: int) -> tuple[int, int]:
    """Return the range of a section's whole instructions, or zeros unless it is in the largest code segment."""
    start, end = get_section_range(serializer, section_index)
    is_code = (
        len(serializer.instruction_starts) > 0
        and serializer.instruction_starts[0] <= start
        and end <= serializer.code_end
    )
    return (start, end - (end - start) % INSTRUCTION_SIZE) if is_code else (0, 0)


@inlined
def consume_scan_budget(serializer: CubinSerializer, scanned_bytes: int) -> None:
    serializer.scan_budget -= scanned_bytes // INSTRUCTION_SIZE
    require(serializer.scan_budget >= 0, "cubin: scan budget exceeded by {} instructions", -serializer.scan_budget)
