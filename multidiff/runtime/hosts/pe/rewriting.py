"""Lays out a Windows library or program again, with ranges removed and sections added. No address changes.

Windows zero-fills a section that is longer in memory than in the file. So trailing zeros can be removed from a section,
and a section is split at zeros in its middle. A signature would be invalid afterwards, and is omitted.
"""

import bisect
import itertools
import struct
from collections.abc import Collection, Iterator, Sequence

from ... import packed
from ...errors import Malformed, require
from ...formats import pe
from ...ranges import Range, align_up, find_uncovered_ranges, is_zeros
from ..edits import Edits, Extent, RangeCopy
from ..linked import PAGE_SIZE, Patch

_MAX_SECTIONS, _MAX_IMAGE_SIZE = 96, 0x77000000
_MIN_FILE_ALIGNMENT, _MAX_ALIGNMENT = 512, 1 << 16
_MIN_SPLIT_SIZE = 1 << 15
_DYNAMIC_RELOCATIONS_SECTION_OFFSET = 228
_SYMBOL_SECTION, _DEBUG_POINTER_OFFSET = struct.Struct("<12xh4x"), 24
_U32, _U16, _SIZES = struct.Struct("<I"), struct.Struct("<H"), struct.Struct("<III")
_UNNAMED = b".unused"


def get_pe_section_name(name: str) -> str:
    """Return the PE name for an ELF section name. PE allows at most eight characters."""
    return packed.WINDOWS_SECTIONS.get(name, name[:8])


def find_layout_problem(image: pe.Pe) -> str | None:
    """Return why `image` cannot be laid out again, or None if it can."""
    options, headers = image.options, image.headers
    if image.directories[pe.MANAGED_CODE].size:
        return "it holds managed code"
    alignments = (_MIN_FILE_ALIGNMENT, options.file_alignment, options.section_alignment, _MAX_ALIGNMENT)
    is_aligned = all(alignment.bit_count() == 1 for alignment in alignments) and list(alignments) == sorted(alignments)
    if not headers or not is_aligned or options.section_alignment < PAGE_SIZE or options.directory_count < 16:
        return f"its alignments ({options.file_alignment}, {options.section_alignment}) or headers are invalid"
    table_end = image.section_table + len(headers) * pe.SECTION_ROW.size
    table_fits = table_end <= options.headers_size <= headers[0].address
    if not table_fits or not is_zeros(image.data[table_end : options.headers_size]):
        return f"unknown data follows its section table, at offset {table_end}"
    address, offset = headers[0].address, options.headers_size
    for header in headers:
        is_misplaced = header.offset < offset or (header.offset | header.file_size) % options.file_alignment
        is_odd = not header.memory_size or header.relocation_count or address % options.section_alignment
        if header.address != address or (header.file_size and is_misplaced) or is_odd:
            return f"its section at address {header.address:#x} is misaligned, empty or out of order"
        address = align_up(address + header.memory_size, options.section_alignment)
        offset = header.offset + header.file_size if header.file_size else offset
    if offset > len(image.data) or any(byte_range.end > len(image.data) for byte_range in _list_trailing_tables(image)):
        return f"it is truncated at {len(image.data)} bytes"
    config, field_offset = image.directories[pe.LOAD_CONFIG].start, _DYNAMIC_RELOCATIONS_SECTION_OFFSET
    if config and image.read_integer(config, 4) > field_offset and image.read_integer(config + field_offset, 2):
        return "it has dynamic value relocations, which Windows applies selectively at load time"
    return None


def has_trailer(image: pe.Pe) -> bool:
    """Return whether the file has nonzero bytes that no header accounts for."""
    known_ranges = [
        Range(0, image.options.headers_size),
        image.directories[pe.CERTIFICATES],
        *_list_trailing_tables(image),
    ]
    known_ranges += [Range(header.offset, header.file_size) for header in image.headers]
    return not all(
        is_zeros(image.data[gap.start : gap.end]) for gap in find_uncovered_ranges(known_ranges, len(image.data))
    )


def count_spare_headers(image: pe.Pe) -> int:
    """Return how many section headers can be added before the table reaches the first section in memory."""
    capacity = (image.headers[0].address - image.section_table) // pe.SECTION_ROW.size
    return min(capacity, _MAX_SECTIONS) - len(image.headers)


