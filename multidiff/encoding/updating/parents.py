"""Chooses each new block's parent: a base block or a new one, since a change is often common to all targets."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from multidiff.encoding.plan.clustering import find_similar_pairs
from multidiff.encoding.plan.planner import PlannedBlock
from multidiff.encoding.plan.sketch import estimate_shared_bytes
from multidiff.encoding.updating.base import BaseBlock
from multidiff.runtime.limits import MAX_PARENT_DEPTH

AnyBlock: TypeAlias = PlannedBlock | BaseBlock
_MIN_SIBLING_SHARED_FRACTION = 0.03
# The codecs handle a change of target better than sketches predict. At 50, some updates grow by 10%.
_SIBLING_COST_PERCENT = 80


class _ParentOption(NamedTuple):
    cost: int
    parent: AnyBlock | None


def choose_parents(predecessors: Mapping[PlannedBlock, BaseBlock]) -> dict[PlannedBlock, AnyBlock | None]:
    """Choose parents by local search over levels. A parent's level must be lower than its child's.

    New blocks start at the deepest level, and change level while that lowers the total cost.
    """
    options, dependants = _list_parent_options(predecessors), defaultdict(list)
    levels: dict[AnyBlock | None, int] = {None: -1}
    for block, block_options in options.items():
        for _, parent in block_options:
            dependants[parent].append(block)
            if isinstance(parent, BaseBlock):
                levels[parent] = parent.depth
        levels[block] = MAX_PARENT_DEPTH

    def select_option(block: PlannedBlock) -> _ParentOption:
        return next(option for option in options[block] if levels[option.parent] < levels[block])

    def compute_cost_at_level(block: PlannedBlock, level: int) -> int:
        levels[block] = level
        return sum(select_option(affected_block).cost for affected_block in [block, *dependants[block]])

    has_moved = True
    while has_moved:
        has_moved = False
        for block in options:
            previous_level = levels[block]
            levels[block] = min(
                [previous_level, *range(MAX_PARENT_DEPTH, -1, -1)],
                key=lambda level: compute_cost_at_level(block, level),
            )
            has_moved |= levels[block] != previous_level
    return {block: select_option(block).parent for block in options}


def _list_parent_options(predecessors: Mapping[PlannedBlock, BaseBlock]) -> dict[PlannedBlock, list[_ParentOption]]:
    """Return each block's candidate parents, cheapest first."""
    blocks = list(predecessors)
    parents: dict[PlannedBlock, list[AnyBlock | None]] = {block: [] for block in blocks}
    for block in blocks:
        base_block: BaseBlock | None = predecessors[block]
        while base_block:
            parents[block].append(base_block)
            base_block = base_block.parent
    for first, second in find_similar_pairs([block.sketch for block in blocks], _MIN_SIBLING_SHARED_FRACTION):
        if blocks[first].pieces[0].blob.format == blocks[second].pieces[0].blob.format:
            parents[blocks[first]].append(blocks[second])
            parents[blocks[second]].append(blocks[first])
    return {
        block: sorted(
            (_ParentOption(_estimate_cost(block, parent), parent) for parent in [*parents[block], None]),
            key=lambda option: option.cost,
        )
        for block in blocks
    }


def _estimate_cost(block: PlannedBlock, parent: AnyBlock | None) -> int:
    """Estimate the bytes of `block` that `parent` lacks. Without a parent the cost doubles, since the models start
    untrained.
    """
    size = block.sketch.distinct_bytes
    missing_size = max(size - estimate_shared_bytes(block.sketch, parent.sketch), 0) if parent else 2 * size
    return round(missing_size * (_SIBLING_COST_PERCENT if isinstance(parent, PlannedBlock) else 100))
