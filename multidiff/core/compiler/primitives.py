"""Code generation for each function of `language/primitives.py`, as rules like those in `operations`."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from multidiff.core.compiler.diagnostics import UnlocatedError
from multidiff.core.compiler.emitter import Emitter, get_alias_name
from multidiff.core.compiler.machines import MACHINES
from multidiff.core.compiler.operations import Operation, broadcast_scalar, register_rule
from multidiff.core.compiler.signatures import check_call, is_assignable
from multidiff.core.compiler.types import (
    BIT,
    BYTE,
    INT,
    POINTER,
    WORD,
    SpanType,
    StaticType,
    StructType,
    VectorType,
    get_llvm_type,
    get_numba_type,
    is_number,
)
from multidiff.core.language import layout as layouts
from multidiff.core.language import primitives
from multidiff.core.language.functions import UNSUPPORTED_BITS, Function, Role
from multidiff.core.language.layout import get_memory_size

MACHINE_PREFIX = "machine."
"""The prefix of functions whose bodies depend on the machine. They are declared here and defined in `entry_points`."""
ENCODING, WINDOWS, ON_STACK = "encoding", "windows", "call_on_stack"
TAIL_CALL_TAG = -1 << 63
"""Tags an address that a C function's body returns instead of a failure, for its entry point to tail-call."""
_STACK_ALIGNMENT = 32


def _get_kind_layout(static: StaticType) -> Any:
    return layouts.get_layout(static.value)


def get_c_function_type(function: Function) -> Any:
    *parameters, result = function.layouts
    if not result or not all(parameters):
        raise UnlocatedError(
            f"`{function.source.__name__}` is a C function, so its parameters and result need exact types"
        )
    result_type = ir.VoidType() if result == layouts.NOTHING else get_llvm_type(result)
    return ir.FunctionType(result_type, [get_llvm_type(parameter) for parameter in parameters if parameter])


def declare_c_function(emitter: Emitter, function: Function) -> Any:
    declared = cgutils.get_or_insert_function(emitter.module, get_c_function_type(function), function.symbol)
    declared.linkage = "extern_weak" if function.is_weak else declared.linkage
    return declared


def call_c_function(emitter: Emitter, function: Function, callee: Any, arguments: Any) -> Any:
    parameters = get_c_function_type(function).args
    result = emitter.call(
        callee, [emitter.narrow_value(value, llvm_type) for value, llvm_type in zip(arguments, parameters, strict=True)]
    )
    layout = function.layouts[-1]
    return emitter.widen_value(result, layout) if layout and layout != layouts.NOTHING else None


def _emit_is_unavailable(emitter: Emitter, function: Function) -> Any:
    """Emit whether `function` belongs to another operating system. Its uses are then eliminated before linking."""
    if function.role != Role.EXTERNAL or function.symbol.startswith("llvm."):
        return BIT(0)
    return emitter.xor(emitter.call_named(MACHINE_PREFIX + WINDOWS, BIT), BIT(function.is_windows_api))


def call_by_name(emitter: Emitter, function: Function, arguments: Any) -> Any:
    with emitter.if_then(_emit_is_unavailable(emitter, function)):
        emitter.emit_failure(
            b"the operation requires Windows" if function.is_windows_api else b"the operation requires Linux",
            UNSUPPORTED_BITS,
        )
    return call_c_function(emitter, function, declare_c_function(emitter, function), arguments)


def _is_c_function(value_type: Any) -> bool:
    return isinstance(value_type, StaticType) and getattr(value_type.value, "role", None) in (
        Role.EXTERNAL,
        Role.C_FUNCTION,
    )


@register_rule(primitives.address_of)
def _lower_address_of(target: Any) -> Operation:
    def emit_function_address(emitter: Emitter, _: Any) -> Any:
        address = emitter.ptrtoint(declare_c_function(emitter, target.value), WORD)
        return emitter.select(_emit_is_unavailable(emitter, target.value), WORD(0), address)

    if _is_c_function(target):
        return types.int64, emit_function_address
    if not isinstance(target, SpanType | StructType):
        return None
    return types.int64, lambda emitter, value: emitter.ptrtoint(emitter.narrow_value(value, POINTER), WORD)


@register_rule(primitives.span_at)
def _lower_span_at(kind: Any, *_: Any) -> Operation:
    return SpanType(_get_kind_layout(kind)), lambda emitter, _, address, length: emitter.pack_values(
        emitter.inttoptr(address, POINTER), length
    )


@register_rule(primitives.struct_at)
def _lower_struct_at(kind: Any, _: Any) -> Operation:
    if not isinstance(_get_kind_layout(kind), layouts.StructLayout):
        return None
    return get_numba_type(_get_kind_layout(kind)), lambda emitter, _, address: emitter.inttoptr(address, POINTER)


