"""Predicts which files of an archive the dynamic loader would load as a file's dependencies."""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from . import links
from .formats.dynamic import ORIGIN, Linkage
from .targets.path_names import HWCAPS_DIRECTORY


class LibrarySearch:
    def __init__(self, names: Collection[str], link_destinations: Mapping[str, str]) -> None:
        self._names, self._link_destinations = set(names), link_destinations
        self._by_base_name: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_base_name[posixpath.basename(name)].append(name)

    def find_dependencies(self, name: str, linkage: Linkage) -> Iterator[str]:
        """Yield the direct dependencies of `name`, and the symlinks that lead to them."""
        for library in linkage.needed:
            yield from self._resolve_from_origin(name, library, linkage) or self._find_nearest_files(
                name, posixpath.basename(library)
            )

    def _resolve_from_origin(self, name: str, library: str, linkage: Linkage) -> list[str]:
        paths = [library] if "/" in library else [f"{directory}/{library}" for directory in linkage.search_paths]
        for path in paths:
            if origin := ORIGIN.match(path):
                link_chain = links.resolve_links(
                    f"./{posixpath.dirname(name)}{path[origin.end() :]}", self._link_destinations
                )
                if link_chain and link_chain[-1] in self._names:
                    return link_chain
        return []

    def _find_nearest_files(self, name: str, library: str) -> list[str]:
        """Return all files named `library` that are closest to `name`, since the search path depends on the
        environment.
        """
        candidates = [candidate for candidate in self._by_base_name.get(library, ()) if candidate != name]
        # The dynamic loader searches the hwcaps directories itself, and only those that the CPU supports.
        candidates = [
            candidate for candidate in candidates if HWCAPS_DIRECTORY not in candidate.split("/")
        ] or candidates
        directories = name.split("/")[:-1]
        prefix_lengths = {
            candidate: len(_get_common_prefix(directories, candidate.split("/")[:-1])) for candidate in candidates
        }
        max_prefix_length = max(prefix_lengths.values(), default=0)
        siblings = [candidate for candidate in candidates if candidate.split("/")[:-1] == directories]
        return siblings or [candidate for candidate in candidates if prefix_lengths[candidate] == max_prefix_length]


def _get_common_prefix(first: list[str], second: list[str]) -> list[tuple[str, str]]:
    return list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
