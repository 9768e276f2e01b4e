"""Keeps every load segment from becoming empty.

patchelf moves the dynamic linker's tables to a new segment. If that leaves another segment with no section, GNU strip
gives it an offset that glibc rejects. So a segment that holds only such tables gets a one-byte section.
"""

from collections.abc import Collection, Sequence

from ...formats import elf
from ...ranges import Range, find_uncovered_ranges

NAME = ".anchor"
_UNMOVED_SECTION_TYPES = (elf.SHT_PROGBITS, elf.SHT_NOBITS)


def _list_sections_in(load: elf.ProgramHeader, sections: Collection[elf.SectionHeader]) -> list[elf.SectionHeader]:
    return [
        section
        for section in sections
        if section.flags & elf.SHF_ALLOC and section.size and 0 <= section.address - load.address < load.memory_size
    ]


def remove_empty_segments(
    image: elf.Elf, program: Sequence[elf.ProgramHeader], sections: Collection[elf.SectionHeader]
) -> list[elf.ProgramHeader]:
    """Return `program` without the load segments that have lost all their sections."""
    old_sections = image.read_section_headers()
    had_sections = [load for load in image.list_load_segments() if _list_sections_in(load, old_sections)]

    def is_emptied(header: elf.ProgramHeader) -> bool:
        is_later_load = header.type == elf.PT_LOAD and header.offset > 0
        if not is_later_load or _list_sections_in(header, sections):
            return False
        return any(0 <= header.address - load.address < load.memory_size for load in had_sections)

    return [header for header in program if not is_emptied(header)]


def find_anchor_offset(
    load: elf.ProgramHeader, program: Sequence[elf.ProgramHeader], sections: Collection[elf.SectionHeader], table: Range
) -> int | None:
    """Return the offset of an unused byte in or just after `load`, or None if it needs no anchor.

    `sections` are those stored among the segments, and `table` is the byte range of the program headers.
    """
    holds_table = 0 <= table.start - load.offset < load.file_size
    if (
        not load.offset
        or holds_table
        or any(section.type in _UNMOVED_SECTION_TYPES for section in _list_sections_in(load, sections))
    ):
        return None
    other_loads = [header for header in program if header.type == elf.PT_LOAD and header != load]
    used = [Range(0, load.offset), *(Range(header.offset, header.file_size) for header in other_loads)]
    used += [Range(section.offset, section.size) for section in sections if section.type != elf.SHT_NOBITS]
    end = load.address + load.memory_size
    can_grow = load.memory_size == load.file_size and all(header.address != end for header in other_loads)
    limit = load.offset + load.file_size + can_grow
    return next((gap.start for gap in find_uncovered_ranges(used, limit) if gap.start < limit), None)
