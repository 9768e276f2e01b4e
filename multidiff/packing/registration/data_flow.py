"""Follows a wrapper's address from the instruction that loads it to the functions that receive it."""

from multidiff.packing.registration.callees import Callee, CalleeResolver
from multidiff.packing.registration.disassembly import Flow, HostDisassembler, Instruction
from multidiff.runtime.formats import elf

_MAX_STEP_COUNT = 500
_COMPARISONS = ("cmp", "sub", "subs")


class AddressTracer:
    def __init__(self, image: elf.Elf) -> None:
        self._disassembler = HostDisassembler(image)
        self._resolver = CalleeResolver(image, self._disassembler)

    def trace_address(self, site: int, wrapper: int, may_be_bound: bool) -> set[Callee] | None:
        """Return the callees that receive `wrapper` as their first argument, or None if it may have any other use.

        `site` is where `AddressSearch` found the address. If it `may_be_bound`, it is also the end of the preceding
        section, and code that compares it first is taken to mean that end.
        """
        # An x86 site is an opcode after a REX prefix, or an immediate after a one-byte opcode.
        load = self._disassembler.decode(site - self._disassembler.is_x86)
        if not load or not self._loads_address(load, wrapper):
            return None
        callees: set[Callee] = set()
        pending, visited = [(load.end, load.registers_written)], set()
        while pending:
            address, tainted = state = pending.pop()
            if not tainted or state in visited:
                continue
            visited.add(state)
            instruction = self._disassembler.decode(address)
            if not instruction or len(visited) > _MAX_STEP_COUNT:
                return None
            if may_be_bound and instruction.mnemonic in _COMPARISONS and tainted & instruction.registers_read:
                continue
            successors = self._execute(instruction, tainted, callees)
            if successors is None:
                return None
            pending += successors
        return callees

    def _loads_address(self, instruction: Instruction, address: int) -> bool:
        if not self._disassembler.is_x86:
            return instruction.mnemonic in ("add", "adr")
        if instruction.mnemonic == "lea":
            return instruction.memory_base == "rip" and instruction.memory_offset == address
        return instruction.mnemonic == "mov" and instruction.memory_base is None and instruction.immediate == address

    def _execute(
        self, instruction: Instruction, tainted: frozenset[str], callees: set[Callee]
    ) -> list[tuple[int, frozenset[str]]] | None:
        """Return each next instruction's address with the registers that hold the wrapper there, or None for a use."""
        convention, flow = self._disassembler.convention, instruction.flow
        if tainted & instruction.registers_read:
            return (
                [(instruction.end, tainted | instruction.registers_written)] if instruction.is_register_move else None
            )
        if flow == Flow.NEXT:
            return [(instruction.end, tainted - instruction.registers_written)]
        if flow == Flow.RETURN:
            return None if convention.result in tainted else []
        is_argument = not tainted.isdisjoint(convention.arguments)
        callee = self._resolver.resolve(instruction) if convention.arguments[0] in tainted else None
        if callee:
            callees.add(callee)
        if flow == Flow.CALL:
            return None if is_argument and not callee else [(instruction.end, tainted & convention.callee_saved)]
        fall_through = [(instruction.end, tainted)] if flow == Flow.CONDITIONAL_JUMP else []
        if callee:
            return fall_through
        return None if instruction.immediate is None else [(instruction.immediate, tainted), *fall_through]
