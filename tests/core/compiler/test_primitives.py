"""Each primitive compared with plain Python or NumPy, and the bounds checks of a checked build."""

import os
import platform
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multidiff.core.language import primitives
from multidiff.core.language.functions import Function
from multidiff.runtime.core import CoreError
from multidiff.runtime.errors import Malformed
from tests.core.compiler.programs import WORDS, Program, wrap_to_int64

KINDS = {"U8": "u1", "I8": "i1", "U16": "<u2", "I16": "<i2", "U32": "<u4", "I32": "<i4", "I64": "<i8"}
ACCESSES = """
@kernel
def exchange_{kind}(data: Bytes, index: int, new: int) -> tuple[int, int]:
    old, one = load({kind}, data, index), local_span({kind}, 1)
    store({kind}, data, index, new)
    one[0] = new
    return old, one[0]
"""
VECTOR_OPERATORS = [
    *(f"a {sign} b" for sign in "+-*&|^"),
    *["a + 3", "-a", "~a", "a << 3", "a >> 3", "min(a, b)", "max(a, b)", "abs(a)"],
]
VECTORS = """
@kernel
def compute_vectors_{kind}(first: Span[{kind}], second: Span[{kind}], results: Span[{kind}]) -> tuple[int, int, int]:
    a, b = load(Lanes{kind}, first, 0), load(Lanes{kind}, second, 0)
    for index, result in enumerate(({operators}, select(a < b, b, a), shuffle(a, b, (8, 0, 9, 1, 15, 7, 2, 2)))):
        store(Lanes{kind}, results, 8 * index, result)
    return bit_mask(a > b), sum_of_lanes(vector(Wide, a)), a[5]
"""
SOURCE = """
LanesI16, LanesU16 = Annotated[Vector, I16, 8], Annotated[Vector, U16, 8]
Wide, Octets = Annotated[Vector, I32, 8], Annotated[Vector, U8, 16]

class Mixed(Struct):
    small: U8
    flag: bool
    middle: I32
    elements: Annotated[Span[U16], 3]
    next_node: "Ref[Mixed]"

class Counter(Struct):
    count: int

COUNTER = Global(Counter)

@kernel
def compute_unsigned(a: int, b: int) -> tuple[int, int, bool, int, bool, bool]:
    quotient = divide(a & 0xFFFFFFFF, b & 0xFFFFFFFF | 1)
    return shift_right(a, b), quotient, is_below(a, b), select(a & 1, a, b), unlikely(a < b), is_below(a < b, 1)

@kernel
def move_and_fill(data: Bytes, source: int, destination: int, size: int, words: Words) -> None:
    prefetch(data, 1 << 40)
    copy(data[source : source + size], data[destination:])
    fill(words[1:], size)

@kernel
def reinterpret_lanes(a: int, b: int, octets: Bytes) -> None:
    store(Octets, octets, 0, reinterpret(Octets, vector(LanesI16, (a, b, 2, 3, 4, 5, 6, 7)) + vector(LanesI16, a)))

@kernel
def access_fields(mixed: Mixed, number: int) -> tuple[int, int, int, bool]:
    zeroed, alias = local(Mixed), struct_at(Mixed, address_of(mixed))
    alias.small, alias.flag, alias.middle = number, number > 0, number
    alias.elements[2] = number
    return size_of(Mixed), size_of(mixed.elements), zeroed.middle + zeroed.elements[1], bool(zeroed.next_node)

@kernel
def get_cell(table: Annotated[Table[U8], ..., 3], row: int, column: int) -> tuple[int, int, int, int]:
    cells = flat(table)
    return table[row, column], table[row][column], span_at(U8, address_of(cells) + 3 * row, 3)[column], len(cells)

@kernel
def apply_atomics(words: Words, amount: int, expected: int) -> tuple[int, int]:
    return atomic_add(words, 0, amount), compare_and_swap(words, 1, expected, amount)

@kernel
def increment_counter() -> int:
    COUNTER.count += 1
    return COUNTER.count

@helper
def require_minimum(number: int, minimum: int = 1) -> int:
    require(number >= minimum, "number is below the minimum")
    return number

@kernel
def catch_failure(number: int, reraises: bool) -> bool:
    failure = attempt(require_minimum, number)
    if reraises:
        fail(failure)
    return failure != 0

@external("abs")
def c_abs(number: I32) -> I32: ...

@external("multidiff_lacks_this", is_weak=True)
def call_missing_function() -> None: ...

@windows_api("GetTickCount")
def get_tick_count() -> U32: ...

@callback
def halve_number(number: I32) -> I32:
    return number >> 1

@kernel
def call_c_functions(number: int) -> tuple[int, int, int]:
    missing_addresses = address_of(call_missing_function) | address_of(get_tick_count)
    return c_abs(number), call_at(address_of(halve_number), c_abs, number), missing_addresses

@kernel
def call_windows_api() -> int:
    return get_tick_count()

@kernel
def describe_target(number: int) -> tuple[bool, bool, bool, bool, int]:
    swapped = assembly("x86_64", "bswap $0", "=r,0", 1, number)[0]
    return is_machine("x86_64"), is_machine("aarch64"), is_windows(), is_encoding(), swapped
"""
BYTES = st.binary(min_size=16, max_size=16)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = SOURCE + "".join(ACCESSES.format(kind=kind) for kind in KINDS)
    source += "".join(VECTORS.format(kind=kind, operators=", ".join(VECTOR_OPERATORS)) for kind in ("I16", "U16"))
    return Program(tmp_path_factory.mktemp("primitives"), source).link()


