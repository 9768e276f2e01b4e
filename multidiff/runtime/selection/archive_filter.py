"""Filters the selected files and entries by a target request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..catalog import Catalog, MemberId
from ..schema import NONE
from ..targets.compatibility import Code, parse_code
from ..targets.names import Platform, get_natural_sort_key
from ..targets.ranks import Rank
from ..targets.request import Request, RequestTerm, Requirement
from .choice import FamilyConfidence, FamilyDecision, decide_family
from .families import Family, FamilyGrouper
from .gaps import Gap, Gaps


class FamilyMatch(NamedTuple):
    """The members of one family that match one term."""

    term: RequestTerm
    ranks: Mapping[MemberId, tuple[Code, Rank]]
    is_secondary: bool


class ArchiveFilter:
    """Filters one family at a time, and records which terms matched."""

    def __init__(self, catalog: Catalog, families: FamilyGrouper, request: Request) -> None:
        self._catalog, self._index, self._families, self.request = catalog, catalog.index, families, request
        self.matches: list[FamilyMatch] = []
        self.offered: set[Code] = set()
        """All the code that the request was applied to."""
        self._families_with_gaps: list[tuple[Family, FamilyDecision]] = []
        self._chosen_among_siblings: set[int] = set()

    def find_dropped_files(self, files: Sequence[int]) -> set[int]:
        return {
            item.file for family in self._families.group_files(files) for item in self._filter_family(family, False)
        }

    def find_dropped_entries(self, entries: Iterable[int]) -> set[int]:
        return {
            item.entry for family in self._families.group_entries(entries) for item in self._filter_family(family, True)
        }

    def _filter_family(self, family: Family, are_entries: bool) -> list[MemberId]:
        offered, first = family.offered, next(iter(family.members))
        decision = decide_family(self.request, offered, family.confidence, are_entries or family.has_entries)
        dropped = [item for item, codes in family.members.items() if not codes & decision.kept_codes]
        if family.confidence != FamilyConfidence.GUESSED:
            self.offered |= offered
        if not family.has_entries:
            for term, ranks in decision.matches.items():
                members = ((item, code) for item, codes in family.members.items() for code in codes if code in ranks)
                self.matches.append(
                    FamilyMatch(term, {item: (code, ranks[code]) for item, code in members}, family.is_secondary)
                )
        elif len(dropped) < len(family.members):
            # The matches are recorded later, for the entries of the kept files.
            self._chosen_among_siblings |= {item.file for item in family.members if len(family.members) > 1}
            return dropped
        has_sibling_coverage = first.file in self._chosen_among_siblings and decision.matches
        if decision.lacks and not family.is_secondary and not has_sibling_coverage:
            self._families_with_gaps.append((family, decision))
        return dropped

    def is_stub(self, item: MemberId) -> bool:
        """Return whether `item` is an entry without functions, such as nvcc's link stub, in a file that has code."""
        idle = self._index.entries.idle
        return bool(item.entry != NONE and idle[item.entry]) and not all(
            idle[entry] for entry in self._catalog.get_entries(item.file)
        )

    def get_satisfied_terms(self) -> set[RequestTerm]:
        return {match.term for match in self.matches if not all(map(self.is_stub, match.ranks))}

    def is_applicable(self, term: RequestTerm) -> bool:
        """Return whether any filtered code is for a platform that `term` applies to."""
        platforms = {parse_code(code).platform for code in self.offered}
        return any(map(term.applies_to, platforms - self.request.undetected_platforms))

    def gaps(self, files: Iterable[int], kept_entries: set[int]) -> Gaps:
        satisfied = self.get_satisfied_terms()
        families = []
        for family, decision in self._families_with_gaps:
            # With `native`, a family that matches one GPU has no gap for another GPU that no code matches.
            missing_targets = [
                t.text
                for t in decision.lacks
                if t.requirement != Requirement.NEVER or (t in satisfied and t.is_gpu) or not decision.matches
            ]
            if missing_targets:
                families.append(self._create_gap(family, missing_targets))
        emptied = [self._catalog.file_names[file] for file in sorted(files) if self._is_emptied(file, kept_entries)]
        unserved = [term for term in self.request.terms if term not in satisfied and self._is_reported_missing(term)]
        has_gpu_code = any(parse_code(code).platform not in (Platform.CPU, Platform.LABEL) for code in self.offered)
        remarks = self.request.warnings if has_gpu_code else ()
        return Gaps(tuple(families), tuple(emptied), tuple(term.text for term in unserved), remarks)

    def _is_reported_missing(self, term: RequestTerm) -> bool:
        return self.is_applicable(term) and (term.requirement != Requirement.NEVER or term.is_gpu)

    def _create_gap(self, family: Family, missing_targets: list[str]) -> Gap:
        index, first = self._index, next(iter(family.members))
        container = None
        if first.entry != NONE:
            container = index.entries.container[first.entry] - index.get_rows("containers", first.file).start
        available_targets = sorted({code.target for code in family.offered}, key=get_natural_sort_key)
        return Gap(
            self._catalog.file_names[first.file],
            container,
            tuple(dict.fromkeys(missing_targets)),
            tuple(available_targets),
        )

    def _is_emptied(self, file: int, kept_entries: set[int]) -> bool:
        entries = self._catalog.get_entries(file)
        is_thinned = not kept_entries.issuperset(entries)
        return is_thinned and all(self.is_stub(MemberId(file, entry)) for entry in entries if entry in kept_entries)
