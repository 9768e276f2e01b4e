"""Runs a command: sets up the standard streams and signal handlers, and maps errors to the exit status."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from .. import system
from ..errors import MultidiffError, attach_error_path, escape_text
from ..options import use_command_line_spelling
from .arguments import parse_arguments
from .console import Console, ProgressBar, flush_or_discard, print_error

_EXIT_FAILURE = 1
_EXIT_BY_SIGNAL = 128
_STDIN, _STDOUT, _STDERR = range(3)
_SIGPIPE = 13


class Program(NamedTuple):
    name: str
    purpose: str
    examples: str
    commands: Mapping[str, str]
    """The module name of each command."""
    progress_bar: ProgressBar | None = None


class _Stdout(io.FileIO):
    def write(self, data: Any, /) -> int:
        with attach_error_path("stdout"):
            return super().write(data)


def run_program(program: Program, argv: list[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return the exit status."""
    _set_up_streams()
    warnings.showwarning = lambda message, *_, **__: print_error(f"multidiff: {message}")
    for signal_number in system.TERMINATION_SIGNALS:
        # Under nohup, SIGHUP stays ignored.
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _raise_on_signal)
    try:
        status = _run_command(program, sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except MultidiffError as error:
        cause, status = str(error), _EXIT_FAILURE
    except MemoryError:
        cause, status = "out of memory; reduce the thread count with -T", _EXIT_FAILURE
    except KeyboardInterrupt:
        cause, status = "interrupted", _EXIT_BY_SIGNAL + signal.SIGINT
    except OSError as error:
        if system.is_broken_pipe(error):
            return _EXIT_BY_SIGNAL + _SIGPIPE
        prefix = f"{escape_text(str(error.filename))}: " if error.filename else ""
        cause, status = f"{prefix}{error.strerror or error}", _EXIT_FAILURE
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)
    print_error(f"multidiff: {cause}")
    return status


def _run_command(program: Program, argv: list[str]) -> int:
    try:
        command, arguments = parse_arguments(argv, program.name, program.purpose, program.examples, program.commands)
    except SystemExit as termination:
        return int(termination.code or 0)
    with use_command_line_spelling():
        return command.run(arguments, Console(arguments, program.progress_bar)) or 0


def _set_up_streams() -> None:
    """Reopen each closed standard descriptor. The next opened file would otherwise reuse it and receive messages."""
    # stdout is opened read-only, so that a write to a closed stdout fails instead of losing data.
    for descriptor, access in ((_STDIN, os.O_RDONLY), (_STDOUT, os.O_RDONLY), (_STDERR, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, access), True)
    sys.stderr = sys.stderr or open(_STDERR, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    # A Windows console takes text instead of bytes, which only Python's default stream handles.
    if sys.stdout is sys.__stdout__ and not (system.IS_WINDOWS and sys.stdout and sys.stdout.isatty()):
        stdout = io.BufferedWriter(_Stdout(_STDOUT, "w", closefd=False))
        sys.stdout = io.TextIOWrapper(stdout, sys.stderr.encoding, "backslashreplace", line_buffering=stdout.isatty())


def _raise_on_signal(signal_number: int, _: object) -> None:
    # A second signal, such as a SIGHUP that the shell forwards, must not interrupt the cleanup.
    for termination in set(system.TERMINATION_SIGNALS) - {signal.SIGINT}:
        signal.signal(termination, signal.SIG_IGN)
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(_EXIT_BY_SIGNAL + signal_number)
