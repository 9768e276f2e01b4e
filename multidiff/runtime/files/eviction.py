"""Lists and trims the cache. The core decides what to evict, and this module measures and removes directory trees.

Only names that multidiff generates are touched, because MULTIDIFF_CACHE_DIR may hold the user's own files too.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import kernels, system
from ..arena import scoped_arena
from ..errors import OutputError, convert_os_errors
from . import leases
from .user_cache import CODE_DIRECTORY, encode_path, is_private

_DIRECTORY_KEY = re.compile(r"[0-9a-f]{32}")
_MAX_TIMESTAMP = (1 << 63) - 1


class CacheEntryInfo(NamedTuple):
    """A cache entry: a directory that `Archive.path` built, or a file with containers of a packed library."""

    path: Path
    size: int
    """The bytes that the entry occupies on disk."""
    last_used: int
    library: str = ""
    """The name of the packed library. Older releases do not record it."""


def list_entries(directory: Path) -> list[CacheEntryInfo]:
    """List the entries of `directory`, which is the cache's `code/` or `files/`."""
    if not is_private(directory):
        return []
    with convert_os_errors(OutputError, directory):
        return sorted((_list_code_entries if directory.name == CODE_DIRECTORY else _list_directory_entries)(directory))


def trim_directory(directory: Path, limit: int) -> None:
    """Evict entries until `directory` holds at most `limit` bytes, or only entries that are in use."""
    if directory.name != CODE_DIRECTORY:
        _evict_directory_entries(directory, limit, is_adding=False)
    elif is_private(directory):
        with scoped_arena() as arena:
            kernels.trim_code_entries(encode_path(directory), limit, arena)


def account_for_entry(directory: Path, limit: int, size: int) -> None:
    """Charge a new entry of `size` bytes to the core's budget for `directory`, and evict if that is exhausted."""
    if not kernels.charge_budget(os.fsencode(directory), limit, size):
        kernels.renew_budget(os.fsencode(directory), limit, _evict_directory_entries(directory, limit, is_adding=True))


def _evict_directory_entries(directory: Path, limit: int, is_adding: bool) -> int:
    """Remove the entries that the core's `plan_eviction` selects. Returns the bytes that remain."""
    entries = list_entries(directory)
    usages = b"".join(kernels.UsageFormat.pack(*kernels.Usage(entry.size, entry.last_used)) for entry in entries)
    used_size = sum(entry.size for entry in entries)
    with scoped_arena() as arena:
        eviction = kernels.plan_eviction(usages, limit, is_adding, arena)
        while (index := kernels.pop_eviction_candidate(eviction)) >= 0:
            if _remove_unleased_entry(entries[index].path):
                kernels.record_eviction(eviction, index)
                used_size -= entries[index].size
    return used_size


def _list_code_entries(directory: Path) -> Iterator[CacheEntryInfo]:
    with scoped_arena() as arena:
        for usage, name in zip(*kernels.scan_code_entries(encode_path(directory), arena), strict=True):
            library = kernels.read_library_name(encode_path(directory), name.text, arena)
            path = directory / _decode_c_string(name.text)
            yield CacheEntryInfo(path, usage.size, usage.last_used, _decode_c_string(bytes(library)))


def _decode_c_string(buffer: bytes) -> str:
    return os.fsdecode(buffer.partition(b"\0")[0])


def _list_directory_entries(directory: Path) -> Iterator[CacheEntryInfo]:
    for path in map(directory.joinpath, filter(_DIRECTORY_KEY.fullmatch, os.listdir(directory))):
        if path.is_dir() and not path.is_symlink() and (statuses := list(_stat_tree(path))):
            size = sum(map(system.get_allocated_size, statuses))
            last_used = max(0, *(status.st_mtime_ns for status in statuses))
            yield CacheEntryInfo(path, size, min(last_used, _MAX_TIMESTAMP))


def _stat_tree(root: Path) -> Iterator[os.stat_result]:
    """Yield the status of `root` and of each file under it, skipping those that another process removes meanwhile."""
    file_paths = (os.path.join(directory, name) for directory, _, names in os.walk(root) for name in names)
    for path in (str(root), *file_paths):
        with suppress(FileNotFoundError):
            yield os.lstat(path)


def _remove_unleased_entry(entry: Path) -> bool:
    with convert_os_errors(OutputError, entry):
        try:
            with leases.exclude_leases(entry):
                system.remove_tree(entry)
        except (BlockingIOError, FileNotFoundError):
            return False
    return True
