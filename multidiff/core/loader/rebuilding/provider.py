"""Reads a library's code from the cache, or else rebuilds it and stores it there."""

from multidiff.core.cache import entries, write_locks
from multidiff.core.cache.directory import Cache, append_uncached_reason, prepare_directory, read_environment
from multidiff.core.cache.entries import CacheEntry
from multidiff.core.cache.entry_layout import MAGIC, NAME_SIZE, get_header
from multidiff.core.language import U8, Bytes, Ref, Struct, Words, helper, kernel
from multidiff.core.language.primitives import attempt, copy, local
from multidiff.core.loader.gpus import GpuSet, describe_gpus
from multidiff.core.loader.manifest.layout import DIGEST_SIZE, FOR_CUDA, LibraryRow, Manifest, get_bytes, get_rows
from multidiff.core.loader.manifest.selection import EntrySelection, select_entries
from multidiff.core.loader.rebuilding import block_cache
from multidiff.core.loader.rebuilding.entry_layout import compute_layout
from multidiff.core.loader.report import Reporter, begin_line, log_message
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.failures import get_status
from multidiff.core.support.text import Text, append_number, append_text, get_text_bytes
from multidiff.core.support.words import store_word
from multidiff.core.system import files, pages
from multidiff.core.system.portable import NO_FILE, close_file
from multidiff.core.system.process import get_time_microseconds
from multidiff.runtime.core import NO_MEMORY
from multidiff.runtime.files.user_cache import CODE_DIRECTORY, PRIVATE

NO_CODE, FOUND, REBUILT, REBUILT_AND_STORED = range(4)
"""The outcomes of a request. NO_CODE means that its GPUs select no entry of its containers."""
# A copy is immune to later changes of its file. At load, and for larger entries, mapping is preferred for its speed.
_MAX_COPY_SIZE = 64 << 20


class CodeProvider(Struct):
    manifest: Ref[Manifest]
    row: Ref[LibraryRow]
    thread_count: int
    cache: Cache
    reporter: Reporter


class CodeRequest(Struct):
    """The first four fields are the input, and the others are the result."""

    group: int
    first: int
    count: int
    is_deferred: bool
    """The request comes from a hook, and not from the library's constructor."""
    outcome: int
    entry_id: int
    """A hash of the cache entry's key."""
    memory: Bytes
    """The cache entry, in pages that the caller now owns."""
    failure: int
    """The failure that prevented the whole request, or 0."""
    failures: Words
    """The failure of each container, or 0. It is empty if nothing was rebuilt."""


@kernel
def initialize_provider(provider: CodeProvider, manifest: Manifest, library: int, thread_count: int) -> None:
    provider.manifest, provider.row = manifest, get_rows(manifest, LibraryRow, manifest.libraries)[library]
    provider.thread_count = thread_count
    read_environment(provider.cache)


@helper
def get_group_size(provider: CodeProvider, group: int) -> int:
    return provider.row.groups[group + 1] - provider.row.groups[group]


@helper
def request_group(provider: CodeProvider, group: int, request: CodeRequest) -> None:
    request.group, request.first, request.count = group, provider.row.groups[group], get_group_size(provider, group)


@kernel
def get_or_rebuild_code(provider: CodeProvider, request: CodeRequest, gpus: GpuSet, arena: Arena) -> None:
    start_time, entry = get_time_microseconds(), local(CacheEntry)
    selection = select_entries(provider.manifest, request.first, request.count, gpus, arena)
    if selection.selected_count:
        _compute_key(entry, _prepare_cache_directory(provider.cache, local(Text)), selection, arena)
        request.entry_id = entry.salt
        _read_from_cache(request, entry)
        if not request.memory and request.count == 1:
            _read_from_group_entry(provider, request, entry.directory, gpus, arena)
        if not request.memory:
            _rebuild_and_store(provider, request, entry, selection, arena)
    if provider.reporter.is_debugging:
        _log_request(provider, request, selection, gpus, entry, get_time_microseconds() - start_time)


