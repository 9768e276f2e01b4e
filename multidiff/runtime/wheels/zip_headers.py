"""Generates everything in a zip file except its members' data, as Python's `zipfile` lays it out.

The output is part of the archive format and must never change, whereas that of `zipfile` differs between versions.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

DEFAULT_LEVEL = 6
NO_ZIP64, ZIP64_FIELD_ONLY, ZIP64_SIZES = range(3)
"""Whether a local header has a ZIP64 field, and whether its 32-bit sizes are then set to all ones."""

_STORED, _DEFLATED = 0, 8
_DESCRIPTOR_FLAG, _UTF8_FLAG = 1 << 3, 1 << 11
_BASE_VERSION, _ZIP64_VERSION = 20, 45
_MAX_32_BIT_VALUE, _MAX_16_BIT_VALUE = (1 << 31) - 1, 0xFFFF
SEE_ZIP64 = 0xFFFFFFFF
ZIP64_FIELD_ID = 1
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_END_RECORD = struct.Struct("<4s4H2IH")
_ZIP64_END_RECORD, _ZIP64_LOCATOR = struct.Struct("<4sQ2H2I4Q"), struct.Struct("<4sIQI")


class ZipMember(NamedTuple):
    name: str
    size: int
    crc32: int
    level: int
    """The deflate level, or 0 for a stored member."""
    flags: int
    time: int
    date: int
    creator_version: int
    """The high byte is the creator's operating system."""
    local_version: int
    central_version: int
    internal_attributes: int
    external_attributes: int
    local_zip64: int
    extra: str
    """The extra fields of both headers other than ZIP64's, in hexadecimal."""

    def normalize(self, level: int) -> "ZipMember":
        """Return the member with `level`, and without the details that have no effect on an installation."""
        is_large = self.size > _MAX_32_BIT_VALUE
        version = _ZIP64_VERSION if is_large else _BASE_VERSION
        return self._replace(
            level=level,
            flags=self.flags & _UTF8_FLAG,
            local_version=version,
            central_version=version,
            local_zip64=ZIP64_SIZES if is_large else NO_ZIP64,
            extra="",
        )


class ZipSkeleton(NamedTuple):
    parts: list[tuple[int, bytes]]
    """The offset and bytes of everything outside the members' data."""
    data_offsets: list[int]
    size: int


def build_skeleton(members: Sequence[ZipMember], stored_sizes: Sequence[int]) -> ZipSkeleton:
    parts, data_offsets, central_headers, position = [], [], [], 0
    for member, stored_size in zip(members, stored_sizes, strict=True):
        central_headers.append(_format_central_header(member, stored_size, position))
        header = _format_local_header(member, stored_size)
        parts.append((position, header))
        data_offsets.append(position + len(header))
        position += len(header) + stored_size
        if member.flags & _DESCRIPTOR_FLAG:
            descriptor_format = "<4sIQQ" if member.local_zip64 else "<4s3I"
            parts.append((position, struct.pack(descriptor_format, b"PK\7\b", member.crc32, stored_size, member.size)))
            position += struct.calcsize(descriptor_format)
    directory = b"".join(central_headers)
    trailer = directory + _format_end_records(len(members), len(directory), position)
    return ZipSkeleton([*parts, (position, trailer)], data_offsets, position + len(trailer))


def _format_zip64_field(values: Sequence[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", ZIP64_FIELD_ID, 8 * len(values), *values) if values else b""


def _list_common_fields(member: ZipMember) -> tuple[int, ...]:
    return member.flags, _DEFLATED if member.level else _STORED, member.time, member.date


def _format_local_header(member: ZipMember, stored_size: int) -> bytes:
    crc32, stored_size, size = (
        (0, 0, 0) if member.flags & _DESCRIPTOR_FLAG else (member.crc32, stored_size, member.size)
    )
    name = member.name.encode()
    extra = bytes.fromhex(member.extra) + _format_zip64_field([size, stored_size] if member.local_zip64 else [])
    if member.local_zip64 == ZIP64_SIZES:
        stored_size = size = SEE_ZIP64
    fields = (member.local_version, *_list_common_fields(member), crc32, stored_size, size, len(name), len(extra))
    return LOCAL_HEADER.pack(b"PK\3\4", *fields) + name + extra


def _format_central_header(member: ZipMember, stored_size: int, offset: int) -> bytes:
    size, large_values = member.size, []
    if max(size, stored_size) > _MAX_32_BIT_VALUE:
        large_values += [size, stored_size]
        size = stored_size = SEE_ZIP64
    if offset > _MAX_32_BIT_VALUE:
        large_values.append(offset)
        offset = SEE_ZIP64
    name, extra = member.name.encode(), _format_zip64_field(large_values) + bytes.fromhex(member.extra)
    version = max(member.central_version, _ZIP64_VERSION if large_values else 0)
    fields = (member.creator_version, version, *_list_common_fields(member), member.crc32, stored_size, size)
    attributes = (member.internal_attributes, member.external_attributes)
    return _CENTRAL_HEADER.pack(b"PK\1\2", *fields, len(name), len(extra), 0, 0, *attributes, offset) + name + extra


def _format_end_records(member_count: int, directory_size: int, directory_offset: int) -> bytes:
    zip64_records = b""
    if member_count > _MAX_16_BIT_VALUE or max(directory_size, directory_offset) > _MAX_32_BIT_VALUE:
        fields = (_ZIP64_VERSION, _ZIP64_VERSION, 0, 0, member_count, member_count, directory_size, directory_offset)
        # The record's size excludes its first two fields.
        zip64_records = _ZIP64_END_RECORD.pack(b"PK\6\6", _ZIP64_END_RECORD.size - 12, *fields)
        zip64_records += _ZIP64_LOCATOR.pack(b"PK\6\7", 0, directory_offset + directory_size, 1)
    member_count = min(member_count, _MAX_16_BIT_VALUE)
    location = (min(directory_size, SEE_ZIP64), min(directory_offset, SEE_ZIP64))
    return zip64_records + _END_RECORD.pack(b"PK\5\6", 0, 0, member_count, member_count, *location, 0)
