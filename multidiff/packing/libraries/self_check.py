"""Checks a packed file against its original, without running either. Every check raises Malformed."""

from collections.abc import Sequence

from multidiff.packing.editing.fixed_sections import list_fixed_sections
from multidiff.packing.editing.loader_pointers import check_loader_pointers
from multidiff.packing.host import get_placeholder
from multidiff.packing.libraries.device_code import compute_fingerprint, compute_rebuilt_fingerprint, get_code_size
from multidiff.packing.libraries.offline_loader import OfflineLoader
from multidiff.packing.manifest.writer import LibrarySpec
from multidiff.runtime import packed
from multidiff.runtime.containers import bundle
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import require
from multidiff.runtime.hosts.linked import WORD_SIZE, LinkedFile, Pointer
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.hosts.wrappers import find_references
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order
from multidiff.runtime.ranges import Bytes, Range, find_uncovered_ranges, split_into_chunks


def check_host(original: LinkedFile, moved: Sequence[Container], data: memoryview, undo_record: Bytes = b"") -> None:
    """Check the packed file `data`, which lacks the `moved` containers. A store's member needs its `undo_record`."""
    actual, packed_file = parse_linked_file(data), packed.parse_packed_file(data)
    assert actual and packed_file
    packed_file = packed_file._replace(record=undo_record or packed_file.record)
    host_ranges = find_uncovered_ranges((container.byte_range for container in moved), len(original.data))
    for offset, restored in packed_file.read_host_parts(lambda source: data[source.start : source.end], host_ranges):
        is_equal = starts_with(original.data[offset:], restored)
        require(is_equal, f"the host code differs from the original's in the {len(restored)} bytes at offset {offset}")
    pointers = find_container_pointers(original, moved)
    check_loaded_sections(original, moved, pointers, actual)
    _check_wrappers(moved, pointers, actual)


def check_code(
    libraries: Sequence[LibrarySpec], data: memoryview, threads: int, progress: Progress | None = None
) -> None:
    """Rebuild every entry with the loader's code, from the manifest in the file `data`, and compare it."""
    originals = [(container, library.host.file.data) for library in libraries for container in library.containers]
    code_sizes = [get_code_size(container) for container, _ in originals]
    meter, index = ProgressMeter(progress, sum(code_sizes)), 0

    def check_container(task: tuple[int, memoryview]) -> None:
        (container, file_data), rebuilt = originals[task[0]], task[1]
        is_identical = not container.entries or starts_with(
            rebuilt, file_data[container.offset : container.byte_range.end]
        )
        is_equal = is_identical or compute_rebuilt_fingerprint(rebuilt) == compute_fingerprint(container, file_data)
        require(is_equal, f"the loader rebuilds different code for the container at offset {container.offset}")
        meter.advance(code_sizes[task[0]])

    for batch in OfflineLoader(data, threads).rebuild_batches(0, code_sizes):
        map_in_order(check_container, list(enumerate(batch, index)), threads)
        index += len(batch)


def find_container_pointers(file: LinkedFile, containers: Sequence[Container]) -> list[list[Pointer]]:
    """Return the pointers to each of `containers`."""
    byte_ranges = [container.byte_range for container in containers]
    return [references.pointers for references in find_references(file, byte_ranges)] if containers else []


def check_loaded_sections(
    original: LinkedFile, containers: Sequence[Container], pointers: Sequence[Sequence[Pointer]], actual: LinkedFile
) -> None:
    """Check that `actual` loads all code and data at its old address, except `containers` and their `pointers`."""
    patched = [Range(pointer.slot, WORD_SIZE) for container_pointers in pointers for pointer in container_pointers]
    if isinstance(original, LinkedPe) and isinstance(actual, LinkedPe):
        patched += check_loader_pointers(original, actual)
    for section in list_fixed_sections(original):
        changed = [Range(address - section.address, size) for address, size in patched]
        changed += [Range(container.offset - section.offset, container.size) for container in containers]
        for unchanged in find_uncovered_ranges(
            (span for span in changed if 0 <= span.start < section.size), section.size
        ):
            # Padding around a container may have left the file with it.
            contents = bytes(original.read_section(section)[unchanged.start : unchanged.end])
            start = section.address + unchanged.start + len(contents) - len(contents.lstrip(b"\0"))
            for chunk in split_into_chunks(Range(start, len(contents.strip(b"\0")))):
                require(
                    _read_loaded(actual, chunk) == _read_loaded(original, chunk),
                    f"section {section.name} differs from the original's near address {chunk.start:#x}",
                )


def starts_with(data: memoryview, prefix: Bytes) -> bool:
    """Compare in chunks, since memoryviews compare slowly and copies of whole containers are large."""
    spans = split_into_chunks(Range(0, len(prefix)))
    return all(bytes(data[span.start : span.end]) == bytes(prefix[span.start : span.end]) for span in spans)


def _read_loaded(file: LinkedFile, addresses: Range) -> bytes:
    """Return no bytes unless all of `addresses` are loaded from the file."""
    start, last = file.get_file_offset(addresses.start), file.get_file_offset(addresses.end - 1)
    return b"" if start is None or last != start + addresses.size - 1 else bytes(file.data[start : last + 1])


def _check_wrappers(moved: Sequence[Container], pointers: Sequence[Sequence[Pointer]], actual: LinkedFile) -> None:
    placeholders = {
        pointer.slot: get_placeholder(container)
        for container, container_pointers in zip(moved, pointers, strict=True)
        for pointer in container_pointers
    }
    relocated = {pointer.slot: pointer.target for pointer in actual.find_relocations(set(placeholders), Range(0, 0))}
    for slot, placeholder in placeholders.items():
        target = relocated.get(slot) or actual.read_pointer(slot)
        contents = _read_loaded(actual, Range(target, len(placeholder)))
        # Release 2 wrote an empty bundle where later releases write zeros.
        require(contents in (placeholder, bundle.EMPTY), f"the wrapper at {slot:#x} does not point at a placeholder")
