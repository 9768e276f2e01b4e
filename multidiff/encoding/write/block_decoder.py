"""A Python wrapper for the core's block decoder, which the encoder uses to verify each block."""

import ctypes
import weakref

import numpy as np

from multidiff.core.codecs.blocks import RestoredStreams, rebuild_block, restore_block
from multidiff.core.support.arena import PADDING, ScopedArena, release_arena
from multidiff.encoding.arrays import Array


class RestoredBlock(RestoredStreams):
    """A block's decoded streams, which are freed with this object. Invalid `stored` bytes raise `Malformed`."""

    def __init__(self, stored: bytes, size: int, parent: RestoredStreams | None, thread_count: int = 1) -> None:
        super().__init__()
        weakref.finalize(self, release_arena, self.arena)
        with ScopedArena() as scratch:
            restore_block(self, stored, size, parent, scratch, thread_count)

    def get_stream(self, key: int) -> bytes:
        return ctypes.string_at(*np.asarray(self.streams)[key].tolist())

    def rebuild(self, thread_count: int = 1) -> Array:
        data = np.empty(self.size + PADDING, np.uint8)
        with ScopedArena() as scratch:
            rebuild_block(self, data, scratch, thread_count)
        return data[: self.size]