@register_rule(primitives.size_of)
def _lower_size_of(value_type: Any) -> Operation:
    layout = (
        value_type.value
        if isinstance(value_type, SpanType)
        else _get_kind_layout(value_type)
        if isinstance(value_type, StaticType)
        else None
    )
    if isinstance(value_type, StructType):
        layout = layouts.StructLayout(value_type.value)
    return (types.int64, lambda emitter, _: WORD(get_memory_size(layout))) if layout else None


def _allocate_on_stack(emitter: Emitter, size: int) -> Any:
    with emitter.goto_entry_block():
        memory = emitter.alloca(BYTE, WORD(size))
        memory.align = _STACK_ALIGNMENT
    emitter.set_bytes(memory, BYTE(0), WORD(size))
    return memory


@register_rule(primitives.local)
def _lower_local(kind: Any) -> Operation:
    if not isinstance(_get_kind_layout(kind), layouts.StructLayout):
        return None
    return StructType(kind.value), lambda emitter, _: _allocate_on_stack(
        emitter, get_memory_size(_get_kind_layout(kind))
    )


@register_rule(primitives.local_span)
def _lower_local_span(kind: Any, _: Any) -> Operation:
    def emit_code(emitter: Emitter, *_: Any) -> Any:
        length = emitter.get_constant_argument(1)
        return emitter.pack_values(
            _allocate_on_stack(emitter, length * get_memory_size(_get_kind_layout(kind))), WORD(length)
        )

    return SpanType(_get_kind_layout(kind)), emit_code


@register_rule(primitives.flat)
def _lower_flat(table: Any) -> Operation:
    def emit_code(emitter: Emitter, rows: Any) -> Any:
        start, count = emitter.unpack_values(rows)
        return emitter.pack_values(start, emitter.mul(count, WORD(table.value.count)))

    return (SpanType(table.value.element), emit_code) if isinstance(table.value, layouts.InlineArrayLayout) else None


def _get_access_address(emitter: Emitter, kind: Any, value_type: SpanType, span: Any, index: Any) -> Any:
    size = get_memory_size(kind.lane) * kind.count if isinstance(kind, layouts.VectorLayout) else get_memory_size(kind)
    return emitter.get_element_address(
        span, value_type.value, index, WORD(math.ceil(size / get_memory_size(value_type.value)))
    )


@register_rule(primitives.load)
def _lower_load(kind: Any, value_type: Any, _: Any) -> Operation:
    def emit_code(emitter: Emitter, _: Any, span: Any, index: Any) -> Any:
        return emitter.load_value(
            _get_access_address(emitter, _get_kind_layout(kind), value_type, span, index),
            _get_kind_layout(kind),
            get_alias_name(value_type.value),
        )

    return (
        (get_numba_type(_get_kind_layout(kind)), emit_code)
        if isinstance(_get_kind_layout(kind), layouts.IntegerLayout | layouts.VectorLayout)
        else None
    )


@register_rule(primitives.store)
def _lower_store(kind: Any, value_type: Any, _: Any, stored: Any) -> Operation:
    def emit_code(emitter: Emitter, _: Any, span: Any, index: Any, value: Any) -> None:
        emitter.store_value(
            _get_access_address(emitter, _get_kind_layout(kind), value_type, span, index),
            _get_kind_layout(kind),
            get_alias_name(value_type.value),
            value,
        )

    is_integer_or_vector = isinstance(_get_kind_layout(kind), layouts.IntegerLayout | layouts.VectorLayout)
    return (
        (types.none, emit_code)
        if is_integer_or_vector and is_assignable(stored, get_numba_type(_get_kind_layout(kind)))
        else None
    )


@register_rule(primitives.copy)
def _lower_copy(value_type: Any, destination_type: Any) -> Operation:
    def emit_code(emitter: Emitter, source: Any, destination: Any) -> None:
        start, count = emitter.unpack_values(source)
        size = emitter.mul(count, WORD(get_memory_size(value_type.value)))
        emitter.move_bytes(start, emitter.get_element_address(destination, value_type.value, WORD(0), count), size)

    return (types.none, emit_code) if value_type == destination_type else None


@register_rule(primitives.fill)
def _lower_fill(value_type: Any, _: Any) -> Operation:
    def emit_code(emitter: Emitter, span: Any, byte: Any) -> None:
        start, count = emitter.unpack_values(span)
        emitter.set_bytes(start, byte, emitter.mul(count, WORD(get_memory_size(value_type.value))))

    return types.none, emit_code


