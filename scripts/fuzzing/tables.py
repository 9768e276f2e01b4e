"""Locates the headers and tables of a valid sample."""

import io
import struct
import zipfile
from collections.abc import Iterator

from multidiff.runtime import packed, stores
from multidiff.runtime.formats import elf, pe
from multidiff.runtime.hosts.wrappers import WRAPPED_SECTIONS
from scripts.fuzzing.cases import MutableTable

_WRAPPER_SIZE, _CONTAINER_HEADER_SIZE, _SECTION_PREFIX_SIZE = 24, 160, 256
_UNREAD_SECTIONS = (".comment", ".eh_frame", ".eh_frame_hdr", ".strtab", packed.CODE_SECTION, packed.DATA_SECTION)
_ZIP_LOCAL_HEADER_SIZE, _ZIP_CENTRAL_HEADER_SIZE, _ZIP_END_RECORD_SIZE = 30, 46, 22


def find_tables(data: bytes) -> list[MutableTable]:
    """Return the tables of a linked file. The most influential ones are repeated, to be edited more often."""
    image = elf.parse(memoryview(data))
    tables = _find_elf_tables(image) if image else _find_pe_tables(pe.parse(memoryview(data)))
    return [table for table in tables if table.size]


def _find_elf_tables(image: elf.Elf) -> Iterator[MutableTable]:
    yield MutableTable(0, elf.HEADER_SIZE)
    yield from [
        MutableTable(image.program_table, image.program_count * elf.PROGRAM_ROW.size, elf.PROGRAM_ROW.size)
    ] * 12
    yield from [
        MutableTable(image.section_table, len(image.sections) * elf.SECTION_ROW.size, elf.SECTION_ROW.size)
    ] * 20
    for section, header in zip(image.sections, image.read_section_headers(), strict=True):
        if section.type == elf.SHT_DYNAMIC:
            yield from [MutableTable(section.offset, section.size, elf.DYNAMIC_ROW.size)] * 6
        elif header.entry_size > 1:
            yield MutableTable(section.offset, section.size, header.entry_size)
        else:
            yield from _find_section_tables(section, section.name)


def _find_pe_tables(image: pe.Pe) -> Iterator[MutableTable]:
    directories = image.signature + pe.DIRECTORIES_AT
    yield from [MutableTable(image.signature, pe.DIRECTORIES_AT, word_size=4)] * 5
    yield from [MutableTable(directories, image.section_table - directories, pe.DIRECTORY_ROW.size, 4)] * 5
    yield from [
        MutableTable(image.section_table, len(image.headers) * pe.SECTION_ROW.size, pe.SECTION_ROW.size, 4)
    ] * 10
    yield MutableTable(*image.symbols, pe.SYMBOL_SIZE, 2)
    yield from (
        MutableTable(image.get_file_offset(directory.start) or 0, directory.size, word_size=4)
        for directory in image.directories
    )
    names = {name[:8]: name for name in WRAPPED_SECTIONS} | {
        windows_name: name for name, windows_name in packed.WINDOWS_SECTIONS.items()
    }
    for section in image.sections:
        yield from _find_section_tables(section, names.get(section.name, section.name))


def _find_section_tables(section: elf.Section, name: str) -> Iterator[MutableTable]:
    if "Fat" in name:
        yield from [MutableTable(section.offset, section.size, _WRAPPER_SIZE)] * 2
    elif name in WRAPPED_SECTIONS:
        yield MutableTable(section.offset, min(section.size, _CONTAINER_HEADER_SIZE))
    elif name.startswith(packed.ARCHIVE_SECTION) and name not in _UNREAD_SECTIONS:
        word_size = 4 if name == stores.MEMBERS_SECTION else 8
        yield from [MutableTable(section.offset, min(section.size, _SECTION_PREFIX_SIZE), 2 * word_size, word_size)] * 3
    elif name not in _UNREAD_SECTIONS:
        yield MutableTable(section.offset, min(section.size, _SECTION_PREFIX_SIZE))


def find_zip_tables(data: bytes) -> list[MutableTable]:
    """Four-byte fields occur at offsets of both 0 and 2 modulo 4, so each header is listed with both alignments."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        position, headers = archive.start_dir, [(len(data) - _ZIP_END_RECORD_SIZE, _ZIP_END_RECORD_SIZE)]
        for member in archive.infolist():
            size = _ZIP_CENTRAL_HEADER_SIZE + sum(struct.unpack_from("<3H", data, position + 28))
            headers += [
                (member.header_offset, _ZIP_LOCAL_HEADER_SIZE + len(member.filename)),
                (position, _ZIP_CENTRAL_HEADER_SIZE),
                (position, size),
            ]
            position += size
    return [MutableTable(start + skipped, size - skipped, word_size=4) for start, size in headers for skipped in (0, 2)]
