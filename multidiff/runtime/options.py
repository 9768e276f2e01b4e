"""Formats an option's name in messages: as a keyword argument for Python callers, or as a command-line option."""

from collections.abc import Iterator
from contextlib import contextmanager

# Process-wide, because worker threads format messages too and do not inherit context variables.
_is_command_line = False


def format_option(parameter: str, value: bool | str | None = None) -> str:
    """Return `allow_missing=True` or `--allow-missing` for the `parameter` "allow_missing" and the `value` True.

    Call it when the message is built, not at import time. Without `value`, Python's spelling ends in `=`.
    """
    if not _is_command_line:
        return f"{parameter}={'' if value is None else repr(value)}"
    if parameter == "effort" and value:
        return f"--{value}"
    option = f"--{parameter.replace('_', '-')}"
    return f"{option} {value}" if isinstance(value, str) else option


@contextmanager
def use_command_line_spelling() -> Iterator[None]:
    """Make `format_option` return command-line options while a command runs."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous
