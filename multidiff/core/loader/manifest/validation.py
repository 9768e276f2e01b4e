"""Bounds-checks a manifest that a tool reads from a file, whatever its checksums say.

No stub contains this module, because loading a file runs its code anyway. Fields that only a load uses are not checked.
"""

from multidiff.core.archive.opening import close_archive, open_archive
from multidiff.core.language import U16, U32, helper, kernel
from multidiff.core.language.primitives import attempt, fail, load, local, size_of
from multidiff.core.loader.manifest.integrity import CHECKSUM_MISMATCH, has_valid_header, has_valid_tables
from multidiff.core.loader.manifest.layout import (
    BUNDLE,
    COMPRESSED_BUNDLE,
    FATBIN,
    OPAQUE,
    ContainerRow,
    DeviceRow,
    EntryRow,
    LibraryRow,
    Manifest,
    TableRange,
    get_bytes,
    get_entries,
    get_rows,
)
from multidiff.core.storage.index import ArchiveIndex, get_blob_size
from multidiff.core.storage.source import ArchiveSource
from multidiff.core.support.failures import require
from multidiff.runtime.containers import bundle
from multidiff.runtime.containers.model import Predictor
from multidiff.runtime.limits import MAX_FILE_SIZE
from multidiff.runtime.schema import NONE

_SHORT_HEADER = "manifest: header size {} is too small"
# The loader writes sizes into the first 24 bytes of a header. Only a compressed bundle of version 1 has a shorter one.
_MIN_HEADER_SIZE, _VERSION_1_HEADER_SIZE, _VERSION_OFFSET = 24, 20, 4


@kernel
def check_manifest(manifest: Manifest, size_before: int, size_after: int) -> None:
    """The file has `size_before` bytes before `manifest`, and `size_after` bytes from its start."""
    require(
        has_valid_header(manifest) and _is_in_bounds(manifest.tables, 1, size_after) and has_valid_tables(manifest),
        CHECKSUM_MISMATCH,
    )
    start, size = manifest.archive.start, manifest.archive.count
    is_in_file = -size_before <= start <= size_after and 0 <= size <= size_after - start
    require(is_in_file, "manifest: the archive of {} bytes at offset {} is outside the file", size, start)
    _check_tables(manifest, size_after)
    source = local(ArchiveSource)
    source.memory, source.size = get_bytes(manifest, manifest.archive), size
    archive = open_archive(source, 0)
    failure = attempt(_check_blobs, manifest, archive.index)
    close_archive(archive)
    fail(failure)


@helper
def _is_in_bounds(table: TableRange, row_size: int, size: int) -> bool:
    return 0 <= table.start <= size and 0 <= table.count <= (size - table.start) // row_size


@helper
def _check_table(table: TableRange, row_size: int, size: int) -> None:
    is_in_bounds = _is_in_bounds(table, row_size, size)
    require(is_in_bounds, "manifest: {} rows at offset {} are out of bounds", table.count, table.start)


@helper
def _check_tables(manifest: Manifest, size: int) -> None:
    _check_table(manifest.block_checksums, size_of(U32), size)
    _check_table(manifest.libraries, size_of(LibraryRow), size)
    _check_table(manifest.containers, size_of(ContainerRow), size)
    _check_table(manifest.entries, size_of(EntryRow), size)
    _check_table(manifest.devices, size_of(DeviceRow), size)
    container_count, entry_count = 0, 0
    for library in get_rows(manifest, LibraryRow, manifest.libraries):
        _check_table(library.name, 1, size)
        for first in library.groups:
            is_ordered = container_count <= first <= manifest.containers.count
            require(is_ordered, "manifest: a group starts at container {} after {}", first, container_count)
            container_count = first
    for container in get_rows(manifest, ContainerRow, manifest.containers):
        first, count = container.first_entry, container.entry_count
        is_next = first == entry_count and 0 <= count <= manifest.entries.count - entry_count
        require(is_next, "manifest: a container has {} entries from the unexpected index {}", count, first)
        entry_count += count
        _check_container(manifest, container, size)
    total_count = manifest.entries.count
    require(entry_count == total_count, "manifest: the containers use {} of {} entries", entry_count, total_count)


@helper
def _check_container(manifest: Manifest, container: ContainerRow, size: int) -> None:
    form, alignment = container.form, container.alignment
    require(form in (FATBIN, BUNDLE, COMPRESSED_BUNDLE, OPAQUE), "manifest: container format {} is unknown", form)
    is_power_of_two = alignment > 0 and not alignment & (alignment - 1)
    require(is_power_of_two and alignment <= bundle.ALIGNMENT, "manifest: alignment {} is invalid", alignment)
    max_offset = size - (container.entry_count + 7) // 8 * manifest.devices.count
    require(0 <= container.family <= max_offset, "manifest: selection offset {} is out of bounds", container.family)
    _check_table(container.header, 1, size)
    header = get_bytes(manifest, container.header)
    is_version_1 = len(header) == _VERSION_1_HEADER_SIZE and load(U16, header, _VERSION_OFFSET) == 1
    require(form != COMPRESSED_BUNDLE or is_version_1 or len(header) >= _MIN_HEADER_SIZE, _SHORT_HEADER, len(header))
    for entry in get_entries(manifest, container):
        _check_table(entry.header, 1, size)
        if entry.predictor != NONE:
            is_known = entry.predictor in (Predictor.ZSTD_3, Predictor.LZ4_TABLES)
            require(is_known, "manifest: predictor {} is unknown", entry.predictor)
            require(entry.header.count >= _MIN_HEADER_SIZE, _SHORT_HEADER, entry.header.count)


@helper
def _check_blobs(manifest: Manifest, index: ArchiveIndex) -> None:
    """The loader writes padding out, so its total is limited to the size of the original files."""
    padding_budget, total_size = 0, 0
    for size in index.file_sizes:
        padding_budget = min(padding_budget + size, MAX_FILE_SIZE)
    for entry in get_rows(manifest, EntryRow, manifest.entries):
        has_blob = NONE <= entry.blob < len(index.blob_sizes) and entry.size == get_blob_size(index, entry.blob)
        require(has_blob, "manifest: the archive has no blob {} of size {}", entry.blob, entry.size)
        total_size += entry.size
        require(total_size <= MAX_FILE_SIZE, "manifest: code size {} exceeds {}", total_size, MAX_FILE_SIZE)
        if entry.predictor == NONE:
            is_valid = entry.size <= entry.padded_size <= entry.size + padding_budget
            require(is_valid, "manifest: padded size {} is invalid for size {}", entry.padded_size, entry.size)
            padding_budget -= entry.padded_size - entry.size
