"""The core's DEFLATE compressor gives zlib's output."""

import hashlib
import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Range
from multidiff.runtime.wheels.deflate import iter_deflate_chunks
from tests.builders import SAMPLE

LEVELS = range(1, 10)
TOKENS_PER_BLOCK = 16383
requires_zlib = pytest.mark.skipif(hasattr(zlib, "ZLIBNG_VERSION"), reason="this Python uses zlib-ng")


def deflate(data, level):
    return b"".join(iter_deflate_chunks(data, Range(0, len(data)), level))


def build_inputs():
    generator = random.Random(1)
    noise = generator.randbytes(70_000)
    # Skewed frequencies give Huffman trees that exceed the maximum code length.
    skewed = bytes(generator.choices(range(256), [0.9**symbol + 1e-5 for symbol in range(256)], k=200_000))
    return [
        *(b"", b"a", b"abc", b"aaaa", bytes(300_000), noise, skewed),
        *(noise[:size] for size in range(TOKENS_PER_BLOCK - 2, TOKENS_PER_BLOCK + 40)),
        *(noise[:distance] + noise[:99] * 2 for distance in (4096, 4097, 32505, 32506, 32507, 32768)),
        (SAMPLE / "nvidia/kernels-compute_80.ptx").read_bytes()
        + noise
        + (SAMPLE / "nvidia/kernels-sm_90.cubin").read_bytes(),
    ]


@requires_zlib
@pytest.mark.parametrize("level", LEVELS)
def test_every_level_gives_the_output_of_zlib(level):
    for data in build_inputs():
        assert deflate(data, level) == zlib.compress(data, level, wbits=-15), len(data)


@requires_zlib
@given(st.lists(st.tuples(st.binary(max_size=9), st.integers(1, 300))), st.sampled_from(LEVELS))
def test_short_repetitive_inputs_give_the_output_of_zlib(runs, level):
    data = b"".join(text * count for text, count in runs)
    assert deflate(data, level) == zlib.compress(data, level, wbits=-15)


def test_the_output_never_changes():
    data = (SAMPLE / "nvidia/kernels-sm_90.cubin").read_bytes()
    digest = hashlib.sha256(b"".join(deflate(data, level) for level in LEVELS)).hexdigest()
    assert digest[:16] == "659bf57bdcada9d3"


@pytest.mark.parametrize(("byte_range", "level"), [(Range(0, 3), 0), (Range(0, 3), 10), (Range(1, 3), 6)])
def test_invalid_arguments_are_refused(byte_range, level):
    with pytest.raises(Malformed):
        list(iter_deflate_chunks(b"abc", byte_range, level))
