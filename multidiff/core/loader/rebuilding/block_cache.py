"""Retains decoded blocks between rebuilds, because containers often share blocks or their ancestors.

A stub has one archive, so all the libraries of a store share one block cache.
"""

from multidiff.core.archive.demand import count_pending_reads, sum_pending_sizes
from multidiff.core.archive.opening import Archive, close_archive, open_archive
from multidiff.core.language import U32, Global, Ref, Struct, helper, kernel
from multidiff.core.language.primitives import attempt, fail, local, struct_at
from multidiff.core.loader.manifest.layout import get_bytes, get_rows
from multidiff.core.loader.rebuilding.decoding import rebuild_entry
from multidiff.core.loader.rebuilding.entry_layout import EntryLayout
from multidiff.core.storage.source import ArchiveSource
from multidiff.core.support.chunk_pool import set_pool_limit
from multidiff.core.support.threads import Lock, acquire_lock, release_lock

BLOCK_CACHE_SIZE = 32 << 20
_POOL_SIZE = 48 << 20
"""The freed memory that is kept for the next block, which is enough for one of 8 MiB."""


class _BlockCache(Struct):
    lock: Lock
    archive: Ref[Archive]


_BLOCK_CACHE = Global(_BlockCache)


@kernel
def rebuild_from_archive(layout: EntryLayout, thread_count: int, caches_blocks: bool) -> None:
    """Set `layout.memory`. Without `caches_blocks`, the archive is opened for this call only."""
    block_cache = _BLOCK_CACHE if caches_blocks else local(_BlockCache)
    _lock_cache(block_cache)
    set_pool_limit(_POOL_SIZE)
    failure = attempt(_open_and_rebuild, block_cache, layout, thread_count, caches_blocks)
    if caches_blocks and not failure:
        set_pool_limit(min(_POOL_SIZE, sum_pending_sizes(block_cache.archive.demand, block_cache.archive.index)))
    else:
        _close_cache(block_cache)
    release_lock(block_cache.lock)
    fail(failure)


@kernel
def clear_block_cache() -> None:
    _lock_cache(_BLOCK_CACHE)
    _close_cache(_BLOCK_CACHE)
    release_lock(_BLOCK_CACHE.lock)


@helper
def _lock_cache(block_cache: _BlockCache) -> None:
    """A child that was forked during a rebuild discards the archive, which may be inconsistent."""
    if not acquire_lock(block_cache.lock):
        block_cache.archive = struct_at(Archive, 0)


@helper
def _open_and_rebuild(block_cache: _BlockCache, layout: EntryLayout, thread_count: int, caches_blocks: bool) -> None:
    if not block_cache.archive:
        manifest, source = layout.selection.manifest, local(ArchiveSource)
        source.memory, source.size = get_bytes(manifest, manifest.archive), manifest.archive.count
        archive = block_cache.archive = open_archive(source, BLOCK_CACHE_SIZE)
        archive.content_checksums = get_rows(manifest, U32, manifest.block_checksums)
        if caches_blocks:
            count_pending_reads(archive.demand, archive.index, archive.arena)
    layout.memory = rebuild_entry(layout, block_cache.archive, thread_count, caches_blocks)


@helper
def _close_cache(block_cache: _BlockCache) -> None:
    if block_cache.archive:
        close_archive(block_cache.archive)
    block_cache.archive = struct_at(Archive, 0)
    set_pool_limit(0)
