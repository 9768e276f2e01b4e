"""Writing bit streams, least significant bit first."""

from multidiff.core.language import Bytes, Struct, inlined
from multidiff.core.language.primitives import shift_right
from multidiff.core.support.words import store_word


class BitWriter(Struct):
    """Allocate it with `local`. `buffer` must have capacity for the longest stream plus one word."""

    buffer: Bytes
    position: int
    word: int
    pending_bits: int


@inlined
def write_bits(bits: BitWriter, value: int, count: int) -> None:
    """`value` must fit in `count` bits. At most 56 bits may be written between flushes."""
    bits.word |= value << bits.pending_bits
    bits.pending_bits += count


@inlined
def flush_bits(bits: BitWriter) -> None:
    store_word(bits.buffer, bits.position, bits.word)
    bits.position += bits.pending_bits >> 3
    bits.word = shift_right(bits.word, bits.pending_bits & ~7)
    bits.pending_bits &= 7


@inlined
def finish_stream(bits: BitWriter, has_end_mark: bool) -> int:
    """Return the size of the stream in bytes."""
    flush_bits(bits)
    write_bits(bits, int(has_end_mark), int(has_end_mark))
    flush_bits(bits)
    return bits.position + (bits.pending_bits > 0)
