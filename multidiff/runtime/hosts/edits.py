"""Describes a new version of a file as a list of writes."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeAlias

from ..containers.parts import Part, PendingPayload
from ..ranges import Range, read_at, split_into_chunks, write_at, write_into_hole


class Extent(NamedTuple):
    """A byte range of an open file."""

    descriptor: int
    byte_range: Range

    @classmethod
    def from_file(cls, file: BinaryIO) -> "Extent":
        """Return the extent of the whole `file`."""
        return cls(file.fileno(), Range(0, os.fstat(file.fileno()).st_size))

    def slice(self, relative_range: Range) -> "Extent":
        return Extent(self.descriptor, Range(self.byte_range.start + relative_range.start, relative_range.size))


class RangeCopy(NamedTuple):
    """A byte range of the original file, and its offset in the new file."""

    source: Range
    position: int

    def intersect(self, byte_ranges: Iterable[Range]) -> Iterator["RangeCopy"]:
        """Yield the parts of this copy that overlap `byte_ranges` of the original."""
        for byte_range in byte_ranges:
            start, end = max(byte_range.start, self.source.start), min(byte_range.end, self.source.end)
            if start < end:
                yield RangeCopy(Range(start, end - start), self.position + start - self.source.start)


class AssembledContainer:
    """A rebuilt container, as the concatenation of `parts`."""

    def __init__(self, parts: Sequence[Part | Extent]) -> None:
        self.parts = parts
        self.size: int = sum(map(get_contents_size, parts))


Contents: TypeAlias = Part | Extent | AssembledContainer


def get_contents_size(contents: Contents) -> int:
    if isinstance(contents, AssembledContainer):
        return contents.size
    return contents.byte_range.size if isinstance(contents, Extent) else len(contents)


def _write_contents(contents: Contents, write: Callable[[int, bytes], None], position: int) -> None:
    if isinstance(contents, AssembledContainer):
        for part in contents.parts:
            _write_contents(part, write, position)
            position += get_contents_size(part)
    elif isinstance(contents, PendingPayload):
        contents.positions.append(position)
    elif isinstance(contents, Extent):
        for chunk in split_into_chunks(contents.byte_range):
            write(position + chunk.start - contents.byte_range.start, read_at(contents.descriptor, chunk))
    else:
        write(position, contents)


class Edits:
    """Ordered writes and the resulting size. They apply over the original if `keeps_original`, else over zeros."""

    def __init__(self, size: int, keeps_original: bool = True) -> None:
        self.size, self.keeps_original = size, keeps_original
        self.writes: list[tuple[int, Contents]] = []

    def append(self, contents: Contents) -> None:
        self.writes.append((self.size, contents))
        self.size += get_contents_size(contents)

    def write_into(self, empty_file: BinaryIO) -> None:
        self.apply(empty_file.fileno())
        empty_file.truncate(self.size)

    def apply(self, descriptor: int, offset: int = 0) -> None:
        """Write at `offset`. The caller must set the file's size, since trailing zeros may be left unwritten."""
        unwritten_start = self.size if self.keeps_original else 0
        for position, contents in self.writes:
            write = write_into_hole if position >= unwritten_start else write_at
            _write_contents(contents, functools.partial(write, descriptor), offset + position)
            unwritten_start = max(unwritten_start, position + get_contents_size(contents))


def create_edits(contents: Contents) -> Edits:
    edits = Edits(0)
    edits.append(contents)
    return edits
