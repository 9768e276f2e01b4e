"""Least-recently-used eviction, and the scan of `code/`.

An entry of `code/` is the file `KEY`, optionally with the validation stamp `KEY.receipt`. It is named `KEY.part` while
it is being written. A process that writes or maps an entry holds a shared lock on it, which prevents eviction.
Libraries packed by older releases rely on that: HIP opens the file again, by name, at a kernel's first launch.
"""

from typing import Annotated

from multidiff.core.cache.budget import DISK_BLOCK_SIZE, get_headroom
from multidiff.core.language import I64, U8, Bytes, Span, Struct, Words, helper, kernel, runtime_kernel
from multidiff.core.language.primitives import address_of, copy, local
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct, allocate_zeros
from multidiff.core.support.sorting import sort_words
from multidiff.core.support.text import (
    HEX_DIGITS,
    Chars,
    Text,
    append_text,
    concatenate_text,
    get_text_bytes,
    is_byte_in,
    is_text_equal,
)
from multidiff.core.support.words import bit_length, extract_low_bits
from multidiff.core.system import files, locks
from multidiff.core.system.files import DirectoryIterator, FileStatus
from multidiff.core.system.portable import NO_FILE, close_file, read_c_string
from multidiff.runtime.files.lock_results import LOCK_ACQUIRED, LOCK_UNSUPPORTED
from multidiff.runtime.schema import NONE

KEY_SIZE = 64
STAMP_SUFFIX, TEMPORARY_SUFFIX = ".receipt", ".part"
# On a file system without locks, only the age of a temporary file shows that its writer has exited.
_MAX_TEMPORARY_AGE_NANOSECONDS = 3600 * 1_000_000_000


class Usage(Struct):
    size: int
    """The bytes that the entry occupies on disk."""
    last_used: int


class Eviction(Struct):
    usages: Span[Usage]
    queue: Words
    """The untried entries, oldest first. Each word is a time of last use, with an index in its low `index_bits`."""
    index_bits: int
    total_size: int
    limit: int


class Scan(Struct):
    count: int
    usages: Span[Usage]
    names: Span["FileName"]


class FileName(Struct):
    """The name of an entry's file, padded with NULs."""

    text: Annotated[Span[U8], KEY_SIZE + 16]


@runtime_kernel
def plan_eviction(usages: Span[Usage], limit: int, is_adding: bool, arena: Arena) -> Eviction:
    """Order `usages` for eviction down to `limit` bytes. With `is_adding`, a full directory also frees its headroom."""
    eviction, index_bits = allocate_struct(arena, Eviction), bit_length(len(usages))
    eviction.usages, eviction.limit = usages, limit - DISK_BLOCK_SIZE * is_adding
    eviction.queue, eviction.index_bits = allocate_span(arena, I64, len(usages)), index_bits
    for index, usage in enumerate(usages):
        eviction.queue[index] = (usage.last_used >> index_bits << index_bits) | index
        eviction.total_size += usage.size
    sort_words(eviction.queue)
    if is_adding and eviction.total_size > eviction.limit:
        eviction.limit -= get_headroom(limit)
    return eviction


@runtime_kernel
def pop_eviction_candidate(eviction: Eviction) -> int:
    """Return the index of the oldest untried entry, or NONE once the rest fit. Limit 0 evicts empty entries too."""
    if not eviction.queue or (eviction.limit and eviction.total_size <= eviction.limit):
        return NONE
    oldest, eviction.queue = eviction.queue[0], eviction.queue[1:]
    return extract_low_bits(oldest, eviction.index_bits)


@runtime_kernel
def record_eviction(eviction: Eviction, index: int) -> None:
    eviction.total_size -= eviction.usages[index].size


@helper
def build_path(directory: Bytes, key: Bytes, suffix: Chars, path: Text) -> Bytes:
    concatenate_text(path, directory, "/")
    append_text(path, key)
    append_text(path, suffix)
    return get_text_bytes(path)


@kernel
def trim_directory(directory: Bytes, limit: int, is_adding: bool, scratch: Arena) -> int:
    """Evict the entries that `plan_eviction` selects, except those in use. Returns the bytes that remain."""
    scan = scan_directory(directory, scratch)
    eviction = plan_eviction(scan.usages[: scan.count], limit, is_adding, scratch)
    index = pop_eviction_candidate(eviction)
    while index != NONE:
        name = read_c_string(address_of(scan.names[index].text))
        if _remove_entry(directory, name[:KEY_SIZE], name[KEY_SIZE:]):
            record_eviction(eviction, index)
        index = pop_eviction_candidate(eviction)
    return eviction.total_size


