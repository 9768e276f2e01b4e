"""The functions of `runtime/multidiff.h`."""

import numpy as np

from multidiff.core.archive.cache import set_cache_limit
from multidiff.core.archive.listing import ListedMember, get_listing
from multidiff.core.archive.members import get_member_size, read_member
from multidiff.core.archive.opening import Archive, add_base, close_archive, open_archive
from multidiff.core.language import I32, U8, U32, Global, Ref, Struct, exported, helper
from multidiff.core.language.primitives import address_of, attempt, fail, is_below, local, span_at, struct_at
from multidiff.core.storage.source import ArchiveSource
from multidiff.core.support.arena import Arena, release_arena
from multidiff.core.support.failure_messages import format_failure
from multidiff.core.support.failures import get_errno, get_status, require_status, require_system
from multidiff.core.support.threads import get_default_thread_count
from multidiff.core.support.words import are_bytes_equal
from multidiff.core.system import portable
from multidiff.runtime import core, limits
from multidiff.runtime.schema import NONE
from multidiff.runtime.version import __version__

_MESSAGES = {
    core.OK: "success",
    core.DAMAGED: "the archive is damaged",
    core.NOT_AN_ARCHIVE: "not a multidiff archive",
    core.NEWER: "the archive needs a newer multidiff",
    core.NO_MEMORY: "out of memory",
    core.SYSTEM_ERROR: "the archive cannot be read; see errno, or on Windows GetLastError",
    core.BAD_ARGUMENT: "a pointer is null, an index is out of range or a buffer is too small",
    core.UNSUPPORTED: "the member cannot be rebuilt: its file was repacked, or its vendor compression is invalid",
    core.NOT_FOUND: "the archive has no member with that name",
    core.WRONG_BASE: "the archive is an update, and its base is missing or is another archive",
}
_MESSAGE_TABLE = np.array(
    [[*text.encode().ljust(112, b"\0")] for text in [*_MESSAGES.values(), "unknown status"]], np.uint8
)


class _ArchiveOutput(Struct):
    """A C output parameter of type `mdiff_archive **`."""

    archive: Ref[Archive]


class _SizeOutput(Struct):
    """A C output parameter of type `size_t *`."""

    value: int


class _MemberOutput(Struct):
    """The header's `mdiff_member`."""

    name: int
    target: int
    link: int
    container: int
    size: int


class _ProcessState(Struct):
    last_failure: int
    """The most recent failure of a call that had no archive."""


_PROCESS = Global(_ProcessState)


@helper
def _report_failure(archive: Archive, failure: int) -> int:
    """Save `failure` for `mdiff_last_error`, set errno for a system error, and return the status."""
    if failure and archive:
        archive.last_failure = failure
    elif failure:
        _PROCESS.last_failure = failure
    if get_status(failure) == core.SYSTEM_ERROR:
        portable.set_last_error(get_errno(failure))
    return get_status(failure)


@helper
def _require_pointer(is_not_null: bool) -> None:
    require_status(is_not_null, core.BAD_ARGUMENT, "a required pointer argument is null")


@helper
def _open_source(source: ArchiveSource, output: _ArchiveOutput) -> None:
    if source.is_file:
        source.size = portable.get_file_size(source.descriptor)
        require_system(source.size >= 0, "cannot get the size of the archive file")
    output.archive = open_archive(source, limits.DEFAULT_CACHE_SIZE)


@helper
def _open_path(path: int, output: _ArchiveOutput) -> None:
    _require_pointer(bool(output))
    output.archive = struct_at(Archive, 0)
    _require_pointer(path != 0)
    source = local(ArchiveSource)
    source.is_file, source.descriptor = True, portable.open_for_reading(path)
    require_system(source.descriptor != portable.NO_FILE, "cannot open the archive file")
    failure = attempt(_open_source, source, output)
    if failure:
        portable.close_file(source.descriptor)
    fail(failure)


@exported("mdiff_open")
def mdiff_open(path: int, output: _ArchiveOutput) -> I32:
    return _report_failure(struct_at(Archive, 0), attempt(_open_path, path, output))


@helper
def _open_memory(data: int, size: int, output: _ArchiveOutput) -> None:
    _require_pointer(bool(output))
    output.archive = struct_at(Archive, 0)
    require_status(size >= 0, core.BAD_ARGUMENT, "size {} is out of range", size)
    _require_pointer(data != 0 or not size)
    source = local(ArchiveSource)
    source.memory, source.size = span_at(U8, data, size), size
    _open_source(source, output)


@exported("mdiff_open_memory")
def mdiff_open_memory(data: int, size: int, output: _ArchiveOutput) -> I32:
    return _report_failure(struct_at(Archive, 0), attempt(_open_memory, data, size, output))


