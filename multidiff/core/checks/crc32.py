"""CRC-32, as zlib computes it."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

import numpy as np

from multidiff.core.language import I8, I64, U8, U32, Bytes, Vector, external, helper, inlined, kernel, kernel_for
from multidiff.core.language.primitives import load, local_span, store, vector
from multidiff.core.support.processor import ARM_CRC32, X86_CARRYLESS, has_cpu_feature
from multidiff.core.support.words import load_word

_POLYNOMIAL, _ALL_ONES = 0xEDB88320, 0xFFFFFFFF
_LANE_SIZE, _STRIDE = 16, 64
_LOW_HALVES, _HIGH_HALVES = 0x00, 0x11

_WordPair = Annotated[Vector, I64, 2]


def _multiply_by_x_power(remainder: int, power: int) -> int:
    """Return `remainder` times x**`power` modulo the polynomial. Bits are reflected: bit 31 is the x**0 term."""
    for _ in range(power):
        remainder = (remainder >> 1) ^ (_POLYNOMIAL * (remainder & 1))
    return remainder


def _compute_fold_constants(size: int) -> tuple[int, int]:
    """Return the multipliers that fold the two halves of a lane forward by `size` bytes."""
    return _multiply_by_x_power(1 << 31, 8 * size + 32) << 1, _multiply_by_x_power(1 << 31, 8 * size - 32) << 1


_BYTE_TABLE = np.array([_multiply_by_x_power(byte, 8) for byte in range(256)], np.uint32)
_LANE_FOLD_CONSTANTS, _STRIDE_FOLD_CONSTANTS = _compute_fold_constants(_LANE_SIZE), _compute_fold_constants(_STRIDE)


@helper
def _update_by_table(remainder: int, data: Bytes) -> int:
    """Process one byte at a time. Slicing tables would speed up old processors but enlarge every packed library."""
    for byte in data:
        remainder = _BYTE_TABLE[(remainder ^ byte) & 0xFF] ^ (remainder >> 8)
    return remainder


@external("llvm.x86.pclmulqdq")
def _multiply_carryless(first: _WordPair, second: _WordPair, halves: I8) -> _WordPair: ...


@inlined
def _fold_lane(lane: _WordPair, factors: tuple[int, int]) -> _WordPair:
    multipliers = vector(_WordPair, factors)
    return _multiply_carryless(lane, multipliers, _LOW_HALVES) ^ _multiply_carryless(lane, multipliers, _HIGH_HALVES)


@kernel_for("x86_64", "+pclmul,+sse4.1")
def _update_by_folding(remainder: int, data: Bytes) -> int:
    """The length of `data` must be a positive multiple of _STRIDE."""
    first, second = load(_WordPair, data, 0) ^ vector(_WordPair, (remainder, 0)), load(_WordPair, data, _LANE_SIZE)
    third, fourth = load(_WordPair, data, 2 * _LANE_SIZE), load(_WordPair, data, 3 * _LANE_SIZE)
    for position in range(_STRIDE, len(data), _STRIDE):
        first = _fold_lane(first, _STRIDE_FOLD_CONSTANTS) ^ load(_WordPair, data, position)
        second = _fold_lane(second, _STRIDE_FOLD_CONSTANTS) ^ load(_WordPair, data, position + _LANE_SIZE)
        third = _fold_lane(third, _STRIDE_FOLD_CONSTANTS) ^ load(_WordPair, data, position + 2 * _LANE_SIZE)
        fourth = _fold_lane(fourth, _STRIDE_FOLD_CONSTANTS) ^ load(_WordPair, data, position + 3 * _LANE_SIZE)
    for lane in (second, third, fourth):
        first = _fold_lane(first, _LANE_FOLD_CONSTANTS) ^ lane
    folded = local_span(U8, _LANE_SIZE)
    store(_WordPair, folded, 0, first)
    return _update_by_table(0, folded)


@external("llvm.aarch64.crc32x")
def _arm_crc32x(remainder: U32, word: int) -> U32: ...


@kernel_for("aarch64", "+crc")
def _update_on_arm(remainder: int, data: Bytes) -> int:
    for position in range(0, len(data), 8):
        remainder = _arm_crc32x(remainder, load_word(data, position))
    return remainder


@kernel
def crc32(data: Bytes) -> int:
    remainder, processed_size = _ALL_ONES, len(data) & -_STRIDE
    if processed_size and has_cpu_feature(X86_CARRYLESS):
        remainder = _update_by_folding(remainder, data[:processed_size])
    elif has_cpu_feature(ARM_CRC32):
        remainder = _update_on_arm(remainder, data[:processed_size])
    else:
        processed_size = 0
    return _update_by_table(remainder, data[processed_size:]) ^ _ALL_ONES
