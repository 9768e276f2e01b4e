"""Splits the compiled Windows stub into parts that can be embedded in another file."""

import functools
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from multidiff import checkout
from multidiff.core.language import get_dtype
from multidiff.core.loader import TLS_CALLBACK_SYMBOL, WINDOWS_ENTRY_SYMBOL, WINDOWS_STUB_PATH
from multidiff.core.loader.windows.start import TlsCallbackRecord
from multidiff.packing.host import Unpackable
from multidiff.packing.stubs import trampolines
from multidiff.packing.stubs.stub import MemoryImage, Stub
from multidiff.runtime.formats import elf, pe
from multidiff.runtime.ranges import align_up

_MACHINE = "win_amd64"
_SLOT_SIZE, _SLOT_COUNT = 16, 3
"""The code ends with the entry point's trampoline, a `TlsCallbackRecord` and the TLS callback's trampoline.

Control Flow Guard marks call targets in units of this size.
"""
_BREAKPOINT = b"\xcc"
_RELATIVE_LEA = re.compile(rb"(?=([\x48\x4c]\x8d[\x05\x0d\x15\x1d\x25\x2d\x35\x3d].{4}))", re.DOTALL)
_WORD = struct.Struct("<Q")


@dataclass(frozen=True)
class WindowsStub(Stub):
    """Windows binds this stub through rows added to the host's tables.

    Its import tables are among its constants, so the constants are part of `data`.
    """

    can_defer: ClassVar[bool] = False
    image: pe.Pe
    tls_entry: int
    """The address of the loader's TLS callback."""
    data_size: int
    """The size in memory, including the zero-filled bytes after `data`."""

    @property
    def tls_trampoline(self) -> int:
        return self.trampoline + 2 * _SLOT_SIZE

    def build_code(self, descriptor: int, original_callback: int | None = None) -> bytes:
        """Return the code with its trampolines. `original_callback` is the host's first TLS callback, if it has one."""
        slots = [trampolines.encode_windows_jump(self.trampoline, descriptor, self.entry)]
        if original_callback is not None:
            record = self.tls_trampoline - _SLOT_SIZE
            slots += [
                np.array([(original_callback - record, descriptor - record)], get_dtype(TlsCallbackRecord)).tobytes(),
                trampolines.encode_windows_jump(self.tls_trampoline, record, self.tls_entry),
            ]
        trailer = b"".join(slot.ljust(_SLOT_SIZE, _BREAKPOINT) for slot in slots)
        return (self.code.contents[: self.trampoline - self.code.address] + trailer).ljust(
            len(self.code.contents), _BREAKPOINT
        )

    def list_address_taken_functions(self) -> set[int]:
        """Return the functions that the stub may pass to Windows, such as a fiber's start routine.

        The stub has no relocations, so only a RIP-relative `lea` can compute a function's address.
        """
        targets = {
            self.code.address + match.end(1) + int.from_bytes(match[1][-4:], "little", signed=True)
            for match in _RELATIVE_LEA.finditer(self.code.contents)
        }
        return {target for target in targets if self.code.address <= target < self.trampoline}

    def relocate_data(self, address: int) -> bytes:
        """Return the data for a stub at `address`, with the name addresses in its import tables relocated."""
        data = bytearray(self.data.contents)
        for slot in (table for names, *_, slots in self.image.read_import_rows() for table in (names, slots)):
            while name := self.image.read_integer(slot, _WORD.size):
                _WORD.pack_into(data, slot - self.data.address, name + address)
                slot += _WORD.size
        return bytes(data)

    def relocate_imports(self, address: int) -> list[tuple[int, ...]]:
        rows = self.image.read_import_rows()
        return [(names + address, 0, 0, library + address, slots + address) for names, *_, library, slots in rows]

    def relocate_function_table(self, address: int) -> bytes:
        """Return the function table, which debuggers and exceptions use to unwind, for a stub at `address`."""
        rows = self.image.read_rows(pe.EXCEPTIONS, pe.FUNCTION_ROW)
        return b"".join(pe.FUNCTION_ROW.pack(*(field + address for field in row)) for row in rows)


@functools.cache
def load_stub(variant: str) -> WindowsStub:
    path = Path(checkout.PACKAGE, WINDOWS_STUB_PATH.format(variant=variant))
    checkout.rebuild_stub_if_stale(str(path), _MACHINE)
    if not path.exists():
        raise Unpackable("this build of multidiff has no loader for Windows")
    image = pe.parse(memoryview(path.read_bytes()))
    # Its code is position-independent, and its variables start as zeros.
    assert image and not any(image.read_relocations())
    text, *data_sections = (section for section in image.sections if section.name != ".pdata")
    start, trampoline = data_sections[0].address, align_up(text.size, _SLOT_SIZE)
    data = b""
    for section in (section for section in data_sections if section.size):
        data = data.ljust(section.address - start, b"\0") + image.read_bytes(section.address, section.size)
    code = bytes(image.read_bytes(text.address, text.size)).ljust(trampoline + _SLOT_COUNT * _SLOT_SIZE, _BREAKPOINT)
    # The linker sorts the exports by name.
    exports = dict(
        zip(sorted((WINDOWS_ENTRY_SYMBOL, TLS_CALLBACK_SYMBOL)), image.read_exported_addresses(), strict=True)
    )
    return WindowsStub(
        machine=elf.EM_X86_64,
        constants=MemoryImage(0, b""),
        code=MemoryImage(text.address, code),
        data=MemoryImage(start, data),
        entry=exports[WINDOWS_ENTRY_SYMBOL],
        trampoline=text.address + trampoline,
        relocations=[],
        path=path,
        image=image,
        tls_entry=exports[TLS_CALLBACK_SYMBOL],
        data_size=data_sections[-1].address + image.headers[len(data_sections)].memory_size - start,
    )
