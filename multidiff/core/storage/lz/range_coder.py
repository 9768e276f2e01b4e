"""A range coder for 4-bit symbols. Each `code_` helper serves both encoding and decoding, and returns the symbol."""

from typing import Annotated, TypeAlias

from multidiff.core.language import I8, I16, U16, Bytes, Struct, Vector, helper, inlined
from multidiff.core.language.primitives import bit_mask, divide, is_encoding, reinterpret, select, shift_right, vector
from multidiff.core.support.arena import include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, count_trailing_zeros, load_word, swap_bytes

SYMBOL_COUNT = 16
CumulativeFrequencies: TypeAlias = Annotated[Vector, U16, SYMBOL_COUNT]
"""For each symbol, the sum of the frequencies up to and including that symbol. The total is below 2**15."""
_Signed: TypeAlias = Annotated[Vector, I16, SYMBOL_COUNT]
_SignedBytes: TypeAlias = Annotated[Vector, I8, 2 * SYMBOL_COUNT]
_LAST_LANE = 1 << (2 * SYMBOL_COUNT - 2)
_STATE_SIZE, _STATE_BITS, _STATE_MASK = 4, 32, 0xFFFFFFFF
_TOP_BYTE_SHIFT = 24
_MAX_DIRECT_BITS = 12


class RangeCoder(Struct):
    data: Bytes
    """The padded buffer. The padding lets a caller code a dozen symbols between calls of `has_overrun`."""
    position: int
    value: int
    """When encoding, the low end of the range. When decoding, the offset of the input from that low end."""
    range_size: int


@inlined
def _shift_in(coder: RangeCoder, bits: int) -> None:
    next_word = shift_right(swap_bytes(load_word(include_padding(coder.data), coder.position)), _STATE_BITS)
    coder.value = ((coder.value << bits) | (next_word >> (_STATE_BITS - bits))) & _STATE_MASK
    coder.position += bits >> 3


@inlined
def _shift_out(coder: RangeCoder, bits: int) -> None:
    data, position, carry = include_padding(coder.data), coder.position, coder.value >> _STATE_BITS
    while carry:
        position -= 1
        data[position] += 1
        carry = int(not data[position])
    coder.value &= _STATE_MASK
    for _ in range(bits >> 3):
        data[coder.position] = coder.value >> _TOP_BYTE_SHIFT
        coder.position, coder.value = coder.position + 1, (coder.value << 8) & _STATE_MASK


@inlined
def _narrow_range(coder: RangeCoder, start: int, size: int) -> None:
    bits = (_STATE_BITS - bit_length(size)) & ~7
    coder.range_size = size << bits
    if is_encoding():
        coder.value += start
        _shift_out(coder, bits)
    else:
        coder.value -= start
        _shift_in(coder, bits)


@inlined
def start_range_coder(coder: RangeCoder, data: Bytes) -> None:
    coder.data, coder.range_size = data, _STATE_MASK
    if not is_encoding():
        _shift_in(coder, _STATE_BITS)


@inlined
def has_overrun(coder: RangeCoder) -> bool:
    return coder.position >= len(coder.data) + (0 if is_encoding() else _STATE_SIZE)


@helper
def finish_range_coder(coder: RangeCoder) -> int:
    """Return the coded size. Flushing one byte is sufficient, because the decoder reads zeros past the end."""
    if is_encoding():
        coder.value += (1 << _TOP_BYTE_SHIFT) - 1
        _shift_out(coder, 8)
        return coder.position
    end = coder.position - (_STATE_SIZE - 1)
    require(end == len(coder.data), "LZ data ends at byte {} of {}", end, len(coder.data))
    return len(coder.data)


@inlined
def code_symbol(coder: RangeCoder, symbol: int, cumulative: CumulativeFrequencies) -> int:
    unit = divide(coder.range_size, cumulative[SYMBOL_COUNT - 1])
    if not is_encoding():
        scaled_value = reinterpret(_Signed, vector(CumulativeFrequencies, divide(coder.value, unit)))
        # A mask with two bits for each lane avoids an instruction that packs the lanes into bytes.
        is_past = vector(_Signed, reinterpret(_Signed, cumulative) > scaled_value)
        symbol = count_trailing_zeros(bit_mask(reinterpret(_SignedBytes, is_past) < 0) | _LAST_LANE) >> 1
    start = select(symbol, cumulative[symbol - 1], 0)
    _narrow_range(coder, start * unit, (cumulative[symbol] - start) * unit)
    return symbol


@inlined
def code_direct_bits(coder: RangeCoder, value: int, count: int) -> int:
    """Code the low `count` bits of `value` with a uniform distribution."""
    decoded = 0
    while count > 0:
        bits = min(count, _MAX_DIRECT_BITS)
        count -= bits
        unit = coder.range_size >> bits
        part = (value >> count if is_encoding() else divide(coder.value, unit)) & ((1 << bits) - 1)
        _narrow_range(coder, part * unit, unit)
        decoded = (decoded << bits) | part
    return decoded
