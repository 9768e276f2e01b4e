"""Compile errors, with their source locations."""

import linecache
from collections.abc import Iterator
from contextlib import contextmanager


class UnlocatedError(Exception):
    """An error without a source location. A caller that knows the line converts it to a `CompileError`."""


class CompileError(Exception):
    """A program violates the rules of the kernel language, or cannot be linked."""

    def add_location(self, file: str, line: int) -> "CompileError":
        """Return this error with its source line. If it already has one, add the line as a call site."""
        message = f"{self}\n  called at {file}:{line}" if "\n" in str(self) else f"{file}:{line}: {self}"
        return CompileError(f"{message}\n    {linecache.getline(file, line).strip()}")


def make_compile_error(error: Exception, file: str, line: int) -> CompileError:
    """Convert any `error`, including numba's and unexpected ones, to a compile error at `file` and `line`."""
    if not isinstance(error, CompileError | UnlocatedError):
        detail = next((text for text in str(error).splitlines() if text.strip()), "")
        error = UnlocatedError(f"the statement cannot be compiled ({type(error).__name__}: {detail})")
    return CompileError(str(error)).add_location(file, line)


@contextmanager
def locate_errors(file: str, line: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise make_compile_error(error, file, line) from error
