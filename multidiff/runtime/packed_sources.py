"""Locates a packed file's archive and host code, which are in one file, or in a store and its member."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import packed, stores
from .errors import HOST_LIBRARY_MISSING, InputError, Malformed, escape_text, require
from .files.names import check_names, name_to_path
from .ranges import Bytes, Range
from .sources import ByteSource

_MAX_STORE_DEPTH = 1 << 11


class PackedSource(NamedTuple):
    named_file: ByteSource
    holder: ByteSource
    """The file that holds the archive. If it is not `named_file`, the caller must close it too."""
    archive: Range
    records: Sequence[Bytes]
    """The undo record of each file that is read."""
    store: stores.Store | None = None
    file_index: int | None = None
    """For a member, the index of its file in the store's archive. The other files are not read."""
    root: str | None = None
    """For a store, the directory that its members' names are relative to."""

    @property
    def is_store(self) -> bool:
        return self.store is not None and self.file_index is None

    @property
    def digest(self) -> bytes:
        """Identifies the host code, which the archive lacks."""
        suffix = b"" if self.file_index is None else str(self.file_index).encode()
        return b"".join(packed.get_host_digest(record) for record in self.records) + suffix

    def check_count(self, file_count: int) -> None:
        expected = len(self.store.records) if self.store else 1
        require(file_count == expected, f"its archive has {file_count} files instead of {expected}")

    def get_packed_file(self, file: int, host: ByteSource) -> packed.PackedFile:
        return packed.PackedFile(host.size, self.archive, self.records[file])

    @contextmanager
    def open_host(self, file: int, name: str) -> Iterator[ByteSource]:
        """Raises Malformed."""
        if not self.store or not self.is_store:
            yield self.named_file
            return
        check_names([name], [])
        path = self.root and os.path.join(self.root, name_to_path(name))
        if not path or not os.path.isfile(path):
            raise Malformed(HOST_LIBRARY_MISSING)
        with ByteSource(path) as member:
            require(stores.read_membership(member.map_contents()) == (self.store.key, file), HOST_LIBRARY_MISSING)
            yield member


def open_packed(named_file: ByteSource, store_path: str | None = None) -> PackedSource | None:
    """Raises Malformed, or InputError if a member's store is missing."""
    data = named_file.map_contents()
    packed_file = packed.parse_packed_file(data)
    if not packed_file:
        return None
    if membership := stores.read_membership(data):
        return _open_member(named_file, membership, store_path)
    if store := stores.read_store(data):
        parents = [os.pardir] * min(store.depth, _MAX_STORE_DEPTH)
        root = named_file.path and os.path.realpath(os.path.join(os.path.dirname(named_file.path), *parents))
        return PackedSource(named_file, named_file, packed_file.archive, store.records, store, root=root)
    return PackedSource(named_file, named_file, packed_file.archive, [packed_file.record])


def _open_member(named_file: ByteSource, membership: stores.Membership, store_path: str | None) -> PackedSource:
    data, (key, file_index) = named_file.map_contents(), membership
    candidates = (
        [store_path]
        if store_path
        else stores.list_store_candidates(named_file.path, data, key)
        if named_file.path
        else []
    )
    problem = "is missing" if named_file.path else "can be found only from the library's path"
    for candidate in filter(os.path.isfile, candidates):
        holder = ByteSource(candidate)
        with suppress(Malformed):
            store, packed_file = (
                stores.read_store(holder.map_contents()),
                packed.parse_packed_file(holder.map_contents()),
            )
            if store and packed_file and store.key == key and file_index < len(store.records):
                return PackedSource(
                    named_file, holder, packed_file.archive, [store.records[file_index]], store, file_index
                )
        holder.close()
        problem = f"is damaged, or another file, at {holder.label}"
    raise InputError(
        f"{named_file.label}: its GPU code is in {escape_text(stores.find_needed_name(data, key))}, which {problem}"
    )
