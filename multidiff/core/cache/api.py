"""The cache's entry points for Python. Every path argument ends in a NUL, which its length includes."""

from multidiff.core.cache import eviction, stamps
from multidiff.core.cache.directory import Cache, append_untrusted_reason, prepare_directory, read_environment
from multidiff.core.cache.entry_layout import MAGIC, CacheEntryHeader
from multidiff.core.cache.eviction import KEY_SIZE, FileName, Usage, build_path
from multidiff.core.language import U8, Bytes, Span, helper, runtime_kernel
from multidiff.core.language.primitives import address_of, copy, local, size_of, span_at
from multidiff.core.support.arena import Arena, allocate_struct
from multidiff.core.support.text import Text, get_text_bytes
from multidiff.core.system import files, ownership
from multidiff.core.system.files import FileStatus
from multidiff.core.system.portable import NO_FILE, close_file, open_for_reading, read_at


@helper
def _strip_nul(path: Bytes) -> Bytes:
    return path[: len(path) - 1]


@runtime_kernel
def get_cache_root(output: Bytes) -> tuple[int, bool]:
    """Copy the root's path to `output`. Returns its length, and whether MULTIDIFF_CACHE_DIR names it."""
    cache = local(Cache)
    read_environment(cache)
    copy(get_text_bytes(cache.root), output)
    return cache.root.size, cache.is_root_configured


@runtime_kernel
def prepare_cache_directory(root: Bytes, name: Bytes, output: Bytes) -> tuple[int, int]:
    """Call `prepare_directory` and copy its path to `output`. Returns the state and the path's length."""
    path = local(Text)
    state = prepare_directory(_strip_nul(root), _strip_nul(name), path)
    copy(get_text_bytes(path), output)
    return state, path.size


@runtime_kernel
def describe_untrusted_directory(path: Bytes, output: Bytes) -> int:
    """Copy the reason and the fix to `output`, and return their length."""
    message = local(Text)
    append_untrusted_reason(_strip_nul(path), message)
    copy(get_text_bytes(message), output)
    return message.size


@runtime_kernel
def is_private_path(path: Bytes) -> bool:
    status = local(FileStatus)
    return files.get_path_status(_strip_nul(path), status) and ownership.is_private(_strip_nul(path), status)


@runtime_kernel
def check_entry_stamp(path: Bytes, expected: Bytes) -> bool:
    """Return whether the stamp at `path` holds `expected`, and if so record a use of its entry."""
    is_valid = stamps.is_stamp_equal(_strip_nul(path), expected, local(FileStatus))
    if is_valid:
        files.touch_file(_strip_nul(path))
    return is_valid


@runtime_kernel
def write_entry_stamp(path: Bytes, stamp: Bytes) -> bool:
    return stamps.write_stamp(_strip_nul(path), stamp)


@runtime_kernel
def scan_code_entries(directory: Bytes, arena: Arena) -> tuple[Span[Usage], Span[FileName]]:
    scan = eviction.scan_directory(_strip_nul(directory), arena)
    return scan.usages[: scan.count], scan.names[: scan.count]


@runtime_kernel
def read_library_name(directory: Bytes, key: Bytes, arena: Arena) -> Bytes:
    """Return the NUL-padded library name in the header of entry `key`, or an empty span if it has no header."""
    header, path = (
        allocate_struct(arena, CacheEntryHeader),
        build_path(_strip_nul(directory), key[:KEY_SIZE], "", local(Text)),
    )
    file, size = open_for_reading(address_of(path)), 0
    if file != NO_FILE:
        size = read_at(file, 0, span_at(U8, address_of(header), size_of(CacheEntryHeader)))
        close_file(file)
    return header.library if size == size_of(CacheEntryHeader) and header.magic == MAGIC else header.library[:0]


@runtime_kernel
def trim_code_entries(directory: Bytes, limit: int, scratch: Arena) -> None:
    eviction.trim_directory(_strip_nul(directory), limit, False, scratch)
