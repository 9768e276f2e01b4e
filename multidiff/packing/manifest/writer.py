"""Serializes the manifest that `core/loader/manifest/layout.py` defines."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from multidiff.core.cache.entry_layout import CachedContainerRow, CacheEntryHeader
from multidiff.core.language import U32, get_dtype
from multidiff.core.loader import offline
from multidiff.core.loader.library import get_state_size
from multidiff.core.loader.manifest import layout
from multidiff.core.loader.manifest.layout import (
    BindingRow,
    ContainerRow,
    DeviceRow,
    EntryRow,
    LibraryDescriptor,
    LibraryRow,
    Manifest,
    WrapperSlot,
)
from multidiff.core.support.arena import ScopedArena
from multidiff.packing.host import Host
from multidiff.packing.libraries.archiving import WrittenArchive
from multidiff.packing.manifest.device_tables import build_selection_table, get_family_signature, list_devices
from multidiff.packing.manifest.specs import ContainerSpec, EntrySpec, build_container_spec
from multidiff.packing.stubs.stub import MemoryImage, Stub
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.index import Index
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Range, align_up

DESCRIPTORS_SIZE = layout.DESCRIPTOR_COPY_COUNT * get_dtype(LibraryDescriptor).itemsize
"""The size of all copies of a library's descriptor."""
_ROW_ALIGNMENT = 8
_CHECKSUM_SIZE = 8
_THUNK_COUNT = 2
"""One thunk wraps the destructor, and one intercepts a static cudart or an import stub."""
_MAX_PAGE_SIZES = {"x86_64": 1 << 12, "aarch64": 1 << 16}
# Reserved addresses count against RLIMIT_AS. Code that does not fit in the region still works, but outlives `dlclose`.
_MAX_REGION_SIZE = 64 * MIB


class LibrarySpec(NamedTuple):
    """The data that one library contributes to a manifest."""

    name: str
    host: Host
    containers: list[Container]
    """The containers in manifest order, which is sorted by group."""
    groups: list[int]
    container_specs: list[ContainerSpec]

    def build_descriptors(
        self, address: int, region: Range, library_index: int, manifest_distance: int, entry_slot: int = 0
    ) -> bytes:
        """Return all copies of the library's descriptor, to be loaded at `address`."""
        displaced, copies = self.host.entry_point_patch.displaced, []
        for copy_address in range(address, address + DESCRIPTORS_SIZE, get_dtype(LibraryDescriptor).itemsize):
            slot, constructor = entry_slot and entry_slot - copy_address, displaced and displaced - copy_address
            distance = manifest_distance if entry_slot else address + manifest_distance - copy_address
            fields = (library_index, distance, slot, (region.start - copy_address, region.size), constructor, 0)
            copies.append(_insert_checksum(np.array([fields], get_dtype(LibraryDescriptor)).tobytes()))
        return b"".join(copies)

    @property
    def region_size(self) -> int:
        """The size to reserve for the loader's state and a cache entry per container. A program is never unloaded."""
        page_size, entry_header_size = (
            _MAX_PAGE_SIZES[self.host.file.machine or ""],
            get_dtype(CacheEntryHeader).itemsize + get_dtype(CachedContainerRow).itemsize,
        )
        slot_count = sum(len(references.pointers) for references in self.host.references.values())
        state_size = get_state_size(len(self.containers), slot_count)
        sizes = (
            state_size,
            *[page_size] * _THUNK_COUNT,
            entry_header_size * len(self.containers),
            *(entry_header_size + _compute_max_size(spec) for spec in self.container_specs),
        )
        return 0 if self.host.is_program else min(sum(align_up(size, page_size) for size in sizes), _MAX_REGION_SIZE)


def _insert_checksum(struct: bytes) -> bytes:
    """Return `struct` with the checksum of its other fields in its last field."""
    fields = struct[:-_CHECKSUM_SIZE]
    return fields + zlib.adler32(fields).to_bytes(_CHECKSUM_SIZE, "little")


def build_library_spec(name: str, host: Host, index: Index, first_container: int) -> LibrarySpec:
    """Describe `host`, whose containers start at `first_container` in the archive's `index`."""
    groups = list(map(_get_group, host.containers, host.registration.load_time_reasons))
    order = sorted(range(len(groups)), key=groups.__getitem__)
    specs = [
        build_container_spec(host.file.data, host.containers[position], index, first_container + position)
        for position in order
    ]
    return LibrarySpec(name, host, [host.containers[position] for position in order], sorted(groups), specs)


def _get_group(container: Container, load_time_reason: str | None) -> int:
    return (
        layout.AT_LOAD
        if load_time_reason
        else layout.FOR_CUDA
        if container.kind == ContainerKind.FATBIN
        else layout.FOR_HIP
    )


def _compute_max_size(spec: ContainerSpec) -> int:
    """Return the size that the loader allocates for `spec` when every entry is selected."""
    form, alignment, entry_specs, header = spec
    container = np.array([(form, alignment, (0, len(header)), 0, len(entry_specs), 0, 0)], get_dtype(ContainerRow))
    entries = np.array(
        [_build_entry_row(entry_spec, (0, len(entry_spec.header))) for entry_spec in entry_specs], get_dtype(EntryRow)
    )
    with ScopedArena() as arena:
        return offline.compute_max_size(container, entries, arena)


