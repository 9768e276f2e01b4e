"""The cache's eviction order."""

import random

import numpy as np
import pytest

from multidiff.core.cache.eviction import Usage, plan_eviction, pop_eviction_candidate, record_eviction
from multidiff.core.language import get_dtype
from multidiff.core.support.arena import ScopedArena


@pytest.mark.parametrize("count", [0, 1, 2, 255, 256, 1000])
def test_evicts_oldest_unused_entries_until_within_limit(count):
    rng = random.Random(count)
    milliseconds = rng.sample(range(-(10**12), 2 * 10**12), count)
    usages = np.array([(rng.randrange(1, 100), time * 10**6) for time in milliseconds], get_dtype(Usage))
    limit, candidates, remaining_sizes = 30 * count, [], [int(usages["size"].sum())]
    with ScopedArena() as arena:
        eviction = plan_eviction(usages, limit, False, arena)
        while (index := pop_eviction_candidate(eviction)) >= 0:
            is_in_use = index % 5 == 4
            candidates.append(index)
            remaining_sizes.append(remaining_sizes[-1] - (0 if is_in_use else usages["size"][index]))
            if not is_in_use:
                record_eviction(eviction, index)
    assert candidates == sorted(range(count), key=milliseconds.__getitem__)[: len(candidates)]
    assert remaining_sizes[-1] <= limit and all(size > limit for size in remaining_sizes[:-1])
