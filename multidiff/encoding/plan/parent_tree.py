"""Chooses the parents within a small group of similar blocks."""

import itertools
from collections.abc import Sequence

import numpy as np

from multidiff.encoding.arrays import Array
from multidiff.encoding.plan.sketch import Sketch, estimate_shared_bytes
from multidiff.runtime.parallel import NO_PARENT

# Every read of a block decodes its parent too, so the parent must share at least this fraction of the content.
_MIN_SHARED_FRACTION = 0.01
_MIN_SHARED_FRACTION_ACROSS_FORMATS = 0.25
# Unrelated SASS has 10% of its windows in common, and such a parent saves under 1%.
_MIN_SHARED_FRACTION_BY_FORMAT = {"cubin": 0.15}
# Sketches count only equal bytes, so they underestimate what the codecs gain from a distant variant.
_SAVING_EXPONENT = 0.4
# This penalty breaks near ties in favour of a shallow tree, which reads faster. At 8, some sets grow by 10%.
_PENALTY_PERCENT_PER_LEVEL = 3
FORMATS_WITH_CHEAP_ANCESTORS = {"bc", "ptx"}
_MAX_ROOT_CANDIDATES = 16


def choose_parents(
    sketches: Sequence[Sketch], formats: Sequence[str], max_depth: int, excluded_pairs: Array
) -> list[int]:
    """Return each block's parent, minimising the estimated new bytes with at most `max_depth` ancestors per block.

    `excluded_pairs[child, parent]` is True if that parent is not allowed.
    """
    savings = np.zeros((len(sketches), len(sketches)))
    for child, parent in itertools.combinations(range(len(sketches)), 2):
        savings[child, parent] = savings[parent, child] = estimate_shared_bytes(sketches[child], sketches[parent])
    same_format = np.equal.outer(np.array(formats), np.array(formats))
    min_fraction_in_format = [_MIN_SHARED_FRACTION_BY_FORMAT.get(format, _MIN_SHARED_FRACTION) for format in formats]
    min_fraction = np.where(same_format, min_fraction_in_format, _MIN_SHARED_FRACTION_ACROSS_FORMATS)
    sizes = np.array([max(sketch.distinct_bytes, 1) for sketch in sketches])
    smaller_sizes = np.minimum.outer(sizes, sizes)
    # Round, so that a last-bit difference in the power function cannot make two machines choose differently.
    gains = np.round(np.minimum(savings / smaller_sizes, 1) ** _SAVING_EXPONENT, 4)
    savings = np.where((savings >= min_fraction * sizes[:, None]) & ~excluded_pairs, np.round(smaller_sizes * gains), 0)
    roots = np.argsort(-savings.sum(axis=0), kind="stable")[:_MAX_ROOT_CANDIDATES]
    penalty = 0 if set(formats) <= FORMATS_WITH_CHEAP_ANCESTORS else _PENALTY_PERCENT_PER_LEVEL
    level_weights = 100 - penalty * np.arange(max_depth + 1)
    candidate_levels = np.array([_optimize_levels(savings, level_weights, root) for root in roots])
    weighted_savings = _weight_savings(
        savings, level_weights, candidate_levels[_sum_savings(savings, level_weights, candidate_levels).argmax()]
    )
    return [int(row.argmax()) if row.any() else NO_PARENT for row in weighted_savings]


def _weight_savings(savings: Array, level_weights: Array, levels: Array) -> Array:
    """Return `savings` weighted by the parent's level, and zero unless the parent's level is below the child's."""
    parent_levels = levels[..., None, :]
    return savings * (levels[..., :, None] > parent_levels) * level_weights[parent_levels]


def _sum_savings(savings: Array, level_weights: Array, levels: Array) -> Array:
    return _weight_savings(savings, level_weights, levels).max(axis=-1).sum(axis=-1)


def _optimize_levels(savings: Array, level_weights: Array, root: int) -> Array:
    """Start from a star around `root`, and apply the best single level change until none increases the savings."""
    levels = np.full(len(savings), len(level_weights) - 1)
    levels[root] = 0
    blocks, new_levels = np.divmod(np.arange(len(savings) * len(level_weights)), len(level_weights))
    while True:
        changed_levels = np.tile(levels, (len(blocks), 1))
        changed_levels[np.arange(len(blocks)), blocks] = new_levels
        totals = _sum_savings(savings, level_weights, changed_levels)
        if totals.max() <= _sum_savings(savings, level_weights, levels):
            return levels
        levels = changed_levels[totals.argmax()]
