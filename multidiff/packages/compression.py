"""The compression methods of package formats, and the sizes that files have under them."""

import bz2
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import zstandard

from multidiff.encoding.scan.inputs import InputFile
from multidiff.packages.parallel_gzip import ParallelGzipCompressor
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import map_in_order, resolve_thread_count
from multidiff.runtime.ranges import CHUNK_SIZE, Range

FAST_EFFORT, DEFAULT_EFFORT, MAX_EFFORT = range(3)

_MAX_SAMPLED_SIZE = 64 * MIB
_SAMPLE_SIZE = MIB // 4
_DEFLATE_WINDOW_SIZE = 1 << zlib.MAX_WBITS


class _Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...

    def flush(self) -> bytes: ...


@dataclass(frozen=True)
class StreamCompression:
    name: str
    create_compressor: Callable[[int, int], _Compressor] | None = None
    """Takes one of `levels`, and the number of worker threads that it may start."""
    levels: tuple[int, int, int] = (0, 0, 0)
    """Indexed by effort."""

    @property
    def is_compressed(self) -> bool:
        return self.create_compressor is not None

    def compress_chunks(self, chunks: Iterable[bytes], effort: int = FAST_EFFORT, threads: int = 0) -> Iterator[bytes]:
        """Only gzip and zstd use `threads`. The output is the same for every count above 0."""
        if not self.create_compressor:
            yield from chunks
            return
        compressor = self.create_compressor(self.levels[effort], threads)
        yield from map(compressor.compress, chunks)
        yield compressor.flush()

    def measure_data(self, data: bytes) -> int:
        return sum(map(len, self.compress_chunks([data])))

    def measure_file(self, path: Path) -> int:
        if not self.is_compressed:
            return path.stat().st_size
        with path.open("rb") as stream:
            return sum(map(len, self.compress_chunks(read_chunks(stream))))


NO_COMPRESSION = StreamCompression("stored")
DEFLATE = StreamCompression("deflate", lambda level, _: zlib.compressobj(level, wbits=-zlib.MAX_WBITS), (6, 9, 9))
GZIP = StreamCompression("gzip", ParallelGzipCompressor, (6, 9, 9))
BZIP2 = StreamCompression("bzip2", lambda level, _: bz2.BZ2Compressor(level), (9, 9, 9))
ZIP_LZMA = StreamCompression("LZMA", lambda *_: zipfile.LZMACompressor())  # type: ignore[attr-defined]
XZ = StreamCompression("xz", lambda level, _: lzma.LZMACompressor(preset=level), (1, 6, 9))
ZSTD = StreamCompression(
    "zstd",
    lambda level, threads: zstandard.ZstdCompressor(level, write_checksum=True, threads=threads).compressobj(),
    (3, 12, 19),
)


def read_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK_SIZE), b"")


def estimate_compressed_sizes(
    files: Sequence[InputFile], compression: StreamCompression, may_sample: bool
) -> tuple[dict[InputFile, int], bool]:
    """Return each file's compressed size, and whether large files were only sampled at even intervals."""
    stride = sum(file.size for file in files) // _MAX_SAMPLED_SIZE + 1 if may_sample else 1
    samples = [(file, start) for file in files for start in range(0, file.size, stride * _SAMPLE_SIZE)]
    ratios = map_in_order(lambda sample: _measure_ratio(*sample, compression), samples, resolve_thread_count(None))
    sizes = dict.fromkeys(files, 0)
    for (file, start), ratio in zip(samples, ratios, strict=True):
        sizes[file] += round(ratio * min(stride * _SAMPLE_SIZE, file.size - start))
    return sizes, stride > 1 and any(file.size > _SAMPLE_SIZE for file in files)


def _measure_ratio(file: InputFile, start: int, compression: StreamCompression) -> float:
    sample = file.read(Range(start, min(_SAMPLE_SIZE, file.size - start)))
    if compression is not DEFLATE:
        return compression.measure_data(sample) / len(sample)
    # With the preceding window as its dictionary, the sample compresses as it does within the whole file.
    window_size = min(start, _DEFLATE_WINDOW_SIZE)
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=file.read(Range(start - window_size, window_size)))
    return len(compressor.compress(sample) + compressor.flush()) / len(sample)
