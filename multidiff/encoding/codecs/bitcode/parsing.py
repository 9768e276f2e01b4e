"""Parses an LLVM bitstream into an array of items."""

from typing import NamedTuple

import numpy as np

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode.derived import PositionLog
from multidiff.core.codecs.bitcode.reader import BitReader, read_bits
from multidiff.encoding.arrays import Array, copy_with_padding
from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Bytes

NO_PROLOGUE = np.zeros(0, np.int64)


class ParsedBitcode(NamedTuple):
    items: Array
    """The prologue's items followed by the piece's items, up to the first parse error if there is one."""
    blobs: Array
    size: int
    is_valid: bool
    global_names: Array


def read_items(data: Bytes, prologue: Array = NO_PROLOGUE, stop: int | None = None) -> ParsedBitcode:
    """Parse a sequence of blocks, or resume one from `prologue`, until its end or a word boundary after `stop`."""
    items = np.empty(layout.ITEM_WORDS_PER_BYTE * len(data) + layout.MAX_PROLOGUE, np.int64)
    items[: len(prologue)] = prologue
    blobs, positions, is_valid = np.empty(len(data), np.uint8), PositionLog(), True
    reader = BitReader(data=copy_with_padding(data), items=items, blobs=blobs)
    try:
        read_bits(reader, positions, len(prologue), 8 * (len(data) if stop is None else stop))
    except Malformed:
        is_valid = False
    names = np.array(positions.global_names[: positions.global_count])
    return ParsedBitcode(items[: reader.words_used], blobs[: reader.blobs_used], reader.position // 8, is_valid, names)
