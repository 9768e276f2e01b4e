"""Clang offload bundles in their binary form."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import require
from ..limits import MAX_CONTAINER_ENTRIES, MIB
from ..ranges import Bytes, align_up
from ..targets.names import parse_offload_target
from .model import Container, ContainerKind, ContainerMetadata, Entry, detect_suffix
from .parts import Part, Payloads

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
ALIGNMENT = 4096
MAX_TABLE_SIZE = 4 * MIB
_ROW = struct.Struct("<QQQ")
EMPTY = MAGIC + bytes(8)
PLACEHOLDER = bytes(len(EMPTY))
"""Replaces a bundle in a packed file. HIP skips zeros, whereas an empty bundle makes HIP 5 abort."""
_TABLE_START = len(EMPTY)


class BundleRow(NamedTuple):
    position: int
    size: int
    entry_id: bytes


def read_rows(table: Bytes) -> Iterator[BundleRow]:
    require(len(table) >= _TABLE_START and table[: len(MAGIC)] == MAGIC, "bundle: the magic is missing")
    count, position = int.from_bytes(table[len(MAGIC) : _TABLE_START], "little"), _TABLE_START
    require(count <= MAX_CONTAINER_ENTRIES, f"bundle: entry count {count} exceeds {MAX_CONTAINER_ENTRIES}")
    for _ in range(count):
        require(position + _ROW.size <= len(table), f"bundle: the entry table is truncated at offset {len(table)}")
        offset, size, id_size = _ROW.unpack_from(table, position)
        position += _ROW.size + id_size
        require(position <= len(table), f"bundle: the entry table is truncated at offset {len(table)}")
        yield BundleRow(offset, size, bytes(table[position - id_size : position]))


def _compute_table_size(rows: list[BundleRow]) -> int:
    return _TABLE_START + sum(_ROW.size + len(row.entry_id) for row in rows)


def parse_table(prefix: memoryview, available_size: int) -> tuple[list[Entry], int]:
    """Return a bundle's entries and size, given a `prefix` of it. Empty entries count as container metadata."""
    rows = list(read_rows(prefix[:MAX_TABLE_SIZE]))
    table_size, entries = _compute_table_size(rows), []
    for position, size, entry_id in rows:
        if size:
            require(
                table_size <= position <= available_size - size, f"bundle: entry at offset {position} is out of bounds"
            )
            target = parse_offload_target(entry_id.partition(b"\0")[0].decode(errors="replace"))
            entries.append(Entry(position, size, size, target, detect_suffix(prefix[position:][:size])))
    return entries, max([table_size, *(entry.byte_range.end for entry in entries)])


def parse(data: memoryview, offset: int) -> Container:
    entries, size = parse_table(data[offset:], len(data) - offset)
    return Container(ContainerKind.BUNDLE, offset, size, size, entries)


def infer_alignment(entries: Iterable[Entry]) -> int:
    """Infer the bundle's alignment, which is not recorded, from the positions of `entries`."""
    return min([ALIGNMENT, *(entry.position & -entry.position or ALIGNMENT for entry in entries)])


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    rows, entry_indexes = [], iter(range(len(metadata.entries)))
    for row in read_rows(metadata.read(0, MAX_TABLE_SIZE)):
        entry_index = next(entry_indexes, None) if row.size else None
        if not row.size or entry_index in payloads:
            rows.append((row, b"" if entry_index is None else payloads[entry_index].data))
    alignment = infer_alignment(metadata.entries)
    end = _compute_table_size([row for row, _ in rows])
    table = [MAGIC, struct.pack("<Q", len(rows))]
    body: list[Part] = []
    new_positions: dict[tuple[int, int], int] = {}
    for row, payload in rows:
        if row[:2] not in new_positions:
            new_positions[row[:2]] = start = align_up(end, alignment) if payload or (payloads and not body) else end
            body += [bytes(start - end), payload]
            end = start + len(payload)
        table += [_ROW.pack(new_positions[row[:2]], len(payload), len(row.entry_id)), row.entry_id]
    return [*table, *body]
