"""Intercepts an object's calls of an imported function, in a way that no change to its GOT can undo.

Profilers and the lazy binder overwrite GOT slots. So the slot is left alone, and the instructions that read it, usually
one PLT entry, are changed to read an annotation that points to a thunk. The callback continues through the real slot,
and therefore reaches whichever tool owns that slot at the time.
"""

from multidiff.core.language import I32, I64, U8, U32, Bytes, helper, kernel
from multidiff.core.language.primitives import address_of, is_machine, load, local_span, store, struct_at
from multidiff.core.loader.hooks.annotations import find_annotation, set_annotation
from multidiff.core.loader.hooks.thunks import HOOK_BUILD_ID, Thunk, create_thunk
from multidiff.core.loader.process.imports import find_got_slot
from multidiff.core.loader.process.objects import LoadedObject, get_segment_memory, get_segments
from multidiff.core.loader.region import ReservedRegion
from multidiff.core.support.aarch64 import ADRP_RANGE, decode_adr_target, decode_immediate, encode_adrp
from multidiff.core.support.text import Chars
from multidiff.core.system import pages
from multidiff.runtime.formats import elf

_X86_INDIRECT, _X86_CALL, _X86_JUMP, _X86_MOVE = 0xFF, 0x15, 0x25, 0x8B
_X86_MODE_MASK, _X86_RIP_RELATIVE, _X86_RANGE = 0xC7, 5, 1 << 31
_ADRP_MASK, _ADRP_X16, _X16 = 0x9F00001F, 0x90000010, 16
_LDR_MASK, _LDR_X17_FROM_X16 = 0xFFC003FF, 0xF9400211


@kernel
def find_detour(loaded: LoadedObject, name: Chars) -> Thunk:
    """Return the thunk that a loader of this build has installed for the import `name`, or null."""
    thunk = struct_at(Thunk, find_annotation(loaded, name))
    while thunk and thunk.build_id != HOOK_BUILD_ID:
        thunk = struct_at(Thunk, thunk.previous)
    return thunk


@kernel
def install_detour(
    loaded: LoadedObject, name: Chars, function: int, context: int, plt: Bytes, region: ReservedRegion
) -> bool:
    """Make `loaded` call the callback `function` instead of its import `name`, and return whether that succeeded.

    Only the code in `plt` is searched or, if that is empty, all of the object's code. The thunk is placed in `region`.
    """
    jump_slot, data_slot = find_got_slot(loaded, name, elf.DT_JMPREL), find_got_slot(loaded, name, elf.DT_RELA)
    if not jump_slot and not data_slot:
        return False
    previous = find_annotation(loaded, name)
    thunk = create_thunk(region, function, context, jump_slot or data_slot, previous)
    cell = set_annotation(loaded, name, address_of(thunk)) if thunk else 0
    if not cell or previous:
        return cell != 0
    site_count = _retarget_calls(plt, jump_slot, data_slot, cell)
    for segment in get_segments(loaded):
        is_code = segment.type == elf.PT_LOAD and segment.flags == elf.PF_R | elf.PF_X
        if is_code and not plt:
            site_count += _retarget_calls(get_segment_memory(loaded, segment), jump_slot, data_slot, cell)
    if not site_count:
        set_annotation(loaded, name, 0)
    return site_count > 0


@kernel
def _retarget_calls(code: Bytes, jump_slot: int, data_slot: int, cell: int) -> int:
    """Make the instructions in `code` that read either slot read `cell`, and return how many were changed."""
    site_count, is_x86 = 0, is_machine("x86_64")
    for position in range(0, len(code) - (5 if is_x86 else 7), 1 if is_x86 else 4):
        slot = _decode_x86_slot(code, position) if is_x86 else _decode_aarch64_slot(code, position)
        if slot and slot in (jump_slot, data_slot):
            site_count += _retarget_x86(code, position, cell) if is_x86 else _retarget_aarch64(code, position, cell)
            # Only one PLT entry reads a JUMP_SLOT.
            if not data_slot:
                break
    return site_count


@helper
def _decode_x86_slot(code: Bytes, position: int) -> int:
    """Return the address that a RIP-relative `call`, `jmp` or `mov` at `position` reads, or 0."""
    opcode, mode = code[position], code[position + 1]
    is_branch = opcode == _X86_INDIRECT and mode in (_X86_CALL, _X86_JUMP)
    if not is_branch and not (opcode == _X86_MOVE and mode & _X86_MODE_MASK == _X86_RIP_RELATIVE):
        return 0
    return address_of(code) + position + 6 + load(I32, code, position + 2)


@helper
def _retarget_x86(code: Bytes, position: int, cell: int) -> bool:
    displacement, operand = cell - (address_of(code) + position + 6), local_span(U8, 4)
    store(I32, operand, 0, displacement)
    return abs(displacement) < _X86_RANGE and pages.replace_code(address_of(code) + position + 2, operand)


@helper
def _decode_aarch64_slot(code: Bytes, position: int) -> int:
    """Return the address that the `adrp x16` and `ldr x17` of a PLT entry at `position` read, or 0."""
    adrp, ldr = load(U32, code, position), load(U32, code, position + 4)
    if adrp & _ADRP_MASK != _ADRP_X16 or ldr & _LDR_MASK != _LDR_X17_FROM_X16:
        return 0
    return decode_adr_target(adrp, address_of(code) + position) + 8 * decode_immediate(ldr)


@helper
def _retarget_aarch64(code: Bytes, position: int, cell: int) -> bool:
    address, instructions = address_of(code) + position, local_span(U8, 8)
    ldr = _LDR_X17_FROM_X16 | (cell & 0xFFF) // 8 << 10
    store(I64, instructions, 0, encode_adrp(_X16, cell, address) | ldr << 32)
    return abs(cell - address) < ADRP_RANGE // 2 and pages.replace_code(address, instructions)
