"""Restores the tables in a stream: runs of fixed-size rows, which compress better in column-major order."""

from enum import IntEnum

from multidiff.core.language import Bytes, inlined, kernel
from multidiff.core.language.primitives import copy, local, shift_right
from multidiff.core.support.cursor import Cursor, require_end, take_bytes, take_varint
from multidiff.core.support.failures import require

ROW_GROUP_SIZE = 8
"""The row count of a table is a multiple of this."""
MAX_ROW_SIZE = 4096


class Arrangement(IntEnum):
    BYTES = 0
    """The table is stored as one byte column after another."""
    DELTAS = 1
    """Like BYTES, but each byte is the difference from the same byte of the previous row."""
    BITS = 2
    """The table is stored as one bit column after another, least significant first, with eight rows in each byte."""


@inlined
def _transpose_bits(word: int) -> int:
    """Transpose an 8x8 bit matrix, by swapping off-diagonal blocks of increasing size."""
    for distance, mask in ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0)):
        difference = (word ^ shift_right(word, distance)) & mask
        word ^= difference ^ (difference << distance)
    return word


@inlined
def _restore_rows(columns: Bytes, rows: Bytes, row_size: int, arrangement: int) -> None:
    row_count, is_bits = len(rows) // row_size, arrangement == Arrangement.BITS
    stride = row_count // ROW_GROUP_SIZE if is_bits else 1
    for row in range(0, row_count, ROW_GROUP_SIZE):
        for column in range(row_size):
            start, word = column * row_count + (row // ROW_GROUP_SIZE if is_bits else row), 0
            for row_offset in range(ROW_GROUP_SIZE):
                word |= columns[start + row_offset * stride] << (8 * row_offset)
            word = _transpose_bits(word) if is_bits else word
            for row_offset in range(ROW_GROUP_SIZE):
                rows[(row + row_offset) * row_size + column] = word >> (8 * row_offset)
    if arrangement == Arrangement.DELTAS:
        for position in range(row_size, len(rows)):
            rows[position] += rows[position - row_size]


@kernel
def merge_tables(layout: Bytes, other_bytes: Bytes, columns: Bytes, stream: Bytes) -> None:
    """Interleave the tables with `other_bytes` in `stream`, whose length must be `len(other_bytes) + len(columns)`."""
    layout_cursor, other_cursor, column_cursor, position = local(Cursor), local(Cursor), local(Cursor), 0
    layout_cursor.rest, other_cursor.rest, column_cursor.rest = layout, other_bytes, columns
    while layout_cursor.rest:
        gap = take_bytes(other_cursor, take_varint(layout_cursor))
        copy(gap, stream[position:])
        position += len(gap)
        row_size = take_varint(layout_cursor)
        group_count = take_varint(layout_cursor)
        arrangement = take_varint(layout_cursor)
        require(0 < row_size <= MAX_ROW_SIZE, "table row size {} is outside 1 to {}", row_size, MAX_ROW_SIZE)
        require(group_count <= len(columns), "table row group count {} exceeds limit {}", group_count, len(columns))
        require(arrangement <= Arrangement.BITS, "unknown table arrangement {}", arrangement)
        table = take_bytes(column_cursor, row_size * group_count * ROW_GROUP_SIZE)
        _restore_rows(table, stream[position:][: len(table)], row_size, arrangement)
        position += len(table)
    require_end(column_cursor)
    copy(other_cursor.rest, stream[position:])
