"""Thins one file directly, without an archive: the entries that it keeps are copied unchanged."""

import dataclasses
import stat
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.file_scan import ScannedFile, scan_files
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile
from multidiff.packing.batch import Library
from multidiff.packing.host import explain_missing_code, format_signed_reason
from multidiff.packing.outcomes import Outcome, Staying
from multidiff.packing.settings import Settings
from multidiff.packing.target_filter import TargetFilter
from multidiff.packing.thin_code_object import NOTHING_TO_DROP, thin_code_object
from multidiff.runtime.containers.model import Container, ContainerKind, ContainerMetadata, Pinning
from multidiff.runtime.containers.parts import Part, Payload, PendingPayload, sum_part_sizes
from multidiff.runtime.containers.registry import CONTAINERS
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.files.modes import PERMISSION_BITS
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.hosts.edits import AssembledContainer, Edits, Extent
from multidiff.runtime.hosts.placement import place_containers
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.parallel import map_in_order
from multidiff.runtime.ranges import Range, find_uncovered_ranges
from multidiff.runtime.targets.names import get_device, parse_target
from multidiff.runtime.thinning import decompress_stored_bundle, spill_large_part, split_shared_slot

_POINTED_INTO = "the host points into the middle of its container"
_BARE_CODE = "it is bare code among other data, so its uses cannot be determined"
_WOULD_GROW = "its container would be larger once compressed again"


class _RebuiltContainer(NamedTuple):
    contents: AssembledContainer
    copies: Sequence[tuple[PendingPayload, Range]]
    """The kept entries, each with its byte range in the original."""


class _Fingerprints(NamedTuple):
    entries: Counter[tuple[str, int]]
    """The count of entries by target and size."""
    checksums: Counter[int]
    """The CRC-32s of the slots that are copied unchanged."""


def thin_file(library: Library, target_filter: TargetFilter, settings: Settings, remove_files: bool = False) -> Outcome:
    """Write and check the library's output, unless the outcome has a reason. The library is not packed."""
    if outcome := thin_code_object(library, target_filter, remove_files):
        return outcome
    file = library.get_input_file()
    data = file.map()
    with ForeignReader() as foreign_reader, Spool(library.output.parent) as spool:
        (scanned,) = scan_files([file], foreign_reader, 1)
        if not scanned.containers:
            return library.make_unchanged_outcome(explain_missing_code(parse_linked_file(data)))
        dropped = target_filter.find_dropped_entries(scanned.containers, scanned.empty_entries)
        to_rebuild = [
            container
            for container in scanned.containers
            if container.offset in dropped and container.pinned != Pinning.WHOLE
        ]
        if to_rebuild and not settings.drop_signatures and (host := parse_linked_file(data)) and host.is_signed:
            return library.make_unchanged_outcome(format_signed_reason())
        try:
            rebuilt = _rebuild_containers(data, to_rebuild, dropped, spool, settings.threads)
            if rebuilt:
                _write_thin_file(file, library.output, scanned.containers, rebuilt)
                _check_thin_file(
                    library, scanned.containers, {offset: dropped[offset] for offset in rebuilt}, foreign_reader
                )
        except Malformed as cause:
            library.output.unlink(missing_ok=True)
            return library.make_unchanged_outcome(f"it could not be thinned: {cause}")
    file.check_unchanged()
    return _build_outcome(library, scanned, dropped, rebuilt.keys())


def _rebuild_containers(
    data: memoryview,
    containers: Sequence[Container],
    dropped: Mapping[int, Collection[int]],
    spool: Spool,
    threads: int,
) -> dict[int, _RebuiltContainer]:
    """Return the rebuilt containers that fit their old ranges, by offset."""
    # Threads help only if containers must be compressed.
    needs_compression = any(container.kind == ContainerKind.COMPRESSED_BUNDLE for container in containers)
    results = map_in_order(
        lambda container: _rebuild_container(data, container, dropped[container.offset], spool),
        containers,
        threads if needs_compression else 1,
    )
    return {container.offset: result for container, result in zip(containers, results, strict=True) if result}


def _rebuild_container(
    data: memoryview, container: Container, dropped: Collection[int], spool: Spool
) -> _RebuiltContainer | None:
    """Return None if the result would be larger than `container`."""
    container_data, module = data[container.offset : container.byte_range.end], CONTAINERS[container.kind]
    kept = {index for index in range(len(container.entries)) if index not in dropped}
    copies: list[tuple[PendingPayload, Range]] = []
    if container.kind == ContainerKind.COMPRESSED_BUNDLE:
        shell, payloads = decompress_stored_bundle(container, bytes(container_data), kept)
    else:
        shell, payloads = ContainerMetadata.from_container(container, container_data), {}
        for slot in container.slots:
            if kept.issuperset(slot.entry_indexes):
                copies.append(
                    (
                        PendingPayload(slot.byte_range.size),
                        Range(container.offset + slot.byte_range.start, slot.byte_range.size),
                    )
                )
                payloads |= dict.fromkeys(slot.entry_indexes, Payload(copies[-1][0], False))
            elif kept_indices := kept.intersection(slot.entry_indexes):
                payloads |= split_shared_slot(
                    slot, bytes(container_data[slot.byte_range.start : slot.byte_range.end]), kept_indices
                )
    for strong in (False, True):
        parts: list[Part] = module.rebuild(shell, payloads, strong)
        if sum_part_sizes(parts) <= container.size:
            return _RebuiltContainer(AssembledContainer([spill_large_part(part, spool) for part in parts]), copies)
    return None


