"""Sequential reading from a byte span. Reading past its end fails with DAMAGED."""

from multidiff.core.language import Bytes, Struct, helper
from multidiff.core.support.failures import require

_MAX_VARINT_SIZE = 9


class Cursor(Struct):
    rest: Bytes


@helper
def take_bytes(cursor: Cursor, size: int) -> Bytes:
    require(0 <= size <= len(cursor.rest), "data ends early: {} bytes are needed, {} remain", size, len(cursor.rest))
    data, cursor.rest = cursor.rest[:size], cursor.rest[size:]
    return data


@helper
def take_varint(cursor: Cursor) -> int:
    """Read an unsigned LEB128 varint below 2**63."""
    value, byte, size = 0, 0x80, 0
    while byte >= 0x80:
        require(size < _MAX_VARINT_SIZE, "a varint exceeds 9 bytes")
        byte = take_bytes(cursor, 1)[0]
        value |= (byte & 0x7F) << (7 * size)
        size += 1
    return value


@helper
def require_end(cursor: Cursor) -> None:
    require(not cursor.rest, "{} bytes are left over", len(cursor.rest))
