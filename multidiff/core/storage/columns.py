"""Reads integer tables that are stored as byte planes, a layout in which small and similar values compress well."""

from multidiff.core.language import Words, helper, kernel
from multidiff.core.language.primitives import fill
from multidiff.core.support.cursor import Cursor, take_bytes, take_varint
from multidiff.core.support.failures import require
from multidiff.core.support.words import decode_zigzag

_MAX_COLUMN_WIDTH = 8


@helper
def read_row_count(cursor: Cursor, max_count: int) -> int:
    count = take_varint(cursor)
    # Every table has a column that distinguishes its rows, so each row takes at least one byte.
    limit = min(max_count, len(cursor.rest))
    require(count <= limit, "table row count {} exceeds limit {}", count, limit)
    return count


@kernel
def read_column(cursor: Cursor, column: Words, is_delta_coded: bool) -> None:
    """Read a width byte, and then that many byte planes of the zigzag-encoded values, least significant first."""
    width = take_bytes(cursor, 1)[0]
    require(width <= _MAX_COLUMN_WIDTH, "column width {} exceeds limit {}", width, _MAX_COLUMN_WIDTH)
    fill(column, 0)
    for byte_index in range(width):
        plane = take_bytes(cursor, len(column))
        for row in range(len(column)):
            column[row] |= plane[row] << (8 * byte_index)
    for row in range(len(column)):
        column[row] = decode_zigzag(column[row])
    for row in range(1, len(column) if is_delta_coded else 0):
        column[row] += column[row - 1]