def _write_thin_file(
    file: InputFile, output: Path, containers: Sequence[Container], rebuilt: Mapping[int, _RebuiltContainer]
) -> None:
    with file.path.open("rb") as original:
        host, code = Edits(file.size, keeps_original=False), Edits(0)
        gaps = find_uncovered_ranges(
            (container.byte_range for container in containers if container.offset in rebuilt), file.size
        )
        host.writes += [(gap.start, Extent(original.fileno(), gap)) for gap in gaps]
        with output.open("xb") as written:
            host.write_into(written)
        place_containers(output, containers, {offset: result.contents for offset, result in rebuilt.items()})
        for awaited, byte_range in (copy for result in rebuilt.values() for copy in result.copies):
            code.writes += [(position, Extent(original.fileno(), byte_range)) for position in awaited.positions]
        code.writes.sort(key=lambda write: write[0])
        with output.open("r+b") as written:
            code.apply(written.fileno())
    # If the file is packed next, its archive records this mode.
    output.chmod(file.status.st_mode & PERMISSION_BITS | stat.S_IRUSR)


def _check_thin_file(
    library: Library,
    containers: Sequence[Container],
    dropped: Mapping[int, Collection[int]],
    foreign_reader: ForeignReader,
) -> None:
    """Parse the new file independently, since it may be about to replace the original."""
    data = dataclasses.replace(library, source=library.output).get_input_file().map()
    actual = _compute_fingerprints(data, find_containers(data, foreign_reader), {})
    expected = _compute_fingerprints(library.get_input_file().map(), containers, dropped)
    require(
        actual.entries == expected.entries and actual.checksums >= expected.checksums,
        "the result failed its check: its entries differ from the selected ones",
    )


def _compute_fingerprints(
    data: memoryview, containers: Sequence[Container], dropped: Mapping[int, Collection[int]]
) -> _Fingerprints:
    fingerprints = _Fingerprints(Counter(), Counter())
    for container in containers:
        for slot in container.slots:
            kept = [container.entries[i] for i in slot.entry_indexes if i not in dropped.get(container.offset, ())]
            fingerprints.entries.update((entry.target, entry.size) for entry in kept if entry.target)
            is_copied = len(kept) == len(slot.entry_indexes) and container.kind != ContainerKind.COMPRESSED_BUNDLE
            if is_copied and kept[0].target:
                fingerprints.checksums[zlib.crc32(container.read_slot(slot, data))] += 1
    return fingerprints


def _is_for_one_gpu(containers: Sequence[Container]) -> bool:
    """Return whether this looks like one of a set of kernel files, of which a program opens only those for its GPU."""
    devices = {get_device(parse_target(entry.target or "")) for container in containers for entry in container.entries}
    return containers[0].offset == 0 and (len(devices) == 1 or containers[0].kind == ContainerKind.KPACK)


def _get_keep_reason(container: Container) -> str:
    if container.pinned != Pinning.WHOLE:
        return _WOULD_GROW
    return _BARE_CODE if container.kind == ContainerKind.BUNDLE_SECTION else _POINTED_INTO


def _build_outcome(
    library: Library, file: ScannedFile, dropped: Mapping[int, Collection[int]], rebuilt: Collection[int]
) -> Outcome:
    # The size of the code for other GPUs, by the reason why it remains. The key None has the dropped size.
    sizes: Counter[str | None] = Counter()
    is_dropped_by_entry = []
    for container in file.containers:
        dropped_indices, is_rebuilt = dropped.get(container.offset, ()), container.offset in rebuilt
        cause = None if is_rebuilt else _get_keep_reason(container)
        for index, (entry, size) in enumerate(zip(container.entries, container.entry_stored_sizes, strict=True)):
            if index in dropped_indices:
                sizes[cause] += size
            if (container.offset, entry.position) not in file.empty_entries:
                is_dropped_by_entry.append(is_rebuilt and index in dropped_indices)
    unmoved = tuple(Staying(size, reason) for reason, size in sizes.most_common() if reason and size)
    reason = None if rebuilt else unmoved[0].reason if unmoved else NOTHING_TO_DROP
    return Outcome(
        library.relative_path,
        file.input.size,
        library.output.stat().st_size if rebuilt else file.input.size,
        reason,
        staying=unmoved,
        dropped_size=sizes[None],
        is_emptied=bool(is_dropped_by_entry) and all(is_dropped_by_entry) and not _is_for_one_gpu(file.containers),
    )
