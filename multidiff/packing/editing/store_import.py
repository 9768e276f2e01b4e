"""Makes a library import its store's entry point, by renaming an unused import so that no table has to grow."""

from typing import NamedTuple

from multidiff.runtime import stores
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.elf.membership import WEAK_SYMBOL_INFO, rename_symbol
from multidiff.runtime.hosts.linked import Patch

_GLOB_DAT_RELOCATION = {elf.EM_X86_64: 6, elf.EM_AARCH64: 1025}
_GLOBAL_SYMBOL_INFO = elf.STB_GLOBAL << 4
_NO_SPARE_IMPORT = f"it has no unused import of {stores.REPLACED_SYMBOL.decode()} for the store's symbol to replace"


class SymbolImport(NamedTuple):
    symbol_offset: int
    """The file offset of the symbol's row."""
    slot: int
    """The address of the GOT entry that the dynamic loader fills."""


def find_spare_import(image: elf.Elf) -> SymbolImport:
    """Raises Malformed."""
    strings_index = image.find_dynamic_string_table()
    symbol_tables = [section for section in image.sections if section.type == elf.SHT_DYNSYM]
    require(strings_index and len(symbol_tables) == 1 and not image.find_sections(".tm_clone_table"), _NO_SPARE_IMPORT)
    names = bytes(image.read_section(image.sections[strings_index or 0]))
    for index, symbol in enumerate(image.read_symbols(symbol_tables[0])):
        is_weak_import = symbol.info == WEAK_SYMBOL_INFO and not symbol.section
        if is_weak_import and names.startswith(stores.REPLACED_SYMBOL + b"\0", symbol.name):
            tables = (table for table in image.sections if table.type == elf.SHT_RELA and table.flags & elf.SHF_ALLOC)
            relocations = [row for table in tables for row in image.read_rows(table, elf.RELA_ROW) if row[2] == index]
            kinds_and_addends = [(kind, addend) for _, kind, _, addend in relocations]
            require(kinds_and_addends == [(_GLOB_DAT_RELOCATION[image.machine], 0)], _NO_SPARE_IMPORT)
            return SymbolImport(symbol_tables[0].offset + index * elf.SYMBOL_ROW.size, relocations[0][0])
    raise Malformed(_NO_SPARE_IMPORT)


def import_store_symbol(image: elf.Elf, spare_import: SymbolImport, key: str) -> Patch:
    """The store's soname must be the first string that is added to `.dynstr`.

    The symbol becomes global, because a weak one would resolve to null with a wrong store, and crash.
    """
    name_end = image.sections[image.find_dynamic_string_table() or 0].size + len(stores.format_store_name(key))
    return rename_symbol(
        spare_import.symbol_offset, name_end - len(stores.format_store_symbol(key)), _GLOBAL_SYMBOL_INFO
    )
