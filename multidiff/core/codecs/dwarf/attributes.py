"""Codes the attributes of one DIE, and the addresses and lists that they reference."""

from multidiff.core.codecs.dwarf import abbreviations as actions
from multidiff.core.codecs.dwarf import state as streams
from multidiff.core.codecs.dwarf.abbreviations import AttributeStep
from multidiff.core.codecs.dwarf.addresses import (
    code_address,
    code_address_index,
    code_expression,
    code_indexed_address,
    code_scope_start,
    code_table_index,
)
from multidiff.core.codecs.dwarf.lists import code_list, code_list_offset
from multidiff.core.codecs.dwarf.staging import code_staged_list
from multidiff.core.codecs.dwarf.state import DwarfSerializer, UnitState
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import (
    code_byte,
    code_bytes,
    code_field,
    code_leb,
    code_varint,
    peek_input,
    store_field,
    store_integer,
)
from multidiff.core.codecs.serializing.object_file import code_string_offset
from multidiff.core.language import Span, Struct, helper, inlined
from multidiff.core.language.primitives import is_encoding, local
from multidiff.core.support.failures import require
from multidiff.core.support.sorting import count_below
from multidiff.core.support.words import decode_zigzag, encode_zigzag

_ABSENT = -1


class _ListReference(Struct):
    offset_or_index: int
    is_indexed: bool


class _PendingAddresses(Struct):
    """A DIE's address attributes, which are resolved after all its attributes are coded."""

    low_address: int
    low_index: int
    length_position: int
    length_width: int
    ranges: _ListReference
    locations: _ListReference


@helper
def _get_list_kind(unit: UnitState, is_ranges: bool) -> int:
    if unit.version >= 5:
        return Kind.DEBUG_RNGLISTS if is_ranges else Kind.DEBUG_LOCLISTS
    return Kind.DEBUG_RANGES if is_ranges else Kind.DEBUG_LOC


@helper
def _code_reference(serializer: DwarfSerializer, position: int, attribute: int, depth: int) -> None:
    tree, is_type = serializer.tree, attribute == actions.TYPE
    previous_referents = (
        tree.origins[depth:] if serializer.flags & streams.IN_SERIES and not is_type else tree.last_referents[is_type:]
    )
    referent_index = (
        count_below(serializer.all_referents, serializer.unit.start + peek_input(serializer, position, 4))
        if is_encoding()
        else 0
    )
    previous_referents[0] += decode_zigzag(
        code_varint(serializer, streams.DIES, encode_zigzag(referent_index - previous_referents[0]))
    )
    require(
        tree.reference_count < len(serializer.references), "DWARF: more than {} references", len(serializer.references)
    )
    reference = serializer.references[tree.reference_count]
    reference.position, reference.unit_start, reference.referent = (
        position,
        serializer.unit.start,
        previous_referents[0],
    )
    tree.reference_count += 1


@helper
def _code_string_attribute(serializer: DwarfSerializer, position: int) -> None:
    tree, offset = serializer.tree, peek_input(serializer, position, 4)
    if serializer.string_count == 1:
        tree.last_offset = code_field(serializer, streams.STRINGS, position, 4, tree.last_offset)
        return
    is_next = tree.next_string < serializer.string_count and offset == serializer.string_offsets[tree.next_string]
    expected = tree.next_string if code_varint(serializer, streams.DIES, is_next) else 0
    offset, string_index = code_string_offset(serializer, streams.STRINGS, offset, expected)
    tree.next_string = max(tree.next_string, string_index + 1)
    store_field(serializer, position, 4, offset)


@helper
def _code_string_index(serializer: DwarfSerializer, position: int, width: int) -> int:
    tree, index = serializer.tree, peek_input(serializer, position, width)
    code = code_varint(serializer, streams.STRINGS, 0 if index == tree.next_string_index else index + 1)
    index = code - 1 if code else tree.next_string_index
    tree.next_string_index = max(tree.next_string_index, index + 1)
    return store_integer(serializer, position, width, index)


@inlined
def _code_list_reference(
    serializer: DwarfSerializer, pending: _PendingAddresses, position: int, step: AttributeStep
) -> int:
    is_ranges = step.action in (actions.RANGE_LIST, actions.RANGE_LIST_INDEX)
    kind, is_indexed = _get_list_kind(serializer.unit, is_ranges), step.action >= actions.RANGE_LIST_INDEX
    if is_indexed:
        offset_or_index = code_table_index(serializer, kind, peek_input(serializer, position, step.width))
    else:
        offset_or_index = code_field(serializer, streams.DERIVED, position, 4, serializer.unit.next_lists[kind])
    if is_ranges:
        pending.ranges.offset_or_index, pending.ranges.is_indexed = offset_or_index, is_indexed
    else:
        pending.locations.offset_or_index, pending.locations.is_indexed = offset_or_index, is_indexed
    return store_integer(serializer, position, step.width, offset_or_index)


