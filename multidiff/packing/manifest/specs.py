"""Describes how the loader reassembles each moved container from its entries."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from multidiff.core.loader.manifest.layout import BUNDLE, COMPRESSED_BUNDLE, FATBIN, OPAQUE
from multidiff.runtime.containers import bundle, compressed_bundle, fatbin
from multidiff.runtime.containers.model import (
    Compression,
    Container,
    ContainerKind,
    ContainerMetadata,
    Entry,
    Predictor,
)
from multidiff.runtime.index import Index
from multidiff.runtime.schema import NONE

# The fastest predictor of each codec, because the loader compresses while the program is blocked.
_PREDICTORS = {Compression.NONE: NONE, Compression.ZSTD: Predictor.ZSTD_3, Compression.LZ4: Predictor.LZ4_TABLES}


class EntrySpec(NamedTuple):
    entry: Entry | None
    """None for data that belongs to no single target, which the loader always includes."""
    header: bytes
    blob: int
    size: int
    padded_size: int
    predictor: int = NONE


class ContainerSpec(NamedTuple):
    form: int
    alignment: int
    entries: list[EntrySpec]
    header: bytes = b""
    """The header of a compressed bundle. It is empty for the other formats."""


def build_container_spec(data: memoryview, container: Container, index: Index, container_index: int) -> ContainerSpec:
    """Describe `container`, which is in the file `data` and has `container_index` in the archive's `index`."""
    container_data, rows = data[container.offset : container.byte_range.end], index.get_rows("entries", container_index)
    blobs, decompressed_flags = [index.entries.blob[row] for row in rows], [index.entries.opened[row] for row in rows]
    if container.kind == ContainerKind.FATBIN:
        return ContainerSpec(
            FATBIN, fatbin.ALIGNMENT, list(_iter_fatbin_entries(container_data, container, blobs, decompressed_flags))
        )
    if container.kind == ContainerKind.BUNDLE:
        return ContainerSpec(
            BUNDLE, bundle.infer_alignment(container.entries), _list_bundle_entries(container_data, container, blobs)
        )
    if not any(decompressed_flags):
        opaque_entry = EntrySpec(None, b"", index.containers.shell[container_index], container.size, container.size)
        return ContainerSpec(OPAQUE, bundle.ALIGNMENT, [opaque_entry])
    header, alignment = compressed_bundle.read_header(container_data), bundle.infer_alignment(container.entries)
    entry_specs = _list_bundle_entries(
        memoryview(compressed_bundle.decompress_inner_bundle(container_data)), container, blobs
    )
    if header.compression != Compression.ZSTD:
        # The core has no zlib encoder, and a runtime that reads zlib bundles may lack zstd.
        return ContainerSpec(BUNDLE, alignment, entry_specs)
    return ContainerSpec(COMPRESSED_BUNDLE, alignment, entry_specs, bytes(container_data[: header.size]))


def _list_bundle_entries(data: memoryview, container: Container, blobs: Sequence[int]) -> list[EntrySpec]:
    entries, entry_specs = iter(zip(container.entries, blobs, strict=True)), []
    for row in bundle.read_rows(data):
        entry, blob = next(entries) if row.size else (None, NONE)
        entry_specs.append(EntrySpec(entry, row.entry_id, blob, row.size, row.size))
    return entry_specs


def _iter_fatbin_entries(
    data: memoryview, container: Container, blobs: Sequence[int], decompressed_flags: Sequence[int]
) -> Iterator[EntrySpec]:
    """Yield a fatbin's entries. An `nvcc --concat` slot is split into ordinary entries unless it is opaque."""
    for slot, header, padding in fatbin.read_slot_headers(ContainerMetadata.from_container(container, data)):
        first_index = slot.entry_indexes.start
        if not decompressed_flags[first_index]:
            entry = None if slot.is_shared else container.entries[first_index]
            yield EntrySpec(
                entry, header, blobs[first_index], slot.byte_range.size, slot.byte_range.size + len(padding)
            )
            continue
        for entry_index, standalone_header in zip(
            slot.entry_indexes, fatbin.build_standalone_headers(slot, header), strict=True
        ):
            entry = container.entries[entry_index]
            yield EntrySpec(entry, standalone_header, blobs[entry_index], entry.size, 0, _PREDICTORS[slot.compression])
