"""Random access to the uncompressed bytes of a tar file."""

import io
import os
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from multidiff.packages.decompression import decompress_chunks, detect_compression
from multidiff.packages.interface import HEADER_SIZE, OpenContext
from multidiff.runtime import system
from multidiff.runtime.errors import OutputError, convert_os_errors, require
from multidiff.runtime.files.publishing import get_temporary_directory
from multidiff.runtime.ranges import Range, read_at, split_into_chunks, write_into_hole


class _CountingReader(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.read_size = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self.read_size += len(data)
        return len(data)


class TarStorage:
    """An uncompressed file is read directly. Any other source is decompressed into a sparse temporary file.

    Decompression happens on demand, so that a bomb is refused from the size in its header.
    """

    def __init__(self, source: Path | IO[bytes], context: OpenContext, cleanup: ExitStack) -> None:
        file = cleanup.enter_context(source.open("rb")) if isinstance(source, Path) else source
        self._counter = _CountingReader(file)
        stream = io.BufferedReader(self._counter)
        header = stream.peek(HEADER_SIZE)
        self.compression = detect_compression(b"" if has_ustar_magic(header) else header)
        self._budget, self._budgeted_size = context.budget, 0
        self._directory = context.scratch_directory or get_temporary_directory()
        self._offsets, self._stored_offsets = [0], [0]
        """Corresponding positions in the uncompressed and the compressed stream."""
        if isinstance(source, Path) and not self.compression.is_compressed:
            self._descriptor, self._chunks = file.fileno(), None
            self.size = os.fstat(self._descriptor).st_size
        else:
            with convert_os_errors(OutputError, self._directory):
                self._descriptor = cleanup.enter_context(tempfile.TemporaryFile(dir=self._directory)).fileno()  # noqa: SIM115
            self._chunks, self.size = decompress_chunks(stream, self.compression), 0

    def load(self, end: int) -> None:
        """Decompress until `size` reaches `end`, which a header has declared, or until the stream ends."""
        self._consume_budget(end)
        self._decompress(end)

    def load_trailer(self, max_end: int) -> None:
        self._decompress(max_end)
        self._consume_budget(self.size)

    def _consume_budget(self, end: int) -> None:
        if self._chunks and self._budget and end > self._budgeted_size:
            self._budget.consume(end - self._budgeted_size)
            self._budgeted_size = end

    def _decompress(self, end: int) -> None:
        while self._chunks and self.size < end and (chunk := next(self._chunks, b"")):
            with convert_os_errors(OutputError, self._directory):
                system.resize(self._descriptor, self.size + len(chunk))
                write_into_hole(self._descriptor, self.size, chunk)
            self.size += len(chunk)
            if self._counter.read_size == self._stored_offsets[-1]:
                self._offsets[-1] = self.size
            else:
                self._offsets.append(self.size)
                self._stored_offsets.append(self._counter.read_size)

    def read_range(self, byte_range: Range) -> bytes:
        data = read_at(self._descriptor, byte_range)
        require(len(data) == byte_range.size, f"it is truncated at offset {byte_range.start + len(data)}")
        return data

    def read_chunks(self, start: int, end: int) -> Iterator[bytes]:
        return map(self.read_range, split_into_chunks(Range(start, end - start)))

    def estimate_stored_offset(self, offset: int) -> int:
        """Return the position in the compressed stream that corresponds to `offset`, by linear interpolation."""
        if not self.compression.is_compressed or not offset:
            return offset
        index = min(bisect_left(self._offsets, offset), len(self._offsets) - 1)
        start, end = self._offsets[index - 1 : index + 1]
        stored_start, stored_end = self._stored_offsets[index - 1 : index + 1]
        return stored_start + (offset - start) * (stored_end - stored_start) // (end - start)


class MemberReader(io.RawIOBase):
    """Reads a file of `size` bytes whose `extents` are stored consecutively from `offset`. The rest is zeros."""

    def __init__(self, storage: TarStorage, offset: int, extents: Sequence[Range], size: int) -> None:
        self._storage, self._offset, self._position = storage, offset, 0
        self._pending_extents = [Range(size, 0), *reversed(extents)]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(self._pending_extents) > 1 and self._pending_extents[-1].end <= self._position:
            self._pending_extents.pop()
        extent = self._pending_extents[-1]
        if self._position < extent.start:
            data = bytes(min(len(buffer), extent.start - self._position))
        else:
            data = self._storage.read_range(Range(self._offset, min(len(buffer), extent.end - self._position)))
            self._offset += len(data)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def has_ustar_magic(header: bytes) -> bool:
    return header[257:263] in (b"ustar\0", b"ustar ")
