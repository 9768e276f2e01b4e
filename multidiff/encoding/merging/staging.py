"""Writes an archive's files to a scratch directory as inputs for the encoder.

Vendor-compressed code that the archive stores decompressed is not recompressed, since the encoder would only decompress
it again. Its range in the staged file is left as a hole, and its content and recipe go to the spool.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from multidiff.encoding.archives import schedule_blob_writes, write_all_blocks
from multidiff.encoding.scan.decompression import DecompressedPayload
from multidiff.runtime.block_writer import BlockFileWriter
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.containers.compressed_bundle import read_header
from multidiff.runtime.containers.model import Container, ContainerKind, ContainerMetadata
from multidiff.runtime.errors import attach_error_path, require
from multidiff.runtime.files.names import check_names
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.ranges import Range, write_at
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE, FileType


@dataclass(eq=False)
class StagedFile:
    reader: Reader
    file_index: int
    """The file's row in the index of `reader`."""
    name: str
    path: Path
    type: FileType
    mode: int
    link: str | None
    label: str | None
    relative_name: str = ""
    containers: Sequence[Container] | None = None
    """Set only if the file has holes, because a scan would not find the containers in them."""
    holes: dict[Range, DecompressedPayload] = field(default_factory=dict)


def stage_archive_files(reader: Reader, directory: Path, spool: Spool, threads: int) -> list[StagedFile]:
    """Stage the files of `reader`. They are named by index in `directory`, so stored names, links and modes have no
    effect there.
    """
    directory.mkdir()
    with reader.report_damage():
        return _Stager(reader, directory, spool).stage_files(threads)