def _build_entry_row(entry_spec: EntrySpec, header: tuple[int, int]) -> tuple[Any, ...]:
    return header, entry_spec.blob, entry_spec.size, entry_spec.padded_size, entry_spec.predictor


class ManifestWriter:
    """Builds a manifest. Its size is known before its address, which is passed to `serialize` later."""

    def __init__(self, libraries: Sequence[LibrarySpec], stub: Stub, archive: WrittenArchive) -> None:
        self._stub = stub
        self._data = bytearray(get_dtype(Manifest).itemsize)
        self._byte_ranges: dict[bytes, tuple[int, int]] = {}
        self._header = header = np.zeros((), get_dtype(Manifest))
        self._write_containers([spec for library in libraries for spec in library.container_specs])
        first_indexes = itertools.accumulate((len(library.containers) for library in libraries), initial=0)
        header["libraries"] = self._append_table(
            LibraryRow, list(map(self._build_library_row, libraries, first_indexes))
        )
        header["block_checksums"] = self._append_table(U32, archive.block_checksums)
        self.identity = hashlib.sha256(archive.compute_digest() + stub.code.contents + self._data).digest()
        header["build_id"], header["identity"] = layout.MANIFEST_ID, np.frombuffer(self.identity, np.uint8)
        header["tables"] = (header.itemsize, self.size - header.itemsize)
        header["tables_checksum"] = zlib.crc32(self._data[header.itemsize :])
        # The bindings have a separate checksum, so their names must be stored in the same range.
        self._byte_ranges, self._early_offset = {}, self.size
        bindings = [
            (relocation.slot, self._append_bytes(relocation.name), relocation.target, relocation.is_optional)
            for relocation in stub.relocations
        ]
        header["bindings"] = self._append_table(BindingRow, bindings)

    @property
    def size(self) -> int:
        return len(self._data)

    def serialize(
        self, address: int, stub_address: int, archive: Range, code: MemoryImage, trailer: bytes = b""
    ) -> bytes:
        """Return the manifest for `address`. `code` is the stub's, and `trailer` is appended and checksummed."""
        header, data = self._header.copy(), bytearray(self._data)
        header["archive"] = (archive.start - address, archive.size)
        header["code"] = (stub_address - address + code.address, len(code.contents))
        header["code_checksum"] = zlib.crc32(code.contents)
        stub, stub_offset = self._stub, stub_address - address
        initialized_size = len(stub.data.contents.rstrip(b"\0"))
        header["constants"] = (stub_offset + stub.constants.address, len(stub.constants.contents))
        header["data"] = (stub_offset + stub.data.address, initialized_size)
        header["zero_fill_size"] = len(stub.data.contents) - initialized_size
        header["system_call"] = stub_offset + stub.system_call
        start, count = header["bindings"].item()
        for field in ("slot", "target"):
            np.frombuffer(data, get_dtype(BindingRow), count, start)[field] += stub_offset
        data += trailer
        header["early"], header["early_checksum"] = (
            (self._early_offset, len(data) - self._early_offset),
            zlib.adler32(data[self._early_offset :]),
        )
        return _insert_checksum(header.tobytes()) + data[header.itemsize :]

    def _write_containers(self, specs: Sequence[ContainerSpec]) -> None:
        families = dict.fromkeys(map(get_family_signature, specs))
        devices = list_devices(families)
        tables = {
            family: self._append_bytes(build_selection_table(family, devices, self._stub.can_defer))[0]
            for family in families
        }
        first_indexes = itertools.accumulate((len(spec.entries) for spec in specs), initial=0)
        containers = [
            (
                spec.form,
                spec.alignment,
                self._append_bytes(spec.header),
                first,
                len(spec.entries),
                tables[get_family_signature(spec)],
                _compute_max_size(spec),
            )
            for spec, first in zip(specs, first_indexes, strict=False)
        ]
        entry_specs = (entry_spec for spec in specs for entry_spec in spec.entries)
        entries = [_build_entry_row(entry_spec, self._append_bytes(entry_spec.header)) for entry_spec in entry_specs]
        names = [(list(name.encode().ljust(layout.GPU_NAME_SIZE, b"\0")),) for name in devices]
        for field, row_type, rows in (("containers", ContainerRow, containers), ("entries", EntryRow, entries)):
            self._header[field] = self._append_table(row_type, rows)
        self._header["devices"] = self._append_table(DeviceRow, names)

    def _build_library_row(self, library: LibrarySpec, first: int) -> tuple[Any, ...]:
        references = library.host.references
        slots = [
            (pointer.slot, container_index)
            for container_index, container in enumerate(library.containers, first)
            for pointer in references[container.offset].pointers
        ]
        groups = [
            first + sum(container_group < group for container_group in library.groups)
            for group in range(layout.GROUP_COUNT + 1)
        ]
        name = self._append_bytes(os.fsencode(library.name))
        return name, groups, self._append_table(WrapperSlot, slots), library.host.registration.cuda_route

    def _append_bytes(self, data: bytes) -> tuple[int, int]:
        if data not in self._byte_ranges:
            self._byte_ranges[data] = (len(self._data), len(data))
            self._data += data
        return self._byte_ranges[data]

    def _append_table(self, row_type: type, rows: Iterable[Any]) -> tuple[int, int]:
        table, start = np.array(rows, get_dtype(row_type)), align_up(len(self._data), _ROW_ALIGNMENT)
        self._data += bytes(start - len(self._data)) + table.tobytes()
        return start, len(table)
