"""Arena allocation. An arena's owner frees all of its allocations at once, also after a failure."""

from typing import Any, TypeVar

from multidiff.core.language import U8, Bytes, Ref, Struct, helper, inlined, kernel, runtime_kernel
from multidiff.core.language.primitives import address_of, copy, fill, size_of, span_at
from multidiff.core.support.chunk_pool import Chunk, allocate_chunk, free_chunk
from multidiff.core.support.failures import require_status
from multidiff.runtime.core import NO_MEMORY

AnyStruct = TypeVar("AnyStruct")

PADDING = 32
"""The number of spare bytes after a buffer, so that kernels may load and store whole words and vectors at its end."""
_ALIGNMENT = 64
_MIN_CHUNK_SIZE = 1 << 16
_MAX_ALLOCATION_SIZE = 1 << 46


class Arena(Struct):
    """A linked list of memory chunks. A zeroed arena is empty. It is not thread-safe."""

    first: Ref[Chunk]
    size: int


@kernel
def _reserve_bytes(arena: Arena, size: int) -> int:
    chunk, last_chunk = arena.first, arena.first
    while chunk and chunk.size - chunk.used < size + _ALIGNMENT:
        chunk, last_chunk = chunk.next_chunk, chunk
    if not chunk:
        chunk = allocate_chunk(max(size_of(Chunk) + size + _ALIGNMENT, _MIN_CHUNK_SIZE))
        arena.size += chunk.size
        if last_chunk:
            last_chunk.next_chunk = chunk
        else:
            arena.first = chunk
    start = (address_of(chunk) + chunk.used + _ALIGNMENT - 1) & -_ALIGNMENT
    chunk.used = start + size - address_of(chunk)
    return start


@inlined
def allocate_span(arena: Arena, kind: Any, count: int) -> Any:
    """Return `count` uninitialised elements, aligned to a cache line. Untouched pages use no physical memory."""
    require_status(0 <= count <= _MAX_ALLOCATION_SIZE // size_of(kind), NO_MEMORY, "allocation size is out of range")
    return span_at(kind, _reserve_bytes(arena, count * size_of(kind)), count)


@inlined
def allocate_zeros(arena: Arena, kind: Any, count: int) -> Any:
    span = allocate_span(arena, kind, count)
    fill(span, 0)
    return span


@inlined
def allocate_struct(arena: Arena, kind: type[AnyStruct]) -> AnyStruct:
    """Return a zeroed struct."""
    return allocate_zeros(arena, kind, 1)[0]


@helper
def allocate_padded(arena: Arena, size: int) -> Bytes:
    """Return `size` uninitialised bytes, followed in memory by `PADDING` zeros that `include_padding` exposes."""
    data: Bytes = allocate_span(arena, U8, size + PADDING)
    fill(data[size:], 0)
    return data[:size]


@inlined
def include_padding(data: Bytes) -> Bytes:
    """Extend `data` by `PADDING` bytes, which the caller guarantees to be allocated."""
    return span_at(U8, address_of(data), len(data) + PADDING)


@helper
def copy_with_padding(arena: Arena, data: Bytes) -> Bytes:
    result = allocate_padded(arena, len(data))
    copy(data, result)
    return result


@kernel
def reset_arena(arena: Arena) -> None:
    """Discard every allocation but keep the chunks, since page faults on new memory are slow."""
    chunk = arena.first
    while chunk:
        chunk.used = size_of(Chunk)
        chunk = chunk.next_chunk


@kernel
def release_arena(arena: Arena) -> None:
    """Free every chunk. `arena` may itself be in one of them, and must be zeroed before it is reused."""
    chunk = arena.first
    while chunk:
        next_chunk = chunk.next_chunk
        free_chunk(chunk)
        chunk = next_chunk


@runtime_kernel
def free_arena(arena: Arena) -> None:
    release_arena(arena)


class ScopedArena(Arena):
    """An arena that Python uses as a context manager."""

    def __enter__(self) -> Arena:
        return self

    def __exit__(self, *_: object) -> None:
        release_arena(self)
