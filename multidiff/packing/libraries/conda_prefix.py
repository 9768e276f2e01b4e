"""Keeps conda's build prefix out of everything that packing adds to a file.

Conda replaces that prefix wherever it occurs in an installed file, which would corrupt an archive or a manifest.
A container that holds the prefix therefore stays in the library, where conda edits it as it would in the original.
Each `placeholder` is the prefix that the library's package records, or is empty.
"""

import dataclasses
import os
import re
from collections.abc import Callable

from multidiff.packing.host import Host, Unpackable
from multidiff.packing.libraries.device_code import read_entries
from multidiff.runtime import packed
from multidiff.runtime.containers.model import Container
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.ranges import Bytes
from multidiff.runtime.stores import MEMBERS_SECTION

HOLDS_PREFIX = "it contains conda's build prefix, which conda replaces on installation"
# conda-build and rattler-build pad the prefix with the first marker. Old recipes use the second as the prefix.
_PREFIX_MARKERS = (b"_placehold_placehold", b"/opt/anaconda1anaconda2anaconda3")
_DATA_SECTIONS = (packed.ARCHIVE_SECTION, packed.MANIFEST_SECTION, packed.UNDO_SECTION, MEMBERS_SECTION)


class PrefixInOutput(Unpackable):
    """The archive stores decompressed code verbatim, and that code contains the prefix."""


def exclude_stored_prefix(host: Host, placeholder: bytes = b"") -> Host:
    """Mark as unmovable the containers whose stored bytes contain the prefix. Raises Unpackable if none is left."""
    data = host.file.data
    return _exclude_containers(
        host, lambda container: _has_prefix(data[container.offset : container.byte_range.end], placeholder)
    )


def exclude_compressed_prefix(host: Host, placeholder: bytes = b"") -> Host:
    """Mark as unmovable the containers whose decompressed code contains the prefix. Raises Unpackable likewise."""
    return _exclude_containers(
        host, lambda container: any(_has_prefix(code, placeholder) for code in read_entries(container, host.file.data))
    )


def check_added_sections(data: memoryview, placeholder: bytes = b"") -> None:
    """Raise PrefixInOutput if conda would edit a section that packing added to the file `data`."""
    file = parse_linked_file(data)
    assert file
    if any(_has_prefix(file.read_section(section), placeholder) for section in file.find_sections(*_DATA_SECTIONS)):
        raise PrefixInOutput(HOLDS_PREFIX)


def _has_prefix(data: Bytes, placeholder: bytes) -> bool:
    # During a build, a prefix that is not padded can be recognised only by the environment.
    build_prefix = os.environ.get("PREFIX", "") if os.environ.get("CONDA_BUILD") else ""
    markers = filter(None, (*_PREFIX_MARKERS, os.fsencode(build_prefix), placeholder))
    return any(re.search(re.escape(marker), data) for marker in markers)


def _exclude_containers(host: Host, is_excluded: Callable[[Container], bool]) -> Host:
    excluded = list(filter(is_excluded, host.containers))
    if not excluded:
        return host
    unmovable = {**host.unmovable, HOLDS_PREFIX: [*host.unmovable.get(HOLDS_PREFIX, ()), *excluded]}
    excluded_offsets = {container.offset for container in excluded}
    movable = [container for container in host.containers if container.offset not in excluded_offsets]
    if not movable:
        raise Unpackable(HOLDS_PREFIX, unmovable)
    references = {container.offset: host.references[container.offset] for container in movable}
    return dataclasses.replace(host, containers=movable, references=references, unmovable=unmovable)
