"""File system operations that only the writing commands need, for Linux and Windows."""

import glob
import os
import re
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from multidiff.runtime import kernels
from multidiff.runtime.files.leases import is_lock_acquired, wait_for_lock
from multidiff.runtime.system import IS_WINDOWS, get_native_handle

_LONG_PATH_PREFIX = "\\\\?\\"


def flush_to_disk(path: Path) -> None:
    """Flush a file or directory, if it can be opened.

    A write-only directory cannot be opened. Windows flushes only files that are open for writing, so no directory.
    """
    with suppress(PermissionError):
        descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def lock_file(descriptor: int) -> None:
    """Wait for an exclusive lock, which lasts until the file is closed or its holder is killed."""
    wait_for_lock(lambda: kernels.acquire_build_lock(get_native_handle(descriptor)))


def try_lock_file(descriptor: int) -> bool:
    """Take the lock of `lock_file` without waiting. Returns False if another open file holds it."""
    return is_lock_acquired(kernels.acquire_build_lock(get_native_handle(descriptor)))


def copy_owner(status: os.stat_result, path: Path) -> None:
    """Give `path` the owner and group in `status`. On Windows, a file inherits its access from its directory."""
    if sys.platform != "win32":
        os.chown(path, status.st_uid, status.st_gid)


def get_permissions(status: os.stat_result) -> int:
    """Return the mode that an archive stores.

    On Windows, Python reports a file as writable by all users or by none, and the latter is meaningless for a
    directory.
    """
    if not IS_WINDOWS:
        return stat.S_IMODE(status.st_mode)
    return 0o755 if stat.S_ISDIR(status.st_mode) else stat.S_IMODE(status.st_mode) & 0o755


def read_link(path: Path) -> str:
    """Return the destination of the symlink `path`, with `/` as the separator."""
    destination = os.readlink(path)
    return destination.removeprefix(_LONG_PATH_PREFIX).replace("\\", "/") if IS_WINDOWS else destination


def expand_wildcards(argument: str) -> list[str]:
    """Expand `*` and `?` on Windows, where the shell does not. Brackets are literal, because names may contain them."""
    if not IS_WINDOWS or not re.search(r"[*?]", argument.removeprefix(_LONG_PATH_PREFIX)):
        return [argument]
    return sorted(glob.glob(argument.replace("[", "[[]"))) or [argument]


def restrict_permissions(path: Path, sources: Iterable[os.stat_result]) -> None:
    """Deny access to `path` to each class of users that cannot read all of `sources`."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in sources:
        required = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(source.st_mode) else stat.S_IROTH
        group_can_read = (source.st_mode >> 3) & required == required
        others_can_read = source.st_mode & required == required
        if source.st_gid != status.st_gid:
            # With different groups, each class of `path` may contain users of either class of the source.
            group_can_read = others_can_read = group_can_read and others_can_read
        mode &= ~((0 if group_can_read else stat.S_IRWXG) | (0 if others_can_read else stat.S_IRWXO))
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)
