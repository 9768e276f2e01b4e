"""Chooses the byte ranges to remove from a linked file, and splits its segments and sections around them."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...formats import elf
from ...formats.dynamic import has_foreign_c_library
from ...ranges import Range, align_up, find_uncovered_ranges, is_zeros
from ..linked import PAGE_SIZE
from .program_table import count_spare_headers

_MAX_PAGE_SIZE = 1 << 16
_MAX_PAGE_SIZE_BY_MACHINE = {elf.EM_X86_64: PAGE_SIZE}
# Each removed range costs a program header, and one or two mappings in every process.
_MIN_HOLE_BUDGET, _MAX_HOLES, _MAX_ZERO_RUNS, _MIN_ZERO_RUN_SIZE = 6, 32, 512, 1 << 15
MAX_ADDED_SECTIONS = 4 * (_MAX_HOLES + _MAX_ZERO_RUNS)


class Hole(NamedTuple):
    byte_range: Range
    reads_as_zeros: bool = False
    """If False, the range is left unmapped and nothing may read it."""


class StringTableLocation(NamedTuple):
    """The new location of `.dynstr`. No range before it may be removed."""

    byte_range: Range
    free_range: Range
    """The free range that `.dynstr` moves into; empty if it does not move."""

    @property
    def is_new(self) -> bool:
        return self.free_range.size > 0


NO_LOCATION = StringTableLocation(Range(0, 0), Range(0, 0))


def get_page_size(image: elf.Elf) -> int:
    """Return the unit in which bytes can be removed. Nothing needs alignment beyond the largest page."""
    segment_alignment = max(header.alignment for header in image.list_load_segments())
    section_alignments = [header.alignment for header in image.read_section_headers() if header.flags & elf.SHF_ALLOC]
    max_page_size = max([_MAX_PAGE_SIZE_BY_MACHINE.get(image.machine, _MAX_PAGE_SIZE), *section_alignments])
    return max(PAGE_SIZE, min(segment_alignment, 1 << (max_page_size - 1).bit_length()))


def choose_holes(
    image: elf.Elf, holes: Sequence[Range], zeros: Sequence[Range], added_header_count: int = 0
) -> list[Hole]:
    """Return the ranges to remove, in order. The bytes before and after a range never share a page."""
    page_size = get_page_size(image)
    # Linux before 6.7 and musl supply zeros only at the end of writable segments.
    if image.is_program or has_foreign_c_library(image):
        zeros = []
    pages = [Range(start := align_up(run.start, page_size), run.end // page_size * page_size - start) for run in zeros]
    chosen: list[Hole] = []
    # Two more headers may be needed: one for evicted tables, and one to separate zeros from code.
    spare_header_count = (
        count_spare_headers(image, added_header_count + 2 + len(holes) + len(pages)) - added_header_count - 2
    )
    for byte_ranges, min_size in ((holes, page_size), (pages, _MIN_ZERO_RUN_SIZE)):
        max_count = (
            min(max(spare_header_count - len(chosen), 0), _MAX_ZERO_RUNS)
            if byte_ranges is pages
            else min(max(spare_header_count, _MIN_HOLE_BUDGET), _MAX_HOLES)
        )
        longest = sorted(
            (byte_range for byte_range in byte_ranges if byte_range.size >= min_size),
            key=lambda byte_range: -byte_range.size,
        )
        chosen += filter(
            None, (_fit_to_segment(image, Hole(span, byte_ranges is pages), page_size) for span in longest[:max_count])
        )
    return sorted(chosen)


def _fit_to_segment(image: elf.Elf, hole: Hole, page_size: int) -> Hole | None:
    """Shrink `hole` so that file-backed bytes precede every zero-filled range of its segment, which strip requires."""
    byte_range = hole.byte_range
    overlapping = [
        header
        for header in image.read_program_headers()
        if header.offset < byte_range.end and byte_range.start < header.offset + header.file_size
    ]
    if [header.type for header in overlapping] != [elf.PT_LOAD]:
        return None if overlapping else hole
    (load,) = overlapping
    start = byte_range.start + page_size * (hole.reads_as_zeros and byte_range.start == load.offset)
    end = byte_range.end - page_size * (
        load.memory_size > load.file_size and byte_range.end >= load.offset + load.file_size
    )
    return hole._replace(byte_range=Range(start, end - start)) if end - start >= page_size else None


def locate_string_table(
    image: elf.Elf, strings_index: int, size: int, must_move: bool, holes: Sequence[Hole], free_ranges: Sequence[Range]
) -> StringTableLocation:
    """Keep the address of `.dynstr` equal to its offset if it was, since ldconfig before glibc 2.31 assumes that."""
    first_load, old_table = image.list_load_segments()[0], image.sections[strings_index]
    if image.type != elf.ET_DYN or first_load.offset or old_table.address - first_load.address != old_table.offset:
        return NO_LOCATION
    candidates = (
        [] if must_move else [StringTableLocation(Range(old_table.offset, old_table.size), NO_LOCATION.free_range)]
    )
    if must_move or any(hole.byte_range.start < old_table.offset for hole in holes):
        alignment = max(image.read_section_headers()[strings_index].alignment, 1)
        for free_range in free_ranges:
            byte_range = Range(align_up(free_range.start, alignment), size)
            if (
                byte_range.end <= free_range.end
                and image.get_file_offset(first_load.address + byte_range.start) == byte_range.start
            ):
                candidates.append(StringTableLocation(byte_range, free_range))
    return min(candidates, default=NO_LOCATION)


def list_holes_after(image: elf.Elf, holes: Sequence[Hole], location: StringTableLocation) -> list[Hole]:
    """Return the parts of `holes` after `location`, and the removable padding there."""
    start = location.byte_range.end
    overlapping = [
        hole.byte_range
        for hole in holes
        if hole.byte_range.start < start < hole.byte_range.end and not hole.reads_as_zeros
    ]
    remainders = choose_holes(image, [Range(start, byte_range.end - start) for byte_range in overlapping], [])
    return [
        *remainders,
        *(hole for hole in holes if hole.byte_range.start >= start),
        *map(Hole, _find_padding(image, start)),
    ]


def _find_padding(image: elf.Elf, start: int) -> list[Range]:
    """Return the padding between huge-page-aligned segments, except its start, into which a segment may grow."""
    used_ranges = [Range(header.offset, header.file_size) for header in image.read_program_headers()]
    end = max(byte_range.end for byte_range in used_ranges)
    used_ranges += [section.byte_range for section in image.sections]
    gaps = (
        Range(gap.start + _MAX_PAGE_SIZE, gap.size - _MAX_PAGE_SIZE) for gap in find_uncovered_ranges(used_ranges, end)
    )
    gaps = (gap for gap in gaps if gap.size > 0 and start < gap.start and gap.end < end)
    return [gap for gap in gaps if is_zeros(image.data[gap.start : gap.end])]


class SegmentSplitter:
    """Removes the whole pages of each hole from the file. Positions are offsets in the original."""

    def __init__(self, image: elf.Elf, holes: Sequence[Hole], uncovered: Sequence[Range] = ()) -> None:
        """The `uncovered` ranges remain in the file, but no section covers them."""
        self._image, self.page = image, get_page_size(image)
        self._holes = list(self._separate_zeros_from_code(sorted(holes)))
        self._uncovered = [*uncovered, *(hole.byte_range for hole in self._holes)]
        self._ends = [hole.byte_range.end for hole in self._holes]
        sizes = (hole.byte_range.size // self.page * self.page for hole in self._holes)
        self._removed_before = list(itertools.accumulate(sizes, initial=0))
        self._zero_run_sizes = {
            hole.byte_range.start: hole.byte_range.size for hole in self._holes if hole.reads_as_zeros
        }

    def _separate_zeros_from_code(self, holes: Sequence[Hole]) -> Iterator[Hole]:
        """Start a new segment at a zero run that follows code, since hardened systems reject executable zeros."""
        code_offsets = [section.offset for section in self._image.sections if section.flags & elf.SHF_EXECINSTR]
        loads = [Range(header.offset, header.file_size) for header in self._image.list_load_segments()]
        previous_end = 0
        for byte_range, reads_as_zeros in holes:
            start = max([previous_end, *(load.start for load in loads if load.start <= byte_range.start < load.end)])
            if reads_as_zeros and any(start <= offset < byte_range.start for offset in code_offsets):
                yield Hole(Range(byte_range.start, 0))
                if byte_range.size > self.page:
                    yield Hole(Range(byte_range.start + self.page, byte_range.size - self.page), True)
            else:
                yield Hole(byte_range, reads_as_zeros)
            previous_end = byte_range.end

    def shift_offset(self, position: int) -> int:
        return position - self._removed_before[bisect.bisect(self._ends, position)]

    def split_sections(self, moved: Collection[int]) -> list[elf.SectionHeader]:
        """Give each piece a header, since strip keeps only what a section covers. Existing indices are unchanged."""
        headers = self._image.read_section_headers()
        for index, section in enumerate(self._image.sections):
            header, pieces = headers[index], []
            for start, size in _split_range(section.byte_range, self._uncovered):
                address = header.address + start - header.offset
                pieces.append(header._replace(offset=self.shift_offset(start), address=address, size=size))
            for start, size in self._zero_run_sizes.items():
                if 0 <= start - section.offset < section.size:
                    location = {"offset": self.shift_offset(start), "address": header.address + start - header.offset}
                    pieces.append(header._replace(type=elf.SHT_NOBITS, size=size, alignment=1, **location))
            if index not in moved:
                empty = header._replace(
                    offset=self.shift_offset(header.offset), size=0 if section.size else header.size
                )
                headers[index] = pieces.pop(0) if pieces else empty
            headers += pieces
        return headers

    def split_segments(self) -> list[elf.ProgramHeader]:
        headers = (header for header in self._image.read_program_headers() if header.type != elf.PT_NULL)
        return [piece for header in headers for piece in self._split_segment(header)]

    def _split_segment(self, header: elf.ProgramHeader) -> Iterator[elf.ProgramHeader]:
        whole = Range(header.offset, header.file_size)
        if header.type != elf.PT_LOAD:
            yield header._replace(offset=self.shift_offset(header.offset))
            return
        for piece in _split_range(whole, [hole.byte_range for hole in self._holes]) if whole.size else [whole]:
            skipped, offset = piece.start - header.offset, self.shift_offset(piece.start)
            zeros = self._zero_run_sizes.get(piece.end, 0)
            is_aligned = not header.alignment or (offset - piece.start) % header.alignment == 0
            yield header._replace(
                flags=header.flags & ~elf.PF_X if zeros else header.flags,
                offset=offset,
                address=header.address + skipped,
                physical_address=header.physical_address + skipped,
                file_size=piece.size,
                memory_size=piece.size + zeros + (header.memory_size - header.file_size) * (piece.end == whole.end),
                alignment=header.alignment if is_aligned else self.page,
            )


def _split_range(whole: Range, gaps: Sequence[Range]) -> list[Range]:
    """Return the parts of `whole` between `gaps`. An empty gap splits it too."""
    pieces, start = [], whole.start
    for gap in sorted(gap for gap in gaps if gap.start < whole.end and gap.end > whole.start):
        pieces.append(Range(start, gap.start - start))
        start = max(start, gap.end)
    return [piece for piece in (*pieces, Range(start, whole.end - start)) if piece.size > 0]
