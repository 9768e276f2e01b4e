"""Finds the sketches that share content, in near-linear time."""

from collections.abc import Callable, Sequence

import numpy as np

from multidiff.encoding.plan.sketch import Sketch

_HASHES_PER_ITEM = 1024
# Each sketch with a given hash is paired only with the next few, so that a common hash costs linear time.
_MAX_PAIR_DISTANCE = 4
_EDGES_PER_ITEM = 12


def find_similar_pairs(sketches: Sequence[Sketch], min_shared_fraction: float) -> list[tuple[int, int]]:
    """Return the index pairs that share at least `min_shared_fraction` of the smaller input, most similar first."""
    if len(sketches) < 2:
        return []
    samples = [sketch.truncate_hashes(_HASHES_PER_ITEM) for sketch in sketches]
    keys = np.concatenate(
        [(sample.hashes.astype(np.uint64) << np.uint64(32)) | np.uint64(item) for item, sample in enumerate(samples)]
    )
    keys.sort()
    hashes, items = keys >> np.uint64(32), (keys & np.uint64(0xFFFFFFFF)).astype(np.int64)
    pair_codes = []
    for distance in range(1, _MAX_PAIR_DISTANCE + 1):
        is_same_hash = hashes[distance:] == hashes[:-distance]
        pair_codes.append(items[:-distance][is_same_hash] * len(samples) + items[distance:][is_same_hash])
    codes, counts = np.unique(np.concatenate(pair_codes), return_counts=True)
    first, second = np.divmod(codes, len(samples))
    bytes_per_hash = np.array([sample.bytes_per_hash for sample in samples])
    sizes = np.array([sketch.distinct_bytes for sketch in sketches])
    shared_sizes = counts * np.maximum(bytes_per_hash[first], bytes_per_hash[second])
    qualifying = np.flatnonzero(shared_sizes >= min_shared_fraction * np.minimum(sizes[first], sizes[second]))
    similarity = shared_sizes[qualifying] / (sizes[first[qualifying]] + sizes[second[qualifying]])
    best_pairs = qualifying[np.argsort(-similarity, kind="stable")][: _EDGES_PER_ITEM * len(samples) * 2]
    return list(zip(first[best_pairs].tolist(), second[best_pairs].tolist(), strict=True))


def cluster_items(
    item_count: int, pairs: Sequence[tuple[int, int]], try_merge: Callable[[int, int], bool]
) -> list[list[int]]:
    """Merge the clusters of each pair for which `try_merge(destination, source)` returns True.

    A cluster is identified by its first item, and lists its most similar items next to each other.
    """
    clusters = {item: [item] for item in range(item_count)}
    cluster_ids = list(range(item_count))
    for first, second in pairs:
        destination, source = sorted((cluster_ids[first], cluster_ids[second]))
        if destination != source and try_merge(destination, source):
            for item in clusters[source]:
                cluster_ids[item] = destination
            clusters[destination] += clusters.pop(source)
    return list(clusters.values())
