"""Writes integer tables as byte planes, a layout in which small and similar values compress well."""

from collections.abc import Collection

import numpy as np

from multidiff.encoding.arrays import Array


def encode_varint(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append((value & 0x7F) | 0x80)
        value >>= 7
    return bytes([*groups, value])


def encode_column(values: Array) -> bytes:
    """Return a width byte, and then that many byte planes of the zigzag-encoded `values`, least significant first."""
    zigzagged = ((values << 1) ^ (values >> 63)).astype("<i8").view("<u8")
    width = (int(zigzagged.max(initial=0)).bit_length() + 7) // 8
    return bytes([width]) + zigzagged.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()


def encode_table(table: Array, names: Collection[str], delta_coded: Collection[str]) -> bytes:
    """Return the row count and the columns in `names`. The columns in `delta_coded` are stored as differences."""
    columns = (np.diff(table[name], prepend=0) if name in delta_coded else table[name] for name in names)
    return encode_varint(len(table)) + b"".join(encode_column(column) for column in columns)