@helper
def _prepare_cache_directory(cache: Cache, path: Text) -> Bytes:
    """Return the directory's path, or an empty one if there is no private cache."""
    is_usable = cache.limit > 0 and prepare_directory(get_text_bytes(cache.root), CODE_DIRECTORY, path) == PRIVATE
    return get_text_bytes(path) if is_usable else path.buffer[:0]


@helper
def _compute_key(entry: CacheEntry, directory: Bytes, selection: EntrySelection, arena: Arena) -> None:
    key_fields = (selection.first, len(selection.containers), pages.get_page_size())
    flags_offset = DIGEST_SIZE + 8 * len(key_fields)
    identity: Bytes = allocate_span(arena, U8, flags_offset + len(selection.selected))
    copy(selection.manifest.identity, identity)
    for index, word in enumerate(key_fields):
        store_word(identity, DIGEST_SIZE + 8 * index, word)
    copy(selection.selected, identity[flags_offset:])
    entries.init_entry(entry, directory, identity, len(selection.containers))


@helper
def _get_copy_limit(request: CodeRequest) -> int:
    """Return the size above which an entry is mapped from the cache."""
    return _MAX_COPY_SIZE if request.is_deferred else 0


@helper
def may_be_mapped(request: CodeRequest) -> bool:
    """Return whether `request.memory` may be a mapping of a file."""
    return request.outcome in (FOUND, REBUILT_AND_STORED) and len(request.memory) > _get_copy_limit(request)


@helper
def _read_from_cache(request: CodeRequest, entry: CacheEntry) -> None:
    request.memory, request.outcome = entries.read_entry(entry, _get_copy_limit(request)), FOUND


@helper
def _read_from_group_entry(
    provider: CodeProvider, request: CodeRequest, directory: Bytes, gpus: GpuSet, arena: Arena
) -> None:
    """`cache --warm` and eager loading store whole groups. Only a fatbin, which needs no page alignment, is read so."""
    group_request, entry = local(CodeRequest), local(CacheEntry)
    request_group(provider, request.group, group_request)
    if group_request.count > 1 and request.group == FOR_CUDA:
        selection = select_entries(provider.manifest, group_request.first, group_request.count, gpus, arena)
        _compute_key(entry, directory, selection, arena)
        request.memory = entries.read_container(entry, request.first - group_request.first)


@helper
def _rebuild_and_store(
    provider: CodeProvider, request: CodeRequest, entry: CacheEntry, selection: EntrySelection, arena: Arena
) -> None:
    write_lock = allocate_struct(arena, write_locks.WriteLock)
    write_locks.acquire_write_lock(write_lock, entry)
    _read_from_cache(request, entry)
    if not request.memory:
        write_locks.start_heartbeat(write_lock)
        _rebuild_with_retry(provider, request, selection, arena)
        write_locks.stop_heartbeat(write_lock)
        if write_lock.temporary_file != NO_FILE and not get_first_failure(request):
            _store_in_cache(provider, request, entry, write_lock)
    write_locks.release_write_lock(write_lock, entry)


@helper
def get_first_failure(request: CodeRequest) -> int:
    failure = request.failure
    for container_failure in request.failures:
        failure = failure or container_failure
    return failure


@helper
def _rebuild_with_retry(provider: CodeProvider, request: CodeRequest, selection: EntrySelection, arena: Arena) -> None:
    """If memory runs out, retry on one thread and without the block cache."""
    request.outcome = REBUILT
    request.failure = attempt(
        _rebuild_code, request, selection, provider.thread_count, _should_cache_blocks(request, selection), arena
    )
    if get_status(get_first_failure(request)) == NO_MEMORY:
        request.memory = pages.shrink_mapping(request.memory, 0)
        block_cache.clear_block_cache()
        request.failure = attempt(_rebuild_code, request, selection, 1, False, arena)


