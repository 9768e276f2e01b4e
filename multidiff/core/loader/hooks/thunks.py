"""Generates thunks: a few instructions that call a callback with a context, in an executable page of their own."""

import struct
from typing import Annotated

from multidiff.core.language import U8, Span, Struct, constant, get_dtype, helper, kernel
from multidiff.core.language.primitives import address_of, copy, is_machine, size_of, struct_at
from multidiff.core.loader.build_id import compute_build_id
from multidiff.core.loader.hooks.subscriptions import Hook
from multidiff.core.loader.library import LoadedLibrary, Subscription
from multidiff.core.loader.region import ReservedRegion, remap_into_region
from multidiff.core.system import pages

_ROUTINE_SIZE = 24


class Thunk(Struct):
    """Every build reads the thunks of every other build up to `previous`, so those fields must keep their offsets."""

    entry: Annotated[Span[U8], _ROUTINE_SIZE]
    """Jumps to `function`, with the address of this thunk as the third argument."""
    resume: Annotated[Span[U8], _ROUTINE_SIZE]
    """Jumps to the address that is stored at `next_slot`, as a PLT entry does."""
    build_id: int
    previous: int
    """The function that this thunk replaced, if that was not in a GOT slot."""
    next_slot: int
    function: int
    context: int


HOOK_BUILD_ID = compute_build_id(Thunk, Hook, Subscription, LoadedLibrary)
"""Libraries share a hook only if their loaders have the same value."""


def _get_offset(field: str) -> int:
    return get_dtype(Thunk)[[field]].fields[field][1]  # type: ignore[index]


_FUNCTION_OFFSET, _NEXT_SLOT_OFFSET = _get_offset("function"), _get_offset("next_slot") - _get_offset("resume")
_PREVIOUS_OFFSET = _get_offset("previous")
_ENDBR64 = bytes.fromhex("f30f1efa")
# endbr64; lea rdx, [thunk]; jmp [thunk.function]
_X86_ENTRY = constant(_ENDBR64 + struct.pack("<3si2si", b"\x48\x8d\x15", -11, b"\xff\x25", _FUNCTION_OFFSET - 17))
# endbr64; mov r11, [thunk.next_slot]; jmp [r11]
_X86_RESUME = constant(_ENDBR64 + struct.pack("<3si3s", b"\x4c\x8b\x1d", _NEXT_SLOT_OFFSET - 11, b"\x41\xff\x23"))
_LDR_X16_LITERAL = 0x58000010
# adr x2, thunk; ldr x16, thunk.function; br x16
_AARCH64_ENTRY = constant(struct.pack("<3I", 0x10000002, _LDR_X16_LITERAL | (_FUNCTION_OFFSET - 4) << 3, 0xD61F0200))
# ldr x16, thunk.next_slot; ldr x17, [x16]; br x17. Lazy binding expects the slot's address in x16.
_AARCH64_RESUME = constant(struct.pack("<3I", _LDR_X16_LITERAL | _NEXT_SLOT_OFFSET << 3, 0xF9400211, 0xD61F0220))


@kernel
def create_thunk(region: ReservedRegion, function: int, context: int, next_slot: int, previous: int) -> Thunk:
    """Return null if the process may not create executable memory. With a `previous`, `next_slot` is ignored."""
    memory = remap_into_region(region, pages.allocate_pages(size_of(Thunk)))
    thunk = struct_at(Thunk, address_of(memory))
    if not thunk:
        return thunk
    copy(_X86_ENTRY if is_machine("x86_64") else _AARCH64_ENTRY, thunk.entry)
    copy(_X86_RESUME if is_machine("x86_64") else _AARCH64_RESUME, thunk.resume)
    thunk.build_id, thunk.function, thunk.context, thunk.previous = HOOK_BUILD_ID, function, context, previous
    thunk.next_slot = address_of(thunk) + _PREVIOUS_OFFSET if previous else next_slot
    is_executable = pages.set_protection(address_of(memory), len(memory), pages.READABLE | pages.EXECUTABLE)
    return thunk if is_executable else struct_at(Thunk, 0)


@helper
def get_next_function(thunk: Thunk) -> int:
    """Return the address at which a callback continues the intercepted call."""
    return address_of(thunk.resume)
