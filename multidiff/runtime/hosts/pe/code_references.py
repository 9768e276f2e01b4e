"""Finds the addresses that the code of a Windows file computes without a relocation."""

from array import array
from collections.abc import Iterator
from functools import partial

from ... import kernels
from ...formats import pe
from ...formats.elf import SHF_EXECINSTR
from ..elf.code_references import collect_references

_MODE, _WITH_DISPLACEMENT, _REGISTER, _WITH_INDEX = 0xC0, 0x80, 0x07, 0x04


def find_addresses_in_code(image: pe.Pe, addresses: set[int]) -> Iterator[int]:
    candidates = array("q", sorted(addresses))
    for section in image.sections:
        if section.flags & SHF_EXECINSTR and candidates:
            code = image.read_bytes(section.address, section.size)
            find_relative = partial(kernels.find_x86_references, code, section.address, array("q"), candidates)
            find_absolute = partial(kernels.find_absolute_references, code, candidates)
            yield from (address for _, address in collect_references(find_relative))
            absolute_addresses = {address for _, address in collect_references(find_absolute)}
            yield from (address for address in absolute_addresses if _is_displacement(bytes(code), address))


def _is_displacement(code: bytes, address: int) -> bool:
    """MSVC addresses an array by its displacement from the image base, which it holds in a register."""
    pattern, position = address.to_bytes(4, "little"), 1
    while (position := code.find(pattern, position + 1)) > 0:
        modrm_before_sib, modrm = code[position - 2 : position]
        if (
            modrm & _MODE == _WITH_DISPLACEMENT
            or modrm_before_sib & (_MODE | _REGISTER) == _WITH_DISPLACEMENT | _WITH_INDEX
        ):
            return True
    return False
