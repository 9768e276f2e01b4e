"""Mach-O universal files. Each slice is a complete signed file, so it can be removed but not modified."""

import itertools
import struct
from typing import NamedTuple

from ..errors import require
from ..formats import ar
from ..ranges import Bytes, align_up
from .model import Container, ContainerKind, ContainerMetadata, Entry
from .parts import Part, Payloads

MAGIC = b"\xca\xfe\xba"
"""The fourth byte of the magic selects 32-bit or 64-bit offsets."""
ALIGNMENT = 1
MACHINES = {7: "x86", 0x01000007: "x86_64", 12: "arm", 0x0100000C: "aarch64", 18: "ppc", 0x01000012: "ppc64"}
"""Architecture names by Mach-O CPU type."""
_HEADER = struct.Struct(">4sI")
_ROWS = {MAGIC + b"\xbe": struct.Struct(">IIIII"), MAGIC + b"\xbf": struct.Struct(">IIQQI4x")}
# A Java class file has the same magic, followed by its version, which is at least 45.
_MAX_SLICE_COUNT = 44
_MAX_ALIGNMENT_POWER = 16


class _Slice(NamedTuple):
    cpu: int
    cpu_subtype: int
    position: int
    size: int
    alignment_power: int


def _read_table(header: Bytes) -> tuple[bytes, list[_Slice]]:
    require(len(header) >= _HEADER.size, f"universal file: the header is truncated at {len(header)} bytes")
    magic, count = _HEADER.unpack_from(header)
    require(
        magic in _ROWS and 0 < count <= _MAX_SLICE_COUNT, f"universal file: wrong magic or invalid slice count {count}"
    )
    table = header[_HEADER.size :][: count * _ROWS[magic].size]
    require(len(table) == count * _ROWS[magic].size, f"universal file: the table of {count} slices is truncated")
    slices = [_Slice(*row) for row in _ROWS[magic].iter_unpack(table)]
    require(
        all(file_slice.alignment_power <= _MAX_ALIGNMENT_POWER for file_slice in slices),
        f"universal file: a slice's alignment exceeds 2**{_MAX_ALIGNMENT_POWER}",
    )
    return magic, slices


def parse(data: memoryview, offset: int) -> Container:
    file = data[offset:]
    magic, slices = _read_table(file)
    entries = [
        Entry(
            file_slice.position,
            file_slice.size,
            file_slice.size,
            MACHINES.get(file_slice.cpu),
            _detect_suffix(file[file_slice.position :]),
        )
        for file_slice in slices
    ]
    byte_ranges = sorted(entry.byte_range for entry in entries)
    is_in_bounds = _HEADER.size + len(slices) * _ROWS[magic].size <= byte_ranges[0].start and byte_ranges[
        -1
    ].end <= len(file)
    are_disjoint = all(earlier.end <= later.start for earlier, later in itertools.pairwise(byte_ranges))
    require(
        is_in_bounds and are_disjoint and all(byte_range.size for byte_range in byte_ranges),
        "universal file: slice ranges are empty, overlapping or out of bounds",
    )
    return Container(ContainerKind.UNIVERSAL, offset, byte_ranges[-1].end, byte_ranges[-1].end, entries)


def _detect_suffix(contents: memoryview) -> str:
    return "a" if contents[: len(ar.MAGIC)] == ar.MAGIC else "macho"


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    magic, slices = _read_table(metadata.read(0, min(entry.position for entry in metadata.entries)))
    kept_slices = [(file_slice, payloads[index].data) for index, file_slice in enumerate(slices) if index in payloads]
    table = [_HEADER.pack(magic, len(kept_slices))]
    body: list[Part] = []
    end = _HEADER.size + len(kept_slices) * _ROWS[magic].size
    for file_slice, payload in kept_slices:
        start = align_up(end, 1 << file_slice.alignment_power)
        require(
            start + len(payload) < 1 << 32 or magic.endswith(b"\xbf"),
            f"universal file: the slice at offset {start} overflows 32-bit offsets",
        )
        table.append(_ROWS[magic].pack(*file_slice._replace(position=start, size=len(payload))))
        body += [bytes(start - end), payload]
        end = start + len(payload)
    return [*table, *body]
