"""Parses ELF headers without copying the file, so that a library of gigabytes costs only its section table."""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..ranges import Range

MAGIC = b"\x7fELF"
ET_REL, ET_EXEC, ET_DYN = 1, 2, 3
EM_PPC64, EM_X86_64, EM_AARCH64, EM_CUDA, EM_AMDGPU, EM_RISCV = 21, 62, 183, 190, 224, 243
SHT_SYMTAB, SHT_RELA, SHT_HASH, SHT_NOTE, SHT_NOBITS, SHT_REL, SHT_DYNSYM = 2, 4, 5, 7, 8, 9, 11
SHT_PROGBITS, SHT_STRTAB, SHT_DYNAMIC, SHT_RELR, SHT_GNU_HASH = 1, 3, 6, 19, 0x6FFFFFF6
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_COMPRESSED = 0x1, 0x2, 0x4, 0x800
PT_NULL, PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR, PT_GNU_PROPERTY = 0, 1, 2, 3, 4, 6, 0x6474E553
PT_GNU_RELRO = 0x6474E552
DT_NULL, DT_NEEDED, DT_PLTRELSZ, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ = 0, 1, 2, 4, 5, 6, 7, 8
DT_STRSZ, DT_INIT, DT_DEBUG, DT_JMPREL, DT_INIT_ARRAY, DT_RELRSZ, DT_RELR = 10, 12, 21, 23, 25, 35, 36
DT_SONAME, DT_RPATH, DT_RUNPATH, DT_GNU_HASH, DT_VERSYM = 14, 15, 29, 0x6FFFFEF5, 0x6FFFFFF0
DT_VERDEF, DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
STB_GLOBAL, STB_WEAK = 1, 2
STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_TLS, STT_GNU_IFUNC = 0, 1, 2, 6, 10
SHN_LORESERVE, SHN_ABS = 0xFF00, 0xFFF1
PF_X, PF_W, PF_R = 1, 2, 4
_SHN_XINDEX = 0xFFFF
_MAX_NAME_LENGTH = 256

# The table row formats of 64-bit little-endian files.
SECTION_ROW = struct.Struct("<IIQQQQIIQQ")
PROGRAM_ROW = struct.Struct("<IIQQQQQQ")
SYMBOL_ROW = struct.Struct("<IBBHQQ")
RELA_ROW = struct.Struct("<QIIq")
DYNAMIC_ROW = struct.Struct("<QQ")
HEADER_SIZE = 64


class Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def binding(self) -> int:
        return self.info >> 4

    @property
    def type(self) -> int:
        return self.info & 0xF


