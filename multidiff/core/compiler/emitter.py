"""Emitting LLVM code for one function: memory accesses, constants, checks and failures."""

import hashlib
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from multidiff.core.compiler.types import BIT, BYTE, INT, POINTER, SPAN, WORD, get_llvm_type
from multidiff.core.language import layout as layouts
from multidiff.core.language.functions import DAMAGED_BITS
from multidiff.core.language.layout import Layout, get_memory_size

_STANDARD_ERROR = 2
_MAX_PRIVATE_CONSTANT_SIZE = 200


class Emitter:
    """Extends an IRBuilder, to which it delegates all other methods."""

    def __init__(self, builder: Any, is_checked: bool = False, location: str = "") -> None:
        self.builder, self._is_checked, self._location = builder, is_checked, location

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def to_word(self, value: Any) -> Any:
        return self.zext(value, WORD) if value.type == BIT else value

    def to_boolean(self, value: Any) -> Any:
        value = self.extract_value(value, 1) if value.type == SPAN else value
        return value if value.type == BIT else self.icmp_unsigned("!=", value, value.type(None))

    def narrow_value(self, value: Any, target_type: Any) -> Any:
        if value.type == target_type:
            return value
        if target_type == POINTER:
            return self.extract_value(value, 0)
        if isinstance(value, ir.Constant) and isinstance(value.constant, int) and target_type != BIT:
            return target_type(int(value.constant))  # Some intrinsics require immediate operands before optimisation.
        return self.to_boolean(value) if target_type == BIT else self.trunc(self.to_word(value), target_type)

    def widen_value(self, value: Any, layout: Layout | None) -> Any:
        if not isinstance(layout, layouts.IntegerLayout) or layout == layouts.FLAG:
            return value
        return (self.sext if layout.is_signed else self.zext)(value, WORD)

    def pack_values(self, *values: Any) -> Any:
        return cgutils.make_anonymous_struct(self.builder, values)

    def unpack_values(self, aggregate: Any) -> list[Any]:
        return list(cgutils.unpack_tuple(self.builder, aggregate))

    def declare_function(self, name: str, result: Any, parameters: Any) -> Any:
        return cgutils.get_or_insert_function(self.module, ir.FunctionType(result, parameters), name)

    def call_named(self, name: str, result: Any, *arguments: Any) -> Any:
        return self.call(self.declare_function(name, result, [argument.type for argument in arguments]), arguments)

    def get_constant_bytes(self, data: bytes) -> Any:
        """Return a pointer to `data`.

        The linker deduplicates tables across modules; short strings are private to each.
        """
        prefix = "table" if len(data) > _MAX_PRIVATE_CONSTANT_SIZE else "constant"
        name = f"{prefix}.{hashlib.sha256(data).hexdigest()[:20]}"
        if name not in self.module.globals:
            contents = cgutils.make_bytearray(data + b"\0")
            variable = ir.GlobalVariable(self.module, contents.type, name)
            variable.initializer, variable.global_constant, variable.linkage = contents, True, "linkonce_odr"
            variable.unnamed_addr, variable.align = True, 1
        return self.bitcast(self.module.globals[name], POINTER)

    def emit_return(self, result: Any, failure: Any) -> None:
        """Emit a return. Every compiled function returns its result and a failure."""
        result_type = self.function.function_type.return_type.elements[0]
        self.ret(self.pack_values(result_type(ir.Undefined) if result is None else result, failure))

    def fail(self, failure: Any) -> None:
        with self.if_then(self.to_boolean(failure), likely=False):
            self.emit_return(None, failure)

    def emit_failure(self, message: bytes, status: int = DAMAGED_BITS) -> None:
        self.emit_return(None, self.or_(self.ptrtoint(self.get_constant_bytes(message), WORD), WORD(status)))

    def check_range(self, start: Any, count: Any, length: Any) -> None:
        if not self._is_checked:
            return
        fits = self.icmp_unsigned("<=", count, self.sub(length, start))
        with self.if_then(self.not_(self.and_(self.icmp_unsigned("<=", start, length), fits)), likely=False):
            message = f"out of range at {self._location}\n".encode()
            self.call_named("write", WORD, INT(_STANDARD_ERROR), self.get_constant_bytes(message), WORD(len(message)))
            self.call_named("abort", ir.VoidType())
            self.unreachable()

    def get_element_address(self, span: Any, layout: Layout, index: Any, count: Any = None) -> Any:
        """Return the address of the element `index`. A checked build verifies that `count` elements are in range."""
        start, length = self.unpack_values(span)
        self.check_range(self.to_word(index), WORD(1) if count is None else count, length)
        return self.offset_pointer(start, self.to_word(index), get_memory_size(layout))

    def offset_pointer(self, pointer: Any, index: Any, stride: int = 1) -> Any:
        rows = self.bitcast(pointer, ir.ArrayType(BYTE, stride).as_pointer())
        return self.bitcast(self.gep(rows, [index], inbounds=True), POINTER)

    def load_value(self, pointer: Any, layout: Layout, alias: str) -> Any:
        """Load a value of `layout`. Accesses with different `alias` names are assumed never to overlap."""
        if isinstance(layout, layouts.InlineArrayLayout):
            return self.pack_values(pointer, WORD(layout.count))
        if isinstance(layout, layouts.StructLayout) and not layout.is_reference:
            return pointer
        if isinstance(layout, layouts.SpanLayout):
            length = self._load_scalar(self.offset_pointer(pointer, WORD(layouts.WORD_SIZE)), WORD, alias)
            return self.pack_values(self._load_scalar(pointer, POINTER, alias), length)
        if layout == layouts.FLAG:
            return self.to_boolean(self._load_scalar(pointer, BYTE, alias))
        return self.widen_value(self._load_scalar(pointer, get_llvm_type(layout), alias), layout)

    def store_value(self, pointer: Any, layout: Layout, alias: str, value: Any) -> None:
        if isinstance(layout, layouts.StructLayout) and not layout.is_reference:
            self.move_bytes(value, pointer, WORD(get_memory_size(layout)))
        elif isinstance(layout, layouts.SpanLayout):
            for word_index, part in enumerate(self.unpack_values(value)):
                self._store_scalar(self.offset_pointer(pointer, WORD(word_index * layouts.WORD_SIZE)), part, alias)
        elif layout == layouts.FLAG:
            self._store_scalar(pointer, self.zext(self.to_boolean(value), BYTE), alias)
        else:
            self._store_scalar(pointer, self.narrow_value(value, get_llvm_type(layout)), alias)

    def move_bytes(self, source: Any, destination: Any, size: Any) -> None:
        self.call_named("llvm.memmove.p0.p0.i64", ir.VoidType(), destination, source, size, BIT(0))

    def set_bytes(self, destination: Any, byte: Any, size: Any) -> None:
        self.call_named("llvm.memset.p0.i64", ir.VoidType(), destination, self.narrow_value(byte, BYTE), size, BIT(0))

    def _load_scalar(self, pointer: Any, llvm_type: Any, alias: str) -> Any:
        return self._add_alias_tag(self.load(self.bitcast(pointer, llvm_type.as_pointer()), align=1), alias)

    def _store_scalar(self, pointer: Any, value: Any, alias: str) -> None:
        self._add_alias_tag(self.store(value, self.bitcast(pointer, value.type.as_pointer()), align=1), alias)

    def _add_alias_tag(self, access: Any, alias: str) -> Any:
        node = self.module.add_metadata
        type_node = node([alias, node(["multidiff"]), WORD(0)])
        access.set_metadata("tbaa", node([type_node, type_node, WORD(0)]))
        return access


def add_function(module: Any, name: str, function_type: Any) -> Any:
    """Add a function with unwind tables, since the stubs' hooks appear in other programs' call stacks."""
    function = module.globals.get(name) or ir.Function(module, function_type, name)
    function.attributes.add("nounwind")
    function.attributes.add("uwtable")
    return function


def get_alias_name(element: Layout) -> str:
    return f"{get_memory_size(element)}-byte element"
