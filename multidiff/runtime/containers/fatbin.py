"""NVIDIA fatbins."""

import struct
from collections.abc import Iterator, Sequence
from typing import cast

from ..errors import require
from ..limits import MAX_CONTAINER_ENTRIES, MAX_UNPACKED_SIZE
from ..ranges import Bytes, align_up
from . import concatenated
from .model import Compression, Container, ContainerKind, ContainerMetadata, Entry, Slot
from .parts import Part, Payload, Payloads, sum_part_sizes

MAGIC = struct.pack("<I", 0xBA55ED50)
ALIGNMENT = 8
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<HHIQI8xI8xQ8xQ")
_SIZES = struct.Struct("<QI")
_SIZES_OFFSET = 8
_FLAGS, _FLAGS_OFFSET = struct.Struct("<Q"), 40
_DECOMPRESSED_SIZE_FIELD = slice(56, 64)
EMPTY = _HEADER.pack(MAGIC, 1, _HEADER.size, 0)
_KINDS = {1: ("compute", "ptx"), 2: ("sm", "cubin"), 8: ("lto", "ltoir")}
_LZ4, _ZSTD, _SCRAMBLED, _SUFFIX_A, _SUFFIX_F = 0x2000, 0x8000, 0x10000, 0x100000, 0x200000


def parse(data: memoryview, offset: int) -> Container:
    require(offset + _HEADER.size <= len(data), f"fatbin: the header at offset {offset} is truncated")
    _, version, header_size, body_size = _HEADER.unpack_from(data, offset)
    size = header_size + body_size
    require(
        version == 1 and header_size == _HEADER.size,
        f"fatbin: unsupported version {version} or header size {header_size}",
    )
    require(size <= len(data) - offset, f"fatbin: truncated at {len(data) - offset} of {size} bytes")
    entries: list[Entry] = []
    position = header_size
    while position < size:
        require(
            position + _ENTRY.size <= size and len(entries) < MAX_CONTAINER_ENTRIES,
            f"fatbin: entry {len(entries)} is truncated or exceeds the entry limit",
        )
        kind, _, entry_header, padded_payload_size, compressed_size, _, flags, decompressed_size = _ENTRY.unpack_from(
            data, offset + position
        )
        position += entry_header
        require(
            entry_header >= _ENTRY.size and 0 < padded_payload_size <= size - position,
            f"fatbin: entry at offset {position} is out of bounds",
        )
        compression = Compression.ZSTD if flags & _ZSTD else Compression.LZ4 if flags & _LZ4 else Compression.NONE
        can_decompress = (
            compression
            and not flags & _SCRAMBLED
            and 0 < compressed_size <= padded_payload_size
            and 0 < decompressed_size <= MAX_UNPACKED_SIZE
        )
        header = data[offset + position - entry_header : offset + position]
        if kind == concatenated.KIND:
            inner = concatenated.parse_inner_entries(header, decompressed_size) if can_decompress else []
            slot_entries = [
                Entry(
                    position,
                    compressed_size,
                    inner_entry.byte_range.size,
                    *_get_target_and_suffix(inner_entry.header),
                    compression,
                )
                for inner_entry in inner
            ]
            # An unrecognised layout gets no target, so it is always kept and never decompressed.
            entries += slot_entries or [Entry(position, padded_payload_size, padded_payload_size, None, "bin")]
        elif can_decompress:
            entries.append(
                Entry(position, compressed_size, decompressed_size, *_get_target_and_suffix(header), compression)
            )
        else:
            target, suffix = _get_target_and_suffix(header)
            entries.append(
                Entry(
                    position,
                    padded_payload_size,
                    padded_payload_size,
                    target,
                    "bin" if compression and kind != 8 else suffix,
                )
            )
        position += padded_payload_size
    return Container(ContainerKind.FATBIN, offset, size, size, entries)


