"""The write lock on an entry of `code/`, which makes concurrent processes rebuild that entry only once.

The process that creates the entry's temporary file holds the lock. This works without file locks, which only reveal
sooner that a writer was killed. A heartbeat thread touches the temporary file, so that the other processes wait for a
slow writer, and take over only after several seconds without a heartbeat.
"""

from typing import Annotated

from multidiff.core.cache.entries import CacheEntry, build_entry_path, owns_temporary_file
from multidiff.core.cache.eviction import TEMPORARY_SUFFIX
from multidiff.core.language import Bytes, Struct, Words, callback, helper, kernel
from multidiff.core.language.primitives import address_of, atomic_add, is_windows, local
from multidiff.core.support.text import Text, get_text_bytes
from multidiff.core.system import files, locks
from multidiff.core.system.files import FileStatus
from multidiff.core.system.portable import (
    NO_FILE,
    close_file,
    join_thread,
    sleep,
    start_threads,
    wait_while_equal,
    wake_waiters,
)
from multidiff.runtime.files.lock_results import LOCK_ACQUIRED

_POLL_MILLISECONDS, _HEARTBEAT_MILLISECONDS, _TIMEOUT_POLL_COUNT = 5, 200, 800
# If the temporary file appears and disappears this many times, no process can store the entry.
_MAX_ATTEMPTS = 3


class WriteLock(Struct):
    temporary_file: int
    """The open temporary file, or NO_FILE if this process does not hold the lock."""
    path: Text
    stop_flag: Annotated[Words, 1]
    heartbeat_thread: Annotated[Words, 1]
    """The thread that touches the temporary file."""
    has_heartbeat: bool


@kernel
def acquire_write_lock(write_lock: WriteLock, entry: CacheEntry) -> None:
    """Wait for the lock. Returns without it if another process has stored `entry`, or if it cannot be written."""
    write_lock.temporary_file = NO_FILE
    if not entry.directory:
        return
    path, old_status, new_status = (
        build_entry_path(entry, TEMPORARY_SUFFIX, write_lock.path),
        local(FileStatus),
        local(FileStatus),
    )
    files.get_path_status(build_entry_path(entry, "", local(Text)), old_status)
    for _ in range(_MAX_ATTEMPTS):
        write_lock.temporary_file = files.create_file(path)
        if write_lock.temporary_file != NO_FILE:
            locks.lock_file(write_lock.temporary_file, locks.SHARED)
            return
        if not _wait_for_writer(write_lock):
            return
        if (
            files.get_path_status(build_entry_path(entry, "", local(Text)), new_status)
            and new_status.inode != old_status.inode
        ):
            return


@helper
def _wait_for_writer(write_lock: WriteLock) -> bool:
    """Return whether the temporary file has gone. A stale one in a read-only cache cannot be removed."""
    path, status, last_heartbeat, remaining_polls = get_text_bytes(write_lock.path), local(FileStatus), 0, 0
    while files.get_path_status(path, status):
        remaining_polls = remaining_polls - 1 if status.modified == last_heartbeat else _TIMEOUT_POLL_COUNT
        last_heartbeat = status.modified
        # A writer locks the file shortly after it creates it.
        has_had_time_to_lock = remaining_polls < _TIMEOUT_POLL_COUNT - 1
        if remaining_polls <= 0 or not status.is_file or (has_had_time_to_lock and _is_abandoned(path)):
            return files.remove_file(path) or not files.get_path_status(path, status)
        sleep(_POLL_MILLISECONDS)
    return True


@helper
def _is_abandoned(path: Bytes) -> bool:
    """Return whether no writer locks `path`. A file that this process may never write counts as abandoned too."""
    file = files.open_for_writing(path, False)
    if file == NO_FILE:
        return files.was_access_denied()
    is_unlocked = locks.lock_file(file, locks.EXCLUSIVE) == LOCK_ACQUIRED
    locks.unlock_file(file)
    close_file(file)
    return is_unlocked


@callback
def _run_heartbeat(write_lock: WriteLock) -> int:
    wait_while_equal(write_lock.stop_flag, 0, _HEARTBEAT_MILLISECONDS)
    while not atomic_add(write_lock.stop_flag, 0, 0):
        files.touch_file(get_text_bytes(write_lock.path))
        wait_while_equal(write_lock.stop_flag, 0, _HEARTBEAT_MILLISECONDS)
    return 0


@kernel
def start_heartbeat(write_lock: WriteLock) -> None:
    """Start the heartbeat thread, except on Windows, where no thread can start while a library is loading."""
    can_start_thread = write_lock.temporary_file != NO_FILE and not is_windows()
    write_lock.has_heartbeat = (
        can_start_thread
        and start_threads(address_of(_run_heartbeat), address_of(write_lock), write_lock.heartbeat_thread) > 0
    )


@kernel
def stop_heartbeat(write_lock: WriteLock) -> None:
    if write_lock.has_heartbeat:
        atomic_add(write_lock.stop_flag, 0, 1)
        wake_waiters(write_lock.stop_flag, True)
        join_thread(write_lock.heartbeat_thread[0])
    write_lock.has_heartbeat = False


@kernel
def release_write_lock(write_lock: WriteLock, entry: CacheEntry) -> None:
    if write_lock.temporary_file != NO_FILE:
        if owns_temporary_file(entry, write_lock.temporary_file):
            files.remove_file(get_text_bytes(write_lock.path))
        locks.unlock_file(write_lock.temporary_file)
        close_file(write_lock.temporary_file)
