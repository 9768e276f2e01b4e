"""Decodes the index, and checks that the values of each column are in range."""

import numpy as np

from multidiff.core.language import I64, Bytes, Span, Words, helper, kernel
from multidiff.core.language.primitives import address_of, local, span_at
from multidiff.core.storage.columns import read_column, read_row_count
from multidiff.core.storage.frames import decode_frame
from multidiff.core.storage.index import ArchiveIndex
from multidiff.core.support.arena import Arena, allocate_span, copy_with_padding
from multidiff.core.support.cursor import Cursor, require_end, take_bytes, take_varint
from multidiff.core.support.failures import require
from multidiff.runtime import limits, schema

_NAMED_COLUMNS = [(f"{table}.{column.name}", column) for table, columns in schema.TABLES.items() for column in columns]
_FIRST_COLUMNS = {
    table: [name for name, _ in _NAMED_COLUMNS].index(f"{table}.{columns[0].name}")
    for table, columns in schema.TABLES.items()
}
COLUMN_COUNT = len(_NAMED_COLUMNS)
_PIECE_BLOB_COLUMN = _FIRST_COLUMNS["pieces"]

_UNBOUNDED, _CONSTANT, _STRINGS, _BLOBS, _ROWS = range(5)
"""The kinds of exclusive upper bound for a column's values."""
_IS_FIRST, _SINCE, _DEFAULT, _IS_DELTA_CODED, _MINIMUM, _END_KIND, _END = range(7)
"""The indexes of the fields in a row of `_COLUMNS`."""


def _get_upper_bound(column: schema.Column) -> tuple[int, int]:
    if isinstance(column.end, str):
        return {"strings": (_STRINGS, 0), "blobs": (_BLOBS, 0)}.get(column.end) or (_ROWS, _FIRST_COLUMNS[column.end])
    return (_UNBOUNDED, 0) if column.end is None else (_CONSTANT, column.end)


_COLUMNS = np.array(
    [
        (
            column_index in _FIRST_COLUMNS.values(),
            column.since,
            column.default,
            column.is_delta_coded,
            column.minimum,
            *_get_upper_bound(column),
        )
        for column_index, (_, column) in enumerate(_NAMED_COLUMNS)
    ]
)
_RANGE_MESSAGES = [f"{name} is out of range: {{}} (limit {{}})\0".encode() for name, _ in _NAMED_COLUMNS]
_MESSAGE_SIZE = max(map(len, _RANGE_MESSAGES))
_OUT_OF_RANGE = np.array([[*message.ljust(_MESSAGE_SIZE, b"\0")] for message in _RANGE_MESSAGES], np.uint8)


@helper
def get_columns(index: ArchiveIndex) -> Span[Words]:
    return span_at(Words, address_of(index), COLUMN_COUNT)


@helper
def _split_strings(text: Bytes, arena: Arena) -> Span[Bytes]:
    count = 0
    for byte in text:
        count += byte == 0
    require(count <= 4 * limits.MAX_MEMBERS, "string count {} exceeds limit {}", count, 4 * limits.MAX_MEMBERS)
    strings: Span[Bytes] = allocate_span(arena, Bytes, count)
    start = 0
    for string_index in range(count):
        end = start
        while text[end]:
            end += 1
        strings[string_index], start = text[start:end], end + 1
    return strings


@helper
def _read_tables(cursor: Cursor, columns: Span[Words], version: int, arena: Arena) -> None:
    count = 0
    for column_index in range(COLUMN_COUNT):
        descriptor = _COLUMNS[column_index]
        is_stored = descriptor[_SINCE] <= version
        if descriptor[_IS_FIRST]:
            count = read_row_count(cursor, 8 * limits.MAX_MEMBERS) if is_stored else 0
        column = columns[column_index] = allocate_span(arena, I64, count)
        if is_stored:
            read_column(cursor, column, descriptor[_IS_DELTA_CODED])
        for row in range(0 if is_stored else count):
            column[row] = descriptor[_DEFAULT]
    require_end(cursor)


@helper
def _check_ranges(columns: Span[Words], string_count: int) -> None:
    blobs = columns[_PIECE_BLOB_COLUMN]
    blob_count = blobs[len(blobs) - 1] + 1 if blobs else 0
    for column_index in range(COLUMN_COUNT):
        kind = _COLUMNS[column_index, _END_KIND]
        minimum = _COLUMNS[column_index, _MINIMUM]
        end = _COLUMNS[column_index, _END]
        if kind == _ROWS:
            end = len(columns[end])
        elif kind == _STRINGS:
            end = string_count
        elif kind == _BLOBS:
            end = blob_count
        is_in_range = True
        for value in columns[column_index]:
            is_in_range &= (minimum <= value) & (value < end)
        # The loop above has no branch, so that it vectorizes. Only a failure needs to find the offending value.
        if not is_in_range and kind != _UNBOUNDED:
            for value in columns[column_index]:
                require(minimum <= value < end, _OUT_OF_RANGE[column_index], value, end)


@kernel
def decode_index(index: ArchiveIndex, stored: Bytes, version: int, arena: Arena, scratch: Arena) -> None:
    max_size = min(limits.MAX_INDEX_SIZE, len(stored) * limits.MAX_INDEX_EXPANSION + 16 * limits.MIB)
    cursor = local(Cursor)
    cursor.rest = decode_frame(stored, stored[:0], max_size, scratch, scratch)
    index.text = copy_with_padding(arena, take_bytes(cursor, take_varint(cursor)))
    index.strings = _split_strings(index.text, arena)
    _read_tables(cursor, get_columns(index), version, arena)
    _check_ranges(get_columns(index), len(index.strings))
