"""The interface that every package format implements: detect, list, read, check and write."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, ClassVar, NamedTuple, Self, TypeAlias

from multidiff.packages.compression import NO_COMPRESSION, StreamCompression
from multidiff.packages.expansion import ExpansionBudget
from multidiff.packages.metadata.file_lists import InstalledDistribution
from multidiff.packages.publication import Publication
from multidiff.runtime.errors import InputError, escape_text
from multidiff.runtime.parallel import Progress
from multidiff.runtime.schema import FileType

HEADER_SIZE = 512
"""The length of the file prefix from which formats are detected."""


class InvalidPackageError(InputError):
    """A package is truncated, damaged or beyond a limit. `reason` is the message without the path."""

    def __init__(self, path: Path, format_name: str, cause: str) -> None:
        self.cause, self.reason = cause, f"is not a valid {format_name}: {escape_text(cause)}"
        super().__init__(f"{escape_text(path)}: {self.reason}")


@dataclass(frozen=True, eq=False)
class PackageFile:
    """A regular file, directory or symbolic link in a package."""

    relative_path: str
    """Separated by slashes."""
    type: FileType
    size: int
    mode: int
    stored_size: int
    """The size after `compression`."""
    compression: StreamCompression = NO_COMPRESSION
    link_target: str | None = None
    inode: Hashable = None
    """Equal for the hard links of one file. None if the format has no hard links."""
    is_metadata: bool = False
    """The file lists or signs other files, so it changes with them."""


class AddedFile(NamedTuple):
    contents: Path
    """The file's mode is taken from this path too."""
    distribution: InstalledDistribution


@dataclass
class Changes:
    """The differences between a package and its rewritten version, apart from metadata."""

    replaced: dict[PackageFile, Path] = field(default_factory=dict)
    """The new contents of each file. Hard links share one path."""
    added: dict[str, AddedFile] = field(default_factory=dict)
    """Keyed by relative path."""
    removed: list[PackageFile] = field(default_factory=list)
    """A directory follows the files that it contained."""
    relinked: dict[PackageFile, str] = field(default_factory=dict)
    """The files that become symbolic links, with their targets. Only a tar file supports it."""


class OpenContext(NamedTuple):
    scratch_directory: Path | None = None
    """Receives decompressed data while the package is open. The default is the system's temporary directory."""
    budget: ExpansionBudget | None = None
    """The budget of the enclosing archive, if there is one."""


DEFAULT_OPEN_CONTEXT = OpenContext()


class WriteContext(NamedTuple):
    scratch_directory: Path
    publication: Publication
    """Receives the files of a format whose output is a directory tree."""
    compression_effort: int
    """An index into `Compression.levels`."""
    threads: int
    progress: Progress | None


class WriteResult(NamedTuple):
    size: int
    dropped_signatures: Sequence[str] = ()


FileFilter: TypeAlias = Callable[[PackageFile, bytes], bool]
"""Takes a file and its first `HEADER_SIZE` bytes. It may be called from any thread."""


class Package(ABC):
    """An open package. Methods raise InvalidPackageError for damage."""

    format_name: ClassVar[str]
    is_archive: ClassVar[bool] = True
    """The package is stored as one file."""
    is_writable: ClassVar[bool] = True
    has_nested_packages: ClassVar[bool] = False
    """Packages among its files are opened too."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    """The lowercase name endings by which the format is recognized inside another package."""

    path: Path
    files: Sequence[PackageFile]
    size: int
    """The bytes that the package occupies on disk."""
    is_single_file = False
    """The package only wraps a file that has no package format."""
    is_solid = False
    """The files are compressed as one stream, so each `stored_size` is an estimate."""
    context = DEFAULT_OPEN_CONTEXT
    """For opening the archives inside the package."""

    @abstractmethod
    def __init__(self, path: Path, context: OpenContext = DEFAULT_OPEN_CONTEXT) -> None: ...

    @classmethod
    @abstractmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        """Return whether the regular file `name`, which starts with `header`, has this format.

        `header` has `HEADER_SIZE` bytes, or more if the file is compressed and is an input itself.
        """

    @abstractmethod
    def open_file(self, file: PackageFile) -> AbstractContextManager[IO[bytes]]:
        """Stream the contents of a regular file in bounded memory."""

    @abstractmethod
    def extract_files(
        self,
        scratch_directory: Path,
        select: FileFilter | None = None,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> dict[PackageFile, Path]:
        """Return a read-only path for each regular file that `select` accepts, in one pass over the package.

        Extracted files get generated names in `scratch_directory`, so a stored name cannot escape it.
        """

    def get_distribution(self, file: PackageFile) -> InstalledDistribution:
        """Return the unit that `file` is installed and uninstalled with."""
        return InstalledDistribution()

    def get_prefix_placeholder(self, file: PackageFile) -> bytes:
        """Return the string in `file` that conda replaces on installation. It is empty if none is recorded."""
        return b""

    def get_aliases(self, file: PackageFile) -> Sequence[str]:
        """Return the relative paths of the other hard links and the symbolic links to `file`."""
        return ()

    def get_properties(self) -> dict[str, object]:
        """Return what a rewrite must preserve apart from files, by the names that messages use."""
        return {}

    def check_metadata(self, threads: int = 1, progress: Progress | None = None) -> list[str]:
        """Return a message for each file that differs from the package's file lists."""
        return []

    def check_rewritable(self) -> None:  # noqa: B027
        """Raise InvalidPackageError if `write` would refuse the package, without reading all of it."""

    def find_rewrite_obstacle(self) -> str | None:
        """Return the reason why a valid package has to stay unchanged, if there is one."""
        return None

    def write(self, changes: Changes, output: Path, context: WriteContext) -> WriteResult:
        """Write the package with `changes` and updated metadata to `output`. Requires `is_writable`."""
        raise NotImplementedError(f"cannot write a {self.format_name}")

    def close(self) -> None:  # noqa: B027
        """Release the package's file descriptors."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
