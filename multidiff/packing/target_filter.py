"""Filters container entries by the requested devices, and checks that every device has code."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.errors import SelectionError, escape_text, format_names
from multidiff.runtime.options import format_option
from multidiff.runtime.selection.choice import FamilyConfidence, decide_family
from multidiff.runtime.selection.request_errors import format_allow_missing_hint
from multidiff.runtime.targets.compatibility import Code, parse_code
from multidiff.runtime.targets.names import Platform, format_targets
from multidiff.runtime.targets.request import Arch, RequestTerm, Requirement, parse_request

EntryLocation = tuple[int, int]
"""A container's offset in the file, and an entry's offset in the container."""


class TargetFilter:
    """The filter for one request, across all input files. It is thread-safe."""

    def __init__(self, arch: Arch, allow_missing: bool) -> None:
        self._request, self._allow_missing = parse_request(() if arch is None else arch, ()), allow_missing
        self._offered: set[Code] = set()
        self._satisfied_terms: set[RequestTerm] = set()
        for term in self._request.terms:
            if term.device.platform == Platform.LABEL:
                raise SelectionError(f"{escape_text(term.text)} is not the name of a known GPU or CPU")
        if self._request.warnings and not any(term.is_gpu for term in self._request.terms):
            raise SelectionError("; ".join([*self._request.warnings, f"name the device with {format_option('arch')}"]))

    def find_dropped_entries(
        self, containers: Sequence[Container], stub_entries: Collection[EntryLocation]
    ) -> dict[int, set[int]]:
        """Return the indices of the entries that no requested device might load, by container offset."""
        families: dict[tuple[Hashable, bool], list[tuple[Container, int, Code]]] = defaultdict(list)
        for container in containers:
            for index, entry in enumerate(container.entries):
                if entry.target:
                    key = container.get_family_key(entry), container.kind == ContainerKind.OFFLOAD_BINARIES
                    families[key].append((container, index, Code(entry.target, entry.suffix)))
        dropped = defaultdict(set)
        for (_, is_weak), members in families.items():
            functional_codes = {
                code
                for container, n, code in members
                if (container.offset, container.entries[n].position) not in stub_entries
            }
            kept_codes = self._select_codes(
                {code for _, _, code in members},
                functional_codes,
                FamilyConfidence.WEAK if is_weak else FamilyConfidence.ALTERNATIVES,
            )
            for container, index, code in members:
                if code not in kept_codes:
                    dropped[container.offset].add(index)
        return dropped

    def is_needed(self, code: Code) -> bool:
        """Return whether a requested device might load `code`, which describes a standalone code object."""
        return bool(self._select_codes({code}, {code}, FamilyConfidence.WEAK))

    def _select_codes(
        self, offered: set[Code], functional_codes: set[Code], confidence: FamilyConfidence
    ) -> frozenset[Code]:
        """Return the codes to keep. Only `functional_codes` code, which has functions, satisfies a device."""
        decision = decide_family(self._request, frozenset(offered), confidence, True)
        self._offered.update(functional_codes)
        self._satisfied_terms.update(
            [term for term, codes in decision.matches.items() if not functional_codes.isdisjoint(codes)]
        )
        return decision.kept_codes

    def check_all_devices_matched(self) -> None:
        """Raise SelectionError if no file had code for a device, which is probably a typo. Call it after all files."""
        platforms = {parse_code(code).platform for code in self._offered}
        unsatisfied = [
            term
            for term in self._request.terms
            if term not in self._satisfied_terms and any(map(term.applies_to, platforms))
        ]
        missing = [term for term in unsatisfied if term.requirement != Requirement.NEVER or not self._satisfied_terms]
        if missing and not self._allow_missing:
            missing_names = format_names(list(dict.fromkeys(term.text for term in missing)))
            available_targets = format_targets(code.target for code in self._offered)
            raise SelectionError(
                f"no code for {missing_names}; the targets are {available_targets}; {format_allow_missing_hint()}"
            )
