"""An arena that Python owns and passes to kernels."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from . import kernels


@contextmanager
def scoped_arena() -> Iterator[kernels.ArenaPointer]:
    """Yield an empty arena, and free everything that kernels allocated from it on exit."""
    memory = (ctypes.c_int64 * (kernels.ARENA_SIZE // 8))()
    arena = kernels.ArenaPointer(ctypes.addressof(memory))
    try:
        yield arena
    finally:
        kernels.free_arena(arena)
