"""Resolves user-supplied names to archive members."""

import bisect
import posixpath
from collections import defaultdict

from .. import links
from ..catalog import Catalog, MemberId
from ..lazy import lazy
from ..schema import FileType


class MemberLookup:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._index = catalog, catalog.index

    def find_members(self, query: str) -> list[MemberId]:
        """Match `query` as a member's name, else as a directory, else as a path suffix."""
        catalog, name = self._catalog, posixpath.normpath(query)
        file = self._search_sorted_names(name)
        if file is not None and self._index.files.type[file] == FileType.REGULAR:
            return [MemberId(file)]
        link_chain = links.resolve_links(name, catalog.links) or [name]
        members = [MemberId(catalog.file_indexes[step]) for step in link_chain if step in catalog.file_indexes]
        destination = catalog.file_indexes.get(link_chain[-1])
        if destination is not None and catalog.get_file_type(destination) != FileType.DIRECTORY:
            return members[:1] if name in catalog.file_indexes else members
        if (entry := catalog.entry_indexes.get(name)) is not None:
            return [MemberId(catalog.entry_files[entry], entry)]
        return (members + self._find_under_directory(link_chain[-1]) or self._find_by_suffix(name)) if query else []

    def get_link_chain(self, link: int) -> list[int]:
        """Return the chain of stored symlinks that starts at `link`, and its destination if that is stored."""
        file_indices = self._catalog.file_indexes
        link_chain = links.resolve_links(self._catalog.file_names[link], self._catalog.links)
        return [file_indices[step] for step in link_chain if step in file_indices]

    def resolve_links(self, file: int) -> int | None:
        """Follow symlinks from `file`. Return None if the destination is not stored."""
        types = self._index.files.type
        if types[file] != FileType.LINK:
            return file
        link_chain = self.get_link_chain(file)
        return link_chain[-1] if link_chain and types[link_chain[-1]] != FileType.LINK else None

    def _search_sorted_names(self, name: str) -> int | None:
        """Find `name` by binary search. Encoders sort files by name, but the format does not require it."""
        strings, names = self._index.strings, self._index.files.name
        file = bisect.bisect_left(names, name, key=strings.__getitem__)
        return file if file < len(names) and strings[names[file]] == name else None

    @lazy
    def _sorted_names(self) -> list[str]:
        return sorted(self._catalog.file_names)

    def _find_under_directory(self, directory: str) -> list[MemberId]:
        names = self._sorted_names
        if directory:
            # "0" is the character after "/".
            names = names[bisect.bisect_left(names, f"{directory}/") : bisect.bisect_left(names, f"{directory}0")]
        return [MemberId(self._catalog.file_indexes[name]) for name in names]

    @lazy
    def _by_base_name(self) -> dict[str, list[int]]:
        files = defaultdict(list)
        for file, name in enumerate(self._catalog.file_names):
            files[name.rpartition("/")[2]].append(file)
        return files

    def _find_by_suffix(self, suffix: str) -> list[MemberId]:
        files = self._by_base_name.get(suffix.rpartition("/")[2], ())
        return [MemberId(file) for file in files if self._catalog.file_names[file].endswith(f"/{suffix}")]
