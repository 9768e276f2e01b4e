"""Detects tables of fixed-size rows in a stream, and transposes them to column-major order."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from multidiff.core.matching.row_sizes import count_equal_bytes
from multidiff.core.storage.tables import ROW_GROUP_SIZE, Arrangement
from multidiff.encoding.arrays import Array
from multidiff.encoding.write import frames
from multidiff.encoding.write.columns import encode_varint

_WINDOW_SIZE, _SAMPLE_SIZE, _MAX_ROW_SIZE = 8192, 2048, 1024
_MIN_EQUAL_FRACTION = 0.1
_MAX_SAMPLE_SIZE = 1 << 16
_WINDOW_PEAK_RATIO, _REFINED_PEAK_RATIO = 0.85, 0.98
_MIN_ROW_COUNT = 64
_TRIAL_LEVEL = 3
# The final coding compresses rows better than the trial does, so columns must win the trial by a clear margin.
_TRIAL_MARGIN = 0.85


class SplitTables(NamedTuple):
    layout: bytes
    other_bytes: bytes
    columns: bytes


def find_tables(stream: bytes) -> SplitTables | None:
    data = np.frombuffer(stream, np.uint8)
    layout: list[bytes] = []
    other_bytes, columns, previous_end = [], [], 0
    for start, end, row_size in _find_candidates(data):
        group_count = (end - start) // (row_size * ROW_GROUP_SIZE)
        rows = data[start:][: group_count * ROW_GROUP_SIZE * row_size].reshape(-1, row_size)
        if len(rows) < _MIN_ROW_COUNT:
            continue
        transposed = {arrangement: transpose_rows(rows, arrangement) for arrangement in Arrangement}
        costs = {arrangement: _estimate_compressed_size(table_bytes) for arrangement, table_bytes in transposed.items()}
        best = min(costs, key=costs.__getitem__)
        if costs[best] < _TRIAL_MARGIN * _estimate_compressed_size(rows.tobytes()):
            layout += map(encode_varint, (start - previous_end, row_size, group_count, best))
            other_bytes.append(stream[previous_end:start])
            columns.append(transposed[best])
            previous_end = start + rows.size
    return (
        SplitTables(b"".join(layout), b"".join([*other_bytes, stream[previous_end:]]), b"".join(columns))
        if layout
        else None
    )


def _estimate_compressed_size(data: bytes) -> int:
    return len(frames.compress(data, _TRIAL_LEVEL))


def transpose_rows(rows: Array, arrangement: Arrangement) -> bytes:
    columns = np.ascontiguousarray(rows.T)
    if arrangement == Arrangement.BITS:
        planes = [np.packbits(columns & (1 << bit), axis=1, bitorder="little") for bit in range(8)]
        return np.stack(planes, axis=1).tobytes()
    return (np.diff(columns, prepend=np.uint8(0)) if arrangement == Arrangement.DELTAS else columns).tobytes()


def _find_candidates(data: Array) -> Iterator[tuple[int, int, int]]:
    """Yield (start, end, row size) for each run of windows that have the same estimated row size."""
    start = 0
    for row_size, windows in itertools.groupby(_estimate_row_sizes(data)):
        end = min(start + _WINDOW_SIZE * len(list(windows)), len(data))
        if row_size > 1:
            yield start, end, _refine_row_size(data[start:end], row_size)
        start = end


def _refine_row_size(table: Array, row_size: int) -> int:
    """Return the best multiple of `row_size` in a larger sample. One window may detect only the size of an element."""
    sample_size = min((len(table) - _MAX_ROW_SIZE) // _SAMPLE_SIZE * _SAMPLE_SIZE, _MAX_SAMPLE_SIZE)
    if sample_size <= _WINDOW_SIZE:
        return row_size
    counts = np.empty(min(_MAX_ROW_SIZE, len(table) // _MIN_ROW_COUNT) + 1, np.int32)
    count_equal_bytes(table, sample_size, counts)
    multiples = counts[row_size::row_size]
    return (
        row_size * (1 + int(np.argmax(multiples >= _REFINED_PEAK_RATIO * multiples.max())))
        if len(multiples)
        else row_size
    )


def _estimate_row_sizes(data: Array) -> Iterator[int]:
    """Yield a row size for each window.

    Multiples of the row size correlate equally well, so this prefers the previous window's size or the smallest good
    lag.
    """
    counts, row_size = np.empty(_MAX_ROW_SIZE + 1, np.int32), 0
    for start in range(0, len(data) - _SAMPLE_SIZE - _MAX_ROW_SIZE, _WINDOW_SIZE):
        count_equal_bytes(data[start:], _SAMPLE_SIZE, counts)
        counts[0] = 0
        threshold = max(_WINDOW_PEAK_RATIO * int(counts.max()), _MIN_EQUAL_FRACTION * _SAMPLE_SIZE)
        smallest_lag = int(np.argmax(counts >= threshold))
        keeps_row_size = (
            row_size > 1
            and counts[row_size] >= threshold
            and (smallest_lag <= 1 or row_size % smallest_lag or smallest_lag == row_size)
        )
        row_size = row_size if keeps_row_size else smallest_lag
        yield row_size
