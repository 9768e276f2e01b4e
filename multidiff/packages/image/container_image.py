"""One image of a layout or archive: its config, its layers, and the files that they leave visible or hide."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import IO

from multidiff.packages.archive_package import MAX_LISTS_LINE_COUNT, MAX_LISTS_SIZE
from multidiff.packages.image.blobs import BlobReader, Document, get_field, get_strings, prefix_errors
from multidiff.packages.image.file_system import FileSystem, Node
from multidiff.packages.image.layers import Layer
from multidiff.packages.image.model import MAX_LAYER_COUNT, ImageKey
from multidiff.packages.metadata.file_list import FileList, normalize_path
from multidiff.packages.metadata.file_lists import FileLists, get_list_type
from multidiff.packages.metadata.record import count_lines
from multidiff.runtime.errors import require
from multidiff.runtime.parallel import Progress, split_into_stages


class ImageConfig:
    def __init__(self, blobs: BlobReader, key: ImageKey) -> None:
        self.key = key
        self.document: Document = blobs.read_document(key.config_path)
        with prefix_errors(key.config_path):
            self.diff_ids = get_strings(get_field(self.document, "rootfs", dict), "diff_ids")
            platform_parts = [get_field(self.document, name, str, "") for name in ("os", "architecture", "variant")]
            layer_count = len(key.layer_paths)
            require(layer_count <= MAX_LAYER_COUNT, f"it has {layer_count} layers; the limit is {MAX_LAYER_COUNT}")
            require(len(self.diff_ids) == layer_count, f"it has {len(self.diff_ids)} diff IDs for {layer_count} layers")
        self.platform = "-".join(filter(None, platform_parts))

    def replace_diff_ids(self, diff_ids: Sequence[str]) -> Document:
        return self.document | {"rootfs": self.document["rootfs"] | {"diff_ids": diff_ids}}


class ContainerImage:
    """A node is always interpreted in the last state of the file system that has it, which its `end_index` gives."""

    def __init__(self, config: ImageConfig, prefix: str, layers: Mapping[str, Layer], listing_size: int) -> None:
        """`prefix` distinguishes its files from those of other images. `layers` is keyed by path."""
        self.config, self._prefix = config, prefix
        self.layers = [layers[path] if path else None for path in config.key.layer_paths]
        self.file_system = FileSystem([layer.archive.members if layer else () for layer in self.layers], listing_size)
        self.hard_links: dict[Node, list[Node]] = defaultdict(list)
        """All the names of a file, keyed by the node with its data."""
        self.symlinks: dict[str | None, list[Node]] = defaultdict(list)
        """Keyed by the path at which they end."""
        self._list_types: dict[Node, type[FileList]] = {}
        for node in self.file_system.nodes:
            self.hard_links[node.origin].append(node)
            if node.symlink_target:
                self.symlinks[self.file_system.resolve_path(node.path, node.end_index)].append(node)
            elif node.is_regular and node.is_visible(node.end_index) and (list_type := get_list_type(node.path)):
                self._list_types[node] = list_type

    @property
    def layer_count(self) -> int:
        return len(self.layers)

    @property
    def list_end_indexes(self) -> list[int]:
        """The arguments for which `get_file_lists` is not empty."""
        return list(self._file_lists)

    def get_root(self, end_index: int) -> str:
        """Return the prefix of the relative paths of the nodes with `end_index`."""
        return self._prefix + (f"[hidden by layer {end_index + 1}]/" if end_index < self.layer_count else "")

    def get_relative_path(self, node: Node) -> str:
        return self.get_root(node.end_index) + node.path

    def get_layer(self, layer_index: int) -> Layer:
        layer = self.layers[layer_index]
        assert layer, "a foreign layer has no nodes"
        return layer

    def open_node(self, node: Node) -> IO[bytes]:
        assert node.origin.member
        return self.get_layer(node.origin.layer_index).archive.open_member(node.origin.member)

    def list_links(self, node: Node) -> list[Node]:
        """Return the other hard links and the symbolic links to `node`."""
        names = [name for name in self.hard_links[node.origin] if name.is_visible(node.end_index)]
        links = (*names, *(link for name in names for link in self.symlinks.get(name.path, ())))
        return [link for link in links if link is not node and link.end_index == node.end_index]

    def get_file_lists(self, end_index: int) -> FileLists:
        """Return the RECORDs and conda records that have `end_index`."""
        return self._file_lists.get(end_index) or FileLists([])

    def check_file_lists(self, threads: int, progress: Progress | None) -> list[str]:
        """Return a message for each file of the final file system that differs from its list."""
        file_lists = self.get_file_lists(self.layer_count).list_installed()
        stages = split_into_stages(progress, *(len(file_list.files) for file_list in file_lists))
        nodes = [node for node in self.file_system.nodes if node.end_index == self.layer_count]
        targets = {normalize_path(node.path): target for node in nodes if (target := self._find_regular_target(node))}
        # A dangling link may lead into a volume.
        skipped_keys = {normalize_path(node.path) for node in nodes} - targets.keys()

        def check_list(file_list: FileList, stage: Progress | None) -> list[str]:
            sizes = {key: targets[key].size for key in file_list.files if key in targets}
            return file_list.check_files(sizes, lambda key: self.open_node(targets[key]), threads, stage, skipped_keys)

        return [message for messages in map(check_list, file_lists, stages) for message in messages]

    def _find_regular_target(self, node: Node) -> Node | None:
        path = self.file_system.resolve_path(node.path, node.end_index) if node.symlink_target else node.path
        target = self.file_system.find_node(path or "", node.end_index)
        return target if target and target.is_regular else None

    @functools.cached_property
    def _file_lists(self) -> dict[int, FileLists]:
        """Keyed by end index."""
        size, line_count = sum(node.size for node in self._list_types), 0
        require(size <= MAX_LISTS_SIZE, f"its file lists have {size} bytes, and the limit is {MAX_LISTS_SIZE}")
        resolve_directory = functools.cache(
            lambda end_index, path: self.file_system.resolve_path(path, end_index) or path
        )
        file_lists = defaultdict(list)
        for node, list_type in self._list_types.items():
            with prefix_errors(self.get_relative_path(node)), self.open_node(node) as stream:
                list_type.check_size(node.size)
                contents = stream.read(node.size)
                line_count += 0 if node.path.endswith(".json") else count_lines(contents)
                require(
                    line_count <= MAX_LISTS_LINE_COUNT, f"the file lists have more than {MAX_LISTS_LINE_COUNT} lines"
                )
                resolve = functools.partial(resolve_directory, node.end_index)
                file_lists[node.end_index].append(list_type(node.path, contents, resolve))
        return {end_index: FileLists(lists) for end_index, lists in file_lists.items()}
