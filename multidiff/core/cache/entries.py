"""Reads and writes the entries of `code/`. No failure here is an error: the loader then rebuilds the code in memory.

An entry that is copied into memory is verified on every read. Verifying hundreds of mapped megabytes would dominate the
load time, so a mapped entry has a validation stamp with the file's status at its last verification. The entry is
verified again only if that status changes, or after a reboot, which may have lost writes.
"""

from typing import Annotated

from multidiff.core.cache.budget import MAX_ENTRY_OVERHEAD, charge_budget, renew_budget
from multidiff.core.cache.directory import Cache
from multidiff.core.cache.entry_layout import (
    CachedContainerRow,
    compute_checksum,
    get_container_rows,
    get_row_offset,
    is_in_bounds,
)
from multidiff.core.cache.eviction import KEY_SIZE, STAMP_SUFFIX, TEMPORARY_SUFFIX, build_path, trim_directory
from multidiff.core.cache.stamps import is_stamp_equal, write_stamp
from multidiff.core.checks.sha256 import sha256
from multidiff.core.language import I64, U8, Bytes, Span, Struct, Words, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, local, local_span, size_of, span_at
from multidiff.core.support.arena import Arena, release_arena
from multidiff.core.support.text import HEX_DIGITS, Chars, Text
from multidiff.core.system import files, locks, pages
from multidiff.core.system.files import FileStatus
from multidiff.core.system.ownership import is_private
from multidiff.core.system.portable import NO_FILE, close_file, open_for_reading, read_at
from multidiff.core.system.process import get_boot_id

_STAMP_WORD_COUNT = 5


class CacheEntry(Struct):
    directory: Bytes
    """The cache directory, or empty if there is no cache."""
    key: Annotated[Span[U8], KEY_SIZE]
    salt: int
    count: int
    """The number of containers in the entry."""


@kernel
def init_entry(entry: CacheEntry, directory: Bytes, identity: Bytes, count: int) -> None:
    """Derive the entry's key and salt from `identity`, which must differ whenever the contents may differ."""
    digest = sha256(identity)
    for index, word in enumerate(digest):
        for digit in range(16):
            entry.key[16 * index + digit] = HEX_DIGITS[(word >> (4 * digit)) & 0xF]
    entry.directory, entry.salt, entry.count = directory, digest[0], count


@helper
def build_entry_path(entry: CacheEntry, suffix: Chars, path: Text) -> Bytes:
    return build_path(entry.directory, entry.key, suffix, path)


@helper
def _open_entry(entry: CacheEntry, status: FileStatus) -> int:
    path = build_entry_path(entry, "", local(Text))
    file = open_for_reading(address_of(path)) if entry.directory else NO_FILE
    if file != NO_FILE:
        is_usable = (
            files.get_file_status(file, status) and status.is_file and status.size >= get_row_offset(entry.count)
        )
        if is_usable and is_private(path, status):
            return file
        close_file(file)
    return NO_FILE


@helper
def _read_exact_bytes(file: int, position: int, buffer: Bytes) -> bool:
    return read_at(file, position, buffer) == len(buffer)


@helper
def _record_use(entry: CacheEntry) -> None:
    """Record a use of the entry, on its stamp if it has one: touching the entry would invalidate the stamp."""
    path = local(Text)
    if not files.touch_file(build_entry_path(entry, STAMP_SUFFIX, path)):
        files.touch_file(build_entry_path(entry, "", path))


@kernel
def read_container(entry: CacheEntry, index: int) -> Bytes:
    """Copy container `index` into new pages, as an entry of one container. Returns an empty span on failure."""
    status, row = local(FileStatus), local(CachedContainerRow)
    file, copied = _open_entry(entry, status), span_at(U8, 0, 0)
    if file == NO_FILE:
        return copied
    if _read_exact_bytes(file, get_row_offset(index), span_at(U8, address_of(row), size_of(CachedContainerRow))):
        copied = pages.allocate_pages(get_row_offset(1) + row.size if is_in_bounds(row, status.size) else 0)
    container = copied[min(get_row_offset(1), len(copied)) :]
    is_read = len(copied) > 0 and _read_exact_bytes(file, row.start, container)
    close_file(file)
    if not is_read or compute_checksum(container, row, entry.salt, index) != row.checksum:
        return pages.shrink_mapping(copied, 0)
    copied_row = get_container_rows(copied, 1)[0]
    copied_row.start, copied_row.size = get_row_offset(1), row.size
    _record_use(entry)
    return copied


