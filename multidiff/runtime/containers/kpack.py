"""ROCm's kpack files: code objects, plain or in a zstd frame each, and a MessagePack table that ends the file.

The table gives, for each binary and architecture, the ordinal of a code object. Entries are numbered by ordinal.
"""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..errors import require
from ..formats import msgpack
from ..limits import MAX_CONTAINER_ENTRIES, MAX_UNPACKED_SIZE, MIB
from ..ranges import Bytes, Range
from .model import Compression, Container, ContainerKind, ContainerMetadata, Entry, detect_suffix
from .parts import Part, Payloads, sum_part_sizes

MAGIC = b"KPAK"
ALIGNMENT = 64
_HEADER = struct.Struct("<4sIQ")
_LENGTH = struct.Struct("<I")
_PLAIN, _FRAMED = "none", "zstd-per-kernel"
_MAX_TABLE_SIZE = 64 * MIB
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def _read_table_position(header: Bytes) -> int:
    require(len(header) >= _HEADER.size, f"kpack: the header is truncated at {len(header)} bytes")
    _, version, position = _HEADER.unpack_from(header)
    require(
        version == 1 and position >= _HEADER.size, f"kpack: unsupported version {version} or table offset {position}"
    )
    return position


def _get_field(mapping: Any, key: str, expected_type: type) -> Any:
    require(
        isinstance(mapping, dict) and isinstance(mapping.get(key), expected_type),
        f"kpack: table field {key!r} is missing or invalid",
    )
    return mapping[key]


def _read_table(data: Bytes) -> dict[str, Any]:
    require(len(data) <= _MAX_TABLE_SIZE, f"kpack: table size {len(data)} exceeds {_MAX_TABLE_SIZE}")
    table = msgpack.unpack(data)
    scheme = _get_field(table, "compression_scheme", str)
    require(scheme in (_PLAIN, _FRAMED), f"kpack: unsupported compression_scheme {scheme!r}")
    for binary in _get_field(table, "toc", dict):
        for architecture, kernel in _get_field(table["toc"], binary, dict).items():
            require(isinstance(architecture, str), f"kpack: architecture {architecture!r} is not a string")
            _get_field(kernel, "ordinal", int)
    return table


def _list_plain_ranges(table: dict[str, Any]) -> list[Range]:
    return [
        Range(_get_field(blob, "offset", int), _get_field(blob, "size", int))
        for blob in _get_field(table, "blobs", list)
    ]


def _list_frame_ranges(body: memoryview, table: dict[str, Any]) -> Iterator[Range]:
    def read_length(position: int) -> int:
        require(position + _LENGTH.size <= len(body), f"kpack: the frame length at offset {position} is truncated")
        return _LENGTH.unpack_from(body, position)[0]

    end = _get_field(table, "zstd_offset", int) + _LENGTH.size
    for _ in range(min(read_length(end - _LENGTH.size), MAX_CONTAINER_ENTRIES + 1)):
        byte_range = Range(end + _LENGTH.size, read_length(end))
        yield byte_range
        end = byte_range.end


def _read_content_size(frame: memoryview) -> int:
    """Return the content size that the header of the zstd `frame` declares, or 0."""
    if len(frame) < 5 or frame[:4] != _ZSTD_MAGIC:
        return 0
    size_flag, is_single_segment, dictionary_flag = frame[4] >> 6, (frame[4] >> 5) & 1, frame[4] & 3
    start = 6 - is_single_segment + (0, 1, 2, 4)[dictionary_flag]
    width = (is_single_segment, 2, 4, 8)[size_flag]
    return int.from_bytes(frame[start : start + width], "little") + (256 if width == 2 else 0)


