"""The ELF implementation of `LinkedFile`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from ... import packed
from ...formats import elf
from ...ranges import Range, align_up
from ..compaction import Compaction
from ..edits import Extent
from ..linked import PAGE_SIZE, ContainerMove, LinkedFile, Patch, Pointer, References
from . import code_references, constructors, membership, pointers, relinking
from .program_table import find_spare_program_header
from .relinking import NewSection, NewSegment, Relinker

MACHINE_NAMES = {elf.EM_X86_64: "x86_64", elf.EM_AARCH64: "aarch64"}
AnyRelinker = TypeVar("AnyRelinker", bound=Relinker)


class LinkedElf(LinkedFile):
    def __init__(self, image: elf.Elf) -> None:
        self.image, self.data, self.sections = image, image.data, image.sections
        self.machine = MACHINE_NAMES.get(image.machine) if image.is_elf64_le else None
        self.is_program = image.is_elf64_le and image.is_program

    def is_truncated(self) -> bool:
        return self.image.section_table > 0 and not self.sections

    def get_file_offset(self, address: int) -> int | None:
        return self.image.get_file_offset(address)

    def read_pointer(self, slot: int) -> int:
        return self.image.read_word(slot)

    def find_relocations(self, slots: Collection[int], targets: Range) -> Iterator[Pointer]:
        return pointers.find_relocations(self.image, slots, targets)

    def find_unrelocated_uses(self, starts: set[int], wrapper_slots: Collection[int]) -> Iterator[int]:
        yield from pointers.list_exported_addresses(self.image)
        yield from pointers.find_unrelocated_pointers(self.image, starts, wrapper_slots)
        yield from code_references.find_addresses_in_code(self.image, starts)

    def retarget_pointer(self, pointer: Pointer, target: int) -> Iterator[Patch]:
        return pointers.retarget_pointer(self.image, pointer, target)

    def find_layout_problem(self) -> str | None:
        return (
            relinking.find_layout_problem(self.image)
            if self.image.is_elf64_le
            else "it is not 64-bit and little-endian"
        )

    def has_trailer(self) -> bool:
        return relinking.has_trailer(self.image)

    def can_grow(self) -> bool:
        can_repoint = self.image.is_elf64_le and self.image.machine in pointers.RELATIVE_RELOCATION
        return can_repoint and find_spare_program_header(self.image, at_any_cost=True) is not None

    def compact(self, source: Extent, references: Mapping[ContainerMove, References]) -> Relinker:
        return self.compact_with(Relinker, source, references)

    def compact_with(
        self,
        create_relinker: Callable[..., AnyRelinker],
        source: Extent,
        references: Mapping[ContainerMove, References],
        added_segments: int = 0,
        dropped_sections: Collection[int] = (),
    ) -> AnyRelinker:
        """The layout reserves program headers for `added_segments` more segments."""
        compaction = Compaction(self, references)
        relinker = create_relinker(
            self.image,
            source,
            vacated=compaction.vacated,
            holes=compaction.holes,
            zeros=compaction.zeros,
            added_segments=added_segments + bool(compaction.moved_sections),
            moved_sections=compaction.moved_sections,
            dropped_sections=dropped_sections,
        )
        sections, start = [], 0
        for section_index, moved_section in compaction.moved_sections.items():
            sections.append(NewSection(section_index, start, moved_section.contents))
            start = align_up(start + moved_section.contents.size, PAGE_SIZE)
        base = relinker.add_segments([NewSegment(elf.PF_R, sections)], PAGE_SIZE) if sections else 0
        addresses = (base + section.start for section in sections)
        relinker.patches += compaction.create_patches(dict(zip(compaction.moved_sections, addresses, strict=True)))
        return relinker

    def remove_loader(self, source: Extent, references: Mapping[ContainerMove, References], displaced: int) -> Relinker:
        loader_sections = [
            index for index, section in enumerate(self.sections) if section.name.startswith(packed.ARCHIVE_SECTION)
        ]
        loader_addresses = next(
            (Range(section.address, section.size) for section in self.find_sections(packed.CODE_SECTION)), Range(0, 0)
        )
        relinker = self.compact_with(Relinker, source, references, dropped_sections=loader_sections)
        relinker.patches += constructors.restore_constructor(self.image, loader_addresses, displaced)
        relinker.patches += membership.remove_store_dependency(self.image)
        return relinker
