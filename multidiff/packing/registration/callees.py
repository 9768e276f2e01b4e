"""Identifies the function that a call leads to: an import, a static cudart's registration, or a lazy import stub."""

import functools
from typing import NamedTuple, TypeAlias

from multidiff.packing.registration.disassembly import Flow, HostDisassembler, Instruction
from multidiff.runtime.formats import elf

_LANDING_PADS = ("endbr64", "bti")
_MAX_FUNCTION_LENGTH = 20
_IMPORT_STUB_MNEMONICS = ["cmp", "je", "jmp", "push", "call", "add", "jmp"]


class ImportedFunction(NamedTuple):
    name: str


class StaticRegistration(NamedTuple):
    """A local function with the structure of cudart's `__cudaRegisterFatBinary`."""

    address: int


class LazyImportStub(NamedTuple):
    """A stub in the style of Implib.so. It jumps through `slot`, after calling `resolver` with `index` if that is 0."""

    slot: int
    resolver: int
    resolver_index: int


Callee: TypeAlias = ImportedFunction | StaticRegistration | LazyImportStub


class CalleeResolver:
    def __init__(self, image: elf.Elf, disassembler: HostDisassembler) -> None:
        self._image, self._disassembler = image, disassembler
        self._callees: dict[int, Callee | None] = {}

    def resolve(self, branch: Instruction) -> Callee | None:
        """Return the target of the call or jump `branch`, or None if it is any other function."""
        if branch.immediate is None:
            return self._find_import(branch.memory_offset) if branch.memory_base == "rip" else None
        if branch.immediate not in self._callees:
            self._callees[branch.immediate] = self._identify_function(branch.immediate)
        return self._callees[branch.immediate]

    def _identify_function(self, address: int) -> Callee | None:
        code = self._disassembler.decode_sequence(address, _MAX_FUNCTION_LENGTH)
        code = [instruction for instruction in code if instruction.mnemonic not in _LANDING_PADS]
        if slot := _find_plt_slot(code):
            return self._find_import(slot)
        if self._has_cudart_structure(code):
            return StaticRegistration(address)
        return _match_import_stub(code)

    def _find_import(self, slot: int) -> ImportedFunction | None:
        name = self._symbols_by_slot.get(slot)
        return ImportedFunction(name) if name else None

    @functools.cached_property
    def _symbols_by_slot(self) -> dict[int, str]:
        """The undefined registration functions that the dynamic relocations refer to."""
        names = find_undefined_symbols(self._image, b"__cudaRegister", b"__hipRegister")
        tables = (table for table in self._image.sections if table.type == elf.SHT_RELA and table.flags & elf.SHF_ALLOC)
        rows = (row for table in tables if names for row in self._image.read_rows(table, elf.RELA_ROW))
        return {slot: names[symbol] for slot, _, symbol, _ in rows if symbol in names}

    def _has_cudart_structure(self, code: list[Instruction]) -> bool:
        """Match `getGlobalState()->registerFatBinary(&handle, wrapper); return handle;`.

        That is straight-line code with two direct calls, which accesses only its stack and sets a third argument.
        """
        convention, flows = self._disassembler.convention, [instruction.flow for instruction in code]
        body = code[: flows.index(Flow.RETURN)] if Flow.RETURN in flows else []
        branches = [index for index, instruction in enumerate(body) if instruction.flow != Flow.NEXT]
        if [(body[index].flow, body[index].immediate is None) for index in branches] != [(Flow.CALL, False)] * 2:
            return False
        written = frozenset().union(*(instruction.registers_written for instruction in body[branches[0] : branches[1]]))
        uses_only_stack = all(instruction.memory_base in (None, *convention.stack_registers) for instruction in body)
        return uses_only_stack and written.issuperset(convention.arguments[1:3])


def find_undefined_symbols(image: elf.Elf, *prefixes: bytes) -> dict[int, str]:
    """Return the imported names that start with one of `prefixes`, by their index in the dynamic symbol table."""
    for table in image.sections:
        if table.type == elf.SHT_DYNSYM and table.link < len(image.sections):
            strings = bytes(image.read_section(image.sections[table.link]))
            return {
                index: strings[symbol.name : strings.find(b"\0", symbol.name)].decode("latin-1")
                for index, symbol in enumerate(image.read_symbols(table))
                if not symbol.section and strings.startswith(prefixes, symbol.name)
            }
    return {}


def _find_plt_slot(code: list[Instruction]) -> int | None:
    """Return the GOT slot through which `code` jumps, if it is a PLT entry."""
    if code and code[0].flow == Flow.JUMP and code[0].memory_base == "rip":
        return code[0].memory_offset
    if [instruction.mnemonic for instruction in code[:4]] == ["adrp", "ldr", "add", "br"]:
        return (code[0].immediate or 0) + code[1].memory_offset
    return None


def _match_import_stub(code: list[Instruction]) -> LazyImportStub | None:
    code = [instruction for instruction in code if instruction.mnemonic != "nop"][: len(_IMPORT_STUB_MNEMONICS)]
    if [instruction.mnemonic for instruction in code] != _IMPORT_STUB_MNEMONICS:
        return None
    test, skip, jump, push, call, _, retry = code
    has_one_slot = test.memory_base == jump.memory_base == "rip" and test.memory_offset == jump.memory_offset
    has_expected_flow = (test.immediate, skip.immediate, retry.immediate) == (0, push.address, jump.address)
    if not has_one_slot or not has_expected_flow or push.immediate is None or call.immediate is None:
        return None
    return LazyImportStub(jump.memory_offset, call.immediate, push.immediate)
