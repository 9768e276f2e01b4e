"""Decodes an archive's blocks in one pass, and copies their byte ranges into files."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from . import system
from .errors import attach_error_path
from .files.spool import Spool
from .kernels import BlockCopy
from .parallel import Progress
from .ranges import write_at, write_into_hole
from .reader import Reader


class BlockFileWriter:
    """Decodes each block once, however many files need it. The destination ranges must still contain zeros."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._copies: dict[int, list[tuple[Path | Spool, BlockCopy]]] = defaultdict(list)
        self.size = 0

    def add_copies(self, destination: Path | Spool, copies: Iterable[BlockCopy]) -> None:
        for copy in copies:
            self._copies[copy.block].append((destination, copy))
            self.size += copy.size

    def write_blocks(self, threads: int, progress: Progress | None) -> dict[int, str]:
        """Decode and write every block. Returns the cause of each block that failed."""
        return self._reader.decode_blocks(self._copies.keys(), self._write_block, threads, progress)

    def _write_block(self, block: int, data: memoryview) -> None:
        for destination, group in itertools.groupby(self._copies[block], lambda pair: pair[0]):
            parts = ((copy.position, data[copy.offset : copy.offset + copy.size]) for _, copy in group)
            if isinstance(destination, Spool):
                for position, part in parts:
                    write_at(destination.descriptor, position, part)
                continue
            with attach_error_path(destination):
                descriptor = system.open_descriptor(destination, os.O_WRONLY)
                try:
                    for position, part in parts:
                        write_into_hole(descriptor, position, part)
                finally:
                    os.close(descriptor)
