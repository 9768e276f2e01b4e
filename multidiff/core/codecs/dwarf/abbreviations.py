"""Parses abbreviation tables into a list of coding steps, one per attribute."""

import numpy as np

from multidiff.core.codecs.serializing.fields import Serializer, load_field, load_leb
from multidiff.core.language import I32, U8, Span, Struct, helper
from multidiff.core.support.arena import Arena, allocate_span, allocate_zeros

# The actions, which select how an attribute is coded.
PLAIN, TEXT, BLOCK, STRING_OFFSET, STRING_INDEX, REFERENCE, SIBLING, ADDRESS, ADDRESS_INDEX, LENGTH = range(10)
RANGE_LIST, LOCATION_LIST, RANGE_LIST_INDEX, LOCATION_LIST_INDEX, TABLE_BASE, ASCENDING, UNKNOWN = range(10, 17)
LEB, ADDRESS_WIDE = 0, 255
"""Special widths: a LEB128, and the unit's address size."""
_ACTION, _WIDTH = range(2)

LOW_PC, TYPE, ADDRESS_BASE, RANGE_LISTS_BASE, LOCATION_LISTS_BASE = 0x11, 0x49, 0x73, 0x74, 0x8C
_SIBLING, _LOCATION, _LINE_TABLE, _HIGH_PC, _FRAME_BASE, _RANGES, _VIEWS = 0x01, 0x02, 0x10, 0x12, 0x40, 0x55, 0x2137
_DATA_4, _DATA_8, _SECTION_OFFSET, _FLAG_PRESENT, _IMPLICIT = 0x06, 0x07, 0x17, 0x19, 0x21
MAX_CODES, _MAX_STEPS = 1 << 14, 1 << 17

_FORMS = np.full((0x1F22, 2), (UNKNOWN, 0), np.uint8)
for _action, _widths in {
    PLAIN: {0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x0D: LEB, 0x0F: LEB, 0x11: 1, 0x12: 2, 0x14: 8, 0x15: LEB}
    | {0x10: 4, 0x17: 4, 0x1C: 4, 0x1D: 4, 0x1E: 16, 0x1F: 4, 0x20: 8, 0x24: 8}
    | {0x1F01: LEB, 0x1F02: LEB, 0x1F20: 4, 0x1F21: 4},
    TEXT: {0x08: 0},
    BLOCK: {0x03: 2, 0x04: 4, 0x09: LEB, 0x0A: 1, 0x18: LEB},
    STRING_OFFSET: {0x0E: 4},
    STRING_INDEX: {0x1A: LEB, 0x25: 1, 0x26: 2, 0x27: 3, 0x28: 4},
    REFERENCE: {0x13: 4},
    ADDRESS: {0x01: ADDRESS_WIDE},
    ADDRESS_INDEX: {0x1B: LEB, 0x29: 1, 0x2A: 2, 0x2B: 3, 0x2C: 4},
    LOCATION_LIST_INDEX: {0x22: LEB},
    RANGE_LIST_INDEX: {0x23: LEB},
}.items():
    for _form, _width in _widths.items():
        _FORMS[_form] = _action, _width


class AttributeStep(Struct):
    action: U8
    width: U8
    attribute: I32


class DwarfAbbreviation(Struct):
    table: int
    """The ID of the last table that defined this code."""
    first_step: I32
    end_step: I32
    has_children: bool


class AbbreviationTable(Struct):
    offset: int
    table: int
    bytes_read: int
    by_code: Span[DwarfAbbreviation]
    steps: Span[AttributeStep]


@helper
def allocate_abbreviations(abbreviations: AbbreviationTable, scratch: Arena) -> None:
    abbreviations.by_code = allocate_zeros(scratch, DwarfAbbreviation, MAX_CODES)
    abbreviations.steps = allocate_span(scratch, AttributeStep, _MAX_STEPS)


@helper
def _select_action(attribute: int, form: int) -> int:
    if not 0 <= form < len(_FORMS):
        return UNKNOWN
    action = _FORMS[form, _ACTION]
    if attribute == _HIGH_PC and (form == _DATA_4 or form == _DATA_8):
        return LENGTH
    if form == _SECTION_OFFSET or form == _DATA_4:
        if attribute == _RANGES or attribute == _LOCATION or attribute == _FRAME_BASE:
            return RANGE_LIST if attribute == _RANGES else LOCATION_LIST
        if attribute in (ADDRESS_BASE, RANGE_LISTS_BASE, LOCATION_LISTS_BASE):
            return TABLE_BASE
        if attribute == _LINE_TABLE or attribute == _VIEWS:
            return ASCENDING
    return SIBLING if action == REFERENCE and attribute == _SIBLING else action


@helper
def read_abbreviations(serializer: Serializer, abbreviations: AbbreviationTable, position: int, end: int) -> None:
    """Parse the table at `position`. Its ID is the count of bytes read before it, so old entries need no clearing."""
    abbreviations.table = abbreviations.bytes_read + 1
    start, step_count = position, 0
    while position < end:
        code, position = load_leb(serializer, position)
        position = load_leb(serializer, position)[1] + 1
        if not 0 < code < MAX_CODES or position >= end:
            break
        abbreviation = abbreviations.by_code[code]
        abbreviation.table, abbreviation.first_step = abbreviations.table, step_count
        abbreviation.has_children = load_field(serializer, position - 1, 1) != 0
        while position < end:
            attribute, position = load_leb(serializer, position)
            form, position = load_leb(serializer, position)
            if form == _IMPLICIT:
                position = load_leb(serializer, position)[1]
            if not form or position > end or step_count == _MAX_STEPS:
                break
            if form not in (_IMPLICIT, _FLAG_PRESENT):
                step = abbreviations.steps[step_count]
                step.action, step.attribute = _select_action(attribute, form), attribute
                step.width = _FORMS[form, _WIDTH] if step.action != UNKNOWN else 0
                step_count += 1
        abbreviation.end_step = step_count
    abbreviations.bytes_read = abbreviations.table + position - start
