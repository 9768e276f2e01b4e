"""Compacts the containers of a library or program, so that the freed pages can be removed from the file."""

from collections.abc import Mapping
from typing import NamedTuple

from ..containers.registry import CONTAINERS
from ..errors import require
from ..formats.elf import Section
from ..ranges import Range, align_up, is_zeros
from .edits import Edits
from .linked import CONTAINER_OVERFLOW, ContainerMove, LinkedFile, Patch, References
from .wrappers import find_section_index


class MovedSection(NamedTuple):
    """A section whose containers no longer fit. All of them move, since tools read only the first section of a name."""

    contents: Edits
    starts: dict[ContainerMove, int]


class Compaction:
    """Assigns each container its new address. All ranges are offsets in the original file."""

    def __init__(self, host: LinkedFile, references: Mapping[ContainerMove, References]) -> None:
        self._host, self._references = host, references
        self._starts: dict[ContainerMove, int] = {}
        self._addresses: dict[ContainerMove, int] = {}
        shrunk = (
            move
            for move, move_references in references.items()
            if move.is_rebuilt and move.fits and not move_references.is_movable
        )
        self.zeros = [Range(move.old.start + move.size, move.old.size - move.size) for move in shrunk]
        """The freed ranges after unmovable containers. Code that knows their old sizes may still read them."""
        self.holes: list[Range] = []
        """The freed ranges that nothing reads."""
        self.vacated = list(self.zeros)
        """All ranges that must not be copied to the new file."""
        self.moved_sections: dict[int, MovedSection] = {}
        """The sections that move, by index."""
        by_section: dict[int, list[ContainerMove]] = {}
        for move in references:
            by_section.setdefault(find_section_index(host.sections, move.old.start) or 0, []).append(move)
        for section_index, moves in by_section.items():
            free_ranges = self._find_free_ranges(host.sections[section_index], moves)
            self.vacated += free_ranges
            if not self._fit_containers(host.sections[section_index], moves, free_ranges):
                self.holes += free_ranges
                self.moved_sections[section_index] = _concatenate_containers(moves)

    def create_patches(self, new_sections: Mapping[int, int]) -> list[Patch]:
        """Return the patches for the containers and their pointers. `new_sections` has each moved section's address."""
        addresses, patches = dict(self._addresses), list[Patch]()
        for section_index, address in new_sections.items():
            addresses.update(
                (move, address + start) for move, start in self.moved_sections[section_index].starts.items()
            )
        patches += [(start, move.contents) for move, start in self._starts.items()]
        for move, move_references in self._references.items():
            if not move_references.is_movable and move.is_rebuilt:
                require(move.fits or move_references.pointers, CONTAINER_OVERFLOW)
                if move.fits:
                    patches.append((move.old.start, move.contents))
            if move_references.is_movable or not move.fits:
                patches += [
                    edit
                    for pointer in move_references.pointers
                    for edit in self._host.retarget_pointer(pointer, addresses[move])
                ]
        return patches

    def _find_free_ranges(self, section: Section, moves: list[ContainerMove]) -> list[Range]:
        """Return the ranges of the movable containers with their trailing padding, merged where they are adjacent."""
        free_ranges: list[Range] = []
        limits = [*(move.old.start for move in moves[1:]), section.offset + section.size]
        for move, limit in zip(moves, limits, strict=True):
            if self._references[move].is_movable:
                end = limit if is_zeros(self._host.data[move.old.end : limit]) else move.old.end
                start = (
                    free_ranges.pop().start if free_ranges and free_ranges[-1].end == move.old.start else move.old.start
                )
                free_ranges.append(Range(start, end - start))
        return free_ranges

    def _fit_containers(self, section: Section, moves: list[ContainerMove], free_ranges: list[Range]) -> bool:
        """Assign the movable containers offsets in `free_ranges`. Return False if they do not all fit in `section`."""
        if not all(move.fits or self._references[move].is_movable for move in moves):
            return False
        unplaced = [move for move in reversed(moves) if self._references[move].is_movable]
        starts, holes, to_address = {}, [], section.address - section.offset
        for free_range in free_ranges:
            end = readable_end = free_range.start
            while unplaced:
                start = align_up(end + to_address, unplaced[-1].alignment) - to_address
                if start + unplaced[-1].size > free_range.end:
                    break
                move = unplaced.pop()
                starts[move], end = start, start + move.size
                # HIP reads a bundle's first page, however short the bundle is.
                readable_end = max(end, start + CONTAINERS[move.kind].ALIGNMENT)
            holes.append(Range(readable_end, free_range.end - readable_end))
        if not unplaced:
            self._starts |= starts
            self._addresses.update((move, start + to_address) for move, start in starts.items())
            self.holes += [hole for hole in holes if hole.size > 0]
        return not unplaced


def _concatenate_containers(moves: list[ContainerMove]) -> MovedSection:
    contents, starts = Edits(0), {}
    for move in moves:
        starts[move] = contents.size = align_up(contents.size, CONTAINERS[move.kind].ALIGNMENT)
        contents.append(move.contents)
    return MovedSection(contents, starts)
