"""Reading bit streams backwards, from their last byte."""

from multidiff.core.language import Bytes, Struct, inlined
from multidiff.core.language.primitives import copy
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, load_word

WORD_SIZE = 8


class BackwardBitReader(Struct):
    """Reading past the start of the stream returns arbitrary bits, and makes `count_remaining_bits` negative."""

    data: Bytes
    start: int
    """The byte offset of `word` in `data`."""
    word: int
    unread_bits: int
    """The number of low bits of `word` that are unread."""


@inlined
def get_stream_bit_count(stream: Bytes) -> int:
    """Return the number of bits below the end marker of `stream`."""
    require(len(stream) > 0 and stream[len(stream) - 1] != 0, "zstd bit stream has no end marker")
    return 8 * len(stream) - 9 + bit_length(stream[len(stream) - 1])


@inlined
def pad_to_word(stream: Bytes, short_stream_buffer: Bytes) -> Bytes:
    if len(stream) >= WORD_SIZE:
        return stream
    copy(stream, short_stream_buffer)
    return short_stream_buffer


@inlined
def start_reading(bits: BackwardBitReader, stream: Bytes, short_stream_buffer: Bytes) -> None:
    """`short_stream_buffer` is an 8-byte buffer for short streams, which must outlive `bits`."""
    size = get_stream_bit_count(stream)
    bits.data = pad_to_word(stream, short_stream_buffer)
    bits.start = len(bits.data) - WORD_SIZE
    bits.word, bits.unread_bits = load_word(bits.data, bits.start), size - 8 * bits.start


@inlined
def refill_bits(bits: BackwardBitReader) -> None:
    """Make at least 57 bits available, or all that remain."""
    step = min((64 - bits.unread_bits) >> 3, bits.start)
    bits.start -= step
    bits.unread_bits += 8 * step
    bits.word = load_word(bits.data, bits.start)


@inlined
def read_bits(bits: BackwardBitReader, count: int) -> int:
    bits.unread_bits -= count
    return (bits.word >> bits.unread_bits) & ((1 << count) - 1)


@inlined
def count_remaining_bits(bits: BackwardBitReader) -> int:
    return 8 * bits.start + bits.unread_bits
