"""Writes rebuilt containers into their file: at the old offset if they fit, and otherwise at a new one."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import system
from ..containers.model import Container
from ..containers.registry import CONTAINERS, MAGICS
from ..errors import require
from ..formats import ar
from ..ranges import Range, align_up, map_file
from .editing import edit_host
from .edits import AssembledContainer, Edits, Extent
from .linked import ContainerMove
from .remaining_containers import add_remaining_containers
from .unpacking import restore_containers

_TEMPORARY_SUFFIX = ".new"


def place_containers(path: Path, containers: Sequence[Container], rebuilt: Mapping[int, AssembledContainer]) -> None:
    """Write the `rebuilt` containers, keyed by their old offsets, into the file at `path`, which has holes there."""
    # Windows can neither truncate nor replace a mapped file, so those steps come last.
    size = _write_changes(path, containers, rebuilt)
    if size is None:
        system.replace(path.with_suffix(_TEMPORARY_SUFFIX), path)
    else:
        os.truncate(path, size)


def _write_changes(
    path: Path, containers: Sequence[Container], rebuilt: Mapping[int, AssembledContainer]
) -> int | None:
    """Edit the file and return its new size, or write a new file beside it and return None."""
    touched = {container.image for container in containers if container.offset in rebuilt}
    moves: dict[int, list[ContainerMove]] = defaultdict(list)
    with path.open("r+b") as file:
        descriptor = file.fileno()
        data = map_file(descriptor)
        for container in (
            container for container in add_remaining_containers(data, containers) if container.image in touched
        ):
            old = Range(container.offset - container.image, container.size)
            contents = rebuilt.get(container.offset) or Extent(descriptor, container.byte_range)
            moves[container.image].append(ContainerMove(container.kind, old, contents, container.offset in rebuilt))
        images = {image.start: image for image in ar.list_object_ranges(data)}
        require(
            touched <= images.keys(),
            f"container offsets {sorted(touched - images.keys())} are outside every object file",
        )
        edits = {
            start: _edit_object(data, Extent(descriptor, images[start]), moves[start]) for start in sorted(touched)
        }
        if all(edit.keeps_original and edit.size == images[start].size for start, edit in edits.items()):
            for start, edit in edits.items():
                edit.apply(descriptor, start)
            return len(data)
        if ar.parse_members(data):
            _rewrite_static_library(path, data, descriptor, edits)
        elif edits[0].keeps_original:
            edits[0].apply(descriptor)
            return edits[0].size
        else:
            _write_temporary_file(path, edits[0])
    return None


def place_in_packed_file(
    path: Path,
    containers: Sequence[Container],
    rebuilt: Mapping[int, AssembledContainer],
    packed: memoryview,
    source: Extent,
) -> None:
    """Like `place_containers`, but take all host code from the file `packed`, which is stored at `source`."""
    with path.open("rb") as file:
        contents = [
            (container.kind, rebuilt.get(container.offset) or Extent(file.fileno(), container.byte_range))
            for container in containers
        ]
        _write_temporary_file(path, restore_containers(packed, source, contents))
    system.replace(path.with_suffix(_TEMPORARY_SUFFIX), path)


def _edit_object(file: memoryview, source: Extent, moves: Sequence[ContainerMove]) -> Edits:
    data = file[source.byte_range.start : source.byte_range.end]
    require(
        moves[0].old.start >= 0 and moves[-1].old.end <= len(data),
        f"a container ends beyond its object file of {len(data)} bytes",
    )
    is_bare = moves[0].old.start == 0 or any(data[: len(magic)] == magic for magic in MAGICS)
    return _edit_bare_containers(data, moves) if is_bare else edit_host(data, source, moves)


def _edit_bare_containers(data: memoryview, moves: Sequence[ContainerMove]) -> Edits:
    """Compact a file that consists only of containers. Nothing points into such a file."""
    edits, copied = Edits(0, keeps_original=False), 0
    for move in moves:
        edits.append(bytes(data[copied : move.old.start]).rstrip(b"\0"))
        alignment = min(CONTAINERS[move.kind].ALIGNMENT, move.old.start & -move.old.start or 1)
        edits.size = align_up(edits.size, alignment)
        edits.append(move.contents)
        copied = move.old.end
    edits.append(bytes(data[copied:]))
    return edits


def _write_temporary_file(path: Path, edits: Edits) -> None:
    with path.with_suffix(_TEMPORARY_SUFFIX).open("xb") as file:
        edits.write_into(file)


def _rewrite_static_library(path: Path, data: memoryview, descriptor: int, edits: Mapping[int, Edits]) -> None:
    """Lay a static library out again around objects that changed size."""
    members, library = ar.parse_members(data), Edits(0)
    require(ar.is_resizable(members), "an object changed size in a static library that cannot be resized")
    library.append(ar.MAGIC)
    moved = {}
    for member in members:
        edit = edits.get(member.contents.start) or Edits(member.contents.size)
        moved[member.header] = library.size
        library.append(ar.resize_header(bytes(data[member.header : member.contents.start]), edit.size))
        if edit.keeps_original:
            library.writes.append((library.size, Extent(descriptor, member.contents)))
        library.writes += [(library.size + position, contents) for position, contents in edit.writes]
        library.size += edit.size
        library.append(b"\n" * (edit.size % 2))
    library.append(bytes(data[align_up(members[-1].contents.end, 2) :]))
    for member in filter(ar.is_symbol_table, members):
        table = ar.relink_symbols(member, bytes(data[member.contents.start : member.contents.end]), moved)
        library.writes.append((moved[member.header] + ar.HEADER_SIZE, table))
    _write_temporary_file(path, library)
