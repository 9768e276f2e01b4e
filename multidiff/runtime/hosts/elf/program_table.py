"""Frees space for more program headers.

The table must grow in place, after the ELF header, because GNU strip corrupts a file whose table has moved. The notes
after it are shifted, and remain in the first page, where core dumps and profilers look for the build ID. The dynamic
linker's tables that then overlap are evicted, which needs only a new address in `.dynamic`.
"""

import bisect
from typing import NamedTuple

from ...formats import elf
from ...ranges import align_up
from ..linked import PAGE_SIZE

# Maps the tag of each table's address to the tag of its size, if it has one.
_DYNAMIC_TABLES = {
    elf.DT_HASH: None,
    elf.DT_GNU_HASH: None,
    elf.DT_SYMTAB: None,
    elf.DT_VERSYM: None,
    elf.DT_VERDEF: None,
    elf.DT_VERNEED: None,
    elf.DT_STRTAB: elf.DT_STRSZ,
    elf.DT_RELA: elf.DT_RELASZ,
    elf.DT_RELR: elf.DT_RELRSZ,
    elf.DT_JMPREL: elf.DT_PLTRELSZ,
}
# patchelf grows the table again. It moves sections in index order, and stops at the first one beyond the table.
_PATCHELF_RESERVE_SIZE = 8 * elf.PROGRAM_ROW.size
# Before 0.18, patchelf moves these tables but leaves their old addresses in `.dynamic`.
_TAGS_MISSED_BY_PATCHELF = (elf.DT_VERDEF, elf.DT_RELR)
_NOTE_ALIGNMENT = 16


class TableGrowth(NamedTuple):
    """The indices of the sections that are shifted by `distance`, and of those that are evicted."""

    shifted: list[int]
    distance: int
    evicted: list[int]
    end: int
    """The end of the table and the shifted sections. Nothing else remains before this offset."""


def plan_table_growth(image: elf.Elf, header_count: int) -> TableGrowth | None:
    """Return what must move for the table to have `header_count` entries, or None if that is impossible."""
    first, *others = image.list_load_segments()
    if first.offset:
        return None
    # The first segment can grow into the padding after it.
    limits = (min(other.offset, (other.address - first.address) & -PAGE_SIZE) for other in others)
    capacity = max(first.file_size, min(limits, default=0) if first.file_size == first.memory_size else 0)
    sections_by_offset = sorted((section.offset, index) for index, section in enumerate(image.sections) if section.size)
    tables, end = _find_movable_tables(image), elf.HEADER_SIZE + header_count * elf.PROGRAM_ROW.size
    shifted: list[int] = []
    evicted: list[int] = []
    distance = 0
    fragile_offsets = [
        entry.value - first.address for entry in image.read_dynamic_entries() if entry.tag in _TAGS_MISSED_BY_PATCHELF
    ]
    for offset, index in sections_by_offset:
        section = image.sections[index]
        needs_patchelf_space = evicted or any(
            offset <= fragile_offset < end + _PATCHELF_RESERVE_SIZE for fragile_offset in fragile_offsets
        )
        if offset >= end + (_PATCHELF_RESERVE_SIZE if needs_patchelf_space else 0):
            break
        if section.address in tables and tables[section.address] in (None, section.size):
            evicted.append(index)
        elif offset >= end:
            break
        elif section.type == elf.SHT_NOTE or section.name == ".interp":
            distance = distance or align_up(end - offset, _NOTE_ALIGNMENT)
            shifted.append(index)
            end = offset + distance + section.size
        else:
            return None
    return TableGrowth(shifted, distance, evicted, end) if end <= capacity else None


def count_spare_headers(image: elf.Elf, requested_count: int) -> int:
    """Return how many of `requested_count` more headers fit, with space left for patchelf."""
    min_count = image.program_count + _PATCHELF_RESERVE_SIZE // elf.PROGRAM_ROW.size
    return bisect.bisect(
        range(1, requested_count + 1),
        False,
        key=lambda added_count: plan_table_growth(image, min_count + added_count) is None,
    )


def _find_movable_tables(image: elf.Elf) -> dict[int, int | None]:
    """Map each movable table's address to the size that `.dynamic` gives it."""
    values = {entry.tag: entry.value for entry in image.read_dynamic_entries()}
    tables = {values[tag]: values.get(size or -1) for tag, size in _DYNAMIC_TABLES.items() if tag in values}
    # Some linkers include the PLT's relocations in the range of the others.
    if 0 <= values.get(elf.DT_JMPREL, -1) - values.get(elf.DT_RELA, 0) < values.get(elf.DT_RELASZ, 0):
        del tables[values[elf.DT_JMPREL]]
    return tables


def find_table_entries(image: elf.Elf, table: elf.Section) -> list[elf.DynamicEntry]:
    return [
        entry for entry in image.read_dynamic_entries() if entry.tag in _DYNAMIC_TABLES and entry.value == table.address
    ]


def find_spare_program_header(image: elf.Elf, at_any_cost: bool) -> int | None:
    """Return the index of a header that loading does not need. With `at_any_cost`, it may be the build ID's."""
    headers = image.read_program_headers()
    properties = {header.offset for header in headers if header.type == elf.PT_GNU_PROPERTY}
    unused, table_headers = [], []
    listed_twice: list[int] = []
    notes: list[int] = []
    for index, header in enumerate(headers):
        if header.type == elf.PT_NULL:
            unused.append(index)
        elif header.type == elf.PT_NOTE:
            (listed_twice if header.offset in properties else notes).append(index)
        elif header.type == elf.PT_PHDR and not image.has_interpreter:
            table_headers.append(index)
    return max(unused or listed_twice or table_headers or notes * at_any_cost, default=None)
