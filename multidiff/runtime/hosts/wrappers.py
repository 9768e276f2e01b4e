"""Finds the pointers from a linked file to its containers, which determine whether the containers can move."""

import bisect
import struct
from collections.abc import Sequence

from ..formats.elf import Section
from ..ranges import Range
from .linked import WORD_SIZE, LinkedFile, Pointer, References

_WRAPPER_SECTIONS = (".nvFatBinSegment", ".nvFatBinSegmentAlt", ".hipFatBinSegment")
RELOCATABLE_SECTION = "__nv_relfatbin"
WRAPPED_SECTIONS = (".nv_fatbin", RELOCATABLE_SECTION, ".hip_fatbin")
"""In other sections, the zeros after a container may be program data instead of padding."""
_WRAPPER = struct.Struct("<IIQQ")
_CUDA_MAGIC, _HIP_MAGIC = 0x466243B1, 0x48495046
_WRAPPER_MAGICS = (_CUDA_MAGIC, _HIP_MAGIC)
_CONTAINER_FIELD, _ARRAY_FIELD = 8, 16
_VERSION_WITH_ARRAY = 2
START_OF_WRAPPER_WITH_ARRAY = _VERSION_WITH_ARRAY << 32 | _CUDA_MAGIC
"""The first word of a wrapper from nvlink, which also points to an array of the linked containers."""


def find_section_index(sections: Sequence[Section], offset: int) -> int | None:
    return next((index for index, section in enumerate(sections) if 0 <= offset - section.offset < section.size), None)


def find_references(host: LinkedFile, byte_ranges: Sequence[Range]) -> list[References]:
    """Return the references to the containers at `byte_ranges`, which must be sorted and inside sections."""
    parent_sections = [
        host.sections[find_section_index(host.sections, byte_range.start) or 0] for byte_range in byte_ranges
    ]
    starts = [
        section.address + byte_range.start - section.offset
        for section, byte_range in zip(parent_sections, byte_ranges, strict=True)
    ]
    spans = sorted(Range(start, byte_range.size) for start, byte_range in zip(starts, byte_ranges, strict=True))
    pointers, wrapper_slots = find_pointers(host, Range(spans[0].start, spans[-1].end - spans[0].start))
    by_target: dict[int, list[Pointer]] = {}
    for pointer in pointers.values():
        by_target.setdefault(pointer.target, []).append(pointer)
    wrapped_addresses, sections = (
        {pointers[slot].target for slot in wrapper_slots},
        host.find_sections(*WRAPPED_SECTIONS),
    )
    wrapped_addresses &= {
        start for start, section in zip(starts, parent_sections, strict=True) if section in sections and host.machine
    }
    if wrapped_addresses:
        other_targets = [pointer.target for pointer in pointers.values() if pointer.slot not in wrapper_slots]
        interior_targets = [
            pointers[slot].target for slot in wrapper_slots if pointers[slot].target not in wrapped_addresses
        ]
        for address in (
            *other_targets,
            *interior_targets,
            *host.find_unrelocated_uses(wrapped_addresses, wrapper_slots),
        ):
            span = spans[bisect.bisect(spans, address, key=lambda span: span.start) - 1]
            if span.start <= address < span.end:
                wrapped_addresses.discard(span.start)
    return [References(by_target.get(start, []), start in wrapped_addresses) for start in starts]


def find_pointers(host: LinkedFile, targets: Range) -> tuple[dict[int, Pointer], set[int]]:
    """Return the wrappers' pointers and all relocations into `targets`, keyed by slot, and the wrappers' slots."""
    slots, arrays = set(), []
    for wrappers in host.find_sections(*_WRAPPER_SECTIONS):
        contents, position = host.read_section(wrappers), 0
        while position + _WRAPPER.size <= len(contents):
            magic, version, *_ = _WRAPPER.unpack_from(contents, position)
            address = wrappers.address + position
            # A compiler may align each wrapper to more than its size requires.
            position += _WRAPPER.size if magic in _WRAPPER_MAGICS else WORD_SIZE
            if magic in _WRAPPER_MAGICS:
                slots.add(address + _CONTAINER_FIELD)
                arrays += [address + _ARRAY_FIELD] * (version == _VERSION_WITH_ARRAY)
    pointers = {slot: Pointer(slot, host.read_pointer(slot)) for slot in sorted([*slots, *arrays])}
    pointers.update((pointer.slot, pointer) for pointer in host.find_relocations(set(pointers), targets))
    # nvcc fills these arrays from the other wrappers at startup. An array that is already filled counts too.
    for slot in [pointers.pop(array).target for array in arrays]:
        while (
            targets.start
            <= (element := pointers.get(slot) or Pointer(slot, host.read_pointer(slot))).target
            < targets.end
        ):
            pointers[slot] = element
            slots.add(slot)
            slot += WORD_SIZE
    return pointers, slots & pointers.keys()
