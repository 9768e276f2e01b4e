"""File and directory operations for the cache. Every path is NUL-terminated, and no function calls malloc."""

# mypy: disable-error-code="empty-body"

from stat import S_IFDIR, S_IFREG
from typing import Annotated

from multidiff.core.language import I32, I64, U8, U16, U32, Bytes, Span, Struct, Words, external, helper, kernel
from multidiff.core.language.primitives import address_of, is_machine, is_windows, load, local_span
from multidiff.core.support.text import PATH_MAX, Chars, Text, append_text, assign_text, starts_with
from multidiff.core.system import libc
from multidiff.core.system.portable import open_for_reading, read_c_string
from multidiff.core.system.win32 import files as win32

_O_RDWR, _O_CREAT, _O_EXCL = 2, 0x40, 0x80
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_RLIMIT_FSIZE = 1
_PRIVATE_FILE_MODE, _PRIVATE_DIRECTORY_MODE = 0o600, 0o700
_TYPE_MASK = 0o170000
_GETDENTS64, _FSTAT, _FSTATAT = (217, 61), (5, 80), (262, 79)
_STAT_SIZE, _STAT_BLOCK_SIZE = 144, 512
_DIRENT_SIZE_OFFSET, _DIRENT_NAME_OFFSET = 16, 19
_NANOSECONDS_PER_SECOND = 1_000_000_000


class FileStatus(Struct):
    """The metadata of a file. Times are in nanoseconds."""

    inode: int
    size: int
    size_on_disk: int
    modified: int
    changed: int
    mode: int
    owner: int
    group: int
    is_file: bool
    is_directory: bool


class DirectoryIterator(Struct):
    """The state of an iteration over the directory that is open as `file`. It must be zero-initialized."""

    file: int
    unread: Bytes
    buffer: Annotated[Span[U8], 8192]


@external("mkdir")
def _mkdir(path: Chars, mode: I32) -> I32: ...


@external("realpath")
def _realpath(path: Chars, resolved: Bytes) -> int: ...


@external("getcwd")
def _getcwd(buffer: Bytes, size: int) -> int: ...


@external("rename")
def _rename(path: Chars, new_path: Chars) -> I32: ...


@external("unlink")
def _unlink(path: Chars) -> I32: ...


@external("utimensat")
def _utimensat(directory: I32, path: Chars, times: int, flags: I32) -> I32: ...


@external("ftruncate")
def _ftruncate(file: I32, size: int) -> I32: ...


@external("write")
def _write(file: I32, data: Bytes, size: int) -> int: ...


@external("getrlimit")
def _getrlimit(resource: I32, limits: Words) -> I32: ...


@helper
def _open_nonblocking(path: Chars, flags: int) -> int:
    """Open `path` with O_NONBLOCK, so that a FIFO does not block the caller."""
    return libc.open_file(address_of(path), flags | libc.O_CLOEXEC | libc.O_NONBLOCK, _PRIVATE_FILE_MODE)


@helper
def get_root_length() -> int:
    """Return the length of an absolute path's root: `/`, or `C:/` on Windows."""
    return win32.DRIVE_ROOT_LENGTH if is_windows() else 1


@helper
def open_directory(path: Chars) -> int:
    return win32.open_directory(path) if is_windows() else open_for_reading(address_of(path))


@helper
def open_for_writing(path: Chars, may_create: bool) -> int:
    if is_windows():
        return win32.open_for_writing(path, win32.OPEN_ALWAYS if may_create else win32.OPEN_EXISTING)
    return _open_nonblocking(path, _O_RDWR | _O_CREAT * may_create)


@helper
def was_access_denied() -> bool:
    """Return whether the last open failed permanently. On Windows, a pending deletion gives the same error."""
    return not is_windows() and libc.get_errno() in (libc.EACCES, libc.EROFS)


@helper
def create_file(path: Chars) -> int:
    """Create `path` with access for its owner only. Fails if `path` exists."""
    if is_windows():
        return win32.open_for_writing(path, win32.CREATE_NEW)
    return _open_nonblocking(path, _O_RDWR | _O_CREAT | _O_EXCL)


@helper
def make_private_directory(path: Chars) -> bool:
    return win32.make_private_directory(path) if is_windows() else not _mkdir(path, _PRIVATE_DIRECTORY_MODE)


@helper
def rename_file(path: Chars, new_path: Chars) -> bool:
    return win32.rename_file(path, new_path) if is_windows() else not _rename(path, new_path)


