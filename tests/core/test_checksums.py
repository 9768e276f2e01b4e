import hashlib
import random
import struct
import zlib

import numpy as np
import pytest

from multidiff.core.checks import sha256
from multidiff.core.checks.crc32 import crc32

RANDOM_BYTES = random.Random(0).randbytes(100_000)
INPUTS = [RANDOM_BYTES[size % 7 :][:size] for size in [*range(300), 4096, 65_537, 99_000]]


def test_crc32_matches_zlib():
    assert [crc32(part) for part in INPUTS] == [zlib.crc32(part) for part in INPUTS]


def test_sha256_matches_hashlib():
    digests = [struct.pack("<4q", *sha256.sha256(part)) for part in INPUTS]
    assert digests == [hashlib.sha256(part).digest() for part in INPUTS]


@pytest.mark.parametrize("size", [55, 64 * 20 + 55])
def test_portable_sha256_matches_hashlib(size):
    state = sha256.INITIAL_STATE.copy()
    sha256.process_chunks_portably(state, RANDOM_BYTES[:size] + b"\x80" + (8 * size).to_bytes(8, "big"))
    assert state.astype(np.dtype(">u4")).tobytes() == hashlib.sha256(RANDOM_BYTES[:size]).digest()
