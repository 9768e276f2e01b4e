"""Hypothesis strategies for test data, and for its output from the reference compressors."""

import random

import lz4.block
import zstandard
from hypothesis import strategies as st

from tests.builders import SAMPLE

CODE = b"".join(path.read_bytes() for path in sorted(SAMPLE.glob("*/*.*")))


@st.composite
def draw_content(draw):
    """Draw a mix of real code, random bytes, runs and skewed bytes, which together produce every block type."""
    rng, parts = random.Random(draw(st.integers(0, 1 << 32))), []
    for _ in range(draw(st.integers(0, 4))):
        size = rng.randrange(rng.choice([20, 300, 5000, 40000, 200000]))
        start, period = rng.randrange(len(CODE) - size), rng.randrange(1, 20)
        choices = [
            CODE[start : start + size],
            CODE[start : start + size],
            rng.randbytes(size),
            rng.randbytes(period) * (size // period),
            bytes(size),
            rng.randbytes(size).translate(bytes(min(byte, period) for byte in range(256))),
        ]
        parts.append(rng.choice(choices))
    return b"".join(parts)


@st.composite
def draw_zstd_frame(draw):
    data = draw(draw_content())
    optional_parameters = {
        "window_log": st.integers(10, 22),
        "min_match": st.integers(3, 7),
        "strategy": st.integers(1, 9),
        "enable_ldm": st.booleans(),
        "write_checksum": st.booleans(),
        "write_content_size": st.booleans(),
    }
    parameters = zstandard.ZstdCompressionParameters(
        compression_level=draw(st.integers(-5, 19)), **draw(st.fixed_dictionaries({}, optional=optional_parameters))
    )
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    if draw(st.booleans()):
        return data, compressor.compress(data)
    stream, flush_position = compressor.compressobj(), draw(st.integers(0, len(data)))
    first_part = stream.compress(data[:flush_position]) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return data, first_part + stream.compress(data[flush_position:]) + stream.flush()


@st.composite
def draw_lz4_block(draw):
    data, mode = draw(draw_content()), draw(st.sampled_from(["default", "high_compression"]))
    return data, lz4.block.compress(data, mode=mode, compression=draw(st.integers(1, 9)), store_size=False)
