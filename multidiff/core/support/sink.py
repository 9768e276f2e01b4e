"""Appending to a buffer of fixed size. An overflow fails with DAMAGED."""

from multidiff.core.language import U8, Bytes, Struct, helper, kernel
from multidiff.core.language.primitives import copy, local_span
from multidiff.core.support.failures import require
from multidiff.core.support.words import MAX_VARINT_SIZE, put_varint


class Sink(Struct):
    buffer: Bytes
    used: int


@helper
def reserve_bytes(sink: Sink, size: int) -> Bytes:
    require(size <= len(sink.buffer) - sink.used, "writing {} bytes overflows a buffer of {}", size, len(sink.buffer))
    sink.used += size
    return sink.buffer[sink.used - size : sink.used]


@helper
def put_bytes(sink: Sink, data: Bytes) -> None:
    copy(data, reserve_bytes(sink, len(data)))


@helper
def put_integer(sink: Sink, value: int, size: int) -> None:
    """Append the low `size` bytes of `value` in little-endian order."""
    buffer = reserve_bytes(sink, size)
    for index in range(size):
        buffer[index] = value >> (8 * index)


@kernel
def put_leb128(sink: Sink, value: int) -> None:
    """Append `value` as an unsigned LEB128 varint."""
    encoded = local_span(U8, MAX_VARINT_SIZE)
    put_bytes(sink, encoded[: put_varint(encoded, 0, value)])