@register_rule(primitives.prefetch)
def _lower_prefetch(value_type: Any, _: Any) -> Operation:
    def emit_code(emitter: Emitter, span: Any, index: Any) -> None:
        address = emitter.gep(
            emitter.narrow_value(span, POINTER), [emitter.mul(index, WORD(get_memory_size(value_type.value)))]
        )
        for_reading, max_locality, as_data = INT(0), INT(3), INT(1)
        emitter.call_named("llvm.prefetch.p0", ir.VoidType(), address, for_reading, max_locality, as_data)

    return types.none, emit_code


@register_rule(primitives.shift_right)
def _lower_shift_right(*_: Any) -> Operation:
    return types.int64, lambda emitter, word, count: emitter.lshr(word, emitter.and_(emitter.to_word(count), WORD(63)))


@register_rule(primitives.divide)
def _lower_divide(*_: Any) -> Operation:
    return types.int64, lambda emitter, *words: emitter.zext(
        emitter.udiv(*(emitter.trunc(word, INT) for word in words)), WORD
    )


@register_rule(primitives.is_below)
def _lower_is_below(*_: Any) -> Operation:
    return types.boolean, lambda emitter, first, second: emitter.icmp_unsigned("<", first, second)


def _is_comparison(value_type: VectorType) -> bool:
    return bool(value_type.value.lane == layouts.FLAG)


@register_rule(primitives.select)
def _lower_select(condition: Any, if_true: Any, if_false: Any) -> Operation:
    def emit_code(emitter: Emitter, condition_value: Any, *choices: Any) -> Any:
        choice = emitter.select(
            condition_value if isinstance(condition, VectorType) else emitter.to_boolean(condition_value), *choices
        )
        choice.set_metadata("unpredictable", emitter.module.add_metadata([]))
        return choice

    if isinstance(condition, VectorType) and not (_is_comparison(condition) and isinstance(if_true, VectorType)):
        return None
    return (types.unliteral(if_true), emit_code) if types.unliteral(if_true) == types.unliteral(if_false) else None


@register_rule(primitives.unlikely)
def _lower_unlikely(_: Any) -> Operation:
    return types.boolean, lambda emitter, condition: emitter.call_named(
        "llvm.expect.i1", BIT, emitter.to_boolean(condition), BIT(0)
    )


@register_rule(primitives.vector)
def _lower_vector(kind: Any, source: Any) -> Operation:
    lanes = _get_kind_layout(kind)

    def emit_code(emitter: Emitter, _: Any, value: Any) -> Any:
        if isinstance(source, VectorType):
            extend = emitter.sext if source.value.lane.is_signed or source.value.lane == layouts.FLAG else emitter.zext
            old, new = source.value.lane.bits, lanes.lane.bits
            # llvmlite documents its casts only for scalars, but they emit any type.
            return value if old == new else (extend if old < new else emitter.trunc)(value, get_llvm_type(lanes))
        if not isinstance(source, types.BaseTuple):
            return broadcast_scalar(emitter, value, lanes)
        result = get_llvm_type(lanes)(None)
        for lane, element in enumerate(emitter.unpack_values(value)):
            result = emitter.insert_element(
                result, emitter.narrow_value(element, get_llvm_type(lanes.lane)), WORD(lane)
            )
        return result

    if not isinstance(lanes, layouts.VectorLayout):
        return None
    if isinstance(source, types.BaseTuple):
        return (VectorType(lanes), emit_code) if len(source) <= lanes.count and all(map(is_number, source)) else None
    has_same_lane_count = isinstance(source, VectorType) and source.value.count == lanes.count
    return (VectorType(lanes), emit_code) if has_same_lane_count or is_number(source) else None


@register_rule(primitives.reinterpret)
def _lower_reinterpret(kind: Any, value_type: Any) -> Operation:
    new, old = _get_kind_layout(kind), value_type.value
    if not isinstance(new, layouts.VectorLayout) or new.lane.bits * new.count != old.lane.bits * old.count:
        return None
    return VectorType(_get_kind_layout(kind)), lambda emitter, _, value: emitter.bitcast(
        value, get_llvm_type(_get_kind_layout(kind))
    )


@register_rule(primitives.shuffle)
def _lower_shuffle(value_type: Any, other: Any, order: Any) -> Operation:
    def emit_code(emitter: Emitter, first: Any, second: Any, _: Any) -> Any:
        return emitter.shuffle_vector(
            first, second, ir.VectorType(INT, len(order))(list(emitter.get_constant_argument(2)))
        )

    if value_type != other or not isinstance(order, types.BaseTuple):
        return None
    return VectorType(layouts.VectorLayout(value_type.value.lane, len(order))), emit_code


