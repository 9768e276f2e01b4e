"""Mapping compiled code to Python source lines, for debuggers, profilers and coverage measurement."""

from pathlib import Path
from typing import Any

from llvmlite import ir

from multidiff.core.compiler.emitter import Emitter
from multidiff.core.compiler.sources import ROOT
from multidiff.core.compiler.types import BYTE, POINTER, WORD
from multidiff.core.language.functions import Function

_LOG_LINE_SYMBOL = "note_line"
_DWARF_VERSION, _METADATA_VERSION, _WARN_ON_CONFLICT = 4, 3, 2
_OPEN, _WRITE, _CLOSE = 2, 1, 3
_CREATE_OR_APPEND = 0o2101


def get_source_path(function: Function) -> str:
    """Return the source path relative to the checkout, so that object code is independent of the checkout's path."""
    path = Path(function.source.__code__.co_filename).resolve()
    return path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else str(path)


class LineTable:
    """The debug information of one LLVM function."""

    def __init__(self, compiled: Any, function: Function) -> None:
        self._module = module = compiled.module
        self.first_line = function.source.__code__.co_firstlineno
        file = module.add_debug_info("DIFile", {"filename": get_source_path(function), "directory": "."})
        # Debuggers cannot evaluate Python expressions in machine code, but all of them support C.
        unit = {"language": ir.DIToken("DW_LANG_C"), "file": file, "emissionKind": ir.DIToken("FullDebug")}
        unit = module.add_debug_info("DICompileUnit", unit | {"isOptimized": True}, is_distinct=True)
        if "llvm.dbg.cu" not in module.namedmetadata:
            for name, version in (("Dwarf Version", _DWARF_VERSION), ("Debug Info Version", _METADATA_VERSION)):
                flag = [ir.IntType(32)(_WARN_ON_CONFLICT), name, ir.IntType(32)(version)]
                module.add_named_metadata("llvm.module.flags", flag)
        module.add_named_metadata("llvm.dbg.cu", unit)
        signature = module.add_debug_info("DISubroutineType", {"types": module.add_metadata([])})
        fields = {"name": function.source.__name__, "file": file, "line": self.first_line, "type": signature}
        self._scope = module.add_debug_info("DISubprogram", fields | {"unit": unit}, is_distinct=True)
        compiled.set_metadata("dbg", self._scope)

    def set_line(self, builder: Any, line: int) -> None:
        builder.debug_metadata = self._module.add_debug_info("DILocation", {"line": line, "scope": self._scope})


def emit_coverage_probe(emitter: Emitter, location: str) -> None:
    name = f"global.visited.{location}"
    if name not in emitter.module.globals:
        variable = ir.GlobalVariable(emitter.module, BYTE, name)
        variable.initializer, variable.linkage = BYTE(0), "weak"
    visited, text = emitter.module.globals[name], f"{location}\n".encode()
    with emitter.if_then(emitter.not_(emitter.to_boolean(emitter.load(visited))), likely=False):
        emitter.store(BYTE(1), visited)
        emitter.call_named(_LOG_LINE_SYMBOL, ir.VoidType(), emitter.get_constant_bytes(text), WORD(len(text)))


def define_coverage_logger(module: Any, log: str) -> None:
    """Define the coverage logger with raw x86-64 system calls, since a stub runs its first lines before it resolves
    libc.
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, WORD]), _LOG_LINE_SYMBOL)
    function.attributes.add("noinline")
    emitter = Emitter(ir.IRBuilder(function.append_basic_block()))

    def system_call(syscall_number: int, *arguments: Any) -> Any:
        registers = "={ax},{ax},{di},{si},{dx},~{cx},~{r11},~{memory}"
        return emitter.asm(
            ir.FunctionType(WORD, [WORD] * 4), "syscall", registers, [WORD(syscall_number), *arguments], True
        )

    path, (text, size) = emitter.ptrtoint(emitter.get_constant_bytes(log.encode()), WORD), function.args
    descriptor = system_call(_OPEN, path, WORD(_CREATE_OR_APPEND), WORD(0o666))
    system_call(_WRITE, descriptor, emitter.ptrtoint(text, WORD), size)
    system_call(_CLOSE, descriptor, WORD(0), WORD(0))
    emitter.ret_void()
