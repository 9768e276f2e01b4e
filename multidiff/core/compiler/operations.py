"""Code generation for Python's operators and built-in functions, on the language's types.

A rule takes the types of the operands. It returns the result type and a function that emits the code, or None to leave
the operation to numba.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from multidiff.core.compiler.diagnostics import UnlocatedError
from multidiff.core.compiler.emitter import Emitter, get_alias_name
from multidiff.core.compiler.types import (
    BIT,
    INT,
    WORD,
    SliceType,
    SpanIteratorType,
    SpanType,
    StructType,
    VectorType,
    format_type,
    get_llvm_type,
    get_numba_type,
    is_number,
)
from multidiff.core.language import layout as layouts

Operation: TypeAlias = tuple[Any, Callable[..., Any]] | None
Rule: TypeAlias = Callable[..., Operation]
RULES: dict[Any, Rule] = {}

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "and_": "and_", "or_": "or_", "xor": "xor"}
_BITWISE = ("and_", "or_", "xor")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def register_rule(*keys: Any) -> Callable[[Rule], Rule]:
    def add_rule(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, function))
        return function

    return add_rule


def broadcast_scalar(emitter: Emitter, value: Any, lanes: layouts.VectorLayout) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    undefined = get_llvm_type(lanes)(ir.Undefined)
    first = emitter.insert_element(undefined, emitter.narrow_value(value, get_llvm_type(lanes.lane)), WORD(0))
    return emitter.shuffle_vector(first, undefined, ir.VectorType(INT, lanes.count)([0] * lanes.count))


def _make_numeric_rule(emit_code: Callable[..., Any], compares: bool = False, keeps_booleans: bool = False) -> Rule:
    """Make a rule from `emit_code(emitter, lane, left, right)`, whose operands are words, booleans or vectors."""

    def resolve_rule(*operands: Any) -> Operation:
        vectors = {operand for operand in operands if isinstance(operand, VectorType)}
        if len(vectors) > 1 or not all(is_number(operand) or operand in vectors for operand in operands):
            return None
        if vectors:
            lanes = vectors.pop().value
            result = VectorType(layouts.VectorLayout(layouts.FLAG, lanes.count) if compares else lanes)
            return result, lambda emitter, *values: emit_code(
                emitter, lanes.lane, *(broadcast_scalar(emitter, value, lanes) for value in values)
            )
        if keeps_booleans and all(isinstance(operand, types.Boolean) for operand in operands):
            return types.boolean, lambda emitter, *values: emit_code(emitter, layouts.FLAG, *values)
        result = types.boolean if compares else types.int64
        return result, lambda emitter, *values: emit_code(emitter, layouts.WORD, *map(emitter.to_word, values))

    return resolve_rule


def _emit_comparison(emitter: Emitter, lane: layouts.IntegerLayout, left: Any, right: Any, operation_name: str) -> Any:
    return (emitter.icmp_signed if lane.is_signed else emitter.icmp_unsigned)(operation_name, left, right)


def _emit_shift(emitter: Emitter, lane: layouts.IntegerLayout, value: Any, count: Any, is_left: bool) -> Any:
    # In LLVM, a shift by the bit width or more is undefined, and a damaged file can supply such a count.
    max_count = count.type(
        [lane.bits - 1] * count.type.count if isinstance(count.type, ir.VectorType) else lane.bits - 1
    )
    return (emitter.shl if is_left else emitter.ashr if lane.is_signed else emitter.lshr)(
        value, emitter.and_(count, max_count)
    )


def _emit_min_or_max(emitter: Emitter, lane: layouts.IntegerLayout, *values: Any, operation_name: str) -> Any:
    return functools.reduce(
        lambda best, other: emitter.select(_emit_comparison(emitter, lane, other, best, operation_name), other, best),
        values,
    )


def _emit_negation(emitter: Emitter, _: layouts.IntegerLayout, value: Any) -> Any:
    return emitter.sub(value.type(None), value)


def _emit_absolute(emitter: Emitter, lane: layouts.IntegerLayout, value: Any) -> Any:
    return (
        _emit_min_or_max(emitter, lane, value, _emit_negation(emitter, lane, value), operation_name=">")
        if lane.is_signed
        else value
    )


def _define_binary(name: str, resolve_rule: Rule) -> None:
    register_rule(getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}", None))(resolve_rule)


for _name in _ARITHMETIC:
    _define_binary(
        _name,
        _make_numeric_rule(
            lambda emitter, _, *values, method=_name: getattr(emitter, method)(*values),
            False,
            _name in _BITWISE,
        ),
    )
for _name, _comparison in _COMPARISONS.items():
    _define_binary(
        _name, _make_numeric_rule(functools.partial(_emit_comparison, operation_name=_comparison), compares=True)
    )
_define_binary("lshift", _make_numeric_rule(functools.partial(_emit_shift, is_left=True)))
_define_binary("rshift", _make_numeric_rule(functools.partial(_emit_shift, is_left=False)))
register_rule(min)(_make_numeric_rule(functools.partial(_emit_min_or_max, operation_name="<")))
register_rule(max)(_make_numeric_rule(functools.partial(_emit_min_or_max, operation_name=">")))
register_rule(abs)(_make_numeric_rule(_emit_absolute))
register_rule(operator.neg)(_make_numeric_rule(_emit_negation))
register_rule(operator.pos)(_make_numeric_rule(lambda emitter, _, value: value))
register_rule(operator.invert)(_make_numeric_rule(lambda emitter, _, value: emitter.not_(value), keeps_booleans=True))
register_rule(int)(_make_numeric_rule(lambda emitter, _, value: value))


def _emit_floor_division(emitter: Emitter, dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """Return the floored quotient and remainder.

    A divisor of 0 gives zeros. Nothing traps, since input may be damaged.
    """
    is_zero, is_minus_one = (emitter.icmp_signed("==", divisor, WORD(number)) for number in (0, -1))
    is_special = emitter.or_(is_zero, is_minus_one)
    safe_divisor = emitter.select(is_special, WORD(1), divisor)
    quotient, remainder = emitter.sdiv(dividend, safe_divisor), emitter.srem(dividend, safe_divisor)
    differ_in_sign = emitter.icmp_signed("<", emitter.xor(remainder, safe_divisor), WORD(0))
    was_rounded_up = emitter.and_(emitter.to_boolean(remainder), differ_in_sign)
    quotient = emitter.select(
        is_special, emitter.mul(dividend, divisor), emitter.sub(quotient, emitter.to_word(was_rounded_up))
    )
    return quotient, emitter.select(was_rounded_up, emitter.add(remainder, safe_divisor), remainder)


def _make_division_rule(result: Any, select_result: Callable[..., Any]) -> Rule:
    def resolve_rule(*operands: Any) -> Operation:
        if len(operands) != 2 or not all(map(is_number, operands)):
            return None
        return result, lambda emitter, *values: select_result(
            emitter, *_emit_floor_division(emitter, *map(emitter.to_word, values))
        )

    return resolve_rule


_define_binary("floordiv", _make_division_rule(types.int64, lambda _, quotient, remainder: quotient))
_define_binary("mod", _make_division_rule(types.int64, lambda _, quotient, remainder: remainder))
register_rule(divmod)(
    _make_division_rule(
        types.UniTuple(types.int64, 2), lambda emitter, *results: cgutils.pack_array(emitter.builder, results)
    )
)


def _extend_rule_to_tuples(numeric_rule: Rule, reduction: str) -> Rule:
    def emit_code(emitter: Emitter, *tuples: Any) -> Any:
        pairs = zip(*map(emitter.unpack_values, tuples), strict=True)
        _, compare = numeric_rule(types.int64, types.int64)  # type: ignore[misc]
        return functools.reduce(getattr(emitter, reduction), [compare(emitter, *pair) for pair in pairs])

    def resolve_rule(left: Any, right: Any) -> Operation:
        if not isinstance(left, types.BaseTuple) or not isinstance(right, types.BaseTuple):
            return numeric_rule(left, right)
        return (types.boolean, emit_code) if len(left) == len(right) and all(map(is_number, (*left, *right))) else None

    return resolve_rule


register_rule(operator.eq)(_extend_rule_to_tuples(RULES[operator.eq], "and_"))
register_rule(operator.ne)(_extend_rule_to_tuples(RULES[operator.ne], "or_"))


@register_rule(bool, operator.truth)
def _lower_bool(value_type: Any) -> Operation:
    if not is_number(value_type) and not isinstance(value_type, SpanType | StructType):
        return None
    return types.boolean, lambda emitter, value: emitter.to_boolean(value)


@register_rule(operator.not_)
def _lower_not(value_type: Any) -> Operation:
    return _lower_bool(value_type) and (types.boolean, lambda emitter, value: emitter.not_(emitter.to_boolean(value)))


@register_rule(operator.contains)
def _lower_contains(choices: Any, value_type: Any) -> Operation:
    def emit_code(emitter: Emitter, choices: Any, value: Any) -> Any:
        matches = (
            emitter.icmp_signed("==", emitter.to_word(value), emitter.to_word(choice))
            for choice in emitter.unpack_values(choices)
        )
        return functools.reduce(emitter.or_, matches, BIT(0))

    is_of_numbers = isinstance(choices, types.BaseTuple) and all(map(is_number, (*choices, value_type)))
    return (types.boolean, emit_code) if is_of_numbers else None


@register_rule(len)
def _lower_len(sized: Any) -> Operation:
    if isinstance(sized, SpanType):
        return types.int64, lambda emitter, span: emitter.extract_value(span, 1)
    return (types.int64, lambda emitter, _: WORD(len(sized))) if isinstance(sized, types.BaseTuple) else None


@register_rule(slice)
def _lower_slice(start: Any, stop: Any) -> Operation:
    def emit_code(emitter: Emitter, *values: Any) -> Any:
        return emitter.pack_values(
            *(
                emitter.to_word(value) if is_number(value_type) else WORD(0)
                for value_type, value in zip((start, stop), values, strict=True)
            )
        )

    are_bounds = all(is_number(bound) or bound == types.none for bound in (start, stop))
    return (SliceType(is_number(stop)), emit_code) if are_bounds else None


def _locate_element(span: SpanType, index: Any) -> tuple[Any, Callable[..., Any]]:
    """Return the layout of the element at an index or a tuple of indexes, and a function that emits its address."""
    is_tuple = isinstance(index, types.BaseTuple)
    levels = [span.value]
    while (
        is_tuple and len(levels) < len(index) and isinstance(levels[-1], layouts.InlineArrayLayout | layouts.SpanLayout)
    ):
        levels.append(levels[-1].element)
    if not (len(levels) == len(index) and all(map(is_number, index)) if is_tuple else is_number(index)):
        raise UnlocatedError(f"{format_type(span)} cannot be indexed with {format_type(index)}")

    def emit_code(emitter: Emitter, span: Any, index: Any) -> Any:
        *outer, (layout, last) = zip(levels, emitter.unpack_values(index) if is_tuple else [index], strict=True)
        for row, number in outer:
            span = emitter.load_value(emitter.get_element_address(span, row, number), row, get_alias_name(row))
        return emitter.get_element_address(span, layout, last)

    return levels[-1], emit_code


@register_rule(operator.getitem)
def _lower_getitem(sequence: Any, index: Any) -> Operation:
    if isinstance(sequence, types.BaseTuple) and isinstance(index, types.IntegerLiteral):
        if not -len(sequence) <= index.literal_value < len(sequence):
            raise UnlocatedError(f"{format_type(sequence)} has no item {index.literal_value}")
        return sequence[index.literal_value], lambda emitter, items, _: emitter.unpack_values(items)[
            index.literal_value
        ]
    if isinstance(sequence, VectorType) and isinstance(index, types.Integer):
        lanes = sequence.value
        return types.int64, lambda emitter, vector, lane: emitter.widen_value(
            emitter.extract_element(vector, emitter.urem(lane, WORD(lanes.count))), lanes.lane
        )
    if not isinstance(sequence, SpanType):
        return None
    if isinstance(index, SliceType):

        def emit_slice(emitter: Emitter, span: Any, bounds: Any) -> Any:
            start, stop = emitter.unpack_values(bounds)
            count = emitter.sub(stop if index.value else emitter.extract_value(span, 1), start)
            return emitter.pack_values(emitter.get_element_address(span, sequence.value, start, count), count)

        return sequence, emit_slice
    layout, locate = _locate_element(sequence, index)
    return get_numba_type(layout), lambda emitter, *values: emitter.load_value(
        locate(emitter, *values), layout, get_alias_name(layout)
    )


def _check_assignable(layout: Any, value: Any) -> None:
    if isinstance(layout, layouts.InlineArrayLayout):
        raise UnlocatedError("an inline array cannot be assigned: use `copy`")
    if get_numba_type(layout) != value and not (is_number(value) and is_number(get_numba_type(layout))):
        raise UnlocatedError(
            f"cannot assign {format_type(value)} to a target of type {format_type(get_numba_type(layout))}"
        )


@register_rule(operator.setitem)
def _lower_setitem(span: Any, index: Any, value: Any) -> Operation:
    if not isinstance(span, SpanType) or isinstance(index, SliceType):
        raise UnlocatedError("only a single element of a span can be assigned: use `copy` or `fill`")
    layout, locate = _locate_element(span, index)
    _check_assignable(layout, value)

    def emit_code(emitter: Emitter, span: Any, index: Any, value: Any) -> None:
        emitter.store_value(locate(emitter, span, index), layout, get_alias_name(layout), value)

    return types.none, emit_code


def lower_field_access(struct: Any, name: str, value: Any = None) -> Operation:
    """Return the operation that reads the field `name` or, given the type of a `value`, writes it."""
    if not isinstance(struct, StructType) or name not in layouts.get_fields(struct.value):
        raise UnlocatedError(f"{format_type(struct)} has no field `{name}`")
    offset, layout = layouts.get_fields(struct.value)[name]
    owner = next(base for base in reversed(struct.value.__mro__) if name in getattr(base, "__annotations__", ()))
    alias = f"{owner.__module__}.{owner.__name__}.{name}"
    if value is None:
        return get_numba_type(layout), lambda emitter, pointer: emitter.load_value(
            emitter.offset_pointer(pointer, WORD(offset)), layout, alias
        )
    _check_assignable(layout, value)
    return types.none, lambda emitter, pointer, new_value: emitter.store_value(
        emitter.offset_pointer(pointer, WORD(offset)), layout, alias, new_value
    )


@register_rule("getiter")
def _lower_getiter(span: Any) -> Operation:
    def emit_code(emitter: Emitter, span: Any) -> Any:
        return emitter.pack_values(span, cgutils.alloca_once_value(emitter.builder, WORD(0)))

    return (span.iterator_type, emit_code) if isinstance(span, SpanType) else None


@register_rule("iternext")
def _lower_iternext(iterator: Any) -> Operation:
    def emit_code(emitter: Emitter, state: Any) -> Any:
        span, counter = emitter.unpack_values(state)
        index = emitter.load(counter)
        is_valid = emitter.icmp_signed("<", index, emitter.extract_value(span, 1))
        entry_block = emitter.block
        with emitter.if_then(is_valid):
            loaded = emitter.load_value(
                emitter.get_element_address(span, iterator.value, index), iterator.value, get_alias_name(iterator.value)
            )
            emitter.store(emitter.add(index, WORD(1)), counter)
            body_block = emitter.block
        element = emitter.phi(loaded.type)
        element.add_incoming(loaded, body_block)
        element.add_incoming(loaded.type(ir.Undefined), entry_block)
        return emitter.pack_values(element, is_valid)

    return (
        (types.Pair(iterator.yield_type, types.boolean), emit_code) if isinstance(iterator, SpanIteratorType) else None
    )
