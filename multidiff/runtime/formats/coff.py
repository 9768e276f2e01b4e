"""Parses COFF object files. They have no magic, so they are recognised by a valid section table."""

import struct
from typing import NamedTuple

from .elf import SHF_EXECINSTR, SHT_PROGBITS, Section

MACHINES = {0x14C: "x86", 0x8664: "x86_64", 0xAA64: "aarch64"}
"""Architecture names by machine type. PE files use the same values."""

_HEADER = struct.Struct("<HH4xIIH2x")
_BIG_HEADER = struct.Struct("<4s2xH4x16s16xIII")
_BIG_SIGNATURE, _BIG_CLASS = b"\0\0\xff\xff", bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")
_SYMBOL_SIZE, _BIG_SYMBOL_SIZE = 18, 20
_ROW = struct.Struct("<8s8xII12xI")
_SIZE_OFFSET = 16
_EXECUTABLE = 0x20000000
_MAX_NAME_LENGTH = 256


class Coff(NamedTuple):
    machine: int
    section_table: int
    sections: list[Section]
    """All sections in table order. A section without contents in the file has size 0."""

    def build_resize_patch(self, index: int, size: int) -> tuple[int, bytes]:
        """Return the offset and bytes that set the size of section `index`."""
        return self.section_table + index * _ROW.size + _SIZE_OFFSET, struct.pack("<I", size)

    def build_name_removal_patch(self, index: int) -> tuple[int, bytes]:
        return self.section_table + index * _ROW.size, bytes(8)


def parse(data: memoryview) -> Coff | None:
    """Return None unless `data` is a COFF file whose tables and sections are all in bounds."""
    if len(data) < _BIG_HEADER.size:
        return None
    signature, machine, class_id, count, symbols, symbol_count = _BIG_HEADER.unpack_from(data)
    table, symbol_size, optional_header = _BIG_HEADER.size, _BIG_SYMBOL_SIZE, 0
    if (signature, class_id) != (_BIG_SIGNATURE, _BIG_CLASS):
        machine, count, symbols, symbol_count, optional_header = _HEADER.unpack_from(data)
        table, symbol_size = _HEADER.size, _SYMBOL_SIZE
    table_end, strings = table + count * _ROW.size, symbols + symbol_count * symbol_size
    if machine not in MACHINES or optional_header or not count or not table_end <= symbols <= strings <= len(data):
        return None
    sections = []
    for name, size, offset, flags in _ROW.iter_unpack(data[table:table_end]):
        if offset and not table_end <= offset <= len(data) - size:
            return None
        section_flags = SHF_EXECINSTR if flags & _EXECUTABLE else 0
        sections.append(
            Section(
                _read_section_name(name, data[strings:]), SHT_PROGBITS, section_flags, 0, offset, size if offset else 0
            )
        )
    return Coff(machine, table, sections)


def _read_section_name(field: bytes, strings: memoryview) -> str:
    """Decode a name `field`. A name of over eight characters is stored as a slash and its offset in `strings`."""
    name = field.rstrip(b"\0")
    if name.startswith(b"/") and name[1:].isdigit():
        name = bytes(strings[int(name[1:]) :][:_MAX_NAME_LENGTH]).partition(b"\0")[0]
    return name.decode("latin-1")