def truncate_to_dtype(number, dtype):
    return np.array(number, np.int64).astype(dtype).item()


def test_every_primitive_has_a_test():
    tests = Path(__file__).read_text() + Path(__file__).with_name("test_call_stacks.py").read_text()
    names = [name for name, value in vars(primitives).items() if isinstance(value, Function)]
    assert [name for name in names if not re.search(rf"\b{name}\(", tests)] == []


@given(WORDS, WORDS)
def test_unsigned_arithmetic_and_select(program, a, b):
    left, right = a % (1 << 64), b % (1 << 64)
    quotient = (a & 0xFFFFFFFF) // (b & 0xFFFFFFFF | 1)
    expected = (wrap_to_int64(left >> b % 64), quotient, left < right, a if a & 1 else b, a < b, a >= b)
    assert program.call("compute_unsigned", a, b) == expected


@given(st.sampled_from(list(KINDS)), BYTES, st.integers(0, 8), WORDS)
def test_load_extends_and_store_truncates(program, kind, data, index, new):
    changed, expected = bytearray(data), bytearray(data)
    number = np.frombuffer(expected, KINDS[kind], 1, index)
    assert program.call(f"exchange_{kind}", changed, index, new) == (number[0], truncate_to_dtype(new, KINDS[kind]))
    number[0] = truncate_to_dtype(new, KINDS[kind])
    assert changed == expected


@given(BYTES, st.integers(0, 8), st.integers(0, 8), st.integers(0, 8))
def test_copies_may_overlap_and_fill_sets_bytes(program, data, source, destination, size):
    changed, words = bytearray(data), np.zeros(3, np.int64)
    program.call("move_and_fill", changed, source, destination, size, words)
    assert changed == data[:destination] + data[source : source + size] + data[destination + size :]
    assert words.tobytes() == bytes(8) + bytes([size]) * 16


@given(st.sampled_from(["I16", "U16"]), BYTES, BYTES)
def test_vectors_compute_lane_by_lane(program, kind, first, second):
    a, b = np.frombuffer(first, KINDS[kind]), np.frombuffer(second, KINDS[kind])
    expected = [eval(text, {"a": a, "b": b, "min": np.minimum, "max": np.maximum}) for text in VECTOR_OPERATORS]
    expected += [np.maximum(a, b), np.concatenate([a, b])[[8, 0, 9, 1, 15, 7, 2, 2]]]
    results = np.zeros((len(expected), 8), KINDS[kind])
    mask = np.packbits(a > b, bitorder="little")[0]
    assert program.call(f"compute_vectors_{kind}", a, b, results) == (mask, sum(a.tolist()), a[5])
    assert results.tolist() == np.array(expected).tolist()


@given(WORDS, WORDS)
def test_vectors_are_built_and_reinterpreted(program, a, b):
    octets = bytearray(16)
    program.call("reinterpret_lanes", a, b, octets)
    assert octets == b"".join(((lane + a) & 0xFFFF).to_bytes(2, "little") for lane in (a, b, 2, 3, 4, 5, 6, 7))


