"""SHA-256, as FIPS 180-4 specifies it."""

# mypy: disable-error-code="empty-body"

import math
from typing import Annotated

import numpy as np

from multidiff.core.checks.padding import CHUNK_SIZE, MAX_PADDED_SIZE, pad_message
from multidiff.core.language import (
    U8,
    U32,
    Bytes,
    Span,
    Vector,
    constant,
    external,
    helper,
    inlined,
    kernel,
    kernel_for,
    vectorised,
)
from multidiff.core.language.primitives import copy, load, local_span, reinterpret, shuffle, store
from multidiff.core.support.processor import ARM_SHA2, X86_SHA, has_cpu_feature
from multidiff.core.support.words import swap_bytes

_ROUNDS = 64
_BIG_ENDIAN = tuple(index ^ 3 for index in range(16))

_U32x4 = Annotated[Vector, U32, 4]
_U8x16 = Annotated[Vector, U8, 16]


def _compute_root_fraction(number: int, degree: int) -> int:
    """Return the first 32 fraction bits of the root of `number`. Integer bisection avoids rounding differences."""
    root = 0
    for bit in reversed(range(36)):
        root += (1 << bit) * ((root + (1 << bit)) ** degree <= number << (32 * degree))
    return root & 0xFFFFFFFF


_PRIMES = [number for number in range(2, 312) if all(number % factor for factor in range(2, math.isqrt(number) + 1))]
INITIAL_STATE = constant(np.array([_compute_root_fraction(prime, 2) for prime in _PRIMES[:8]], np.uint32))
_ROUND_CONSTANTS = constant(np.array([_compute_root_fraction(prime, 3) for prime in _PRIMES], np.uint32))


@inlined
def _load_big_endian_words(data: Bytes, position: int) -> _U32x4:
    stored = load(_U8x16, data, position)
    return reinterpret(_U32x4, shuffle(stored, stored, _BIG_ENDIAN))


@inlined
def _load_message_words(chunk: Bytes) -> tuple[_U32x4, _U32x4, _U32x4, _U32x4]:
    return (
        _load_big_endian_words(chunk, 0),
        _load_big_endian_words(chunk, 16),
        _load_big_endian_words(chunk, 32),
        _load_big_endian_words(chunk, 48),
    )


@external("llvm.fshr.i32")
def _funnel_shift_right(high: U32, low: U32, count: U32) -> U32: ...


@inlined
def _rotate_right(word: int, count: int) -> int:
    return _funnel_shift_right(word, word, count)


@vectorised
def process_chunks_portably(state: Span[U32], chunks: Bytes) -> None:
    words = local_span(U32, _ROUNDS)
    for start in range(0, len(chunks), CHUNK_SIZE):
        for index in range(0, 16, 4):
            store(_U32x4, words, index, _load_big_endian_words(chunks, start + 4 * index))
        # The variable names are those of the standard. Only their low 32 bits are significant.
        a, b, c, d, e, f, g, h = state[0], state[1], state[2], state[3], state[4], state[5], state[6], state[7]
        for step in range(_ROUNDS):
            if step >= 16:
                word_15_back, word_2_back = words[step - 15], words[step - 2]
                sigma_sum = (_rotate_right(word_15_back, 7) ^ _rotate_right(word_15_back, 18) ^ (word_15_back >> 3)) + (
                    _rotate_right(word_2_back, 17) ^ _rotate_right(word_2_back, 19) ^ (word_2_back >> 10)
                )
                words[step] = words[step - 16] + words[step - 7] + sigma_sum
            temporary = (
                h
                + _ROUND_CONSTANTS[step]
                + words[step]
                + (g ^ (e & (f ^ g)))
                + (_rotate_right(e, 6) ^ _rotate_right(e, 11) ^ _rotate_right(e, 25))
            )
            majority = (a & b) | (c & (a | b))
            a, b, c, d, e, f, g, h = (
                temporary + majority + (_rotate_right(a, 2) ^ _rotate_right(a, 13) ^ _rotate_right(a, 22)),
                a,
                b,
                c,
                d + temporary,
                e,
                f,
                g,
            )
        for index, variable in enumerate((a, b, c, d, e, f, g, h)):
            state[index] += variable


@external("llvm.x86.sha256rnds2")
def _x86_sha256rnds2(cdgh: _U32x4, abef: _U32x4, words: _U32x4) -> _U32x4: ...


