"""The loader's chunked compression, checked with the reference decoders."""

import random

import lz4.block
import pytest
import zstandard

from multidiff.core.support.arena import ScopedArena
from multidiff.core.vendor.parallel_compression import MAX_CHUNK_SIZE, compress_in_parallel
from multidiff.runtime.containers.compression import BYTES_PER_OVERHEAD_BYTE, MAX_FIXED_OVERHEAD
from multidiff.runtime.containers.model import Predictor
from multidiff.runtime.errors import Malformed
from tests.builders import read_cubin

DECOMPRESSORS = {
    Predictor.ZSTD_3: lambda stored, _: zstandard.ZstdDecompressor().decompress(stored, allow_extra_data=False),
    Predictor.LZ4_TABLES: lambda stored, size: lz4.block.decompress(stored, uncompressed_size=size),
}
SIZE = 3 * MAX_CHUNK_SIZE + 12_345
CONTENTS = {
    "code": lambda: (read_cubin(90) * (SIZE // len(read_cubin(90)) + 1))[:SIZE],
    "random": lambda: random.Random(0).randbytes(SIZE),
    "zeros": lambda: bytes(MAX_CHUNK_SIZE + 1),
    # zstd's initial repeat offsets would match at the start of every chunk, where the decoder has other ones.
    "short periods": lambda: b"".join(random.Random(seed).randbytes(1 + seed % 8) * 999 for seed in range(700)),
    "no match in the middle": lambda: bytes(1000) + random.Random(0).randbytes(SIZE) + bytes(1000),
}


def compress_content(predictor, content, thread_count, capacity=None):
    output = bytearray(capacity or len(content) + len(content) // BYTES_PER_OVERHEAD_BYTE + MAX_FIXED_OVERHEAD)
    with ScopedArena() as scratch:
        return bytes(output[: compress_in_parallel(predictor, content, output, thread_count, scratch)])


@pytest.mark.parametrize("predictor", DECOMPRESSORS)
@pytest.mark.parametrize("content_name", CONTENTS)
def test_every_thread_count_gives_the_same_valid_stream(predictor, content_name):
    content = CONTENTS[content_name]()
    stored = compress_content(predictor, content, 1)
    assert DECOMPRESSORS[predictor](stored, len(content)) == content
    assert compress_content(predictor, content, 3) == compress_content(predictor, content, 16) == stored


@pytest.mark.parametrize("predictor", DECOMPRESSORS)
def test_a_failed_chunk_is_reported_and_blocks_no_later_chunk(predictor):
    content = random.Random(0).randbytes(MAX_CHUNK_SIZE // 2) * 6 + bytes(100)
    with pytest.raises(Malformed, match="overflows a buffer of 1000"):
        compress_content(predictor, content, 3, capacity=1000)
