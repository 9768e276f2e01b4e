"""Compresses one gzip member on several threads, since a layer or tar file can have gigabytes."""

import struct
import zlib

from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import map_in_order

BLOCK_SIZE = MIB
_BLOCKS_PER_THREAD = 4
_WINDOW_SIZE = 1 << zlib.MAX_WBITS
_HEADER = bytes.fromhex("1f8b 08 00 00000000 00 ff")
"""Deflate, with no name, time or operating system."""
_EMPTY_FINAL_BLOCK = b"\x03\x00"


class ParallelGzipCompressor:
    """Each block is deflated on its own, with the preceding window as its dictionary, and ends at a byte boundary.

    The output depends neither on `threads` nor on how the input is divided among calls.
    """

    def __init__(self, level: int, threads: int) -> None:
        self._level, self._threads = level, max(threads, 1)
        self._pending, self._window, self._header = bytearray(), b"", _HEADER
        self._checksum = self._size = 0

    def compress(self, data: bytes, /) -> bytes:
        self._pending += data
        if len(self._pending) < self._threads * _BLOCKS_PER_THREAD * BLOCK_SIZE:
            return b""
        return self._deflate_pending(len(self._pending) - len(self._pending) % BLOCK_SIZE)

    def flush(self) -> bytes:
        blocks = self._deflate_pending(len(self._pending))
        return blocks + _EMPTY_FINAL_BLOCK + struct.pack("<II", self._checksum, self._size % (1 << 32))

    def _deflate_pending(self, size: int) -> bytes:
        data, first_offset = memoryview(self._window + self._pending[:size]), len(self._window)
        del self._pending[:size]

        def deflate_block(offset: int) -> bytes:
            window = data[max(offset - _WINDOW_SIZE, 0) : offset]
            compressor = zlib.compressobj(self._level, wbits=-zlib.MAX_WBITS, zdict=window)
            return compressor.compress(data[offset : offset + BLOCK_SIZE]) + compressor.flush(zlib.Z_SYNC_FLUSH)

        blocks = map_in_order(deflate_block, range(first_offset, len(data), BLOCK_SIZE), self._threads)
        self._checksum, self._size = zlib.crc32(data[first_offset:], self._checksum), self._size + size
        header, self._header, self._window = self._header, b"", bytes(data[-_WINDOW_SIZE:])
        return b"".join([header, *blocks])
