"""The implementation for Windows 10 and later."""

import ctypes
import errno
import gc
import msvcrt
import os
import re
import shutil
import signal
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

IS_WINDOWS = True
LIBRARY_SUFFIX = ".dll"
TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
NO_FOLLOW = 0

_MAX_TRANSFER_SIZE = 1 << 30
_ERROR_HANDLE_EOF, _FILE_END_OF_FILE_INFO = 38, 6
_RETRY_DELAYS = (0, 0.01, 0.1, 0.5, 1)
_MAX_COMPONENT_LENGTH = 255
_FORBIDDEN_CHARACTER = re.compile(r'[<>:"|?*\\\x00-\x1f]')
_DEVICE_NAME = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\..*)?", re.IGNORECASE | re.DOTALL)
_LONG_PATH_PREFIX = "\\\\?\\"


class _Overlapped(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("status", "transferred", "position", "event")]


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _function in (_kernel32.ReadFile, _kernel32.WriteFile):
    _function.argtypes = (wintypes.HANDLE, ctypes.c_void_p, wintypes.DWORD, wintypes.LPDWORD, ctypes.c_void_p)


_kernel32.SetFileInformationByHandle.argtypes = (wintypes.HANDLE, ctypes.c_int, ctypes.c_void_p, wintypes.DWORD)


def get_machine() -> str:
    return "aarch64" if "ARM64" in sys.version else "x86_64"


def count_processors() -> int:
    return os.cpu_count() or 1


def hold_during_forks(lock: Any) -> None:
    """Windows has no fork."""


def create_os_error(error_code: int) -> OSError:
    return ctypes.WinError(error_code)


def get_native_handle(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def open_descriptor(path: Path, flags: int, mode: int = 0o666) -> int:
    return os.open(path, flags | os.O_BINARY, mode)


def _transfer_bytes(function: Any, descriptor: int, position: int, buffer: Any, size: int) -> int:
    """Call ReadFile or WriteFile at `position`. Unlike `pread` and `pwrite`, this moves the file pointer."""
    transferred_size, overlapped = wintypes.DWORD(), _Overlapped(position=position)
    has_succeeded = function(
        get_native_handle(descriptor), buffer, size, ctypes.byref(transferred_size), ctypes.byref(overlapped)
    )
    if not has_succeeded and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
        raise ctypes.WinError(ctypes.get_last_error())
    return transferred_size.value


def read_some(descriptor: int, position: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(min(size, _MAX_TRANSFER_SIZE))
    return ctypes.string_at(buffer, _transfer_bytes(_kernel32.ReadFile, descriptor, position, buffer, len(buffer)))


def write_some(descriptor: int, position: int, data: memoryview) -> int:
    part = bytes(data[:_MAX_TRANSFER_SIZE])
    return _transfer_bytes(_kernel32.WriteFile, descriptor, position, part, len(part))


def resize(descriptor: int, size: int) -> None:
    """Set the file's size directly, because the C runtime's `_chsize` would write all the zeros."""
    end = ctypes.byref(ctypes.c_int64(size))
    if not _kernel32.SetFileInformationByHandle(get_native_handle(descriptor), _FILE_END_OF_FILE_INFO, end, 8):
        raise ctypes.WinError(ctypes.get_last_error())


def is_broken_pipe(error: OSError) -> bool:
    return isinstance(error, BrokenPipeError) or (error.errno == errno.EINVAL and error.filename == "stdout")


def flush_to_disk(path: Path) -> None:
    """Only a file that can be written can be flushed, so no folder."""
    with suppress(PermissionError), path.open("r+b") as file:
        os.fsync(file.fileno())


def _retry_move(move: Callable[[], None]) -> None:
    """Retry `move` while the file is open, as it is in a virus scanner or in a mapping not yet garbage-collected."""
    for delay in _RETRY_DELAYS:
        with suppress(PermissionError):
            return move()
        gc.collect()
        time.sleep(delay)
    move()


def move_to_new_name(staged: Path, path: Path, check_vacant: Callable[[], None]) -> None:
    _retry_move(lambda: os.rename(staged, path))


def replace(staged: Path, path: Path) -> None:
    """Replace `path` even if it is read-only, as on Linux."""
    is_read_only = path.is_file() and not os.access(path, os.W_OK)
    if is_read_only:
        path.chmod(stat.S_IWRITE)
    try:
        _retry_move(lambda: os.replace(staged, path))
    except OSError:
        if is_read_only:
            path.chmod(stat.S_IREAD)
        raise


def remove_tree(directory: Path) -> None:
    """Remove read-only files too."""
    for parent, _, names in os.walk(resolve_path(directory)):
        for name in names:
            os.chmod(os.path.join(parent, name), stat.S_IWRITE)
    try:
        shutil.rmtree(resolve_path(directory))
    except PermissionError as error:
        raise BlockingIOError(errno.EAGAIN, "a running process has the file open", error.filename) from error


def get_user_id() -> str:
    """Return a constant, because each user has a separate temporary directory."""
    return "cache"


def take_ownership(path: Path) -> None:
    """Do nothing: no other user can create files in a private directory."""


def inherit_access(directory: str) -> None:
    """Recreate `directory` with the inherited ACL: `tempfile` admits only the owner, and moved files keep their ACL."""
    os.rmdir(directory)
    os.mkdir(directory)


def copy_owner(status: os.stat_result, path: Path) -> None:
    """Who may use a file follows from its folder."""


def get_allocated_size(status: os.stat_result) -> int:
    return status.st_size


def is_link(status: os.stat_result) -> bool:
    """Junctions count as links too."""
    return status.st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)


def resolve_path(path: str | Path) -> str:
    resolved_path = os.path.realpath(path)
    if resolved_path.startswith(_LONG_PATH_PREFIX):
        return resolved_path
    return _LONG_PATH_PREFIX + (f"UNC{resolved_path[1:]}" if resolved_path.startswith("\\\\") else resolved_path)


def find_name_problem(name: str) -> str | None:
    if re.search("[\ud800-\udfff]", name):
        return "Windows does not allow a name that is not valid UTF-8"
    if forbidden := _FORBIDDEN_CHARACTER.search(name):
        return f"Windows does not allow a name with {forbidden[0]!r}"
    for part in name.split("/"):
        if part.endswith((".", " ")):
            return "Windows does not allow a name that ends in a dot or a space"
        if _DEVICE_NAME.fullmatch(part):
            return f"Windows reserves the name {part!r} for a device"
        if len(part.encode("utf-16-le")) > 2 * _MAX_COMPONENT_LENGTH:
            return f"Windows does not allow a name of over {_MAX_COMPONENT_LENGTH} characters"
    return None


def fold_case(name: str) -> str:
    """NTFS compares names in upper case, mapping one character at a time."""
    return "".join(upper if len(upper := character.upper()) == 1 else character for character in name)
