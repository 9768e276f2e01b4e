"""Decodes and encodes the AArch64 instructions that compute an address relative to the program counter."""

from multidiff.core.language import helper
from multidiff.core.support.words import sign_extend

ADRP_PAGE_SIZE = 4096
ADRP_RANGE = 1 << 32
"""`adrp` reaches this many bytes in each direction."""


@helper
def decode_adr_target(instruction: int, address: int) -> int:
    """Return the result of the `adr` or `adrp` `instruction` at `address`."""
    distance = sign_extend(((instruction >> 3) & 0x1FFFFC) | ((instruction >> 29) & 3), 21)
    return (address & -ADRP_PAGE_SIZE) + distance * ADRP_PAGE_SIZE if instruction >> 31 else address + distance


@helper
def encode_adrp(register: int, target: int, address: int) -> int:
    """Return an `adrp` for `address` that loads the page of `target` into `register`."""
    page_count = (target >> 12) - (address >> 12)
    return 0x90000000 | (page_count & 3) << 29 | (page_count >> 2 & 0x7FFFF) << 5 | register


@helper
def decode_immediate(instruction: int) -> int:
    """Return the unscaled 12-bit immediate of an `add` or `ldr`."""
    return (instruction >> 10) & 0xFFF
