"""The record by which an update refers to a base archive. It imports nothing, so that `errors` can use it."""

from typing import NamedTuple


class Base(NamedTuple):
    """An archive that an update needs."""

    name: str
    """The base's file name when the update was made. It is informational: bases are matched by `id`."""
    size: int
    id: str
    """The base's `Archive.id`."""