@external("llvm.x86.sha256msg1")
def _x86_sha256msg1(oldest: _U32x4, older: _U32x4) -> _U32x4: ...


@external("llvm.x86.sha256msg2")
def _x86_sha256msg2(partial: _U32x4, newest: _U32x4) -> _U32x4: ...


@kernel_for("x86_64", "+sha,+sse4.1")
def _process_chunks_on_x86(state: Span[U32], chunks: Bytes) -> None:
    abcd, efgh = load(_U32x4, state, 0), load(_U32x4, state, 4)
    abef, cdgh = shuffle(abcd, efgh, (5, 4, 1, 0)), shuffle(abcd, efgh, (7, 6, 3, 2))
    for start in range(0, len(chunks), CHUNK_SIZE):
        saved_abef, saved_cdgh = abef, cdgh
        oldest, older, newer, newest = _load_message_words(chunks[start:])
        for step in range(0, _ROUNDS, 4):
            words = oldest + load(_U32x4, _ROUND_CONSTANTS, step)
            cdgh = _x86_sha256rnds2(cdgh, abef, words)
            abef = _x86_sha256rnds2(abef, cdgh, shuffle(words, words, (2, 3, 2, 3)))
            partial = _x86_sha256msg1(oldest, older) + shuffle(newer, newest, (1, 2, 3, 4))
            oldest, older, newer, newest = older, newer, newest, _x86_sha256msg2(partial, newest)
        abef, cdgh = abef + saved_abef, cdgh + saved_cdgh
    store(_U32x4, state, 0, shuffle(abef, cdgh, (3, 2, 7, 6)))
    store(_U32x4, state, 4, shuffle(abef, cdgh, (1, 0, 5, 4)))


@external("llvm.aarch64.crypto.sha256h")
def _arm_sha256h(abcd: _U32x4, efgh: _U32x4, words: _U32x4) -> _U32x4: ...


@external("llvm.aarch64.crypto.sha256h2")
def _arm_sha256h2(efgh: _U32x4, abcd: _U32x4, words: _U32x4) -> _U32x4: ...


@external("llvm.aarch64.crypto.sha256su0")
def _arm_sha256su0(oldest: _U32x4, older: _U32x4) -> _U32x4: ...


@external("llvm.aarch64.crypto.sha256su1")
def _arm_sha256su1(partial: _U32x4, newer: _U32x4, newest: _U32x4) -> _U32x4: ...


@kernel_for("aarch64", "+sha2")
def _process_chunks_on_arm(state: Span[U32], chunks: Bytes) -> None:
    for start in range(0, len(chunks), CHUNK_SIZE):
        abcd, efgh = load(_U32x4, state, 0), load(_U32x4, state, 4)
        oldest, older, newer, newest = _load_message_words(chunks[start:])
        for step in range(0, _ROUNDS, 4):
            words = oldest + load(_U32x4, _ROUND_CONSTANTS, step)
            abcd, efgh = _arm_sha256h(abcd, efgh, words), _arm_sha256h2(efgh, abcd, words)
            next_words = _arm_sha256su1(_arm_sha256su0(oldest, older), newer, newest)
            oldest, older, newer, newest = older, newer, newest, next_words
        store(_U32x4, state, 0, load(_U32x4, state, 0) + abcd)
        store(_U32x4, state, 4, load(_U32x4, state, 4) + efgh)


@helper
def _process_chunks(state: Span[U32], chunks: Bytes) -> None:
    if has_cpu_feature(X86_SHA):
        _process_chunks_on_x86(state, chunks)
    elif has_cpu_feature(ARM_SHA2):
        _process_chunks_on_arm(state, chunks)
    else:
        process_chunks_portably(state, chunks)


@helper
def _get_digest_word(state: Span[U32], index: int) -> int:
    return swap_bytes((state[2 * index] << 32) | state[2 * index + 1])


@kernel
def sha256(data: Bytes) -> tuple[int, int, int, int]:
    """Return the digest as four little-endian words."""
    state, full_chunks_size = local_span(U32, 8), len(data) & -CHUNK_SIZE
    copy(INITIAL_STATE, state)
    _process_chunks(state, data[:full_chunks_size])
    _process_chunks(
        state, pad_message(data[full_chunks_size:], swap_bytes(8 * len(data)), local_span(U8, MAX_PADDED_SIZE))
    )
    return (
        _get_digest_word(state, 0),
        _get_digest_word(state, 1),
        _get_digest_word(state, 2),
        _get_digest_word(state, 3),
    )