@kernel
def read_entry(entry: CacheEntry, max_copy_size: int) -> Bytes:
    """Load the entry into new pages, by mapping its file if it exceeds `max_copy_size`. Returns empty on failure."""
    status = local(FileStatus)
    file = _open_entry(entry, status)
    if file == NO_FILE:
        return span_at(U8, 0, 0)
    if status.size > max_copy_size:
        # The mapping keeps the file open, and therefore holds this lock without a descriptor.
        locks.lock_file(file, locks.SHARED)
        contents = pages.map_file(file, status.size)
        is_intact = len(contents) > 0 and _validate_mapping(entry, contents, status)
    else:
        contents = pages.allocate_pages(status.size)
        is_intact = len(contents) > 0 and _read_exact_bytes(file, 0, contents) and _is_intact(entry, contents)
    close_file(file)
    if is_intact:
        _record_use(entry)
    return contents if is_intact else pages.shrink_mapping(contents, 0)


@helper
def _is_intact(entry: CacheEntry, contents: Bytes) -> bool:
    for index, row in enumerate(get_container_rows(contents, entry.count)):
        if not is_in_bounds(row, len(contents)):
            return False
        if compute_checksum(contents[row.start : row.start + row.size], row, entry.salt, index) != row.checksum:
            return False
    return True


@helper
def _validate_mapping(entry: CacheEntry, contents: Bytes, status: FileStatus) -> bool:
    """Accept `contents` if the entry's stamp matches `status`. Otherwise verify them, and renew the stamp."""
    words, stamp_status = local_span(I64, _STAMP_WORD_COUNT), local(FileStatus)
    for index, word in enumerate((status.inode, status.size, status.modified, status.changed, get_boot_id())):
        words[index] = word
    expected, path = span_at(U8, address_of(words), 8 * len(words)), build_entry_path(entry, STAMP_SUFFIX, local(Text))
    # A write within one tick of the file system's clock could leave the times unchanged, so the stamp must be newer.
    if is_stamp_equal(path, expected, stamp_status) and stamp_status.modified > status.changed:
        return True
    if not _is_intact(entry, contents):
        return False
    write_stamp(path, expected)
    return True


@helper
def is_within_limit(cache: Cache, size: int) -> bool:
    return size + MAX_ENTRY_OVERHEAD <= cache.limit


@kernel
def write_entry(cache: Cache, entry: CacheEntry, temporary_file: int, contents: Bytes) -> bool:
    """Write `contents` to `temporary_file`, whose write lock this process holds, and rename it to the entry's name.

    The caller must have checked the size against the cache's limit.
    """
    if not files.may_write(len(contents)) or not files.resize_file(temporary_file, len(contents)):
        return False
    for index, row in enumerate(get_container_rows(contents, entry.count)):
        row.checksum = compute_checksum(contents[row.start : row.start + row.size], row, entry.salt, index)
    if not _reserve_capacity(cache, entry, len(contents)) or not files.write_fully(temporary_file, contents):
        return False
    temporary_path, entry_path = (
        build_entry_path(entry, TEMPORARY_SUFFIX, local(Text)),
        build_entry_path(entry, "", local(Text)),
    )
    return owns_temporary_file(entry, temporary_file) and files.rename_file(temporary_path, entry_path)


@helper
def _reserve_capacity(cache: Cache, entry: CacheEntry, size: int) -> bool:
    """Return whether the cache can hold a temporary file that already has its final `size`, evicting if necessary."""
    if charge_budget(entry.directory, cache.limit, size):
        return True
    scratch, used_size = local(Arena), local_span(I64, 1)
    failure = attempt(_trim_for_addition, cache, entry, used_size, scratch)
    release_arena(scratch)
    return not failure and renew_budget(entry.directory, cache.limit, used_size[0])


@helper
def _trim_for_addition(cache: Cache, entry: CacheEntry, used_size: Words, scratch: Arena) -> None:
    used_size[0] = trim_directory(entry.directory, cache.limit, True, scratch)


@kernel
def owns_temporary_file(entry: CacheEntry, temporary_file: int) -> bool:
    """Return False if another process timed out and replaced the file that `temporary_file` refers to."""
    open_status, path_status = local(FileStatus), local(FileStatus)
    exists = files.get_file_status(temporary_file, open_status) and files.get_path_status(
        build_entry_path(entry, TEMPORARY_SUFFIX, local(Text)), path_status
    )
    return exists and open_status.inode == path_status.inode
