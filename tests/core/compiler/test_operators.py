"""Each operator and control structure gives Python's result, truncated to 64 bits."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.core.compiler.programs import WORDS, Program, wrap_to_int64

LIKE_PYTHON = [
    *(f"a {sign} b" for sign in ["+", "-", "*", "&", "|", "^", "==", "!=", "<", "<=", ">", ">=", "and", "or"]),
    *["-a", "+a", "~a", "not a", "abs(a)", "bool(a)", "int(a < b)", "min(a, b)", "max(a, b, 7)", "a if b else 3"],
    *["a < b <= 0", "a in (0, b, -1)", "a not in (1, b)", "(a < b) in (1, 2)", "(a, b)[-1]", "(a, b, 5)[b & 1]"],
    *["(a < 0) + (b < 0)", "(a < 0) ^ (b < 0)", "(a < 0) & b", "-(a < b)", "(a < 0) * b", "(a < 0) < (b < 0)"],
    *["(a & 1, b & 1) == (1, 0)", "(a & 1, b > 0) != (1, True)"],
    *["a // 7", "a % -7", "a // -1", "a % 8", "ord('a') + len((a, b))", "a + 0xFFFFFFFFFFFFFFFF"],
]
UNLIKE_PYTHON = {
    "a << b": "a << b % 64",
    "a >> b": "a >> b % 64",
    "a // b": "a // b if b else 0",
    "a % b": "a % b if b else 0",
    "divmod(a, b)[0] ^ divmod(a, b)[1]": "(a // b) ^ (a % b) if b else 0",
    "~(a < b)": "a >= b",
}
EXPRESSIONS = {expression: expression for expression in LIKE_PYTHON} | UNLIKE_PYTHON
IN_PLACE = ["+", "-", "*", "&", "|", "^", "<<", ">>", "//", "%"]
LOOPS = """
@kernel
def sum_over_range(start: int, stop: int, step: int) -> int:
    total = 0
    for number in range(start, stop, step):
        if number == 13:
            continue
        if number == 17:
            break
        total += number * number
    else:
        total = -total
    return total

@kernel
def sum_over_spans(first: Bytes, second: Bytes) -> int:
    total = 0
    for index, byte in enumerate(first, 2):
        total += index * byte
    for left, right in zip(first, second[len(second) // 2 :]):
        total += left ^ right
    for number in (len(first), 5):
        total -= number
    return total if second else 1 - total

@kernel
def compute_gcd(a: int, b: int) -> tuple[int, bool]:
    while b:
        a, b = b, a % b
    return a, a == 1
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    bodies = [f"return {expression}" for expression in EXPRESSIONS] + [f"a {sign}= b; return a" for sign in IN_PLACE]
    kernels = [f"@kernel\ndef evaluate{n}(a: int, b: int) -> int:\n    {body}\n" for n, body in enumerate(bodies)]
    return Program(tmp_path_factory.mktemp("operators"), LOOPS + "".join(kernels)).link()


@given(WORDS, WORDS)
@example(-(1 << 63), -1)
@example(5, 0)
def test_operators_match_python(program, a, b):
    expected = {compiled: wrap_to_int64(eval(plain, {"a": a, "b": b})) for compiled, plain in EXPRESSIONS.items()}
    assert {compiled: program.call(f"evaluate{n}", a, b) for n, compiled in enumerate(EXPRESSIONS)} == expected
    for number, sign in enumerate(IN_PLACE, len(EXPRESSIONS)):
        assert program.call(f"evaluate{number}", a, b) == expected[f"a {sign} b"], sign


def matches_python_result(program, name, *arguments):
    return program.call(name, *arguments) == getattr(program.module, name).source(*arguments)


@given(st.integers(-40, 40), st.integers(-40, 40), st.integers(-5, 5).filter(bool))
def test_range_loops_match_python(program, start, stop, step):
    assert matches_python_result(program, "sum_over_range", start, stop, step)


@given(st.binary(), st.binary())
def test_loops_over_spans(program, first, second):
    assert matches_python_result(program, "sum_over_spans", first, second)


@given(WORDS, WORDS)
def test_swapping_in_a_loop(program, a, b):
    assert matches_python_result(program, "compute_gcd", a, b)
