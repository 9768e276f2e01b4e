"""An anonymous temporary file that several threads append to, which keeps bulk data out of memory."""

import tempfile
import threading
from pathlib import Path

from ..ranges import Bytes, Range, read_at, write_at


class Spool:
    def __init__(self, directory: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._lock = threading.Lock()
        self._size = 0
        self.descriptor = self._file.fileno()

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def reserve(self, size: int) -> Range:
        with self._lock:
            self._size += size
            return Range(self._size - size, size)

    def append(self, data: Bytes) -> Range:
        byte_range = self.reserve(len(data))
        write_at(self.descriptor, byte_range.start, data)
        return byte_range

    def read(self, byte_range: Range) -> bytes:
        return read_at(self.descriptor, byte_range)
