"""Checking the arguments of a call against the callee's annotations."""

import typing
from collections.abc import Sequence
from typing import Any

from numba import types

from multidiff.core.compiler.diagnostics import UnlocatedError
from multidiff.core.compiler.types import (
    SpanType,
    StaticType,
    StructType,
    VectorType,
    format_type,
    get_numba_type,
    is_number,
)
from multidiff.core.language import layout as layouts
from multidiff.core.language.functions import Function


def is_assignable(argument: Any, parameter: Any) -> bool:
    if isinstance(argument, StructType) and isinstance(parameter, StructType):
        return issubclass(argument.value, parameter.value)
    if isinstance(argument, types.BaseTuple) and isinstance(parameter, types.BaseTuple):
        return len(argument) == len(parameter) and all(map(is_assignable, argument, parameter))
    return bool(argument == parameter or (is_number(argument) and is_number(parameter)))


def check_call(function: Function, argument_types: Sequence[Any]) -> None:
    """Check `argument_types` against the parameters of `function`. Parameters with a default may be omitted."""
    name, parameters = function.source.__name__, list(function.signature.parameters.values())
    if len(argument_types) > len(parameters) or not all(
        isinstance(omitted.default, int) for omitted in parameters[len(argument_types) :]
    ):
        raise UnlocatedError(f"`{name}` takes {len(parameters)} arguments, got {len(argument_types)}")
    for parameter, layout, argument in zip(parameters, function.layouts, argument_types, strict=False):
        if layout and not is_assignable(argument, get_numba_type(layout)):
            expected = format_type(get_numba_type(layout))
            raise UnlocatedError(f"`{name}` expects {expected} for `{parameter.name}`, got {format_type(argument)}")


def _is_kind(value_type: Any) -> bool:
    return isinstance(value_type, StaticType) and bool(layouts.get_layout(value_type.value))


def _matches_annotation(argument: Any, name: str, annotation: Any) -> bool:
    if name == "kind":
        return _is_kind(argument)
    if name in ("function", "prototype"):
        return isinstance(argument, StaticType) and isinstance(argument.value, Function)
    if annotation is layouts.Vector:
        return isinstance(argument, VectorType)
    if layout := layouts.get_layout(annotation):
        return is_assignable(argument, get_numba_type(layout))
    options = (annotation, *typing.get_args(annotation))
    is_span = any(typing.get_origin(option) in (layouts.Span, layouts.Table) for option in options)
    return isinstance(argument, SpanType) or not is_span


def matches_primitive_signature(primitive: Function, argument_types: Sequence[Any]) -> bool:
    """Return whether `argument_types` match the annotations of `primitive`. Its rule checks the other constraints."""
    hints = typing.get_type_hints(primitive.source, include_extras=True)
    try:
        bound = primitive.signature.bind(*argument_types).arguments
    except TypeError:
        return False
    return all(
        name == "arguments" or _matches_annotation(argument, name, hints[name]) for name, argument in bound.items()
    )
