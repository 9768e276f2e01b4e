"""Removes a library's dependency on its store."""

from collections.abc import Iterator

from ... import stores
from ...errors import require
from ...formats import elf
from ..linked import Patch

WEAK_SYMBOL_INFO = elf.STB_WEAK << 4
"""The `info` field of a weak symbol with no type."""


def remove_store_dependency(image: elf.Elf) -> Iterator[Patch]:
    """Restore the import that the store's symbol replaced, and disable the DT_NEEDED entry. Raises Malformed."""
    store_symbol = stores.find_store_symbol(image)
    if not store_symbol:
        return
    symbol_offset, key = store_symbol
    names = bytes(image.read_section(image.sections[image.find_dynamic_string_table() or 0]))
    name_offset = names.find(stores.REPLACED_SYMBOL + b"\0")
    require(name_offset >= 0, f"it was edited after packing, and .dynstr lacks {stores.REPLACED_SYMBOL.decode()}")
    yield rename_symbol(symbol_offset, name_offset, WEAK_SYMBOL_INFO)
    for entry in image.read_dynamic_entries():
        if entry.tag == elf.DT_NEEDED and key.encode() in names[entry.value :].partition(b"\0")[0]:
            # DT_NULL would hide the entries that follow, and DT_DEBUG has no effect in a library.
            yield entry.build_patch(elf.DT_DEBUG, 0)


def rename_symbol(symbol_offset: int, name_offset: int, info: int) -> Patch:
    return symbol_offset, name_offset.to_bytes(4, "little") + bytes([info])
