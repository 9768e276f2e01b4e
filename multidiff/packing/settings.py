"""The options of `pack`, `thin` and `unpack`."""

from typing import NamedTuple

from multidiff.encoding.tuning import Effort
from multidiff.packages.compression import DEFAULT_EFFORT, FAST_EFFORT
from multidiff.runtime.parallel import Progress
from multidiff.runtime.targets.names import Target


class Settings(NamedTuple):
    effort: Effort
    threads: int
    progress: Progress | None
    self_contained: bool = False
    """Each library carries its own loader and archive, and no store is added."""
    repack: bool = False
    """No data is recorded for reproducing the vendor's compressed bytes."""
    prefer: tuple[Target, ...] = ()
    """The GPUs whose code loads fastest. If it is empty, each archive chooses from the targets that it has."""
    drop_signatures: bool = False
    """Signed Windows files are rewritten too, and lose their signatures."""
    shared_store: bool = False
    """Libraries may share a store outside wheels and installed Python packages too."""

    @property
    def compression_effort(self) -> int:
        """The effort with which a package's changed files are compressed."""
        return FAST_EFFORT if self.effort == "fast" else DEFAULT_EFFORT
