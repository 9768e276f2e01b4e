"""Searches machine code for instructions that appear to compute given addresses.

Each kernel takes ascending `targets`, fills `pairs` with (offset in the code, target) as far as it has capacity, and
returns the total number of references.
"""

from typing import Annotated

from multidiff.core.language import I32, U8, U32, Bytes, Struct, Vector, Words, helper, inlined, runtime_kernel
from multidiff.core.language.primitives import bit_mask, load, local
from multidiff.core.support.aarch64 import ADRP_PAGE_SIZE, decode_adr_target
from multidiff.core.support.sorting import count_below
from multidiff.core.support.words import count_trailing_zeros, load_word

_LEA, _MOV, _RIP_MASK, _RIP_RELATIVE, _RELATIVE_SIZE = 0x8D, 0x8B, 0xC7, 5, 6
_WIDE_PREFIX, _MOVABS, _MOVABS_SIZE = 0x48, 0xB8, 10
_ADR_MASK, _ADR = 0x1F000000, 0x10000000
_ADRP_MASK, _ADRP = 0x9F000000, 0x90000000
_IMMEDIATE_FORM_MASK, _ADD_IMMEDIATE, _LOAD_IMMEDIATE = 0xFFFFFC00, 0x91000000, 0xF9400000
_MOVE_MASK, _MOVE = 0xFFE0FFFF, 0xAA0003E0
_LOAD_MASK, _LOAD = 0x8E400000, 0x88400000
_JUMP_MASK, _JUMP, _RETURN_MASK, _RETURN = 0xFC000000, 0x14000000, 0xFFBF0000, 0xD61F0000
_REGISTER_MASK, _STACK_REGISTERS = 31, (29, 31)
_LOOK_BACK_SIZE = 4 * 16
_MAX_COMPLETION_DISTANCE = 4 * 4096
"""The maximum distance in bytes between an `adrp` and the `add` or `ldr` that completes its address."""
_VECTOR_SIZE = 16

_ByteVector = Annotated[Vector, U8, _VECTOR_SIZE]


class _Search(Struct):
    targets: Words
    pairs: Words
    count: int


@inlined
def _check_address(search: _Search, offset: int, address: int) -> None:
    targets = search.targets
    if targets[0] <= address <= targets[len(targets) - 1] and targets[count_below(targets, address)] == address:
        if 2 * search.count < len(search.pairs):
            search.pairs[2 * search.count], search.pairs[2 * search.count + 1] = offset, address
        search.count += 1


@helper
def _check_x86_instruction(code: Bytes, offset: int, address: int, got_addresses: Words, search: _Search) -> None:
    opcode, remaining_size = code[offset], len(code) - offset
    if remaining_size >= _RELATIVE_SIZE and opcode in (_LEA, _MOV) and code[offset + 1] & _RIP_MASK == _RIP_RELATIVE:
        _check_address(search, offset, address + offset + _RELATIVE_SIZE + load(I32, code, offset + 2))
    if remaining_size >= _MOVABS_SIZE and opcode & ~1 == _WIDE_PREFIX and code[offset + 1] & ~7 == _MOVABS:
        for got_address in got_addresses:
            _check_address(search, offset, got_address + load_word(code, offset + 2))


@runtime_kernel
def find_x86_references(code: Bytes, address: int, got_addresses: Words, targets: Words, pairs: Words) -> int:
    """Find RIP-relative `lea` and `mov`, and `movabs`, which in the large code model loads an offset from a GOT."""
    search, vectorized_size = local(_Search), max(len(code) - 1, 0) & -_VECTOR_SIZE
    search.targets, search.pairs = targets, pairs
    for start in range(0, vectorized_size, _VECTOR_SIZE):
        second_bytes = load(_ByteVector, code, start + 1)
        candidates = bit_mask(second_bytes & _RIP_MASK == _RIP_RELATIVE) | bit_mask(second_bytes & ~7 == _MOVABS)
        while candidates:
            _check_x86_instruction(code, start + count_trailing_zeros(candidates), address, got_addresses, search)
            candidates &= candidates - 1
    for offset in range(vectorized_size, len(code)):
        _check_x86_instruction(code, offset, address, got_addresses, search)
    return search.count


