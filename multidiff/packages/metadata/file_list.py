"""The base class of an installer's list of files, with their hashes and sizes."""

import hashlib
import posixpath
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, ClassVar, NamedTuple

from multidiff.packages.compression import read_chunks
from multidiff.runtime.errors import require
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order


class ListedFile(NamedTuple):
    name: str
    """As the list spells it."""
    algorithm: str | None = None
    digest: bytes = b""
    size: int | None = None
    prefix_placeholder: str = ""


class FileList(ABC):
    """Files are identified by POSIX paths with the same base as `path`: relative in an archive, absolute on disk.

    `resolve_directory` resolves the symbolic links in a directory's path.
    """

    glob: ClassVar[str]
    """Matches the lists of an installation root."""
    description: ClassVar[str]
    max_size: ClassVar[int]
    is_complete: ClassVar[bool] = True
    """It lists all the files of its package, so it gains a row for each new one."""
    _path_pattern: ClassVar[re.Pattern[str]]

    def __init__(self, path: str, contents: bytes, resolve_directory: Callable[[str], str] = str) -> None:
        """Raises Malformed."""
        self.path, self.root = path, posixpath.dirname(posixpath.dirname(path))
        self._resolve_directory = resolve_directory
        self.files = {self._get_key(file.name): file for file in self._parse_contents(contents)}
        """Keyed by normalized path."""

    @classmethod
    def has_path_pattern(cls, path: str) -> bool:
        return bool(cls._path_pattern.fullmatch(path))

    @classmethod
    def check_size(cls, size: int) -> None:
        require(size <= cls.max_size, f"{cls.description} size {size} exceeds the limit of {cls.max_size} bytes")

    @abstractmethod
    def _parse_contents(self, contents: bytes) -> list[ListedFile]: ...

    @abstractmethod
    def apply_edits(self, changed: Mapping[str, Path], added: Mapping[str, Path], removed: Collection[str]) -> bytes:
        """Return the list's new contents. The opposite edits restore the old contents exactly.

        `changed` and `added` give the files' contents. All paths are normalized.
        """

    def has_file(self, path: str) -> bool:
        return normalize_path(path) in self.files

    def check_files(
        self,
        sizes: Mapping[str, int],
        open_file: Callable[[str], AbstractContextManager[IO[bytes]]],
        threads: int,
        progress: Progress | None,
        skipped_keys: Collection[str] = (),
    ) -> list[str]:
        """Return a message for each listed file that differs or is missing. `sizes` has the files that exist."""
        paths = {normalize_path(path): path for path in sizes}
        meter = ProgressMeter(progress, sum(sizes[paths[key]] for key in self.files if key in paths))

        def check_file(key: str) -> str | None:
            expected = self.files[key]
            if key not in paths:
                # Bytecode, which has no hash, and scripts outside the root are often left out of a copy.
                is_required = expected.algorithm and not expected.name.startswith("..") and key not in skipped_keys
                return f"{expected.name}: is missing, but listed in {self.path}" if is_required else None
            if expected.size not in (None, size := sizes[paths[key]]):
                return f"{expected.name}: has size {size}, but {self.path} lists {expected.size}"
            if expected.algorithm:
                digest = hashlib.new(expected.algorithm)
                with open_file(paths[key]) as stream:
                    for chunk in read_chunks(stream):
                        digest.update(chunk)
                        meter.advance(len(chunk))
                if digest.digest() != expected.digest:
                    return f"{expected.name}: {expected.algorithm} differs from {self.path}"
            return None

        return [message for message in map_in_order(check_file, self.files, threads) if message]

    def _get_key(self, name: str) -> str:
        directory, base_name = posixpath.split(posixpath.join(self.root, normalize_path(name)))
        return normalize_path(posixpath.join(self._resolve_directory(directory), base_name))

    def _get_name(self, path: str) -> str:
        """Spell a new file's path through the same directory links as the listed files near it."""
        spellings: dict[str, str] = {}
        for spelling in sorted({posixpath.dirname(normalize_path(file.name)) for file in self.files.values()}):
            while posixpath.basename(spelling) not in ("", ".."):
                resolved = normalize_path(self._resolve_directory(posixpath.join(self.root, spelling)))
                spellings.setdefault(resolved, spelling)
                spelling = posixpath.dirname(spelling)
        directory = path
        while (directory := directory.rpartition("/")[0]) and directory != self.root:
            if directory in spellings:
                return posixpath.join(spellings[directory], path[len(directory) + 1 :])
        return posixpath.relpath(path, self.root) if self.root else path


def normalize_path(path: str) -> str:
    """Return the same string for every spelling of `path`."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def hash_file(path: Path, algorithm: str) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).digest()
