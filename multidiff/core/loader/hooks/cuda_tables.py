"""Searches the data of a shared cudart for the driver's function pointers that it saved before it was hooked."""

from multidiff.core.language import I64, Words, helper, kernel
from multidiff.core.language.primitives import address_of, span_at
from multidiff.core.loader.process import objects, patching
from multidiff.core.loader.process.objects import LoadedObject
from multidiff.core.loader.process.symbols import ElfSegment
from multidiff.runtime.formats import elf


@helper
def _get_writable_words(runtime: LoadedObject, segment: ElfSegment) -> Words:
    if segment.type != elf.PT_LOAD or not segment.flags & elf.PF_W:
        return span_at(I64, 0, 0)
    memory = objects.get_segment_memory(runtime, segment)
    start = (address_of(memory) + 7) & -8
    return span_at(I64, start, max(address_of(memory) + len(memory) - start, 0) // 8)


@kernel
def has_pointer_into(runtime: LoadedObject, driver: LoadedObject) -> bool:
    for segment in objects.get_segments(runtime):
        for word in _get_writable_words(runtime, segment):
            if word and objects.contains_address(driver, word):
                return True
    return False


@kernel
def replace_function(runtime: LoadedObject, old: int, new: int) -> bool:
    """Replace each pointer `old`, unless that is 0. Returns whether the data now contains `new` and not `old`."""
    has_new, has_old = False, False
    for segment in objects.get_segments(runtime):
        variables = _get_writable_words(runtime, segment)
        for index, word in enumerate(variables):
            if word == old and old:
                has_old |= not patching.write_word(runtime, address_of(variables[index:]), new)
            has_new |= variables[index] == new
    return has_new and not has_old