@exported("mdiff_close")
def mdiff_close(archive: Archive) -> None:
    if archive and archive.source.is_file:
        portable.close_file(archive.source.descriptor)
    if archive:
        close_archive(archive)


@exported("mdiff_add_base")
def mdiff_add_base(archive: Archive, base: Archive) -> I32:
    failure = attempt(_require_pointer, bool(archive) and bool(base)) or attempt(add_base, archive, base)
    return _report_failure(archive, failure)


@exported("mdiff_set_cache_size")
def mdiff_set_cache_size(archive: Archive, size: int) -> I32:
    if archive:
        set_cache_limit(archive.cache, size if size >= 0 else 1 << 62)
    return _report_failure(archive, attempt(_require_pointer, bool(archive)))


@helper
def _count_members(archive: Archive, count: _SizeOutput) -> None:
    _require_pointer(bool(archive) and bool(count))
    count.value = len(get_listing(archive).members)


@exported("mdiff_member_count")
def mdiff_member_count(archive: Archive, count: _SizeOutput) -> I32:
    return _report_failure(archive, attempt(_count_members, archive, count))


@helper
def _get_member(archive: Archive, index: int) -> ListedMember:
    _require_pointer(bool(archive))
    members = get_listing(archive).members
    is_valid = is_below(index, len(members))
    require_status(is_valid, core.BAD_ARGUMENT, "member index {} is not below the count {}", index, len(members))
    return members[index]


@helper
def _get_string_address(archive: Archive, string: int) -> int:
    return 0 if string == NONE else address_of(archive.index.strings[string])


@helper
def _describe_member(archive: Archive, index: int, output: _MemberOutput) -> None:
    _require_pointer(bool(output))
    member = _get_member(archive, index)
    files, entries, is_file = archive.index.files, archive.index.entries, member.entry == NONE
    output.name, output.size = address_of(member.name), get_member_size(archive.index, member.file, member.entry)
    output.target = _get_string_address(archive, files.target[member.file] if is_file else entries.target[member.entry])
    output.link = _get_string_address(archive, files.link[member.file] if is_file else NONE)
    output.container = _get_string_address(archive, NONE if is_file else files.name[member.file])


@exported("mdiff_get_member")
def mdiff_get_member(archive: Archive, index: int, output: _MemberOutput) -> I32:
    return _report_failure(archive, attempt(_describe_member, archive, index, output))


@helper
def _find_member(archive: Archive, name_address: int, output: _SizeOutput) -> None:
    _require_pointer(bool(archive) and name_address != 0 and bool(output))
    name = portable.read_c_string(name_address)
    for index, member in enumerate(get_listing(archive).members):
        if are_bytes_equal(member.name, name):
            output.value = index
            return
    require_status(False, core.NOT_FOUND, "no member has the requested name")


@exported("mdiff_find")
def mdiff_find(archive: Archive, name_address: int, output: _SizeOutput) -> I32:
    return _report_failure(archive, attempt(_find_member, archive, name_address, output))


@helper
def _read_into_buffer(
    archive: Archive, index: int, buffer: int, capacity: int, thread_count: int, scratch: Arena
) -> None:
    member = _get_member(archive, index)
    size = get_member_size(archive.index, member.file, member.entry)
    require_status(not is_below(capacity, size), core.BAD_ARGUMENT, "capacity {} is below the size {}", capacity, size)
    _require_pointer(buffer != 0 or not size)
    thread_count = thread_count or get_default_thread_count()
    read_member(archive, member.file, member.entry, span_at(U8, buffer, size), thread_count, scratch)


@exported("mdiff_read")
def mdiff_read(archive: Archive, index: int, buffer: int, capacity: int, thread_count: U32) -> I32:
    scratch = local(Arena)
    failure = attempt(_read_into_buffer, archive, index, buffer, capacity, thread_count, scratch)
    release_arena(scratch)
    return _report_failure(archive, failure)


@exported("mdiff_last_error")
def mdiff_last_error(archive: Archive, buffer: int, capacity: int) -> int:
    if not buffer or not capacity:
        return 0
    failure = archive.last_failure if archive else _PROCESS.last_failure
    text = span_at(U8, buffer, capacity if capacity > 0 else 1 << 62)
    length = format_failure(failure, text[: len(text) - 1]) if failure else 0
    text[length] = 0
    return length


@exported("mdiff_message")
def mdiff_message(status: I32) -> int:
    return address_of(_MESSAGE_TABLE[status if 0 <= status < len(_MESSAGE_TABLE) else len(_MESSAGE_TABLE) - 1])


@exported("mdiff_version")
def mdiff_version() -> int:
    return address_of(__version__)
