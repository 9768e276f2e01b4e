"""Decodes single x86-64 and AArch64 instructions into the form that the data-flow analysis needs."""

import enum
import re
from typing import Any, NamedTuple

import capstone
from capstone import arm64, x86

from multidiff.runtime.formats import elf

_MAX_INSTRUCTION_SIZE = 15
_X86_PARTIAL_REGISTER = re.compile(r"[er]?(?:([abcd])[xlh]|(si|di|bp|sp)l?)|(r\d+)[dwb]?")


class Flow(enum.Enum):
    NEXT = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    CONDITIONAL_JUMP = enum.auto()
    RETURN = enum.auto()


class Instruction(NamedTuple):
    """Registers have the name of their full width."""

    address: int
    size: int
    mnemonic: str
    flow: Flow
    registers_read: frozenset[str]
    registers_written: frozenset[str]
    is_register_move: bool
    immediate: int | None
    """For a direct branch, its target."""
    memory_base: str | None
    """The base register of the memory operand, if there is one."""
    memory_offset: int
    """Its displacement or, for a RIP-relative operand, its address."""

    @property
    def end(self) -> int:
        return self.address + self.size


class AbiRegisters(NamedTuple):
    arguments: tuple[str, ...]
    result: str
    callee_saved: frozenset[str]
    stack_registers: frozenset[str]


_X86_CONVENTION = AbiRegisters(
    ("rdi", "rsi", "rdx", "rcx", "r8", "r9"),
    "rax",
    frozenset({"rbx", "rbp", "r12", "r13", "r14", "r15"}),
    frozenset({"rsp", "rbp"}),
)
_AARCH64_CONVENTION = AbiRegisters(
    tuple(f"x{index}" for index in range(8)),
    "x0",
    frozenset({*(f"x{index}" for index in range(19, 29)), "fp"}),
    frozenset({"sp", "fp"}),
)


class HostDisassembler:
    def __init__(self, image: elf.Elf) -> None:
        self._image, self.is_x86 = image, image.machine == elf.EM_X86_64
        self.convention = _X86_CONVENTION if self.is_x86 else _AARCH64_CONVENTION
        x86_mode, aarch64_mode = (
            (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
            (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
        )
        self._engine = capstone.Cs(*(x86_mode if self.is_x86 else aarch64_mode))
        self._engine.detail = True

    def decode(self, address: int) -> Instruction | None:
        """Return None if there is no valid instruction at `address`."""
        position = self._image.get_file_offset(address)
        code = b"" if position is None else bytes(self._image.data[position : position + _MAX_INSTRUCTION_SIZE])
        decoded = next(self._engine.disasm(code, address, 1), None) if code else None
        return decoded and self._convert(decoded)

    def decode_sequence(self, address: int, max_count: int) -> list[Instruction]:
        """Return up to `max_count` consecutive instructions, without following branches."""
        instructions: list[Instruction] = []
        while len(instructions) < max_count and (instruction := self.decode(address)):
            instructions.append(instruction)
            address = instruction.end
        return instructions

    def _convert(self, decoded: Any) -> Instruction:
        types = (
            (x86.X86_OP_REG, x86.X86_OP_IMM, x86.X86_OP_MEM)
            if self.is_x86
            else (arm64.ARM64_OP_REG, arm64.ARM64_OP_IMM, arm64.ARM64_OP_MEM)
        )
        registers, immediates, memory = (
            [operand for operand in decoded.operands if operand.type == kind] for kind in types
        )
        read, written = (frozenset(map(self._get_register_name, indexes)) for indexes in decoded.regs_access())
        base = self._get_register_name(memory[0].mem.base) if memory else None
        offset = memory[0].mem.disp + (decoded.address + decoded.size) * (base == "rip") if memory else 0
        is_move = decoded.mnemonic == "mov" and len(registers) == 2
        if decoded.mnemonic == "cmp":
            # Capstone reports that AArch64's `cmp` writes its first operand.
            read, written = read | {self._get_register_name(operand.reg) for operand in registers}, frozenset()
        immediate = immediates[-1].imm if immediates else None
        flow = _get_flow(decoded)
        return Instruction(
            decoded.address, decoded.size, decoded.mnemonic, flow, read, written, is_move, immediate, base, offset
        )

    def _get_register_name(self, index: int) -> str:
        name = self._engine.reg_name(index) or ""
        if not self.is_x86:
            return {"x29": "fp", "w29": "fp"}.get(name) or re.sub(r"^w(?=\d)", "x", name)
        match = _X86_PARTIAL_REGISTER.fullmatch(name)
        return name if not match else f"r{match[1]}x" if match[1] else match[3] or f"r{match[2]}"


def _get_flow(decoded: Any) -> Flow:
    operation = decoded.mnemonic.rpartition(" ")[2]  # Without a prefix such as `bnd` or `notrack`.
    if operation.startswith("ret"):
        return Flow.RETURN
    if operation in ("call", "bl", "blr"):
        return Flow.CALL
    if operation in ("jmp", "b", "br"):
        return Flow.JUMP
    return Flow.CONDITIONAL_JUMP if decoded.group(capstone.CS_GRP_JUMP) else Flow.NEXT
