"""Lays out a linked ELF file again, with ranges removed and segments added. Retained bytes keep their addresses.

A load segment is split around each hole, whose whole pages are removed. New segments get addresses above all others. In
the file they follow the old ones, since dwz requires all loaded bytes to precede the debug information.
"""

import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...errors import Malformed
from ...formats import elf
from ...ranges import Range, align_up, find_uncovered_ranges, is_zeros
from ..edits import Edits, Extent, RangeCopy
from ..linked import Patch
from . import anchors, renumbering, splitting
from .program_table import TableGrowth, find_spare_program_header, find_table_entries, plan_table_growth
from .splitting import Hole, SegmentSplitter, StringTableLocation

_MAX_ALIGNMENT, _MAX_UNLOADED_ALIGNMENT = 1 << 21, 1 << 12
_ADDRESS_LIMIT = 1 << 56
TABLE_ALIGNMENT = 8
_TABLE_OFFSETS, _TABLE_OFFSETS_OFFSET = struct.Struct("<QQ"), 32
_TABLE_COUNTS, _TABLE_COUNTS_OFFSET = struct.Struct("<HHHH"), 56


class NewSection(NamedTuple):
    identity: int | str
    """The index of a section that moves here, or the name of a new one."""
    start: int
    """The offset from the address that `add_segments` returns."""
    contents: Edits


class NewSegment(NamedTuple):
    flags: int
    sections: Sequence[NewSection]

    @property
    def span(self) -> Range:
        first, last = self.sections[0], self.sections[-1]
        return Range(first.start, last.start + last.contents.size - first.start)


def find_layout_problem(image: elf.Elf) -> str | None:
    """Return why `image` cannot be laid out again, or None if it can."""
    program = image.read_program_headers()
    if not any(header.type == elf.PT_LOAD for header in program) or not 0 < image.names_section < len(image.sections):
        return "it has no segments or no sections"
    if len(image.sections) > elf.SHN_LORESERVE - splitting.MAX_ADDED_SECTIONS:
        return f"it has too many sections: {len(image.sections)}"
    for header in program:
        is_unusual = header.alignment > _MAX_ALIGNMENT or header.alignment & (header.alignment - 1)
        if is_unusual or header.offset + header.file_size > len(image.data) or not _is_addressable(header):
            return f"its segment at offset {header.offset} has an invalid alignment, size or address"
    are_names_loaded = image.sections[image.names_section].flags & elf.SHF_ALLOC
    if are_names_loaded or not all(_is_addressable(header) for header in image.read_section_headers()):
        return "its section names are loaded, or a section header has a value beyond 2**56"
    return None


def has_trailer(image: elf.Elf) -> bool:
    """Return whether data is appended to the file, such as a signature or an archive that the program reads."""
    table_end = image.section_table + len(image.sections) * elf.SECTION_ROW.size
    return not is_zeros(image.data[max(table_end, _get_end_offset(image, image.sections)) :])


def _is_addressable(header: elf.ProgramHeader | elf.SectionHeader) -> bool:
    return max(header) < _ADDRESS_LIMIT


def _get_end_offset(image: elf.Elf, sections: Collection[elf.Section]) -> int:
    """Return the offset at which the last of `sections` and of the segments ends."""
    segments = (header.offset + header.file_size for header in image.read_program_headers())
    return max([*segments, *(section.offset + section.size for section in sections if section.size)])


