"""Removes unexpected files at the cache's own paths, such as a pipe or a symlink where a directory belongs."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .. import system


def remove_path(path: Path) -> None:
    """Remove a file of any type, or a directory tree. A symlink is not followed."""
    with suppress(FileNotFoundError):
        (system.remove_tree if stat.S_ISDIR(path.lstat().st_mode) else os.unlink)(path)


def remove_unexpected_file(path: Path, is_expected_type: Callable[[int], bool]) -> None:
    """Remove `path` unless its mode passes `is_expected_type`, such as `stat.S_ISREG`."""
    with suppress(FileNotFoundError):
        if not is_expected_type(path.lstat().st_mode):
            remove_path(path)
