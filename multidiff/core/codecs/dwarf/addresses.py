"""Codes an address as an instruction index or as a row of the line table."""

from multidiff.core.codecs.dwarf import state as streams
from multidiff.core.codecs.dwarf.state import DwarfSerializer, is_covered, mark_covered
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import (
    code_bytes,
    code_varint,
    load_field,
    peek_input,
    store_field,
    store_integer,
)
from multidiff.core.codecs.serializing.object_file import find_instruction, get_instruction_address
from multidiff.core.language import helper, inlined
from multidiff.core.language.primitives import is_below, is_encoding
from multidiff.core.support.failures import require
from multidiff.core.support.words import decode_zigzag, encode_zigzag

_LITERAL, _NOT_A_ROW, _FIRST_DELTA = range(3)


@helper
def locate_in_section(serializer: DwarfSerializer, kind: int, offset: int, size: int) -> int:
    """Return the block position of `size` bytes at `offset` in a section, or -1 if they are not all within it."""
    section = serializer.sections[kind]
    return section.start + offset if 0 <= offset <= section.end - section.start - size else -1


@helper
def compute_address_code(serializer: DwarfSerializer, address: int, origin: int, by_rows: bool) -> int:
    """Return the code from which `resolve_address` finds `address`: its distance from `origin` in rows or
    instructions.
    """
    instruction = find_instruction(serializer, address)
    if instruction < 0:
        return _LITERAL
    if not by_rows:
        return _FIRST_DELTA + encode_zigzag(instruction - origin)
    rank = serializer.row_ranks[instruction]
    if rank >= serializer.row_count or serializer.rows[rank] != instruction:
        return _NOT_A_ROW
    return _FIRST_DELTA + encode_zigzag(rank - serializer.row_ranks[origin])


@inlined
def resolve_address(
    serializer: DwarfSerializer, stream: int, code: int, address: int, origin: int, previous_address: int, by_rows: bool
) -> tuple[int, int]:
    """Return the address and its instruction. An address that starts no instruction is a delta from
    `previous_address`.
    """
    if code == _LITERAL:
        return previous_address + decode_zigzag(
            code_varint(serializer, stream, encode_zigzag(address - previous_address))
        ), origin
    if code == _NOT_A_ROW:
        instruction = find_instruction(serializer, address) if is_encoding() else 0
        instruction = origin + decode_zigzag(code_varint(serializer, stream, encode_zigzag(instruction - origin)))
    elif by_rows:
        rank = serializer.row_ranks[origin] + decode_zigzag(code - _FIRST_DELTA)
        instruction = serializer.rows[rank] if 0 <= rank < serializer.row_count else -1
    else:
        instruction = origin + decode_zigzag(code - _FIRST_DELTA)
    require(
        is_below(instruction, len(serializer.instruction_starts) + 1),
        "DWARF: instruction index {} exceeds {}",
        instruction,
        len(serializer.instruction_starts),
    )
    return get_instruction_address(serializer, instruction), instruction


@inlined
def code_address(
    serializer: DwarfSerializer, stream: int, address: int, origin: int, previous_address: int, by_rows: bool
) -> tuple[int, int]:
    code = code_varint(
        serializer, stream, compute_address_code(serializer, address, origin, by_rows) if is_encoding() else 0
    )
    return resolve_address(serializer, stream, code, address, origin, previous_address, by_rows)


@helper
def code_scope_start(serializer: DwarfSerializer, position: int) -> int:
    """Code the start address of a scope, relative to the start of the previous scope."""
    unit = serializer.unit
    previous_address = get_instruction_address(serializer, unit.last_scope) * (len(serializer.instruction_starts) > 0)
    address = peek_input(serializer, position, unit.address_size)
    address, unit.last_scope = code_address(
        serializer, streams.SCOPE_STARTS, address, unit.last_scope, previous_address, True
    )
    store_field(serializer, position, unit.address_size, address)
    return address


@helper
def code_indexed_address(serializer: DwarfSerializer, index: int) -> int:
    """Return entry `index` of `.debug_addr`, and code it if this is its first use."""
    unit = serializer.unit
    offset = unit.table_bases[Kind.DEBUG_ADDR] + (index & 0xFFFFFFFF) * unit.address_size
    position = locate_in_section(serializer, Kind.DEBUG_ADDR, offset, unit.address_size)
    if position < 0:
        return 0
    if is_covered(serializer, position) and is_covered(serializer, position + unit.address_size - 1):
        return load_field(serializer, position, unit.address_size)
    mark_covered(serializer, position, position + unit.address_size)
    return code_scope_start(serializer, position)


@helper
def code_table_index(serializer: DwarfSerializer, kind: int, index: int) -> int:
    """Code a table index: relative to the highest index so far for an address, and to the previous index for a list."""
    is_address, expected = kind == Kind.DEBUG_ADDR, serializer.unit.next_indexes[kind]
    stream = streams.DERIVED
    if is_address:
        stream = streams.ADDRESS_INDEXES
    elif kind == Kind.DEBUG_LOCLISTS:
        stream = streams.LIST_INDEXES
    index = expected + decode_zigzag(code_varint(serializer, stream, encode_zigzag(index - expected)))
    serializer.unit.next_indexes[kind] = max(expected, index + 1) if is_address else index + 1
    return index


@helper
def code_address_index(serializer: DwarfSerializer, series: int, index: int) -> int:
    if not serializer.flags & streams.IN_SERIES:
        return code_table_index(serializer, Kind.DEBUG_ADDR, index)
    last_indexes = serializer.unit.last_address_indexes
    last_indexes[series] += decode_zigzag(
        code_varint(serializer, streams.ADDRESS_INDEXES, encode_zigzag(index - last_indexes[series]))
    )
    return last_indexes[series]


@inlined
def code_expression(serializer: DwarfSerializer, position: int, width: int) -> int:
    """Code a size of `width` bytes, followed by that many bytes."""
    size = code_varint(serializer, streams.EXPRESSIONS, peek_input(serializer, position, width))
    return code_bytes(serializer, streams.EXPRESSIONS, store_integer(serializer, position, width, size), size)
