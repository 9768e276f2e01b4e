"""Tracks value numbering through a piece, to find the role of each operand and the last use of each value."""

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode import tokens
from multidiff.core.codecs.bitcode.items import CODE, COUNT, ID, OPERANDS, skip_item
from multidiff.core.codecs.bitcode.outline import Entity
from multidiff.core.codecs.bitcode.roles import (
    RELATIVE_VALUE,
    SIGNED_VALUE,
    TYPE,
    assign_roles,
)
from multidiff.core.language import Bytes, Span, Struct, Words, helper, kernel
from multidiff.core.language.primitives import local_span

LAST_USE = 0x80
"""The flag in an operand's role that marks the last use of a value."""
EFFECT, ARGUMENTS = ID, CODE
"""The offsets in `roles` of an item's effect on the counters and, if the item enters a function, its argument count."""

_VALUE_DEFINING_CODES = (2, 3, 6, 7, 8, 16, 19, 20, 23, 26, 27, 28, 29, 38, 40, 41, 43, 46, 50, 51, 52, 56, 58, 59)
_TERMINATOR_CODES = (10, 11, 12, 15, 31, 39, 48, 49)
_INVOKE, _CALL = 13, 34
MAX_ARGUMENTS = 0xFF
_STACK_SIZE = layout.MAX_DEPTH + 1


class LocalValue(Struct):
    """A value of the current function: the offset of the item that defines it, and of the last operand to use it so
    far.
    """

    defining_item: int
    last_use: int


@helper
def resolve_value_id(role: int, operand: int, value_count: int) -> int:
    if role == SIGNED_VALUE:
        return value_count + (operand >> 1) * (2 * (operand & 1) - 1)
    return value_count - ((operand << 32) >> 32) if role == RELATIVE_VALUE else operand


@helper
def _get_type_detail(types: Span[Entity], type_id: int) -> int:
    return types[type_id].detail if 0 <= type_id < len(types) else 0


@helper
def _determine_effect(block: int, in_function: bool, items: Words, item: int, roles: Bytes, types: Span[Entity]) -> int:
    code = items[item + CODE]
    if block == layout.METADATA:
        is_strings = code == layout.METADATA_STRINGS
        return tokens.STRINGS if is_strings else tokens.NODE if layout.is_metadata_node(code) else tokens.NOTHING
    if block == layout.CONSTANTS:
        return (
            tokens.SETS_TYPE
            if code == layout.SET_TYPE
            else tokens.LOCAL_CONSTANT
            if in_function
            else tokens.UNUSED_VALUE
        )
    if block == layout.MODULE:
        return tokens.UNUSED_VALUE if code in layout.GLOBALS else tokens.NOTHING
    if block == layout.FUNCTION and (code == _CALL or code == _INVOKE):
        for operand in range(item + OPERANDS, skip_item(items, item)):
            if roles[operand] == TYPE:
                if _get_type_detail(types, items[operand]) & 1:
                    return tokens.UNUSED_VALUE
                break
        return tokens.ENDS_BLOCK if code == _INVOKE else tokens.NOTHING
    if block == layout.FUNCTION and code in _VALUE_DEFINING_CODES:
        return tokens.UNUSED_VALUE
    if block == layout.FUNCTION and code in _TERMINATOR_CODES:
        return tokens.ENDS_BLOCK
    return tokens.NOTHING


@kernel
def analyze_items(
    items: Words,
    prologue_size: int,
    types: Span[Entity],
    bodies: Span[Entity],
    global_count: int,
    values: Span[LocalValue],
    roles: Bytes,
) -> None:
    """Fill `roles` for all `items`. Each value starts as unused, and is marked as live when a use is found."""
    blocks = local_span(int, _STACK_SIZE)
    item = depth = body_index = local_count = 0
    while item < len(items):
        abbreviation_id, code, block = items[item + ID], items[item + CODE], blocks[depth]
        in_function = depth > 1 and blocks[2] == layout.FUNCTION
        assign_roles(block, items, item, global_count + local_count, roles)
        if abbreviation_id == layout.END_BLOCK:
            depth -= 1
        elif abbreviation_id == layout.ENTER_BLOCK:
            depth += 1
            blocks[depth] = code
            if code == layout.FUNCTION:
                detail = _get_type_detail(types, bodies[body_index].digest) if body_index < len(bodies) else 0
                body_index += item >= prologue_size
                local_count = roles[item + ARGUMENTS] = min(detail >> 1, MAX_ARGUMENTS)
                for argument in range(local_count):
                    values[argument].defining_item = values[argument].last_use = -1
        elif abbreviation_id >= layout.UNABBREVIATED:
            for operand in range(item + OPERANDS, item + OPERANDS + items[item + COUNT]):
                role = roles[operand]
                local_index = resolve_value_id(role, items[operand], global_count + local_count) - global_count
                if (role == RELATIVE_VALUE or role == SIGNED_VALUE) and 0 <= local_index < local_count:
                    defining_item, previous_use = values[local_index].defining_item, values[local_index].last_use
                    if defining_item >= 0 and roles[defining_item + EFFECT] == tokens.UNUSED_VALUE:
                        roles[defining_item + EFFECT] = tokens.LIVE_VALUE
                    if previous_use >= 0:
                        roles[previous_use] &= LAST_USE - 1
                    roles[operand] |= LAST_USE
                    values[local_index].last_use = operand
            effect = roles[item + EFFECT] = _determine_effect(block, in_function, items, item, roles, types)
            if in_function and (effect == tokens.UNUSED_VALUE or effect == tokens.LOCAL_CONSTANT):
                values[local_count].defining_item, values[local_count].last_use = item, -1
                local_count += 1
        item = skip_item(items, item)
