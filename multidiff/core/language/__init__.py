"""The subset of Python in which kernels are written. Importing it needs no numba; only `compiler` does.

Integers are int64 and wrap around; a narrower one is widened when loaded and cut when stored. `>>` keeps the sign,
and shift counts are taken modulo 64. There are also booleans, tuples, spans, structs and vectors, and no floats.

A `Span` is an address and a length. Nothing is checked, clamped or counted from the end, except in a checked build,
which stops at the first index or slice that is out of range. So check every number that comes from a file.
Global NumPy arrays, `bytes` and `str` are constant spans; text ends in a NUL that its length leaves out.

The optimiser takes spans of different element widths, and struct fields, never to overlap. Read bytes as wider
numbers through `load`, `store` and the vector functions, not through a second span at the same address.

Annotations are the types: a parameter or result with `Any` in its annotation is inferred for each call instead.
A failure (`support/failures.py`) unwinds to the nearest `attempt`, or becomes an exception in Python.
Numba cannot type `:=` in the condition of a `while`.
"""

from multidiff.core.language.functions import (
    callback,
    exported,
    external,
    helper,
    inlined,
    kernel,
    kernel_for,
    runtime_kernel,
    vectorised,
)
from multidiff.core.language.layout import (
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Bytes,
    Ref,
    Span,
    Table,
    Vector,
    Words,
    constant,
    dtype_of,
)
from multidiff.core.language.structs import Global, Struct

__all__ = [
    "I8",
    "I16",
    "I32",
    "I64",
    "U8",
    "U16",
    "U32",
    "Bytes",
    "Global",
    "Ref",
    "Span",
    "Struct",
    "Table",
    "Vector",
    "Words",
    "callback",
    "constant",
    "dtype_of",
    "exported",
    "external",
    "helper",
    "inlined",
    "kernel",
    "kernel_for",
    "runtime_kernel",
    "vectorised",
]
