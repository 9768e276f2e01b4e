"""File and directory operations. Files are opened so that other processes can still write, rename and delete them."""

# mypy: disable-error-code="empty-body"

from typing import Any

from multidiff.core.language import I32, I64, U8, U16, U32, Bytes, Span, Struct, Words, helper, kernel, windows_api
from multidiff.core.language.primitives import address_of, load, local, local_span, size_of, span_at
from multidiff.core.support.text import PATH_MAX, Chars, Text, assign_text, starts_with
from multidiff.core.system import windows
from multidiff.core.system.win32 import security
from multidiff.core.system.win32.text import convert_to_utf8, convert_to_utf16
from multidiff.core.system.windows import GENERIC_READ, INVALID_HANDLE

CREATE_NEW, OPEN_EXISTING, OPEN_ALWAYS = 1, windows.OPEN_EXISTING, 4
DRIVE_ROOT_LENGTH = len("C:/")
_GENERIC_WRITE, _READ_STATUS, _WRITE_TIMES = 0x40000000, 0x20080, 0x100
_BACKUP_SEMANTICS, _OPEN_REPARSE_POINT = 0x2000000, 0x200000
_ATTRIBUTE_DIRECTORY, _ATTRIBUTE_REPARSE_POINT = 0x10, 0x400
_REPLACE_EXISTING = 1
_BASIC_INFO, _END_OF_FILE_INFO, _DIRECTORY_INFO = 0, 6, 14
_NAME_SIZE_OFFSET, _NAME_OFFSET = 60, 68
_MAX_WRITE_SIZE = 1 << 26
_TICKS_BEFORE_1970, _NANOSECONDS_PER_TICK = 116444736 * 10**9, 100
_EXTENDED_PATH_PREFIX = "\\\\?\\"


class _FileInformation(Struct):
    attributes: U32
    created_low: U32
    created_high: U32
    read_low: U32
    read_high: U32
    written_low: U32
    written_high: U32
    volume: U32
    size_high: U32
    size_low: U32
    link_count: U32
    index_high: U32
    index_low: U32


class _FileBasicInfo(Struct):
    created: int
    read: int
    written: int
    changed: int
    attributes: int


class _SecurityAttributes(Struct):
    size: int
    descriptor: int
    is_inherited: int


@windows_api("CreateDirectoryW")
def _create_directory(path: Span[U16], attributes: _SecurityAttributes) -> I32: ...


@windows_api("MoveFileExW")
def _move_file(path: Span[U16], new_path: Span[U16], flags: U32) -> I32: ...


@windows_api("DeleteFileW")
def _delete_file(path: Span[U16]) -> I32: ...


@windows_api("WriteFile")
def _write_file(file: int, data: Bytes, size: U32, written_size: Words, overlapped: int) -> I32: ...


@windows_api("GetSystemTimeAsFileTime")
def _get_time(time: Words) -> None: ...


@windows_api("SetFileTime")
def _set_times(file: int, created: int, read: int, written: Words) -> I32: ...


@windows_api("GetFileInformationByHandle")
def _get_information(file: int, information: _FileInformation) -> I32: ...


@windows_api("GetFileInformationByHandleEx")
def _get_extended_information(file: int, kind: U32, buffer: int, capacity: U32) -> I32: ...


@windows_api("SetFileInformationByHandle")
def _set_information(file: int, kind: U32, value: Words, size: U32) -> I32: ...


@windows_api("GetFinalPathNameByHandleW")
def _get_final_path(file: int, buffer: Span[U16], capacity: U32, flags: U32) -> U32: ...


@windows_api("GetFullPathNameW")
def _get_full_path(path: Span[U16], capacity: U32, buffer: Span[U16], file_part: int) -> U32: ...


@kernel
def _open_file(path: Bytes, access: int, creation: int, flags: int) -> int:
    wide = convert_to_utf16(path, local_span(U16, PATH_MAX))
    return windows.create_file(wide, access, windows.FILE_SHARE_ALL, 0, creation, flags, 0)


@helper
def open_for_writing(path: Chars, creation: int) -> int:
    return _open_file(path, GENERIC_READ | _GENERIC_WRITE, creation, 0)


@helper
def open_directory(path: Chars) -> int:
    return _open_file(path, GENERIC_READ, OPEN_EXISTING, _BACKUP_SEMANTICS)


@kernel
def make_private_directory(path: Bytes) -> bool:
    attributes, descriptor = local(_SecurityAttributes), local_span(U8, security.DESCRIPTOR_SIZE)
    security.write_private_descriptor(descriptor)
    attributes.size, attributes.descriptor = size_of(_SecurityAttributes), address_of(descriptor)
    return _create_directory(convert_to_utf16(path, local_span(U16, PATH_MAX)), attributes) != 0


@kernel
def rename_file(path: Bytes, new_path: Bytes) -> bool:
    return (
        _move_file(
            convert_to_utf16(path, local_span(U16, PATH_MAX)),
            convert_to_utf16(new_path, local_span(U16, PATH_MAX)),
            _REPLACE_EXISTING,
        )
        != 0
    )


