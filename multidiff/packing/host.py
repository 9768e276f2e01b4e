"""Analyzes a library or program for packing, and gives the reason if it cannot be packed."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.packing.editing.entry_points import EntryPointPatch, find_entry_point
from multidiff.packing.registration.proof import CudaRouteRow, RegistrationProof, prove_registration
from multidiff.runtime import packed
from multidiff.runtime.containers import bundle, fatbin
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.linked import ContainerMove, LinkedFile, References
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.hosts.wrappers import find_references
from multidiff.runtime.options import format_option
from multidiff.runtime.ranges import Range

NOT_LINKED = "it is not a linked library or program"
NO_DEVICE_CODE = "it has no CUDA or HIP code"
ALREADY_PACKED = "it is packed already"
_TRUNCATED = "it is truncated or damaged, so its code cannot be found"
_ONLY_UNWRAPPED = "its device code may be referenced other than through wrappers, and so cannot move"
_EMBEDDED_IN_DATA = "it is embedded in other data, and no wrapper registers it"
_REFERENCED_DIRECTLY = "host code or a symbol may reference it without a wrapper"
_ON_WINDOWS = "a Windows file cannot defer, so it rebuilds the code for the machine's GPUs"
_WRAPPED_KINDS = (ContainerKind.FATBIN, ContainerKind.BUNDLE, ContainerKind.COMPRESSED_BUNDLE)

ContainersByReason: TypeAlias = Mapping[str, Sequence[Container]]
"""Lists of containers, keyed by the reason that applies to them."""


class Unpackable(Exception):
    """The reason why a file cannot be packed. If `analyze_host` raised it, `unmovable` has all its containers."""

    def __init__(self, reason: str, unmovable: ContainersByReason | None = None) -> None:
        super().__init__(reason)
        self.unmovable = unmovable or {}


@dataclass(frozen=True)
class Host:
    file: LinkedFile
    entry_point_patch: EntryPointPatch
    references: dict[int, References]
    """The references to each movable container, keyed by its file offset."""
    containers: list[Container]
    """The movable containers."""
    unmovable: ContainersByReason

    @property
    def is_program(self) -> bool:
        return self.file.is_program

    @property
    def elf_file(self) -> LinkedElf:
        assert isinstance(self.file, LinkedElf)
        return self.file

    @property
    def image(self) -> elf.Elf:
        return self.elf_file.image

    @property
    def container_ranges(self) -> list[Range]:
        """The file ranges of the movable containers."""
        return [container.byte_range for container in self.containers]

    @property
    def device_size(self) -> int:
        """The total size of the movable containers."""
        return sum(container.size for container in self.containers)

    @functools.cached_property
    def registration(self) -> RegistrationProof:
        if isinstance(self.file, LinkedElf):
            return prove_registration(self.file.image, self.containers, self.references)
        return RegistrationProof([None] * len(self.containers), CudaRouteRow())

    @property
    def load_time_containers(self) -> ContainersByReason:
        """The containers that the loader must rebuild as the file loads."""
        if not isinstance(self.file, LinkedElf):
            return {_ON_WINDOWS: self.containers}
        containers = defaultdict(list)
        for container, reason in zip(self.containers, self.registration.load_time_reasons, strict=True):
            if reason:
                containers[reason].append(container)
        return dict(containers)

    @property
    def moves(self) -> dict[ContainerMove, References]:
        """The replacement of each movable container by its placeholder, with the references to update."""
        return {
            ContainerMove(container.kind, container.byte_range, get_placeholder(container), True): self.references[
                container.offset
            ]
            for container in self.containers
        }


def format_signed_reason() -> str:
    return f"it is signed, and would lose its signature ({format_option('drop_signatures', True)} allows that)"


def get_placeholder(container: Container) -> bytes:
    return fatbin.EMPTY if container.kind == ContainerKind.FATBIN else bundle.PLACEHOLDER


def analyze_host(
    data: memoryview, drop_signatures: bool = False, containers: Sequence[Container] | None = None
) -> Host:
    """Analyze the file `data`, or raise Unpackable. Passing `containers` skips the search for them."""
    file = parse_linked_file(data)
    if file and file.find_sections(packed.ARCHIVE_SECTION):
        raise Unpackable(ALREADY_PACKED)
    if containers is None:
        with ForeignReader() as foreign_reader:
            containers = find_containers(data, foreign_reader)
    if not file:
        raise Unpackable(NOT_LINKED, {NOT_LINKED: containers})
    if not containers:
        raise Unpackable(explain_missing_code(file))
    try:
        entry_point_patch = _find_entry_point_patch(file, drop_signatures)
    except Malformed as cause:
        raise Unpackable(str(cause), {str(cause): containers}) from cause
    references, movable, unmovable = {}, [], defaultdict(list)
    for container, container_references in zip(
        containers, find_references(file, [container.byte_range for container in containers]), strict=True
    ):
        if container_references.is_movable and container.kind in _WRAPPED_KINDS and not container.pinned:
            references[container.offset] = container_references
            movable.append(container)
        else:
            unmovable[_EMBEDDED_IN_DATA if container.pinned else _REFERENCED_DIRECTLY].append(container)
    if not movable:
        raise Unpackable(_ONLY_UNWRAPPED, unmovable)
    return Host(file, entry_point_patch, references, movable, unmovable)


def explain_missing_code(file: LinkedFile | None) -> str:
    """Return the reason to report for a `file` in which no container was found."""
    return _TRUNCATED if file and file.is_truncated() else NO_DEVICE_CODE


def _find_entry_point_patch(file: LinkedFile, drop_signatures: bool) -> EntryPointPatch:
    """Return the entry point to patch, or raise Malformed with the reason why `file` cannot hold a loader."""
    require(drop_signatures or not file.is_signed, format_signed_reason())
    entry_point_patch = find_entry_point(file)
    if obstacle := file.find_layout_problem():
        raise Malformed(obstacle)
    require(not file.has_trailer(), "it has appended data, which may depend on the file's layout")
    return entry_point_patch
