"""Codes the tables of an object file in dependency order."""

from multidiff.core.codecs.elf import sections, symbols, unwind
from multidiff.core.codecs.elf.state import UNPARSED, ElfFunction, ElfSerializer
from multidiff.core.codecs.interface import Block, BlockSegment, Codec, Kind
from multidiff.core.codecs.serializing.fields import code_bytes
from multidiff.core.codecs.serializing.object_file import enter_object_file, initialize_serializer
from multidiff.core.language import Span, helper
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct

# Each table follows the tables that predict it.
_ORDER = bytes(
    [
        *(Kind.SECTION_HEADERS, Kind.EH_FRAME, Kind.EH_FRAME_HDR, Kind.SYMBOLS, Kind.DYNAMIC_SYMBOLS),
        *(Kind.GNU_HASH, Kind.SYSV_HASH, Kind.RELA, Kind.REL, Kind.KERNEL_DESCRIPTORS, Kind.NV_INFO, Kind.DEBUG_FRAME),
    ]
)
# Part of the format. Coding some kinds scans a whole string table, so only this many segments of each are parsed.
_MAX_SCANNING_SEGMENTS = 2
_MIN_ROW_SIZE = 12


@helper
def create_serializer(block: Block, scratch: Arena) -> ElfSerializer:
    serializer, size = allocate_struct(scratch, ElfSerializer), 0
    initialize_serializer(serializer, block, scratch)
    for segment in block.segments:
        size += segment.size if segment.codec == Codec.ELF else 0
    max_row_count = size // _MIN_ROW_SIZE + 1
    serializer.function_keys, serializer.functions = (
        allocate_span(scratch, int, max_row_count),
        allocate_span(scratch, ElfFunction, max_row_count),
    )
    serializer.scratch = allocate_span(scratch, int, 4 * max_row_count + 8)
    return serializer


@helper
def _code_table(serializer: ElfSerializer, segment: BlockSegment, may_scan: bool) -> int:
    """Code one table. Like its callees, it returns the position up to which the segment is coded."""
    kind = segment.kind
    if kind in (Kind.RELA, Kind.REL):
        return sections.code_relocations(serializer, segment)
    if kind == Kind.NV_INFO:
        return sections.code_cubin_attributes(serializer, segment)
    if kind == Kind.KERNEL_DESCRIPTORS:
        return sections.code_kernel_descriptors(serializer, segment)
    if not may_scan:
        return segment.start
    if kind == Kind.SECTION_HEADERS:
        return sections.code_section_headers(serializer, segment)
    if kind in (Kind.EH_FRAME, Kind.DEBUG_FRAME):
        return unwind.code_unwind_table(serializer, segment)
    if kind == Kind.EH_FRAME_HDR:
        return unwind.code_unwind_index(serializer, segment)
    if kind in (Kind.SYMBOLS, Kind.DYNAMIC_SYMBOLS):
        return symbols.code_symbols(serializer, segment)
    return symbols.code_hash_table(serializer, segment)


@helper
def code_object_file(serializer: ElfSerializer, block: Block, segments: Span[BlockSegment]) -> None:
    enter_object_file(serializer, block, segments, Codec.ELF)
    serializer.function_count = serializer.last_function = 0
    for kind in _ORDER:
        segment_count = 0
        for segment in segments:
            if segment.kind == kind and segment.codec == Codec.ELF:
                position = _code_table(serializer, segment, segment_count < _MAX_SCANNING_SEGMENTS)
                code_bytes(serializer, UNPARSED, position, segment.start + segment.size - position)
                segment_count += 1
