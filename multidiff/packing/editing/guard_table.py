"""Reads and extends the table of valid indirect call targets of a PE file that uses Control Flow Guard.

Windows terminates a process that calls any other address of such a file through a pointer. The format is described at
https://learn.microsoft.com/en-us/windows/win32/secbp/pe-metadata.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from multidiff.runtime.errors import require
from multidiff.runtime.formats import pe
from multidiff.runtime.hosts.linked import Patch
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.ranges import Range

_GUARD_CF = 0x4000
"""A flag in the optional header."""
_FIELDS_OFFSET, _FIELDS = 128, struct.Struct("<QQI")
"""GuardCFFunctionTable, GuardCFFunctionCount and GuardFlags, in the load configuration."""
_LOCATION = struct.Struct("<QQ")
"""The first two of those fields."""
_TABLE_PRESENT, _METADATA_SIZE_SHIFT = 0x400, 28
_ADDRESS_SIZE = 4


class GuardTable(NamedTuple):
    location_fields: Range
    """The addresses of the fields that hold the table's address and row count."""
    row_size: int
    rows: bytes
    """Each row is an address, followed by optional flags. The rows are sorted by address."""

    def list_targets(self) -> list[int]:
        starts = range(0, len(self.rows), self.row_size)
        return [int.from_bytes(self.rows[start : start + _ADDRESS_SIZE], "little") for start in starts]

    def add_targets(self, addresses: Iterable[int]) -> "GuardTable":
        """Return a table with rows for `addresses`, which must exceed all of its own. The new rows have no flags."""
        new_rows = b"".join(address.to_bytes(self.row_size, "little") for address in sorted(addresses))
        return self._replace(rows=self.rows + new_rows)

    def create_patches(self, file: LinkedPe, address: int) -> Iterator[Patch]:
        """Yield the patch that makes `file` use a copy of this table at `address`."""
        position = file.get_file_offset(self.location_fields.start)
        assert position is not None
        yield position, _LOCATION.pack(file.image.options.base + address, len(self.rows) // self.row_size)


def read_guard_table(file: LinkedPe) -> GuardTable | None:
    """Return None if `file` does not use Control Flow Guard. Raises Malformed if its table cannot be extended."""
    image = file.image
    if not image.options.flags & _GUARD_CF:
        return None
    config = image.directories[pe.LOAD_CONFIG].start
    config_size, slot = config and image.read_integer(config, 4), config + _FIELDS_OFFSET
    fields = image.read_bytes(slot, min(_FIELDS.size, max(config_size - _FIELDS_OFFSET, 0)))
    pointer, row_count, flags = _FIELDS.unpack(fields) if len(fields) == _FIELDS.size else (0, 0, 0)
    has_table = flags & _TABLE_PRESENT and row_count and file.is_relocated(slot)
    require(has_table, "it uses Control Flow Guard, but its load configuration has no table of call targets")
    row_size = _ADDRESS_SIZE + (flags >> _METADATA_SIZE_SHIFT)
    rows = bytes(image.read_bytes(pointer - image.options.base, row_count * row_size))
    table = GuardTable(Range(slot, _LOCATION.size), row_size, rows)
    require(len(rows) == row_count * row_size, f"its Control Flow Guard table of {row_count} rows is truncated")
    targets = table.list_targets()
    is_valid = targets == sorted(targets) and file.get_file_offset(targets[-1]) is not None
    require(is_valid, f"its Control Flow Guard table is unsorted, or its last target {targets[-1]:#x} is invalid")
    return table