class _Stager:
    def __init__(self, reader: Reader, directory: Path, spool: Spool) -> None:
        self._reader, self._index, self._catalog = reader, reader.index, Catalog(reader.index)
        self._directory, self._spool, self._block_writer = directory, spool, BlockFileWriter(reader)
        self._blob_ranges: dict[int, Range] = {}
        self._decompressed_containers: list[tuple[StagedFile, int, Range | None]] = []
        """The decompressed containers, each with the spool range of its inner bundle if it has one."""

    def stage_files(self, threads: int) -> list[StagedFile]:
        files = [self._describe_file(file_index, name) for file_index, name in enumerate(self._catalog.file_names)]
        check_tree(files)
        self._catalog.check_blob_sizes()
        _assign_relative_names(files)
        for file in files:
            self._plan_file(file)
        write_all_blocks(self._block_writer, self._reader, threads)
        for container in self._decompressed_containers:
            self._write_container_metadata(*container)
        return files

    def _describe_file(self, file_index: int, name: str) -> StagedFile:
        index, rows, path = self._index, self._index.files, self._directory / str(file_index)
        link, label = index.get_string(rows.link[file_index]), index.get_string(rows.label[file_index])
        return StagedFile(
            self._reader, file_index, name, path, FileType(rows.type[file_index]), rows.mode[file_index], link, label
        )

    def _plan_file(self, file: StagedFile) -> None:
        index, container_indexes = self._index, self._index.get_rows("containers", file.file_index)
        with attach_error_path(file.path), file.path.open("xb") as staged_file:
            staged_file.truncate(index.file_sizes[file.file_index])
        is_decompressed = bytes(
            any(index.entries.opened[entry_row] for entry_row in index.get_rows("entries", row_index))
            for row_index in container_indexes
        )
        self._block_writer.add_copies(file.path, self._reader.plan_file_copies(file.file_index, is_decompressed))
        if any(is_decompressed):
            file.containers = [self._get_container(container_index) for container_index in container_indexes]
        for container_index in (
            container_index
            for container_index, needs_planning in zip(container_indexes, is_decompressed, strict=True)
            if needs_planning
        ):
            self._plan_container(file, container_index)

    def _get_container(self, container_index: int) -> Container:
        container, families = self._catalog.get_container(container_index), self._index.entries.family
        rows = zip(container.entries, self._index.get_rows("entries", container_index), strict=True)
        return container._replace(entries=[entry._replace(group=families[row]) for entry, row in rows])

    def _plan_container(self, file: StagedFile, container_index: int) -> None:
        containers, rows = self._index.containers, self._index.entries
        is_bundle = containers.kind[container_index] == ContainerKind.COMPRESSED_BUNDLE
        inner_range = self._spool.reserve(containers.inner_size[container_index]) if is_bundle else None
        self._spool_blob(containers.shell[container_index])
        self._decompressed_containers.append((file, container_index, inner_range))
        entries = self._index.get_rows("entries", container_index)
        shared_slots = {
            entries[row_index]: slot
            for slot in self._catalog.get_container(container_index).slots
            for row_index in slot.entry_indexes
            if slot.is_shared
        }
        for row in entries:
            byte_range = Range(containers.offset[container_index] + rows.position[row], rows.stored_size[row])
            if inner_range:
                self._block_writer.add_copies(
                    self._spool, self._reader.plan_blob_copies(rows.blob[row], inner_range.start + rows.position[row])
                )
                self._spool_blob(rows.recipe[row])
            elif rows.opened[row] and (slot := shared_slots.get(row)):
                if byte_range not in file.holes:
                    file.holes[byte_range] = self._describe_payload(self._spool.reserve(slot.size), row)
                start = (
                    file.holes[byte_range].content.start
                    + slot.code_ranges[row - entries[slot.entry_indexes.start]].start
                )
                self._block_writer.add_copies(self._spool, self._reader.plan_blob_copies(rows.blob[row], start))
            elif rows.opened[row]:
                file.holes[byte_range] = self._describe_payload(self._spool_blob(rows.blob[row]), row)
            else:
                self._block_writer.add_copies(
                    file.path, self._reader.plan_blob_copies(rows.blob[row], byte_range.start)
                )

    def _spool_blob(self, blob: int) -> Range:
        if blob not in self._blob_ranges:
            self._blob_ranges |= schedule_blob_writes(self._block_writer, self._reader, [blob], self._spool)
        return self._blob_ranges[blob]

    def _describe_payload(self, content: Range, entry: int) -> DecompressedPayload:
        recipe, is_slow = self._index.entries.recipe[entry], bool(self._index.entries.slow[entry])
        return DecompressedPayload(content, None if recipe == NONE else self._spool_blob(recipe), is_slow)

    def _write_container_metadata(self, file: StagedFile, container_index: int, inner_range: Range | None) -> None:
        container = self._catalog.get_container(container_index)
        metadata = ContainerMetadata(
            container, self._spool.read(self._blob_ranges[self._index.containers.shell[container_index]])
        )
        with attach_error_path(file.path), file.path.open("r+b", buffering=0) as staged_file:
            descriptor, start = (
                (self._spool.descriptor, inner_range.start) if inner_range else (staged_file.fileno(), container.offset)
            )
            for metadata_range in container.metadata_ranges:
                write_at(
                    descriptor, start + metadata_range.start, metadata.read(metadata_range.start, metadata_range.end)
                )
            if inner_range:
                header = metadata.trailer
                require(
                    read_header(header).size == len(header) <= container.size,
                    "the compressed bundle's header size does not match its stored metadata",
                )
                write_at(staged_file.fileno(), container.offset, header)
                body = Range(container.offset + len(header), container.size - len(header))
                file.holes[body] = self._describe_payload(
                    inner_range, self._index.get_rows("entries", container_index)[0]
                )


def check_tree(files: Sequence[StagedFile]) -> None:
    """Raise Malformed unless the names of `files` form a valid directory tree."""
    directories = [file.name for file in files if file.type == FileType.DIRECTORY]
    check_names([file.name for file in files if file.type != FileType.DIRECTORY], directories)


def _assign_relative_names(files: Sequence[StagedFile]) -> None:
    """Set `relative_name`. A file's original input is its outermost stored ancestor directory with the same label."""
    labels = {file.name: file.label for file in files if file.type == FileType.DIRECTORY}
    for file in files:
        input_name = file.name
        while (parent_name := input_name.rpartition("/")[0]) in labels and labels[parent_name] == file.label:
            input_name = parent_name
        file.relative_name = file.name[len(input_name) + 1 :]
