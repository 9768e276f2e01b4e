"""Compresses as zlib does, whichever library this Python's `zlib` module uses."""

from collections.abc import Iterator

from .. import kernels
from ..arena import scoped_arena
from ..core import Buffer
from ..ranges import Range


def iter_deflate_chunks(data: Buffer, byte_range: Range, level: int) -> Iterator[bytes]:
    """Yield the raw DEFLATE stream of `byte_range` in `data`."""
    with scoped_arena() as arena:
        deflater, is_last = kernels.start_deflate(data, byte_range.start, byte_range.size, level, arena), False
        while not is_last:
            chunk, is_last = kernels.deflate_next_block(deflater)
            yield bytes(chunk)