@helper
def remove_file(path: Chars) -> bool:
    return win32.remove_file(path) if is_windows() else not _unlink(path)


@helper
def touch_file(path: Chars) -> bool:
    return win32.touch_file(path) if is_windows() else not _utimensat(_AT_FDCWD, path, 0, _AT_SYMLINK_NOFOLLOW)


@helper
def resize_file(file: int, size: int) -> bool:
    return win32.resize_file(file, size) if is_windows() else not _ftruncate(file, size)


@helper
def may_write(size: int) -> bool:
    """Return whether RLIMIT_FSIZE allows a file of `size` bytes. Exceeding that limit kills the process."""
    limits = local_span(I64, 2)
    return is_windows() or (not _getrlimit(_RLIMIT_FSIZE, limits) and not 0 <= limits[0] < size)


@helper
def resolve_path(path: Chars, resolved: Text) -> bool:
    """Store the absolute form of `path`, with symlinks resolved, in `resolved`. Fails unless `path` exists."""
    if is_windows():
        return win32.resolve_path(path, resolved)
    return len(assign_text(resolved, read_c_string(_realpath(path, local_span(U8, PATH_MAX))))) > 0


@helper
def make_absolute(path: Chars, absolute: Text) -> bool:
    if is_windows():
        return win32.make_absolute(path, absolute)
    if starts_with(path, "/"):
        assign_text(absolute, path)
    elif assign_text(absolute, read_c_string(_getcwd(local_span(U8, PATH_MAX), PATH_MAX))):
        append_text(absolute, "/")
        append_text(absolute, path)
    return absolute.size > 0


@kernel
def write_fully(file: int, data: Bytes) -> bool:
    written_size = 0
    while written_size < len(data):
        size = (
            win32.write_chunk(file, data[written_size:])
            if is_windows()
            else _write(file, data[written_size:], len(data) - written_size)
        )
        if size <= 0 and (is_windows() or libc.get_errno() != libc.EINTR):
            return False
        written_size += max(size, 0)
    return True


@helper
def read_next_name(iterator: DirectoryIterator) -> Bytes:
    """Return the name of the next directory entry, or an empty span after the last."""
    if is_windows():
        return win32.read_next_name(iterator)
    if not iterator.unread:
        size = libc.make_system_call(_GETDENTS64, iterator.file, address_of(iterator.buffer), len(iterator.buffer))
        iterator.unread = iterator.buffer[: max(size, 0)]
    entry = iterator.unread
    if not entry:
        return entry
    iterator.unread = entry[load(U16, entry, _DIRENT_SIZE_OFFSET) :]
    return read_c_string(address_of(entry) + _DIRENT_NAME_OFFSET)


@kernel
def get_file_status(file: int, status: FileStatus) -> bool:
    """Fill `status` for an open `file`. This uses the system call, because glibc exports `fstat` only from 2.33."""
    if is_windows():
        return win32.get_file_status(file, status, False)
    stat = local_span(U8, _STAT_SIZE)
    return not libc.make_system_call(_FSTAT, file, address_of(stat)) and _read_stat(stat, status)


@kernel
def get_path_status(path: Chars, status: FileStatus) -> bool:
    """Fill `status` for `path`, without following a symlink."""
    if is_windows():
        return win32.get_path_status(path, status)
    stat = local_span(U8, _STAT_SIZE)
    has_failed = libc.make_system_call(_FSTATAT, _AT_FDCWD, address_of(path), address_of(stat), _AT_SYMLINK_NOFOLLOW)
    return not has_failed and _read_stat(stat, status)


@helper
def _read_stat(stat: Bytes, status: FileStatus) -> bool:
    """Copy the fields of `stat`, which is the kernel's `struct stat`, into `status`."""
    is_x86 = is_machine("x86_64")
    status.inode, status.size = load(I64, stat, 8), load(I64, stat, 48)
    status.size_on_disk = load(I64, stat, 64) * _STAT_BLOCK_SIZE
    status.modified = load(I64, stat, 88) * _NANOSECONDS_PER_SECOND + load(I64, stat, 96)
    status.changed = load(I64, stat, 104) * _NANOSECONDS_PER_SECOND + load(I64, stat, 112)
    status.mode = load(U32, stat, 24 if is_x86 else 16)
    status.owner, status.group = load(U32, stat, 28 if is_x86 else 24), load(U32, stat, 32 if is_x86 else 28)
    status.is_file, status.is_directory = status.mode & _TYPE_MASK == S_IFREG, status.mode & _TYPE_MASK == S_IFDIR
    return True
