"""The output directory of an extraction. No file is ever written outside it."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import system
from ..errors import OutputError, convert_os_errors, escape_text
from ..limits import MAX_PATH_LENGTH
from .modes import PERMISSION_BITS
from .names import check_names_for_platform, name_to_path
from .publishing import check_path_available, publish_file


class Extracted(NamedTuple):
    path: Path
    size: int
    allocated: int
    """The bytes on disk, which are fewer than `size` if the file has holes."""

    @classmethod
    def from_status(cls, path: Path, status: os.stat_result) -> "Extracted":
        return cls(path, status.st_size, system.get_allocated_size(status))


class Destination:
    """Writes files under `root` by their archive names. `get_mode` returns a directory's stored mode, or None."""

    def __init__(
        self,
        root: Path,
        force: bool,
        is_archive: Callable[[os.stat_result], bool],
        get_mode: Callable[[str], int | None],
    ) -> None:
        self.root, self._force, self._is_archive, self._get_mode = root, force, is_archive, get_mode
        with convert_os_errors(OutputError, root):
            root.mkdir(parents=True, exist_ok=True)
            # These paths contain no symlinks, so they stay inside `root` whichever symlinks are extracted later.
            self._resolved_directories = {"": system.resolve_path(root)}
        self._missing_directories: set[str] = set()
        self._written_names: dict[tuple[int, int], str] = {}
        self._pending_restrictions: list[tuple[str, int]] = []

    def get_path(self, name: str) -> Path:
        return self.root / name_to_path(name)

    def check_conflicts(self, files: Sequence[str], directories: Sequence[str]) -> None:
        """Raise OutputError for any conflict, before anything is written."""
        check_names_for_platform([*directories, *files])
        for directory in directories:
            self._resolve_directory(directory, create=False)
        for name in files:
            if self._resolve_directory(name.rpartition("/")[0], create=False):
                check_not_archive(self.get_path(name), self._is_archive)
                check_path_available(self.get_path(name), self._force)

    def make_directory(self, directory: str) -> None:
        self._resolve_directory(directory, create=True)

    def add_file(self, staged: Path, name: str) -> Extracted:
        directory, _, base_name = name.rpartition("/")
        self.make_directory(directory)
        resolved_path, path = Path(self._resolved_directories[directory], name_to_path(base_name)), self.get_path(name)
        with convert_os_errors(OutputError, path):
            # Some file systems ignore case, and some give each long name an 8.3 alias.
            if (
                self._force
                and os.path.lexists(resolved_path)
                and (colliding_name := self._written_names.get(_get_file_id(resolved_path.lstat())))
            ):
                raise OutputError(
                    f"{escape_text(colliding_name)} and {escape_text(name)}: "
                    f"are the same file name in {escape_text(self.root)}"
                )
            publish_file(staged, resolved_path, self._force, label=path)
            status = resolved_path.lstat()
        if status.st_ino:
            self._written_names[_get_file_id(status)] = name
        return Extracted.from_status(path, status)

    def apply_directory_modes(self) -> None:
        """Remove the owner permissions that new directories' stored modes lack, now that all files are written."""
        for directory, denied_bits in reversed(self._pending_restrictions):
            with convert_os_errors(OutputError, self.get_path(directory)):
                resolved_path = self._resolved_directories[directory]
                os.chmod(resolved_path, stat.S_IMODE(os.stat(resolved_path).st_mode) & ~denied_bits)

    def _resolve_directory(self, directory: str, create: bool) -> bool:
        """Return whether `directory` exists, creating it if `create` is set. Each ancestor is checked once."""
        if len(directory) >= MAX_PATH_LENGTH:
            raise OutputError(f"{escape_text(self.get_path(directory[:100]))}...: {os.strerror(errno.ENAMETOOLONG)}")
        unresolved = []
        while directory not in self._resolved_directories and (create or directory not in self._missing_directories):
            unresolved.append(directory)
            directory = directory.rpartition("/")[0]
        exists = directory in self._resolved_directories
        for directory in reversed(unresolved):
            try:
                exists = exists and self._resolve_component(directory, create)
            except OSError as error:
                raise OutputError(f"{escape_text(self.get_path(directory))}: {error.strerror}") from error
            if not exists:
                self._missing_directories.add(directory)
        return exists

    def _resolve_component(self, directory: str, create: bool) -> bool:
        parent, _, base_name = directory.rpartition("/")
        resolved_path = os.path.join(self._resolved_directories[parent], name_to_path(base_name))
        if create:
            self._create_directory(directory, resolved_path)
        try:
            is_link = system.is_link(os.lstat(resolved_path))
        except FileNotFoundError:
            if create:
                raise
            return False
        if is_link:
            resolved_path = system.resolve_path(resolved_path)
            if not Path(resolved_path).is_relative_to(self._resolved_directories[""]):
                raise OutputError(
                    f"{escape_text(self.get_path(directory))}: is a symlink pointing outside {escape_text(self.root)}"
                )
        if not os.path.isdir(resolved_path):
            raise OutputError(f"{escape_text(self.get_path(directory))}: exists and is not a directory")
        self._resolved_directories[directory] = resolved_path
        return True

    def _create_directory(self, directory: str, resolved_path: str) -> None:
        """Create `directory` with its stored mode from the start. An existing directory keeps its mode."""
        stored_mode = self._get_mode(directory)
        mode = PERMISSION_BITS if stored_mode is None else stored_mode & PERMISSION_BITS
        try:
            os.mkdir(resolved_path, mode | stat.S_IRWXU)
        except FileExistsError:
            return
        if denied_bits := stat.S_IRWXU & ~mode:
            self._pending_restrictions.append((directory, denied_bits))


def _get_file_id(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def check_not_archive(path: Path, is_archive: Callable[[os.stat_result], bool]) -> None:
    """Refuse to overwrite the archive, or a symlink to it, which may be the path that the user opened."""
    if os.path.exists(path) and is_archive(path.stat()):
        raise OutputError(f"{escape_text(path)}: is the archive itself")
