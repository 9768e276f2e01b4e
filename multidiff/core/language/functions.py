"""The decorators for compiled code."""

import enum
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from multidiff.core.language.layout import Layout, get_layout
from multidiff.core.language.structs import convert_from_words, convert_to_words, count_words
from multidiff.runtime import core
from multidiff.runtime.lazy import lazy

Source = TypeVar("Source", bound=Callable[..., Any])
Result = TypeVar("Result")

ENCODER_LIBRARY = Path(__file__).parent.parent / f"libmultidiff-encoder{Path(core.LIBRARY).suffix}"
DAMAGED_BITS, UNSUPPORTED_BITS = core.DAMAGED << core.STATUS_SHIFT, core.UNSUPPORTED << core.STATUS_SHIFT
"""The status bits of the failures that the compiler itself inserts."""


class Role(enum.Enum):
    HELPER = enum.auto()
    INLINED = enum.auto()
    KERNEL = enum.auto()
    C_FUNCTION = enum.auto()
    EXTERNAL = enum.auto()
    PRIMITIVE = enum.auto()


@dataclass(eq=False)
class Function:
    source: Any
    role: Role
    c_name: str | None = None
    is_vectorised: bool = False
    is_for_runtime: bool = False
    is_weak: bool = False
    is_windows_api: bool = False
    machine: str | None = None
    features: str = ""

    @property
    def symbol(self) -> str:
        return self.c_name or f"{self.source.__module__.removeprefix('multidiff.core.')}.{self.source.__name__}"

    @property
    def entry_symbol(self) -> str:
        """The symbol that Python calls. It takes one array of words, in which the results replace the arguments."""
        return core.ENTRY_PREFIX + (self.source.__name__ if self.is_for_runtime else self.symbol)

    @lazy
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.source)

    @lazy
    def layouts(self) -> tuple[Layout | None, ...]:
        """The layout of each parameter, followed by that of the result."""
        hints = typing.get_type_hints(self.source, include_extras=True)
        return tuple(get_layout(hints.get(name, Any)) for name in [*self.signature.parameters, "return"])

    def __call__(self, *arguments: Any) -> Any:
        assert self.role == Role.KERNEL, f"{self.symbol} can be called only from compiled code"
        return self.call_in_library(str(ENCODER_LIBRARY), *arguments)

    def call_in_library(self, library: str, *arguments: Any) -> Any:
        *parameters, result = cast(tuple[Layout, ...], self.layouts)
        words = [word for pair in zip(parameters, arguments, strict=True) for word in convert_to_words(*pair)]
        return convert_from_words(result, iter(core.call_entry(library, self.entry_symbol, words, count_words(result))))


def helper(source: Source) -> Source:
    """Mark a function that only compiled code can call. Each module gets its own copy, which it may inline."""
    return cast(Source, Function(source, Role.HELPER))


def inlined(source: Source) -> Source:
    """Mark a helper that is always inlined."""
    return cast(Source, Function(source, Role.INLINED))


def kernel(source: Callable[..., Result]) -> Callable[..., Result]:
    """Mark a function that is compiled once. Other kernels can call it, and so can the encoder, without the GIL."""
    return Function(source, Role.KERNEL)


def vectorised(source: Callable[..., Result]) -> Callable[..., Result]:
    """Mark a kernel that, with its helpers, is also compiled for x86-64-v3. Each call dispatches on the CPU."""
    return Function(source, Role.KERNEL, is_vectorised=True)


def runtime_kernel(source: Callable[..., Result]) -> Callable[..., Result]:
    """Mark a kernel that the runtime calls through its generated binding in `runtime/kernels.py`."""
    return Function(source, Role.KERNEL, is_for_runtime=True)


def kernel_for(machine: str, features: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Mark a kernel for `machine` with LLVM's `features`, such as `+sha,+sse4.1`. Its caller checks for CPU support."""
    return lambda source: Function(source, Role.KERNEL, machine=machine, features=features)


def exported(name: str) -> Callable[[Source], Source]:
    """Mark a C function with the symbol `name`. It takes integers and structs, and must not fail."""
    return lambda source: cast(Any, Function(source, Role.C_FUNCTION, name))


def callback(source: Source) -> Source:
    """Mark a C function that has no exported symbol, and is reached through `address_of`."""
    return cast(Source, Function(source, Role.C_FUNCTION))


def external(name: str, *, is_weak: bool = False) -> Callable[[Source], Source]:
    """Declare a libc function or an LLVM intrinsic. A span argument is passed as its address only.

    A weak function may be missing, in which case its `address_of` is 0. On Windows, calling any libc function fails.
    """
    return lambda source: cast(Any, Function(source, Role.EXTERNAL, name, is_weak=is_weak))


def windows_api(name: str) -> Callable[[Source], Source]:
    """Declare a Windows API function, like `external`. On Linux, calling it fails."""
    return lambda source: cast(Any, Function(source, Role.EXTERNAL, name, is_windows_api=True))


def primitive(source: Source) -> Source:
    """Declare a function whose code `compiler/primitives.py` generates."""
    return cast(Source, Function(source, Role.PRIMITIVE))