class ProgramHeader(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class SectionHeader(NamedTuple):
    """A raw row of the section table, for editing."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class DynamicEntry(NamedTuple):
    position: int
    """The entry's file offset."""
    tag: int
    value: int

    def build_patch(self, tag: int, value: int) -> tuple[int, bytes]:
        return self.position, DYNAMIC_ROW.pack(tag, value)


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int = 0

    @property
    def byte_range(self) -> Range:
        """The section's range in the file."""
        return Range(self.offset, self.size)


class Elf(NamedTuple):
    data: memoryview
    is_elf64_le: bool
    type: int
    machine: int
    flags: int
    program_table: int
    program_count: int
    section_table: int
    names_section: int
    sections: list[Section]
    """All sections in table order. A section that is out of bounds has size 0."""

    def read_section(self, section: Section) -> memoryview:
        return self.data[section.offset : section.offset + section.size]

    def read_rows(self, section: Section, row: struct.Struct) -> Iterator[tuple[int, ...]]:
        return _unpack_rows(self.read_section(section), row)

    def read_symbols(self, table: Section) -> Iterator[Symbol]:
        return map(Symbol._make, self.read_rows(table, SYMBOL_ROW))

    def read_program_headers(self) -> list[ProgramHeader]:
        table = self.data[self.program_table :][: self.program_count * PROGRAM_ROW.size]
        return list(_parse_program_headers(bytes(table)))

    def list_load_segments(self) -> list[ProgramHeader]:
        return [header for header in self.read_program_headers() if header.type == PT_LOAD]

    @property
    def has_interpreter(self) -> bool:
        return any(header.type == PT_INTERP for header in self.read_program_headers())

    @property
    def is_program(self) -> bool:
        return self.type == ET_EXEC or self.has_interpreter

    def read_section_headers(self) -> list[SectionHeader]:
        table = self.data[self.section_table :][: len(self.sections) * SECTION_ROW.size]
        return [SectionHeader(*row) for row in _unpack_rows(table, SECTION_ROW)]

    def read_dynamic_entries(self) -> list[DynamicEntry]:
        """Return the dynamic entries, including the DT_NULL terminator and any spare entries after it."""
        tables = [header for header in self.read_program_headers() if header.type == PT_DYNAMIC]
        return [
            DynamicEntry(table.offset + index * DYNAMIC_ROW.size, *row)
            for table in tables[:1]
            for index, row in enumerate(_unpack_rows(self.data[table.offset :][: table.file_size], DYNAMIC_ROW))
        ]

    def find_dynamic_string_table(self) -> int | None:
        """Return the index of the section that DT_STRTAB refers to."""
        addresses = {entry.value for entry in self.read_dynamic_entries() if entry.tag == DT_STRTAB}
        tables = (
            index
            for index, section in enumerate(self.sections)
            if section.type == SHT_STRTAB and section.flags & SHF_ALLOC and section.size
        )
        return next((index for index in tables if self.sections[index].address in addresses), None)

    def get_file_offset(self, address: int) -> int | None:
        """Return the file offset of the byte that is loaded at `address`, or None."""
        for header in self.read_program_headers():
            if header.type == PT_LOAD and 0 <= address - header.address < header.file_size:
                return header.offset + address - header.address
        return None

    def read_word(self, address: int) -> int:
        """Return the 64-bit word at `address` before relocation, or 0 if the file does not contain it."""
        position = self.get_file_offset(address)
        return 0 if position is None else int.from_bytes(self.data[position : position + 8], "little")

    def find_sections(self, *names_index: str) -> list[Section]:
        return [section for section in self.sections if section.name in names_index and section.size]


@functools.lru_cache(maxsize=4)
def _parse_program_headers(table: bytes) -> tuple[ProgramHeader, ...]:
    """Cached, because a thin library may have hundreds of headers, and they are requested once per wrapper."""
    return tuple(ProgramHeader(*row) for row in _unpack_rows(memoryview(table), PROGRAM_ROW))


def _unpack_rows(table: memoryview, row: struct.Struct) -> Iterator[tuple[int, ...]]:
    return row.iter_unpack(table[: len(table) - len(table) % row.size])


def parse(data: memoryview) -> Elf | None:
    """Return None if `data` is not ELF. A damaged section table yields fewer sections, not an error."""
    if len(data) < HEADER_SIZE or data[:4] != MAGIC or data[4] not in (1, 2) or data[5] not in (1, 2):
        return None
    order, word = "<>"[data[5] - 1], "IQ"[data[4] - 1]
    header = struct.unpack_from(f"{order}HHI3{word}I6H", data, 16)
    file_type, machine, _, _, program_table, table, flags, _, _, program_count, row_size, count, names_index = header
    row = struct.Struct(f"{order}II4{word}II2{word}")
    rows = []
    if 0 < table <= len(data) - row.size and row_size == row.size:
        first_row = row.unpack_from(data, table)
        count, names_index = count or first_row[5], first_row[6] if names_index == _SHN_XINDEX else names_index
        if table + count * row.size <= len(data):
            rows = list(row.iter_unpack(data[table : table + count * row.size]))
    strings = bytes(data[rows[names_index][4] :][: rows[names_index][5]]) if names_index < len(rows) else b""
    sections = []
    for name, section_type, section_flags, address, offset, size, link, *_ in rows:
        has_contents = section_type not in (0, SHT_NOBITS) and offset + size <= len(data)
        section_name = strings[name : name + _MAX_NAME_LENGTH].partition(b"\0")[0].decode("latin-1")
        sections.append(Section(section_name, section_type, section_flags, address, offset, size * has_contents, link))
    is_elf64_le = (order, word) == ("<", "Q")
    return Elf(data, is_elf64_le, file_type, machine, flags, program_table, program_count, table, names_index, sections)
