"""Loading and storing integers in byte spans, bit operations and hashing."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I64, Bytes, external, helper, inlined
from multidiff.core.language.primitives import load, shift_right, store

_GOLDEN_RATIO = -0x61C8864680B583EB
MAX_VARINT_SIZE = 10


@external("llvm.ctlz.i64")
def _llvm_ctlz(word: int, is_zero_poison: bool) -> int: ...


@external("llvm.cttz.i64")
def _llvm_cttz(word: int, is_zero_poison: bool) -> int: ...


@external("llvm.ctpop.i64")
def count_set_bits(word: int) -> int: ...


@external("llvm.bswap.i64")
def swap_bytes(word: int) -> int: ...


@inlined
def bit_length(word: int) -> int:
    return 64 - _llvm_ctlz(word, False)


@inlined
def count_trailing_zeros(word: int) -> int:
    """Return 64 if `word` is 0."""
    return _llvm_cttz(word, False)


@inlined
def load_word(data: Bytes, position: int) -> int:
    """Return the little-endian 64-bit integer at `position`."""
    return load(I64, data, position)


@inlined
def store_word(data: Bytes, position: int, word: int) -> None:
    store(I64, data, position, word)


@helper
def extract_low_bits(word: int, count: int) -> int:
    return word if count >= 64 else word & ((1 << count) - 1)


@helper
def sign_extend(word: int, bits: int) -> int:
    return (word << (64 - bits)) >> (64 - bits)


@helper
def encode_zigzag(value: int) -> int:
    return (value << 1) ^ (value >> 63)


@helper
def decode_zigzag(code: int) -> int:
    return shift_right(code, 1) ^ -(code & 1)


@helper
def mix_hash(state: int, value: int) -> int:
    """Combine `value` with the hash `state`. The high bits of the result are the best distributed."""
    product = (state + value + 1) * _GOLDEN_RATIO
    return product ^ shift_right(product, 29)


@helper
def hash_word(word: int, bits: int) -> int:
    return shift_right(word * _GOLDEN_RATIO, 64 - bits)


@helper
def are_bytes_equal(first: Bytes, second: Bytes) -> bool:
    if len(first) != len(second):
        return False
    difference = 0
    for position in range(len(first)):
        difference |= first[position] ^ second[position]
    return not difference


@inlined
def put_varint(data: Bytes, position: int, value: int) -> int:
    """Write `value` as unsigned LEB128 and return the next position. The caller checks the capacity of `data`."""
    while shift_right(value, 7):
        data[position] = (value & 0x7F) | 0x80
        value = shift_right(value, 7)
        position += 1
    data[position] = value
    return position + 1


@inlined
def get_varint(data: Bytes, position: int, end: int) -> tuple[int, int]:
    """Read unsigned LEB128. Return the value and the next position, which exceeds `end` on failure."""
    value = shift = 0
    while position < end and shift < 64:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    return 0, end + 1
