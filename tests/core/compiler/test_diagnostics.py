"""Invalid programs are rejected, with the source line and a message in terms of the kernel language."""

import textwrap

import pytest

from multidiff.core.compiler.diagnostics import CompileError
from tests.core.compiler.programs import Program

PREAMBLE = """
import numpy as np
NEGATIVE_INDEX, SCALE, TABLE = -2, 0.5, np.arange(4)
Lanes = Annotated[Vector, I16, 8]
class Pair(Struct):
    first: int
    inline_bytes: Annotated[Bytes, 4]
    span: Bytes
def get_uncompiled(number): return number
@helper
def pass_span(data: Bytes) -> Bytes: return data
@helper
def get_inline_field(pair: Pair) -> Bytes: return pass_span(pair.inline_bytes)
@helper
def get_span_field(pair: Pair) -> Bytes: return pair.span
@external("labs")
def labs(number: int) -> int: ...
@kernel
def run_statement(number: int, data: Bytes, words: Words, pair: Pair) -> Bytes:
"""
STACK_ESCAPE_MESSAGE = "the result refers to stack memory from `local` or `local_span`"
NEGATIVE_INDEX_MESSAGE = "a span index cannot be negative: use `len`"
EXPECTED_ERRORS = {
    "number = 7 / 2": "kernels have no floats, so no `/`: use `//`",
    "number /= 2": "kernels have no floats, so no `/`: use `//`",
    "number = 2 ** number": "kernels have no `**`: use `<<`, or compute it in a global constant",
    "number = int(0.5)": "kernels have no floats",
    "number *= SCALE": "kernels cannot use a float: constants must be integers, tuples, strings or arrays",
    "data = data[::2]": "kernels have no slices with a step",
    "print(number)": "kernels have no `print`: the built-in functions are abs, bool, divmod,",
    "number = [1, 2][number]": "kernels have no lists, sets or dictionaries: use a tuple or a span",
    "assert number": "kernels have no exceptions: use `require` and `attempt`",
    "number = pair is None": "kernels have no `is`",
    "del number": "kernels have no `delete`",
    "pass_span(data=data)": "kernels have no keyword arguments",
    "while number := number - 1: pass": "kernels have no `:=` in the condition of a `while`",
    "return local_span(U8, 8)": STACK_ESCAPE_MESSAGE,
    "return local_span(U8, 8)[2:] if number else data": STACK_ESCAPE_MESSAGE,
    "return local(Pair).inline_bytes": STACK_ESCAPE_MESSAGE,
    "return get_inline_field(local_span(Pair, 2)[1])": STACK_ESCAPE_MESSAGE,
    "number = data[-1]": NEGATIVE_INDEX_MESSAGE,
    "data[NEGATIVE_INDEX] = 0": NEGATIVE_INDEX_MESSAGE,
    "data = data[number:-1]": NEGATIVE_INDEX_MESSAGE,
    "data = data[-3:]": NEGATIVE_INDEX_MESSAGE,
    "number = load(U32, data, -4)": NEGATIVE_INDEX_MESSAGE,
    "TABLE[0] = 1": "a global array or string is read-only",
    "number = len(5)": "`len` cannot take (int)",
    "number = data + 1": "`+` cannot take (Span[U8], int)",
    "number = data == data": "`==` cannot take (Span[U8], Span[U8])",
    "number = 1 in data": "`in` cannot take (Span[U8], int)",
    "number = min(data)": "`min` cannot take (Span[U8])",
    "number = number[0]": "`[]` cannot take (int, int)",
    "number = (1, 2)[2]": "tuple[int, int] has no item 2",
    "number = data[0, 1]": "Span[U8] cannot be indexed with tuple[int, int]",
    "number = data[pair]": "Span[U8] cannot be indexed with Pair",
    "if (1, number): pass": "`bool` cannot take (tuple[int, int])",
    "for _ in number: pass": "int is not iterable",
    "for _ in range(data): pass": "`range` cannot take (Span[U8])",
    "data[:2] = 0": "only a single element of a span can be assigned: use `copy` or `fill`",
    "data[0] = words": "cannot assign Span[int] to a target of type int",
    "pair.inline_bytes = data": "an inline array cannot be assigned: use `copy`",
    "number = pair.second": "Pair has no field `second`",
    "number = number.real": "int has no field `real`",
    "number = missing": "`missing` is not defined",
    "number = get_uncompiled(1)": "`get_uncompiled` is not compiled: decorate it with `helper`",
    "number = number(1)": "int is not callable",
    "pass_span(words)": "`pass_span` expects Span[U8] for `data`, got Span[int]",
    "pass_span(data, 1)": "`pass_span` takes 1 arguments, got 2",
    "labs(data)": "`labs` expects int for `number`, got Span[U8]",
    "call_at(number, labs)": "`labs` takes 1 arguments, got 0",
    "return words": "the value has type Span[int], but the annotation is Span[U8]",
    "number = len(data if number else words)": "the expression is Span[",
    "local_span(U8, number)": "the argument must be a literal or a global constant",
    "local(U8)": "`local` cannot take (the type U8)",
    "load(4, data, 0)": "`load` cannot take (int, Span[U8], int)",
    "store(U32, data, 0, data)": "`store` cannot take (the type U32, Span[U8], int, Span[U8])",
    "copy(data, words)": "`copy` cannot take (Span[U8], Span[int])",
    "fill(pair, 0)": "`fill` cannot take (Pair, int)",
    "atomic_add(data, 0, 1)": "`atomic_add` cannot take (Span[U8], int, int)",
    "address_of(number)": "`address_of` cannot take (int)",
    "address_of(pass_span)": "`address_of` cannot take (`pass_span`)",
    "bit_mask(vector(Lanes, 1))": "`bit_mask` cannot take (Vector[I16, 8])",
    "is_machine('arm64')": "unknown machine 'arm64'",
    "jump_to(number)": "only a `callback` or an `exported` function can use `jump_to`",
}


