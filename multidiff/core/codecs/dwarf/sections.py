"""Codes the debug sections of an object file in dependency order."""

from multidiff.core.codecs.dwarf.abbreviations import allocate_abbreviations
from multidiff.core.codecs.dwarf.lines import code_line_tables
from multidiff.core.codecs.dwarf.state import (
    DERIVED,
    UNPARSED,
    DieReference,
    DwarfSerializer,
    TreeState,
    UnitState,
    find_run_end,
    is_covered,
    mark_covered,
)
from multidiff.core.codecs.dwarf.units import code_units, store_references
from multidiff.core.codecs.interface import Block, BlockSegment, Codec, Kind
from multidiff.core.codecs.serializing.fields import code_bytes, peek_input, store_field
from multidiff.core.codecs.serializing.object_file import (
    code_string_offset,
    enter_object_file,
    index_strings,
    initialize_serializer,
)
from multidiff.core.language import I32, Span, helper
from multidiff.core.language.primitives import local
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct, allocate_zeros

_MIN_BYTES_PER_REFERENCE = 3
"""Part of the format: a block's reference count is at most the size of its DWARF divided by this value."""


@helper
def create_serializer(block: Block, scratch: Arena) -> DwarfSerializer:
    serializer, dwarf_size = allocate_struct(scratch, DwarfSerializer), 0
    initialize_serializer(serializer, block, scratch)
    allocate_abbreviations(serializer.abbreviations, scratch)
    for segment in block.segments:
        dwarf_size += segment.size if segment.codec == Codec.DWARF else 0
    serializer.rows = allocate_span(scratch, I32, len(block.instruction_starts) + 2)
    serializer.row_ranks = allocate_span(scratch, I32, len(serializer.rows))
    serializer.covered = allocate_zeros(scratch, int, (len(block.data) >> 6) + 1)
    serializer.referents = allocate_span(scratch, int, dwarf_size)
    serializer.references = allocate_span(scratch, DieReference, dwarf_size // _MIN_BYTES_PER_REFERENCE)
    return serializer


@helper
def _code_string_offsets(serializer: DwarfSerializer) -> None:
    section, string_index = serializer.sections[Kind.DEBUG_STR_OFFSETS], 0
    end = section.end - ((section.end - section.start) & 3)
    for position in range(section.start, end, 4):
        offset, string_index = code_string_offset(
            serializer, DERIVED, peek_input(serializer, position, 4), string_index
        )
        store_field(serializer, position, 4, offset)
    mark_covered(serializer, section.start, end)


@helper
def _copy_uncovered_bytes(serializer: DwarfSerializer, position: int, end: int) -> None:
    while position < end:
        run_end = find_run_end(serializer, position, end)
        if not is_covered(serializer, position):
            code_bytes(serializer, UNPARSED, position, run_end - position)
        position = run_end


@helper
def code_debug_info(serializer: DwarfSerializer, block: Block, segments: Span[BlockSegment]) -> None:
    """Code the abbreviations, the line tables, the units, and all the data that those reference."""
    enter_object_file(serializer, block, segments, Codec.DWARF)
    serializer.unit, serializer.tree, serializer.abbreviations.offset = local(UnitState), local(TreeState), -1
    tables = serializer.sections[Kind.DEBUG_ABBREV]
    mark_covered(serializer, tables.start, code_bytes(serializer, UNPARSED, tables.start, tables.end - tables.start))
    index_strings(serializer, Kind.DEBUG_STR)
    code_line_tables(serializer)
    code_units(serializer)


@helper
def code_object_file(serializer: DwarfSerializer, block: Block, segments: Span[BlockSegment]) -> None:
    code_debug_info(serializer, block, segments)
    store_references(serializer)
    if serializer.string_count > 1:
        _code_string_offsets(serializer)
    for segment in segments:
        if segment.codec == Codec.DWARF:
            _copy_uncovered_bytes(serializer, segment.start, segment.start + segment.size)
