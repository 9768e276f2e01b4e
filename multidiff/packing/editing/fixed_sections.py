"""Lists the code and data that every new layout must load unchanged, at the same addresses."""

from multidiff.runtime.formats import elf, pe
from multidiff.runtime.hosts.linked import LinkedFile
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.ranges import Range, find_uncovered_ranges


def list_fixed_sections(file: LinkedFile) -> list[elf.Section]:
    if isinstance(file, LinkedPe):
        return _exclude_debug_directory(file)
    loaded = (
        section for section in file.sections if section.type == elf.SHT_PROGBITS and section.flags & elf.SHF_ALLOC
    )
    return [section for section in loaded if section.name != ".interp"]


def _exclude_debug_directory(file: LinkedPe) -> list[elf.Section]:
    """The debug directory holds file offsets, which change."""
    debug, pieces = file.image.directories[pe.DEBUG], []
    for section in file.sections:
        debug_start = debug.start - section.address
        excluded = [Range(debug_start, debug.size)] * (0 <= debug_start < section.size)
        for start, size in find_uncovered_ranges(excluded, section.size):
            pieces.append(section._replace(address=section.address + start, offset=section.offset + start, size=size))
    return pieces