def _get_target_and_suffix(entry_header: Bytes) -> tuple[str, str]:
    """Return the entry's target and its file name suffix."""
    kind, *_, capability, flags, _ = _ENTRY.unpack_from(entry_header)
    target_prefix, suffix = _KINDS.get(kind, ("sm", "bin"))
    return f"{target_prefix}_{capability}{'a' if flags & _SUFFIX_A else 'f' if flags & _SUFFIX_F else ''}", suffix


def read_padded_size(entry_header: Bytes) -> int:
    return int(_SIZES.unpack_from(entry_header, _SIZES_OFFSET)[0])


def read_slot_headers(metadata: ContainerMetadata) -> Iterator[tuple[Slot, bytes, bytes]]:
    """Yield each slot with the header before it and the padding after it."""
    start = _HEADER.size
    for slot in metadata.container.slots:
        header = metadata.read(start, slot.byte_range.start)
        require(len(header) >= _ENTRY.size, f"fatbin: the entry header at offset {start} is truncated")
        start = slot.byte_range.start + read_padded_size(header)
        yield slot, header, metadata.read(slot.byte_range.end, start)


def build_standalone_headers(slot: Slot, header: bytes) -> list[bytes]:
    """Return the header that each entry of `slot` would have if it were compressed separately."""
    if not slot.is_shared:
        return [header]
    inner = concatenated.parse_inner_headers(header)
    require(
        len(inner) == len(slot.entry_indexes),
        f"fatbin: {len(inner)} inner headers for {len(slot.entry_indexes)} entries",
    )
    codec = _FLAGS.unpack_from(header, _FLAGS_OFFSET)[0] & (_LZ4 | _ZSTD)
    return [_build_compressed_header(inner_entry.header, codec, inner_entry.byte_range.size) for inner_entry in inner]


def _build_compressed_header(plain_header: bytes, codec: int, size: int) -> bytes:
    header = bytearray(plain_header)
    _FLAGS.pack_into(header, _FLAGS_OFFSET, _FLAGS.unpack_from(header, _FLAGS_OFFSET)[0] | codec)
    header[_DECOMPRESSED_SIZE_FIELD] = size.to_bytes(8, "little")
    return bytes(header)


def rebuild(metadata: ContainerMetadata, payloads: Payloads, strong: bool) -> list[Part]:
    """Rebuild a fatbin. A shared slot's `payloads` are either all decompressed, or each is the whole stored slot."""
    parts: list[Part] = []
    for slot, header, padding in read_slot_headers(metadata):
        kept_indexes = [index for index in slot.entry_indexes if index in payloads]
        if not kept_indexes:
            continue
        payload = payloads[kept_indexes[0]]
        if slot.is_shared and payload.is_decompressed:
            header = _build_subset_header(slot, header, [index - slot.entry_indexes.start for index in kept_indexes])
            payload = Payload(b"".join(cast(bytes, payloads[index].data) for index in kept_indexes), True)
        stored, patched_header = payload.get_stored_data(slot.compression, strong), bytearray(header)
        if payload.is_decompressed:
            padding = bytes(align_up(len(stored), ALIGNMENT) - len(stored))
            _SIZES.pack_into(patched_header, _SIZES_OFFSET, len(stored) + len(padding), len(stored))
        parts += [bytes(patched_header), stored, padding]
    return [_HEADER.pack(MAGIC, 1, _HEADER.size, sum_part_sizes(parts)), *parts]


def _build_subset_header(slot: Slot, header: bytes, kept_indexes: Sequence[int]) -> bytes:
    """Build the header for `kept_indexes` of a shared slot. nvcc never concatenates fewer than two entries."""
    standalone_headers = build_standalone_headers(slot, header)
    if len(kept_indexes) == 1:
        return standalone_headers[kept_indexes[0]]
    return _build_compressed_header(
        concatenated.build_subset_header(header, kept_indexes),
        0,
        sum(slot.code_ranges[index].size for index in kept_indexes),
    )
