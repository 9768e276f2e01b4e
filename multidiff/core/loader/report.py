"""Writes the loader's messages to stderr: failures, and with MULTIDIFF_DEBUG also what it did."""

from multidiff.core.language import Bytes, Struct, helper, kernel
from multidiff.core.language.primitives import local
from multidiff.core.support.failure_messages import format_failure
from multidiff.core.support.failures import get_status
from multidiff.core.support.text import PATH_MAX, Text, append_text, concatenate_text, get_text_bytes
from multidiff.core.system.process import get_variable, is_true_value, write_to_standard_error
from multidiff.runtime.core import DAMAGED, NO_MEMORY

DEBUG_VARIABLE = "MULTIDIFF_DEBUG"
REINSTALL_REMEDY = "; reinstall its package"
UNPACK_REMEDY = "; restore the original with `multidiff unpack`"
_MEMORY_REMEDY = "; raise the process's memory limit, or run `multidiff cache --warm` first"
NO_STACK_MESSAGE = f"multidiff: a packed library is out of memory, so its GPU code is missing{_MEMORY_REMEDY}\n"


class Reporter(Struct):
    name: Bytes
    is_debugging: bool
    has_logged_failure: bool


@helper
def is_debugging_enabled() -> bool:
    return is_true_value(get_variable(DEBUG_VARIABLE))


@helper
def begin_line(reporter: Reporter, line: Text) -> None:
    concatenate_text(line, "multidiff: ", reporter.name if reporter.name else "a packed file")
    append_text(line, ": ")


@kernel
def log_message(line: Text) -> None:
    line.size = min(line.size, PATH_MAX - 2)
    append_text(line, "\n")
    write_to_standard_error(get_text_bytes(line))


@kernel
def log_failure(reporter: Reporter, failure: int) -> None:
    """Log the cause and the remedy of `failure`, unless it is 0. A library logs only its first failure."""
    if failure and not reporter.has_logged_failure:
        line, status, reporter.has_logged_failure = local(Text), get_status(failure), True
        begin_line(reporter, line)
        append_text(line, "is damaged, so " if status == DAMAGED else "")
        append_text(line, "its GPU code is missing: ")
        line.size += format_failure(failure, line.buffer[line.size : PATH_MAX - 1])
        append_text(
            line, REINSTALL_REMEDY if status == DAMAGED else _MEMORY_REMEDY if status == NO_MEMORY else UNPACK_REMEDY
        )
        log_message(line)
