"""Prints a command's messages and progress to stderr."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TextIO, TypeAlias

from ..errors import format_names
from ..parallel import Progress

ProgressBar: TypeAlias = Callable[[str], AbstractContextManager[Progress]]
"""A factory that takes the command's name."""


def print_error(message: str) -> None:
    """Print `message` to stderr. A write error is ignored, so that it does not fail the command."""
    with suppress(OSError):
        print(message, file=sys.stderr)
    flush_or_discard(sys.stderr)


def warn_about_emptied_libraries(libraries: Sequence[str]) -> None:
    """Warn even under -q, because each of `libraries` loads and then fails at its first kernel launch."""
    if libraries:
        print_error(f"left with no device code: {format_names(libraries, len(libraries))}")


def flush_or_discard(stream: TextIO) -> None:
    """Flush `stream`, or discard its buffer. Python would otherwise retry at exit, and print a traceback."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Console:
    def __init__(self, arguments: argparse.Namespace, progress_bar: ProgressBar | None) -> None:
        self._command, self._progress_bar = arguments.command, progress_bar
        self.is_quiet: bool = arguments.quiet
        self.is_verbose: bool = arguments.verbose

    def print_message(self, message: str) -> None:
        if not self.is_quiet:
            print_error(message)

    def track_progress(self) -> AbstractContextManager[Progress | None]:
        if self._progress_bar and not self.is_quiet:
            return self._progress_bar(self._command)
        return nullcontext()
