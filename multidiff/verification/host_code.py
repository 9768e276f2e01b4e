"""Compares the host code of a library with its original's. Every check raises Malformed."""

from collections.abc import Sequence

from multidiff.packing.editing.entry_points import find_entry_point
from multidiff.packing.editing.loader_pointers import check_loader_reachability
from multidiff.packing.libraries import self_check
from multidiff.runtime import packed
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.formats import elf
from multidiff.runtime.formats.dynamic import parse_linkage
from multidiff.runtime.hosts.linked import LinkedFile
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.hosts.wrappers import WRAPPED_SECTIONS
from multidiff.runtime.ranges import Range

_ALL_ADDRESSES = Range(0, 1 << 64)


def check_entry_point(data: memoryview) -> None:
    """Check that the packed library `data` runs its loader first."""
    file = parse_linked_file(data)
    assert file
    address = find_entry_point(file).displaced
    is_in_loader = any(0 <= address - code.address < code.size for code in file.find_sections(packed.CODE_SECTION))
    require(is_in_loader, f"its first constructor, at address {address:#x}, is not its loader")
    if isinstance(file, LinkedPe):
        check_loader_reachability(file)


def compare_ordinary_files(original_data: memoryview, containers: Sequence[Container], data: memoryview) -> None:
    """Check that `data` differs from the original only in how the original's `containers` are compressed and placed."""
    original, actual = parse_linked_file(original_data), parse_linked_file(data)
    if not original or not actual or not containers:
        raise Malformed("its contents differ from the original's")
    pointers = self_check.find_container_pointers(original, containers)
    self_check.check_loaded_sections(original, containers, pointers, actual)
    wrapper_slots = {pointer.slot for container_pointers in pointers for pointer in container_pointers}
    is_equal = _read_relocations(original, wrapper_slots) == _read_relocations(actual, wrapper_slots)
    require(is_equal, "its relocations differ from the original's")
    require(
        parse_linkage(original_data) == parse_linkage(data),
        "its dependencies or search paths differ from the original's",
    )
    for section in filter(_is_layout_independent, original.sections):
        is_equal = any(
            _has_equal_contents(original, section, actual, other) for other in actual.find_sections(section.name)
        )
        require(is_equal, f"section {section.name} differs from the original's")


def _read_relocations(file: LinkedFile, skipped_slots: set[int]) -> list[tuple[int, int]]:
    return [pointer[:2] for pointer in file.find_relocations((), _ALL_ADDRESSES) if pointer.slot not in skipped_slots]


def _is_layout_independent(section: elf.Section) -> bool:
    """Symbols, their versions, notes and debug information do not change when containers move."""
    is_loaded_code_or_data = section.type == elf.SHT_PROGBITS and section.flags & elf.SHF_ALLOC
    holds_addresses = section.type in (elf.SHT_RELA, elf.SHT_DYNAMIC) or section.name in (
        ".shstrtab",
        *WRAPPED_SECTIONS,
    )
    return bool(section.size and not is_loaded_code_or_data and not holds_addresses)


def _has_equal_contents(first: LinkedFile, section: elf.Section, second: LinkedFile, other: elf.Section) -> bool:
    return section.size == other.size and self_check.starts_with(
        second.read_section(other), first.read_section(section)
    )
