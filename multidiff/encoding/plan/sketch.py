"""Sketches: small samples of a byte string's window hashes, used to estimate how many bytes two strings share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from multidiff.core.matching.sampling import sample_windows
from multidiff.encoding.arrays import Array

_HASH_RANGE = 1 << 32
_MIN_BYTES_PER_SAMPLE = 8
_DEFAULT_SAMPLE_COUNT = 8192
_MAX_HASH_COUNT = 16384


class Sketch(NamedTuple):
    hashes: Array
    """Every distinct hash below `threshold`, in ascending order."""
    threshold: int

    @property
    def distinct_bytes(self) -> float:
        return len(self.hashes) * _HASH_RANGE / self.threshold

    @property
    def bytes_per_hash(self) -> float:
        return _HASH_RANGE / self.threshold

    def truncate_hashes(self, count: int) -> "Sketch":
        return self if len(self.hashes) <= count else Sketch(self.hashes[:count], max(int(self.hashes[count]), 1))


def compute_threshold(size: int, sample_count: int = _DEFAULT_SAMPLE_COUNT) -> int:
    return max(_HASH_RANGE // max(size // sample_count, _MIN_BYTES_PER_SAMPLE), 1)


def sample_hashes(data: bytes, threshold: int, is_text: bool) -> tuple[Array, Array]:
    """Return the window hashes below `threshold`, and the end offset of each window."""
    hashes, positions = np.empty(len(data), np.uint32), np.empty(len(data), np.int32)
    count = sample_windows(data, threshold, is_text, hashes, positions)
    return hashes[:count].copy(), positions[:count].astype(np.int64)


def _sort_distinct(hashes: Array) -> Array:
    """Return the sorted distinct hashes. `np.unique` builds a hash table, which is many times slower than sorting."""
    sorted_hashes = np.sort(hashes)
    return sorted_hashes[np.diff(sorted_hashes, prepend=-1) != 0]


def compute_sketch(data: bytes, threshold: int, is_text: bool) -> Sketch:
    return Sketch(_sort_distinct(sample_hashes(data, threshold, is_text)[0]), threshold)


def downsample_sketch(sketch: Sketch, factor: int) -> Sketch:
    """Return a sketch with `factor` times less weight, as if its input had `factor` times fewer bytes."""
    threshold = min(sketch.threshold * factor, _HASH_RANGE)
    hashes = sketch.hashes.astype(np.int64) * factor
    return Sketch(hashes[hashes < threshold].astype(np.uint32), threshold)


def merge_sketches(sketches: Sequence[Sketch]) -> Sketch:
    if len(sketches) == 1:
        return sketches[0]
    threshold = min(sketch.threshold for sketch in sketches)
    hashes = np.concatenate([sketch.hashes for sketch in sketches])
    return Sketch(_sort_distinct(hashes[hashes <= threshold - 1]), threshold).truncate_hashes(_MAX_HASH_COUNT)


def estimate_shared_bytes(first: Sketch, second: Sketch) -> float:
    shared_count = len(np.intersect1d(first.hashes, second.hashes, assume_unique=True))
    return shared_count * max(first.bytes_per_hash, second.bytes_per_hash)
