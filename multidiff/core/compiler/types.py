"""The numba types that represent the language's data."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from multidiff.core.language import layout as layouts
from multidiff.core.language.layout import Layout

BIT, BYTE, INT, WORD = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = BYTE.as_pointer()
SPAN = ir.LiteralStructType([POINTER, WORD])


class KeyedType(types.Type):  # type: ignore[misc]
    """A type whose identity within its class is one hashable `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"{type(self).__name__}({value!r})")

    @property
    def key(self) -> Any:
        return self.value


class StaticType(KeyedType):
    """The type of a function or an annotation, which exists only at compile time."""


class StructType(KeyedType):
    """`value` is the struct class."""


class VectorType(KeyedType):
    """`value` is the vector's layout."""


class SliceType(KeyedType):
    """`value` is whether the slice has an upper bound."""


class SpanIteratorType(KeyedType, types.IteratorType):  # type: ignore[misc]
    @property
    def yield_type(self) -> Any:
        return get_numba_type(self.value)


class SpanType(KeyedType, types.IterableType):  # type: ignore[misc]
    """`value` is the layout of an element."""

    @property
    def iterator_type(self) -> Any:
        return SpanIteratorType(self.value)


def get_llvm_type(layout: Layout) -> Any:
    """Return the LLVM type of an integer or a vector in memory and in C calls. Other layouts are pointers."""
    if isinstance(layout, layouts.VectorLayout):
        return ir.VectorType(ir.IntType(layout.lane.bits), layout.count)
    return ir.IntType(layout.bits) if isinstance(layout, layouts.IntegerLayout) else POINTER


for _type, _representation in {
    StaticType: lambda _: BIT,
    StructType: lambda _: POINTER,
    VectorType: get_llvm_type,
    SliceType: lambda _: ir.LiteralStructType([WORD, WORD]),
    SpanIteratorType: lambda _: ir.LiteralStructType([SPAN, WORD.as_pointer()]),
    SpanType: lambda _: SPAN,
}.items():
    register_model(_type)(
        lambda manager, value_type, representation=_representation: models.PrimitiveModel(
            manager, value_type, representation(value_type.value)
        )
    )


@functools.cache
def get_numba_type(layout: Layout) -> Any:
    """Return the numba type of a variable that was loaded from `layout`."""
    if isinstance(layout, layouts.IntegerLayout):
        return types.boolean if layout == layouts.FLAG else types.int64
    if isinstance(layout, layouts.SpanLayout | layouts.InlineArrayLayout):
        return SpanType(layout.element)
    if isinstance(layout, layouts.StructLayout):
        return StructType(layout.struct)
    if isinstance(layout, layouts.VectorLayout):
        return VectorType(layout)
    return types.BaseTuple.from_types([get_numba_type(part) for part in layout.parts]) if layout.parts else types.none


def is_number(value_type: Any) -> bool:
    return isinstance(value_type, types.Integer | types.Boolean)


def _format_layout(layout: Layout) -> str:
    if isinstance(layout, layouts.IntegerLayout):
        sized = f"{'I' if layout.is_signed else 'U'}{layout.bits}"
        return "bool" if layout == layouts.FLAG else "int" if layout == layouts.WORD else sized
    if isinstance(layout, layouts.VectorLayout):
        return f"Vector[{_format_layout(layout.lane)}, {layout.count}]"
    if isinstance(layout, layouts.StructLayout):
        return f"Ref[{layout.struct.__name__}]" if layout.is_reference else layout.struct.__name__
    if isinstance(layout, layouts.InlineArrayLayout):
        return f"Span[{_format_layout(layout.element)}, {layout.count}]"
    return format_type(get_numba_type(layout))


def format_type(value_type: Any) -> str:
    """Return the name of `value_type` as it is written in a kernel."""
    if is_number(value_type):
        return "bool" if isinstance(value_type, types.Boolean) else "int"
    if isinstance(value_type, types.BaseTuple):
        return f"tuple[{', '.join(map(format_type, value_type))}]"
    if isinstance(value_type, SpanType):
        return f"Span[{_format_layout(value_type.value)}]"
    if isinstance(value_type, StructType | VectorType):
        return _format_layout(
            layouts.StructLayout(value_type.value) if isinstance(value_type, StructType) else value_type.value
        )
    if isinstance(value_type, StaticType):
        layout, function = layouts.get_layout(value_type.value), getattr(value_type.value, "source", value_type.value)
        return f"the type {_format_layout(layout)}" if layout else f"`{getattr(function, '__name__', function)}`"
    names = {
        SliceType: "a slice",
        types.NoneType: "None",
        types.RangeType: "a range",
        types.IteratorType: "an iterator",
    }
    return next((name for kind, name in names.items() if isinstance(value_type, kind)), "a Python object")
