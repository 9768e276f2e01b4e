"""Detects the format of a linked file."""

from ..formats import elf, pe
from .elf.file import LinkedElf
from .linked import LinkedFile
from .pe.file import LinkedPe


def parse_linked_file(data: memoryview) -> LinkedFile | None:
    """Return None unless `data` is a linked library or program."""
    if elf_image := elf.parse(data):
        return LinkedElf(elf_image) if elf_image.type in (elf.ET_DYN, elf.ET_EXEC) else None
    pe_image = pe.parse(data)
    return LinkedPe(pe_image) if pe_image else None
