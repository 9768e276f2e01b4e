"""Detects and decompresses gzip, bzip2, xz and zstd streams, in bounded memory."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import zstandard

from multidiff.encoding.archive_formats import convert_format_errors
from multidiff.packages.compression import BZIP2, GZIP, NO_COMPRESSION, XZ, ZSTD, StreamCompression
from multidiff.runtime.errors import Malformed
from multidiff.runtime.limits import MIB

MAX_FIRST_BLOCK_SIZE = MIB
"""A prefix of this size decompresses to some output. bzip2 has the largest blocks, of 900 kB."""

_MAGICS = {
    GZIP: rb"\x1f\x8b\x08",
    BZIP2: rb"BZh[1-9]",
    XZ: rb"\xfd7zXZ\0",
    # pzstd starts with a skippable frame.
    ZSTD: rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_OUTPUT_CHUNK_SIZE = MIB // 4
# zstd expands by a factor of up to 32,768, and `decompressobj` has no output limit.
_ZSTD_INPUT_CHUNK_SIZE = 1024


def detect_compression(header: bytes) -> StreamCompression:
    return next((compression for compression, magic in _MAGICS.items() if re.match(magic, header)), NO_COMPRESSION)


def decompress_chunks(stream: IO[bytes], compression: StreamCompression) -> Iterator[bytes]:
    """Yield the contents of all concatenated streams or frames. Raises EOFError if the last is truncated."""
    if compression is ZSTD:
        yield from _decompress_zstd(stream)
    elif compression is NO_COMPRESSION:
        yield from iter(lambda: stream.read(_OUTPUT_CHUNK_SIZE), b"")
    else:
        with {GZIP: gzip, BZIP2: bz2, XZ: lzma}[compression].open(stream) as reader:
            yield from iter(lambda: reader.read1(_OUTPUT_CHUNK_SIZE), b"")


def peek_decompressed(header: bytes, size: int = tarfile.BLOCKSIZE) -> bytes:
    """Return the first `size` decompressed bytes of a file that starts with `header`, or as many as it determines."""
    output = b""
    with suppress(Malformed), convert_format_errors():
        for chunk in decompress_chunks(io.BytesIO(header), detect_compression(header)):
            if len(output := output + chunk[:size]) >= size:
                break
    return output[:size]


def _decompress_zstd(stream: IO[bytes]) -> Iterator[bytes]:
    """`stream_reader` would treat a truncated frame as the end of the data."""
    context = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    frame = context.decompressobj()
    for data in iter(lambda: stream.read(_ZSTD_INPUT_CHUNK_SIZE), b""):
        while data:
            if frame.eof:
                frame = context.decompressobj()
            if output := frame.decompress(data):
                yield output
            data = frame.unused_data
    if not frame.eof:
        raise EOFError
