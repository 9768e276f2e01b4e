"""Rebuilds a container from a subset of its entries, with the fastest compression that fits its byte range."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from .catalog import Catalog
from .containers import compressed_bundle
from .containers.compression import apply_recipe, extract_slot_code
from .containers.model import Container, ContainerKind, ContainerMetadata, Slot
from .containers.parts import Part, Payload, PendingPayload, sum_part_sizes
from .containers.registry import CONTAINERS
from .files.spool import Spool
from .hosts.edits import Extent
from .hosts.growth import find_growable_offsets
from .ranges import map_file
from .schema import NONE

_MAX_IN_MEMORY_SIZE = 1 << 14


class Thinner:
    """Rebuilds the `containers` of one file, whose host code is already written at `path`."""

    def __init__(
        self,
        catalog: Catalog,
        read_blob: Callable[[int], bytes],
        pending_payloads: Mapping[int, PendingPayload],
        kept_entries: Collection[int],
        path: Path,
        containers: Mapping[int, Container],
        can_all_grow: bool = False,
    ) -> None:
        self._catalog, self._index, self._read_blob = catalog, catalog.index, read_blob
        self._pending_payloads, self._kept_entries, self._path, self._containers = (
            pending_payloads,
            kept_entries,
            path,
            containers,
        )
        self._lock = threading.Lock()
        self._growable_offsets = {container.offset for container in containers.values()} if can_all_grow else None

    def rebuild(self, index: int) -> list[Part] | None:
        """Return the parts of container `index`, or None if it outgrows its byte range and cannot be moved."""
        container = self._containers[index]
        is_repacked = any(map(self._catalog.lacks_recipe, self._index.get_rows("entries", index)))
        for parts in self._generate_candidates(index):
            if sum_part_sizes(parts) <= container.size or is_repacked or self._can_grow(container):
                return parts
        return None

    def _generate_candidates(self, index: int) -> Iterator[list[Part]]:
        container, rows, entries = self._containers[index], self._index.entries, self._index.get_rows("entries", index)
        selected_entries = {entry - entries.start: entry for entry in entries if entry in self._kept_entries}
        metadata_bytes, is_bundle = (
            self._read_blob(self._index.containers.shell[index]),
            container.kind == ContainerKind.COMPRESSED_BUNDLE,
        )
        if is_bundle and not rows.opened[entries.start]:
            metadata, payloads = decompress_stored_bundle(container, metadata_bytes, selected_entries)
        else:
            metadata, payloads = (
                ContainerMetadata(container, metadata_bytes),
                self._collect_payloads(container, selected_entries, False),
            )
        module = CONTAINERS[container.kind]
        yield module.rebuild(metadata, payloads, strong=False)
        if not is_bundle:
            yield module.rebuild(metadata, self._collect_payloads(container, selected_entries, True), strong=True)
        elif len(selected_entries) < len(entries):
            yield module.rebuild(metadata, payloads, strong=True)

    def _collect_payloads(
        self, container: Container, selected_entries: Mapping[int, int], allows_slow_recipes: bool
    ) -> dict[int, Payload]:
        """Return the payloads of `selected_entries`, which maps indexes within the container to rows of the index."""
        payloads: dict[int, Payload] = {}
        for slot in container.slots:
            if kept_entries := {
                index: selected_entries[index] for index in slot.entry_indexes if index in selected_entries
            }:
                payloads |= self._collect_slot_payloads(slot, kept_entries, allows_slow_recipes)
        return payloads

    def _collect_slot_payloads(
        self, slot: Slot, kept_entries: Mapping[int, int], allows_slow_recipes: bool
    ) -> dict[int, Payload]:
        rows, first_entry = self._index.entries, min(kept_entries.values())
        if first_entry in self._pending_payloads:
            return dict.fromkeys(kept_entries, Payload(self._pending_payloads[first_entry], False))
        if not rows.opened[first_entry]:
            return split_shared_slot(slot, self._read_blob(rows.blob[first_entry]), kept_entries)
        code = {index: self._read_blob(rows.blob[entry]) for index, entry in kept_entries.items()}
        keeps_all_entries = len(kept_entries) == len(slot.entry_indexes)
        if (
            keeps_all_entries
            and slot.compression
            and rows.recipe[first_entry] != NONE
            and (allows_slow_recipes or not rows.slow[first_entry])
        ):
            stored = apply_recipe(
                self._read_blob(rows.recipe[first_entry]), b"".join(code.values()), slot.byte_range.size
            )
            return dict.fromkeys(kept_entries, Payload(stored, False))
        return {index: Payload(entry_code, True) for index, entry_code in code.items()}

    def _can_grow(self, container: Container) -> bool:
        with self._lock:
            if self._growable_offsets is None:
                with self._path.open("rb") as file:
                    data = map_file(file.fileno())
                self._growable_offsets = find_growable_offsets(data, list(self._containers.values()))
        return container.offset in self._growable_offsets


def decompress_stored_bundle(
    container: Container, stored: bytes, selected_entries: Iterable[int]
) -> tuple[ContainerMetadata, dict[int, Payload]]:
    """Return the metadata and the selected payloads of a compressed bundle that was stored without decompression."""
    inner = compressed_bundle.decompress_inner_bundle(stored)
    header = stored[: compressed_bundle.read_header(stored).size]
    entry_ranges = {index: container.entries[index].byte_range for index in selected_entries}
    metadata = ContainerMetadata(
        container, b"".join([*(inner[gap.start : gap.end] for gap in container.metadata_ranges), header])
    )
    return metadata, {
        index: Payload(inner[entry_range.start : entry_range.end], True) for index, entry_range in entry_ranges.items()
    }


def split_shared_slot(slot: Slot, stored: bytes, kept_entries: Collection[int]) -> dict[int, Payload]:
    """Return the payloads of `kept_entries`, which `slot` holds compressed together with other entries."""
    if len(kept_entries) == len(slot.entry_indexes):
        return dict.fromkeys(kept_entries, Payload(stored, False))
    code = dict(zip(slot.entry_indexes, extract_slot_code(slot, stored), strict=True))
    return {index: Payload(bytes(code[index]), True) for index in kept_entries}


def spill_large_part(part: Part, spool: Spool) -> Part | Extent:
    """Move a large `part` to `spool`, because a library may have gigabytes of rebuilt containers."""
    if isinstance(part, PendingPayload) or len(part) <= _MAX_IN_MEMORY_SIZE:
        return part
    return Extent(spool.descriptor, spool.append(part))
