"""Parses the headers of PE libraries and programs without copying the file. Addresses are RVAs."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..ranges import Range
from .elf import SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, SHT_PROGBITS, Section

MAGIC = b"MZ"
MACHINE_X86_64 = 0x8664
EXPORTS, IMPORTS, RESOURCES, EXCEPTIONS, CERTIFICATES, RELOCATIONS, DEBUG = range(7)
TLS, LOAD_CONFIG, MANAGED_CODE = 9, 10, 14
CODE, DATA, DISCARDABLE, EXECUTABLE, READABLE, WRITABLE = 0x20, 0x40, 1 << 25, 1 << 29, 1 << 30, 1 << 31
ADDRESS_32, ADDRESS_64 = 3, 10
"""Base relocation types."""
SECTION_ROW = struct.Struct("<8sIIIIIIHHI")
DIRECTORY_ROW = struct.Struct("<II")
IMPORT_ROW = struct.Struct("<IIIII")
FUNCTION_ROW = struct.Struct("<III")
DEBUG_ROW = struct.Struct("<16xIII")
SYMBOL_SIZE = 18
# Offsets from the PE signature, in a 64-bit file.
SECTION_COUNT_AT, SYMBOLS_AT, ENTRY_AT, IMAGE_SIZE_AT, DIRECTORIES_AT = 6, 12, 40, 80, 136
_SIGNATURE, _SIGNATURE_POINTER_OFFSET = b"PE\0\0", 60
_FILE_HEADER = struct.Struct("<4sHH4xIIHH")
_OPTIONAL_HEADER = struct.Struct("<H14xI4xQII16xII4xHH36xI")
_PE32_PLUS_MAGIC, _IS_LIBRARY, _DIRECTORY_COUNT = 0x20B, 0x2000, 16


class SectionHeader(NamedTuple):
    """A raw row of the section table."""

    name: bytes
    memory_size: int
    address: int
    file_size: int
    offset: int
    relocations: int = 0
    lines: int = 0
    relocation_count: int = 0
    line_count: int = 0
    flags: int = 0


class OptionalHeader(NamedTuple):
    """The optional header of a 64-bit file."""

    magic: int
    entry: int
    base: int
    section_alignment: int
    file_alignment: int
    image_size: int
    headers_size: int
    subsystem: int
    flags: int
    directory_count: int


class Pe(NamedTuple):
    data: memoryview
    signature: int
    """The file offset of the PE signature."""
    machine: int
    is_library: bool
    symbols: Range
    """The range of the symbol table and its string table."""
    symbol_count: int
    options: OptionalHeader
    """The optional header. It is all zeros unless the file is PE32+."""
    directories: list[Range]
    section_table: int
    headers: list[SectionHeader]
    sections: list[Section]
    """One section for each of `headers`, limited to the bytes that are both in the file and loaded."""

    def get_file_offset(self, address: int) -> int | None:
        for section in self.sections:
            if 0 <= address - section.address < section.size:
                return section.offset + address - section.address
        return None

    def read_bytes(self, address: int, size: int) -> memoryview:
        """Return `size` bytes at `address`, or fewer if the section ends first."""
        for section in self.sections:
            if 0 <= (section_offset := address - section.address) < section.size:
                return self.data[
                    section.offset + section_offset : section.offset + min(section_offset + size, section.size)
                ]
        return self.data[:0]

    def read_integer(self, address: int, size: int) -> int:
        return int.from_bytes(self.read_bytes(address, size), "little")

    def read_rows(self, directory: int, row: struct.Struct) -> Iterator[tuple[int, ...]]:
        table = self.read_bytes(*self.directories[directory])
        return row.iter_unpack(table[: len(table) - len(table) % row.size])

    def read_relocation_blocks(self) -> Iterator[memoryview]:
        """Yield each base relocation block: a page address, the block's size and the relocations in that page."""
        table = self.read_bytes(*self.directories[RELOCATIONS])
        while DIRECTORY_ROW.size <= (size := int.from_bytes(table[4:8], "little")) <= len(table):
            yield table[:size]
            table = table[size:]

    def read_relocations(self) -> Iterator[tuple[int, int]]:
        """Yield the address and type of each base relocation."""
        for block in self.read_relocation_blocks():
            page, rows = DIRECTORY_ROW.unpack_from(block)[0], block[DIRECTORY_ROW.size : len(block) & -2].cast("H")
            yield from ((page + (row & 0xFFF), row >> 12) for row in rows if row >> 12)

    def read_exported_addresses(self) -> list[int]:
        start = self.directories[EXPORTS].start
        table = (
            self.read_bytes(self.read_integer(start + 28, 4), 4 * self.read_integer(start + 20, 4))
            if start
            else self.data[:0]
        )
        return table[: len(table) & -4].cast("I").tolist()

    def read_import_rows(self) -> list[tuple[int, ...]]:
        """Return the import descriptors. Like Windows, ignore the directory's size and stop at a null name or IAT."""
        rows, address = [], self.directories[IMPORTS].start
        while address and len(row := self.read_bytes(address, IMPORT_ROW.size)) == IMPORT_ROW.size:
            if not all((fields := IMPORT_ROW.unpack(row))[3:]):
                break
            rows.append(fields)
            address += IMPORT_ROW.size
        return rows


