"""LLVM's OffloadBinary format. Consecutive binaries in a section form one container."""

import itertools
import struct
from collections.abc import Iterator

from ..errors import Malformed, require
from ..limits import MAX_CONTAINER_ENTRIES
from ..ranges import Bytes, align_up
from .model import Container, ContainerKind, ContainerMetadata, Entry
from .parts import Part, Payloads

MAGIC = b"\x10\xff\x10\xad"
ALIGNMENT = 8
_HEADER = struct.Struct("<4sIQQQ")
_ENTRY = struct.Struct("<HHIQQQQ")
_IMAGE_FIELDS_OFFSET = 24
_SUFFIXES = {1: "o", 2: "bc", 3: "cubin", 4: "fatbin", 5: "ptx", 6: "spv"}
_MAX_STRING_COUNT = 256


def _read_header(data: Bytes) -> tuple[int, int, range]:
    """Return the version, the total size and the offsets of the entry records."""
    require(len(data) >= _HEADER.size, f"offload binary: the header is truncated at {len(data)} bytes")
    magic, version, size, table, count = _HEADER.unpack_from(data)
    require(magic == MAGIC and version in (1, 2), f"offload binary: wrong magic or unsupported version {version}")
    count = 1 if version == 1 else count
    is_in_bounds = (
        count <= MAX_CONTAINER_ENTRIES and _HEADER.size <= table <= min(size, len(data)) - count * _ENTRY.size
    )
    require(is_in_bounds, f"offload binary: {count} entries at offset {table} are out of bounds")
    return version, size, range(table, table + count * _ENTRY.size, _ENTRY.size)


def _read_string(data: memoryview, position: int) -> str:
    return bytes(data[position : position + 256]).partition(b"\0")[0].decode(errors="replace")


def _read_entries(binary: memoryview, start: int) -> Iterator[Entry]:
    version, _, records = _read_header(binary)
    pair_size = 16 if version == 1 else 24
    for record in records:
        kind, _, _, strings, count, image, size = _ENTRY.unpack_from(binary, record)
        strings_end = strings + count * pair_size
        require(
            count <= _MAX_STRING_COUNT and strings_end <= len(binary),
            f"offload binary: {count} strings at offset {strings} are out of bounds",
        )
        pairs = (
            struct.unpack_from("<QQ", binary, pair_offset) for pair_offset in range(strings, strings_end, pair_size)
        )
        target = {_read_string(binary, key): _read_string(binary, value) for key, value in pairs}.get("arch")
        if size:
            require(
                max(records.stop, strings_end) <= image <= len(binary) - size,
                f"offload binary: image at offset {image} is out of bounds",
            )
            if target and _SUFFIXES.get(kind) == "ptx":
                target = target.replace("sm_", "compute_")
            target = target if target and target != "generic" else None
            yield Entry(start + image, size, size, target, _SUFFIXES.get(kind, "bin"))


def parse(data: memoryview, offset: int) -> Container:
    entries: list[Entry] = []
    size = group = 0
    seen: set[tuple[str | None, str]] = set()
    while data[offset + size :][: len(MAGIC)] == MAGIC:
        try:
            remaining = data[offset + size :]
            binary_size = _read_header(remaining)[1]
            require(
                binary_size <= len(remaining), f"offload binary: truncated at {len(remaining)} of {binary_size} bytes"
            )
            binary_entries = list(_read_entries(remaining[:binary_size], size))
            is_ordered = all(
                first.byte_range.end <= second.position for first, second in itertools.pairwise(binary_entries)
            )
            require(
                binary_entries and is_ordered,
                f"offload binary at offset {offset + size}: images are missing or unordered",
            )
        except Malformed:
            break
        for entry in binary_entries:
            # A repeated target starts the next translation unit.
            if (entry.target, entry.suffix) in seen:
                group, seen = group + 1, set()
            seen.add((entry.target, entry.suffix))
            entries.append(entry._replace(group=group))
        size += binary_size
    require(entries, f"no offload binary at offset {offset}")
    return Container(ContainerKind.OFFLOAD_BINARIES, offset, size, size, entries)


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    binaries: list[Part] = []
    start = entry_index = 0
    while entry_index < len(metadata.entries):
        header = bytearray(metadata.read(start, metadata.entries[entry_index].position))
        version, size, records = _read_header(header)
        kept_records: list[bytearray] = []
        images: list[Part] = []
        end = len(header)
        for position in records:
            record = header[position : position + _ENTRY.size]
            if _ENTRY.unpack(record)[-1]:
                entry_index += 1
                if entry_index - 1 not in payloads:
                    continue
                image = payloads[entry_index - 1].data
                struct.pack_into("<QQ", record, _IMAGE_FIELDS_OFFSET, end, len(image))
                images += [image, bytes(-len(image) % ALIGNMENT)]
                end += align_up(len(image), ALIGNMENT)
            kept_records.append(record)
        require(
            entry_index and metadata.entries[min(entry_index, len(metadata.entries)) - 1].position > start,
            f"offload binary at offset {start} has no images",
        )
        if images:
            header[records.start : records.stop] = b"".join(kept_records).ljust(len(records) * _ENTRY.size, b"\0")
            count = _ENTRY.size if version == 1 else len(kept_records)
            _HEADER.pack_into(header, 0, MAGIC, version, end, records.start, count)
            binaries += [bytes(header), *images]
        start += size
    return binaries
