"""Predicts which blocks will be read again, for a reader that reads each entry at most once, as the loader does."""

from multidiff.core.language import I64, U8, Bytes, Struct, Words, helper, kernel
from multidiff.core.storage.index import ArchiveIndex, get_row_range
from multidiff.core.support.arena import Arena, allocate_zeros
from multidiff.runtime.schema import NONE


class BlockDemand(Struct):
    """A zeroed struct makes no prediction, so every block counts as one that may be read again."""

    pending_reads: Words
    """For each block, the number of pieces in it that entries have yet to read."""
    is_target_read: Bytes
    """Indexed by `target - NONE`. A process keeps its GPUs, so it is unlikely to read any other target later."""


@kernel
def count_pending_reads(demand: BlockDemand, index: ArchiveIndex, arena: Arena) -> None:
    demand.is_target_read = allocate_zeros(arena, U8, len(index.strings) - NONE)
    demand.pending_reads = allocate_zeros(arena, I64, len(index.blocks.size))
    for blob in index.entries.blob:
        first, end = get_row_range(index.pieces.blob, blob)
        for block in index.pieces.block[first:end]:
            demand.pending_reads[block] += 1


@helper
def record_piece_read(demand: BlockDemand, index: ArchiveIndex, block: int) -> None:
    if demand.pending_reads:
        demand.pending_reads[block] -= 1
        demand.is_target_read[index.blocks.target[block] - NONE] = True


@helper
def may_be_read_again(demand: BlockDemand, index: ArchiveIndex, block: int) -> bool:
    if not demand.pending_reads:
        return True
    return demand.pending_reads[block] > 0 and demand.is_target_read[index.blocks.target[block] - NONE] != 0


@helper
def sum_pending_sizes(demand: BlockDemand, index: ArchiveIndex) -> int:
    """Return the total size of the blocks that may be read again."""
    total_size = 0
    for block, size in enumerate(index.blocks.size):
        total_size += size * may_be_read_again(demand, index, block)
    return total_size
