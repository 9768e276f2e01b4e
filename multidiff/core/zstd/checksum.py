"""XXH64. A frame's checksum is its low 32 bits."""

from multidiff.core.language import U32, Bytes, inlined, kernel
from multidiff.core.language.primitives import load, shift_right
from multidiff.core.support.words import load_word

_PRIME_1, _PRIME_2, _PRIME_3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_PRIME_4, _PRIME_5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_STRIPE_SIZE = 32


@inlined
def _rotate_left(word: int, count: int) -> int:
    return (word << count) | shift_right(word, 64 - count)


@inlined
def _update_accumulator(lane: int, word: int) -> int:
    return _rotate_left(lane + word * _PRIME_2, 31) * _PRIME_1


@kernel
def xxh64(content: Bytes) -> int:
    position, state = 0, _PRIME_5
    if len(content) >= _STRIPE_SIZE:
        first, second, third, fourth = _PRIME_1 + _PRIME_2, _PRIME_2, 0, -_PRIME_1
        while position + _STRIPE_SIZE <= len(content):
            first = _update_accumulator(first, load_word(content, position))
            second = _update_accumulator(second, load_word(content, position + 8))
            third = _update_accumulator(third, load_word(content, position + 16))
            fourth = _update_accumulator(fourth, load_word(content, position + 24))
            position += _STRIPE_SIZE
        state = _rotate_left(first, 1) + _rotate_left(second, 7) + _rotate_left(third, 12) + _rotate_left(fourth, 18)
        for lane in (first, second, third, fourth):
            state = (state ^ _update_accumulator(0, lane)) * _PRIME_1 + _PRIME_4
    state += len(content)
    while position + 8 <= len(content):
        state = _rotate_left(state ^ _update_accumulator(0, load_word(content, position)), 27) * _PRIME_1 + _PRIME_4
        position += 8
    if position + 4 <= len(content):
        state = _rotate_left(state ^ (load(U32, content, position) * _PRIME_1), 23) * _PRIME_2 + _PRIME_3
        position += 4
    for byte in content[position:]:
        state = _rotate_left(state ^ (byte * _PRIME_5), 11) * _PRIME_1
    state = (state ^ shift_right(state, 33)) * _PRIME_2
    state = (state ^ shift_right(state, 29)) * _PRIME_3
    return state ^ shift_right(state, 32)
