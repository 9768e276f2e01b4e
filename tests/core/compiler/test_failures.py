"""The values in a failure's message, from `require` to Python's exception."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given

from multidiff.core.support.failures import RING_SIZE
from multidiff.runtime import core
from multidiff.runtime.errors import Malformed
from tests.core.compiler.programs import WORDS, Program

SOURCE = """
from multidiff.core.support.failure_messages import format_failure
from multidiff.core.support.failures import replace_status, require_status
from multidiff.runtime.core import SYSTEM_ERROR, UNSUPPORTED

@kernel
def reject_range(offset: int, size: int) -> None:
    require(False, "offset {} exceeds size {}", offset, size)

@kernel
def reject_version(version: int) -> None:
    require_status(version == 1, UNSUPPORTED, "version {} is {unknown}", version)

@kernel
def reject_mapping(size: int) -> None:
    require_status(False, SYSTEM_ERROR, "cannot map {} bytes", size)

@kernel
def change_status() -> None:
    fail(replace_status(attempt(reject_range, 7, 5), UNSUPPORTED))

@kernel
def fail_after_others(later_count: int) -> None:
    failure = attempt(reject_range, 7, 5)
    for index in range(later_count):
        attempt(reject_range, 1000 + index, 1)
    fail(failure)

@kernel
def format_into(buffer: Bytes) -> int:
    return format_failure(attempt(reject_range, 12345, 6), buffer)
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    modules = ["multidiff.core.support.failures", "multidiff.core.support.failure_messages"]
    return Program(tmp_path_factory.mktemp("failures"), SOURCE).link(core_modules=modules, is_checked=True)


def get_message(program, *call):
    with pytest.raises(Malformed) as error:
        program.call(*call)
    return str(error.value)


@given(WORDS, WORDS)
def test_message_has_both_values(program, offset, size):
    assert get_message(program, "reject_range", offset, size) == f"offset {offset} exceeds size {size}"


@pytest.mark.parametrize("values", [(0, 0), (0, 1), (-(1 << 63), (1 << 63) - 1)])
def test_message_has_boundary_values(program, values):
    assert get_message(program, "reject_range", *values) == "offset {} exceeds size {}".format(*values)


def test_other_statuses_carry_values(program):
    program.call("reject_version", 1)
    for call, message in [(("reject_version", 9), "version 9 is {unknown}"), (("change_status",), "offset 7 exceeds")]:
        with pytest.raises(core.CoreError, match=message) as error:
            program.call(*call)
        assert error.value.status == core.UNSUPPORTED
    with pytest.raises(OSError, match="cannot map 4096 bytes"):
        program.call("reject_mapping", 4096)


def test_overwritten_values_are_omitted(program):
    assert get_message(program, "fail_after_others", RING_SIZE - 1) == "offset 7 exceeds size 5"
    assert get_message(program, "fail_after_others", RING_SIZE) == "offset ? exceeds size ?"


def test_concurrent_failures_do_not_mix_values(program):
    with ThreadPoolExecutor(4) as pool:
        messages = list(pool.map(lambda offset: get_message(program, "reject_range", offset, -offset), range(100)))
    assert messages == [f"offset {offset} exceeds size {-offset}" for offset in range(100)]


@pytest.mark.parametrize("capacity", [0, 1, 9, 27, 40])
def test_message_is_truncated_to_the_buffer(program, capacity):
    buffer = bytearray(capacity)
    assert buffer[: program.call("format_into", buffer)] == b"offset 12345 exceeds size 6"[:capacity]
