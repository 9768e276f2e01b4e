"""Turns the changes to one image's files into edits of its layers."""

import copy
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.file_system import get_permissions
from multidiff.packages.image.container_image import ContainerImage
from multidiff.packages.image.file_system import DIRECTORY_MODE, OPAQUE_MARKER, WHITEOUT_PREFIX, Node
from multidiff.packages.link_resolution import list_ancestors
from multidiff.packages.metadata.file_lists import ListEdits
from multidiff.packages.tar_archive import NewMember, TarEdits
from multidiff.packages.tar_headers import TarMember, create_member_info
from multidiff.runtime.errors import Malformed, require

_WHITEOUT_MODE = 0o644


class Addition(NamedTuple):
    """A new file, such as a store."""

    path: str
    contents: Path
    dependents: Sequence[Node]
    """The replaced files that need it."""


class ImageChanges(NamedTuple):
    replaced: dict[Node, Path]
    removed: set[Node]
    added: list[Addition]


def plan_layer_edits(image: ContainerImage, changes: ImageChanges, scratch_directory: Path) -> dict[int, TarEdits]:
    """Return the edits of each layer that changes, by index. They include the RECORDs and conda records."""
    planner = _LayerEditPlanner(image)
    for node, contents in (changes.replaced | _write_file_lists(image, changes, scratch_directory)).items():
        planner.replace_file(node, contents)
    planner.remove_nodes(changes.removed)
    for addition in changes.added:
        planner.add_file(addition)
    return planner.edits


def _write_file_lists(image: ContainerImage, changes: ImageChanges, scratch_directory: Path) -> dict[Node, Path]:
    """A list follows the files that are visible together with it, whichever layers they are in."""
    outputs: dict[Node, Path] = {}
    for end_index in image.list_end_indexes:
        file_lists = image.get_file_lists(end_index)
        edits = ListEdits(removed={node.path for node in changes.removed if node.is_visible(end_index)})
        for node, contents in changes.replaced.items():
            if node.is_visible(end_index):
                edits.changed |= {name.path: contents for name in (node, *image.list_links(node))}
        for path, contents, dependents in changes.added:
            for node in (node for node in dependents if node.is_visible(end_index)):
                for list_path in file_lists.get_distribution(node.path).list_paths:
                    edits.added.setdefault(list_path, {})[path] = contents
        for path, contents in file_lists.write_updated_lists(edits, scratch_directory).items():
            list_node = image.file_system.find_node(path, end_index)
            assert list_node
            outputs[list_node] = contents
    return outputs


