"""Splits the compiled Linux stub into parts that can be embedded in another file."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from multidiff import checkout
from multidiff.core.loader import ENTRY_SYMBOL, STUB_PATH
from multidiff.packing.host import Unpackable
from multidiff.packing.stubs import trampolines
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.elf.file import MACHINE_NAMES
from multidiff.runtime.hosts.elf.pointers import RELATIVE_RELOCATION


class StubRelocation(NamedTuple):
    slot: int
    name: bytes
    """The name of a libc function. It is empty if the slot points at `target`, an address in the stub."""
    target: int
    is_optional: bool


class MemoryImage(NamedTuple):
    address: int
    contents: bytes


@dataclass(frozen=True)
class Stub:
    """A compiled loader. Addresses are relative to the stub, and its constants, code and data never share a page."""

    can_defer: ClassVar[bool] = True
    """Whether the stub can wait until the vendor's runtime reports its GPUs."""
    machine: int
    constants: MemoryImage
    code: MemoryImage
    data: MemoryImage
    entry: int
    trampoline: int
    """The address that the dynamic loader calls. The trampoline overwrites the unused lazy-binding code."""
    relocations: list[StubRelocation]
    path: Path
    """The path of the library that the stub was extracted from."""
    frames: MemoryImage = field(default=MemoryImage(0, b""), kw_only=True)
    """The stub's `.eh_frame`, which `constants` omits."""
    system_call: int = field(default=0, kw_only=True)
    """On AArch64, the address of the routine that `process/startup.py` calls to make a system call."""

    @property
    def size(self) -> int:
        return len(self.constants.contents) + len(self.code.contents)

    def build_code(self, descriptor: int) -> bytes:
        """Return the code, with a trampoline that passes `descriptor` to the entry point as its fourth argument."""
        jump = trampolines.encode_direct_jump(self.machine, self.trampoline, descriptor, self.entry)
        return _overwrite_bytes(self.code, self.trampoline, jump).contents


@functools.cache
def load_stub(machine: int, variant: str) -> Stub:
    path = Path(checkout.PACKAGE, STUB_PATH.format(variant=variant, machine=MACHINE_NAMES[machine]))
    checkout.rebuild_stub_if_stale(str(path), MACHINE_NAMES[machine])
    if not path.exists():
        raise Unpackable(f"this build of multidiff has no loader for {MACHINE_NAMES[machine]}")
    image = elf.parse(memoryview(path.read_bytes()))
    assert image
    (symbol_table,), (string_table,) = image.find_sections(".dynsym"), image.find_sections(".dynstr")
    symbols, strings = list(image.read_symbols(symbol_table)), bytes(image.read_section(string_table))
    names = [strings[symbol.name :].partition(b"\0")[0] for symbol in symbols]
    relocations = [
        StubRelocation(slot, b"", addend, False)
        if kind == RELATIVE_RELOCATION[machine]
        else StubRelocation(slot, names[symbol], 0, symbols[symbol].binding == elf.STB_WEAK)
        for table in image.sections
        if table.type == elf.SHT_RELA
        for slot, kind, symbol, addend in image.read_rows(table, elf.RELA_ROW)
    ]
    constants, code, data = (_extract_sections(image, flag) for flag in (0, elf.SHF_EXECINSTR, elf.SHF_WRITE))
    entry = symbols[names.index(ENTRY_SYMBOL.encode())].value
    trampoline, (eh_frame,) = image.find_sections(".plt")[0].address, image.find_sections(".eh_frame")
    frames = MemoryImage(eh_frame.address, bytes(image.read_section(eh_frame)))
    constants = MemoryImage(
        constants.address, constants.contents[: image.find_sections(".eh_frame_hdr")[0].address - constants.address]
    )
    system_call = trampoline + trampolines.DIRECT_JUMP_SIZE if machine == elf.EM_AARCH64 else 0
    if system_call:
        code = _overwrite_bytes(code, system_call, trampolines.AARCH64_SYSTEM_CALL)
    return Stub(
        machine, constants, code, data, entry, trampoline, relocations, path, frames=frames, system_call=system_call
    )


def _overwrite_bytes(memory: MemoryImage, address: int, replacement: bytes) -> MemoryImage:
    offset = address - memory.address
    return MemoryImage(
        memory.address, memory.contents[:offset] + replacement + memory.contents[offset + len(replacement) :]
    )


def _extract_sections(image: elf.Elf, flag: int) -> MemoryImage:
    """Concatenate the loaded sections whose permission is `flag`, except the dynamic loader's tables."""
    sections = [
        header
        for header in image.read_section_headers()
        if header.flags & (elf.SHF_ALLOC | elf.SHF_WRITE | elf.SHF_EXECINSTR) == elf.SHF_ALLOC | flag
        and header.type in (elf.SHT_PROGBITS, elf.SHT_NOBITS)
    ]
    start = sections[0].address
    memory = bytearray(sections[-1].address + sections[-1].size - start)
    for section in sections:
        if section.type != elf.SHT_NOBITS:
            position = section.address - start
            memory[position : position + section.size] = image.data[section.offset :][: section.size]
    return MemoryImage(start, bytes(memory))
