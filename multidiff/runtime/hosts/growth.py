"""Determines which containers may be rebuilt larger than they were."""

from collections.abc import Sequence

from ..containers.model import Container
from ..formats import ar, elf
from ..ranges import Range, find_uncovered_ranges, is_zeros
from .registry import parse_linked_file
from .wrappers import find_references, find_section_index


def find_growable_offsets(data: memoryview, containers: Sequence[Container]) -> set[int]:
    """Return the offsets of those `containers` of the file `data` that may grow."""
    if not ar.is_resizable(ar.parse_members(data)):
        return set()
    by_image: dict[int, list[Range]] = {}
    for container in containers:
        by_image.setdefault(container.image, []).append(Range(container.offset - container.image, container.size))
    growable_offsets = {
        image.start + offset
        for image in ar.list_object_ranges(data)
        if image.start in by_image
        for offset in _find_growable_in_image(data[image.start : image.end], by_image[image.start])
    }
    return growable_offsets - {container.offset for container in containers if container.pinned}


def _find_growable_in_image(data: memoryview, byte_ranges: list[Range]) -> list[int]:
    if host := parse_linked_file(data):
        byte_ranges = [
            byte_range
            for group in _group_by_exclusive_section(data, host.sections, byte_ranges)
            for byte_range in group
        ]
        all_references = find_references(host, byte_ranges) if byte_ranges and host.can_grow() else []
        return [
            byte_range.start
            for byte_range, references in zip(byte_ranges, all_references, strict=False)
            if references.pointers
        ]
    if image := elf.parse(data):
        # Symbols and relocations refer to the start of each container, so only a section's last one may grow.
        return [
            group[-1].start
            for group in _group_by_exclusive_section(data, image.sections, byte_ranges)
            if image.is_elf64_le
        ]
    is_bare = byte_ranges[0].start == 0
    return [byte_range.start for byte_range in byte_ranges] if is_bare else []


def _group_by_exclusive_section(
    data: memoryview, sections: Sequence[elf.Section], byte_ranges: list[Range]
) -> list[list[Range]]:
    """Group `byte_ranges` by section, and return the groups of the sections that hold nothing else."""
    by_section: dict[int | None, list[Range]] = {}
    for byte_range in byte_ranges:
        by_section.setdefault(find_section_index(sections, byte_range.start), []).append(byte_range)
    return [
        group for index, group in by_section.items() if index is not None and _holds_only(data, sections[index], group)
    ]


def _holds_only(data: memoryview, section: elf.Section, byte_ranges: list[Range]) -> bool:
    gaps = find_uncovered_ranges(
        (Range(byte_range.start - section.offset, byte_range.size) for byte_range in byte_ranges), section.size
    )
    return all(is_zeros(data[section.offset + gap.start : section.offset + gap.end]) for gap in gaps)
