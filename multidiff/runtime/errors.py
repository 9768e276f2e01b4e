"""The library's exceptions, and helpers that format names and OS errors for messages."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .base_reference import Base

EDITED_AFTER_PACKING = (
    "its host code was modified after packing, such as by strip or patchelf, so the original cannot be restored"
)
HOST_LIBRARY_MISSING = "a store holds only device code, and the library with the host code is not at its relative path"


class MultidiffError(Exception):
    """The base class of every error that the library raises intentionally."""


class InputError(MultidiffError):
    """An input cannot be read, changed while it was read, or exceeds a limit."""


class OutputError(MultidiffError):
    """An output exists already or cannot be written."""


class SelectionError(MultidiffError):
    """The requested names and targets match no member or too many, or leave a family without code."""


class NotAnArchiveError(MultidiffError):
    """The file is not a multidiff archive."""


class NewerArchiveError(MultidiffError):
    """The archive is valid, but needs a newer multidiff."""


class DamagedArchiveError(MultidiffError):
    """The archive is damaged. `members` names the unreadable members, if they are known."""

    def __init__(self, message: str, members: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.members = tuple(members)


class WrongBaseError(MultidiffError):
    """A base of an update is missing, or another archive was passed as one. `needed` lists the required bases."""

    def __init__(self, message: str, needed: Sequence[Base] = ()) -> None:
        super().__init__(message)
        self.needed = tuple(needed)


class Malformed(Exception):
    """Data violates its format. This is internal: the caller that knows the file raises a public error instead."""


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Malformed(cause)


def escape_text(text: str | os.PathLike[str]) -> str:
    """Escape control characters and undecodable bytes, so that a name cannot send commands to a terminal."""
    return "".join(char if char.isprintable() else _escape_character(char) for char in os.fspath(text))


def _escape_character(char: str) -> str:
    is_undecodable_byte = 0xDC80 <= ord(char) <= 0xDCFF
    return f"\\x{ord(char) & 0xFF:02x}" if is_undecodable_byte else char.encode("unicode_escape").decode()


def format_names(names: Sequence[str], max_count: int = 20) -> str:
    listed_names = ", ".join(escape_text(name) for name in names[:max_count])
    return listed_names if len(names) <= max_count else f"{listed_names} and {len(names) - max_count} more"


@contextmanager
def attach_error_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Attach `path` to OS errors that have no file name, as those from calls on a descriptor do."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


@contextmanager
def convert_os_errors(error_type: type[MultidiffError], path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error_type(f"{escape_text(path)}: {error.strerror or error}") from error