@kernel
def remove_file(path: Bytes) -> bool:
    return _delete_file(convert_to_utf16(path, local_span(U16, PATH_MAX))) != 0


@kernel
def touch_file(path: Bytes) -> bool:
    file, now = (
        _open_file(path, _WRITE_TIMES, OPEN_EXISTING, _BACKUP_SEMANTICS | _OPEN_REPARSE_POINT),
        local_span(I64, 1),
    )
    if file == INVALID_HANDLE:
        return False
    _get_time(now)
    is_touched = _set_times(file, 0, 0, now) != 0
    windows.close_handle(file)
    return is_touched


@helper
def resize_file(file: int, size: int) -> bool:
    end = local_span(I64, 1)
    end[0] = size
    return _set_information(file, _END_OF_FILE_INFO, end, 8) != 0


@helper
def write_chunk(file: int, data: Bytes) -> int:
    written_size = local_span(I64, 1)
    return written_size[0] if _write_file(file, data, min(len(data), _MAX_WRITE_SIZE), written_size, 0) else -1


@kernel
def resolve_path(path: Bytes, resolved: Text) -> bool:
    file, wide = _open_file(path, 0, OPEN_EXISTING, _BACKUP_SEMANTICS), local_span(U16, PATH_MAX)
    if file == INVALID_HANDLE:
        return False
    size = _get_final_path(file, wide, len(wide), 0)
    windows.close_handle(file)
    return _convert_path(wide, size, resolved)


@kernel
def make_absolute(path: Bytes, absolute: Text) -> bool:
    wide = local_span(U16, PATH_MAX)
    size = _get_full_path(convert_to_utf16(path, local_span(U16, PATH_MAX)), len(wide), wide, 0)
    return _convert_path(wide, size, absolute)


@helper
def _convert_path(wide: Span[U16], size: int, path: Text) -> bool:
    """Convert `wide` into `path`. A UNC path is rejected, because write access on a server cannot be determined."""
    utf8_path = convert_to_utf8(wide[: size if size < len(wide) else 0], local(Text))
    if starts_with(utf8_path, _EXTENDED_PATH_PREFIX):
        utf8_path = utf8_path[len(_EXTENDED_PATH_PREFIX) :]
    is_on_drive = len(utf8_path) >= DRIVE_ROOT_LENGTH and utf8_path[1] == ord(":")
    converted = assign_text(path, utf8_path if is_on_drive else utf8_path[:0])
    for position, byte in enumerate(converted):
        converted[position] = ord("/") if byte == ord("\\") else byte
    return len(converted) > 0


@helper
def read_next_name(iterator: Any) -> Bytes:
    """Return the next entry's name, stored in the iterator's buffer. Each non-ASCII character becomes `?`."""
    buffer = iterator.buffer
    if not iterator.unread and _get_extended_information(
        iterator.file, _DIRECTORY_INFO, address_of(buffer), len(buffer)
    ):
        iterator.unread = buffer
    entry = iterator.unread
    if not entry:
        return entry
    next_offset, name = load(U32, entry, 0), entry[_NAME_OFFSET : _NAME_OFFSET + load(U32, entry, _NAME_SIZE_OFFSET)]
    iterator.unread = entry[next_offset if next_offset else len(entry) :]
    for position in range(len(name) // 2):
        character = load(U16, name, 2 * position)
        name[position] = character if character < 0x80 else ord("?")
    return span_at(U8, address_of(name), len(name) // 2)


@helper
def get_file_status(file: int, status: Any, is_drive_root: bool) -> bool:
    information, times = local(_FileInformation), local(_FileBasicInfo)
    if not _get_information(file, information):
        return False
    _get_extended_information(file, _BASIC_INFO, address_of(times), size_of(_FileBasicInfo))
    status.inode = information.index_high << 32 | information.index_low
    status.size = status.size_on_disk = information.size_high << 32 | information.size_low
    status.modified = (times.written - _TICKS_BEFORE_1970) * _NANOSECONDS_PER_TICK
    status.changed = (times.changed - _TICKS_BEFORE_1970) * _NANOSECONDS_PER_TICK
    status.owner, status.mode = security.get_owner_and_mode(file, is_drive_root)
    kind = information.attributes & (_ATTRIBUTE_DIRECTORY | _ATTRIBUTE_REPARSE_POINT)
    status.is_file, status.is_directory = kind == 0, kind == _ATTRIBUTE_DIRECTORY
    return True


@helper
def get_path_status(path: Chars, status: Any) -> bool:
    file = _open_file(path, _READ_STATUS, OPEN_EXISTING, _BACKUP_SEMANTICS | _OPEN_REPARSE_POINT)
    if file == INVALID_HANDLE:
        return False
    is_read = get_file_status(file, status, len(path) == DRIVE_ROOT_LENGTH)
    windows.close_handle(file)
    return is_read
