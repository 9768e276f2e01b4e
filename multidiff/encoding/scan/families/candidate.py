"""Describes a file as a candidate for a family."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from multidiff.encoding.scan.exports import Exports, read_exports, read_kernel_names
from multidiff.encoding.scan.identity import Identity
from multidiff.encoding.scan.inputs import InputFile
from multidiff.runtime.containers.compression import extract_slot_code
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Bytes
from multidiff.runtime.targets.compatibility import Code

_LAUNCH_STUB_MARKER = b"__device_stub__"


@dataclass(eq=False)
class FamilyCandidate:
    """A file or a link, excluding any entries that it holds. A link has the identity of its destination."""

    input: InputFile
    identity: Identity
    containers: Sequence[Container]
    destination: "FamilyCandidate | None" = None
    target: str | None = None
    family: Hashable = None
    guessed: bool = False

    @property
    def name(self) -> str:
        return self.input.name

    @property
    def is_explicit_input(self) -> bool:
        """Whether the file was passed as an input, as opposed to found in an input directory."""
        return not self.input.relative_name

    @cached_property
    def entry_codes(self) -> frozenset[Code]:
        return frozenset(
            Code(entry.target, entry.suffix)
            for container in self.containers
            for entry in container.entries
            if entry.target
        )

    @cached_property
    def exports(self) -> Exports:
        return read_exports(self.input.map())

    @cached_property
    def kernels(self) -> frozenset[bytes]:
        """The names of the kernels. Empty if they are unknown, as in bitcode and compressed bundles."""
        if self.destination:
            return self.destination.kernels
        if not self.containers:
            return read_kernel_names(self.input.map())
        # The host code has a launch stub for each kernel, regardless of the format of its device code.
        stubs = frozenset(
            name for name in self.exports.functions | self.exports.weak_functions if _LAUNCH_STUB_MARKER in name
        )
        try:
            return stubs or frozenset().union(
                *(read_kernel_names(memoryview(code)) for code in self._iter_entry_code())
            )
        except Malformed:
            return frozenset()

    def _iter_entry_code(self) -> Iterator[Bytes]:
        data = self.input.map()
        for container in (
            container for container in self.containers if container.kind != ContainerKind.COMPRESSED_BUNDLE
        ):
            for slot in container.slots:
                yield from extract_slot_code(slot, container.read_slot(slot, data))


def group_files(
    files: Iterable[FamilyCandidate], key: Callable[[FamilyCandidate], Hashable]
) -> dict[Hashable, list[FamilyCandidate]]:
    """Group `files` by `key`, and return the groups with at least two files."""
    by_key = defaultdict(list)
    for file in files:
        by_key[key(file)].append(file)
    return {group_key: group for group_key, group in by_key.items() if len(group) > 1}


def are_distinct(values: Sequence[Hashable]) -> bool:
    return all(values) and len(set(values)) == len(values)
