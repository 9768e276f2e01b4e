"""Writes to the memory of a loaded object, whatever the protection of its pages."""

from multidiff.core.language import I64, Words, helper, kernel
from multidiff.core.language.primitives import span_at
from multidiff.core.loader.process.objects import LoadedObject, get_segments
from multidiff.core.loader.process.symbols import ElfSegment, find_segment
from multidiff.core.system import pages
from multidiff.runtime.formats import elf


@kernel
def write_word(loaded: LoadedObject, address: int, word: int) -> bool:
    """Store `word` at `address`, which is in a page of `loaded`, and return whether that succeeded."""
    return pages.write_word(address, word, _get_protection(loaded, address))


@helper
def _overlaps_page(loaded: LoadedObject, segment: ElfSegment, address: int) -> bool:
    start, page = loaded.bias + segment.address, address & -pages.get_page_size()
    return segment.type == elf.PT_LOAD and start < page + pages.get_page_size() and page < start + segment.memory_size


@helper
def _get_protection(loaded: LoadedObject, address: int) -> int:
    """Return the protection that the dynamic loader gave the page at `address`, or 0 if `loaded` does not map it."""
    flags = 0
    for segment in get_segments(loaded):
        if _overlaps_page(loaded, segment, address):
            flags = segment.flags
    relro = find_segment(loaded.segment_table, loaded.segment_count, elf.PT_GNU_RELRO)
    if relro:
        start, page_mask = loaded.bias + relro.address, -pages.get_page_size()
        if start & page_mask <= address < (start + relro.memory_size) & page_mask:
            flags &= ~elf.PF_W
    protection = pages.READABLE * (flags & elf.PF_R != 0) | pages.WRITABLE * (flags & elf.PF_W != 0)
    return protection | pages.EXECUTABLE * (flags & elf.PF_X != 0)


@kernel
def get_page_padding(loaded: LoadedObject, segment: ElfSegment) -> Words:
    """Return the words between the end of `segment` and the end of its last page, if no other segment is in that page.

    They are mapped and unmapped with `loaded`, but belong to none of its variables.
    """
    end, segment_count = loaded.bias + segment.address + segment.memory_size, 0
    for other in get_segments(loaded):
        segment_count += _overlaps_page(loaded, other, end)
    start = (end + 15) & -16
    is_usable = segment.type == elf.PT_LOAD and segment.flags & elf.PF_R != 0 and segment_count == 1
    return span_at(I64, start, (pages.round_up_to_pages(end) - start) // 8 * is_usable)