@helper
def _should_cache_blocks(request: CodeRequest, selection: EntrySelection) -> bool:
    """Cached blocks help later requests: for the library's other containers, or for a store's other libraries."""
    manifest = selection.manifest
    expects_more_requests = manifest.libraries.count > 1 or (request.count == 1 and manifest.containers.count > 1)
    return request.is_deferred and expects_more_requests and selection.selected_size <= block_cache.BLOCK_CACHE_SIZE


@kernel
def _rebuild_code(
    request: CodeRequest, selection: EntrySelection, thread_count: int, caches_blocks: bool, arena: Arena
) -> None:
    layout = compute_layout(selection, arena)
    request.failures = layout.failures
    block_cache.rebuild_from_archive(layout, thread_count, caches_blocks)
    request.memory = layout.memory


@helper
def _store_in_cache(
    provider: CodeProvider, request: CodeRequest, entry: CacheEntry, write_lock: write_locks.WriteLock
) -> None:
    """A large entry is then replaced by a mapping of its file, which other processes share."""
    header, name = get_header(request.memory), get_bytes(provider.manifest, provider.row.name)
    header.magic, header.count = MAGIC, request.count
    copy(name[: min(len(name), NAME_SIZE - 1)], header.library)
    if not entries.is_within_limit(provider.cache, len(request.memory)):
        _log_oversized_entry(provider, entry.directory, len(request.memory))
    elif entries.write_entry(provider.cache, entry, write_lock.temporary_file, request.memory):
        request.outcome = REBUILT_AND_STORED
        mapped = entries.read_entry(entry, 0) if len(request.memory) > _get_copy_limit(request) else request.memory[:0]
        if mapped:
            pages.unmap_pages(request.memory)
            request.memory = mapped


@helper
def _log_oversized_entry(provider: CodeProvider, directory: Bytes, size: int) -> None:
    """Log only if the user has set the limit, and only once: an empty cache entry records that it was logged."""
    marker, line = local(CacheEntry), local(Text)
    append_text(line, provider.manifest.identity)
    append_number(line, provider.cache.limit)
    entries.init_entry(marker, directory, get_text_bytes(line), 0)
    file = (
        files.create_file(entries.build_entry_path(marker, "", line)) if provider.cache.is_limit_configured else NO_FILE
    )
    if file != NO_FILE:
        close_file(file)
        begin_line(provider.reporter, line)
        append_number(line, size)
        append_text(line, " bytes of its GPU code do not fit MULTIDIFF_CACHE_SIZE, so each process rebuilds them")
        log_message(line)


@kernel
def _log_request(
    provider: CodeProvider,
    request: CodeRequest,
    selection: EntrySelection,
    gpus: GpuSet,
    entry: CacheEntry,
    duration: int,
) -> None:
    line = local(Text)
    begin_line(provider.reporter, line)
    append_text(line, "container " if request.count == 1 else "containers ")
    append_number(line, request.first - provider.row.groups[0])
    if request.count > 1:
        append_text(line, " to ")
        append_number(line, request.first + request.count - 1 - provider.row.groups[0])
    append_text(line, " for ")
    describe_gpus(gpus, line)
    append_text(line, ": found " if request.outcome == FOUND else ": rebuilt ")
    for value, suffix in (
        (selection.selected_count, " of "),
        (selection.total_count, " entries, "),
        (selection.selected_size, " of "),
        (selection.total_size, " bytes, in "),
        (duration // 1000, "."),
        (duration // 100 % 10, " ms"),
    ):
        append_number(line, value)
        append_text(line, suffix)
    if request.outcome in (FOUND, REBUILT_AND_STORED):
        append_text(line, "; cached in ")
        append_text(line, entry.directory)
    elif request.outcome == REBUILT:
        append_text(line, "; not cached" if entry.directory else "; there is no private cache: ")
        if not entry.directory:
            append_uncached_reason(provider.cache, line)
    log_message(line)
