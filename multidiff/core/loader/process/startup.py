"""Finds the dynamic loader's list of objects from the `argv` that glibc passes to every constructor.

The auxiliary vector follows `argv` and the environment, and leads to the `r_debug` record that debuggers read. This
module runs before the stub is bound, so it must not call libc or use a global or a local struct.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U16, Ref, Struct, external, helper
from multidiff.core.language.primitives import assembly, call_at, is_machine, span_at, struct_at
from multidiff.core.loader.process.symbols import find_segment, find_symbol, get_tag_value
from multidiff.core.system import libc
from multidiff.runtime.formats import elf

AT_BASE = 7
_AT_PHDR, _AT_PHENT, _AT_PHNUM = 3, 4, 5
_MIN_PAGE_SIZE = 4096
_PROGRAM_HEADER_SIZE = elf.PROGRAM_ROW.size
_PROGRAM_TABLE_OFFSET, _PROGRAM_COUNT_OFFSET = 32, 56


class LinkMap(Struct):
    """The public fields of glibc's `struct link_map`."""

    bias: int
    name: int
    dynamic: int
    next: "Ref[LinkMap]"


class DebugRecord(Struct):
    """glibc's `struct r_debug_extended`."""

    version: I32
    first: Ref[LinkMap]
    breakpoint: int
    state: int
    loader_base: int
    next_namespace: "Ref[DebugRecord]"
    """Present only if `version` is at least 2."""


@external("system call routine")
def _system_call_routine(first: int, second: int, third: int, number: int) -> int: ...


@helper
def call_kernel(routine: int, numbers: tuple[int, int], first: int, second: int, third: int) -> int:
    """Make a system call without libc, and return its result or a negated errno.

    llvmlite assembles only for the build machine, so on AArch64 `pack` supplies the instruction as `routine`. If that
    is 0, no call is made. `numbers` has the call's number on x86-64 and on AArch64.
    """
    if is_machine("x86_64"):
        constraints = "={ax},{ax},{di},{si},{dx},~{cx},~{r11}"
        return assembly("x86_64", "syscall", constraints, 1, numbers[0], first, second, third)[0]
    return call_at(routine, _system_call_routine, first, second, third, numbers[1]) if routine else 0


@helper
def _is_readable(address: int, routine: int) -> bool:
    """A wake-up of a shared futex looks up the page and has no other effect."""
    return call_kernel(routine, libc.SYS_FUTEX, address, libc.FUTEX_WAKE, 0) != -libc.EFAULT


@helper
def find_auxiliary_vector(arguments: int, routine: int) -> int:
    """Return 0 if `arguments` is not `argv`: musl passes constructors nothing, so it may be any value.

    The first tag is the first word that is neither a pointer nor null, because `unsetenv` leaves extra nulls.
    """
    if arguments & 7 or not _is_readable(arguments, routine):
        return 0
    vector, address = 0, arguments
    while address % _MIN_PAGE_SIZE or _is_readable(address, routine):
        word = span_at(I64, address, 1)[0]
        if not vector and 0 < word < _MIN_PAGE_SIZE:
            vector = address
        if vector and not word and not (address - vector) % 16:
            return vector if get_tag_value(vector, _AT_PHENT) == _PROGRAM_HEADER_SIZE else 0
        address += 8
    return 0


@helper
def find_debug_record(vector: int) -> DebugRecord:
    """Return the record that the program's DT_DEBUG points to, else the dynamic loader's `_r_debug`, else null."""
    table, count = get_tag_value(vector, _AT_PHDR), get_tag_value(vector, _AT_PHNUM)
    headers, dynamic = find_segment(table, count, elf.PT_PHDR), find_segment(table, count, elf.PT_DYNAMIC)
    record = get_tag_value(table - headers.address + dynamic.address, elf.DT_DEBUG) if headers and dynamic else 0
    loader = get_tag_value(vector, AT_BASE)
    if loader and not record:
        table = loader + span_at(I64, loader + _PROGRAM_TABLE_OFFSET, 1)[0]
        count = span_at(U16, loader + _PROGRAM_COUNT_OFFSET, 1)[0]
        symbol = find_symbol(loader, loader + find_segment(table, count, elf.PT_DYNAMIC).address, "_r_debug")
        record = loader + symbol.value if symbol else 0
    return struct_at(DebugRecord, record)
