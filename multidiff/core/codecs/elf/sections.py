"""Codes section headers, relocations, AMDGPU kernel descriptors and cubin attributes."""

from multidiff.core.codecs.elf import state as streams
from multidiff.core.codecs.elf.state import SECTION_SIZE, ElfSerializer, code_function_rank
from multidiff.core.codecs.interface import BlockSegment, Kind
from multidiff.core.codecs.serializing.fields import code_bytes, code_field, load_field, peek_input, store_field
from multidiff.core.codecs.serializing.object_file import code_string_offset, index_strings
from multidiff.core.language import helper

_NO_BITS, _ALLOCATED, _EXECUTABLE = 8, 2, 4
_TYPE, _FLAGS, _ADDRESS, _OFFSET, _SIZE, _LINK, _INFO, _ALIGNMENT, _ENTRY_SIZE = 4, 8, 16, 24, 32, 40, 44, 48, 56
_DESCRIPTOR_SIZE, _DESCRIPTOR_DISTANCE = 64, 16
_SIZED_ATTRIBUTE = 4
_OFFSET_LIST_ATTRIBUTES = (0x1C, 0x1D, 0x25, 0x27, 0x28, 0x2D, 0x31, 0x39, 0x46, 0x47, 0x57, 0x59)
_SYMBOL_ATTRIBUTES = (0x0A, 0x11, 0x12, 0x23, 0x2F)


@helper
def _read_section_field(serializer: ElfSerializer, section: int, field: int) -> int:
    """Return a field of a section header that is already coded, or 0 if the section does not exist."""
    headers = serializer.sections[Kind.SECTION_HEADERS]
    exists = 0 <= section < (headers.end - headers.start) // SECTION_SIZE
    return load_field(serializer, headers.start + section * SECTION_SIZE + field, 8) if exists else 0


@helper
def get_section_size(serializer: ElfSerializer, section: int) -> int:
    return _read_section_field(serializer, section, _SIZE)


@helper
def get_section_address(serializer: ElfSerializer, section: int) -> int:
    return _read_section_field(serializer, section, _ADDRESS)


@helper
def find_next_code_section(serializer: ElfSerializer, section: int) -> int:
    headers = serializer.sections[Kind.SECTION_HEADERS]
    for candidate in range(section + 1, (headers.end - headers.start) // SECTION_SIZE):
        if _read_section_field(serializer, candidate, _FLAGS) & _EXECUTABLE:
            return candidate
    return 1 << 32


@helper
def code_section_headers(serializer: ElfSerializer, segment: BlockSegment) -> int:
    index_strings(serializer, Kind.SECTION_NAMES)
    name_index = end = address_bias = kind = flags = info = size = 0
    row = segment.start
    while row + SECTION_SIZE <= segment.start + segment.size:
        offset, name_index = code_string_offset(
            serializer, streams.SECTIONS, peek_input(serializer, row, 4), name_index
        )
        store_field(serializer, row, 4, offset)
        previous_kind, kind = kind, code_field(serializer, streams.SECTIONS, row + _TYPE, 4, kind)
        flags = code_field(serializer, streams.SECTIONS, row + _FLAGS, 8, flags)
        has_same_type = kind == previous_kind and row > segment.start
        code_field(
            serializer,
            streams.SECTIONS,
            row + _LINK,
            4,
            load_field(serializer, row - SECTION_SIZE + _LINK, 4) if has_same_type else 0,
        )
        info = code_field(serializer, streams.SECTIONS, row + _INFO, 4, info)
        alignment = max(code_field(serializer, streams.SECTIONS, row + _ALIGNMENT, 8, 0), 1)
        code_field(serializer, streams.SECTIONS, row + _ENTRY_SIZE, 8, 0)
        offset = code_field(serializer, streams.DERIVED, row + _OFFSET, 8, (end + alignment - 1) & -alignment)
        address = code_field(
            serializer,
            streams.DERIVED,
            row + _ADDRESS,
            8,
            offset + address_bias - 1 if address_bias and flags & _ALLOCATED else 0,
        )
        size = code_field(serializer, streams.SECTION_SIZES, row + _SIZE, 8, 0)
        end, address_bias = offset + size * (kind != _NO_BITS), address - offset + 1 if address else address_bias
        row += SECTION_SIZE
    return row


@helper
def code_relocations(serializer: ElfSerializer, segment: BlockSegment) -> int:
    row_size = 24 if segment.kind == Kind.RELA else 16
    offset = kind = symbol = addend = 0
    row = segment.start
    while row + row_size <= segment.start + segment.size:
        offset = code_field(serializer, streams.RELOCATION_OFFSETS, row, 8, offset)
        kind = code_field(serializer, streams.RELOCATIONS, row + 8, 4, kind)
        previous_symbol, symbol = symbol, code_field(serializer, streams.RELOCATIONS, row + 12, 4, symbol)
        if segment.kind == Kind.RELA:
            addend = code_field(serializer, streams.RELOCATIONS, row + 16, 8, addend * (symbol == previous_symbol))
        row += row_size
    return row


@helper
def code_kernel_descriptors(serializer: ElfSerializer, segment: BlockSegment) -> int:
    """Code AMDGPU kernel descriptors. Each holds the distance to its kernel's code, which the symbols predict."""
    row = segment.start
    while row + _DESCRIPTOR_SIZE <= segment.start + segment.size:
        address, distance = segment.address + row - segment.start, row + _DESCRIPTOR_DISTANCE
        code, _ = code_function_rank(
            serializer, streams.ATTRIBUTE_OFFSETS, address + peek_input(serializer, distance, 8)
        )
        code_field(serializer, streams.DERIVED, distance, 8, code - address)
        code_bytes(serializer, streams.ATTRIBUTES, row, _DESCRIPTOR_DISTANCE)
        row = code_bytes(serializer, streams.ATTRIBUTES, distance + 8, _DESCRIPTOR_SIZE - _DESCRIPTOR_DISTANCE - 8)
    return row


@helper
def code_cubin_attributes(serializer: ElfSerializer, segment: BlockSegment) -> int:
    """Code `.nv.info`. An attribute consists of a format, an ID, and either a value or the size of the words that
    follow.
    """
    position, end = segment.start, segment.start + segment.size
    while position + 4 <= end:
        position = code_bytes(serializer, streams.ATTRIBUTES, position, 4)
        header = load_field(serializer, position - 4, 4)
        attribute, size = (header >> 8) & 0xFF, header >> 16 if (header & 0xFF) == _SIZED_ATTRIBUTE else 0
        if size & 3 or position + size > end:
            break
        attribute_end, last_symbols = position + size, serializer.last_attributes
        if attribute in _OFFSET_LIST_ATTRIBUTES:
            offset = 0
            for word in range(position, attribute_end, 4):
                offset = code_field(serializer, streams.ATTRIBUTE_OFFSETS, word, 4, offset)
            position = attribute_end
        elif attribute in _SYMBOL_ATTRIBUTES and size:
            last_symbols[attribute] = code_field(serializer, streams.ATTRIBUTES, position, 4, last_symbols[attribute])
            position += 4
        position = code_bytes(serializer, streams.ATTRIBUTES, position, attribute_end - position)
    return position
