"""Codes `.debug_info`: the units and their trees of debugging information entries (DIEs).

A DIE that is referenced is marked as a referent, and a reference is coded as an index among the referents. Those are
the types and abstract functions that variants have in common, so the index does not change with the code.
"""

from multidiff.core.codecs.dwarf import state as streams
from multidiff.core.codecs.dwarf.abbreviations import MAX_CODES, read_abbreviations
from multidiff.core.codecs.dwarf.attributes import code_attributes
from multidiff.core.codecs.dwarf.staging import finish_staging
from multidiff.core.codecs.dwarf.state import MAX_DEPTH, DwarfSerializer, mark_covered
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import (
    code_bytes,
    code_field,
    code_varint,
    load_field,
    peek_input,
    store_field,
    store_leb,
)
from multidiff.core.language import helper, inlined
from multidiff.core.language.primitives import fill, is_below, is_encoding
from multidiff.core.support.arena import PADDING
from multidiff.core.support.failures import require

_HEADER_SIZE = 12
_SUPPORTED_UNIT_TYPES = (1, 3)
# A shared abbreviation table is parsed again for each unit. This limit bounds the work for a crafted file.
_MAX_REREAD_FACTOR = 64


@inlined
def _code_sibling(serializer: DwarfSerializer, depth: int, position: int) -> None:
    if serializer.tree.siblings[depth]:
        code_field(serializer, streams.DERIVED, serializer.tree.siblings[depth], 4, position - serializer.unit.start)
        serializer.tree.siblings[depth] = 0


@helper
def _code_tree(serializer: DwarfSerializer, position: int, end: int) -> int:
    tree, abbreviations, depth = serializer.tree, serializer.abbreviations, 0
    while position < end:
        _code_sibling(serializer, depth, position)
        referent_count = tree.referent_count
        is_referent = (
            is_encoding()
            and referent_count < len(serializer.all_referents)
            and serializer.all_referents[referent_count] == position
        )
        code = code_varint(serializer, streams.DIES, (peek_input(serializer, position, 0) << 1) | is_referent)
        if code & 1 and referent_count < len(serializer.referents):
            serializer.referents[referent_count], tree.referent_count = position, referent_count + 1
        code >>= 1
        position = store_leb(serializer, position, code)
        if not code:
            depth = max(depth - 1, 0)
            continue
        is_defined = is_below(code, MAX_CODES) and abbreviations.by_code[code].table == abbreviations.table
        require(is_defined, "DWARF: abbreviation code {} is undefined", code)
        abbreviation = abbreviations.by_code[code]
        position = code_attributes(
            serializer, position, abbreviations.steps[abbreviation.first_step : abbreviation.end_step], depth
        )
        tree.origins[depth + 1] = tree.origins[depth]
        depth += abbreviation.has_children
        require(depth < MAX_DEPTH, "DWARF: DIE depth reaches the limit {}", MAX_DEPTH)
    for level in range(depth + 1):
        _code_sibling(serializer, level, position)
    return position


@helper
def _code_unit(serializer: DwarfSerializer, position: int, section_end: int) -> int:
    """Code one unit. Return its end, or -1 if the next unit cannot be located."""
    unit, table, tables = serializer.unit, serializer.abbreviations, serializer.sections[Kind.DEBUG_ABBREV]
    end = position + 4 + code_field(serializer, streams.DERIVED, position, 4, section_end - position - 4)
    code_bytes(serializer, streams.HEADERS, position + 4, _HEADER_SIZE - 5)
    unit.start, unit.version = position, load_field(serializer, position + 4, 2)
    first_die = code_bytes(serializer, streams.HEADERS, position + _HEADER_SIZE - 1, 1 if unit.version == 5 else 0)
    mark_covered(serializer, position, first_die)
    if not first_die <= end <= section_end:
        return -1
    unit.address_size = load_field(serializer, position + (7 if unit.version == 5 else 10), 1)
    offset = tables.start + load_field(serializer, position + (8 if unit.version == 5 else 6), 4)
    is_supported = 2 <= unit.version <= 4 or (
        unit.version == 5 and load_field(serializer, position + 6, 1) in _SUPPORTED_UNIT_TYPES
    )
    is_within_budget = table.bytes_read <= _MAX_REREAD_FACTOR * (len(serializer.data) + PADDING)
    if is_supported and is_within_budget and (unit.address_size == 4 or unit.address_size == 8) and offset < tables.end:
        if offset != table.offset:
            table.offset = offset
            read_abbreviations(serializer, table, offset, tables.end)
        serializer.tree.next_string_index = 0
        fill(unit.next_indexes, 0)
        fill(unit.last_address_indexes, 0)
        require(_code_tree(serializer, first_die, end) == end, "DWARF: a DIE crosses the unit end {}", end)
        for staging in unit.stagings:
            finish_staging(serializer, staging)
        mark_covered(serializer, position, end)
    return end


@helper
def code_units(serializer: DwarfSerializer) -> None:
    position, end = serializer.sections[Kind.DEBUG_INFO].start, serializer.sections[Kind.DEBUG_INFO].end
    while 0 <= position <= end - _HEADER_SIZE:
        position = _code_unit(serializer, position, end)


@helper
def store_references(serializer: DwarfSerializer) -> None:
    for reference in serializer.references[: serializer.tree.reference_count]:
        require(
            is_below(reference.referent, serializer.tree.referent_count),
            "DWARF: referent index {} is not below {}",
            reference.referent,
            serializer.tree.referent_count,
        )
        store_field(serializer, reference.position, 4, serializer.referents[reference.referent] - reference.unit_start)