@register_rule(primitives.bit_mask)
def _lower_bit_mask(value_type: Any) -> Operation:
    if not _is_comparison(value_type):
        return None
    return types.int64, lambda emitter, lanes: emitter.zext(
        emitter.bitcast(lanes, ir.IntType(value_type.value.count)), WORD
    )


@register_rule(primitives.sum_of_lanes)
def _lower_sum_of_lanes(value_type: Any) -> Operation:
    lane, name = value_type.value.lane, f"llvm.vector.reduce.add.v{value_type.value.count}i{value_type.value.lane.bits}"
    return types.int64, lambda emitter, lanes: emitter.widen_value(
        emitter.call_named(name, get_llvm_type(lane), lanes), lane
    )


@register_rule(primitives.fail)
def _lower_fail(_: Any) -> Operation:
    return types.none, lambda emitter, failure: emitter.fail(failure)


@register_rule(primitives.call_at)
def _lower_call_at(_: Any, prototype: Any, *argument_types: Any) -> Operation:
    check_call(prototype.value, argument_types)

    def emit_code(emitter: Emitter, address: Any, _: Any, *arguments: Any) -> Any:
        callee = emitter.inttoptr(address, get_c_function_type(prototype.value).as_pointer())
        return call_c_function(emitter, prototype.value, callee, arguments)

    return get_numba_type(prototype.value.layouts[-1]), emit_code


@register_rule(primitives.jump_to)
def _lower_jump_to(_: Any) -> Operation:
    def emit_code(emitter: Any, address: Any) -> None:
        if emitter.lower.instance.function.role != Role.C_FUNCTION:
            raise UnlocatedError("only a `callback` or an `exported` function can use `jump_to`")
        emitter.lower.instance.has_tail_call = True
        emitter.fail(emitter.or_(address, WORD(TAIL_CALL_TAG)))

    return types.none, emit_code


@register_rule(primitives.call_on_stack)
def _lower_call_on_stack(_: Any, callback: Any, __: Any) -> Operation:
    def emit_code(emitter: Emitter, stack_top: Any, _: Any, context: Any) -> Any:
        address = emitter.ptrtoint(declare_c_function(emitter, callback.value), WORD)
        return emitter.call_named(MACHINE_PREFIX + ON_STACK, WORD, stack_top, address, context)

    return (types.int64, emit_code) if _is_c_function(callback) and len(callback.value.layouts) == 2 else None


def _get_word_pointer(emitter: Emitter, span: Any, index: Any) -> Any:
    return emitter.bitcast(emitter.get_element_address(span, layouts.WORD, index), WORD.as_pointer())


@register_rule(primitives.atomic_add)
def _lower_atomic_add(*_: Any) -> Operation:
    return types.int64, lambda emitter, span, index, amount: emitter.atomic_rmw(
        "add", _get_word_pointer(emitter, span, index), amount, "seq_cst"
    )


@register_rule(primitives.compare_and_swap)
def _lower_compare_and_swap(*_: Any) -> Operation:
    def emit_code(emitter: Emitter, span: Any, index: Any, expected: Any, new: Any) -> Any:
        return emitter.extract_value(
            emitter.cmpxchg(_get_word_pointer(emitter, span, index), expected, new, "seq_cst"), 0
        )

    return types.int64, emit_code


@register_rule(primitives.is_machine)
def _lower_is_machine(_: Any) -> Operation:
    def emit_code(emitter: Emitter, _: Any) -> Any:
        if emitter.get_constant_argument(0) not in {machine.processor for machine in MACHINES.values()}:
            raise UnlocatedError(f"unknown machine {emitter.get_constant_argument(0)!r}")
        return emitter.call_named(f"{MACHINE_PREFIX}{emitter.get_constant_argument(0)}", BIT)

    return types.boolean, emit_code


@register_rule(primitives.is_windows)
def _lower_is_windows() -> Operation:
    return types.boolean, lambda emitter: emitter.call_named(MACHINE_PREFIX + WINDOWS, BIT)


@register_rule(primitives.is_encoding)
def _lower_is_encoding() -> Operation:
    return types.boolean, lambda emitter: emitter.call_named(MACHINE_PREFIX + ENCODING, BIT)


@register_rule(primitives.assembly)
def _lower_assembly(*operands: Any) -> Operation:
    if not isinstance(operands[3], types.IntegerLiteral):
        raise UnlocatedError("`result_count` of `assembly` must be a constant")
    result = types.UniTuple(types.int64, operands[3].literal_value)

    def emit_code(emitter: Emitter, *values: Any) -> Any:
        description = "|".join(str(emitter.get_constant_argument(index)) for index in range(3))
        return emitter.call_named(
            MACHINE_PREFIX + description.encode().hex(), ir.ArrayType(WORD, len(result)), *values[4:]
        )

    return result, emit_code
