"""Puts the containers back into a packed file whose host code was edited, so that the undo record no longer applies.

This relies only on what the format specifies, and so works for files from every release.
"""

import struct
from collections.abc import Sequence

from .. import packed
from ..containers import bundle, fatbin
from ..containers.model import ContainerKind
from ..errors import require
from ..ranges import Range
from .edits import Contents, Edits, Extent
from .linked import ContainerMove, LinkedFile, Pointer, References, catch_field_overflow
from .registry import parse_linked_file
from .wrappers import WRAPPED_SECTIONS, find_pointers

_ORIGINAL_CONSTRUCTOR_FIELD = struct.Struct("<40xq")
_UNRECOVERABLE = "it was edited after packing, and its wrappers, placeholders or loader sections are missing"


@catch_field_overflow()
def restore_containers(data: memoryview, source: Extent, containers: Sequence[tuple[ContainerKind, Contents]]) -> Edits:
    """Return the edits for the packed file `data`, stored at `source`. `containers` are the moved ones, in order."""
    host = parse_linked_file(data)
    require(host and host.machine and host.find_sections(packed.MANIFEST_SECTION), _UNRECOVERABLE)
    assert host
    manifest, placeholders = host.find_sections(packed.MANIFEST_SECTION)[0], _find_placeholders(host)
    require(len(placeholders) == len(containers) and manifest.size >= _ORIGINAL_CONSTRUCTOR_FIELD.size, _UNRECOVERABLE)
    moves = {
        ContainerMove(kind, byte_range, contents, True): References(pointers, True)
        for (kind, contents), (byte_range, pointers) in zip(containers, placeholders, strict=True)
    }
    (relative_address,) = _ORIGINAL_CONSTRUCTOR_FIELD.unpack_from(data, manifest.offset)
    return host.remove_loader(source, moves, relative_address and manifest.address + relative_address).finish()


def _find_placeholders(host: LinkedFile) -> list[tuple[Range, list[Pointer]]]:
    """Return the placeholders in the order of the moved containers, each with the wrappers' pointers to it."""
    sections = sorted(Range(section.address, section.size) for section in host.find_sections(*WRAPPED_SECTIONS))
    require(sections, _UNRECOVERABLE)
    pointers, wrapper_slots = find_pointers(host, Range(sections[0].start, sections[-1].end - sections[0].start))
    pointers_by_range: dict[Range, list[Pointer]] = {}
    for pointer in sorted(map(pointers.__getitem__, wrapper_slots), key=lambda pointer: pointer.target):
        position = host.get_file_offset(pointer.target)
        for placeholder in (fatbin.EMPTY, bundle.EMPTY, bundle.PLACEHOLDER) if position is not None else ():
            if host.data[position:][: len(placeholder)] == placeholder:
                pointers_by_range.setdefault(Range(position or 0, len(placeholder)), []).append(pointer)
    return list(pointers_by_range.items())
