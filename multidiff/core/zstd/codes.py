"""The three fields of a sequence and their codes. The tables are from RFC 8878."""

import numpy as np

from multidiff.core.language import Struct, helper, inlined
from multidiff.core.language.primitives import copy, select
from multidiff.core.support.words import bit_length
from multidiff.core.zstd.fse import LESS_THAN_ONE, MAX_SYMBOLS, Distribution

LITERAL_LENGTH, OFFSET, MATCH_LENGTH = range(3)
FIELD_COUNT = 3
PREDEFINED, CONSTANT, DESCRIBED, REPEATED = range(4)
"""The symbol compression modes, which say how a block specifies a field's FSE table."""
MIN_MATCH_LENGTH = 3
REPEAT_COUNT = 3
"""An offset value up to this count selects a repeat offset. A larger value is the offset plus this count."""


def _make_table(rows: list[list[int]], kind: type) -> np.ndarray:
    return np.array([row + [0] * (MAX_SYMBOLS - len(row)) for row in rows], kind)


_EXTRA_BITS = [
    [0] * 16 + [1, 1, 1, 1, 2, 2, 3, 3, 4, *range(6, 17)],
    [*range(32)],
    [0] * 32 + [1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, *range(7, 17)],
]
_PREDEFINED = [
    [4, 3] + [2] * 11 + [1] * 3 + [2] * 9 + [3, 2] + [1] * 5 + [LESS_THAN_ONE] * 4,
    [1] * 6 + [2] * 3 + [1] * 15 + [LESS_THAN_ONE] * 5,
    [1, 4, 3] + [2] * 6 + [1] * 37 + [LESS_THAN_ONE] * 7,
]
_BASES = [
    [min_value + sum(1 << bits for bits in row[:code]) for code in range(len(row))]
    for min_value, row in zip((0, 1, MIN_MATCH_LENGTH), _EXTRA_BITS, strict=True)
]
EXTRA_BITS, BASES = _make_table(_EXTRA_BITS, np.uint8), _make_table(_BASES, np.uint32)
CODE_COUNTS, MAX_TABLE_LOGS = np.array([len(row) for row in _EXTRA_BITS]), np.array([9, 8, 9])
_CODE_TABLE_SIZE = 256
_SMALL_CODES = np.array([np.searchsorted(row, range(_CODE_TABLE_SIZE), "right") - 1 for row in _BASES], np.int8)
_PREDEFINED_FREQUENCIES = _make_table(_PREDEFINED, np.int16)
_PREDEFINED_COUNTS, _PREDEFINED_LOGS = np.array([len(row) for row in _PREDEFINED]), np.array([6, 5, 6])


class RepeatOffsets(Struct):
    """The three most recent offsets."""

    first: int
    second: int
    third: int


@helper
def make_predefined_distribution(field: int, distribution: Distribution) -> None:
    distribution.log, distribution.count = _PREDEFINED_LOGS[field], _PREDEFINED_COUNTS[field]
    copy(_PREDEFINED_FREQUENCIES[field], distribution.frequencies)


@inlined
def init_repeats(repeats: RepeatOffsets) -> None:
    repeats.first, repeats.second, repeats.third = 1, 4, 8


@inlined
def copy_repeats(source: RepeatOffsets, destination: RepeatOffsets) -> None:
    destination.first, destination.second, destination.third = source.first, source.second, source.third


@inlined
def resolve_offset(repeats: RepeatOffsets, offset_value: int, literal_length: int) -> int:
    """Return the offset for `offset_value`, and make it the first repeat offset. It is 0 only in a damaged frame."""
    first, second, third = repeats.first, repeats.second, repeats.third
    rank = offset_value - (literal_length != 0)
    recent = select(rank < 2, select(rank == 0, first, second), select(rank == 2, third, first - 1))
    offset = select(offset_value > REPEAT_COUNT, offset_value - REPEAT_COUNT, recent)
    repeats.first, repeats.second = offset, select(rank == 0, second, first)
    repeats.third = select(rank < 2, third, second)
    return offset


@inlined
def get_code(field: int, value: int) -> int:
    if field == OFFSET:
        return bit_length(value) - 1
    if value < _CODE_TABLE_SIZE:
        return int(_SMALL_CODES[field, value])
    return bit_length(value) + 18 if field == LITERAL_LENGTH else bit_length(value - MIN_MATCH_LENGTH) + 35
