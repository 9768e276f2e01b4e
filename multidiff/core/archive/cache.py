"""Reference-counted decoded blocks, and an LRU cache of them with a size limit."""

from typing import Annotated

from multidiff.core.codecs.blocks import RestoredStreams
from multidiff.core.language import Bytes, Ref, Span, Struct, Words, helper, kernel
from multidiff.core.language.primitives import atomic_add, fill, local, struct_at
from multidiff.core.support.arena import Arena, allocate_struct, release_arena
from multidiff.core.support.threads import Lock, acquire_lock, release_lock

RESTORED, REBUILT, FORM_COUNT = range(3)
"""A block is cached in two forms: its restored streams, from which its children are decoded, and its rebuilt bytes."""
# Rebuilt bytes satisfy a read without further decoding, so restored streams are evicted first, down to this fraction.
_RESTORED_FRACTION = 8


class DecodedBlock(Struct):
    """A decoded block in one of the two forms."""

    reference_count: Annotated[Words, 1]
    last_use: int
    restored: RestoredStreams
    data: Bytes
    arena: Arena


class DecodedBlockCache(Struct):
    lock: Lock
    limit: int
    clock: int
    sizes: Annotated[Words, FORM_COUNT]
    slots: Span[Ref[DecodedBlock]]
    """Indexed by `FORM_COUNT * block + form`."""


@helper
def get_null_block() -> DecodedBlock:
    return struct_at(DecodedBlock, 0)


@helper
def create_decoded_block() -> DecodedBlock:
    """Return an empty decoded block with one reference, which the caller owns."""
    arena = local(Arena)
    decoded = allocate_struct(arena, DecodedBlock)
    decoded.reference_count[0], decoded.arena = 1, arena
    return decoded


@helper
def retain_block(decoded: DecodedBlock) -> DecodedBlock:
    atomic_add(decoded.reference_count, 0, 1)
    return decoded


@kernel
def release_block(decoded: DecodedBlock) -> None:
    if decoded and atomic_add(decoded.reference_count, 0, -1) == 1:
        release_arena(decoded.restored.arena)
        release_arena(decoded.arena)


@helper
def _get_block_size(decoded: DecodedBlock) -> int:
    return decoded.restored.arena.size + len(decoded.data)


@helper
def _lock_cache(cache: DecodedBlockCache) -> None:
    if not acquire_lock(cache.lock):
        fill(cache.slots, 0)
        fill(cache.sizes, 0)


@helper
def _clear_slot(cache: DecodedBlockCache, slot: int) -> None:
    cache.sizes[slot % FORM_COUNT] -= _get_block_size(cache.slots[slot])
    release_block(cache.slots[slot])
    cache.slots[slot] = get_null_block()


@helper
def _evict_blocks(cache: DecodedBlockCache, max_size: int) -> None:
    while cache.sizes[RESTORED] + cache.sizes[REBUILT] > max_size:
        form = RESTORED if cache.sizes[RESTORED] > max_size // _RESTORED_FRACTION else REBUILT
        oldest = -1
        for slot in range(form, len(cache.slots), FORM_COUNT):
            if cache.slots[slot] and (oldest < 0 or cache.slots[slot].last_use < cache.slots[oldest].last_use):
                oldest = slot
        _clear_slot(cache, oldest)


@helper
def has_block(cache: DecodedBlockCache, block: int, form: int) -> bool:
    """Without the cache's lock, the result may be out of date."""
    return bool(cache.slots[FORM_COUNT * block + form])


@kernel
def look_up_block(cache: DecodedBlockCache, block: int, form: int) -> DecodedBlock:
    """Return the cached block or null. The caller owns one reference to the result."""
    if not cache.limit:
        return get_null_block()
    _lock_cache(cache)
    cached = cache.slots[FORM_COUNT * block + form]
    if cached:
        cache.clock = retain_block(cached).last_use = cache.clock + 1
    release_lock(cache.lock)
    return cached


@kernel
def insert_block(cache: DecodedBlockCache, block: int, form: int, decoded: DecodedBlock) -> None:
    _lock_cache(cache)
    if _get_block_size(decoded) <= cache.limit and not cache.slots[FORM_COUNT * block + form]:
        cache.slots[FORM_COUNT * block + form] = retain_block(decoded)
        cache.clock = decoded.last_use = cache.clock + 1
        cache.sizes[form] += _get_block_size(decoded)
        _evict_blocks(cache, cache.limit)
    release_lock(cache.lock)


@kernel
def remove_block(cache: DecodedBlockCache, block: int, form: int) -> None:
    _lock_cache(cache)
    if has_block(cache, block, form):
        _clear_slot(cache, FORM_COUNT * block + form)
    release_lock(cache.lock)


@kernel
def set_cache_limit(cache: DecodedBlockCache, limit: int) -> None:
    _lock_cache(cache)
    cache.limit = limit
    _evict_blocks(cache, limit)
    release_lock(cache.lock)
