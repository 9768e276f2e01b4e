"""The settings and results of `verify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.runtime.errors import MultidiffError
from multidiff.runtime.parallel import Progress
from multidiff.runtime.targets.request import Arch


class VerifySettings(NamedTuple):
    threads: int
    progress: Progress | None
    arch: Arch
    """The GPUs to which the original is thinned before the comparison."""
    on_gpu: bool


class VerifiedLibrary(NamedTuple):
    """A file with device code that passed every check."""

    name: str
    """The path relative to the wheel or directory, or the file name if the file itself was the input."""
    is_packed: bool
    gpus: tuple[str, ...] = ()
    """The GPUs whose driver received the file's containers."""
    kernel_count: int = 0
    """The kernels that the driver loaded, counted once for each of `gpus`."""
    notes: tuple[str, ...] = ()
    """What could not be checked, and why."""


class Verification(NamedTuple):
    """The result for one input."""

    path: Path
    libraries: tuple[VerifiedLibrary, ...] = ()
    failures: tuple[str, ...] = ()
    """One message for each failed check. Each names the file."""


class VerificationError(MultidiffError):
    """At least one check failed. `results` covers every input, and `failures` has all their messages."""

    def __init__(self, results: Sequence[Verification]) -> None:
        self.results = tuple(results)
        self.failures = tuple(failure for result in results for failure in result.failures)
        super().__init__("\n".join(self.failures))