@kernel
def scan_directory(directory: Bytes, arena: Arena) -> Scan:
    """List the entries, and remove the files of killed writers. Files with other names are ignored."""
    scan, listing, directory_status = (
        allocate_struct(arena, Scan),
        allocate_struct(arena, DirectoryIterator),
        local(FileStatus),
    )
    listing.file = files.open_directory(directory)
    if listing.file == NO_FILE:
        return scan
    # The directory's modification time serves as the current time, because a file server has its own clock.
    files.get_file_status(listing.file, directory_status)
    name = files.read_next_name(listing)
    while name:
        if _has_key_prefix(name):
            _scan_file(scan, directory, name, directory_status.modified, arena)
        name = files.read_next_name(listing)
    close_file(listing.file)
    return scan


@helper
def _scan_file(scan: Scan, directory: Bytes, name: Bytes, now: int, arena: Arena) -> None:
    key, suffix, path, status = name[:KEY_SIZE], name[KEY_SIZE:], local(Text), local(FileStatus)
    if not files.get_path_status(build_path(directory, key, suffix, path), status) or status.is_directory:
        return
    if not suffix:
        usage = _append_entry(scan, name, status, arena)
        if files.get_path_status(build_path(directory, key, STAMP_SUFFIX, path), status):
            usage.size, usage.last_used = usage.size + status.size_on_disk, status.modified
    elif is_text_equal(suffix, STAMP_SUFFIX):
        _remove_orphaned_stamp(directory, key)
    elif is_text_equal(suffix, TEMPORARY_SUFFIX):
        is_expired = status.modified < now - _MAX_TEMPORARY_AGE_NANOSECONDS
        if not _remove_unlocked_file(get_text_bytes(path), is_expired):
            _append_entry(scan, name, status, arena)


@helper
def _append_entry(scan: Scan, name: Bytes, status: FileStatus, arena: Arena) -> Usage:
    if scan.count == len(scan.usages):
        usages = allocate_zeros(arena, Usage, 2 * scan.count + 64)
        names = allocate_zeros(arena, FileName, len(usages))
        copy(scan.usages, usages)
        copy(scan.names, names)
        scan.usages, scan.names = usages, names
    usage = scan.usages[scan.count]
    # A temporary file is resized to its final size before it is written, so that other writers count all of it.
    usage.size, usage.last_used = max(status.size, status.size_on_disk), status.modified
    copy(name, scan.names[scan.count].text)
    scan.count += 1
    return usage


@helper
def _has_key_prefix(name: Bytes) -> bool:
    is_key = len(name) >= KEY_SIZE
    for byte in name[: min(len(name), KEY_SIZE)]:
        is_key &= is_byte_in(byte, HEX_DIGITS)
    return is_key


@helper
def _remove_entry(directory: Bytes, key: Bytes, suffix: Bytes) -> bool:
    path = local(Text)
    is_removed = _remove_unlocked_file(build_path(directory, key, suffix, path), True)
    if is_removed and not suffix:
        files.remove_file(build_path(directory, key, STAMP_SUFFIX, path))
    return is_removed


@helper
def _remove_orphaned_stamp(directory: Bytes, key: Bytes) -> None:
    """Keep a stamp that is locked: older releases lock the stamp while they rebuild its entry."""
    path = local(Text)
    if not files.get_path_status(build_path(directory, key, "", path), local(FileStatus)):
        _remove_unlocked_file(build_path(directory, key, STAMP_SUFFIX, path), True)


@kernel
def _remove_unlocked_file(path: Bytes, removes_without_locks: bool) -> bool:
    """Remove `path` unless it is locked. `removes_without_locks` decides on a file system that has no locks."""
    file = files.open_for_writing(path, False)
    if file == NO_FILE:
        return False
    result = locks.lock_file(file, locks.EXCLUSIVE)
    is_unused = result == LOCK_ACQUIRED or (result == LOCK_UNSUPPORTED and removes_without_locks)
    is_removed = is_unused and files.remove_file(path)
    locks.unlock_file(file)
    close_file(file)
    return is_removed
