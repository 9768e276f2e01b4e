"""The implementation for Linux and other POSIX systems."""

import errno
import os
import shutil
import signal
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

assert sys.platform != "win32"

IS_WINDOWS = False
LIBRARY_SUFFIX = ".so"
TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGXCPU)
NO_FOLLOW = os.O_NOFOLLOW

_STAT_BLOCK_SIZE = 512
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def get_machine() -> str:
    return os.uname().machine


def count_processors() -> int:
    return len(os.sched_getaffinity(0))


def hold_during_forks(lock: Any) -> None:
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def create_os_error(error_code: int) -> OSError:
    return OSError(error_code, os.strerror(error_code))


def get_native_handle(descriptor: int) -> int:
    return descriptor


def open_descriptor(path: Path, flags: int, mode: int = 0o666) -> int:
    """Open `path` in binary mode, and never as the controlling terminal."""
    return os.open(path, flags | os.O_NOCTTY, mode)


def read_some(descriptor: int, position: int, size: int) -> bytes:
    return os.pread(descriptor, size, position)


def write_some(descriptor: int, position: int, data: memoryview) -> int:
    return os.pwrite(descriptor, data, position)


def resize(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError)


def flush_to_disk(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        # A drop folder can be written but not opened.
        return
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_to_new_name(staged: Path, path: Path, check_vacant: Callable[[], None]) -> None:
    """Publish `staged` as `path`, or raise FileExistsError atomically. The caller removes `staged` if it remains."""
    try:
        os.link(staged, path, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK_ERRNOS:
            raise
        check_vacant()
        os.replace(staged, path)


def replace(staged: Path, path: Path) -> None:
    os.replace(staged, path)


def remove_tree(directory: Path) -> None:
    """Remove `directory` recursively. Raises BlockingIOError if the system refuses to remove a file in use."""
    shutil.rmtree(directory)


def get_user_id() -> str:
    return str(os.geteuid())


def take_ownership(path: Path) -> None:
    os.chown(path, os.geteuid(), -1)


def inherit_access(directory: str) -> None:
    """Give files created in the new private `directory` their usual access once they are moved out of it."""


def copy_owner(status: os.stat_result, path: Path) -> None:
    os.chown(path, status.st_uid, status.st_gid)


def get_allocated_size(status: os.stat_result) -> int:
    return status.st_blocks * _STAT_BLOCK_SIZE


def is_link(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode)


def resolve_path(path: str | Path) -> str:
    """Return `path` with symlinks resolved, in a form that supports the longest names."""
    return os.path.realpath(path)


def find_name_problem(name: str) -> str | None:
    """Return why the member name `name` is not a valid file name, or None."""
    return None


def fold_case(name: str) -> str:
    """Return a key that is equal for names that refer to the same file."""
    return name
