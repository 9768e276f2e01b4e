"""Positioned reads from a file or from memory."""

import os
import stat

from .bases import Source
from .errors import InputError, convert_os_errors, escape_text
from .ranges import Bytes, Range, map_file, read_at

_GPU_MACHINES = (b"\xbe\0", b"\xe0\0")
"""EM_CUDA and EM_AMDGPU. A package may have thousands of such files, each with a large section table."""


class ByteSource:
    """An open file or a buffer. The constructor raises InputError if the path is not a readable regular file."""

    def __init__(self, source: Source) -> None:
        self.file, self.memory, self.path = None, memoryview(b""), None
        if isinstance(source, str | os.PathLike):
            self.label, self.path = escape_text(source), os.fspath(source)
            with convert_os_errors(InputError, source):
                if not stat.S_ISREG(os.stat(source).st_mode):
                    raise InputError(f"{self.label}: is not a regular file")
                self.file = open(source, "rb", buffering=0)  # noqa: SIM115
            self.size = os.fstat(self.file.fileno()).st_size
        else:
            self.label, self.memory = "<archive in memory>", memoryview(source).cast("B")
            self.size = len(self.memory)

    def __enter__(self) -> "ByteSource":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.file:
            self.file.close()

    @property
    def status(self) -> os.stat_result | None:
        return os.fstat(self.file.fileno()) if self.file else None

    def read(self, byte_range: Range) -> Bytes:
        return read_at(self.file.fileno(), byte_range) if self.file else self.memory[byte_range.start : byte_range.end]

    def map_contents(self) -> memoryview:
        return map_file(self.file.fileno()) if self.file and self.size else self.memory

    @property
    def may_be_packed(self) -> bool:
        """Whether the source is a PE file or an ELF file for a CPU. The check avoids importing their parsers."""
        header = bytes(self.read(Range(0, 20)))
        return header.startswith(b"MZ") or (header.startswith(b"\x7fELF") and header[18:] not in _GPU_MACHINES)