class _LayerEditPlanner:
    def __init__(self, image: ContainerImage) -> None:
        self._image, self._file_system = image, image.file_system
        self.edits: dict[int, TarEdits] = defaultdict(TarEdits)
        self._added_directories: set[tuple[int, str]] = set()

    def replace_file(self, node: Node, contents: Path) -> None:
        """The data is replaced where it is, so hard links from later layers follow."""
        assert node.origin.member
        self.edits[node.origin.layer_index].replaced[node.origin.member] = contents

    def remove_nodes(self, nodes: Collection[Node]) -> None:
        files = {name for node in nodes if not node.is_directory for name in self._image.hard_links[node.origin]}
        for node in files:
            self._remove_members(node.path, node.layer_index)
            if self._exposes_lower_node(node):
                assert node.member
                path = posixpath.join(posixpath.dirname(node.path), WHITEOUT_PREFIX + posixpath.basename(node.path))
                whiteout = create_member_info(path, tarfile.REGTYPE, _WHITEOUT_MODE, node.member)
                self.edits[node.layer_index].inserted.setdefault(node.member, []).insert(0, NewMember(whiteout))
        for directory in sorted(self._find_implicit_parents(files).difference(nodes), key=lambda node: node.path):
            # It would disappear together with its last file.
            info = tarfile.TarInfo(directory.path)
            info.type, info.mode = tarfile.DIRTYPE, DIRECTORY_MODE
            self._append_member(info, directory.layer_index)
        for directory in (node for node in nodes if node.is_directory):
            children = self._file_system.list_children(directory)
            is_emptied = all(child in files and child.layer_index == directory.layer_index for child in children)
            if is_emptied and directory.member and len(self._file_system.versions[directory.path]) == 1:
                self._remove_members(directory.path, directory.layer_index)

    def add_file(self, addition: Addition) -> None:
        """The file goes into the lowest layer of its dependents, unless a later layer would hide it there."""
        end_index = max(node.end_index for node in addition.dependents)
        directory, name = posixpath.split(addition.path)
        if (resolved_directory := self._file_system.resolve_path(directory, end_index)) is None:
            raise Malformed(f"{directory} is a loop of symbolic links")
        path = posixpath.join(resolved_directory, name)
        first = min(addition.dependents, key=lambda node: node.layer_index)
        layer_index = max([first.layer_index, *self._list_hiding_layers(path, end_index)])
        require(layer_index < end_index, f"{path} cannot be added, since one of its parents is not a directory")
        assert first.member
        for ancestor in reversed(list_ancestors(path)):
            self._add_directory(ancestor, layer_index, first.member)
        self._remove_members(path, layer_index)
        if whiteout := self._file_system.whiteouts[layer_index].get(path):
            self.edits[layer_index].removed.add(whiteout)
        mode = get_permissions(addition.contents.stat())
        self._append_member(
            create_member_info(path, tarfile.REGTYPE, mode, first.member), layer_index, addition.contents
        )

    def _find_implicit_parents(self, nodes: Collection[Node]) -> set[Node]:
        parents = (self._file_system.find_node(posixpath.dirname(node.path), node.layer_index + 1) for node in nodes)
        return {parent for parent in parents if parent and not parent.member}

    def _exposes_lower_node(self, node: Node) -> bool:
        """Return whether a lower layer's node would reappear without `node`."""
        is_whited_out = node.path in self._file_system.whiteouts[node.layer_index]
        has_lower_node = bool(self._file_system.find_node(node.path, node.layer_index))
        return has_lower_node and node.is_visible(node.end_index) and not is_whited_out

    def _list_hiding_layers(self, path: str, end_index: int) -> list[int]:
        """Return the layers below which a new file at `path` would not be visible at `end_index`."""
        ancestors, versions = list_ancestors(path), self._file_system.versions
        keys = {path, *ancestors, *(f"{directory}/" for directory in ("", *ancestors))}
        whiteouts = self._file_system.whiteouts[:end_index]
        obstacles = [node for ancestor in ancestors for node in versions.get(ancestor, ()) if not node.is_directory]
        return [
            *(index for index, layer_whiteouts in enumerate(whiteouts) if layer_whiteouts.keys() & keys),
            *(node.layer_index for node in versions.get(path, ()) if node.layer_index < end_index),
            *(node.end_index for node in obstacles if node.layer_index < end_index),
        ]

    def _add_directory(self, path: str, layer_index: int, template: TarMember) -> None:
        """A lower layer's directory is repeated, since an overlay file system would reset its owner and mode."""
        node = self._file_system.find_node(path, layer_index + 1)
        needs_no_member = node and (not node.member or node.layer_index == layer_index)
        if needs_no_member or (layer_index, path) in self._added_directories:
            return
        self._added_directories.add((layer_index, path))
        if node and node.member:
            info = copy.copy(node.member.info)
        else:
            info = create_member_info(path, tarfile.DIRTYPE, DIRECTORY_MODE, template)
        self._append_member(info, layer_index)
        # In one layer, a path is either a whiteout or a directory. An opaque directory hides the same files.
        if whiteout := self._file_system.whiteouts[layer_index].get(path):
            self.edits[layer_index].removed.add(whiteout)
            marker = create_member_info(f"{path}/{OPAQUE_MARKER}", tarfile.REGTYPE, _WHITEOUT_MODE, template)
            self._append_member(marker, layer_index)

    def _remove_members(self, path: str, layer_index: int) -> None:
        nodes = (node for node in self._file_system.versions.get(path, ()) if node.layer_index == layer_index)
        self.edits[layer_index].removed.update(node.member for node in nodes if node.member)

    def _append_member(self, info: tarfile.TarInfo, layer_index: int, contents: Path | None = None) -> None:
        last_member = self._image.get_layer(layer_index).archive.members[-1]
        self.edits[layer_index].inserted.setdefault(last_member, []).append(NewMember(info, contents))
