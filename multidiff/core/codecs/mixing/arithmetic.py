"""A carryless binary arithmetic coder. The same helpers serve encoding and decoding.

The interval is `low` to `high`, with 32 bits each. A byte is shifted out as soon as both bounds have the same top byte,
so no carry can occur.
"""

from multidiff.core.language import Bytes, Struct, helper, inlined
from multidiff.core.language.primitives import is_encoding, select
from multidiff.core.support.failures import require

PROBABILITY_BITS = 16
PROBABILITY_SCALE = 1 << PROBABILITY_BITS
_STATE_SIZE = 4
_STATE_MASK = (1 << (8 * _STATE_SIZE)) - 1
_TOP_BYTE_SHIFT = 8 * (_STATE_SIZE - 1)


class BitCoder(Struct):
    low: int
    high: int
    code_value: int
    """When decoding, the four input bytes before `position`."""
    data: Bytes
    position: int
    """The offset of the next byte. It continues to advance past the end of `data`, where no access is made."""


@inlined
def _read_byte(coder: BitCoder) -> None:
    byte = coder.data[coder.position] if coder.position < len(coder.data) else 0
    coder.code_value = ((coder.code_value << 8) | byte) & _STATE_MASK
    coder.position += 1


@inlined
def _write_byte(coder: BitCoder, byte: int) -> None:
    if coder.position < len(coder.data):
        coder.data[coder.position] = byte
    coder.position += 1


@helper
def start_bit_coder(coder: BitCoder, data: Bytes) -> None:
    """Initialize `coder`. `data` is the input when decoding, and the output buffer when encoding."""
    coder.low, coder.high, coder.code_value, coder.data, coder.position = 0, _STATE_MASK, 0, data, 0
    for _ in range(0 if is_encoding() else _STATE_SIZE):
        _read_byte(coder)


@inlined
def code_bit(coder: BitCoder, bit: int, probability: int) -> int:
    """Code `bit`, and return it or the decoded bit. `probability` is that of a 1, and is below PROBABILITY_SCALE."""
    low, high = coder.low, coder.high
    middle = low + (((high - low) * probability) >> PROBABILITY_BITS)
    if not is_encoding():
        bit = int(coder.code_value <= middle)
    low, high = select(bit, low, middle + 1), select(bit, middle, high)
    while not (low ^ high) >> _TOP_BYTE_SHIFT:
        if is_encoding():
            _write_byte(coder, low >> _TOP_BYTE_SHIFT)
        else:
            _read_byte(coder)
        low, high = (low << 8) & _STATE_MASK, ((high << 8) | 0xFF) & _STATE_MASK
    coder.low, coder.high = low, high
    return bit


@inlined
def has_overrun(coder: BitCoder) -> bool:
    """Return whether `coder` has passed the end of its input or output buffer."""
    return coder.position > len(coder.data) + (0 if is_encoding() else _STATE_SIZE - 1)


@helper
def finish_bit_coder(coder: BitCoder) -> int:
    """Return the coded size. When encoding, it may exceed the buffer. When decoding, fail unless all input was
    consumed.
    """
    if is_encoding():
        _write_byte(coder, coder.high >> _TOP_BYTE_SHIFT)
        return coder.position
    end = coder.position - (_STATE_SIZE - 1)
    require(end == len(coder.data), "arithmetic-coded data ends at byte {} of {}", end, len(coder.data))
    return len(coder.data)
