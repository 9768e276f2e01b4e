"""A move-to-front list of the values that will be used again. The front is the last element of `values[:size]`."""

from typing import Any

from multidiff.core.language import Span, inlined
from multidiff.core.language.primitives import copy, is_below
from multidiff.core.support.failures import require

MAX_RANK = 4096
"""Part of the format. It bounds the work per use, so that a crafted stream cannot make decoding quadratic."""


@inlined
def find_rank(values: Span[Any], size: int, value: int) -> int:
    """Return the rank of `value`, or -1 if it is not among the first `MAX_RANK` values."""
    for rank in range(min(size, MAX_RANK)):
        if values[size - 1 - rank] == value:
            return rank
    return -1


@inlined
def move_to_front(values: Span[Any], size: int, rank: int) -> int:
    """Move the value at `rank` to the front and return it. After its last use, the caller decrements `size`."""
    require(is_below(rank, min(size, MAX_RANK)), "live value rank {} is not below {}", rank, min(size, MAX_RANK))
    shifted = values[size - 1 - rank : size]
    value: int = shifted[0]
    if rank:
        copy(shifted[1:], shifted)
        shifted[rank] = value
    return value
