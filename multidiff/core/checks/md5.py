"""MD5, for the hash in a compressed bundle's header."""

import math

import numpy as np

from multidiff.core.checks.padding import CHUNK_SIZE, MAX_PADDED_SIZE, pad_message
from multidiff.core.language import I64, U8, U32, Bytes, Words, helper, inlined, kernel
from multidiff.core.language.primitives import load, local_span

_MASK = 0xFFFFFFFF
_INITIAL_STATE = (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476)
_SINES = np.array([int(abs(math.sin(step + 1)) * 2**32) for step in range(64)], np.uint32)
_ROTATIONS = np.array([[7, 12, 17, 22], [5, 9, 14, 20], [4, 11, 16, 23], [6, 10, 15, 21]], np.uint8)
_WORD_ORDER = np.array(
    [(first + stride * n) % 16 for first, stride in ((0, 1), (1, 5), (5, 3), (0, 7)) for n in range(16)]
)


@inlined
def _run_round(round_index: int, chunk: Bytes, a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    for step in range(16 * round_index, 16 * round_index + 16):
        if round_index < 2:
            mixed = d ^ (b & (c ^ d)) if round_index == 0 else c ^ (d & (b ^ c))
        else:
            mixed = b ^ c ^ d if round_index == 2 else c ^ (b | ~d)
        total = (a + mixed + _SINES[step] + load(U32, chunk, 4 * _WORD_ORDER[step])) & _MASK
        rotation = _ROTATIONS[round_index, step & 3]
        a, b, c, d = d, b + (total << rotation | total >> (32 - rotation)), b, c
    return a, b, c, d


@helper
def _process_chunks(state: Words, data: Bytes) -> None:
    for start in range(0, len(data), CHUNK_SIZE):
        a, b, c, d = _run_round(0, data[start:], state[0], state[1], state[2], state[3])
        a, b, c, d = _run_round(1, data[start:], a, b, c, d)
        a, b, c, d = _run_round(2, data[start:], a, b, c, d)
        for index, word in enumerate(_run_round(3, data[start:], a, b, c, d)):
            state[index] = (state[index] + word) & _MASK


@kernel
def compute_md5_prefix(data: Bytes) -> int:
    """Return the first eight bytes of the digest as a little-endian word."""
    state, full_chunks_size = local_span(I64, 4), len(data) & -CHUNK_SIZE
    for index, word in enumerate(_INITIAL_STATE):
        state[index] = word
    _process_chunks(state, data[:full_chunks_size])
    _process_chunks(state, pad_message(data[full_chunks_size:], 8 * len(data), local_span(U8, MAX_PADDED_SIZE)))
    return state[0] | state[1] << 32
