"""The built-in operations beyond Python's operators. A `kind` is a type annotation, such as `U32` or a struct class."""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from multidiff.core.language.functions import primitive
from multidiff.core.language.layout import Bytes, Span, Table, Vector

Value = TypeVar("Value")


@primitive
def address_of(target: object) -> int:
    """Return the address of a span's first element, of a struct or of a C function."""


@primitive
def span_at(kind: Any, address: int, length: int) -> Any: ...


@primitive
def struct_at(kind: type[Value], address: int) -> Value:
    """Return the struct at `address`. It is false only if `address` is 0."""


@primitive
def size_of(target: Any) -> int:
    """Return the size in bytes of a type, of a struct, or of one element of a span."""


@primitive
def local(kind: type[Value]) -> Value:
    """Allocate a zeroed struct on the stack, valid until the function returns. Keep it small."""


@primitive
def local_span(kind: Any, length: int) -> Any:
    """Allocate a zeroed span on the stack, like `local`. `length` must be a constant."""


@primitive
def flat(table: Table[Value]) -> Span[Value]: ...


@primitive
def load(kind: Any, span: Span[Any], index: int) -> Any:
    """Return the little-endian integer or the vector that starts at the element `index`."""


@primitive
def store(kind: Any, span: Span[Any], index: int, value: Any) -> None: ...


@primitive
def copy(source: Span[Any] | Table[Any], destination: Span[Any] | Table[Any]) -> None:
    """Copy all of `source` to the start of `destination`. They may overlap."""


@primitive
def fill(span: Span[Any] | Table[Any], byte: int) -> None:
    """Set every byte of `span` to `byte`."""


@primitive
def prefetch(span: Span[Any], index: int) -> None:
    """Prefetch the element `index` into the CPU cache. `index` may be out of range."""


@primitive
def shift_right(word: int, count: int) -> int:
    """Shift right logically, whereas `>>` shifts arithmetically."""


@primitive
def divide(dividend: int, divisor: int) -> int:
    """Divide positive integers below 2**32, without the sign and zero checks of `//`."""


@primitive
def is_below(first: int, second: int) -> bool:
    """Return whether `first` is less than `second`, as unsigned integers."""


@primitive
def select(condition: Any, if_true: Value, if_false: Value) -> Value:
    """Choose a value without a branch. A vector `condition` selects lane by lane."""


@primitive
def unlikely(condition: bool) -> bool: ...


@primitive
def vector(kind: Any, lanes: Any) -> Vector:
    """Build a vector from a tuple, by broadcasting an integer, or by extending or truncating another vector's lanes."""


@primitive
def reinterpret(kind: Any, lanes: Vector) -> Vector:
    """Reinterpret the bits of `lanes` as a vector of type `kind`."""


@primitive
def shuffle(first: Vector, second: Vector, lanes: tuple[int, ...]) -> Vector:
    """Permute lanes. `lanes` is a constant tuple of indexes into the concatenation of `first` and `second`."""


@primitive
def bit_mask(comparison: Vector) -> int:
    """Return one bit for each lane of the vector `comparison`."""


@primitive
def sum_of_lanes(lanes: Vector) -> int: ...


@primitive
def fail(failure: int) -> None:
    """Unwind with `failure`, unless it is 0."""


@primitive
def attempt(function: Callable[..., Any], *arguments: Any) -> int:
    """Call `function`, and return its failure or 0."""


@primitive
def call_at(address: int, prototype: Callable[..., Value], *arguments: Any) -> Value:
    """Call the C function at `address`, which has the signature of the `external` function `prototype`."""


@primitive
def jump_to(address: int) -> NoReturn:
    """Tail-call the C function at `address` from a `callback` of the same signature, with the same arguments."""


@primitive
def call_on_stack(stack_top: int, function: Callable[[int], int], context: int) -> int:
    """Call the `callback` `function` on the stack that grows down from `stack_top`. For Linux only."""


@primitive
def atomic_add(span: Span[int], index: int, amount: int) -> int:
    """Add `amount` atomically and return the previous value. The operation is sequentially consistent."""


@primitive
def compare_and_swap(span: Span[int], index: int, expected: int, new: int) -> int:
    """Store `new` if the element equals `expected`, and return its previous value. It is sequentially consistent."""


@primitive
def is_machine(name: Bytes | str) -> bool:
    """Return whether the compilation target is the architecture `name`: `x86_64` or `aarch64`."""


@primitive
def is_windows() -> bool:
    """Return whether the target is Windows. The other branch is eliminated, with the functions that it calls."""


@primitive
def is_encoding() -> bool:
    """Return whether this helper was compiled for a module with `IS_ENCODING = True`. It is a compile-time constant."""


@primitive
def assembly(machine: str, text: str, constraints: str, result_count: int, *arguments: int) -> Any:
    """Emit an instruction that has no LLVM intrinsic. Return a tuple of words, which are 0 on other architectures."""
