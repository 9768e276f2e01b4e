"""Defines the internal description of inspected files, which is the same for every kind of input."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan.inputs import InputFile
from multidiff.packages.compression import NO_COMPRESSION, StreamCompression
from multidiff.packing.outcomes import Staying
from multidiff.runtime.containers.model import Container
from multidiff.runtime.targets.compatibility import Code


class InspectionOptions(NamedTuple):
    may_sample: bool
    """The zipped size of files outside a wheel may be extrapolated from a sample."""
    estimate: bool
    threads: int


class FileSource(NamedTuple):
    """A file that can be read from disk, and how its package stores it."""

    file: InputFile
    zipped_size: int
    compression: StreamCompression = NO_COMPRESSION
    python_package: Hashable = None
    """The wheel or installed distribution that owns the file. Only its libraries share a store by default."""


class TargetCode(NamedTuple):
    """A container's entry, or a whole file that has a target."""

    code: Code
    family: Hashable
    container_index: int | None
    """None for a whole file."""
    stored_size: int
    decompressed_size: int
    is_stub: bool = False
    """It has no functions, like nvcc's link stub."""


class SizeBreakdown(NamedTuple):
    """The bytes of a file that `strip` would remove, and those of the containers that `pack` would move."""

    symbols: int = 0
    debug: int = 0
    movable: int = 0


class MovableCode(NamedTuple):
    """The containers that `pack` would move out of one library."""

    source: FileSource
    containers: Sequence[Container]
    store_key: Hashable
    """Equal for the libraries that could share a store."""
    load_time_code: Sequence[Staying]


class InspectedFile(NamedTuple):
    """Only the index of a multidiff archive is read, so for its files the optional fields are None."""

    name: str
    size: int
    zipped_size: int | None
    codes: Sequence[TargetCode] = ()
    is_library: bool = False
    """It holds containers in host code, and is not one of several builds for different GPUs."""
    is_unopened_archive: bool = False
    is_packed: bool = False
    is_compressed: bool = False
    """Its package stores it compressed, so the zipped sizes are what a download costs."""
    sizes: SizeBreakdown | None = None
    zipped_sizes: SizeBreakdown | None = None
    unmovable_code: Sequence[Staying] | None = None
    """Also None for a packed file."""
    movable_code: MovableCode | None = None
    store_sizes: Mapping[str, int] | None = None
    """For a store, its bytes by target. Its libraries list the entries, with a `stored_size` of 0."""
    path: Path | None = None
    """None for a file inside a wheel or an archive."""

    @property
    def stored_size(self) -> int:
        return (self.zipped_size or 0) if self.is_compressed else self.size

    @property
    def stored_sizes(self) -> SizeBreakdown:
        return (self.zipped_sizes if self.is_compressed else self.sizes) or SizeBreakdown()


@dataclass(frozen=True)
class Estimate:
    """The predicted result of `pack` with its default options."""

    original: int
    """The bytes of the inputs on disk."""
    packed: int
    """The bytes of the outputs on disk."""
    cpu_seconds: float = 0
    repack_cpu_seconds: float = 0
    """The CPU time with `repack`."""


class InspectedPackage(NamedTuple):
    """One upload: a wheel, an archive, a tarball, or all the other files together."""

    name: str
    zipped_size: int
    files: Sequence[InspectedFile]
    paths: Sequence[Path]
    """The inputs to give to `pack`. Empty for a format that it cannot rewrite."""
    estimate: Estimate | None = None
    is_zipped_size_sampled: bool = False
    nested_names: Sequence[str] = ()
    """The wheels and archives among its other files."""
    is_sdist: bool = False
    """Its files are in a multidiff archive already."""

    @property
    def name_prefixes(self) -> list[str]:
        """The names of the packages that its files' names start with."""
        is_common_prefix = all(file.name.startswith(f"{self.name}/") for file in self.files)
        return [*[self.name] * is_common_prefix, *self.nested_names]
