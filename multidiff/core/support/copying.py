"""Literal and match copies, shared by all LZ77 decoders."""

from typing import Annotated

import numpy as np

from multidiff.core.language import U8, Bytes, Vector, helper, inlined
from multidiff.core.language.primitives import copy, load, store, unlikely
from multidiff.core.support.failures import require
from multidiff.core.support.words import load_word, store_word

MAX_OVERRUN = 32
"""The maximum number of bytes that a fast copy reads or writes past its end."""
_Vector16 = Annotated[Vector, U8, 16]
_PATTERN_MULTIPLIERS = np.array(
    [0] + [sum(1 << bit for bit in range(0, 64, 8 * period)) for period in range(1, 8)], np.int64
)
_PATTERN_STEPS = np.array([0] + [8 - 8 % period for period in range(1, 8)], np.uint8)


@inlined
def copy_with_overrun(source: Bytes, start: int, output: Bytes, position: int, length: int) -> None:
    """Copy `length` bytes in vectors. If the ranges overlap, the source must start at least 16 bytes earlier."""
    store(_Vector16, output, position, load(_Vector16, source, start))
    copied_size = 16
    while copied_size < length:
        store(_Vector16, output, position + copied_size, load(_Vector16, source, start + copied_size))
        store(_Vector16, output, position + copied_size + 16, load(_Vector16, source, start + copied_size + 16))
        copied_size += 32


@inlined
def copy_match_with_overrun(output: Bytes, position: int, offset: int, length: int) -> None:
    if not unlikely(offset < 16):
        copy_with_overrun(output, position - offset, output, position, length)
        return
    end = position + length
    if offset >= 8:
        first_word, last_word = load_word(output, position - offset), load_word(output, position - 8)
        while position < end:
            store_word(output, position, first_word)
            store_word(output, position + offset - 8, last_word)
            position += offset
    else:
        pattern = (load_word(output, position - offset) & ((1 << (8 * offset)) - 1)) * _PATTERN_MULTIPLIERS[offset]
        while position < end:
            store_word(output, position, pattern)
            position += _PATTERN_STEPS[offset]


@helper
def copy_match_exactly(output: Bytes, position: int, offset: int, length: int) -> None:
    start, end = position - offset, position + length
    while position < end:
        size = min(position - start, end - position)
        copy(output[start : start + size], output[position:])
        position += size


@inlined
def copy_match(output: Bytes, position: int, offset: int, length: int) -> int:
    """Validate a match and copy it. Return the output position after it."""
    require(0 < offset <= position, "match offset {} exceeds position {}", offset, position)
    if position + length <= len(output) - MAX_OVERRUN:
        copy_match_with_overrun(output, position, offset, length)
    else:
        require(length <= len(output) - position, "a match overruns the declared size {}", len(output))
        copy_match_exactly(output, position, offset, length)
    return position + length
