"""Reads an archive's bytes from memory, or from a byte range of an open file."""

from multidiff.core.language import U8, Bytes, Struct, helper
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.failures import require_system
from multidiff.core.system.portable import read_at


class ArchiveSource(Struct):
    memory: Bytes
    is_file: bool
    descriptor: int
    start: int
    size: int


@helper
def read_range(source: ArchiveSource, position: int, size: int, scratch: Arena) -> Bytes:
    """Return `size` bytes at `position`, or fewer at the end of the archive.

    A file is read instead of mapped, because truncating a mapped file raises SIGBUS in its reader.
    """
    position = min(position, source.size)
    size = min(size, source.size - position)
    if not source.is_file:
        return source.memory[position : position + size]
    buffer: Bytes = allocate_span(scratch, U8, size)
    count = read_at(source.descriptor, source.start + position, buffer)
    require_system(count >= 0, "the archive cannot be read")
    return buffer[:count]
