"""Finds every mention of a file's wrappers: in relocations, symbols, data and code."""

from collections.abc import Iterator

from multidiff.packing.registration.callees import Callee
from multidiff.packing.registration.data_flow import AddressTracer
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.elf import pointers
from multidiff.runtime.hosts.elf.code_references import AddressSearch
from multidiff.runtime.hosts.linked import WORD_SIZE
from multidiff.runtime.ranges import Range

# The C runtime's two `tm_clones` functions precede its destructor, and take the address of the end of `.data`.
_CLONE_TABLE_CODE_SIZE = 144


def find_wrapper_callees(image: elf.Elf, wrappers: set[int]) -> dict[int, set[Callee] | None]:
    """Map the address of each wrapper to the functions that it is passed to, or to None if it has any other use."""
    callees: dict[int, set[Callee] | None] = {wrapper: set() for wrapper in wrappers}
    wrappers_by_field = {wrapper + offset: wrapper for wrapper in wrappers for offset in (0, WORD_SIZE)}
    fields = set(wrappers_by_field)
    for field in fields.intersection(_find_addresses_in_data(image, fields)):
        callees[wrappers_by_field[field]] = None
    tracer, section_starts = AddressTracer(image), {section.address for section in image.sections}
    destructors = _read_function_array(image, ".fini_array")
    for site, field in AddressSearch(image, fields, may_be_page_aligned=False).find_references():
        wrapper, may_be_bound = wrappers_by_field[field], field in section_starts
        known_callees = callees[wrapper]
        if known_callees is None:
            continue
        site_callees = tracer.trace_address(site, wrapper, may_be_bound) if field == wrapper else None
        if site_callees is not None:
            known_callees |= site_callees
        elif not may_be_bound or not any(0 < start - site <= _CLONE_TABLE_CODE_SIZE for start in destructors):
            callees[wrapper] = None
    return callees


def _find_addresses_in_data(image: elf.Elf, fields: set[int]) -> Iterator[int]:
    if not fields:
        return
    span = Range(min(fields), max(fields) + 1 - min(fields))
    yield from (pointer.target for pointer in pointers.find_relocations(image, (), span))
    yield from pointers.find_unrelocated_pointers(image, fields, ())
    # Section symbols and markers such as `_edata` have no size, and may share a wrapper's address.
    for table in (section for section in image.sections if section.type == elf.SHT_DYNSYM):
        defined = (symbol for symbol in image.read_symbols(table) if symbol.section and symbol.name)
        yield from (symbol.value for symbol in defined if symbol.size or symbol.type != elf.STT_NOTYPE)


def _read_function_array(image: elf.Elf, section_name: str) -> list[int]:
    sections = image.find_sections(section_name)
    slots = [slot for section in sections for slot in range(section.address, section.address + section.size, WORD_SIZE)]
    relocated = {pointer.slot: pointer.target for pointer in pointers.find_relocations(image, set(slots), Range(0, 0))}
    return [relocated.get(slot) or image.read_word(slot) for slot in slots]