def parse(data: memoryview) -> Pe | None:
    """Return None if `data` is not PE. A damaged section table yields fewer sections, not an error."""
    start = int.from_bytes(data[_SIGNATURE_POINTER_OFFSET : _SIGNATURE_POINTER_OFFSET + 4], "little")
    if (
        data[: len(MAGIC)] != MAGIC
        or len(data) < _SIGNATURE_POINTER_OFFSET + 4
        or start > len(data) - _FILE_HEADER.size
    ):
        return None
    signature, machine, count, symbols, symbol_count, optional_size, flags = _FILE_HEADER.unpack_from(data, start)
    if signature != _SIGNATURE:
        return None
    table = start + _FILE_HEADER.size + optional_size
    optional = data[start + _FILE_HEADER.size : table]
    options, directories = OptionalHeader(*bytes(len(OptionalHeader._fields))), [Range(0, 0)] * _DIRECTORY_COUNT
    if len(optional) >= _OPTIONAL_HEADER.size and _OPTIONAL_HEADER.unpack_from(optional)[0] == _PE32_PLUS_MAGIC:
        options = OptionalHeader(*_OPTIONAL_HEADER.unpack_from(optional))
        rows = optional[_OPTIONAL_HEADER.size :][: DIRECTORY_ROW.size * min(options.directory_count, _DIRECTORY_COUNT)]
        declared_directories = [
            Range(*row) for row in DIRECTORY_ROW.iter_unpack(rows[: len(rows) & -DIRECTORY_ROW.size])
        ]
        directories[: len(declared_directories)] = declared_directories
    rows = data[table : table + count * SECTION_ROW.size]
    is_complete = len(rows) == count * SECTION_ROW.size
    headers = [SectionHeader(*row) for row in SECTION_ROW.iter_unpack(rows)] if is_complete else []
    strings = symbols + symbol_count * SYMBOL_SIZE
    symbols_size = strings - symbols + int.from_bytes(data[strings : strings + 4], "little") if symbols else 0
    return Pe(
        data,
        start,
        machine,
        bool(flags & _IS_LIBRARY),
        Range(symbols, symbols_size),
        symbol_count if symbols else 0,
        options,
        directories,
        table,
        headers,
        [_convert_section(header, len(data)) for header in headers],
    )


def _convert_section(header: SectionHeader, file_size: int) -> Section:
    size = min(header.file_size, header.memory_size or header.file_size)
    flags = SHF_ALLOC | SHF_EXECINSTR * bool(header.flags & EXECUTABLE) | SHF_WRITE * bool(header.flags & WRITABLE)
    name = header.name.rstrip(b"\0").decode("latin-1")
    return Section(
        name, SHT_PROGBITS, flags, header.address, header.offset, size * (0 < header.offset <= file_size - size)
    )
