"""Lists the base archives of an update, and builds the errors for missing or wrong bases."""

import os
import struct
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .base_reference import Base
from .errors import WrongBaseError, escape_text
from .index import Index

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview
Bases: TypeAlias = Source | Iterable[Source] | None
DIGEST = struct.Struct("<qq")


def read_bases(index: Index) -> tuple[Base, ...]:
    rows = index.bases
    columns = zip(rows.name, rows.size, rows.digest_low, rows.digest_high, strict=True)
    return tuple(Base(index.strings[name], size, DIGEST.pack(*digest).hex()) for name, size, *digest in columns)


def list_base_sources(bases: Bases) -> list[Source]:
    if isinstance(bases, str | os.PathLike | bytes | bytearray | memoryview):
        return [bases]
    return list(bases or ())


def describe_bases(bases: Sequence[Base]) -> str:
    return " and ".join(
        f"{escape_text(base.name) or 'an archive'} ({base.size:,} bytes, id {base.id})" for base in bases
    )


def create_missing_bases_error(label: str, missing: Sequence[Base]) -> WrongBaseError:
    noun = "the base" if len(missing) == 1 else "the bases"
    return WrongBaseError(f"{label}: is an update, and needs {noun} {describe_bases(missing)}", missing)


def create_wrong_base_error(label: str, needed: Sequence[Base], given_label: str, given_id: str) -> WrongBaseError:
    if not needed:
        return WrongBaseError(f"{label}: is not an update, so it takes no base")
    return WrongBaseError(f"{label}: needs {describe_bases(needed)}, not {given_label} (id {given_id})", needed)
