"""Opens the files on which the core takes its leases and build locks. `core/cache/leases.py` describes the protocol."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import kernels, system
from . import unexpected_files
from .lock_results import LOCK_BUSY, LOCK_UNSUPPORTED

_LEASE_FILE_NAME, _LOCK_FILE_NAME = "files.leases", "lock"
_POLL_SECONDS = 0.005

_descriptors: dict[tuple[int, int], int] = {}
"""The open lease files by device and inode. The file is a new one after the cache has been deleted."""
_held_leases: set[tuple[int, str]] = set()
"""Descriptor and key. Windows stacks repeated locks, so each lease is taken only once."""


def acquire_lease(entry: Path) -> None:
    """Protect `entry` from eviction until this process and its forked children have exited."""
    new_descriptor = _open_lock_file(entry.parent.with_name(_LEASE_FILE_NAME))
    status = os.fstat(new_descriptor)
    descriptor = _descriptors.setdefault((status.st_dev, status.st_ino), new_descriptor)
    if descriptor != new_descriptor:
        os.close(new_descriptor)
    if (descriptor, entry.name) not in _held_leases:
        wait_for_lock(lambda: kernels.acquire_lease(system.get_native_handle(descriptor), entry.name.encode(), False))
        _held_leases.add((descriptor, entry.name))


@contextmanager
def exclude_leases(entry: Path) -> Iterator[None]:
    """Make new leases on `entry` wait. Raises BlockingIOError if it is already leased."""
    descriptor = _open_lock_file(entry.parent.with_name(_LEASE_FILE_NAME))
    file, key = system.get_native_handle(descriptor), entry.name.encode()
    try:
        if not is_lock_acquired(kernels.acquire_lease(file, key, True)):
            raise BlockingIOError(errno.EAGAIN, "a running process uses the cache entry", entry)
        yield
    finally:
        kernels.release_lease(file, key)
        os.close(descriptor)


@contextmanager
def hold_build_lock(entry: Path) -> Iterator[None]:
    """Wait until no other process or thread is building `entry`."""
    descriptor = _open_lock_file(entry / _LOCK_FILE_NAME)
    file = system.get_native_handle(descriptor)
    try:
        wait_for_lock(lambda: kernels.acquire_build_lock(file))
        yield
    finally:
        kernels.release_build_lock(file)
        os.close(descriptor)


def _open_lock_file(path: Path) -> int:
    unexpected_files.remove_unexpected_file(path, stat.S_ISREG)
    return system.open_descriptor(path, os.O_RDWR | os.O_CREAT | system.NO_FOLLOW, 0o600)


def wait_for_lock(try_lock: Callable[[], int]) -> None:
    """Poll in Python, where signal handlers run. The core's lock calls never block."""
    while not is_lock_acquired(try_lock()):
        time.sleep(_POLL_SECONDS)


def is_lock_acquired(result: int) -> bool:
    if result == LOCK_UNSUPPORTED:
        raise OSError(errno.ENOLCK, "the file system does not support file locks")
    return result != LOCK_BUSY
