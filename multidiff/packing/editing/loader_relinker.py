"""Extends the runtime's ELF relinker with the edits that adding a loader needs."""

import functools
from collections.abc import Mapping
from typing import Any

from multidiff.packing.editing.dependencies import NO_DYNAMIC_CHANGE, DynamicChange
from multidiff.runtime.errors import require
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.edits import Edits, Extent
from multidiff.runtime.hosts.elf import anchors
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.elf.relinking import TABLE_ALIGNMENT, NewSection, NewSegment, Relinker, move_header
from multidiff.runtime.hosts.linked import ContainerMove, References
from multidiff.runtime.ranges import Range, align_up


class LoaderRelinker(Relinker):
    def __init__(self, image: elf.Elf, source: Extent, *, dynamic_change: DynamicChange, **options: Any) -> None:
        self._overflow = dynamic_change.overflow
        dynamic_indices = [index for index, section in enumerate(image.sections) if section.type == elf.SHT_DYNAMIC]
        require(not self._overflow or len(dynamic_indices) == 1, f"it has {len(dynamic_indices)} dynamic sections")
        grown_sections = dynamic_indices if self._overflow else []
        super().__init__(image, source, added_strings=dynamic_change.strings, grown_sections=grown_sections, **options)
        self.patches += dynamic_change.patches
        for index in grown_sections:
            self._move_dynamic(index)

    def reserve_addresses(self, size: int) -> int:
        """Reserve `size` unmapped addresses below the segments that are added next, and return the first."""
        start = align_up(self._end_address, self._splitter.page)
        self._end_address = start + size
        return start

    def add_unloaded_section(self, name: str, contents: bytes) -> None:
        self._unloaded.append((len(self._sections), contents))
        self._set_section_header(NewSection(name, 0, Edits(len(contents))), 0, 0, 0)

    def _move_dynamic(self, index: int) -> None:
        """Move `.dynamic` to a new segment, with the new entries before its terminator."""
        old, overflow = self._image.sections[index].byte_range, self._overflow
        used_size = (
            next(entry.position for entry in self._image.read_dynamic_entries() if entry.tag == elf.DT_NULL) - old.start
        )
        require(0 <= used_size < old.size, "it has no dynamic section")
        contents = Edits(old.size + len(overflow))
        contents.writes.append((used_size, overflow))
        sections = [NewSection(index, 0, contents), NewSection(anchors.NAME, contents.size, Edits(1))]
        address = self._place_segments([NewSegment(elf.PF_R | elf.PF_W, sections)], TABLE_ALIGNMENT)
        offset = self._sections[index].offset
        self._change_section(index, flags=elf.SHF_ALLOC | elf.SHF_WRITE)
        self._relocate_range(Range(old.start, used_size), offset)
        self._relocate_range(Range(old.start + used_size, old.size - used_size), offset + used_size + len(overflow))
        for row, header in enumerate(self._program):
            if header.type == elf.PT_DYNAMIC:
                sized = header._replace(flags=elf.PF_R | elf.PF_W, file_size=contents.size, memory_size=contents.size)
                self._program[row] = move_header(sized, offset, address)


def compact_for_loader(
    file: LinkedElf,
    source: Extent,
    references: Mapping[ContainerMove, References],
    added_segments: int,
    dynamic_change: DynamicChange = NO_DYNAMIC_CHANGE,
) -> LoaderRelinker:
    """Like `file.compact`, with program headers for `added_segments` more segments. Raises Malformed."""
    create_relinker = functools.partial(LoaderRelinker, dynamic_change=dynamic_change)
    return file.compact_with(create_relinker, source, references, added_segments)
