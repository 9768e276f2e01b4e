"""Computes the autocorrelation of a byte string, whose peaks reveal the row size of a table."""

from typing import Annotated

from multidiff.core.language import I32, U8, Bytes, Span, Vector, vectorised
from multidiff.core.language.primitives import bit_mask, load
from multidiff.core.support.words import count_set_bits

_CHUNK_SIZE = 32
_Chunk = Annotated[Vector, U8, _CHUNK_SIZE]


@vectorised
def count_equal_bytes(data: Bytes, sample_size: int, counts: Span[I32]) -> None:
    """Set `counts[lag]` to the number of the first `sample_size` bytes that equal the byte `lag` positions later.

    `sample_size` must be a multiple of 32, and `data` must extend `len(counts)` bytes past the sample.
    """
    for lag in range(len(counts)):
        count = 0
        for position in range(0, sample_size, _CHUNK_SIZE):
            count += count_set_bits(bit_mask(load(_Chunk, data, position) == load(_Chunk, data, position + lag)))
        counts[lag] = count
