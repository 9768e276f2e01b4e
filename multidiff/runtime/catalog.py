"""Presents the index as named members, with their targets, parents and stored sizes."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .codec_table import CODEC_NAMES
from .containers.model import Compression, Container, ContainerKind, Entry, Pinning
from .errors import require
from .index import Index
from .lazy import lazy
from .schema import NONE, FileType
from .targets.names import get_natural_sort_key


class Member(NamedTuple):
    """A stored file or symlink, or one code object inside a stored file."""

    name: str
    target: str | None
    size: int
    parent: str | None
    """The name of a member in the parent of this member's block."""
    codecs: Mapping[str, int]
    """The bytes that each codec encodes. For a file with containers, only the bytes outside them count."""
    container: str | None = None
    """The name of the file that contains this member, or None if the member is a file."""
    link: str | None = None
    exact: bool = True
    """False for a file stored with `repack`, which is restored equivalent but not byte for byte."""


class MemberId(NamedTuple):
    """Identifies a member by its rows in the index: a file, or one entry of that file."""

    file: int
    entry: int = NONE


class Catalog:
    def __init__(self, index: Index) -> None:
        self.index = index

    @lazy
    def file_names(self) -> list[str]:
        return [self.index.strings[name] for name in self.index.files.name]

    @lazy
    def file_indexes(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.file_names)}

    @lazy
    def links(self) -> dict[str, str]:
        files, strings = self.index.files, self.index.strings
        return {
            strings[name]: strings[destination]
            for name, destination in zip(files.name, files.link, strict=True)
            if destination != NONE
        }

    @lazy
    def targets(self) -> tuple[str, ...]:
        files, entries = self.index.files.target, self.index.entries.target
        if hidden_files := self.index.hidden_files:
            files = [target for file, target in enumerate(files) if file not in hidden_files]
            entries = [
                target for file, target in zip(self.entry_files, entries, strict=True) if file not in hidden_files
            ]
        used_targets = {*files, *entries} - {NONE}
        return tuple(sorted({self.index.strings[target] for target in used_targets}, key=get_natural_sort_key))

    @lazy
    def entry_files(self) -> list[int]:
        files = self.index.containers.file
        return [files[container] for container in self.index.entries.container]

    @lazy
    def entry_names(self) -> list[str]:
        return self.index.entry_names

    @lazy
    def entry_indexes(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.entry_names)}

    def get_name(self, member_id: MemberId) -> str:
        return self.file_names[member_id.file] if member_id.entry == NONE else self.entry_names[member_id.entry]

    def get_target(self, member_id: MemberId) -> str | None:
        index = self.index
        return index.get_string(
            index.files.target[member_id.file] if member_id.entry == NONE else index.entries.target[member_id.entry]
        )

    def get_blob(self, member_id: MemberId) -> int:
        return (
            self.index.files.blob[member_id.file]
            if member_id.entry == NONE
            else self.index.entries.blob[member_id.entry]
        )

    def _get_family(self, member_id: MemberId) -> int:
        return (
            self.index.files.family[member_id.file]
            if member_id.entry == NONE
            else self.index.entries.family[member_id.entry]
        )

    def get_file_type(self, file: int) -> FileType:
        return FileType(self.index.files.type[file])

    def get_entries(self, file: int) -> range:
        containers = self.index.get_rows("containers", file)
        if not containers:
            return range(0)
        return range(
            self.index.get_rows("entries", containers[0]).start, self.index.get_rows("entries", containers[-1]).stop
        )

    @lazy
    def unthinnable_entries(self) -> set[int]:
        """The entries that their file keeps regardless of the selection."""
        pinned_containers = (row for row, pinned in enumerate(self.index.containers.pinned) if pinned == Pinning.WHOLE)
        return {entry for row in pinned_containers for entry in self.index.get_rows("entries", row)}

    def is_repacked(self, file: int) -> bool:
        return any(map(self.lacks_recipe, self.get_entries(file)))

    def lacks_recipe(self, entry: int) -> bool:
        """Return whether `repack` decompressed `entry`, so that the vendor's bytes cannot be reproduced."""
        return bool(self.index.entries.opened[entry]) and self.index.entries.recipe[entry] == NONE

    def list_recipes(self, container: int) -> dict[int, int]:
        """Map the entries with a recipe to its content size. The first entry represents a bundle or a shared slot."""
        rows, entries = self.index.entries, self.index.get_rows("entries", container)
        if self.index.containers.kind[container] == ContainerKind.COMPRESSED_BUNDLE:
            return {
                entry: self.index.containers.inner_size[container]
                for entry in entries[:1]
                if rows.recipe[entry] != NONE
            }
        if all(rows.recipe[entry] == NONE for entry in entries):
            return {}
        slot_sizes = {entries[slot.entry_indexes.start]: slot.size for slot in self.get_container(container).slots}
        return {entry: size for entry, size in slot_sizes.items() if rows.recipe[entry] != NONE}

    def get_container(self, row: int) -> Container:
        index, rows = self.index, self.index.containers
        return Container(
            ContainerKind(rows.kind[row]),
            rows.offset[row],
            rows.size[row],
            rows.inner_size[row],
            [self.get_entry(entry) for entry in index.get_rows("entries", row)],
            rows.image[row],
            Pinning(rows.pinned[row]),
        )

    def get_entry(self, row: int) -> Entry:
        index, rows = self.index, self.index.entries
        return Entry(
            rows.position[row],
            rows.stored_size[row],
            rows.size[row],
            index.get_string(rows.target[row]),
            index.strings[rows.suffix[row]],
            Compression(rows.compression[row]),
        )

    @lazy
    def member_ids(self) -> list[MemberId]:
        files = [file for file, file_type in enumerate(self.index.files.type) if file_type != FileType.DIRECTORY]
        member_ids = [*map(MemberId, files), *map(MemberId, self.entry_files, range(len(self.entry_files)))]
        return sorted(member_id for member_id in member_ids if member_id.file not in self.index.hidden_files)

    def find_dependent_members(self, blocks: Collection[int]) -> list[MemberId]:
        """Return the members that cannot be rebuilt without `blocks`."""
        index, containers = self.index, self.index.containers
        blobs = {blob for blob, block in zip(index.pieces.blob, index.pieces.block, strict=True) if block in blocks}
        entries = [entry for entry, blob in enumerate(index.entries.blob) if blob in blobs]
        files = {self.entry_files[entry] for entry in entries}
        files.update(file for file, blob in enumerate(index.files.blob) if blob in blobs)
        files.update(self.entry_files[entry] for entry, recipe in enumerate(index.entries.recipe) if recipe in blobs)
        files.update(
            file
            for file, metadata_blob in zip(containers.file, containers.shell, strict=True)
            if metadata_blob in blobs
        )
        return sorted([*map(MemberId, files), *(MemberId(self.entry_files[entry], entry) for entry in entries)])

    def check_blob_sizes(self) -> None:
        """Raise Malformed unless the blobs of every container have the sizes that its layout requires."""
        index, rows = self.index, self.index.entries
        for row, metadata_blob in enumerate(index.containers.shell):
            container, entries = self.get_container(row), index.get_rows("entries", row)
            if container.kind == ContainerKind.COMPRESSED_BUNDLE and not any(rows.opened[entry] for entry in entries):
                require(
                    index.blob_sizes[metadata_blob] == container.size,
                    f"container {row}: a blob's size differs from its layout",
                )
                continue
            is_metadata_size_valid = index.blob_sizes[metadata_blob] >= sum(
                gap.size for gap in container.metadata_ranges
            )
            sizes = {entry: rows.size[entry] if rows.opened[entry] else rows.stored_size[entry] for entry in entries}
            are_entry_sizes_valid = all(index.blob_sizes[rows.blob[entry]] == size for entry, size in sizes.items())
            require(
                is_metadata_size_valid and are_entry_sizes_valid,
                f"container {row}: a blob's size differs from its layout",
            )

    @lazy
    def members(self) -> tuple[Member, ...]:
        index = self.index
        codecs: dict[int, dict[str, int]] = defaultdict(dict)
        for blob, codec, size in zip(index.usage.blob, index.usage.codec, index.usage.size, strict=True):
            codecs[blob][CODEC_NAMES[codec] if codec < len(CODEC_NAMES) else str(codec)] = size
        repacked = {file for entry, file in enumerate(self.entry_files) if self.lacks_recipe(entry)}
        repacked.update(file for file, wheel in index.wheels.items() if not wheel.is_exact)
        parents = self._find_parent_names()
        return tuple(
            Member(
                self.get_name(member_id),
                self.get_target(member_id),
                int(
                    index.file_sizes[member_id.file] if member_id.entry == NONE else index.entries.size[member_id.entry]
                ),
                parents.get(member_id),
                dict(codecs[self.get_blob(member_id)]),
                container=None if member_id.entry == NONE else self.file_names[member_id.file],
                link=self.links.get(self.get_name(member_id)),
                exact=member_id.entry != NONE or member_id.file not in repacked,
            )
            for member_id in self.member_ids
        )

    def _find_parent_names(self) -> dict[MemberId, str]:
        blocks_by_blob: dict[int, list[int]] = defaultdict(list)
        for blob, block in zip(self.index.pieces.blob, self.index.pieces.block, strict=True):
            blocks_by_blob[blob].append(block)
        rows = {
            member_id: (blocks_by_blob[self.get_blob(member_id)], self._get_family(member_id))
            for member_id in self.member_ids
        }
        members_by_block: dict[tuple[int, int | None], MemberId] = {}
        for member_id, (blocks, family) in rows.items():
            for block in blocks:
                members_by_block.setdefault((block, family), member_id)
                members_by_block.setdefault((block, None), member_id)
        parents = {}
        for member_id, (blocks, family) in rows.items():
            parent = self.index.blocks.parent[blocks[0]] if blocks else NONE
            if parent_member := members_by_block.get((parent, family)) or members_by_block.get((parent, None)):
                parents[member_id] = self.get_name(parent_member)
        return parents

    @lazy
    def costs(self) -> dict[str | None, int]:
        """The stored bytes of each target's blocks. The key None counts the blocks that have no target."""
        costs: dict[str | None, int] = dict.fromkeys([*self.targets, None], 0)
        for block, size in self.index.block_costs.items():
            target = self.index.get_string(self.index.blocks.target[block])
            costs[target] = costs.get(target, 0) + size
        return costs
