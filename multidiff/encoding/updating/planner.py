"""Plans an update: blobs that the base has are borrowed, and other pieces are grouped as their predecessors were."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from multidiff.encoding.plan import splitting
from multidiff.encoding.plan.planner import PlannedBlock, plan_blocks
from multidiff.encoding.plan.splitting import Piece
from multidiff.encoding.scan.blobs import Blob
from multidiff.encoding.tuning import Tuning
from multidiff.encoding.updating.base import BaseBlob, BaseBlock, BasePiece, BaseRelease
from multidiff.encoding.updating.borrowing import BorrowedBlock
from multidiff.encoding.updating.parents import AnyBlock, choose_parents
from multidiff.encoding.updating.predecessors import PredecessorIndex, estimate_similarity
from multidiff.runtime.limits import MAX_BLOCK_SIZE, MAX_PARENT_DEPTH
from multidiff.runtime.parallel import NO_PARENT, map_in_order

_MIN_SIMILARITY_TO_SPLIT_ALIKE = 0.03
_MAX_GROWTH_PERCENT = 125


def plan_update(blobs: Sequence[Blob], base: BaseRelease, tuning: Tuning, threads: int) -> list[PlannedBlock]:
    """Return the new and the borrowed blocks in storage order."""
    pieces = _split_new_blobs([blob for blob in blobs if blob.digest not in base.blobs], base, threads)
    base_pieces = [piece for base_item in base.blobs.values() for piece in base_item.pieces]
    predecessors = PredecessorIndex(
        [base_item for base_item in base_pieces if base_item.block.depth < MAX_PARENT_DEPTH]
    )
    predecessor_by_piece = dict(zip(pieces, map_in_order(predecessors.find_predecessor, pieces, threads), strict=True))
    parents = choose_parents(
        dict(
            _pool_by_predecessor(
                {piece: base_item for piece, base_item in predecessor_by_piece.items() if base_item}, tuning
            )
        )
    )
    unrelated = plan_blocks([piece for piece, base_item in predecessor_by_piece.items() if not base_item], tuning)
    parents |= {block: None if block.parent == NO_PARENT else unrelated[block.parent] for block in unrelated}
    return _order_blocks(parents, [base.blobs[blob.digest] for blob in blobs if blob.digest in base.blobs])


def _split_new_blobs(blobs: Sequence[Blob], base: BaseRelease, threads: int) -> list[Piece]:
    """Split each large blob at the offsets of the most similar base blob, so that their pieces correspond."""
    large_base_blobs = [
        base_item for base_item in base.blobs.values() if base_item.blob.size > splitting.PIECE_SIZE // 2
    ]

    def split_like_base(blob: Blob) -> list[Piece]:
        candidates = large_base_blobs if blob.size > splitting.PIECE_SIZE // 2 else []
        reference = max(
            candidates, key=lambda base_item: estimate_similarity(base_item.blob.sketch, blob.sketch), default=None
        )
        if not reference or estimate_similarity(reference.blob.sketch, blob.sketch) < _MIN_SIMILARITY_TO_SPLIT_ALIKE:
            return []
        return splitting.split_like_reference(blob, [base_item.piece for base_item in reference.pieces])

    aligned_pieces = map_in_order(split_like_base, blobs, threads)
    remaining_blobs = [blob for blob, pieces in zip(blobs, aligned_pieces, strict=True) if not pieces]
    return [*(piece for pieces in aligned_pieces for piece in pieces), *splitting.split_blobs(remaining_blobs, threads)]


def _pool_by_predecessor(
    predecessors: dict[Piece, BasePiece], tuning: Tuning
) -> Iterator[tuple[PlannedBlock, BaseBlock]]:
    """Yield each new block with the base block that holds the predecessors of its pieces."""
    pools: dict[tuple[BaseBlock, str, str | None], list[Piece]] = defaultdict(list)
    for piece, base_item in sorted(
        predecessors.items(), key=lambda pair: (pair[1].block.base, pair[1].block.block_index, pair[1].offset)
    ):
        pools[base_item.block, piece.blob.format, piece.blob.target].append(piece)
    for (base_block, _, _), pool in pools.items():
        # Allow for growth, so that a block that was full does not overflow into a very small one.
        capacity = min(max(base_block.size, tuning.block_size) * _MAX_GROWTH_PERCENT // 100, MAX_BLOCK_SIZE)
        block, size = PlannedBlock([]), 0
        for piece in pool:
            if block.pieces and size + piece.byte_range.size > capacity:
                yield block, base_block
                block, size = PlannedBlock([]), 0
            block.pieces.append(piece)
            size += piece.byte_range.size
        yield block, base_block


def _order_blocks(parents: dict[PlannedBlock, AnyBlock | None], reused_blobs: Sequence[BaseBlob]) -> list[PlannedBlock]:
    """Order the blocks tree by tree, parents first. Include the base blocks with reused blobs, and all ancestors."""
    children: dict[AnyBlock | None, list[AnyBlock]] = defaultdict(list)
    borrowed: dict[BaseBlock, BorrowedBlock] = {}

    def borrow_with_ancestors(base_block: BaseBlock | None, is_ancestor: bool) -> None:
        while base_block:
            if base_block not in borrowed:
                borrowed[base_block] = BorrowedBlock(base_block)
                children[base_block.parent].append(base_block)
            borrowed[base_block].is_ancestor |= is_ancestor
            base_block = base_block.parent

    for block, parent in parents.items():
        children[parent].append(block)
        borrow_with_ancestors(parent if isinstance(parent, BaseBlock) else None, is_ancestor=True)
    for blob in reused_blobs:
        for piece in blob.pieces:
            borrow_with_ancestors(piece.block, is_ancestor=False)
            borrowed[piece.block].add_piece(piece, blob.codec_bytes if piece is blob.pieces[0] else {})
    plan: list[PlannedBlock] = []

    def append_children(parent_block: AnyBlock | None, parent_plan_index: int) -> None:
        for child in children[parent_block]:
            plan.append(borrowed[child] if isinstance(child, BaseBlock) else child)
            plan[-1].parent = parent_plan_index
            append_children(child, len(plan) - 1)

    append_children(None, NO_PARENT)
    return plan
