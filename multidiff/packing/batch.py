"""The contract between the traversal of inputs and the functions that rewrite libraries."""

import dataclasses
import functools
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from multidiff.encoding.scan.inputs import InputFile
from multidiff.packages.compression import NO_COMPRESSION, StreamCompression
from multidiff.packing.outcomes import Outcome, Staying
from multidiff.packing.settings import Settings
from multidiff.runtime.errors import InputError, convert_os_errors
from multidiff.runtime.files.names import path_to_name


@dataclass(frozen=True)
class Library:
    """A file that may contain device code: a library, a program, an object file or a bare container."""

    relative_path: str
    """Its path in the package, separated by slashes."""
    source: Path
    """Read-only."""
    output: Path
    """The path for its new version. If the rewrite creates no file there, the library is unchanged."""
    recorded_size: int | None
    """Its size in the package after `compression`, or None if the package compresses its files as one stream."""
    compression: StreamCompression = NO_COMPRESSION
    aliases: tuple[str, ...] = ()
    """The relative paths of the hard and symbolic links to it."""
    is_removable: bool = False
    """It is in a package, and so are all the links to it."""
    prefix_placeholder: bytes = b""
    """The string that conda replaces in it on installation, if its package records one."""

    @property
    def size(self) -> int:
        return self.source.stat().st_size

    @functools.cached_property
    def stored_size(self) -> int:
        return self.compression.measure_file(self.source) if self.recorded_size is None else self.recorded_size

    def get_input_file(self) -> InputFile:
        """The result is named by the last component of `relative_path`."""
        name = path_to_name(posixpath.basename(self.relative_path))
        with convert_os_errors(InputError, self.source):
            return InputFile(name, self.source, self.source.stat(), None, "")

    def make_unchanged_outcome(self, reason: str, staying: Iterable[Staying] = ()) -> Outcome:
        return Outcome(self.relative_path, self.size, self.size, reason, tuple(staying))

    def with_source(self, source: Path) -> "Library":
        """Return the library with `source` as its contents, or unchanged if that file does not exist."""
        if not source.exists():
            return self
        return dataclasses.replace(self, source=source, recorded_size=None)


@dataclass(frozen=True)
class Batch:
    """Libraries that are installed and uninstalled together: those of a wheel, or of one distribution in a directory.

    A rewrite replaces a library by writing its `output`, and adds files through `added`. The traversal removes each
    library whose outcome `is_removed`, and each store that no library needs afterwards. A store is one of `libraries`.
    """

    libraries: Sequence[Library]
    scratch_directory: Path
    """An empty directory on the outputs' file system."""
    added: dict[str, Path] = field(default_factory=dict)
    """The new files in `scratch_directory`, keyed by their relative paths in the package. Each keeps its mode."""
    is_python_package: bool = False
    """The libraries are in a wheel, or a RECORD lists them."""
    stores_by_key: dict[str, Path] = field(default_factory=dict)
    """The stores in all batches of the package."""


@contextmanager
def create_scratch_directory(output: Path) -> Iterator[Path]:
    """It is inside the traversal's staging directory, so errors in it are reported under the user's output path."""
    with tempfile.TemporaryDirectory(dir=output.parent) as directory:
        yield Path(directory)


Rewrite: TypeAlias = Callable[[Batch, Settings], Sequence[Outcome]]
"""Writes the new versions, and returns an outcome for each library, in order."""
