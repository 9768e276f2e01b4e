import gzip

import pytest

from multidiff.packages import parallel_gzip
from multidiff.packages.compression import GZIP
from tests.hosts import FATBIN

BLOCK_SIZE = 20_000


@pytest.mark.parametrize("size", [0, 1, BLOCK_SIZE, 4 * BLOCK_SIZE, len(FATBIN)])
def test_the_output_is_gzip_and_independent_of_threads_and_chunks(monkeypatch, size):
    monkeypatch.setattr(parallel_gzip, "BLOCK_SIZE", BLOCK_SIZE)
    data = FATBIN[:size]
    chunks = [data[offset : offset + 7001] for offset in range(0, size, 7001)]
    output = b"".join(GZIP.compress_chunks(chunks, threads=1))
    assert gzip.decompress(output) == data
    assert output == b"".join(GZIP.compress_chunks([data], threads=3))
    assert len(output) < 1.03 * len(gzip.compress(data, 6)) + 10
