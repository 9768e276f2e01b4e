"""Type annotations for data, and the memory layout of each.

| Annotation | In a struct or a span |
|---|---|
| `int`, `bool`, `U8` to `I64` | the integer |
| `Span[T]` | an address and a length |
| `Annotated[Span[T], 16]` | sixteen elements, stored inline |
| `Annotated[Table[T], 8, 16]` | eight rows of sixteen, stored inline; more dimensions may follow |
| `Annotated[Table[T], ..., 16]` | the address and count of rows of sixteen |
| a `Struct` class | the struct, stored inline; as a parameter or a result, its address |
| `Ref[S]` | the address of a struct, which may be null |
| `Annotated[Vector, I16, 16]` | only in variables: a SIMD vector of sixteen lanes |
"""

import functools
import math
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar, overload

import numpy as np

Element = TypeVar("Element")
WORD_SIZE = 8


@dataclass(frozen=True)
class IntegerLayout:
    bits: int
    is_signed: bool


@dataclass(frozen=True)
class SpanLayout:
    element: "Layout"


@dataclass(frozen=True)
class InlineArrayLayout:
    element: "Layout"
    count: int


@dataclass(frozen=True)
class StructLayout:
    struct: type
    is_reference: bool = False


@dataclass(frozen=True)
class VectorLayout:
    lane: IntegerLayout
    count: int


@dataclass(frozen=True)
class TupleLayout:
    parts: tuple["Layout", ...]


Layout: TypeAlias = IntegerLayout | SpanLayout | InlineArrayLayout | StructLayout | VectorLayout | TupleLayout
WORD, FLAG, NOTHING = IntegerLayout(64, True), IntegerLayout(1, False), TupleLayout(())
_BUILT_IN: dict[Any, Layout] = {
    int: WORD,
    bool: FLAG,
    None: NOTHING,
    type(None): NOTHING,
    str: SpanLayout(IntegerLayout(8, False)),
}

U8: TypeAlias = Annotated[int, IntegerLayout(8, False)]
I8: TypeAlias = Annotated[int, IntegerLayout(8, True)]
U16: TypeAlias = Annotated[int, IntegerLayout(16, False)]
I16: TypeAlias = Annotated[int, IntegerLayout(16, True)]
U32: TypeAlias = Annotated[int, IntegerLayout(32, False)]
I32: TypeAlias = Annotated[int, IntegerLayout(32, True)]
I64: TypeAlias = Annotated[int, WORD]
Ref: TypeAlias = Annotated[Element, "reference"]


class Span(Generic[Element]):
    """An address and a length. Python passes a contiguous NumPy array or any other buffer for a span."""

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> Element: ...
        @overload
        def __getitem__(self, index: slice) -> "Span[Element]": ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: int, value: Element) -> None: ...
        def __iter__(self) -> Iterator[Element]: ...
        def __len__(self) -> int: ...
        def __array__(self) -> np.ndarray[Any, Any]: ...


class Table(Generic[Element]):
    """A span of rows of a fixed length."""

    if TYPE_CHECKING:

        @overload
        def __getitem__(self, index: int) -> Span[Element]: ...
        @overload
        def __getitem__(self, index: tuple[int, ...]) -> Element: ...
        @overload
        def __getitem__(self, index: slice) -> "Table[Element]": ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: tuple[int, ...], value: Element) -> None: ...
        def __iter__(self) -> Iterator[Span[Element]]: ...
        def __len__(self) -> int: ...
        def __array__(self) -> np.ndarray[Any, Any]: ...


class StructBase:
    """The base class by which `get_layout` recognises a struct."""


Bytes: TypeAlias = Span[U8]
Words: TypeAlias = Span[int]
Vector: TypeAlias = Annotated[Any, "vector"]
"""A vector supports the arithmetic, bitwise and comparison operators, `min`, `max` and `[lane]`. Integers broadcast."""


def constant(table: bytes | np.ndarray[Any, Any]) -> Any:
    """Return `table` unchanged, typed so that mypy accepts the global as a span."""
    return table


@functools.cache
def get_layout(annotation: Any) -> Layout | None:
    """Return the layout of `annotation`, or None if the annotation is generic."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _parse_annotated(*arguments)
    if origin is Span or origin is tuple:
        parts = tuple(filter(None, (get_layout(argument) for argument in arguments)))
        return None if len(parts) < len(arguments) else SpanLayout(parts[0]) if origin is Span else TupleLayout(parts)
    if isinstance(annotation, type) and issubclass(annotation, StructBase):
        return StructLayout(annotation)
    return _BUILT_IN.get(annotation)


def _parse_annotated(base: Any, *metadata: Any) -> Layout | None:
    if isinstance(metadata[0], IntegerLayout):
        return metadata[0]
    if metadata[0] == "reference":
        return StructLayout(base, is_reference=True)
    if metadata[0] == "vector":
        return VectorLayout(typing.get_args(metadata[1])[1], metadata[2]) if len(metadata) > 1 else None
    layout = get_layout(typing.get_args(base)[0])
    for count in reversed(metadata):
        layout = layout and (SpanLayout(layout) if count is ... else InlineArrayLayout(layout, count))
    return layout


@functools.cache
def get_fields(struct: type) -> dict[str, tuple[int, Layout]]:
    """Return the offset and layout of each field of `struct`, aligned as in C."""
    fields, end = {}, 0
    for name, annotation in typing.get_type_hints(struct, include_extras=True).items():
        layout = get_layout(annotation)
        assert layout, f"{struct.__name__}.{name} has no exact type"
        offset = end + -end % _get_alignment(layout)
        fields[name], end = (offset, layout), offset + get_memory_size(layout)
    return fields


def _get_alignment(layout: Layout) -> int:
    if isinstance(layout, InlineArrayLayout):
        return _get_alignment(layout.element)
    if isinstance(layout, StructLayout) and not layout.is_reference:
        return max(_get_alignment(field) for _, field in get_fields(layout.struct).values())
    return get_memory_size(layout) if isinstance(layout, IntegerLayout) else WORD_SIZE


@functools.cache
def get_memory_size(layout: Layout) -> int:
    if isinstance(layout, IntegerLayout):
        return math.ceil(layout.bits / 8)
    if isinstance(layout, InlineArrayLayout):
        return layout.count * get_memory_size(layout.element)
    if isinstance(layout, StructLayout) and not layout.is_reference:
        end = max(offset + get_memory_size(field) for offset, field in get_fields(layout.struct).values())
        return end + -end % _get_alignment(layout)
    return 2 * WORD_SIZE if isinstance(layout, SpanLayout) else WORD_SIZE


def get_dtype(annotation: Any) -> np.dtype[Any]:
    """Return the NumPy dtype with the layout of `annotation`."""
    layout = get_layout(annotation)
    assert layout
    return convert_to_dtype(layout)


@functools.cache
def convert_to_dtype(layout: Layout) -> np.dtype[Any]:
    if isinstance(layout, IntegerLayout):
        return np.dtype(bool if layout == FLAG else f"{'i' if layout.is_signed else 'u'}{layout.bits // 8}")
    if isinstance(layout, InlineArrayLayout):
        return np.dtype((convert_to_dtype(layout.element), layout.count))
    if isinstance(layout, StructLayout) and not layout.is_reference:
        fields = get_fields(layout.struct)
        offsets, formats = zip(*((offset, convert_to_dtype(field)) for offset, field in fields.values()), strict=True)
        return np.dtype(
            {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": get_memory_size(layout)}
        )
    return np.dtype((np.int64, 2) if isinstance(layout, SpanLayout) else np.int64)
