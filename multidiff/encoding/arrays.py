"""Helper functions for NumPy arrays."""

from typing import Any, TypeAlias

import numpy as np

from multidiff.core.support.arena import PADDING
from multidiff.runtime.ranges import Bytes

Array: TypeAlias = np.ndarray[Any, Any]


def copy_with_padding(data: Bytes) -> Array:
    """Return a copy of `data` followed by `PADDING` zero bytes."""
    return np.frombuffer(bytearray().join((data, bytes(PADDING))), np.uint8)


def compute_start_offsets(sizes: Array) -> Array:
    """Return the exclusive prefix sums of `sizes`."""
    return np.cumsum(sizes) - sizes
