"""Turns names and a target request into the selected files and entries, or raises SelectionError."""

import posixpath
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..catalog import Catalog, MemberId
from ..errors import SelectionError, escape_text, format_names
from ..schema import NONE, FileType
from ..targets.compatibility import parse_code
from ..targets.ranks import ANY_PROCESSOR
from ..targets.request import Arch, parse_request
from . import request_errors
from .archive_filter import ArchiveFilter, FamilyMatch
from .dependencies import DependencyResolver
from .families import FamilyGrouper
from .gaps import Gaps
from .lookup import MemberLookup


class Selection(NamedTuple):
    files: set[int]
    """The indices of the selected files, symlinks and directories."""
    entries: set[int]
    """The indices of the entries that `files` keep."""
    named_entries: set[int]
    """The indices of the entries that were requested by name."""
    archive_filter: ArchiveFilter | None = None

    @property
    def gaps(self) -> Gaps:
        return self.archive_filter.gaps(self.files, self.entries) if self.archive_filter else Gaps()


class Selector:
    def __init__(self, catalog: Catalog, label: str, read_blob: Callable[[int], bytes]) -> None:
        self._catalog, self._index, self._label = catalog, catalog.index, label
        self._lookup = MemberLookup(catalog)
        self._families = FamilyGrouper(catalog, self._lookup)
        self._dependencies = DependencyResolver(catalog, self._lookup, read_blob)

    def create_error(self, cause: str) -> SelectionError:
        return SelectionError(f"{self._label}: {cause}")

    def select(self, names: str | Iterable[str], arch: Arch, allow_missing: bool) -> Selection:
        names = [names] if isinstance(names, str) else list(names)
        named = [item for name in names for item in self._find_members(name)]
        files = {item.file for item in named if item.entry == NONE} if names else set(range(len(self._index.files)))
        files -= self._index.hidden_files
        named_entries = {item.entry for item in named} - {NONE}
        archive_filter = None
        if arch is not None:
            archive_filter = ArchiveFilter(self._catalog, self._families, parse_request(arch, self._catalog.targets))
            files = self._thin_files(files, archive_filter)
        files = self._add_link_destinations(files)
        entries = self._collect_entries(files)
        if archive_filter:
            dropped = archive_filter.find_dropped_entries(sorted(entries | named_entries))
            entries, named_entries = entries - dropped, named_entries - dropped
            if cause := request_errors.explain_request_error(
                archive_filter, self._catalog.targets, bool(names), allow_missing
            ):
                raise self.create_error(cause)
        return Selection(files, entries, named_entries, archive_filter)

    def add_dependencies(self, file: int, selection: Selection) -> Selection:
        """Return `file` and its transitive dependencies, filtered by the request of `selection`."""
        files = self._dependencies.find_transitive_dependencies({file})
        archive_filter = selection.archive_filter and ArchiveFilter(
            self._catalog, self._families, selection.archive_filter.request
        )
        if archive_filter:
            files -= archive_filter.find_dropped_files(
                [dependency for dependency in files - {file} if self._families.is_kpack(dependency)]
            )
        entries = self._collect_entries(files)
        return Selection(
            files, entries - archive_filter.find_dropped_entries(entries) if archive_filter else entries, set()
        )

    def _collect_entries(self, files: Iterable[int]) -> set[int]:
        return {entry for file in files for entry in self._catalog.get_entries(file)}

    def _find_members(self, name: str) -> list[MemberId]:
        members = [item for item in self._lookup.find_members(name) if item.file not in self._index.hidden_files]
        if not members:
            raise self.create_error(f"has no member named {escape_text(name)}")
        return members

    def _thin_files(self, files: set[int], archive_filter: ArchiveFilter) -> set[int]:
        dropped = archive_filter.find_dropped_files(sorted(files))
        if not dropped:
            return files
        kept_files = files - dropped
        if self._dependencies.has_possible_dependency(dropped):
            needed = self._dependencies.find_transitive_dependencies(kept_files) & dropped
            # The HIP runtime looks only for the kpack files of its device.
            kept_files |= {file for file in needed if not self._families.is_kpack(file)}
        # Keep only empty directories: the others are created for the files that remain in them.
        parents = {posixpath.dirname(self._catalog.file_names[file]) for file in files}
        return kept_files - {self._catalog.file_indexes.get(parent, NONE) for parent in parents}

    def _add_link_destinations(self, files: set[int]) -> set[int]:
        types = self._index.files.type
        return files.union(*(self._lookup.get_link_chain(file) for file in files if types[file] == FileType.LINK))

    def list_selected_members(self, selection: Selection, members: bool) -> list[MemberId]:
        """Return the members to write. With `members`, return only entries and standalone files that have a target."""
        index, files = self._index, selection.files
        entries = selection.named_entries | (selection.entries if members else set())
        if members:
            standalone_files = {file for file in files if not index.get_rows("containers", file)}
            files = standalone_files & self._add_link_destinations(
                {file for file in standalone_files if index.files.target[file] != NONE}
            )
            if not files and not entries and not selection.gaps:
                raise self.create_error("the selected files hold no code objects")
        parents = index.containers.file
        return sorted([*map(MemberId, files), *(MemberId(parents[index.entries.container[e]], e) for e in entries)])

    def select_single_member(self, selection: Selection, prefer_members: bool) -> MemberId:
        """Return the only selected member. An entry resolves to its file unless `prefer_members` is set."""
        archive_filter = selection.archive_filter
        if archive_filter and (
            archive_filter.matches or any(map(archive_filter.is_applicable, archive_filter.request.terms))
        ):
            # With `allow_missing` there may be no match. A library is then still a candidate, but a README is not.
            libraries = (MemberId(file) for file in selection.files if self._catalog.get_entries(file))
            candidates = self._select_preferred_members(archive_filter) or ([] if prefer_members else list(libraries))
        else:
            candidates = self.list_selected_members(selection, prefer_members and bool(selection.entries))
        if not prefer_members:
            candidates = [item if item.entry in selection.named_entries else MemberId(item.file) for item in candidates]
        resolved = {self._resolve_links(item) for item in candidates}
        distinct = sorted(item for item in resolved if self._index.files.type[item.file] != FileType.DIRECTORY)
        if not distinct:
            raise self.create_error(selection.gaps.summary() or "no file matches")
        if len(distinct) > 1:
            choices = format_names([self._catalog.get_name(item) for item in distinct])
            raise self.create_error(f"{len(distinct)} members match; name one of: {choices}")
        return distinct[0]

    def _select_preferred_members(self, archive_filter: ArchiveFilter) -> list[MemberId]:
        """Return the member of each family that a requested device would load."""
        matches = [match for match in archive_filter.matches if not match.is_secondary] or archive_filter.matches
        best = {item: match.ranks[item][1] for match in matches for item in _select_best_ranked(match)}
        with_functions = [item for item in best if not archive_filter.is_stub(item)]
        # Code for a specific processor takes precedence over code for any processor.
        return [item for item in with_functions if best[item][0] != ANY_PROCESSOR] or with_functions

    def _resolve_links(self, item: MemberId) -> MemberId:
        destination = self._lookup.resolve_links(item.file)
        if destination is None:
            name = self._catalog.file_names[item.file]
            raise self.create_error(
                f"{escape_text(name)} is a link to {escape_text(self._catalog.links[name])}, which is not stored"
            )
        return item._replace(file=destination)


def _select_best_ranked(match: FamilyMatch) -> Iterable[MemberId]:
    default_features = match.term.default_features
    ranks = {item: rank for item, (_, rank) in match.ranks.items()}
    if default_features:
        ranks = {
            item: rank for item, (code, rank) in match.ranks.items() if parse_code(code).features <= default_features
        } or ranks
    best = min(ranks.values())
    return [item for item, rank in ranks.items() if rank == best]