def parse(data: memoryview, offset: int) -> Container:
    file = data[offset:]
    body = file[: _read_table_position(file)]
    table = _read_table(file[len(body) :])
    is_framed = table["compression_scheme"] == _FRAMED
    byte_ranges = list(_list_frame_ranges(body, table)) if is_framed else _list_plain_ranges(table)
    require(
        0 < len(byte_ranges) <= MAX_CONTAINER_ENTRIES,
        f"kpack: code object count {len(byte_ranges)} is not in 1 to {MAX_CONTAINER_ENTRIES}",
    )
    bounds = [Range(0, _HEADER.size), *byte_ranges, Range(len(body), 1)]
    require(
        all(first.size and first.end <= second.start for first, second in itertools.pairwise(bounds)),
        "kpack: code object ranges are empty, unordered or out of bounds",
    )
    references = defaultdict(list)
    for group, kernels in enumerate(table["toc"].values()):
        for architecture, kernel in kernels.items():
            require(kernel["ordinal"] < len(byte_ranges), f"kpack: ordinal {kernel['ordinal']} is out of range")
            references[kernel["ordinal"]].append((group, architecture, kernel.get("original_size")))
    entries = []
    for ordinal, byte_range in enumerate(byte_ranges):
        # Code that several rows of the table refer to, or none, gets no target and is therefore always kept.
        group, architecture, declared_size = references[ordinal][0] if len(references[ordinal]) == 1 else (0, "", None)
        target = architecture if architecture.isprintable() and architecture else None
        payload = body[byte_range.start : byte_range.end]
        size = is_framed and (_read_content_size(payload) or declared_size)
        if isinstance(size, int) and 0 < size <= MAX_UNPACKED_SIZE:
            entries.append(Entry(*byte_range, size, target, "hsaco", Compression.ZSTD, group))
        else:
            entries.append(Entry(*byte_range, byte_range.size, target, detect_suffix(payload), group=group))
    return Container(ContainerKind.KPACK, offset, len(file), len(file), entries)


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    header = bytearray(metadata.read(0, metadata.entries[0].position))
    table = _read_table(metadata.read(_read_table_position(header), metadata.size))
    kept_ordinals = sorted(payloads)
    objects = [payloads[ordinal].get_stored_data(Compression.ZSTD, strong) for ordinal in kept_ordinals]
    body: list[Part]
    if table["compression_scheme"] == _FRAMED:
        del header[_get_field(table, "zstd_offset", int) :]
        require(len(header) >= _HEADER.size, f"kpack: zstd_offset {len(header)} is inside the header")
        require(
            all(len(frame) < 1 << 32 for frame in objects), "kpack: a frame's size overflows its 32-bit length field"
        )
        body = [
            _LENGTH.pack(len(kept_ordinals)),
            *(part for frame in objects for part in (_LENGTH.pack(len(frame)), frame)),
        ]
        table["zstd_size"] = sum_part_sizes(body)
    else:
        require(
            len(_list_plain_ranges(table)) == len(metadata.entries),
            f"kpack: the table does not list {len(metadata.entries)} blobs",
        )
        body, starts = objects, itertools.accumulate(map(len, objects), initial=len(header))
        rows = zip(kept_ordinals, objects, starts, strict=False)
        table["blobs"] = [
            table["blobs"][ordinal] | {"offset": start, "size": len(code)} for ordinal, code, start in rows
        ]
    _filter_table(table, {old: new for new, old in enumerate(kept_ordinals)})
    _HEADER.pack_into(header, 0, MAGIC, 1, len(header) + sum_part_sizes(body))
    return [bytes(header), *body, msgpack.pack(table)]


def _filter_table(table: dict[str, Any], new_ordinals: dict[int, int]) -> None:
    old_architectures = {architecture for kernels in table["toc"].values() for architecture in kernels}
    contents: dict[Any, dict[str, Any]] = defaultdict(dict)
    for binary, kernels in table["toc"].items():
        for architecture, kernel in kernels.items():
            if kernel["ordinal"] in new_ordinals:
                contents[binary][architecture] = kernel | {"ordinal": new_ordinals[kernel["ordinal"]]}
    table["toc"] = contents
    # ROCm selects a file by this list, whose targets may omit the features that the table's rows have.
    remaining_processors = {name.partition(":")[0] for kernels in contents.values() for name in kernels}
    removed_processors = {name.partition(":")[0] for name in old_architectures} - remaining_processors
    if isinstance(table.get("gfx_arches"), list):
        table["gfx_arches"] = [
            name for name in table["gfx_arches"] if str(name).partition(":")[0] not in removed_processors
        ]
