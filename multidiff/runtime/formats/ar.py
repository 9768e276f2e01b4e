"""Parses and updates `ar` archives, the format of static libraries."""

import re
import struct
from collections.abc import Mapping
from typing import NamedTuple

from ..ranges import Range

MAGIC = b"!<arch>\n"
HEADER_SIZE = 60
_SIZE_FIELD = slice(48, 58)
_SYMBOL_TABLE_WORDS = {b"/": "I", b"/SYM64/": "Q"}


class ArMember(NamedTuple):
    name: bytes
    header: int
    contents: Range


def parse_members(data: memoryview) -> list[ArMember]:
    """Return the members of a static library up to the first malformed header, or an empty list for another format."""
    members, position = [], len(MAGIC)
    while data[: len(MAGIC)] == MAGIC and position + HEADER_SIZE <= len(data):
        header = bytes(data[position : position + HEADER_SIZE])
        size = header[_SIZE_FIELD].strip()
        end = position + HEADER_SIZE + int(size) if size.isdigit() else len(data) + 1
        if not header.endswith(b"`\n") or end > len(data):
            break
        bsd_name = re.match(rb"#1/(\d+)", header)
        start = min(position + HEADER_SIZE + (int(bsd_name[1]) if bsd_name else 0), end)
        members.append(ArMember(header[:16].rstrip(), position, Range(start, end - start)))
        position = end + end % 2
    return members


def list_object_ranges(data: memoryview) -> list[Range]:
    """Return the ranges of the object files in `data`: a static library's members, or else all of `data`."""
    return [member.contents for member in parse_members(data)] or [Range(0, len(data))]


def is_resizable(members: list[ArMember]) -> bool:
    """Return False for a BSD library, whose symbol table `relink_symbols` cannot update."""
    return all(
        member.contents.start == member.header + HEADER_SIZE and b"SYMDEF" not in member.name for member in members
    )


def resize_header(header: bytes, size: int) -> bytes:
    return header[: _SIZE_FIELD.start] + b"%-10d" % size + header[_SIZE_FIELD.stop :]


def is_symbol_table(member: ArMember) -> bool:
    return member.name in _SYMBOL_TABLE_WORDS


def relink_symbols(member: ArMember, table: bytes, new_offsets: Mapping[int, int]) -> bytes:
    """Rewrite the symbol `table` with `new_offsets`, which maps old header offsets to new ones."""
    word = _SYMBOL_TABLE_WORDS[member.name]
    width = struct.calcsize(word)
    count = int.from_bytes(table[:width], "big")
    if (count + 1) * width > len(table):
        return table
    offsets = (new_offsets.get(offset, offset) for offset in struct.unpack_from(f">{count}{word}", table, width))
    return table[:width] + struct.pack(f">{count}{word}", *offsets) + table[(count + 1) * width :]
