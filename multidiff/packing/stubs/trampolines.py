"""Encodes the first instructions that a packed file runs, which call its loader with `descriptor` as argument 4.

Each function returns machine code to be loaded at `origin`.
"""

import struct

from multidiff.runtime.errors import require
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.linked import FIELD_OVERFLOW

_ENDBR64, _LEA_RCX, _LEA_R9 = b"\xf3\x0f\x1e\xfa", b"\x48\x8d\x0d", b"\x4c\x8d\x0d"
_JMP, _JMP_INDIRECT = b"\xe9", b"\xff\x25"
_DISPLACEMENT = struct.Struct("<i")
_BTI_C, _B, _ADRP, _ADD, _LDR_X16, _BR_X16 = 0xD503245F, 0x14000000, 0x90000000, 0x91000000, 0xF9400210, 0xD61F0200
_X3, _X16 = 3, 16
_ADRP_RANGE = 1 << 20
DIRECT_JUMP_SIZE = 16
AARCH64_SYSTEM_CALL = struct.pack("<4I", _BTI_C, 0xAA0303E8, 0xD4000001, 0xD65F03C0)
"""`bti c; mov x8, x3; svc 0; ret`. It shares the 32-byte PLT header with the trampoline."""


def encode_direct_jump(machine: int, origin: int, descriptor: int, entry: int) -> bytes:
    """Encode a jump to `entry`, the entry point of a loader in the same file."""
    if machine == elf.EM_X86_64:
        return _encode_x86(origin, (_ENDBR64 + _LEA_RCX, descriptor), (_JMP, entry))
    branch = _B | (entry - (origin + 12)) >> 2 & 0x3FFFFFF
    return struct.pack("<4I", _BTI_C, *_encode_aarch64_address(_X3, descriptor, origin + 4), branch)


def encode_indirect_jump(machine: int, origin: int, descriptor: int, slot: int) -> bytes:
    """Encode a jump to the loader in a store, whose address the dynamic loader writes to `slot`."""
    if machine == elf.EM_X86_64:
        return _encode_x86(origin, (_ENDBR64 + _LEA_RCX, descriptor), (_JMP_INDIRECT, slot))
    addresses = (
        *_encode_aarch64_address(_X3, descriptor, origin + 4),
        *_encode_aarch64_address(_X16, slot, origin + 12),
    )
    return struct.pack("<7I", _BTI_C, *addresses, _LDR_X16, _BR_X16)


def encode_windows_jump(origin: int, descriptor: int, entry: int) -> bytes:
    return _encode_x86(origin, (_LEA_R9, descriptor), (_JMP, entry))


def _encode_x86(origin: int, *instructions: tuple[bytes, int]) -> bytes:
    """Encode `instructions`, each an opcode and a target address, which becomes a RIP-relative displacement."""
    code = b""
    for opcode, address in instructions:
        code += opcode + _DISPLACEMENT.pack(address - (origin + len(code) + len(opcode) + _DISPLACEMENT.size))
    return code


def _encode_aarch64_address(register: int, address: int, origin: int) -> tuple[int, int]:
    """Encode the `adrp` and `add` that load `address` into `register`."""
    page_delta = (address >> 12) - (origin >> 12)
    require(-_ADRP_RANGE <= page_delta < _ADRP_RANGE, FIELD_OVERFLOW)
    adrp = _ADRP | (page_delta & 3) << 29 | (page_delta >> 2 & 0x7FFFF) << 5 | register
    return adrp, _ADD | (address & 0xFFF) << 10 | register << 5 | register
