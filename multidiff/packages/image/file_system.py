"""Applies an image's layers in memory, to learn which tar member is at each path and until which layer."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from multidiff.packages.link_resolution import follow_links, list_ancestors
from multidiff.packages.tar_headers import TarMember
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.limits import MAX_PATH_LENGTH, MIB

WHITEOUT_PREFIX = ".wh."
OPAQUE_MARKER = ".wh..wh..opq"
DIRECTORY_MODE = 0o755
"""The mode of an implicit or new directory."""
MAX_LISTING_SIZE = 1024 * MIB
"""For all the images of one input together. Each entry counts as its path and `_NODE_SIZE` bytes."""
_NODE_SIZE = 256


@dataclass(eq=False, slots=True)
class Node:
    """A file, directory or link that one layer creates."""

    path: str
    """Relative to the root, with no symbolic link among its parents."""
    member: TarMember | None
    """None for a directory that only its children imply."""
    layer_index: int
    end_index: int
    """The index of the layer that replaces or deletes it, or else the layer count."""
    link_origin: "Node | None" = None
    """For a hard link, the node that holds the data. It may be in a lower layer."""

    @property
    def origin(self) -> "Node":
        return self.link_origin or self

    @property
    def is_directory(self) -> bool:
        return not self.member or self.member.info.isdir()

    @property
    def is_regular(self) -> bool:
        return bool(self.origin.member and self.origin.member.info.isreg())

    @property
    def size(self) -> int:
        return self.origin.member.info.size if self.origin.member and self.is_regular else 0

    @property
    def symlink_target(self) -> str | None:
        member = self.origin.member
        return member.info.linkname if member and member.info.issym() else None

    def is_visible(self, layer_count: int) -> bool:
        """Return whether it exists once the lowest `layer_count` layers have been applied."""
        return self.layer_index < layer_count <= self.end_index


class FileSystem:
    """Raises Malformed for layers that could not be unpacked. Nothing is created on disk."""

    def __init__(self, layers: Sequence[Sequence[TarMember]], listing_size: int) -> None:
        """`listing_size` is that of the input's earlier images."""
        self.layer_count, self.listing_size = len(layers), listing_size
        self.nodes: list[Node] = []
        self.versions: dict[str, list[Node]] = {}
        """The nodes that each path has had, in order."""
        self.whiteouts: list[dict[str, TarMember]] = [{} for _ in layers]
        """For each layer, keyed by the deleted path. An opaque directory's key ends in a slash."""
        self._current: dict[str, Node] = {}
        self._children: dict[str, set[str]] = defaultdict(set)
        for layer_index, members in enumerate(layers):
            for member in members:
                self._apply_member(member, layer_index)

    def find_node(self, path: str, layer_count: int) -> Node | None:
        """Return the node at the resolved `path` once the lowest `layer_count` layers have been applied."""
        return next((node for node in reversed(self.versions.get(path, ())) if node.is_visible(layer_count)), None)

    def list_children(self, directory: Node) -> list[Node]:
        """Return the nodes in `directory` in the final file system."""
        return [self._current[path] for path in self._children[directory.path]]

    def resolve_path(self, path: str, layer_count: int) -> str | None:
        """Follow symbolic links as a process in the container would, so never above the root. None for a loop."""

        def get_target(candidate: str) -> str | None:
            node = self.find_node(candidate, layer_count)
            return node.symlink_target if node else None

        return follow_links(path, get_target, is_file_system_root=True)

    def _resolve_name(self, name: str, layer_index: int) -> str:
        """Resolve the parents of the member name or hard link target `name`."""
        directory, base_name = posixpath.split(posixpath.normpath(f"/{name.lstrip('/')}")[1:])
        node = self._current.get(directory)
        resolved = directory if node and node.is_directory else self.resolve_path(directory, self.layer_count)
        if resolved is None or len(resolved) >= MAX_PATH_LENGTH:
            raise Malformed(f"layer {layer_index + 1}: {name} is below too many symbolic links")
        return posixpath.join(resolved, base_name)

    def _apply_member(self, member: TarMember, layer_index: int) -> None:
        if (length := max(len(member.info.name), len(member.info.linkname))) >= MAX_PATH_LENGTH:
            raise Malformed(
                f"layer {layer_index + 1} has a name of {length} characters; the limit is {MAX_PATH_LENGTH - 1}"
            )
        path = self._resolve_name(member.info.name, layer_index)
        self._count_entry(path)
        directory, name = posixpath.split(path)
        if name == OPAQUE_MARKER:
            self._apply_whiteout(f"{directory}/", list(self._children[directory]), member, layer_index)
        elif name.startswith(WHITEOUT_PREFIX):
            path = posixpath.join(directory, name.removeprefix(WHITEOUT_PREFIX))
            self._apply_whiteout(path, [path] if path in self._current else [], member, layer_index)
        elif path:
            origin = self._find_link_origin(member, layer_index) if member.info.islnk() else None
            self._create_parents(path, layer_index)
            self._add_node(Node(path, member, layer_index, self.layer_count, origin))

    def _apply_whiteout(self, key: str, paths: list[str], member: TarMember, layer_index: int) -> None:
        """A whiteout deletes only what lower layers created, wherever it is in its own layer."""
        if self.whiteouts[layer_index].setdefault(key, member) is member:
            for node in self._iterate_bottom_up(paths):
                if node.layer_index < layer_index and not self._children.get(node.path):
                    self._delete_node(node, layer_index)

    def _find_link_origin(self, member: TarMember, layer_index: int) -> Node:
        target = self._current.get(self._resolve_name(member.info.linkname, layer_index))
        if not target or target.is_directory:
            name, target_name = member.info.name, member.info.linkname
            raise Malformed(f"layer {layer_index + 1}: {name} is a hard link to {target_name}, which is not a file")
        return target.origin

    def _create_parents(self, path: str, layer_index: int) -> None:
        if not self._is_directory(posixpath.dirname(path)):
            for directory in reversed(list_ancestors(path)):
                if not self._is_directory(directory):
                    self._count_entry(directory)
                    self._add_node(Node(directory, None, layer_index, self.layer_count))

    def _is_directory(self, path: str) -> bool:
        return not path or (path in self._current and self._current[path].is_directory)

    def _add_node(self, node: Node) -> None:
        """A directory merges with an existing one. In every other case, the existing tree is deleted."""
        if (previous := self._current.get(node.path)) and previous.is_directory and node.is_directory:
            previous.end_index = node.layer_index
        elif previous:
            for deleted in self._iterate_bottom_up([node.path]):
                self._delete_node(deleted, node.layer_index)
        self.nodes.append(node)
        self.versions.setdefault(node.path, []).append(node)
        self._current[node.path] = node
        self._children[posixpath.dirname(node.path)].add(node.path)

    def _delete_node(self, node: Node, layer_index: int) -> None:
        node.end_index = layer_index
        del self._current[node.path]
        self._children[posixpath.dirname(node.path)].remove(node.path)

    def _iterate_bottom_up(self, paths: list[str]) -> Iterator[Node]:
        """Yield the nodes at and below `paths`, each after its children."""
        for path in paths:  # Breadth-first: the list grows.
            paths += self._children.get(path, ())
        return (self._current[path] for path in reversed(paths))

    def _count_entry(self, path: str) -> None:
        self.listing_size += len(path) + _NODE_SIZE
        require(
            self.listing_size <= MAX_LISTING_SIZE, f"its file listing exceeds the limit of {MAX_LISTING_SIZE} bytes"
        )
