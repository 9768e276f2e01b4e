"""The core's zstd, LZ4 and zlib decoders, compared with the reference libraries."""

import contextlib
import random
import zlib

import lz4.block
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from multidiff.core.support.arena import ScopedArena
from multidiff.core.vendor.decompressing import decompress_payload
from multidiff.core.zstd.reader import decompress_frame, read_content_size
from multidiff.runtime.containers.model import Compression
from multidiff.runtime.errors import Malformed
from tests.vendors import CODE, draw_content, draw_lz4_block, draw_zstd_frame

GUARD = b"\xa5" * 64
COMPRESSORS = {
    Compression.ZSTD: zstandard.ZstdCompressor(level=7, write_checksum=True).compress,
    Compression.ZLIB: zlib.compress,
    Compression.LZ4: lambda data: lz4.block.compress(data, store_size=False),
}


def decompress_with_guards(compression, stored, size):
    """Return the content and the consumed size, and check that the guard bytes around the output are intact."""
    memory = bytearray(GUARD + bytes(size) + GUARD)
    try:
        with ScopedArena() as scratch:
            consumed = decompress_payload(compression, stored, memoryview(memory)[len(GUARD) : -len(GUARD)], scratch)
    finally:
        assert memory.startswith(GUARD) and memory.endswith(GUARD)
    return bytes(memory[len(GUARD) : -len(GUARD)]), consumed


@given(draw_zstd_frame())
def test_zstd_matches_libzstd(case):
    data, frame = case
    assert decompress_with_guards(Compression.ZSTD, frame + b"after", len(data)) == (data, len(frame))
    assert read_content_size(frame[4:]) == zstandard.frame_content_size(frame)


@given(draw_content(), draw_content(), st.integers(1, 13))
def test_zstd_with_a_prefix(prefix, data, level):
    data = prefix[-300:] * 2 + data + prefix[:5000]
    dictionary = zstandard.ZstdCompressionDict(prefix, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    frame = zstandard.ZstdCompressor(level=level, dict_data=dictionary).compress(data)[4:]
    output = bytearray(len(data))
    with ScopedArena() as scratch:
        assert decompress_frame(frame, prefix, output, scratch) == len(frame)
    assert output == data


@given(draw_lz4_block())
def test_lz4_matches_liblz4(case):
    data, block = case
    assert decompress_with_guards(Compression.LZ4, block, len(data)) == (data, len(block))


@given(draw_content(), st.integers(0, 9), st.sampled_from([zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY]))
def test_inflate_matches_zlib(data, level, strategy):
    compressor = zlib.compressobj(level, strategy=strategy)
    stream = compressor.compress(data) + compressor.flush()
    assert decompress_with_guards(Compression.ZLIB, stream + b"after", len(data)) == (data, len(stream))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_wrong_size_or_truncation_is_rejected(compression):
    data = CODE[:3000]
    stored = COMPRESSORS[compression](data)
    cases = [
        (stored, len(data) - 1),
        (stored, len(data) + 1),
        *((stored[:end], len(data)) for end in range(len(stored))),
    ]
    for compressed, size in cases:
        with pytest.raises(Malformed):
            decompress_with_guards(compression, compressed, size)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_bit_flips_stay_in_bounds_and_fail_the_checksum(compression):
    data, rng = CODE[:20000], random.Random(1)
    stored = COMPRESSORS[compression](data)
    for _ in range(2000):
        damaged = bytearray(stored)
        damaged[rng.randrange(len(stored))] ^= 1 << rng.randrange(8)
        with contextlib.suppress(Malformed):
            assert decompress_with_guards(compression, damaged, len(data))[0] == data or compression == Compression.LZ4
