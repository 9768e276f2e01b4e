"""The layout of a cache entry: the rebuilt containers of one library. It is the same in memory and on disk."""

from typing import Annotated

from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import U8, Bytes, Span, Struct, helper
from multidiff.core.language.primitives import address_of, size_of, span_at, struct_at

MAGIC = int.from_bytes(b"mdcode\x00\x03", "little")
NAME_SIZE = 256


class CacheEntryHeader(Struct):
    """An entry's header. One row for each container follows it, and then the containers."""

    magic: int
    count: int
    library: Annotated[Span[U8], NAME_SIZE]
    """The library's name, padded with NULs. Only `multidiff cache` reads it."""


class CachedContainerRow(Struct):
    start: int
    size: int
    """The container's size, or 0 if it has no code for the selected GPUs."""
    checksum: int


@helper
def get_row_offset(index: int) -> int:
    return size_of(CacheEntryHeader) + index * size_of(CachedContainerRow)


@helper
def get_header(entry: Bytes) -> CacheEntryHeader:
    return struct_at(CacheEntryHeader, address_of(entry))


@helper
def get_container_rows(entry: Bytes, count: int) -> Span[CachedContainerRow]:
    return span_at(CachedContainerRow, address_of(entry) + get_row_offset(0), count)


@helper
def is_in_bounds(row: CachedContainerRow, size: int) -> bool:
    return 0 <= row.size <= size and 0 <= row.start <= size - row.size


@helper
def compute_checksum(container: Bytes, row: CachedContainerRow, salt: int, index: int) -> int:
    """Return a container's checksum.

    `salt` derives from the entry's key, so that zeros and the bytes of another entry or row fail the check. The offset
    is included because containers may be equal, and two rows must not refer to the same pages.
    """
    return crc32(container) ^ (salt + index) ^ (row.start << 24)
