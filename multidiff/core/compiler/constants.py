"""Resolving a function's globals and constants before numba types them."""

import enum
import inspect
import typing
from types import ModuleType
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba.core import ir

from multidiff.core.compiler.diagnostics import CompileError, UnlocatedError, locate_errors
from multidiff.core.compiler.emitter import Emitter
from multidiff.core.compiler.operations import RULES
from multidiff.core.compiler.types import BIT, BYTE, POINTER, WORD, SliceType, SpanType, StaticType, StructType
from multidiff.core.language import layout as layouts
from multidiff.core.language.functions import Function
from multidiff.core.language.structs import GlobalVariable

_GLOBAL_ALIGNMENT = 64


class Constant:
    """Wraps a constant that numba would reject or would type differently."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def _numba_type_(self) -> Any:
        if isinstance(self.value, GlobalVariable):
            return StructType(self.value.struct)
        if isinstance(self.value, slice):
            return SliceType(self.value.stop is not None)
        if not isinstance(self.value, np.ndarray | bytes | str):
            return StaticType(self.value)
        array = self._array
        element: Any = layouts.IntegerLayout(8 * array.itemsize, array.dtype.kind == "i" or array.itemsize == 8)
        element = layouts.FLAG if array.dtype == bool else element
        for count in reversed(array.shape[1:]):
            element = layouts.InlineArrayLayout(element, count)
        return SpanType(element)

    @property
    def _array(self) -> np.ndarray[Any, Any]:
        data = self.value.encode() if isinstance(self.value, str) else self.value
        return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data

    def emit(self, emitter: Emitter) -> Any:
        if isinstance(self._numba_type_, SpanType):
            return emitter.pack_values(emitter.get_constant_bytes(self._array.tobytes()), WORD(len(self._array)))
        if isinstance(self.value, slice):
            return emitter.pack_values(WORD(self.value.start or 0), WORD(self.value.stop or 0))
        if not isinstance(self.value, GlobalVariable):
            return BIT(0)
        name = f"global.{self.value.struct.__module__}.{self.value.struct.__name__}"
        if name not in emitter.module.globals:
            memory = llvm.ArrayType(BYTE, layouts.get_memory_size(layouts.StructLayout(self.value.struct)))
            variable = llvm.GlobalVariable(emitter.module, memory, name)
            variable.initializer, variable.linkage, variable.align = memory(None), "weak", _GLOBAL_ALIGNMENT
        return emitter.bitcast(emitter.module.globals[name], POINTER)


def _normalise_constant(value: Any) -> Any:
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)
    if type(value) is tuple:
        return tuple(map(_normalise_constant, value))
    is_annotation = typing.get_origin(value) or (isinstance(value, type) and issubclass(value, layouts.StructBase))
    is_language_value = isinstance(value, np.ndarray | bytes | str | slice | Function | GlobalVariable | enum.EnumMeta)
    if inspect.isfunction(value):
        raise UnlocatedError(f"`{value.__name__}` is not compiled: decorate it with `helper`")
    if isinstance(value, float | list | dict | set):
        raise UnlocatedError(
            f"kernels cannot use a {type(value).__name__}: constants must be integers, tuples, strings or arrays"
        )
    is_built_in = (inspect.isbuiltin(value) or isinstance(value, type)) and value in RULES
    return Constant(value) if is_annotation or is_language_value or is_built_in else value


def resolve_constants(function_ir: Any) -> None:
    resolved_values: dict[str, Any] = {}
    for statement in (
        assignment for block in function_ir.blocks.values() for assignment in block.find_insts(ir.Assign)
    ):
        source = statement.value
        operation = source.op if isinstance(source, ir.Expr) else None
        if isinstance(source, ir.Const | ir.Global | ir.FreeVar):
            value = source.value
            if value is ir.UNDEFINED:
                raise CompileError(f"`{source.name}` is not defined").add_location(source.loc.filename, source.loc.line)
        elif operation == "getattr" and isinstance(
            resolved_values.get(source.value.name), ModuleType | enum.EnumMeta | enum.Enum
        ):
            value = getattr(resolved_values[source.value.name], source.attr)
        elif operation == "call" and resolved_values.get(source.func.name) is ord:
            value = ord(resolved_values[source.args[0].name])
        else:
            continue
        if statement.target.is_temp and not statement.target.name.startswith("$phi"):
            resolved_values[statement.target.name] = value
        with locate_errors(source.loc.filename, source.loc.line):
            normalised = _normalise_constant(value)
        is_literal = isinstance(normalised, int | None)
        statement.value = (
            ir.Const(normalised, source.loc) if is_literal else ir.Global("constant", normalised, source.loc)
        )
