"""The data model that all container formats share. The enum values are part of the archive format."""

import bisect
import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..errors import require
from ..ranges import Bytes, Range, find_uncovered_ranges


class ContainerKind(IntEnum):
    BUNDLE = 0
    COMPRESSED_BUNDLE = 1
    BUNDLE_SECTION = 2
    """One entry without metadata. If it is pinned, it is a bare code object among other data."""
    OFFLOAD_BINARIES = 3
    FATBIN = 4
    KPACK = 5
    UNIVERSAL = 6


class Pinning(IntEnum):
    """Which changes a container forbids, because not all references to it are known."""

    NONE = 0
    START = 1
    """The container may shrink in place, but not grow or move."""
    WHOLE = 2
    """A reference points inside the container, so it is never thinned."""


class Compression(IntEnum):
    """How the vendor compressed an entry."""

    NONE = 0
    ZSTD = 1
    ZLIB = 2
    LZ4 = 3


class Predictor(IntEnum):
    """The compressor whose choices a recipe starts from. It is the recipe's first byte."""

    ZSTD_5 = 0
    ZSTD_19 = 1
    ZSTD_3 = 2
    ZSTD_3_DISTANT = 3
    OLDER_ZSTD_3 = 4
    OLDER_ZSTD_3_DISTANT = 5
    LZ4_CHAINS = 6
    LZ4_TABLES = 7
    OLDEST_ZSTD_3 = 8
    OLDEST_ZSTD_3_DISTANT = 9


class Entry(NamedTuple):
    """The location, size and target of one code object in a container."""

    position: int
    """The offset from the start of the container, or in a compressed bundle from the start of the inner bundle."""
    stored_size: int
    size: int
    target: str | None
    suffix: str
    compression: Compression = Compression.NONE
    group: int = 0
    """Distinguishes the families within one container."""

    @property
    def byte_range(self) -> Range:
        return Range(self.position, self.stored_size)


class Slot(NamedTuple):
    """The stored bytes of one entry, or of several that `nvcc --concat` compressed together, back to back."""

    entry_indexes: range
    """The indexes of the slot's entries in the container. Each of them has the slot's byte range."""
    byte_range: Range
    compression: Compression
    code_ranges: Sequence[Range]
    """The range of each entry's code after decompression."""

    @property
    def size(self) -> int:
        return self.code_ranges[-1].end

    @property
    def is_shared(self) -> bool:
        return len(self.entry_indexes) > 1


class Container(NamedTuple):
    kind: ContainerKind
    offset: int
    size: int
    inner_size: int
    """The size of the data that the entries index. It equals `size`, except in a compressed bundle."""
    entries: Sequence[Entry]
    image: int = 0
    """The offset of the object file that holds the container."""
    pinned: Pinning = Pinning.NONE

    @property
    def byte_range(self) -> Range:
        return Range(self.offset, self.size)

    @property
    def metadata_ranges(self) -> list[Range]:
        """The ranges of the container metadata: all bytes outside the payloads, such as headers and padding."""
        return find_uncovered_ranges((entry.byte_range for entry in self.entries), self.inner_size)

    @property
    def slots(self) -> list[Slot]:
        slots: list[Slot] = []
        for index, entry in enumerate(self.entries):
            first_index, contents = index, [Range(0, entry.size)]
            if slots and entry.compression and entry.position == slots[-1].byte_range.start:
                previous_slot = slots.pop()
                first_index, contents = (
                    previous_slot.entry_indexes.start,
                    [*previous_slot.code_ranges, Range(previous_slot.size, entry.size)],
                )
            slots.append(Slot(range(first_index, index + 1), entry.byte_range, entry.compression, contents))
        return slots

    @property
    def entry_stored_sizes(self) -> list[int]:
        """The file bytes attributed to each entry. Entries that are compressed together divide them by size."""
        if self.kind != ContainerKind.COMPRESSED_BUNDLE:
            return [
                slot.byte_range.size * entry_range.size // (slot.size or 1)
                for slot in self.slots
                for entry_range in slot.code_ranges
            ]
        total = sum(entry.size for entry in self.entries)
        return [self.size * entry.size // total for entry in self.entries]

    def read_slot(self, slot: Slot, file: memoryview) -> memoryview:
        """Return the bytes of `slot` in `file`. Invalid for a compressed bundle, whose slots are compressed."""
        return file[self.offset + slot.byte_range.start :][: slot.byte_range.size]

    def get_family_key(self, entry: Entry) -> tuple[int, int]:
        """Return a key shared by the entries of one family in a file. An object's sections form one bundle."""
        is_part_of_bundle = self.kind == ContainerKind.BUNDLE_SECTION and not self.pinned
        return (self.image if is_part_of_bundle else self.offset, entry.group)


class ContainerMetadata:
    """A container's metadata, stored without the payloads but addressed by offsets in the full container."""

    def __init__(self, container: Container, data: bytes) -> None:
        self.container, self.entries, self.size = container, container.entries, container.inner_size
        self._data, self._gaps = data, container.metadata_ranges
        self._gap_offsets = list(itertools.accumulate((gap.size for gap in self._gaps), initial=0))
        require(
            self._gap_offsets[-1] <= len(data),
            f"container metadata is truncated at {len(data)} of {self._gap_offsets[-1]} bytes",
        )
        self.trailer = data[self._gap_offsets[-1] :]
        """The bytes stored after the metadata, such as the header of a compressed bundle."""

    @classmethod
    def from_container(cls, container: Container, data: Bytes) -> "ContainerMetadata":
        """Extract the metadata from `data`, the bytes that the container's entries index."""
        return cls(container, b"".join(data[gap.start : gap.end] for gap in container.metadata_ranges))

    def read(self, start: int, end: int) -> bytes:
        """Return the metadata bytes in `[start, end)`, without the payloads."""
        return self._data[self._count_bytes_before(start) : self._count_bytes_before(end)]

    def _count_bytes_before(self, position: int) -> int:
        gap_index = bisect.bisect_left(self._gaps, (position,)) - 1
        return (
            self._gap_offsets[gap_index] + min(position - self._gaps[gap_index].start, self._gaps[gap_index].size)
            if gap_index >= 0
            else 0
        )


def detect_suffix(payload: memoryview) -> str:
    prefix = bytes(payload[:20])
    if prefix.startswith(b"\x7fELF"):
        return {b"\xe0\0": "hsaco", b"\xbe\0": "cubin"}.get(prefix[18:], "o")
    return {b"BC\xc0\xde": "bc", b"\x03\x02\x23\x07": "spv"}.get(prefix[:4], "bin")
