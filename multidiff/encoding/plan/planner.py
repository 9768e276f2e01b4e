"""The second pass of encoding: groups pieces into blocks, and blocks into shallow trees."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from multidiff.encoding.arrays import Array
from multidiff.encoding.plan import sketch
from multidiff.encoding.plan.clustering import cluster_items, find_similar_pairs
from multidiff.encoding.plan.parent_tree import FORMATS_WITH_CHEAP_ANCESTORS, choose_parents
from multidiff.encoding.plan.splitting import Piece
from multidiff.encoding.tuning import Tuning
from multidiff.runtime.lazy import lazy
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import NO_PARENT

_MAX_ANCESTORS = 2
"""A third ancestor saves a few percent on some sets, but makes their reads take a third longer."""
# Each piece has a fixed cost to rebuild, which a read of any other piece in its block also pays.
_MIN_PIECE_WEIGHT, _MAX_PLAIN_PIECES = 128 * 1024, 8192
_MAX_PLAIN_BLOCK_SIZE = 32 * MIB
_MAX_BLOCKS_PER_TREE = 32
_MAX_PARENT_TO_CHILD_RATIO = 3
"""The maximum size ratio. A child counts as at least `lazy_block_size` bytes, or else as twice `block_size`."""
_MIN_SHARED_FRACTION_TO_POOL = 0.02
# Unrelated SASS shares 10% of its content. At a threshold of 0.2, some libraries grow by 7%.
_MIN_SHARED_FRACTION_OF_VARIANTS = 0.15
_HASHES_PER_POOL = 2048
_MIN_SHARED_FRACTION_TO_MERGE_TREES = 0.03
# This fits the measured sizes of cubins with and without a parent, in four public wheels.
_SAME_TARGET_SAVING_EXPONENT = 1.6
_MAX_UNLINKED_SAVING = 0.45
"""A parent that saves a larger fraction of a block is a close variant, as in a store, and is always kept."""

Partition: TypeAlias = tuple[str, str]
"""A format and a target. Only pieces of one partition share a block."""
_PLAIN_PARTITION: Partition = ("bin", "")


@dataclass(eq=False)
class PlannedBlock:
    pieces: list[Piece]
    parent: int = NO_PARENT

    @property
    def size(self) -> int:
        return sum(piece.byte_range.size for piece in self.pieces)

    @property
    def offsets(self) -> Sequence[int]:
        """The offset of each piece in the block."""
        return list(itertools.accumulate((piece.byte_range.size for piece in self.pieces[:-1]), initial=0))

    @property
    def target(self) -> str | None:
        return self.pieces[0].blob.target

    @property
    def format(self) -> str:
        return self.pieces[0].blob.format

    @property
    def is_preferred(self) -> bool:
        return any(piece.blob.is_preferred for piece in self.pieces)

    @lazy
    def sketch(self) -> sketch.Sketch:
        return sketch.merge_sketches([piece.sketch for piece in self.pieces])


def plan_blocks(pieces: Sequence[Piece], tuning: Tuning) -> list[PlannedBlock]:
    """Return the blocks in storage order: tree by tree, with parents first."""
    pools = _pool_pieces(pieces, tuning.block_size, _get_unrelated_block_size(pieces, tuning))
    initial_groups = [
        initial_group
        for pool in pools
        for initial_group in _split_into_groups(_split_by_partition(pool, tuning.block_size))
    ]
    # Schedule the largest blocks first, so that no thread is left with a long job at the end.
    groups = sorted(_merge_similar_groups(initial_groups), key=lambda group: -max(block.size for block in group))
    parents: dict[PlannedBlock, PlannedBlock | None] = {}
    for group in groups:
        sketches, formats = [block.sketch for block in group], [block.format for block in group]
        indexes = choose_parents(sketches, formats, _MAX_ANCESTORS, _find_excluded_pairs(group, tuning))
        parents |= {
            block: None if index == NO_PARENT else group[index] for block, index in zip(group, indexes, strict=True)
        }
    if tuning.unlinking_budget:
        _unlink_preferred_blocks(parents, tuning.unlinking_budget)
    return _order_by_tree(parents)


def _unlink_preferred_blocks(parents: dict[PlannedBlock, PlannedBlock | None], budget: float) -> None:
    """Remove the preferred GPU's parents that save the least per decoded byte, since each doubles the time of a read.

    The archive's estimated size grows by at most the fraction `budget`.
    """
    savings = {block: _estimate_saved_fraction(block, parent) for block, parent in parents.items()}
    allowed_growth = budget * sum(block.sketch.distinct_bytes * (1 - saving) for block, saving in savings.items())
    candidates = [
        (block, savings[block] * block.sketch.distinct_bytes, parent.size)
        for block, parent in parents.items()
        if parent
        and block.is_preferred
        and block.format not in FORMATS_WITH_CHEAP_ANCESTORS
        and savings[block] <= _MAX_UNLINKED_SAVING
    ]
    for block, growth, _ in sorted(candidates, key=lambda candidate: candidate[1] / candidate[2]):
        if growth <= allowed_growth:
            parents[block], allowed_growth = None, allowed_growth - growth


def _estimate_saved_fraction(block: PlannedBlock, parent: PlannedBlock | None) -> float:
    shared_bytes = sketch.estimate_shared_bytes(block.sketch, parent.sketch) if parent else 0
    # Round, so that a last-bit difference in the power function cannot make two machines choose differently.
    return float(round(min(shared_bytes / max(block.sketch.distinct_bytes, 1), 1) ** _SAME_TARGET_SAVING_EXPONENT, 4))


def _find_excluded_pairs(group: Sequence[PlannedBlock], tuning: Tuning) -> Array:
    """Return a [child, parent] mask of the pairs that would make a reader decode too much unneeded data."""
    is_preferred = np.array([block.is_preferred for block in group])
    sizes = np.array([block.size for block in group])
    is_too_large = (
        sizes > _MAX_PARENT_TO_CHILD_RATIO * np.maximum(sizes, tuning.lazy_block_size or 2 * tuning.block_size)[:, None]
    )
    return (is_preferred[:, None] & ~is_preferred) | is_too_large


def _get_partition(piece: Piece) -> Partition:
    return piece.blob.format, piece.blob.target or ""


def _get_unrelated_block_size(pieces: Sequence[Piece], tuning: Tuning) -> int:
    """Return the block size limit for unrelated pieces. If each target fits one block, smaller blocks barely speed up
    reads.
    """
    totals: Counter[Partition] = Counter()
    for piece in pieces:
        totals[_get_partition(piece)] += piece.byte_range.size * bool(piece.blob.target)
    is_large = max(totals.values(), default=0) > tuning.block_size
    return (is_large and tuning.lazy_block_size) or tuning.block_size


def _pool_pieces(pieces: Sequence[Piece], block_size: int, unrelated_block_size: int) -> list[list[Piece]]:
    """Pool the sets of variants that share code, and then any other sets that fit in one block."""
    pieces_by_variant: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        pieces_by_variant[piece.variant_key, piece.blob.format].append(piece)
    variants = list(pieces_by_variant.values())
    weights: list[Counter[Partition]] = [Counter() for _ in variants]
    for weight, members in zip(weights, variants, strict=True):
        for piece in members:
            weight[_get_partition(piece)] += _get_piece_weight(piece, block_size)

    sketches = [sketch.merge_sketches([piece.sketch for piece in members]) for members in variants]
    samples = [variant_sketch.truncate_hashes(_HASHES_PER_POOL) for variant_sketch in sketches]

    def try_merge(destination: int, source: int) -> bool:
        shared_partitions = weights[destination].keys() & weights[source].keys()
        weight = max(
            (weights[destination][partition] + weights[source][partition] for partition in shared_partitions),
            default=block_size + 1,
        )
        if weight > block_size or (
            weight > unrelated_block_size and not _are_close_variants(samples[destination], samples[source])
        ):
            return False
        weights[destination] += weights[source]
        samples[destination] = sketch.merge_sketches([samples[destination], samples[source]]).truncate_hashes(
            _HASHES_PER_POOL
        )
        return True

    pools: list[list[int]] = []
    open_pools: dict[Partition, list[int]] = {}
    for pool in cluster_items(len(variants), find_similar_pairs(sketches, _MIN_SHARED_FRACTION_TO_POOL), try_merge):
        partition = min(weights[pool[0]])
        open_pool = open_pools.get(partition)
        if open_pool and try_merge(open_pool[0], pool[0]):
            open_pool += pool
            continue
        pools.append(pool)
        if not open_pool or weights[pool[0]][partition] < weights[open_pool[0]][partition]:
            open_pools[partition] = pool
    return [[piece for index in pool for piece in variants[index]] for pool in pools]


def _are_close_variants(first: sketch.Sketch, second: sketch.Sketch) -> bool:
    smaller_size = min(first.distinct_bytes, second.distinct_bytes)
    return sketch.estimate_shared_bytes(first, second) >= _MIN_SHARED_FRACTION_OF_VARIANTS * smaller_size


def _get_piece_weight(piece: Piece, block_size: int) -> int:
    """Return how much of a block's capacity `piece` counts for."""
    if _get_partition(piece) != _PLAIN_PARTITION:
        return max(piece.byte_range.size, _MIN_PIECE_WEIGHT)
    # Text and data have no codec, so their blocks need a longer history to match xz. They have no rebuild cost.
    plain_block_size = min(2 * block_size, _MAX_PLAIN_BLOCK_SIZE)
    return max(piece.byte_range.size * block_size // plain_block_size, block_size // _MAX_PLAIN_PIECES)


def _split_by_partition(pool: list[Piece], block_size: int) -> list[PlannedBlock]:
    blocks: list[PlannedBlock] = []
    weight = 0
    # Pieces of one blob with the same `variant_key` predict each other, so they share a block of any size.
    for _, group in itertools.groupby(sorted(pool, key=_get_partition), lambda piece: (piece.blob, piece.variant_key)):
        pieces = list(group)
        group_weight = sum(_get_piece_weight(piece, block_size) for piece in pieces)
        weight += group_weight
        if not blocks or _get_partition(pieces[0]) != _get_partition(blocks[-1].pieces[0]) or weight > block_size:
            blocks.append(PlannedBlock([]))
            weight = group_weight
        blocks[-1].pieces += pieces
    return blocks


def _split_into_groups(blocks: list[PlannedBlock]) -> Iterator[list[PlannedBlock]]:
    for first in range(0, len(blocks), _MAX_BLOCKS_PER_TREE):
        yield blocks[first : first + _MAX_BLOCKS_PER_TREE]


def _merge_similar_groups(initial_groups: list[list[PlannedBlock]]) -> list[list[PlannedBlock]]:
    """Merge the groups of blocks that have similar content, regardless of names and targets."""
    counts = [len(initial_group) for initial_group in initial_groups]

    def try_merge(destination: int, source: int) -> bool:
        fits = counts[destination] + counts[source] <= _MAX_BLOCKS_PER_TREE
        counts[destination] += counts[source] * fits
        return fits

    sketches = [sketch.merge_sketches([block.sketch for block in initial_group]) for initial_group in initial_groups]
    groups = cluster_items(
        len(initial_groups), find_similar_pairs(sketches, _MIN_SHARED_FRACTION_TO_MERGE_TREES), try_merge
    )
    return [[block for index in group for block in initial_groups[index]] for group in groups]


def _order_by_tree(parents: dict[PlannedBlock, PlannedBlock | None]) -> list[PlannedBlock]:
    """Return the blocks in depth-first order, and set each block's `parent` to an index in that list."""
    children: dict[PlannedBlock | None, list[PlannedBlock]] = defaultdict(list)
    for block, parent in parents.items():
        children[parent].append(block)
    planned: list[PlannedBlock] = []

    def append_children(parent: PlannedBlock | None, parent_index: int) -> None:
        for child in children[parent]:
            child.parent = parent_index
            planned.append(child)
            append_children(child, len(planned) - 1)

    append_children(None, NO_PARENT)
    return planned
