"""Parses the header of a fatbin entry from `nvcc --concat`, whose payload is several entries compressed together.

The usual 64 bytes are followed by a count, a size and the header of each inner entry in its uncompressed form. An inner
header holds the offset of its code in its size field, and ends after the last string that it refers to.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import Malformed, require
from ..limits import MAX_ENTRIES_IN_SLOT
from ..ranges import Bytes, Range, align_up

KIND = 0x100
_BASE_HEADER_SIZE, _WORD_SIZE = 64, 8
_PAIR = struct.Struct("<II")
_INNER = struct.Struct("<4xIQ4xI8xII")
"""The code's offset and size, the offset of a descriptor, and the offset and size of a name."""
_SIZE, _SIZE_OFFSET = struct.Struct("<I"), 4


class InnerEntry(NamedTuple):
    header: bytes
    """The inner header, with its size field restored as in an ordinary entry."""
    byte_range: Range
    """The range of the entry's code in the decompressed payload."""


def parse_inner_headers(header: Bytes) -> list[InnerEntry]:
    """Parse the inner headers that follow the outer one in `header`. Raises Malformed."""
    count, size = _unpack_fields(_PAIR, header, _BASE_HEADER_SIZE)
    require(
        1 < count <= MAX_ENTRIES_IN_SLOT and _BASE_HEADER_SIZE + size == len(header),
        f"concatenated entry: invalid count {count} or table size {size}",
    )
    entries, start = [], _BASE_HEADER_SIZE + _PAIR.size
    for _ in range(count):
        offset, code_size, descriptor, *name = _unpack_fields(_INNER, header, start)
        strings = [name, _unpack_fields(_PAIR, header, start + descriptor)] if descriptor else [name]
        end = start + align_up(max(_BASE_HEADER_SIZE, *map(sum, strings)), _WORD_SIZE)
        require(end <= len(header), f"concatenated entry: inner header end {end} exceeds size {len(header)}")
        # A string's NUL may occupy an extra word. The next header never starts with a zero word.
        end += _WORD_SIZE * (header[end : end + _WORD_SIZE] == bytes(_WORD_SIZE))
        entries.append(InnerEntry(_replace_size_field(header[start:end], end - start), Range(offset, code_size)))
        start = end
    require(start == len(header), f"concatenated entry: the inner headers end at {start}, not at {len(header)}")
    return entries


def parse_inner_entries(header: Bytes, payload_size: int) -> list[InnerEntry]:
    """Return the inner entries, or an empty list unless their code exactly fills `payload_size` bytes in order."""
    try:
        inner = parse_inner_headers(header)
    except Malformed:
        return []
    bounds = [0, *(entry.byte_range.end for entry in inner)]
    are_in_order = bounds == [*(entry.byte_range.start for entry in inner), payload_size]
    return inner if are_in_order and all(entry.byte_range.size for entry in inner) else []


def build_subset_header(header: bytes, kept_indexes: Sequence[int]) -> bytes:
    """Build the header for the entries in `kept_indexes`. The caller sets the payload's sizes."""
    inner, table, offset = parse_inner_headers(header), b"", 0
    for index in kept_indexes:
        table += _replace_size_field(inner[index].header, offset)
        offset += inner[index].byte_range.size
    table = _PAIR.pack(len(kept_indexes), _PAIR.size + len(table)) + table
    return _replace_size_field(header[:_BASE_HEADER_SIZE], _BASE_HEADER_SIZE + len(table)) + table


def _unpack_fields(layout: struct.Struct, header: Bytes, position: int) -> tuple[int, ...]:
    require(position + layout.size <= len(header), f"concatenated entry: the header is truncated at offset {position}")
    return layout.unpack_from(header, position)


def _replace_size_field(header: Bytes, size: int) -> bytes:
    patched_header = bytearray(header)
    _SIZE.pack_into(patched_header, _SIZE_OFFSET, size)
    return bytes(patched_header)
