"""Codes lists that are stored in index order, which may differ from the order in which DIEs reference them.

A list's offset depends on lists that are not decoded yet. So the decoder writes a unit's lists in reference order into
the range that they occupy together, and sorts them at the end of the unit. The offset table is then derived.
"""

from multidiff.core.codecs.dwarf.addresses import locate_in_section
from multidiff.core.codecs.dwarf.lists import code_list
from multidiff.core.codecs.dwarf.state import DERIVED, DwarfSerializer, StagedList, Staging, mark_covered
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import code_varint, peek_input, store_field
from multidiff.core.language import helper
from multidiff.core.language.primitives import copy, is_below, is_encoding
from multidiff.core.support.arena import allocate_zeros, copy_with_padding
from multidiff.core.support.failures import require

_OFFSET_SIZE = 4


@helper
def _start_staging(serializer: DwarfSerializer, staging: Staging, kind: int) -> None:
    """Read the offset count, which directly precedes the offset table, and allocate `staging`."""
    base = serializer.unit.table_bases[kind]
    count = code_varint(serializer, DERIVED, peek_input(serializer, serializer.sections[kind].start + base - 4, 4))
    staging.base, staging.table = base, locate_in_section(serializer, kind, base, _OFFSET_SIZE * count)
    require(
        0 < count <= len(serializer.data) and staging.table >= 0,
        "DWARF: invalid table of {} lists at offset {}",
        count,
        base,
    )
    staging.lists, staging.size = allocate_zeros(serializer.arena, StagedList, count), _OFFSET_SIZE * count
    mark_covered(serializer, staging.table, staging.table + staging.size)


@helper
def code_staged_list(serializer: DwarfSerializer, kind: int, index: int, origin: int) -> int:
    unit, staging = serializer.unit, serializer.unit.stagings[kind - Kind.DEBUG_LOCLISTS]
    if not staging.lists:
        _start_staging(serializer, staging, kind)
    require(is_below(index, len(staging.lists)), "DWARF: list index {} is not below {}", index, len(staging.lists))
    if staging.lists[index].size:
        return origin
    offset = staging.base + (
        peek_input(serializer, staging.table + _OFFSET_SIZE * index, 4) if is_encoding() else staging.size
    )
    unit.has_list_ended = False
    origin = code_list(serializer, kind, offset, origin)
    staged = staging.lists[index]
    staged.offset, staged.size = staging.size, unit.next_lists[kind] - offset
    require(unit.has_list_ended, "DWARF: list {} has no terminator", index)
    staging.size += staged.size
    return origin


@helper
def finish_staging(serializer: DwarfSerializer, staging: Staging) -> None:
    if not staging.lists:
        return
    list_bytes = serializer.data[staging.table :][: 0 if is_encoding() else staging.size]
    unsorted, offset = copy_with_padding(serializer.arena, list_bytes), _OFFSET_SIZE * len(staging.lists)
    for index, staged in enumerate(staging.lists):
        require(staged.size > 0, "DWARF: list {} is never referenced", index)
        store_field(serializer, staging.table + _OFFSET_SIZE * index, _OFFSET_SIZE, offset)
        if not is_encoding():
            copy(unsorted[staged.offset :][: staged.size], list_bytes[offset:])
        offset += staged.size
    staging.lists = staging.lists[:0]
