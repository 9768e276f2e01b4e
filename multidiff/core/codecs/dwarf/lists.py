"""Codes range lists and location lists, each at the first DIE that references it."""

from multidiff.core.codecs.dwarf import state as streams
from multidiff.core.codecs.dwarf.addresses import (
    code_address,
    code_address_index,
    code_expression,
    code_indexed_address,
    code_scope_start,
    compute_address_code,
    locate_in_section,
    resolve_address,
)
from multidiff.core.codecs.dwarf.state import DwarfSerializer, is_covered, mark_covered
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import (
    code_field,
    code_leb,
    code_varint,
    load_field,
    load_leb,
    peek_input,
    store_field,
    store_leb,
)
from multidiff.core.language import helper
from multidiff.core.language.primitives import is_encoding
from multidiff.core.support.words import extract_low_bits

# The token that starts an entry. From _PAIR up, it is the address code of the start of a plain range.
_END, _OTHER, _PAIR = range(3)
# The entry kinds of DWARF 5, with the values that location lists use.
(_BASE_INDEX, _INDEX_PAIR, _INDEX_AND_LENGTH, _OFFSET_PAIR, _DEFAULT, _BASE, _ADDRESS_PAIR, _ADDRESS_AND_LENGTH) = (
    range(1, 9)
)


@helper
def _peek_pair(serializer: DwarfSerializer, position: int, is_version_5: bool) -> tuple[int, int, int]:
    """Return the entry's token (_END, _OTHER or _PAIR), and the two offsets if it is a pair."""
    if is_version_5:
        first, next_position = load_leb(serializer, position + 1)
        kind = load_field(serializer, position, 1)
        return (
            _PAIR if kind == _OFFSET_PAIR else _OTHER if kind else _END,
            first,
            load_leb(serializer, next_position)[0],
        )
    size = serializer.unit.address_size
    first, second = load_field(serializer, position, size), load_field(serializer, position + size, size)
    return _OTHER if first == extract_low_bits(-1, 8 * size) else _PAIR if first or second else _END, first, second


@helper
def _code_other_entry(
    serializer: DwarfSerializer, position: int, base: int, has_expressions: bool
) -> tuple[int, int, bool]:
    """Code a DWARF 5 entry other than an offset pair. Return its end, the base address, and whether it is a range."""
    size = serializer.unit.address_size
    kind = code_field(serializer, streams.HEADERS, position, 1, 0)
    kind += kind >= _DEFAULT and not has_expressions
    position += 1
    address = 0
    for _ in range(2 if kind == _INDEX_PAIR else 1 if kind == _BASE_INDEX or kind == _INDEX_AND_LENGTH else 0):
        # Most lists start with the address of their function, which the previous list also used.
        index, unit = peek_input(serializer, position, 0), serializer.unit
        if not code_varint(serializer, streams.HEADERS, index == unit.last_base_index):
            unit.last_base_index = code_address_index(serializer, streams.LIST_SERIES, index)
        index = unit.last_base_index
        position, address = store_leb(serializer, position, index), code_indexed_address(serializer, index)
    for _ in range(2 if kind == _ADDRESS_PAIR else 1 if kind == _BASE or kind == _ADDRESS_AND_LENGTH else 0):
        position, address = position + size, code_scope_start(serializer, position)
    if kind == _INDEX_AND_LENGTH or kind == _ADDRESS_AND_LENGTH:
        _, position = code_leb(serializer, streams.SCOPE_RANGES, position)
    is_base = kind == _BASE_INDEX or kind == _BASE
    return position, address if is_base else base, not is_base


@helper
def code_list(serializer: DwarfSerializer, kind: int, offset: int, origin: int) -> int:
    """Code the list at `offset`. Return the instruction at which it starts, or `origin` if it has no offset pair."""
    unit, position = serializer.unit, locate_in_section(serializer, kind, offset, 1)
    if position < 0 or is_covered(serializer, position):
        return origin
    is_version_5 = kind == Kind.DEBUG_LOCLISTS or kind == Kind.DEBUG_RNGLISTS
    has_expressions = kind == Kind.DEBUG_LOCLISTS or kind == Kind.DEBUG_LOC
    stream = streams.LOCATION_STARTS if has_expressions else streams.SCOPE_STARTS
    range_stream = streams.LOCATION_RANGES if has_expressions else streams.SCOPE_RANGES
    first_position, size, base, first_instruction = position, unit.address_size, unit.base_address, -1
    range_end = base
    while position < serializer.sections[kind].end:
        token = start = end = 0
        if is_encoding():
            token, start, end = _peek_pair(serializer, position, is_version_5)
            token += (
                compute_address_code(serializer, base + start, origin, not has_expressions) if token == _PAIR else 0
            )
        token = code_varint(serializer, stream, token)
        is_range = token >= _PAIR
        if token == _END:
            for _ in range(1 if is_version_5 else 2):
                store_field(serializer, position, 1 if is_version_5 else size, 0)
                position += 1 if is_version_5 else size
            unit.has_list_ended = True
            break
        if is_range:
            start, origin = resolve_address(
                serializer, stream, token - _PAIR, base + start, origin, range_end, not has_expressions
            )
            first_instruction, stream = origin if first_instruction < 0 else first_instruction, range_stream
            range_end, origin = code_address(serializer, stream, base + end, origin, start, not has_expressions)
            if is_version_5:
                store_field(serializer, position, 1, _OFFSET_PAIR)
                position = store_leb(serializer, store_leb(serializer, position + 1, start - base), range_end - base)
            else:
                store_field(serializer, position, size, start - base)
                store_field(serializer, position + size, size, range_end - base)
                position += 2 * size
        elif is_version_5:
            position, base, is_range = _code_other_entry(serializer, position, base, has_expressions)
        else:
            store_field(serializer, position, size, -1)
            base = unit.last_base = code_field(serializer, streams.HEADERS, position + size, size, unit.last_base)
            position += 2 * size
        if is_range and has_expressions:
            position = code_expression(serializer, position, 0 if is_version_5 else 2)
    mark_covered(serializer, first_position, position)
    unit.next_lists[kind] = position - serializer.sections[kind].start
    return origin if first_instruction < 0 else first_instruction


@helper
def code_list_offset(serializer: DwarfSerializer, kind: int, index: int) -> int:
    """Code entry `index` of a DWARF 5 offset table. Return the list's offset, or -1 if the entry is out of range."""
    base = serializer.unit.table_bases[kind]
    position = locate_in_section(serializer, kind, base + 4 * (index & 0xFFFFFFFF), 4)
    if position < 0:
        return -1
    mark_covered(serializer, position, position + 4)
    return base + code_field(serializer, streams.DERIVED, position, 4, serializer.unit.next_lists[kind] - base)
