"""The in-memory index, which has a span of 64-bit words for each column of `runtime/schema.py`."""

from typing import TYPE_CHECKING, Any

from multidiff.core.language import Bytes, Span, Struct, Words, helper
from multidiff.core.support.sorting import count_below
from multidiff.runtime import schema


def _define_struct(name: str, fields: dict[str, Any]) -> Any:
    return type(name, (Struct,), {"__annotations__": fields, "__module__": __name__})


if TYPE_CHECKING:

    class _Table(Struct):
        def __getattr__(self, column: str) -> Words: ...

    class IndexColumns(Struct):
        def __getattr__(self, table: str) -> _Table: ...

else:
    IndexColumns = _define_struct(
        "IndexColumns",
        {
            table: _define_struct(table, {column.name: Words for column in columns})
            for table, columns in schema.TABLES.items()
        },
    )


class ArchiveIndex(IndexColumns):
    """The struct begins with the spans of all columns in schema order, so they can also be accessed as one array."""

    text: Bytes
    strings: Span[Bytes]
    """Slices of `text`, each of which is followed by a NUL."""
    piece_starts: Words
    """The offset of each piece in its blob."""
    blob_sizes: Words
    file_sizes: Words
    block_offsets: Words
    """The offset of each block's stored bytes from the first block, followed by their total size."""


@helper
def get_row_range(owners: Words, owner: int) -> tuple[int, int]:
    """Return the half-open range of rows in the sorted column `owners` that equal `owner`."""
    return count_below(owners, owner), count_below(owners, owner + 1)


@helper
def get_blob_size(index: ArchiveIndex, blob: int) -> int:
    return 0 if blob == schema.NONE else index.blob_sizes[blob]


@helper
def get_slot_range(index: ArchiveIndex, entry: int) -> tuple[int, int]:
    """Return the half-open range of entries that were compressed together with `entry`."""
    entries, first, end = index.entries, entry, entry + 1
    while first > 0 and shares_slot(index, first):
        first -= 1
    while end < len(entries.container) and shares_slot(index, end):
        end += 1
    return first, end


@helper
def shares_slot(index: ArchiveIndex, entry: int) -> bool:
    """Return whether `entry` was compressed together with the preceding entry."""
    entries = index.entries
    is_same_container = entries.container[entry - 1] == entries.container[entry]
    return (
        is_same_container and entries.compression[entry] != 0 and entries.position[entry - 1] == entries.position[entry]
    )


@helper
def sum_entry_sizes(index: ArchiveIndex, first: int, end: int) -> int:
    """Return the total decompressed size of the entries in the half-open range from `first` to `end`."""
    size = 0
    for entry in range(first, end):
        size += index.entries.size[entry]
    return size
