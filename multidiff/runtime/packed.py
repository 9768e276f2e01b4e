"""Reads a packed library or program as the archive of its original.

The embedded archive holds the original's containers, and zeros for its other bytes. Those bytes come from the packed
file itself, as its undo record describes.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .errors import EDITED_AFTER_PACKING, require
from .formats import elf, pe
from .lazy import import_lock
from .ranges import Bytes, Range, split_into_chunks

ARCHIVE_SECTION, UNDO_SECTION = ".multidiff", ".multidiff.undo"
MANIFEST_SECTION, CODE_SECTION, DATA_SECTION = ".multidiff.plan", ".multidiff.text", ".multidiff.data"
WINDOWS_SECTIONS = {
    ARCHIVE_SECTION: ".mdiff",
    UNDO_SECTION: ".mdundo",
    MANIFEST_SECTION: ".mdplan",
    CODE_SECTION: ".mdtext",
    DATA_SECTION: ".mddata",
}
UNDO_HEADER = struct.Struct("<32sQ")
"""The SHA-256 of the bytes outside the containers, and the row count."""
UNDO_ROW = struct.Struct("<Qq")
"""A size and a source, which is an offset in the packed file, FROM_ZEROS or FROM_RECORD."""
FROM_ZEROS, FROM_RECORD = -1, -2
_DIGEST_SIZE = 32


class PackedFile(NamedTuple):
    size: int
    archive: Range
    record: Bytes
    """The undo record. It is empty if it was stripped or is in a store."""

    def read_host_parts(
        self, read: Callable[[Range], Bytes], byte_ranges: Sequence[Range]
    ) -> Iterator[tuple[int, Bytes]]:
        """Yield the original's bytes in `byte_ranges`, which are all outside its containers, each with its offset.

        If they are wrong, Malformed is raised, at the latest after the last one is yielded.
        """
        with import_lock:
            import hashlib
        record = self.record
        require(len(record) >= UNDO_HEADER.size, EDITED_AFTER_PACKING)
        count = UNDO_HEADER.unpack_from(record)[1]
        literal_offset = UNDO_HEADER.size + count * UNDO_ROW.size
        require(literal_offset <= len(record), EDITED_AFTER_PACKING)
        rows = list(UNDO_ROW.iter_unpack(record[UNDO_HEADER.size : literal_offset]))
        digest, pending = hashlib.sha256(), list(reversed(byte_ranges))
        for length, source in rows:
            require(pending and length <= pending[-1].size, EDITED_AFTER_PACKING)
            position, capacity = pending.pop()
            pending += [Range(position + length, capacity - length)] * (length < capacity)
            is_literal = source == FROM_RECORD
            start, end = (literal_offset, len(record)) if is_literal else (source, self.size)
            literal_offset += length * is_literal
            require(source == FROM_ZEROS or 0 <= start <= end - length, EDITED_AFTER_PACKING)
            for chunk in split_into_chunks(Range(start, length)):
                if source == FROM_ZEROS:
                    data: Bytes = bytes(chunk.size)
                else:
                    data = record[chunk.start : chunk.end] if is_literal else read(chunk)
                digest.update(data)
                yield position + chunk.start - start, data
        require(not pending and digest.digest() == get_host_digest(record), EDITED_AFTER_PACKING)


def get_host_digest(record: Bytes) -> bytes:
    return bytes(record[:_DIGEST_SIZE])


def parse_packed_file(data: memoryview) -> PackedFile | None:
    """Return None unless `data` is a packed file. A store and its members count as packed files."""
    image = elf.parse(data) or pe.parse(data)
    names = [WINDOWS_SECTIONS[name] if isinstance(image, pe.Pe) else name for name in (ARCHIVE_SECTION, UNDO_SECTION)]
    byte_ranges = {
        section.name: Range(section.offset, section.size)
        for section in reversed(image.sections if image else [])
        if section.size
    }
    if names[0] not in byte_ranges:
        return None
    record = byte_ranges.get(names[1], Range(0, 0))
    return PackedFile(len(data), byte_ranges[names[0]], bytes(data[record.start : record.end]))
