"""Removes headers from the section table, and adjusts the indices of the sections after them."""

import bisect
import struct
from collections.abc import Iterator, Sequence

from ...formats import elf
from ..linked import Patch

_SYMBOL_SECTION_FIELD, _SYMBOL_SECTION_OFFSET = struct.Struct("<H"), 6


def get_new_index(index: int, dropped: Sequence[int]) -> int:
    """Return the new index of a section. `dropped` must be sorted, as in the other functions of this module."""
    return index - bisect.bisect_left(dropped, index)


def renumber_headers(headers: Sequence[elf.SectionHeader], dropped: Sequence[int]) -> Iterator[elf.SectionHeader]:
    for index, header in enumerate(headers):
        if index not in dropped:
            info = get_new_index(header.info, dropped) if header.type in (elf.SHT_RELA, elf.SHT_REL) else header.info
            yield header._replace(link=get_new_index(header.link, dropped), info=info)


def renumber_symbols(image: elf.Elf, dropped: Sequence[int]) -> Iterator[Patch]:
    for table in image.sections if dropped else ():
        for row, symbol in enumerate(
            image.read_symbols(table) if table.type in (elf.SHT_SYMTAB, elf.SHT_DYNSYM) else ()
        ):
            if dropped[0] <= symbol.section < elf.SHN_LORESERVE:
                index = elf.SHN_ABS if symbol.section in dropped else get_new_index(symbol.section, dropped)
                yield (
                    table.offset + row * elf.SYMBOL_ROW.size + _SYMBOL_SECTION_OFFSET,
                    _SYMBOL_SECTION_FIELD.pack(index),
                )
