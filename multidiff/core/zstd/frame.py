"""Reading and writing frame headers and block headers."""

import numpy as np

from multidiff.core.language import Bytes, constant, helper
from multidiff.core.support.cursor import Cursor, take_bytes
from multidiff.core.support.failures import require
from multidiff.core.support.sink import Sink, put_bytes, put_integer

MAGIC = constant(b"\x28\xb5\x2f\xfd")
MAX_BLOCK_SIZE = 1 << 17
RAW, RUN, COMPRESSED, REUSED = range(4)
"""Block types and literals types. REUSED is valid only for literals."""
BLOCK_HEADER_SIZE, CHECKSUM_SIZE = 3, 4
UNDECLARED = -1

IS_SINGLE_SEGMENT, _RESERVED, HAS_CHECKSUM = 0x20, 0x08, 0x04
SIZE_FIELD_SHIFT = 6
TWO_BYTE_SIZE_BIAS = 256
_DICTIONARY_ID_SIZES = np.array([0, 1, 2, 4], np.uint8)


@helper
def take_integer(cursor: Cursor, size: int) -> int:
    value = 0
    for index, byte in enumerate(take_bytes(cursor, size)):
        value |= byte << (8 * index)
    return value


@helper
def take_frame_header(cursor: Cursor) -> tuple[int, bool]:
    """Read the header after the magic. Return the content size or UNDECLARED, and whether the frame has a checksum."""
    descriptor = take_integer(cursor, 1)
    require(not descriptor & _RESERVED, "zstd frame descriptor {} has a reserved bit set", descriptor)
    is_single_segment, size_field = bool(descriptor & IS_SINGLE_SEGMENT), descriptor >> SIZE_FIELD_SHIFT
    # The window size is skipped, since the decoder keeps the whole content in memory.
    take_bytes(cursor, int(not is_single_segment))
    require(not take_integer(cursor, _DICTIONARY_ID_SIZES[descriptor & 3]), "zstd frame has a dictionary ID")
    size = UNDECLARED
    if size_field or is_single_segment:
        size = take_integer(cursor, 1 << size_field) + TWO_BYTE_SIZE_BIAS * (size_field == 1)
        require(size >= 0, "zstd content size {} is out of range", size)
    return size, bool(descriptor & HAS_CHECKSUM)


@helper
def put_frame_header(sink: Sink, descriptor: int, window: int, size: int) -> None:
    """Write the magic and the frame header. `descriptor` determines which fields are present, and their sizes."""
    is_single_segment, size_field = bool(descriptor & IS_SINGLE_SEGMENT), descriptor >> SIZE_FIELD_SHIFT
    put_bytes(sink, MAGIC)
    put_integer(sink, descriptor | (window << 8), 2 - is_single_segment)
    put_integer(sink, 0, _DICTIONARY_ID_SIZES[descriptor & 3])
    if size_field or is_single_segment:
        put_integer(sink, size - TWO_BYTE_SIZE_BIAS * (size_field == 1), 1 << size_field)


@helper
def take_block(cursor: Cursor) -> tuple[bool, int, int, Bytes]:
    """Return the block's last-block flag, type, size field and body."""
    header = take_integer(cursor, BLOCK_HEADER_SIZE)
    kind, size = (header >> 1) & 3, header >> 3
    require(kind != REUSED and size <= MAX_BLOCK_SIZE, "zstd block type {} or size {} is invalid", kind, size)
    return bool(header & 1), kind, size, take_bytes(cursor, 1 if kind == RUN else size)
