"""Publishes staged files under their final names, atomically."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import system
from ..errors import OutputError, convert_os_errors, escape_text
from ..lazy import import_lock
from ..options import format_option
from .streams import is_stream

STAGING_PREFIX = ".multidiff-"


def _create_exists_error(path: Path) -> OutputError:
    return OutputError(f"{escape_text(path)}: exists already; use {format_option('force', True)} to overwrite it")


def _create_not_file_error(path: Path) -> OutputError:
    return OutputError(f"{escape_text(path)}: exists and is not a regular file")


def _create_directory_error(name: str | os.PathLike[str]) -> OutputError:
    return OutputError(f"{escape_text(name)}: is a directory; give the path of the file to write")


def validate_output_path(name: str | os.PathLike[str]) -> Path:
    """Validate the user's output path `name`. `Path` alone would treat `dist/` as a file named `dist`."""
    if not os.fspath(name):
        raise OutputError("the output path is empty")
    if os.path.basename(name) in ("", os.curdir):
        raise _create_directory_error(name)
    return Path(name)


def check_output_available(path: Path, force: bool) -> None:
    """Check an output path from the user. A symlink to a device, a pipe or a directory is never replaced."""
    if os.path.isdir(path):
        raise _create_directory_error(path)
    if is_stream(path):
        raise _create_not_file_error(path)
    check_path_available(path, force)


def check_path_available(path: Path, force: bool) -> None:
    """Raise OutputError if `path` exists, unless `force` is set and `path` is a regular file or a symlink."""
    with convert_os_errors(OutputError, path):
        try:
            file_type = stat.S_IFMT(path.lstat().st_mode)
        except FileNotFoundError:
            return
    if file_type not in (stat.S_IFREG, stat.S_IFLNK):
        raise _create_not_file_error(path)
    if not force:
        raise _create_exists_error(path)


def get_temporary_directory() -> Path:
    # The first call searches while holding a lock, which would deadlock a child forked in the meantime.
    with import_lock, convert_os_errors(OutputError, "the temporary directory"):
        return Path(tempfile.gettempdir())


@contextmanager
def create_staging_directory(
    parent_directory: Path, label: Path, outputs: Callable[[int], Path] | None = None
) -> Iterator[Path]:
    """Yield a private directory in `parent_directory`. OS errors inside it are reported under `label` or `outputs`."""
    with convert_os_errors(OutputError, label):
        directory = tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent_directory)
        system.inherit_access(directory.name)
    with remap_error_path(label, Path(directory.name), outputs), directory:
        yield Path(directory.name)


@contextmanager
def remap_error_path(label: Path, staging: Path, outputs: Callable[[int], Path] | None = None) -> Iterator[None]:
    """Report an OS error in `staging`, which users never see, under `label`, or under `outputs(N)` for file N."""
    try:
        yield
    except OSError as error:
        error_path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
        if error_path and not error_path.is_relative_to(staging):
            label = error_path
        elif error_path and outputs and error_path.stem.isdecimal():
            label = outputs(int(error_path.stem))
        raise OutputError(f"{escape_text(label)}: {error.strerror or error}") from error


def publish_file(staged: Path, path: Path, force: bool, label: Path | None = None) -> None:
    """Move `staged` to `path`. Errors name `label` if it is given, for a `path` that the user knows by another name."""
    with convert_os_errors(OutputError, label or path):
        if force:
            system.replace(staged, path)
            return
        try:
            system.move_to_new_name(staged, path, lambda: check_path_available(path, force))
        except FileExistsError:
            raise _create_exists_error(label or path) from None
