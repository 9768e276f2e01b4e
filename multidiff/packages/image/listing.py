"""Lists the nodes of all the images of one input as package files."""

import itertools
import stat
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from multidiff.packages.compression import read_chunks
from multidiff.packages.detection import may_hold_device_code
from multidiff.packages.image.blobs import compute_digest
from multidiff.packages.image.container_image import ContainerImage
from multidiff.packages.image.file_system import DIRECTORY_MODE, Node
from multidiff.packages.interface import HEADER_SIZE, PackageFile
from multidiff.packages.metadata.file_lists import is_metadata_path
from multidiff.runtime.schema import FileType


class ImageNode(NamedTuple):
    image: ContainerImage
    node: Node


def list_files(images: Sequence[ContainerImage]) -> dict[PackageFile, ImageNode]:
    """Visible files come before hidden ones, so that they decide how the contents that both share are rewritten."""
    entries = [
        ImageNode(image, node) for image in images for node in image.file_system.nodes if _is_listed(image, node)
    ]
    entries.sort(key=lambda entry: entry.node.end_index < entry.image.layer_count)
    inodes = _assign_inodes([entry for entry in entries if entry.node.is_regular])
    return {_describe_node(*entry, inodes.get(entry.node)): entry for entry in entries}


def _is_listed(image: ContainerImage, node: Node) -> bool:
    """Hidden files are listed, since they are downloaded too. Devices and FIFOs are not."""
    if node.is_directory:
        return node.end_index == image.layer_count
    return node.is_visible(node.end_index) and (node.is_regular or bool(node.symlink_target))


def _assign_inodes(entries: Sequence[ImageNode]) -> dict[Node, Hashable]:
    """Equal binaries with the same names get one inode, and are therefore rewritten once.

    They arise from a layer that only changes owners or modes, and from a layer that several images share.
    """
    groups: dict[Hashable, dict[Node, ContainerImage]] = defaultdict(dict)
    for image, origin in dict.fromkeys((image, node.origin) for image, node in entries):
        paths = [name.path for name in image.hard_links[origin]]
        paths += [link.path for path in paths for link in image.symlinks.get(path, ())]
        groups[frozenset(paths), origin.size][origin] = image
    inodes: dict[Node, Hashable] = {}
    for key, group in groups.items():
        by_member = {origin.member: ImageNode(image, origin) for origin, image in group.items()}
        digests = {member: _hash_binary(entry) for member, entry in by_member.items() if len(by_member) > 1}
        inodes |= {origin: (key, digests.get(origin.member) or origin.member) for origin in group}
    return {node: inodes[node.origin] for _, node in entries}


def _hash_binary(entry: ImageNode) -> str | None:
    """Return None for a file that cannot contain device code."""
    with entry.image.open_node(entry.node) as stream:
        header = stream.read(HEADER_SIZE)
        return compute_digest(itertools.chain([header], read_chunks(stream))) if may_hold_device_code(header) else None


def _describe_node(image: ContainerImage, node: Node, inode: Hashable) -> PackageFile:
    relative_path, member = image.get_relative_path(node), node.origin.member
    mode = stat.S_IMODE(member.info.mode) if member else DIRECTORY_MODE
    if not member or not node.is_regular:
        file_type = FileType.DIRECTORY if node.is_directory else FileType.LINK
        return PackageFile(relative_path, file_type, 0, mode, 0, link_target=node.symlink_target)
    archive = image.get_layer(node.origin.layer_index).archive
    return PackageFile(
        relative_path,
        FileType.REGULAR,
        node.size,
        mode,
        archive.estimate_stored_size(member),
        archive.compression,
        inode=inode,
        is_metadata=is_metadata_path(node.path),
    )
