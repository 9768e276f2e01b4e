"""Reads the dependencies and search paths in an ELF file's dynamic section."""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from ..ranges import Range
from .elf import (
    DT_NEEDED,
    DT_NULL,
    DT_RPATH,
    DT_RUNPATH,
    DT_STRTAB,
    HEADER_SIZE,
    MAGIC,
    PT_DYNAMIC,
    PT_INTERP,
    PT_LOAD,
    Elf,
)

ORIGIN = re.compile(r"\$(?:ORIGIN\b|\{ORIGIN\})")
"""Matches the search path token for the directory of the file itself."""

_DT_AUXILIARY, _DT_FILTER = 0x7FFFFFFD, 0x7FFFFFFF
_MAX_TABLE_SIZE, _MAX_STRING_LENGTH = 1 << 16, 1 << 14
# For each ELF class: the header's program table fields; a segment's type, offset, address and size; a dynamic entry.
_LAYOUTS = {1: ("28xI10xHH", "III4xI12x", "II"), 2: ("32xQ14xHH", "I4xQQ8xQ16x", "QQ")}
_OTHER_C_LIBRARIES = ("libc.so", "libc.so.0", "libc.so.7")


class Linkage(NamedTuple):
    needed: tuple[str, ...] = ()
    search_paths: tuple[str, ...] = ()


def read_linkage(read: Callable[[Range], bytes]) -> Linkage:
    """Parse the file that `read` returns ranges of. The result is empty unless it is a valid dynamic ELF file."""
    header = read(Range(0, HEADER_SIZE))
    if len(header) < HEADER_SIZE or header[:4] != MAGIC or header[4] not in _LAYOUTS or header[5] not in (1, 2):
        return Linkage()
    header_fields, segment_row, tag_row = (struct.Struct("<>"[header[5] - 1] + row) for row in _LAYOUTS[header[4]])

    def read_rows(row: struct.Struct, start: int, size: int) -> list[tuple[int, ...]]:
        table = read(Range(start, min(size, _MAX_TABLE_SIZE)))
        return list(row.iter_unpack(table[: len(table) - len(table) % row.size]))

    table, row_size, count = header_fields.unpack_from(header)
    segments = read_rows(segment_row, table, row_size * count) if row_size == segment_row.size else []
    tags = next(
        (read_rows(tag_row, offset, size) for segment_type, offset, _, size in segments if segment_type == PT_DYNAMIC),
        [],
    )
    tags = tags[: next((index for index, (tag, _) in enumerate(tags) if tag == DT_NULL), None)]
    address = next((value for tag, value in tags if tag == DT_STRTAB), -1)
    loads = ((offset, start, size) for segment_type, offset, start, size in segments if segment_type == PT_LOAD)
    strings = next((offset + address - start for offset, start, size in loads if 0 <= address - start < size), None)
    if strings is None:
        return Linkage()

    def read_strings(*requested_tags: int) -> tuple[str, ...]:
        raw_strings = (read(Range(strings + value, _MAX_STRING_LENGTH)) for tag, value in tags if tag in requested_tags)
        return tuple(text.partition(b"\0")[0].decode(errors="surrogateescape") for text in raw_strings)

    search_paths = ":".join(read_strings(DT_RUNPATH) or read_strings(DT_RPATH)).split(":")
    return Linkage(read_strings(DT_NEEDED, _DT_AUXILIARY, _DT_FILTER), tuple(filter(None, search_paths)))


def parse_linkage(data: memoryview) -> Linkage:
    return read_linkage(lambda byte_range: bytes(data[byte_range.start : byte_range.end]))


def has_foreign_c_library(image: Elf) -> bool:
    """Return whether `image` uses a C library other than glibc."""
    headers = (header for header in image.read_program_headers() if header.type == PT_INTERP)
    interpreter = b"".join(image.data[header.offset :][: header.file_size] for header in headers)
    needed = parse_linkage(image.data).needed
    return b"musl" in interpreter or any("musl" in name or name in _OTHER_C_LIBRARIES for name in needed)
