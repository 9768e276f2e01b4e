"""The encoder's trade-offs between archive size, encoding time and decoding time. None is part of the format."""

from typing import Literal, NamedTuple, TypeAlias

from multidiff.core.codecs.instructions.records import MIXED, THREE_PASS
from multidiff.core.storage.streams import Coding
from multidiff.runtime.limits import MIB

Effort: TypeAlias = Literal["fast", "default", "best"]


class ModelTuning(NamedTuple):
    """The model that codes instructions. The size of each of its tables is a power of two, given in bits."""

    kind: int
    extra_bits: int
    """The number of table bits beyond the bit length of the record count."""
    max_bits: int


class SearchTuning(NamedTuple):
    """How thoroughly the aligner searches for the source of each instruction."""

    jump_count: int
    """The number of earlier runs of similar instructions to try."""
    step_count: int
    """The number of instructions to try on each side of the cursor."""
    tolerance: int
    """The search is skipped while the next three instructions cost at most this many quarter bits."""


class Tuning(NamedTuple):
    block_size: int = 8 * MIB
    """Pieces are pooled up to this size. Larger blocks compress better, but make a single member slower to read."""
    lazy_block_size: int | None = None
    """The block size for readers of one container at a time. Only close variants are pooled beyond it, and no block has
    a parent that is far larger than both this size and the block itself.
    """
    unlinking_budget: float = 0
    """The fraction by which the archive may grow so that blocks of the preferred GPU decode without a parent."""
    model: ModelTuning = ModelTuning(THREE_PASS, 0, 15)
    search: SearchTuning = SearchTuning(32, 24, 0)
    host_search: SearchTuning | None = None
    """Replaces `search` for host code, which has many more instructions for each byte than device code."""
    zstd_level: int = 19
    min_density: float = 0
    """If a trial compresses a stream below this fraction of its own and its parent's size, little is left to gain, and
    the stream gets a fast coding.
    """
    slowest_coding: Coding = Coding.LZ
    """`Coding.ZSTD` also disables the table coding and the slow codecs."""

    @property
    def is_fast(self) -> bool:
        return self.slowest_coding == Coding.ZSTD


ARCHIVE_TUNINGS: dict[Effort, Tuning] = {
    "fast": Tuning(
        model=ModelTuning(THREE_PASS, 0, 14), search=SearchTuning(1, 24, 0), zstd_level=7, slowest_coding=Coding.ZSTD
    ),
    "default": Tuning(host_search=SearchTuning(8, 8, 80)),
    "best": Tuning(block_size=32 * MIB, model=ModelTuning(MIXED, 6, 22), slowest_coding=Coding.MIXED),
}
PACKED_FILE_TUNINGS: dict[Effort, Tuning] = {
    "fast": ARCHIVE_TUNINGS["fast"]._replace(
        lazy_block_size=2 * MIB, unlinking_budget=0.025, search=SearchTuning(1, 8, 80)
    ),
    "default": Tuning(
        model=ModelTuning(THREE_PASS, 0, 14),
        lazy_block_size=2 * MIB,
        unlinking_budget=0.025,
        search=SearchTuning(8, 8, 80),
        zstd_level=17,
        min_density=0.012,
    ),
    "best": ARCHIVE_TUNINGS["best"]._replace(lazy_block_size=8 * MIB),
}
"""A packed file is read one container at a time, while a program waits, so these settings favour read time."""
