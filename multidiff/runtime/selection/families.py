"""Groups the selected members into families of interchangeable variants."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..catalog import Catalog, MemberId
from ..containers.model import ContainerKind
from ..schema import DIRECTORY, NONE
from ..targets import cpu, path_names
from ..targets.compatibility import Code, get_file_code, has_compatible_code, parse_code
from ..targets.names import GPU_PLATFORMS, Platform, get_device, parse_target
from .choice import FamilyConfidence
from .lookup import MemberLookup


class Family(NamedTuple):
    members: dict[MemberId, frozenset[Code]]
    """A member is kept if any of its codes is. Only a file with containers has several codes."""
    confidence: FamilyConfidence
    has_entries: bool = False
    """The members are files, and their codes are those of the entries in them."""
    is_secondary: bool = False
    """The family can satisfy a term, but is never reported as a gap, and ranks last for a single member."""

    @property
    def offered(self) -> frozenset[Code]:
        return frozenset().union(*self.members.values())


class FamilyGrouper:
    def __init__(self, catalog: Catalog, lookup: MemberLookup) -> None:
        self._catalog, self._index, self._lookup = catalog, catalog.index, lookup

    def group_entries(self, entries: Iterable[int]) -> Iterator[Family]:
        index, rows = self._index, self._index.entries
        families: dict[tuple[int, bool], dict[MemberId, frozenset[Code]]] = defaultdict(dict)
        for entry in entries:
            if code := self.get_entry_code(entry):
                container = rows.container[entry]
                # Offload binaries are concatenated, so the boundaries of translation units are uncertain.
                is_weak = index.containers.kind[container] == ContainerKind.OFFLOAD_BINARIES
                families[rows.family[entry], is_weak][MemberId(index.containers.file[container], entry)] = frozenset(
                    {code}
                )
        for (_, is_weak), members in families.items():
            yield Family(members, FamilyConfidence.WEAK if is_weak else FamilyConfidence.ALTERNATIVES)

    def group_files(self, files: Sequence[int]) -> Iterator[Family]:
        rows = self._index.files
        families: dict[tuple[int, int], dict[MemberId, frozenset[Code]]] = defaultdict(dict)
        for file in files:
            destination = self._lookup.resolve_links(file)
            if destination not in (file, None) and not self._has_valid_link_target(file, destination):
                # This link is kept exactly when its destination is.
                if not rows.guessed[destination] and (codes := self._get_deciding_codes(destination)):
                    yield Family(
                        {MemberId(file): codes}, FamilyConfidence.ALTERNATIVES, rows.target[destination] == NONE, True
                    )
            elif codes := self._get_deciding_codes(file):
                family = rows.family[file] if rows.family[file] != NONE else NONE - 1 - file
                families[family, rows.guessed[file]][MemberId(file)] = codes
        for (_, guessed), members in families.items():
            confidence = (
                FamilyConfidence.GUESSED
                if guessed
                else FamilyConfidence.ALTERNATIVES
                if self._is_interchangeable(members)
                else FamilyConfidence.WEAK
            )
            yield Family(members, confidence, rows.target[next(iter(members)).file] == NONE)
        for file in self._find_unmarked_baselines(files):
            yield Family(
                {MemberId(file): frozenset({Code(cpu.GENERIC)})}, FamilyConfidence.ALTERNATIVES, is_secondary=True
            )

    def _find_unmarked_baselines(self, files: Sequence[int]) -> list[int]:
        """Return the baseline builds in `files` that format 1 stored without a target, beside CPU variants."""
        rows = self._index.files
        targets = {file: self._catalog.get_target(MemberId(file)) for file in files if not rows.examined[file]}
        cpu_names = {name for name in set(targets.values()) if name and parse_target(name).platform == Platform.CPU}
        roles = {
            path_names.get_cpu_role(self._get_file_name(file))
            for file, target in targets.items()
            if target in cpu_names
        }
        untargeted = (file for file, target in targets.items() if roles and not target and rows.type[file] != DIRECTORY)
        return [file for file in untargeted if path_names.get_cpu_role(self._get_file_name(file)) in roles]

    def get_entry_code(self, entry: int) -> Code | None:
        index = self._index
        target = index.get_string(index.entries.target[entry])
        return None if target is None else Code(target, index.strings[index.entries.suffix[entry]])

    def is_kpack(self, file: int) -> bool:
        containers = self._index.get_rows("containers", file)
        return bool(containers) and self._index.containers.kind[containers[0]] == ContainerKind.KPACK

    def _get_file_name(self, file: int) -> str:
        return self._index.strings[self._index.files.name[file]]

    def _get_file_code(self, file: int) -> Code | None:
        target = self._catalog.get_target(MemberId(file))
        return None if target is None else get_file_code(target, self._get_file_name(file).endswith(".bc"))

    def _get_deciding_codes(self, file: int) -> frozenset[Code]:
        """Return the codes of which one must match for `file` to be written. Empty if it is always written."""
        if file_code := self._get_file_code(file):
            return frozenset({file_code})
        index, containers = self._index, self._index.get_rows("containers", file)
        has_siblings = index.files.family[file] != NONE
        if not containers or not (has_siblings or index.containers.offset[containers[0]] == 0):
            return frozenset()
        codes = {self.get_entry_code(entry) for entry in self._catalog.get_entries(file)}
        known_codes = frozenset(filter(None, codes))
        devices = {get_device(parse_code(code)) for code in known_codes}
        is_for_one_gpu = len(devices) == 1 and None not in codes and devices.pop().platform in GPU_PLATFORMS
        return known_codes if has_siblings or is_for_one_gpu or self.is_kpack(file) else frozenset()

    def _has_valid_link_target(self, link: int, destination: int) -> bool:
        """Return whether the target in the name of `link` is valid: machine code must be compatible with it."""
        file_code, destination_code = self._get_file_code(link), self._get_file_code(destination)
        if (
            not file_code
            or not destination_code
            or file_code.target == destination_code.target
            or destination_code.suffix == "bc"
        ):
            return bool(file_code)
        device = parse_target(file_code.target)
        return device.platform == Platform.LABEL or has_compatible_code(device, frozenset({destination_code}))

    def _is_interchangeable(self, members: dict[MemberId, frozenset[Code]]) -> bool:
        """Return whether `members` are interchangeable. Format 1 ignored contents, so there the roles must be equal."""
        first = next(iter(members))
        if len(members) == 1 or self._index.files.examined[first.file]:
            return True
        names = [self._get_file_name(item.file) for item in members]
        if any(cpu.get_canonical_name(code.target) for codes in members.values() for code in codes):
            return len(set(map(posixpath.basename, names))) == 1
        return len(set(map(path_names.get_gpu_role, names))) == 1
