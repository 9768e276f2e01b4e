"""Finds and rewrites the words of a linked ELF file that hold addresses."""

import struct
from collections.abc import Collection, Iterator

from ...formats import elf
from ...ranges import Range
from ..linked import WORD_SIZE, Pointer
from ..wrappers import WRAPPED_SECTIONS

RELATIVE_RELOCATION = {elf.EM_X86_64: 8, elf.EM_AARCH64: 1027, elf.EM_PPC64: 22, elf.EM_RISCV: 3}
"""The type of a relative relocation, by ELF machine."""
# With -fgpu-rdc, clang's wrapper refers to its bundle by a symbol, which may be exported but is not an interface.
_LINKED_BUNDLE_SYMBOL = b"__hip_fatbin"


def retarget_pointer(image: elf.Elf, pointer: Pointer, target: int) -> Iterator[tuple[int, bytes]]:
    """Yield the writes that make `pointer` hold `target`."""
    if (position := image.get_file_offset(pointer.slot)) is not None:
        yield position, struct.pack("<Q", target)
    if pointer.relocation is not None:
        yield pointer.relocation, elf.RELA_ROW.pack(pointer.slot, RELATIVE_RELOCATION[image.machine], 0, target)


def find_relocations(image: elf.Elf, slots: Collection[int], targets: Range) -> Iterator[Pointer]:
    """Yield the dynamic relocations that fill one of `slots` or point into `targets`."""
    relative, start, end = RELATIVE_RELOCATION.get(image.machine), targets.start, targets.end
    for table in image.sections:
        if table.type == elf.SHT_RELA and table.flags & elf.SHF_ALLOC and table.link < len(image.sections):
            values = [symbol.value for symbol in image.read_symbols(image.sections[table.link])]
            for row, (slot, kind, symbol, target) in enumerate(image.read_rows(table, elf.RELA_ROW)):
                if kind != relative:
                    target = target + values[symbol] if 0 < symbol < len(values) and values[symbol] else 0
                if start <= target < end or slot in slots:
                    yield Pointer(slot, target, table.offset + row * elf.RELA_ROW.size)


def list_exported_addresses(image: elf.Elf) -> Iterator[int]:
    for table in image.sections:
        if table.type == elf.SHT_DYNSYM and table.link < len(image.sections):
            names = bytes(image.read_section(image.sections[table.link]))
            for symbol in image.read_symbols(table):
                is_address = symbol.section and symbol.name and symbol.type != elf.STT_TLS
                if is_address and not names.startswith(_LINKED_BUNDLE_SYMBOL, symbol.name):
                    yield symbol.value


def find_unrelocated_pointers(image: elf.Elf, starts: set[int], wrapper_slots: Collection[int]) -> Iterator[int]:
    """Yield those of `starts` that data holds without a RELA entry: under RELR, or in a program at a fixed address."""
    if image.type == elf.ET_EXEC:
        flags = elf.SHF_ALLOC
    elif any(section.type == elf.SHT_RELR for section in image.sections):
        flags = elf.SHF_ALLOC | elf.SHF_WRITE
    else:
        return
    for section in image.sections:
        if section.type == elf.SHT_PROGBITS and section.flags & flags == flags and section.name not in WRAPPED_SECTIONS:
            skipped = -section.address % WORD_SIZE
            contents = image.read_section(section)[skipped:]
            words = contents[: len(contents) // WORD_SIZE * WORD_SIZE].cast("Q")
            if not starts.isdisjoint(words):
                slots = range(section.address + skipped, section.address + section.size, WORD_SIZE)
                yield from (
                    word
                    for slot, word in zip(slots, words, strict=False)
                    if word in starts and slot not in wrapper_slots
                )
