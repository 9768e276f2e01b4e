"""Structs, which kernels pass by reference, and the conversion of values between Python and kernels."""

import ctypes
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from multidiff.core.language.layout import (
    InlineArrayLayout,
    IntegerLayout,
    Layout,
    SpanLayout,
    StructBase,
    StructLayout,
    TupleLayout,
    convert_to_dtype,
    get_fields,
    get_memory_size,
)

AnyStruct = TypeVar("AnyStruct", bound="Struct")


class Struct(StructBase):
    """Subclass it with annotated fields. An instance created in Python is zeroed, and keeps its referents alive."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(memory_=np.zeros(1, convert_to_dtype(StructLayout(type(self)))), referents_={})
        for name, value in fields.items():
            setattr(self, name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in get_fields(type(self)):
                raise AttributeError(name)
            layout, stored = get_fields(type(self))[name][1], self.memory_[name]
            if isinstance(layout, IntegerLayout):
                return stored[0].item()
            if isinstance(layout, InlineArrayLayout):
                return stored[0]
            if isinstance(layout, StructLayout) and not layout.is_reference:
                return self.referents_.setdefault(name, _wrap_struct(layout.struct, stored))
            return convert_from_words(layout, iter(stored.reshape(-1).tolist()))

        def __setattr__(self, name, value):
            layout = get_fields(type(self))[name][1]
            if isinstance(layout, IntegerLayout | InlineArrayLayout):
                self.memory_[name][0] = value
            elif isinstance(layout, StructLayout) and not layout.is_reference:
                self.memory_[name], self.referents_[name] = (
                    value.memory_,
                    _wrap_struct(layout.struct, self.memory_[name]),
                )
                self.referents_[name].referents_.update(value.referents_)
            else:
                self.memory_[name].reshape(-1)[:], self.referents_[name] = convert_to_words(layout, value), value


class GlobalVariable:
    def __init__(self, struct: type) -> None:
        self.struct = struct


def Global(struct: type[AnyStruct]) -> AnyStruct:
    """Declare the library's single instance of `struct`, which is initially zeroed."""
    return cast(AnyStruct, GlobalVariable(struct))


def _wrap_struct(struct: Any, memory: np.ndarray[Any, Any]) -> Any:
    instance = struct.__new__(struct)
    instance.__dict__.update(memory_=memory, referents_={})
    return instance


def _view_array(address: int, element: Layout, count: int) -> np.ndarray[Any, Any]:
    memory: Any = (ctypes.c_char * (count * get_memory_size(element))).from_address(address) if count else b""
    return np.frombuffer(memory, convert_to_dtype(element))


def convert_to_words(layout: Layout, value: Any) -> tuple[int, ...]:
    """Convert `value` to a kernel's argument words. None is a null struct."""
    if isinstance(layout, IntegerLayout):
        return (int(value),)
    if isinstance(layout, StructLayout):
        assert value is None or issubclass(type(value), layout.struct), f"{value!r} is not a {layout.struct.__name__}"
        return (0 if value is None else value.memory_.ctypes.data,)
    assert isinstance(layout, SpanLayout)
    array, element = (
        value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8),
        convert_to_dtype(layout.element),
    )
    assert array.flags.c_contiguous and array.dtype == element.base, (
        f"expected a contiguous array of {element}, got {array.dtype} with strides {array.strides}"
    )
    return array.ctypes.data, array.nbytes // element.itemsize


def count_words(layout: Layout) -> int:
    """Return the number of words in which a kernel returns a value of `layout`."""
    if isinstance(layout, TupleLayout):
        return sum(map(count_words, layout.parts))
    return 2 if isinstance(layout, SpanLayout) else 1


def convert_from_words(layout: Layout, words: Any) -> Any:
    """Convert a kernel's result words to a Python value. Spans and structs are views that do not own their memory."""
    if isinstance(layout, IntegerLayout):
        return bool(next(words)) if layout.bits == 1 else next(words)
    if isinstance(layout, StructLayout):
        address = next(words)
        return _wrap_struct(layout.struct, _view_array(address, StructLayout(layout.struct), 1)) if address else None
    if isinstance(layout, SpanLayout):
        return _view_array(next(words), layout.element, next(words))
    return tuple(convert_from_words(part, words) for part in getattr(layout, "parts", ())) or None
