"""The PE implementation of `LinkedFile`."""

import functools
import struct
from collections.abc import Collection, Iterator, Mapping

from ... import packed
from ...formats import pe
from ...ranges import Range
from ..compaction import Compaction
from ..edits import Extent
from ..linked import WORD_SIZE, ContainerMove, LinkedFile, Patch, Pointer, References
from ..wrappers import WRAPPED_SECTIONS
from . import code_references, rewriting
from .rewriting import Rewriter, get_pe_section_name

OTHER_MACHINE = "it is for another machine than x86-64"
_TLS_CALLBACKS_OFFSET = 24
_TLS_CALLBACK_RECORD = struct.Struct("<q8x")
"""Precedes the loader's TLS callback, and has the offset from itself to the original callback."""
_SIZES = {pe.ADDRESS_64: 8, pe.ADDRESS_32: 4}


class LinkedPe(LinkedFile):
    def __init__(self, image: pe.Pe) -> None:
        self.image, self.data, self.sections = image, image.data, image.sections
        self.machine = "x86_64" if image.machine == pe.MACHINE_X86_64 and image.options.magic else None
        self.is_program, self.is_signed = not image.is_library, image.directories[pe.CERTIFICATES].size > 0

    def get_native_name(self, name: str) -> str:
        return get_pe_section_name(name)

    def is_truncated(self) -> bool:
        return any(
            header.file_size and header.offset + header.file_size > len(self.data) for header in self.image.headers
        )

    def get_file_offset(self, address: int) -> int | None:
        return self.image.get_file_offset(address)

    def read_pointer(self, slot: int) -> int:
        return self.image.read_integer(slot, WORD_SIZE) - self.image.options.base

    @functools.cached_property
    def _relocated(self) -> list[Pointer]:
        image, base = self.image, self.image.options.base
        return [
            Pointer(slot, image.read_integer(slot, _SIZES.get(kind, 0)) - base)
            for slot, kind in image.read_relocations()
        ]

    def find_relocations(self, slots: Collection[int], targets: Range) -> Iterator[Pointer]:
        return (
            pointer
            for pointer in self._relocated
            if pointer.slot in slots or targets.start <= pointer.target < targets.end
        )

    def list_referenced_offsets(self) -> Iterator[int]:
        """Yield the file offsets that are exported, or that a base relocation patches or points at."""
        addresses = [
            *self.image.read_exported_addresses(),
            *(address for pointer in self._relocated for address in pointer[:2]),
        ]
        return (position for position in map(self.get_file_offset, addresses) if position is not None)

    def find_unrelocated_uses(self, starts: set[int], wrapper_slots: Collection[int]) -> Iterator[int]:
        yield from self.image.read_exported_addresses()
        yield from code_references.find_addresses_in_code(self.image, starts)
        if not self.image.directories[pe.RELOCATIONS].size:
            yield from (start for start in starts if self._has_absolute_pointer(start, wrapper_slots))

    def _has_absolute_pointer(self, address: int, wrapper_slots: Collection[int]) -> bool:
        """Search data for `address`, since no relocation marks the pointers of a fixed-address program."""
        low_half = struct.pack("<I", (self.image.options.base + address) & 0xFFFFFFFF)
        wrapped = self.find_sections(*WRAPPED_SECTIONS)
        for section in (section for section in self.sections if section not in wrapped):
            contents, position = bytes(self.read_section(section)), -1
            while (position := contents.find(low_half, position + 1)) >= 0:
                if section.address + position not in wrapper_slots:
                    return True
        return False

    def retarget_pointer(self, pointer: Pointer, target: int) -> Iterator[Patch]:
        if (position := self.get_file_offset(pointer.slot)) is not None:
            yield position, struct.pack("<Q", self.image.options.base + target)

    def is_relocated(self, slot: int) -> bool:
        """Return whether the pointer at `slot` is valid at every base address at which the file can be loaded."""
        has_fixed_base = not self.image.directories[pe.RELOCATIONS].size
        return has_fixed_base or any(pointer.slot == slot for pointer in self._relocated)

    def find_layout_problem(self) -> str | None:
        return rewriting.find_layout_problem(self.image) if self.machine else OTHER_MACHINE

    def has_trailer(self) -> bool:
        return rewriting.has_trailer(self.image)

    def can_grow(self) -> bool:
        """A signed file cannot grow: that would invalidate the signature, which a full extraction must preserve."""
        is_fixed = self.find_layout_problem() or self.has_trailer() or self.is_signed
        return not is_fixed and rewriting.count_spare_headers(self.image) >= len(WRAPPED_SECTIONS)

    def compact(
        self,
        source: Extent,
        references: Mapping[ContainerMove, References],
        added_sections: int = 0,
        dropped_sections: Collection[int] = (),
    ) -> Rewriter:
        """The layout reserves headers for `added_sections` more sections."""
        compaction = Compaction(self, references)
        dropped = [self.sections[index].byte_range for index in dropped_sections]
        rewriter = Rewriter(
            self.image,
            source,
            vacated=[*compaction.vacated, *dropped],
            zeros=[*compaction.holes, *compaction.zeros, *dropped],
            added_sections=added_sections + len(compaction.moved_sections),
            unnamed_sections=compaction.moved_sections,
        )
        addresses = {
            index: rewriter.add_section(self.sections[index].name, pe.DATA | pe.READABLE, moved_section.contents)
            for index, moved_section in compaction.moved_sections.items()
        }
        rewriter.patches += compaction.create_patches(addresses)
        return rewriter

    def patch_entry_point(self, address: int) -> list[Patch]:
        return [(self.image.signature + pe.ENTRY_AT, struct.pack("<I", address))]

    def find_first_tls_callback(self) -> Pointer | None:
        """Return the first element of the array of TLS callbacks, or None if the file has none."""
        directory = self.image.directories[pe.TLS].start
        slot = self.read_pointer(directory + _TLS_CALLBACKS_OFFSET)
        has_callback = directory and self.image.read_integer(slot, WORD_SIZE)
        return Pointer(slot, self.read_pointer(slot)) if has_callback else None

    def find_displaced_tls_callback(self) -> Pointer | None:
        """Return the original value of the first TLS callback, or None if the loader has not replaced one."""
        callback = self.find_first_tls_callback()
        if not callback:
            return None
        record_address = callback.target - _TLS_CALLBACK_RECORD.size
        for code in self.find_sections(packed.CODE_SECTION):
            if code.address <= record_address < callback.target < code.address + code.size:
                (offset,) = _TLS_CALLBACK_RECORD.unpack_from(self.read_section(code), record_address - code.address)
                return callback._replace(target=record_address + offset)
        return None

    def remove_loader(self, source: Extent, references: Mapping[ContainerMove, References], displaced: int) -> Rewriter:
        """The loader's sections remain, unnamed, because the import, function and guard tables refer to them."""
        dropped = self.find_sections(packed.ARCHIVE_SECTION, packed.UNDO_SECTION)
        rewriter = self.compact(source, references, dropped_sections=list(map(self.sections.index, dropped)))
        rewriter.remove_names(packed.WINDOWS_SECTIONS.values())
        rewriter.patches += self.patch_entry_point(displaced)
        if callback := self.find_displaced_tls_callback():
            rewriter.patches += self.retarget_pointer(callback, callback.target)
        return rewriter
