"""Finds the containers that remain in a packed file's sections.

The archive does not list them, but a section can grow only if all of its contents are known.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..containers import bundle, compressed_bundle, fatbin
from ..containers.model import Container
from ..errors import Malformed
from ..ranges import Range, find_uncovered_ranges, find_zeros_end
from .registry import parse_linked_file
from .wrappers import WRAPPED_SECTIONS


def add_remaining_containers(data: memoryview, containers: Sequence[Container]) -> list[Container]:
    """Return `containers` and the other containers in the wrapped sections, in order. Only the others are read."""
    host, all_containers = parse_linked_file(data), list(containers)
    for section in host.find_sections(*WRAPPED_SECTIONS) if host else ():
        end = section.offset + section.size
        occupied = [
            Range(0, section.offset),
            *(container.byte_range for container in containers if container.offset < end),
        ]
        for gap in find_uncovered_ranges(occupied, end):
            all_containers += _parse_consecutive_containers(data[: gap.end], gap.start)
    return sorted(all_containers, key=lambda container: container.offset)


def _parse_consecutive_containers(data: memoryview, position: int) -> Iterator[Container]:
    with suppress(Malformed):
        while remainder := data[(start := find_zeros_end(data, position)) :]:
            modules = [
                module
                for module in (fatbin, bundle, compressed_bundle)
                if remainder[: len(module.MAGIC)] == module.MAGIC
            ]
            if not modules:
                return
            yield (container := modules[0].parse(data, start))
            position = container.byte_range.end
