"""Holds back address space for later rebuilds.

cudart asks for each container only once, so a rebuild that fails for lack of memory cannot be retried. The reserve is
mapped when CUDA starts and unmapped around each rebuild. It is never touched, so it takes no physical memory, but it
counts against the limits that make `mmap` fail: RLIMIT_AS, RLIMIT_DATA and strict overcommit.
"""

from typing import Annotated

from multidiff.core.language import U8, Struct, Words, kernel
from multidiff.core.language.primitives import address_of, compare_and_swap, span_at
from multidiff.core.system import pages

_MIN_SIZE_BITS, _MAX_SIZE_BITS = 20, 27
_SIZE_BITS_MASK = 0xFF


class MemoryReserve(Struct):
    mapping: Annotated[Words, 1]
    """The address plus the base-2 logarithm of the size, so that one atomic operation transfers both; or 0."""


@kernel
def fill_reserve(reserve: MemoryReserve) -> None:
    """Map the largest reserve that leaves at least as much free, so that it never takes what the driver needs next."""
    size_bits = _MAX_SIZE_BITS
    while size_bits >= _MIN_SIZE_BITS and not reserve.mapping[0]:
        memory = pages.allocate_pages(2 << size_bits)
        memory = pages.shrink_mapping(memory, len(memory) // 2)
        if memory and compare_and_swap(reserve.mapping, 0, 0, address_of(memory) + size_bits):
            pages.unmap_pages(memory)
        size_bits -= 1


@kernel
def release_reserve(reserve: MemoryReserve) -> None:
    mapping = reserve.mapping[0]
    if mapping and compare_and_swap(reserve.mapping, 0, mapping, 0) == mapping:
        pages.unmap_pages(span_at(U8, mapping & ~_SIZE_BITS_MASK, 1 << (mapping & _SIZE_BITS_MASK)))
