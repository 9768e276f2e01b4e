"""Advisory file locks. No call blocks, and the system releases a lock when its holder exits."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I16, I32, U32, Struct, external, helper, windows_api
from multidiff.core.language.primitives import address_of, is_windows, local
from multidiff.core.system import libc
from multidiff.core.system.portable import get_last_error
from multidiff.core.system.windows import Overlapped
from multidiff.runtime.files.lock_results import LOCK_ACQUIRED, LOCK_BUSY, LOCK_UNSUPPORTED

SHARED, EXCLUSIVE = 1, 2

_LOCK_NB, _LOCK_UN = 4, 8
_FCNTL, _F_OFD_SETLK = (72, 25), 37
_F_RDLCK, _F_WRLCK, _F_UNLCK = range(3)
_LOCKFILE_FAIL_IMMEDIATELY, _LOCKFILE_EXCLUSIVE_LOCK, _ERROR_LOCK_VIOLATION = 1, 2, 33
# A Windows lock blocks reads of its range, so a whole-file lock uses a byte far past the end of the file.
_WHOLE_FILE_OFFSET = 1 << 62


class _Flock(Struct):
    """Linux's `struct flock`."""

    type: I16
    whence: I16
    start: int
    size: int
    process_id: I32


@external("flock")
def _flock(file: I32, operation: I32) -> I32: ...


@windows_api("LockFileEx")
def _lock_file_ex(file: int, flags: U32, reserved: U32, size_low: U32, size_high: U32, request: Overlapped) -> I32: ...


@windows_api("UnlockFileEx")
def _unlock_file_ex(file: int, reserved: U32, size_low: U32, size_high: U32, request: Overlapped) -> I32: ...


@helper
def lock_file(file: int, kind: int) -> int:
    """Lock all of `file`. The lock lasts while the file is open, and on Linux also while it is mapped."""
    if is_windows():
        return lock_byte(file, _WHOLE_FILE_OFFSET, kind)
    return _get_lock_result(not _flock(file, kind | _LOCK_NB))


@helper
def unlock_file(file: int) -> None:
    """Release the lock explicitly: closing `file` would leave it to any child that was forked in the meantime."""
    if is_windows():
        unlock_byte(file, _WHOLE_FILE_OFFSET)
    else:
        _flock(file, _LOCK_UN)


@helper
def lock_byte(file: int, offset: int, kind: int) -> int:
    """Lock the byte at `offset`. The lock belongs to the open file description, not to the process."""
    if is_windows():
        request, flags = local(Overlapped), _LOCKFILE_FAIL_IMMEDIATELY | _LOCKFILE_EXCLUSIVE_LOCK * (kind == EXCLUSIVE)
        request.position = offset
        return _get_lock_result(_lock_file_ex(file, flags, 0, 1, 0, request) != 0)
    return _get_lock_result(_set_byte_lock(file, offset, _F_WRLCK if kind == EXCLUSIVE else _F_RDLCK))


@helper
def unlock_byte(file: int, offset: int) -> None:
    if is_windows():
        request = local(Overlapped)
        request.position = offset
        _unlock_file_ex(file, 0, 1, 0, request)
    else:
        _set_byte_lock(file, offset, _F_UNLCK)


@helper
def _set_byte_lock(file: int, offset: int, lock_type: int) -> bool:
    request = local(_Flock)
    request.type, request.start, request.size = lock_type, offset, 1
    return not libc.make_system_call(_FCNTL, file, _F_OFD_SETLK, address_of(request))


@helper
def _get_lock_result(has_succeeded: bool) -> int:
    if has_succeeded:
        return LOCK_ACQUIRED
    is_busy = (
        get_last_error() == _ERROR_LOCK_VIOLATION
        if is_windows()
        else libc.get_errno() in (libc.EWOULDBLOCK, libc.EACCES)
    )
    return LOCK_BUSY if is_busy else LOCK_UNSUPPORTED