class Relinker:
    """Builds the new layout. Positions are offsets in the original file, which is stored at `source`."""

    def __init__(
        self,
        image: elf.Elf,
        source: Extent,
        *,
        vacated: Sequence[Range],
        holes: Sequence[Range],
        added_segments: int,
        zeros: Sequence[Range] = (),
        moved_sections: Collection[int] = (),
        dropped_sections: Collection[int] = (),
        added_strings: bytes = b"",
        grown_sections: Collection[int] = (),
    ) -> None:
        """The `vacated` ranges become zeros. Of those, `holes` may be unmapped, and `zeros` must remain readable.

        `added_strings` are appended to `.dynstr`. A subclass moves each of `grown_sections` to a segment of its own.
        Raises Malformed if the file cannot be laid out again.
        """
        if reason := find_layout_problem(image):
            raise Malformed(reason)
        self._image, self._source = image, source
        self._names = bytes(image.read_section(image.sections[image.names_section]))
        self._loaded_end = _get_end_offset(
            image, [section for section in image.sections if section.flags & elf.SHF_ALLOC]
        )
        retained = (
            candidate
            for section_index, candidate in enumerate(image.sections)
            if section_index != image.names_section and section_index not in dropped_sections
        )
        self._end = _get_end_offset(image, list(retained))
        unloaded = (header.alignment for header in image.read_section_headers() if not header.flags & elf.SHF_ALLOC)
        self._unloaded_alignment = min(max([1, *unloaded]), _MAX_UNLOADED_ALIGNMENT)
        self._added_strings, self._grown_count = added_strings, len(grown_sections)
        self._dropped = sorted(dropped_sections)
        self.patches: list[Patch] = list(renumbering.renumber_symbols(image, self._dropped))
        """The patches, which are written after the copies."""
        self._program: list[elf.ProgramHeader] = []
        self._evicted: list[int] = []
        """The indices of the tables that the program headers displaced, until a new segment takes them."""
        self._relocated: list[RangeCopy] = []
        self._added: list[elf.ProgramHeader] = []
        self._additions: list[tuple[int, Edits]] = []
        self._unloaded: list[tuple[int, bytes]] = []
        dropped = [image.sections[index].byte_range for index in dropped_sections]
        self._uncopied = [
            *vacated,
            *dropped,
            self._get_old_table_range(),
            image.sections[image.names_section].byte_range,
        ]
        self._split_and_grow_table(holes, zeros, dropped, moved_sections, added_segments)
        self._add_anchors({*moved_sections, *self._evicted, *grown_sections})
        self._end_address = max(
            header.address + header.memory_size for header in self._program if header.type == elf.PT_LOAD
        )
        if self._evicted and not added_segments:
            self.add_segments([NewSegment(elf.PF_R, [])], TABLE_ALIGNMENT)

    @property
    def copies(self) -> list[RangeCopy]:
        """The ranges that are copied from the original. They are final once the last segment is added."""
        boundary, names = self._loaded_end, self._image.sections[self._image.names_section]
        loaded = find_uncovered_ranges([*self._uncopied, Range(boundary, self._end - boundary)], self._end)
        unloaded = find_uncovered_ranges([*self._uncopied, Range(0, boundary)], self._end)
        copied = (
            RangeCopy(part, self._shift_offset(part.start)) for part in (*loaded, *unloaded) if part.end <= self._end
        )
        return [*copied, *self._relocated, RangeCopy(names.byte_range, self._shift_offset(self._end))]

    def add_segments(self, segments: Sequence[NewSegment], alignment: int) -> int:
        """Add `segments`, and return the base address of their sections, which is a multiple of `alignment`.

        A section's size is fixed now, but its writes are read only by `finish`. The first segment that is added must be
        read-only, because the evicted tables are inserted before its sections.
        """
        evicted, self._evicted = self._evicted, []
        tables, tables_size = [], 0
        for index in evicted:
            tables.append(NewSection(index, tables_size, self._grow_table(index)))
            tables_size = align_up(tables_size + tables[-1].contents.size, TABLE_ALIGNMENT)
        tables_size = align_up(tables_size, alignment)
        sections = [
            [section._replace(start=section.start + tables_size) for section in segment.sections]
            for segment in segments
        ]
        sections[0] = tables + (sections[0] or [NewSection(anchors.NAME, tables_size, Edits(1))])
        base = self._place_segments(list(map(NewSegment, (segment.flags for segment in segments), sections)), alignment)
        for index in evicted:
            self._update_table_references(index)
        return base + tables_size

    def finish(self) -> Edits:
        image, file = self._image, Edits(self._shift_offset(self._end), keeps_original=False)
        file.writes += [(position, self._source.slice(source)) for source, position in self.copies]
        file.writes += [
            (start + offset, contents) for start, edits in self._additions for offset, contents in edits.writes
        ]
        file.writes += [(self._get_new_offset(position), contents) for position, contents in self.patches]
        for index, section in enumerate(image.sections):
            if section.type and not section.flags & elf.SHF_ALLOC and section.offset >= self._loaded_end:
                self._change_section(index, offset=self._shift_offset(min(section.offset, self._end)))
        for index, contents in [(image.names_section, self._names), *self._unloaded]:
            self._change_section(index, offset=file.size, size=len(contents))
            file.append(contents)
        section_table = file.size = align_up(file.size, TABLE_ALIGNMENT)
        sections = [
            elf.SECTION_ROW.pack(*header) for header in renumbering.renumber_headers(self._sections, self._dropped)
        ]
        file.append(b"".join(sections))
        program = self._build_program_headers()
        header = bytearray(image.data[: elf.HEADER_SIZE])
        _TABLE_OFFSETS.pack_into(header, _TABLE_OFFSETS_OFFSET, self._table.start, section_table)
        names = renumbering.get_new_index(image.names_section, self._dropped)
        _TABLE_COUNTS.pack_into(header, _TABLE_COUNTS_OFFSET, len(program), elf.SECTION_ROW.size, len(sections), names)
        file.writes += [
            (0, bytes(header)),
            (self._table.start, b"".join(elf.PROGRAM_ROW.pack(*row) for row in program)),
        ]
        return file

    def _get_old_table_range(self) -> Range:
        return Range(self._image.program_table, self._image.program_count * elf.PROGRAM_ROW.size)

    def _shift_offset(self, position: int) -> int:
        """Return the new offset. Unloaded sections follow the added segments, and keep their alignment."""
        if position < self._loaded_end:
            return self._splitter.shift_offset(position)
        added = self._loaded_size - self._splitter.shift_offset(self._loaded_end)
        return self._splitter.shift_offset(position) + align_up(added, self._unloaded_alignment)

    def _get_new_offset(self, position: int) -> int:
        for source, new_start in self._relocated:
            if source.start <= position < source.end:
                return new_start + position - source.start
        return self._shift_offset(position)

    def _change_section(self, index: int, **fields: int) -> None:
        self._sections[index] = self._sections[index]._replace(**fields)

    def _split_and_grow_table(
        self,
        holes: Sequence[Range],
        zeros: Sequence[Range],
        dropped: Sequence[Range],
        moved_sections: Collection[int],
        added_segments: int,
    ) -> None:
        """Split the segments, and grow the program header table.

        The first split gives the header count, and so the tables to evict. That determines the location of `.dynstr`,
        before which nothing may be removed, so the segments are then split again.
        """
        image = self._image
        chosen_holes = splitting.choose_holes(image, [*holes, *dropped], zeros, added_segments)
        self._split_segments(chosen_holes, dropped, moved_sections)
        growth, dropped_header = self._plan_table_growth(added_segments, at_any_cost=bool(moved_sections))
        self._evicted = list(growth.evicted)
        moving = [image.sections[index].byte_range for index in moved_sections]
        free_ranges = [
            byte_range
            for byte_range in (*holes, *zeros)
            if not any(0 <= byte_range.start - moved.start < moved.size for moved in moving)
        ]
        location = self._locate_strings(chosen_holes, free_ranges)
        chosen_holes = splitting.list_holes_after(image, chosen_holes, location)
        self._uncopied += [hole.byte_range for hole in chosen_holes]
        self._split_segments(
            chosen_holes, [*dropped, location.free_range] if location.is_new else dropped, moved_sections
        )
        self._program = [header for header in self._program if (header.type, header.address) != dropped_header]
        self._shift_notes(growth)
        if location.is_new:
            self._move_strings(location.byte_range)
        if image.type == elf.ET_EXEC and growth.evicted:
            self._fill_gap(growth)

    def _split_segments(self, holes: Sequence[Hole], uncovered: Sequence[Range], moved: Collection[int]) -> None:
        self._splitter = SegmentSplitter(self._image, holes, uncovered)
        self._sections, self._program = self._splitter.split_sections(moved), self._splitter.split_segments()
        self._loaded_size = self._splitter.shift_offset(self._loaded_end)
        retained = [header for index, header in enumerate(self._sections) if index not in moved]
        self._header_count = len(anchors.remove_empty_segments(self._image, self._program, retained))

    def _plan_table_growth(self, added_segments: int, at_any_cost: bool) -> tuple[TableGrowth, tuple[int, int] | None]:
        """Plan the table's growth. Also return the type and address of a program header that must be dropped."""
        image, header_count = self._image, self._header_count + added_segments + self._grown_count
        # Evicted tables need a segment to go to.
        with_evicted = header_count + (not added_segments)
        spare_index = find_spare_program_header(image, at_any_cost)
        header = None if spare_index is None else image.read_program_headers()[spare_index]
        for dropped_header in (None, *([(header.type, header.address)] if header and header.type else [])):
            if (with_evicted if self._added_strings else header_count) - bool(dropped_header) <= image.program_count:
                self._table = Range(self._splitter.shift_offset(image.program_table), self._get_old_table_range().size)
                return TableGrowth([], 0, [], elf.HEADER_SIZE), dropped_header
            if growth := plan_table_growth(image, with_evicted - bool(dropped_header)):
                self._table = Range(elf.HEADER_SIZE, with_evicted * elf.PROGRAM_ROW.size)
                return growth, dropped_header
        raise Malformed(f"the program header table cannot grow to {header_count} entries")

    def _locate_strings(self, holes: Sequence[Hole], free_ranges: Sequence[Range]) -> StringTableLocation:
        index = self._image.find_dynamic_string_table()
        if index is None:
            return splitting.NO_LOCATION
        if self._added_strings and index not in self._evicted:
            self._evicted.append(index)
        return splitting.locate_string_table(
            self._image, index, self._grow_table(index).size, index in self._evicted, holes, free_ranges
        )

    def _move_strings(self, byte_range: Range) -> None:
        index = self._image.find_dynamic_string_table() or 0
        self._evicted = [evicted_index for evicted_index in self._evicted if evicted_index != index]
        self._additions.append((byte_range.start, self._grow_table(index)))
        address = byte_range.start + self._image.list_load_segments()[0].address
        self._change_section(index, offset=byte_range.start, address=address, size=byte_range.size)
        self._update_table_references(index)

    def _grow_table(self, index: int) -> Edits:
        """Return the new size of a table, with the bytes that are appended to it."""
        contents = Edits(self._image.sections[index].size)
        if index == self._image.find_dynamic_string_table():
            contents.append(self._added_strings)
        return contents

    def _update_table_references(self, index: int) -> None:
        old, new = self._image.sections[index], self._sections[index]
        self._relocate_range(old.byte_range, new.offset)
        self.patches += [entry.build_patch(entry.tag, new.address) for entry in find_table_entries(self._image, old)]

    def _relocate_range(self, source: Range, position: int) -> None:
        self._uncopied.append(source)
        self._relocated.append(RangeCopy(source, position))

    def _add_anchors(self, moved_indices: Collection[int]) -> None:
        retained = [
            candidate
            for section_index, candidate in enumerate(self._sections)
            if section_index not in moved_indices and candidate.offset < self._loaded_size
        ]
        retained += [candidate for candidate in self._sections if candidate.type == elf.SHT_NOBITS]
        self._program = anchors.remove_empty_segments(self._image, self._program, retained)
        for row, load in enumerate(self._program):
            offset = (
                anchors.find_anchor_offset(load, self._program, retained, self._table)
                if load.type == elf.PT_LOAD
                else None
            )
            if offset is not None:
                size = max(load.file_size, offset + 1 - load.offset)
                self._program[row] = load._replace(file_size=size, memory_size=max(size, load.memory_size))
                self._loaded_size = max(self._loaded_size, offset + 1)
                anchor = NewSection(anchors.NAME, 0, Edits(1))
                self._set_section_header(
                    anchor, _get_section_flags(load.flags), offset, load.address + offset - load.offset
                )

    def _shift_notes(self, growth: TableGrowth) -> None:
        distance, starts = growth.distance, {self._image.sections[index].offset for index in growth.shifted}
        self._uncopied.append(Range(0, growth.end))
        for index in growth.shifted:
            section = self._image.sections[index]
            self._relocate_range(section.byte_range, section.offset + distance)
            self._change_section(index, offset=section.offset + distance, address=section.address + distance)
        for index, header in enumerate(self._program):
            if header.type != elf.PT_LOAD and header.file_size and header.offset in starts:
                self._program[index] = move_header(header, header.offset + distance, header.address + distance)
            elif header.type == elf.PT_LOAD and not header.offset and header.file_size < growth.end:
                self._program[index] = header._replace(file_size=growth.end, memory_size=growth.end)

    def _fill_gap(self, growth: TableGrowth) -> None:
        """Cover the read-only gap with a section, or patchelf would move a fixed-address program's `.dynamic` there."""
        last = self._image.sections[growth.evicted[-1]]
        filler = NewSection(".gap", 0, Edits(max(last.offset + last.size - growth.end, 0)))
        self._set_section_header(filler, elf.SHF_ALLOC, growth.end, last.address - last.offset + growth.end)

    def _place_segments(self, segments: Sequence[NewSegment], alignment: int) -> int:
        offsets, size, page = [], 0, self._splitter.page
        for segment in segments:
            offsets.append(size + (segment.span.start - size) % page)
            size = offsets[-1] + segment.span.size
        start = align_up(self._loaded_size, alignment)
        self._loaded_size = start + size
        base = align_up(self._end_address, page) + start % page
        for segment, offset in zip(segments, offsets, strict=True):
            address, size = base + segment.span.start, segment.span.size
            self._end_address = address + size
            self._added.append(
                elf.ProgramHeader(elf.PT_LOAD, segment.flags, start + offset, address, address, size, size, page)
            )
            for section in segment.sections:
                position = start + offset + section.start - segment.span.start
                self._additions.append((position, section.contents))
                self._set_section_header(section, _get_section_flags(segment.flags), position, base + section.start)
        return base

    def _set_section_header(self, section: NewSection, flags: int, offset: int, address: int) -> None:
        size = section.contents.size
        if isinstance(section.identity, int):
            self._change_section(section.identity, offset=offset, address=address, size=size)
        else:
            name = len(self._names)
            self._names += section.identity.encode() + b"\0"
            self._sections.append(elf.SectionHeader(name, elf.SHT_PROGBITS, flags, address, offset, size, 0, 0, 1, 0))

    def _build_program_headers(self) -> list[elf.ProgramHeader]:
        program = list(self._program)
        loads = [index for index, header in enumerate(program) if header.type == elf.PT_LOAD]
        program[loads[-1] + 1 : loads[-1] + 1] = self._added
        size = len(program) * elf.PROGRAM_ROW.size
        for index, header in enumerate(program):
            if header.type == elf.PT_PHDR:
                if self._table.start == elf.HEADER_SIZE:
                    header = move_header(header, elf.HEADER_SIZE, program[loads[0]].address + elf.HEADER_SIZE)
                program[index] = header._replace(file_size=size, memory_size=size)
        return program


def move_header(header: elf.ProgramHeader, offset: int, address: int) -> elf.ProgramHeader:
    return header._replace(offset=offset, address=address, physical_address=address)


def _get_section_flags(segment_flags: int) -> int:
    is_writable, is_code = segment_flags & elf.PF_W, segment_flags & elf.PF_X
    return elf.SHF_ALLOC | (elf.SHF_WRITE if is_writable else 0) | (elf.SHF_EXECINSTR if is_code else 0)
