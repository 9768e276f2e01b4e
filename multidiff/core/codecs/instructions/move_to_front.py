"""A move-to-front list of sixteen 16-bit integers in one SIMD vector, with the most recent entry in lane 0."""

from typing import Annotated, Any, TypeAlias

from multidiff.core.language import I8, I16, Vector, inlined
from multidiff.core.language.primitives import bit_mask, reinterpret, select, shuffle, vector
from multidiff.core.support.words import count_trailing_zeros

LANE_COUNT = 16
Lanes: TypeAlias = Annotated[Vector, I16, LANE_COUNT]
_LaneBytes: TypeAlias = Annotated[Vector, I8, 2 * LANE_COUNT]
LANE_INDEXES = tuple(range(LANE_COUNT))
_SHIFT_UP = (LANE_COUNT, *range(LANE_COUNT - 1))
_SHIFT_DOWN = tuple(range(1, LANE_COUNT + 1))


@inlined
def get_lane_mask(comparison: Any) -> int:
    """Return two bits for each lane of `comparison`. AVX2 takes two more instructions for a mask with one bit each."""
    return bit_mask(reinterpret(_LaneBytes, vector(Lanes, comparison)) < 0)


@inlined
def find_lane(lanes: Lanes, value: int) -> int:
    """Return the index of the first lane that equals `value`, or 16 if there is none."""
    return count_trailing_zeros(get_lane_mask(lanes == value) | (1 << 2 * LANE_COUNT)) >> 1


@inlined
def move_to_front(lanes: Lanes, value: int) -> Lanes:
    """Move `value` to lane 0. If `value` is not in `lanes`, the last lane is dropped."""
    shifted = shuffle(lanes, vector(Lanes, value), _SHIFT_UP)
    return select(vector(Lanes, LANE_INDEXES) > find_lane(lanes, value), lanes, shifted)


@inlined
def remove_value(lanes: Lanes, value: int) -> Lanes:
    """Remove the first occurrence of `value`, shift the following lanes down, and fill the last lane with -1."""
    shifted = shuffle(lanes, vector(Lanes, -1), _SHIFT_DOWN)
    return select(vector(Lanes, LANE_INDEXES) < find_lane(lanes, value), lanes, shifted)