@runtime_kernel
def find_absolute_references(code: Bytes, targets: Words, pairs: Words) -> int:
    """Find any four bytes that equal the low half of a target."""
    search = local(_Search)
    search.targets, search.pairs = targets, pairs
    for high_half in range(targets[0] >> 32, min(targets[len(targets) - 1] >> 32, (targets[0] >> 32) + 255) + 1):
        for offset in range(len(code) - 3):
            _check_address(search, offset, (high_half << 32) | load(U32, code, offset))
    return search.count


@helper
def _may_use_page(code: Bytes, address: int, offset: int, adrp_offset: int) -> bool:
    """Return whether the base register of the instruction at `offset` may hold the result of the given `adrp`."""
    adrp, base = load(U32, code, adrp_offset), (load(U32, code, offset) >> 5) & _REGISTER_MASK
    for earlier in range(offset - 4, max(offset - _LOOK_BACK_SIZE, -4), -4):
        word = load(U32, code, earlier)
        if word & _JUMP_MASK == _JUMP or word & _RETURN_MASK == _RETURN:
            break
        if word & _REGISTER_MASK == base and word & _ADRP_MASK == _ADRP:
            return decode_adr_target(word, address + earlier) == decode_adr_target(adrp, address + adrp_offset)
        is_loaded = word & _LOAD_MASK == _LOAD and base in (word & _REGISTER_MASK, (word >> 10) & _REGISTER_MASK)
        if (is_loaded and (word >> 5) & _REGISTER_MASK in _STACK_REGISTERS) or word & _MOVE_MASK == _MOVE | base:
            return True
    return base == adrp & _REGISTER_MASK


@helper
def _check_completions(
    code: Bytes, address: int, adrp_offset: int, target: int, any_register: bool, search: _Search
) -> None:
    """Record each `add` or `ldr` near the `adrp` at `adrp_offset` that has the page offset of `target`."""
    page_offset, start = target % ADRP_PAGE_SIZE, max(adrp_offset - _MAX_COMPLETION_DISTANCE, 0)
    add, ldr = _ADD_IMMEDIATE | (page_offset << 10), _LOAD_IMMEDIATE | (page_offset >> 3 << 10)
    for offset in range(start, min(adrp_offset + _MAX_COMPLETION_DISTANCE, len(code) - 3), 4):
        has_page_offset = load(U32, code, offset) & _IMMEDIATE_FORM_MASK in (add, ldr)
        if has_page_offset and (any_register or _may_use_page(code, address, offset, adrp_offset)):
            _check_address(search, offset, target)


@runtime_kernel
def find_aarch64_references(code: Bytes, address: int, may_be_page_aligned: bool, targets: Words, pairs: Words) -> int:
    """Find `adr`, and each `add` or `ldr` that completes a nearby `adrp`.

    If `may_be_page_aligned`, an `adrp` alone also counts. Otherwise the targets share their pages with other data, so
    the registers must match too.
    """
    search = local(_Search)
    search.targets, search.pairs = targets, pairs
    for offset in range(0, len(code) - 3, 4):
        word = load(U32, code, offset)
        if word & _ADR_MASK != _ADR:
            continue
        result, is_adrp = decode_adr_target(word, address + offset), word >> 31 != 0
        if may_be_page_aligned or not is_adrp:
            _check_address(search, offset, result)
        if is_adrp:
            for target in targets[count_below(targets, result) : count_below(targets, result + ADRP_PAGE_SIZE)]:
                _check_completions(code, address, offset, target, may_be_page_aligned, search)
    return search.count
