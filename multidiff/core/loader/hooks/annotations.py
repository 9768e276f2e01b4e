"""Attaches named words to another object, in the unused padding at the end of its segments.

An annotation is within PC-relative range of that object's code, disappears when the object is unloaded, and can be
found by the loaders of all builds. It is a key word followed by a value word.
"""

from multidiff.core.checks.adler32 import adler32
from multidiff.core.language import I64, Words, helper, kernel
from multidiff.core.language.primitives import address_of, span_at
from multidiff.core.loader.process.objects import LoadedObject, get_segments
from multidiff.core.loader.process.patching import get_page_padding, write_word
from multidiff.core.support.text import Chars
from multidiff.runtime.formats import elf

_KEY_MAGIC = int.from_bytes(b"mdA1", "little")
"""The high half of every key. The padding of a read-only segment holds other bytes of the file, and not zeros."""


@helper
def _compute_key(name: Chars) -> int:
    return _KEY_MAGIC << 32 | adler32(name)


@kernel
def find_annotation(loaded: LoadedObject, name: Chars) -> int:
    """Return the value of the annotation `name`, or 0."""
    cell = _find_cell(loaded, name, False)
    return cell[0] if cell else 0


@kernel
def set_annotation(loaded: LoadedObject, name: Chars, value: int) -> int:
    """Return the address of the value, or 0 if `loaded` has no free padding."""
    cell = _find_cell(loaded, name, False)
    cell = cell if cell else _find_cell(loaded, name, True)
    if not cell or not write_word(loaded, address_of(cell), value):
        return 0
    return address_of(cell) if write_word(loaded, address_of(cell) - 8, _compute_key(name)) else 0


@kernel
def _find_cell(loaded: LoadedObject, name: Chars, is_free: bool) -> Words:
    """Return the value word of the annotation `name` or, if `is_free`, of an unused one. It may be empty."""
    key = _compute_key(name)
    # A writable segment comes first, because using it changes no page's protection.
    for required_flags in (elf.PF_W, 0):
        for segment in get_segments(loaded):
            padding = get_page_padding(loaded, segment)
            for index in range(0, len(padding) * (segment.flags & required_flags == required_flags), 2):
                if padding[index] >> 32 != _KEY_MAGIC if is_free else padding[index] == key:
                    return padding[index + 1 : index + 2]
    return span_at(I64, 0, 0)
