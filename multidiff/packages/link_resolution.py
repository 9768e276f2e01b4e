"""Resolves the symbolic links among the members of an archive, without any access to the file system."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from multidiff.runtime.limits import MAX_PATH_LENGTH, MAX_SYMLINK_HOPS

_MAX_COMPONENT_COUNT = 512
"""For one path with the targets of its links. It bounds the work for chains of long targets."""


class LinkResolver:
    """All paths are relative to the archive's root, and so is an absolute target, as in a root file system."""

    def __init__(self, targets: Mapping[str, str]) -> None:
        """`targets` is keyed by the link's path."""
        self._targets = {path: target for path, target in targets.items() if len(target) <= MAX_PATH_LENGTH}
        self._resolved: dict[str, str] = {}

    def resolve_path(self, path: str) -> str:
        """A path with a cycle of links resolves to itself."""
        if path not in self._resolved:
            resolved = follow_links(path, self._targets.get)
            self._resolved[path] = path if resolved is None else resolved
        return self._resolved[path]

    def resolve_parent(self, path: str) -> str:
        directory, name = posixpath.split(path)
        return posixpath.join(self.resolve_path(directory), name)

    def find_links(self, path: str) -> Sequence[str]:
        """Return the links whose chain ends at `path`."""
        return self._links_by_target.get(self.resolve_parent(path), ())

    @functools.cached_property
    def _links_by_target(self) -> dict[str, list[str]]:
        links = defaultdict(list)
        for link in self._targets:
            links[self.resolve_path(link)].append(link)
        return links


def follow_links(path: str, get_target: Callable[[str], str | None], is_file_system_root: bool = False) -> str | None:
    """Return `path` without links, or None for a cycle. `get_target` returns None for a path that is not a link.

    The result starts with `..` if it is outside the root, unless `is_file_system_root`, where `/..` is `/`.
    """
    resolved, pending, hop_count = "", path.split("/")[::-1], 0
    for _ in range(_MAX_COMPONENT_COUNT):
        if not pending:
            return resolved
        name = pending.pop()
        if name == ".." and (is_file_system_root or posixpath.basename(resolved) not in ("", "..")):
            resolved = posixpath.dirname(resolved)
        elif name not in ("", "."):
            candidate = posixpath.join(resolved, name)
            if not (target := get_target(candidate)):
                resolved = candidate
            elif (hop_count := hop_count + 1) > MAX_SYMLINK_HOPS:
                break
            else:
                resolved = "" if target.startswith("/") else resolved
                pending += reversed(target.split("/"))
    return None


def list_ancestors(path: str) -> list[str]:
    """The nearest is first."""
    return [path[:index] for index in reversed(range(len(path))) if path[index] == "/"]