def _list_trailing_tables(image: pe.Pe) -> list[Range]:
    """Return the ranges that headers refer to by file offset: the symbols and the debug records."""
    records = [Range(offset, size) for size, _, offset in image.read_rows(pe.DEBUG, pe.DEBUG_ROW) if offset]
    return [byte_range for byte_range in (image.symbols, *records) if byte_range.size]


class Rewriter:
    """Builds the new layout. Positions are offsets in the original file, which is stored at `source`."""

    def __init__(
        self,
        image: pe.Pe,
        source: Extent,
        *,
        vacated: Sequence[Range],
        zeros: Sequence[Range],
        added_sections: int,
        unnamed_sections: Collection[int] = (),
    ) -> None:
        """The `vacated` ranges become zeros, and of those `zeros` may be removed from the file. Raises Malformed."""
        if reason := find_layout_problem(image):
            raise Malformed(reason)
        spare_count = count_spare_headers(image) - added_sections
        require(spare_count >= 0, f"the section table cannot grow by {added_sections} headers")
        self._image, self._source, self._vacated = image, source, vacated
        self.directories = list(image.directories)
        self.directories[pe.CERTIFICATES] = Range(0, 0)
        self.patches: list[Patch] = []
        """The patches, which are written after the copies."""
        self._additions: list[tuple[int, Edits]] = []
        pieces = list(self._split_sections(self._choose_zero_runs(zeros, spare_count)))
        self._source_indices = [index for index, _ in pieces]
        """For each header, the index of the original section that it is a piece of."""
        table_end = image.section_table + (len(pieces) + added_sections) * pe.SECTION_ROW.size
        self._headers_size = align_up(max(table_end, image.options.headers_size), image.options.file_alignment)
        self._size, self._headers = self._headers_size, []
        self._runs: list[RangeCopy] = []
        for index, piece in pieces:
            name = _UNNAMED if index in unnamed_sections and not piece.file_size else piece.name
            self._runs += [RangeCopy(Range(piece.offset, piece.file_size), self._size)] * bool(piece.file_size)
            self._headers.append(piece._replace(name=name, offset=piece.file_size and self._size))
            self._size += piece.file_size
        self._old_end = max(
            image.options.headers_size, *(row.offset + row.file_size for row in image.headers if row.file_size)
        )
        self._tail_end = max([self._old_end, *(byte_range.end for byte_range in _list_trailing_tables(image))])
        self.patches += [*self._renumber_symbols()]

    @property
    def copies(self) -> list[RangeCopy]:
        """The ranges that are copied from the original. They are final once the last section is added."""
        runs = [*self._runs, RangeCopy(Range(self._old_end, self._tail_end - self._old_end), self._size)]
        debug = [Range(position, _U32.size) for position, _ in self._list_debug_offsets()]
        retained = find_uncovered_ranges([*self._vacated, *debug], self._tail_end)
        return [copy for run in runs for copy in run.intersect(retained)]

    @property
    def next_address(self) -> int:
        return align_up(
            self._headers[-1].address + self._headers[-1].memory_size, self._image.options.section_alignment
        )

    def add_section(self, name: str, flags: int, contents: Edits, memory_size: int = 0) -> int:
        """Add a section and return its address. Its size is fixed now, but its writes are read only by `finish`."""
        address, file_size = self.next_address, align_up(contents.size, self._image.options.file_alignment)
        size = max(memory_size, contents.size)
        require(
            address + size <= _MAX_IMAGE_SIZE, f"its image would take {address + size} bytes, more than Windows allows"
        )
        offset = file_size and self._size
        self._headers.append(
            pe.SectionHeader(get_pe_section_name(name).encode(), size, address, file_size, offset, flags=flags)
        )
        self._additions.append((self._size, contents))
        self._size += file_size
        return address

    def remove_names(self, names: Collection[str]) -> None:
        """Rename the sections that have one of `names`, so that readers no longer find them."""
        self._headers = [
            header._replace(name=_UNNAMED) if header.name.rstrip(b"\0").decode("latin-1") in names else header
            for header in self._headers
        ]

    def finish(self) -> Edits:
        file = Edits(self._size + self._tail_end - self._old_end, keeps_original=False)
        file.writes.append((0, self._build_headers()))
        file.writes += [(position, self._source.slice(source)) for source, position in self.copies]
        file.writes += [
            (start + field_offset, contents)
            for start, edits in self._additions
            for field_offset, contents in edits.writes
        ]
        patches = [
            *self.patches,
            *((field_offset, _U32.pack(self._get_new_offset(old))) for field_offset, old in self._list_debug_offsets()),
        ]
        file.writes += [(self._get_new_offset(position), contents) for position, contents in patches]
        return file

    def _choose_zero_runs(self, zeros: Sequence[Range], spare_count: int) -> list[Range]:
        """Choose the runs of `zeros` to remove. A run that ends a section is free, and any other costs a header."""
        ends = {section.offset + section.size for section in self._image.sections}
        inner = [run for run in zeros if run.end not in ends and run.size >= _MIN_SPLIT_SIZE]
        inner.sort(key=lambda run: -run.size)
        return sorted([*(run for run in zeros if run.end in ends and run.size), *inner[:spare_count]])

    def _split_sections(self, runs: Sequence[Range]) -> Iterator[tuple[int, pe.SectionHeader]]:
        """Yield each piece with the index of its section. Its header has the offset in the original file."""
        options = self._image.options
        for index, (header, section) in enumerate(zip(self._image.headers, self._image.sections, strict=True)):
            remainder = header
            for run in (run for run in runs if 0 <= run.start - section.offset < section.size):
                kept_size = min(align_up(run.start - remainder.offset, options.file_alignment), remainder.file_size)
                consumed_size = (run.end - remainder.offset) // options.section_alignment * options.section_alignment
                if run.end == section.offset + section.size:
                    remainder = remainder._replace(file_size=kept_size)
                elif kept_size < consumed_size:
                    yield index, remainder._replace(file_size=kept_size, memory_size=consumed_size)
                    remainder = remainder._replace(
                        memory_size=remainder.memory_size - consumed_size,
                        address=remainder.address + consumed_size,
                        file_size=remainder.file_size - consumed_size,
                        offset=remainder.offset + consumed_size,
                    )
            yield index, remainder

    def _get_new_offset(self, position: int) -> int:
        if position >= self._old_end:
            return position - self._old_end + self._size
        run = bisect.bisect(self._runs, position, key=lambda run: run.source.start) - 1
        return position if run < 0 else self._runs[run].position + position - self._runs[run].source.start

    def _list_debug_offsets(self) -> list[tuple[int, int]]:
        """Return, for each debug record, the position of its offset field and the field's value."""
        table = self._image.get_file_offset(self._image.directories[pe.DEBUG].start) or 0
        field_offsets = itertools.count(table + _DEBUG_POINTER_OFFSET, pe.DEBUG_ROW.size)
        return [
            (field_offset, row[2])
            for field_offset, row in zip(field_offsets, self._image.read_rows(pe.DEBUG, pe.DEBUG_ROW), strict=False)
            if row[2]
        ]

    def _renumber_symbols(self) -> Iterator[Patch]:
        """Patch the symbols' section numbers, since the pieces of a split section shift the later sections."""
        image, row = self._image, 0
        while len(self._source_indices) > len(image.headers) and row < image.symbol_count:
            position = image.symbols.start + row * pe.SYMBOL_SIZE
            (old,) = _SYMBOL_SECTION.unpack_from(image.data, position)
            if 0 < old <= len(image.headers) and (new := self._source_indices.index(old - 1) + 1) != old:
                yield position + 12, _U16.pack(new)
            row += 1 + image.data[position + pe.SYMBOL_SIZE - 1]

    def _build_headers(self) -> bytes:
        """Return the headers with a zero checksum. Only drivers need a checksum, and signing computes it."""
        image, start = self._image, self._image.signature
        headers = bytearray(image.data[: image.section_table])
        _U16.pack_into(headers, start + pe.SECTION_COUNT_AT, len(self._headers))
        _U32.pack_into(
            headers, start + pe.SYMBOLS_AT, image.symbols.start and self._get_new_offset(image.symbols.start)
        )
        _SIZES.pack_into(headers, start + pe.IMAGE_SIZE_AT, self.next_address, self._headers_size, 0)
        for index, byte_range in enumerate(self.directories):
            pe.DIRECTORY_ROW.pack_into(headers, start + pe.DIRECTORIES_AT + index * pe.DIRECTORY_ROW.size, *byte_range)
        return bytes(headers) + b"".join(pe.SECTION_ROW.pack(*header) for header in self._headers)
