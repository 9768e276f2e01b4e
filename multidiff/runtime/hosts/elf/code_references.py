"""Finds the instructions of a linked ELF file that compute given addresses without a relocation.

Nothing is disassembled: any bytes that look like such an instruction count, because a false positive is only a missed
optimization.
"""

from array import array
from collections.abc import Callable, Iterator
from functools import partial

from ... import kernels
from ...formats import elf

_MAX_ADDRESS = (1 << 63) - 1
_INITIAL_CAPACITY = 1 << 12


def collect_references(search: Callable[["array[int]"], int]) -> Iterator[tuple[int, int]]:
    """Yield the (offset in the code, target) pairs of a `find_*_references` kernel that lacks its last argument."""
    pairs = array("q", bytes(16 * _INITIAL_CAPACITY))
    while 2 * (count := search(pairs)) > len(pairs):
        pairs = array("q", bytes(16 * count))
    return zip(pairs[: 2 * count : 2], pairs[1 : 2 * count : 2], strict=True)


class AddressSearch:
    def __init__(self, image: elf.Elf, addresses: set[int], may_be_page_aligned: bool) -> None:
        """If `may_be_page_aligned`, an AArch64 `adrp` of an address's page counts without a following `add`."""
        self._image, self._may_be_page_aligned = image, may_be_page_aligned
        self._targets = array("q", sorted(address for address in addresses if 0 <= address <= _MAX_ADDRESS))
        self._got_addresses = array(
            "q", (table.address & _MAX_ADDRESS for table in image.find_sections(".got.plt", ".got"))
        )
        self.unsearchable = addresses.difference(self._targets)

    def find_references(self) -> Iterator[tuple[int, int]]:
        """Yield the address of each site in the file's code, with the address that it computes."""
        image, targets = self._image, self._targets
        for section in image.sections:
            if not section.flags & elf.SHF_EXECINSTR or not targets:
                continue
            code, address = image.read_section(section), section.address & _MAX_ADDRESS
            if image.machine == elf.EM_AARCH64:
                searches = [partial(kernels.find_aarch64_references, code, address, self._may_be_page_aligned, targets)]
            else:
                searches = [partial(kernels.find_x86_references, code, address, self._got_addresses, targets)]
            if image.type == elf.ET_EXEC:
                searches.append(partial(kernels.find_absolute_references, code, targets))
            for search in searches:
                yield from ((address + offset, target) for offset, target in set(collect_references(search)))


def find_addresses_in_code(image: elf.Elf, addresses: set[int]) -> set[int]:
    """Return those of `addresses` that the file's code appears to compute."""
    search = AddressSearch(image, addresses, may_be_page_aligned=True)
    return search.unsearchable | {target for _, target in search.find_references()}
