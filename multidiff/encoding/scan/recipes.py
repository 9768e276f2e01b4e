"""Finds the recipe that reproduces a vendor's compressed bytes, by running candidate predictors side by side."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import zstandard

from multidiff.core.language import get_dtype
from multidiff.core.support.arena import Arena, ScopedArena
from multidiff.core.support.matches import Match
from multidiff.core.vendor import recording
from multidiff.core.vendor.predictors.double_fast import LONG_DISTANCE_WINDOW_LOG
from multidiff.core.vendor.rebuilding import HASH_SIZE
from multidiff.core.zstd.checksum import xxh64
from multidiff.runtime.containers.model import Compression, Predictor
from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Bytes

_LEVEL_3 = [predictor for predictor in Predictor if "ZSTD_3" in predictor.name]
# A group of predictors is tried only if every recipe so far exceeds this fraction of the compressed size.
_PREDICTOR_GROUPS: dict[Compression, Sequence[tuple[float, Sequence[Predictor]]]] = {
    Compression.ZSTD: ((0, [Predictor.ZSTD_5]), (0.02, _LEVEL_3), (0.08, [Predictor.ZSTD_19])),
    Compression.LZ4: ((0, [Predictor.LZ4_TABLES]), (0, [Predictor.LZ4_CHAINS])),
}
_LDM_HASH_RATE_LOG = 7
_RECIPE_OVERHEAD = 16
_FIRST_STEP_SIZE, _STEP_SIZE = 1 << 13, 1 << 16
"""The step sizes of the search, in compressed bytes."""
_PRUNE_FACTOR, _PRUNE_MARGIN = 1.25, 0.002
_MAX_SIZE_RATIO, _ALWAYS_ACCEPTED_RATIO = 1.0, 0.125
_ARCHIVE_TO_LEVEL_3_RATIO = 0.6


class RecipeKey(NamedTuple):
    """Identifies the compressed bytes that an already verified recipe reproduces, without running a predictor."""

    stored_hash: int
    content_size: int


def get_recipe_key(recipe: bytes, content_size: int) -> RecipeKey:
    return RecipeKey(int.from_bytes(recipe[1 : 1 + HASH_SIZE], "little", signed=True), content_size)


def compute_recipe_key(stored: Bytes, content_size: int) -> RecipeKey:
    return RecipeKey(xxh64(stored), content_size)


class _Candidate:
    """One predictor's partial recipe, which covers at least the first step. `recipe` is stored in the arena."""

    def __init__(self, predictor: Predictor, stored: Bytes, content: bytes, hints: Any, arena: Arena) -> None:
        self._recorder = recording.start_recording(predictor, stored, content, hints, arena)
        self.record_until(_FIRST_STEP_SIZE)

    def record_until(self, end_offset: int) -> None:
        self.stored_offset, self.content_offset = recording.continue_recording(self._recorder, end_offset)
        self.recipe, self.is_finished = recording.get_recorded_recipe(self._recorder)

    @property
    def size_ratio(self) -> float:
        return max(len(self.recipe) - _RECIPE_OVERHEAD, 0) / max(self.stored_offset, 1)


def find_recipe(
    compression: Compression, stored: Bytes, content: bytes, may_be_slow: bool, report_progress: Callable[[int], None]
) -> bytes | None:
    """Return a verified recipe, or None if none saves space. `report_progress` receives the content bytes processed."""
    with ExitStack() as arenas:
        candidates: list[_Candidate] = []
        try:
            for min_size_ratio, predictors in _PREDICTOR_GROUPS.get(compression, ()):
                if any(candidate.size_ratio <= min_size_ratio for candidate in candidates):
                    break
                arena = arenas.enter_context(ScopedArena())
                hints = find_long_distance_hints(content if predictors is _LEVEL_3 else b"", arena)
                allowed_predictors = (
                    group_predictor
                    for group_predictor in predictors
                    if may_be_slow or group_predictor != Predictor.ZSTD_19
                )
                candidates += [_Candidate(predictor, stored, content, hints, arena) for predictor in allowed_predictors]
            recipe = _select_best_recipe(candidates, report_progress) if candidates else None
        except Malformed:
            return None
    return recipe if recipe and _saves_space(recipe, stored, content) else None


def find_long_distance_hints(content: bytes, arena: Arena) -> Any:
    """Return the matches of libzstd's long-distance search, found with the regular search nearly disabled.

    A frame does not record which search found a match. The hints only make a recipe smaller: applying it needs none.
    """
    if not content:
        return np.zeros(0, get_dtype(Match))
    window_log = min(max((len(content) - 1).bit_length(), zstandard.WINDOWLOG_MIN), LONG_DISTANCE_WINDOW_LOG)
    parameters = zstandard.ZstdCompressionParameters(
        window_log=window_log,
        strategy=zstandard.STRATEGY_FAST,
        hash_log=zstandard.HASHLOG_MIN,
        target_length=zstandard.TARGETLENGTH_MAX,
        enable_ldm=True,
        ldm_hash_log=max(window_log - _LDM_HASH_RATE_LOG, zstandard.HASHLOG_MIN),
        ldm_hash_rate_log=_LDM_HASH_RATE_LOG,
    )
    frame = zstandard.ZstdCompressor(compression_params=parameters).compress(content)
    return recording.list_long_matches(frame, len(content), arena)


def _select_best_recipe(candidates: list[_Candidate], report_progress: Callable[[int], None]) -> bytes | None:
    while True:
        candidates.sort(key=lambda candidate: candidate.size_ratio)
        best = candidates[0]
        if best.is_finished:
            return bytes(best.recipe)
        if best.size_ratio > _MAX_SIZE_RATIO:
            return None
        report_progress(best.content_offset)
        candidates = [
            candidate
            for candidate in candidates
            if candidate.size_ratio <= best.size_ratio * _PRUNE_FACTOR + _PRUNE_MARGIN
        ]
        end_offset = best.stored_offset + _STEP_SIZE
        for candidate in candidates:
            candidate.record_until(end_offset)


def _saves_space(recipe: bytes, stored: Bytes, content: bytes) -> bool:
    if len(recipe) <= _RECIPE_OVERHEAD + _ALWAYS_ACCEPTED_RATIO * len(stored):
        return True
    return len(zstandard.compress(recipe)) + _ARCHIVE_TO_LEVEL_3_RATIO * len(zstandard.compress(content)) < len(stored)
