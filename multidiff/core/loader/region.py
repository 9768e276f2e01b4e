"""The address range that a packed library reserves for its loader. `dlclose` unmaps it with the library."""

from multidiff.core.language import Bytes, Struct, helper
from multidiff.core.language.primitives import address_of
from multidiff.core.system import pages


class ReservedRegion(Struct):
    free: Bytes


@helper
def remap_into_region(region: ReservedRegion, memory: Bytes) -> Bytes:
    """Move the pages of `memory` into `region` if possible, and return them at their current address."""
    start, size = address_of(region.free), pages.round_up_to_pages(len(memory))
    if start == pages.round_up_to_pages(start) and 0 < size <= len(region.free) and pages.move_pages(memory, start):
        memory, region.free = region.free[: len(memory)], region.free[size:]
    return memory
