"""The inputs and outputs of rebuilding a container."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, cast

from .compression import compress
from .model import Compression


class PendingPayload:
    """A payload that is not decoded yet. Layout needs only its size, and records its offsets in `positions`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.positions: list[int] = []

    def __len__(self) -> int:
        return self._size


Part: TypeAlias = bytes | PendingPayload


class Payload(NamedTuple):
    data: Part
    is_decompressed: bool
    """Whether the entry is compressed but `data` is not. Such data is never pending."""

    def get_stored_data(self, compression: Compression, strong: bool) -> Part:
        return compress(compression, cast(bytes, self.data), strong) if self.is_decompressed else self.data


Payloads: TypeAlias = Mapping[int, Payload]
"""The payloads of the entries to keep, by their index in the container."""


def sum_part_sizes(parts: Iterable[Part]) -> int:
    return sum(map(len, parts))
