"""Finds the base piece that a new piece derives from, by content and regardless of names."""

from collections.abc import Sequence

import numpy as np

from multidiff.encoding.arrays import compute_start_offsets
from multidiff.encoding.plan.sketch import Sketch, estimate_shared_bytes
from multidiff.encoding.plan.splitting import Piece
from multidiff.encoding.updating.base import BasePiece

_HASHES_PER_PIECE = 512
# This limit keeps the search near linear among thousands of near duplicates, whose common hashes carry no information.
_MAX_POSTINGS = 1 << 15
_MAX_CANDIDATES = 12
_MIN_SHARED_FRACTION = 0.1
# In a near tie, preferring the same target preserves the base's grouping of pieces.
_SAME_TARGET_WEIGHT = 1.25


def estimate_similarity(first: Sketch, second: Sketch) -> float:
    """Return the Jaccard similarity, from 0 to 1: the shared bytes divided by the bytes of the union."""
    shared = estimate_shared_bytes(first, second)
    return shared / max(first.distinct_bytes + second.distinct_bytes - shared, shared, 1)


class PredecessorIndex:
    def __init__(self, pieces: Sequence[BasePiece]) -> None:
        self._pieces, self._sizes = (
            pieces,
            np.array([base_piece.piece.byte_range.size for base_piece in pieces], np.int64),
        )
        samples = [base_piece.piece.sketch.truncate_hashes(_HASHES_PER_PIECE).hashes for base_piece in pieces]
        hashes = np.concatenate([np.zeros(0, np.uint32), *samples])
        order = np.argsort(hashes, kind="stable")
        self._hashes = hashes[order]
        self._piece_indexes = np.repeat(np.arange(len(pieces)), [len(sample) for sample in samples])[order]

    def find_predecessor(self, new_piece: Piece) -> BasePiece | None:
        def compute_score(base_piece: BasePiece) -> float:
            is_same_target = base_piece.piece.blob.target == new_piece.blob.target
            return estimate_similarity(base_piece.piece.sketch, new_piece.sketch) * (
                _SAME_TARGET_WEIGHT if is_same_target else 1
            )

        best = max(self._find_candidates(new_piece), key=compute_score, default=None)
        if (
            best
            and estimate_shared_bytes(best.piece.sketch, new_piece.sketch)
            >= _MIN_SHARED_FRACTION * new_piece.sketch.distinct_bytes
        ):
            return best
        return None

    def _find_candidates(self, new_piece: Piece) -> list[BasePiece]:
        """Return the base pieces with the most of the rarer hashes of `new_piece`. Ties go to the closest size."""
        hashes = new_piece.sketch.truncate_hashes(_HASHES_PER_PIECE).hashes
        starts, ends = (self._hashes.searchsorted(hashes, side) for side in ("left", "right"))
        rarest = np.argsort(ends - starts, kind="stable")
        rarest = rarest[compute_start_offsets((ends - starts)[rarest]) < _MAX_POSTINGS]
        starts, counts = starts[rarest], (ends - starts)[rarest]
        postings = np.repeat(starts - compute_start_offsets(counts), counts) + np.arange(counts.sum())
        piece_indexes, match_counts = np.unique(self._piece_indexes[postings], return_counts=True)
        best = np.lexsort([np.abs(self._sizes[piece_indexes] - new_piece.byte_range.size), -match_counts])[
            :_MAX_CANDIDATES
        ]
        return [self._pieces[piece_index] for piece_index in piece_indexes[best]]
