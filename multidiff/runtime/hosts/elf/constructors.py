"""Restores the first constructor of a packed ELF file, which the loader replaced."""

from collections.abc import Iterator

from ...errors import Malformed
from ...formats import elf
from ...ranges import Range
from ..linked import Patch, Pointer
from .pointers import find_relocations, retarget_pointer


def restore_constructor(image: elf.Elf, loader_addresses: Range, constructor_address: int) -> Iterator[Patch]:
    """Point the entry that leads into `loader_addresses` at `constructor_address`, which is 0 if there was none."""
    for entry in image.read_dynamic_entries():
        if entry.tag == elf.DT_INIT and loader_addresses.start <= entry.value < loader_addresses.end:
            # DT_NULL would hide the entries that follow, and DT_DEBUG has no effect in a library.
            yield entry.build_patch(elf.DT_INIT if constructor_address else elf.DT_DEBUG, constructor_address)
            return
    constructor = find_first_array_constructor(image)
    if not constructor or not loader_addresses.start <= constructor.target < loader_addresses.end:
        raise Malformed("it was edited after packing, and its loader is no longer its first constructor")
    yield from retarget_pointer(image, constructor, constructor_address)


def find_first_array_constructor(image: elf.Elf) -> Pointer | None:
    """Return the first pointer of `.init_array`, if it points into the file."""
    slot = next((entry.value for entry in image.read_dynamic_entries() if entry.tag == elf.DT_INIT_ARRAY), None)
    if slot is None or not image.find_sections(".init_array"):
        return None
    pointer = next(find_relocations(image, {slot}, Range(0, 0)), Pointer(slot, image.read_word(slot)))
    return pointer if pointer.target and image.get_file_offset(pointer.target) is not None else None