def make_program(directory, statement):
    return Program(directory, f"{PREAMBLE}    {statement}\n    return data\n")


@pytest.mark.parametrize("statement", EXPECTED_ERRORS)
def test_invalid_statement_is_reported_at_its_line(tmp_path, statement):
    program, line = make_program(tmp_path, statement), PREAMBLE.count("\n") + 1
    with pytest.raises(CompileError) as caught:
        program.compile()
    message, quoted = str(caught.value).splitlines()
    assert message.startswith(f"{program.path}:{line}: {EXPECTED_ERRORS[statement]}")
    assert quoted == f"    {statement}"


@pytest.mark.parametrize(
    "statement",
    [
        "return get_span_field(local(Pair))",
        "return local_span(Bytes, 2)[0]",
        "return get_inline_field(pair)",
        "number = (1, data)[-2]",
        "prefetch(data, -1)",
    ],
)
def test_valid_statement_similar_to_an_invalid_one_compiles(tmp_path, statement):
    assert make_program(tmp_path, statement).compile()


def test_error_in_generic_helper_shows_the_call_site(tmp_path):
    source = """
        @helper
        def get_length(sized: Any) -> Any:
            return len(sized)

        @kernel
        def run_statement(data: Bytes) -> int:
            return get_length(data) + get_length(5)
    """
    program = Program(tmp_path, source)
    with pytest.raises(CompileError) as caught:
        program.compile()
    assert str(caught.value) == textwrap.dedent(f"""\
        {program.path}:4: `len` cannot take (int)
            return len(sized)
          called at {program.path}:8
            return get_length(data) + get_length(5)""")


def test_a_kernel_needs_exact_types(tmp_path):
    program = Program(tmp_path, "\n@kernel\ndef run_statement(number) -> int:\n    return number\n")
    with pytest.raises(CompileError, match=r":2: every parameter and the result of a kernel or a C function need"):
        program.compile()
