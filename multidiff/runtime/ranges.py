"""Byte ranges, and positioned reads and writes."""

import mmap
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from . import system
from .limits import MIB

Bytes: TypeAlias = bytes | bytearray | memoryview
CHUNK_SIZE = 4 * MIB
# Shorter holes would save little, and cost a system call and an extent each.
_MIN_HOLE = bytes(32 * 1024)
_ZEROS = re.compile(rb"\0*")


class Range(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def is_zeros(data: memoryview) -> bool:
    return find_zeros_end(data, 0) == len(data)


def find_zeros_end(data: memoryview, start: int) -> int:
    """Return the end of the run of zeros that begins at `start`."""
    zeros = _ZEROS.match(data, start)
    return zeros.end() if zeros else len(data)


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def find_uncovered_ranges(ranges: Iterable[Range], size: int) -> list[Range]:
    """Return the parts of `[0, size)` that are outside `ranges`, which may overlap."""
    gaps, covered_end = [], 0
    for byte_range in sorted(ranges):
        if byte_range.size and byte_range.start > covered_end:
            gaps.append(Range(covered_end, byte_range.start - covered_end))
        if byte_range.size:
            covered_end = max(covered_end, byte_range.end)
    return [*gaps, Range(covered_end, size - covered_end)] if covered_end < size else gaps


def split_into_chunks(byte_range: Range) -> Iterator[Range]:
    for start in range(byte_range.start, byte_range.end, CHUNK_SIZE):
        yield Range(start, min(CHUNK_SIZE, byte_range.end - start))


def map_file(descriptor: int) -> memoryview:
    """Map a non-empty file read-only. The view remains valid after `descriptor` is closed."""
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))


def read_at(descriptor: int, requested: Range) -> bytes:
    """Read the `requested` range. The result is shorter only at the end of the file."""
    parts, position = [], requested.start
    while position < requested.end and (part := system.read_some(descriptor, position, requested.end - position)):
        parts.append(part)
        position += len(part)
    return b"".join(parts)


def write_at(descriptor: int, position: int, data: Bytes) -> None:
    remaining = memoryview(data)
    while remaining:
        written_size = system.write_some(descriptor, position, remaining)
        remaining, position = remaining[written_size:], position + written_size


def split_at_holes(data: Bytes, position: int) -> Iterator[tuple[int, memoryview]]:
    """Yield the position and bytes of each part of `data` that cannot be a hole, if it is written at `position`."""
    view, hole_size, start = memoryview(data), len(_MIN_HOLE), 0
    for offset in range(-position % hole_size, len(view) - hole_size + 1, hole_size):
        if _MIN_HOLE.startswith(view[offset : offset + hole_size]):
            if start < offset:
                yield position + start, view[start:offset]
            start = offset + hole_size
    if start < len(view):
        yield position + start, view[start:]


def write_into_hole(descriptor: int, position: int, data: Bytes) -> None:
    """Write `data` to a range that still contains zeros. Long runs of zeros remain holes."""
    for offset, part in split_at_holes(data, position):
        write_at(descriptor, offset, part)
