"""The generated bindings through which the runtime calls the core."""

import ast
from array import array
from typing import Annotated

import pytest

from multidiff.core.compiler.sources import find_root_functions
from multidiff.core.language import I16, U8, Span, Struct, runtime_kernel
from multidiff.runtime import core, kernels
from scripts.generate_bindings import BINDINGS_PATH, generate_bindings


def test_bindings_match_the_kernel_definitions():
    expected, actual = generate_bindings(find_root_functions()), BINDINGS_PATH.read_text()
    assert ast.unparse(ast.parse(actual)) == ast.unparse(ast.parse(expected)), "run python -m scripts.generate_bindings"


class Padded(Struct):
    is_set: bool
    offset: int
    delta: I16
    name: Annotated[Span[U8], 3]


def test_record_format_has_the_padding_of_its_struct():
    @runtime_kernel
    def list_records() -> Span[Padded]: ...

    bindings = {"__package__": kernels.__package__}
    exec(generate_bindings({"example": [list_records]}), bindings)
    memory = Padded(is_set=True, offset=-5, delta=-2, name=list(b"abc")).memory_.tobytes()
    assert bindings["PaddedFormat"].unpack(memory) == (True, -5, -2, b"abc")


def test_two_structs_with_one_name_are_rejected():
    duplicate = type("Padded", (Struct,), {"__annotations__": {"size": int}})

    @runtime_kernel
    def compare(first: Padded, second: duplicate) -> None: ...

    with pytest.raises(TypeError, match="two structs named Padded"):
        generate_bindings({"example": [compare]})


def test_span_length_counts_elements_of_the_parameter_type():
    words = array("q", [1, 2, 3])
    assert core.get_span(words, 8) == core.get_span(memoryview(words).cast("B"), 8) == (words.buffer_info()[0], 3)
    with pytest.raises(ValueError, match="12 bytes"):
        core.get_span(bytes(12), 8)
