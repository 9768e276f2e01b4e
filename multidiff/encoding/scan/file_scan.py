"""Scans the input files for their containers, targets and families."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from multidiff.encoding.scan import nested_archives
from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.exports import is_empty_cubin
from multidiff.encoding.scan.families import FamilyCandidate, assign_targets
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.identity import identify_file
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.scan.kpack_search import find_kpack_files
from multidiff.runtime import links
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf, msgpack
from multidiff.runtime.formats.dynamic import Linkage, parse_linkage
from multidiff.runtime.library_search import LibrarySearch
from multidiff.runtime.parallel import map_in_order
from multidiff.runtime.schema import FileType

_MAX_EMPTY_CUBIN_SIZE = 1 << 14


@dataclass(eq=False)
class ScannedFile:
    input: InputFile
    containers: Sequence[Container]
    family_candidate: FamilyCandidate
    is_nested_archive: bool
    empty_entries: Collection[tuple[int, int]]
    """The entries without any function, each as its container's offset and its position in that container."""
    linkage: Linkage
    kpack_paths: Sequence[str]
    needs: list[str] = field(default_factory=list)
    """The names of the inputs that the dynamic loader might load for this file."""


def scan_files(
    files: Sequence[InputFile],
    foreign_reader: ForeignReader,
    threads: int,
    known_containers: Mapping[str, Sequence[Container]] | None = None,
) -> list[ScannedFile]:
    """Scan `files`. `known_containers` holds, by file name, the containers that need not be searched for."""
    scanned_files = map_in_order(
        lambda file: _scan_file(file, foreign_reader, (known_containers or {}).get(file.name)), files, threads
    )
    by_name = {scanned.input.name: scanned for scanned in scanned_files if scanned.input.type == FileType.REGULAR}
    destinations = {file.name: file.link for file in files if file.link}
    names = [file.name for file in files if file.type != FileType.DIRECTORY]
    libraries = LibrarySearch(names, destinations)
    kpack_names = [name for name in names if name.endswith(".kpack")]
    for scanned in scanned_files:
        scanned.needs = list(libraries.find_dependencies(scanned.input.name, scanned.linkage))
        scanned.needs += find_kpack_files(scanned.input.name, scanned.kpack_paths, kpack_names)
        link_chain = links.resolve_links(scanned.input.name, destinations) if scanned.input.link else None
        if link_chain and link_chain[-1] in by_name:
            scanned.family_candidate.destination = by_name[link_chain[-1]].family_candidate
            scanned.family_candidate.identity = by_name[link_chain[-1]].family_candidate.identity
    assign_targets([scanned.family_candidate for scanned in scanned_files if scanned.input.type != FileType.DIRECTORY])
    return scanned_files


def _scan_file(
    file: InputFile, foreign_reader: ForeignReader, known_containers: Sequence[Container] | None
) -> ScannedFile:
    data = file.map() if file.type == FileType.REGULAR else memoryview(b"")
    containers = known_containers or find_containers(data, foreign_reader)
    candidate = FamilyCandidate(file, identify_file(data), containers)
    linkage = parse_linkage(data)
    empty_entries = _find_empty_entries(data, containers)
    kpacks = _read_kpack_paths(data) if candidate.identity.machine else []
    return ScannedFile(
        file, containers, candidate, bool(nested_archives.detect_archive_kind(data)), empty_entries, linkage, kpacks
    )


def _read_kpack_paths(data: memoryview) -> list[str]:
    """Return the paths at which a library that ROCm has split looks for its device code."""
    image = elf.parse(data)
    for section in image.find_sections(".rocm_kpack_ref") if image else ():
        with suppress(Malformed):
            reference = msgpack.unpack(data[section.offset :][: section.size])
            paths = reference.get("kpack_search_paths") if isinstance(reference, dict) else None
            return [path for path in paths if isinstance(path, str)] if isinstance(paths, list) else []
    return []


def _find_empty_entries(data: memoryview, containers: Sequence[Container]) -> set[tuple[int, int]]:
    return {
        (container.offset, entry.position)
        for container in containers
        if container.kind == ContainerKind.FATBIN
        for entry in container.entries
        if entry.size <= _MAX_EMPTY_CUBIN_SIZE
        and is_empty_cubin(data[container.offset + entry.position :][: entry.stored_size])
    }