@given(WORDS)
def test_struct_layout_matches_c(program, number):
    mixed = program.module.Mixed()
    assert program.call("access_fields", mixed, number) == (24, 2, 0, False)
    assert (mixed.small, mixed.flag, mixed.middle) == (number & 0xFF, number > 0, truncate_to_dtype(number, "i4"))
    assert mixed.elements.tolist() == [0, 0, number & 0xFFFF]


@given(BYTES, st.integers(0, 4), st.integers(0, 2))
def test_table_indexing(program, data, row, column):
    assert program.call("get_cell", data[:15], row, column) == (*[data[3 * row + column]] * 3, 15)


@given(WORDS, WORDS, st.booleans())
def test_atomics_return_the_previous_value(program, old, amount, is_expected):
    words = np.array([old, old])
    assert program.call("apply_atomics", words, amount, old if is_expected else ~old) == (old, old)
    assert words.tolist() == [wrap_to_int64(old + amount), amount if is_expected else old]


def test_global_is_zeroed_and_persists(program):
    assert [program.call("increment_counter") for _ in range(3)] == [1, 2, 3]


def test_a_failure_unwinds_to_an_attempt_or_to_python(program):
    assert (program.call("catch_failure", 1, True), program.call("catch_failure", 0, False)) == (False, True)
    with pytest.raises(Malformed, match="number is below the minimum"):
        program.call("catch_failure", 0, True)


@given(WORDS.filter(lambda number: truncate_to_dtype(number, "i4") != -(1 << 31)))
def test_c_functions_pass_and_return_narrow_integers(program, number):
    assert program.call("call_c_functions", number) == (
        abs(truncate_to_dtype(number, "i4")),
        truncate_to_dtype(number, "i4") >> 1,
        0,
    )


def test_a_function_of_another_system_fails(program):
    with pytest.raises(CoreError, match="the operation requires Windows"):
        program.call("call_windows_api")


def test_target_predicates_match_the_build(program, tmp_path):
    is_x86 = platform.machine() == "x86_64"
    assert program.call("describe_target", 1) == (is_x86, not is_x86, False, False, is_x86 << 56)
    source = "\nIS_ENCODING = True\n@kernel\ndef get_direction() -> bool:\n    return is_encoding()\n"
    assert Program(tmp_path, source).link().call("get_direction")


OVERRUNS = [
    "data[n + 7]",
    "data[0 - n]",
    "data[n + 7] = 0",
    "data[: n + 8]",
    "data[n + 8 :]",
    "data[n + 2 : 2]",
    "load(U32, data, n + 4)",
    "store(U32, data, n + 4, 0)",
    "copy(data[: n + 4], data[4:])",
    "atomic_add(local_span(I64, 1), n, 1)",
]


def test_checked_build_aborts_only_on_overrun(tmp_path):
    branches = "".join(f"\n    if case == {case}: {overrun}" for case, overrun in enumerate(OVERRUNS))
    source = f"\n@exported('overrun')\ndef overrun(case: I32, n: I32) -> None:\n    data = local_span(U8, 8){branches}"
    program = Program(tmp_path, source).link(is_checked=True)
    script = "import ctypes, sys; overrun = ctypes.CDLL(sys.argv[1]).overrun; case = int(sys.argv[2])\n"
    script += "overrun(case, 0); print('fits', flush=True); overrun(case, 1)"
    for case in range(len(OVERRUNS)):
        command = [sys.executable, "-S", "-c", script, program.library, str(case)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env={"PATH": os.defpath})
        assert (result.stdout, result.stderr) == ("fits\n", f"out of range at {program.path.name}:{5 + case}\n")
        assert result.returncode == -signal.SIGABRT


@pytest.mark.skipif(platform.machine() != "x86_64", reason="coverage is measured on x86-64")
def test_a_build_for_coverage_logs_each_line_that_runs_once(tmp_path):
    source = "\n@kernel\ndef get_sign(number: int) -> int:\n    if number < 0:\n        return -1\n    return 1\n"
    program = Program(tmp_path, source).link(coverage_log=str(tmp_path / "log"))
    assert [program.call("get_sign", number) for number in (1, 2)] == [1, 1]
    assert (tmp_path / "log").read_text().split() == [f"{program.path}:{line}" for line in (2, 4, 6)]
