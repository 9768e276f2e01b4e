"""The archive's index, which the core has validated: the stored files and the locations of their bytes.

Columns are fetched on first use and stay as lists, so that opening an archive creates no object per member.
"""

import bisect
import weakref
from collections.abc import Mapping, Set

from . import kernels
from .lazy import lazy
from .schema import NONE, TABLES
from .wheels.stored_wheel import StoredWheel

_COLUMN_INDEXES = {
    name: row_index
    for row_index, name in enumerate((table, column.name) for table in TABLES for column in TABLES[table])
}


class ArchiveHandle:
    """Frees the core's archive when the last reference is dropped, so that `close` is safe while threads read."""

    def __init__(self, address: kernels.ArchivePointer) -> None:
        self.address = address
        # Nothing is freed at interpreter exit, when ctypes can no longer look up a kernel on Windows.
        weakref.finalize(self, kernels.free_archive, address).atexit = False


def _split_strings(data: memoryview) -> list[str]:
    return str(data, "utf-8", "surrogateescape").split("\0")[:-1]


class Table:
    def __init__(self, name: str, archive: ArchiveHandle) -> None:
        self._name, self._archive = name, archive

    def __getattr__(self, column: str) -> list[int]:
        if (self._name, column) not in _COLUMN_INDEXES:
            raise AttributeError(column)
        values = self.__dict__[column] = kernels.get_index_column(
            self._archive.address, _COLUMN_INDEXES[self._name, column]
        )
        return values

    @property
    def first_column(self) -> list[int]:
        return getattr(self, TABLES[self._name][0].name)

    def __len__(self) -> int:
        return len(self.first_column)


class Index:
    """Exposes each table of the schema as an attribute."""

    def __init__(self, archive: ArchiveHandle) -> None:
        self._archive = archive
        self.first_rows: Mapping[str, int] = {}
        """For a view of part of an archive, the first row of each table in the full index."""
        self.wheels: Mapping[int, StoredWheel] = {}
        """For a view that presents wheels as files, the wheel that each such row stands for."""
        self.hidden_files: Set[int] = frozenset()
        """For such a view, the rows of the wheels' members."""
        self.__dict__.update({name: Table(name, archive) for name in TABLES})

    def __getattr__(self, table: str) -> Table:
        raise AttributeError(table)

    @lazy
    def strings(self) -> list[str]:
        return _split_strings(kernels.get_index_strings(self._archive.address))

    @lazy
    def entry_names(self) -> list[str]:
        return _split_strings(kernels.get_entry_names(self._archive.address)) if self.entries else []

    def get_string(self, string: int) -> str | None:
        return None if string == NONE else self.strings[string]

    @lazy
    def blob_sizes(self) -> list[int]:
        """The size of each blob, followed by a zero, so that the index NONE yields the size of the empty blob."""
        return [*kernels.get_blob_sizes(self._archive.address), 0]

    @lazy
    def file_sizes(self) -> list[int]:
        return kernels.get_file_sizes(self._archive.address)

    @property
    def block_costs(self) -> Mapping[int, int]:
        """The blocks that hold this index's files, each with the stored bytes attributed to those files."""
        return dict(enumerate(self.blocks.stored_size))

    def get_rows(self, table: str, owner: int) -> range:
        """Return the rows of `table` whose first column is `owner`, such as the entries of a container."""
        owners = getattr(self, table).first_column
        return range(bisect.bisect_left(owners, owner), bisect.bisect_right(owners, owner))


class _TableSlice(Table):
    """A range of a table's rows, with owners renumbered from `first_owner`."""

    def __init__(self, source: Table, rows: range, first_owner: int = 0) -> None:
        super().__init__(source._name, source._archive)
        self._source, self._rows, self._first_owner = source, rows, first_owner

    def __getattr__(self, column: str) -> list[int]:
        values = getattr(self._source, column)[self._rows.start : self._rows.stop]
        if column == TABLES[self._name][0].name:
            values = [owner - self._first_owner for owner in values]
        self.__dict__[column] = values
        return values


class SingleFileIndex(Index):
    """A view with `file` as the only file, named without its directory. Blobs and blocks keep their indexes."""

    def __init__(self, source: Index, file: int) -> None:
        super().__init__(source._archive)
        containers, owners = source.get_rows("containers", file), source.entries.container
        entries = range(*(bisect.bisect_left(owners, row_index) for row_index in (containers.start, containers.stop)))
        self.first_rows = {"files": file, "containers": containers.start, "entries": entries.start}
        strings, name = list(source.strings), source.files.name[file]
        prefix_length = strings[name].rfind("/") + 1
        strings[name] = strings[name][prefix_length:]
        self.__dict__.update(
            files=_TableSlice(source.files, range(file, file + 1)),
            containers=_TableSlice(source.containers, containers, file),
            entries=_TableSlice(source.entries, entries, containers.start),
            needs=_TableSlice(source.needs, range(0)),
            strings=strings,
            entry_names=[entry_name[prefix_length:] for entry_name in source.entry_names[entries.start : entries.stop]],
            file_sizes=source.file_sizes[file : file + 1],
        )

    @property
    def block_costs(self) -> Mapping[int, int]:
        blobs = {*self.files.blob, *self.containers.shell, *self.entries.blob, *self.entries.recipe}
        sizes: dict[int, int] = {}
        for piece in (row for blob in blobs for row in self.get_rows("pieces", blob)):
            sizes[self.pieces.block[piece]] = sizes.get(self.pieces.block[piece], 0) + self.pieces.size[piece]
        return {
            block: self.blocks.stored_size[block] * size // self.blocks.size[block]
            for block, size in sorted(sizes.items())
        }
