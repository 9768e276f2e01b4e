"""The memory chunks of arenas, and an optional pool of freed ones.

The loader takes its memory directly from the kernel, and page faults on new memory cost a fifth of a rebuild's time.
"""

from multidiff.core.language import Global, Ref, Struct, helper, kernel
from multidiff.core.language.primitives import address_of, size_of, struct_at
from multidiff.core.support.failures import require_status
from multidiff.core.support.threads import Lock, acquire_lock, release_lock
from multidiff.core.support.words import bit_length
from multidiff.core.system.portable import allocate_memory, free_memory, prefer_huge_pages
from multidiff.runtime.core import NO_MEMORY

_MAX_OVERSIZE_FACTOR = 2


class Chunk(Struct):
    next_chunk: "Ref[Chunk]"
    size: int
    used: int


class _ChunkPool(Struct):
    lock: Lock
    limit: int
    """The maximum total size of the pooled chunks. 0 disables the pool."""
    head: Chunk
    """A sentinel, after which the chunks follow from the most to the least recently freed."""


_POOL = Global(_ChunkPool)


@helper
def _lock_pool() -> None:
    """A child that was forked during an update discards the list, which may be inconsistent."""
    if not acquire_lock(_POOL.lock):
        _POOL.head.next_chunk = struct_at(Chunk, 0)


@helper
def _trim_pool(max_size: int) -> None:
    """Keep the most recently freed chunks that fit in `max_size`, and free the others."""
    previous = _POOL.head
    while previous.next_chunk:
        chunk = previous.next_chunk
        if chunk.size <= max_size:
            previous, max_size = chunk, max_size - chunk.size
        else:
            previous.next_chunk = chunk.next_chunk
            free_memory(address_of(chunk))


@helper
def _take_best_fit(size: int) -> Chunk:
    """Remove and return the smallest suitable chunk of at least `size` bytes, or null."""
    _lock_pool()
    previous, best, before_best = _POOL.head, struct_at(Chunk, 0), _POOL.head
    while previous.next_chunk:
        chunk = previous.next_chunk
        if size <= chunk.size <= _MAX_OVERSIZE_FACTOR * size and (not best or chunk.size < best.size):
            best, before_best = chunk, previous
        previous = chunk
    if best:
        before_best.next_chunk = best.next_chunk
    release_lock(_POOL.lock)
    return best


@helper
def _create_chunk(size: int) -> Chunk:
    chunk = struct_at(Chunk, allocate_memory(size))
    if chunk:
        prefer_huge_pages(address_of(chunk), size)
        chunk.size = size
    return chunk


@kernel
def allocate_chunk(size: int) -> Chunk:
    """Return an empty chunk of at least `size` bytes, including its header. Running out of memory disables the pool."""
    chunk = struct_at(Chunk, 0)
    if size <= _POOL.limit:
        chunk = _take_best_fit(size)
        if not chunk:
            # With two size classes for each power of two, the chunk is likely to fit a later request.
            step = 1 << (bit_length(size) - 2)
            chunk = _create_chunk((size + step - 1) & -step)
    if not chunk:
        chunk = _create_chunk(size)
    if not chunk:
        set_pool_limit(0)
        chunk = _create_chunk(size)
    require_status(bool(chunk), NO_MEMORY, "out of memory: cannot allocate {} bytes", size)
    chunk.next_chunk, chunk.used = struct_at(Chunk, 0), size_of(Chunk)
    return chunk


@kernel
def free_chunk(chunk: Chunk) -> None:
    if chunk.size > _POOL.limit:
        free_memory(address_of(chunk))
        return
    _lock_pool()
    chunk.next_chunk, _POOL.head.next_chunk = _POOL.head.next_chunk, chunk
    _trim_pool(_POOL.limit)
    release_lock(_POOL.lock)


@kernel
def set_pool_limit(limit: int) -> None:
    _lock_pool()
    _POOL.limit = limit
    _trim_pool(limit)
    release_lock(_POOL.lock)