@helper
def _code_table_base(serializer: DwarfSerializer, position: int, attribute: int) -> None:
    unit, is_addresses = serializer.unit, attribute == actions.ADDRESS_BASE
    kind = Kind.DEBUG_ADDR if is_addresses else _get_list_kind(unit, attribute == actions.RANGE_LISTS_BASE)
    # In an object file the field is 0 until it is relocated, and the base is the size of the table's header.
    base = code_field(serializer, streams.HEADERS, position, 4, unit.table_bases[kind])
    unit.table_bases[kind] = base or (8 if is_addresses else 12)


@inlined
def _code_attribute(
    serializer: DwarfSerializer, pending: _PendingAddresses, position: int, step: AttributeStep, depth: int
) -> int:
    unit, action, width = serializer.unit, step.action, step.width
    if action == actions.PLAIN:
        return (
            code_bytes(serializer, streams.DIES, position, width)
            if width
            else code_leb(serializer, streams.DIES, position)[1]
        )
    if action == actions.REFERENCE:
        _code_reference(serializer, position, step.attribute, depth)
    elif action == actions.TEXT:
        while code_byte(serializer, streams.STRINGS, position):
            position += 1
        return position + 1
    elif action == actions.BLOCK:
        return code_expression(serializer, position, width)
    elif action == actions.STRING_OFFSET:
        _code_string_attribute(serializer, position)
    elif action == actions.STRING_INDEX:
        return _code_string_index(serializer, position, width)
    elif action == actions.SIBLING:
        require(not serializer.tree.siblings[depth], "DWARF: duplicate DW_AT_sibling at {}", position)
        serializer.tree.siblings[depth] = position
    elif action == actions.ADDRESS:
        address, width = code_scope_start(serializer, position), unit.address_size
        pending.low_address = address if step.attribute == actions.LOW_PC else pending.low_address
    elif action == actions.ADDRESS_INDEX:
        series = streams.SCOPE_SERIES if depth > 1 else streams.FUNCTION_SERIES
        pending.low_index = code_address_index(serializer, series, peek_input(serializer, position, width))
        return store_integer(serializer, position, width, pending.low_index)
    elif action == actions.LENGTH:
        require(pending.length_position == _ABSENT, "DWARF: duplicate DW_AT_high_pc at {}", position)
        pending.length_position, pending.length_width = position, width
    elif action <= actions.LOCATION_LIST_INDEX:
        return _code_list_reference(serializer, pending, position, step)
    elif action == actions.TABLE_BASE:
        _code_table_base(serializer, position, step.attribute)
    else:
        require(action == actions.ASCENDING, "DWARF: attribute {} at {} has an unknown form", step.attribute, position)
        code_field(
            serializer, streams.HEADERS, position, 4, unit.next_lists[_get_list_kind(unit, False)] if depth else 0
        )
    return position + width


@helper
def _code_referenced_list(
    serializer: DwarfSerializer, kind: int, offset_or_index: int, is_indexed: bool, origin: int
) -> int:
    """Code a list. Return the instruction at which it starts, or `_ABSENT` if its index is out of range."""
    if is_indexed and serializer.unit.version >= 5 and serializer.flags & streams.STAGED:
        return code_staged_list(serializer, kind, offset_or_index, origin)
    offset = code_list_offset(serializer, kind, offset_or_index) if is_indexed else offset_or_index
    return _ABSENT if offset == _ABSENT else code_list(serializer, kind, offset, origin)


@inlined
def _code_pending_addresses(serializer: DwarfSerializer, pending: _PendingAddresses, depth: int) -> None:
    """Code the data that the DIE's attributes reference, and record where its scope starts."""
    unit = serializer.unit
    enclosing_scope = unit.scopes[depth] = unit.scopes[depth - 1] if depth else 0
    low_address = (
        pending.low_address if pending.low_index == _ABSENT else code_indexed_address(serializer, pending.low_index)
    )
    if not depth:
        unit.base_address = low_address
    if pending.length_position != _ABSENT:
        end = low_address + peek_input(serializer, pending.length_position, pending.length_width)
        end, _ = code_address(serializer, streams.SCOPE_RANGES, end, unit.last_scope, low_address, True)
        store_field(serializer, pending.length_position, pending.length_width, end - low_address)
        unit.scopes[depth] = unit.last_scope
    if pending.ranges.offset_or_index != _ABSENT:
        first_instruction = _code_referenced_list(
            serializer,
            _get_list_kind(unit, True),
            pending.ranges.offset_or_index,
            pending.ranges.is_indexed,
            unit.last_scope,
        )
        if first_instruction != _ABSENT:
            unit.scopes[depth] = unit.last_scope = first_instruction
    if pending.locations.offset_or_index != _ABSENT:
        _code_referenced_list(
            serializer,
            _get_list_kind(unit, False),
            pending.locations.offset_or_index,
            pending.locations.is_indexed,
            enclosing_scope,
        )


@inlined
def code_attributes(serializer: DwarfSerializer, position: int, steps: Span[AttributeStep], depth: int) -> int:
    pending = local(_PendingAddresses)
    pending.low_index = pending.length_position = pending.ranges.offset_or_index = pending.locations.offset_or_index = (
        _ABSENT
    )
    for step in steps:
        position = _code_attribute(serializer, pending, position, step, depth)
    _code_pending_addresses(serializer, pending, depth)
    return position
