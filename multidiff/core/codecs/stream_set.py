"""A set of byte streams that a kernel reads or writes, each with its own position."""

from typing import Annotated

from multidiff.core.language import U8, Bytes, Ref, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import copy, unlikely
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.failures import require
from multidiff.core.support.words import MAX_VARINT_SIZE, get_varint, put_varint

MAX_STREAMS = 16
_INITIAL_CAPACITY = 1 << 12


class StreamSet(Struct):
    streams: Annotated[Span[Bytes], MAX_STREAMS]
    """The bytes of each stream when reading, and its buffer when writing."""
    positions: Annotated[Words, MAX_STREAMS]
    arena: Ref[Arena]
    """The arena from which the buffers grow when writing."""


@helper
def start_reading(stream_set: StreamSet, streams: Span[Bytes]) -> None:
    for stream in range(MAX_STREAMS):
        stream_set.streams[stream] = streams[stream]


@helper
def finish_reading(stream_set: StreamSet) -> None:
    for stream in range(MAX_STREAMS):
        require(
            stream_set.positions[stream] == len(stream_set.streams[stream]),
            "stream {} has {} unused bytes",
            stream,
            len(stream_set.streams[stream]) - stream_set.positions[stream],
        )


@inlined
def read_bytes(stream_set: StreamSet, stream: int, size: int) -> Bytes:
    position = stream_set.positions[stream]
    require(
        0 <= size <= len(stream_set.streams[stream]) - position,
        "stream {} is truncated: {} bytes requested",
        stream,
        size,
    )
    stream_set.positions[stream] = position + size
    return stream_set.streams[stream][position : position + size]


@inlined
def read_byte(stream_set: StreamSet, stream: int) -> int:
    position = stream_set.positions[stream]
    require(position < len(stream_set.streams[stream]), "stream {} is truncated at {}", stream, position)
    stream_set.positions[stream] = position + 1
    return stream_set.streams[stream][position]


@helper
def _read_long_varint(stream_set: StreamSet, stream: int) -> int:
    data = stream_set.streams[stream]
    value, position = get_varint(data, stream_set.positions[stream] - 1, len(data))
    require(position <= len(data), "stream {} is truncated at {}", stream, len(data))
    stream_set.positions[stream] = position
    return value


@inlined
def read_varint(stream_set: StreamSet, stream: int) -> int:
    """Read an unsigned LEB128."""
    byte = read_byte(stream_set, stream)
    return byte if byte < 0x80 else _read_long_varint(stream_set, stream)


@helper
def _grow_buffer(stream_set: StreamSet, stream: int, size: int) -> None:
    written = stream_set.streams[stream][: stream_set.positions[stream]]
    stream_set.streams[stream] = allocate_span(stream_set.arena, U8, max(2 * (len(written) + size), _INITIAL_CAPACITY))
    copy(written, stream_set.streams[stream])


@inlined
def _reserve_bytes(stream_set: StreamSet, stream: int, size: int) -> Bytes:
    if unlikely(size > len(stream_set.streams[stream]) - stream_set.positions[stream]):
        _grow_buffer(stream_set, stream, size)
    return stream_set.streams[stream][stream_set.positions[stream] :]


@helper
def write_bytes(stream_set: StreamSet, stream: int, data: Bytes) -> None:
    copy(data, _reserve_bytes(stream_set, stream, len(data)))
    stream_set.positions[stream] += len(data)


@helper
def write_byte(stream_set: StreamSet, stream: int, byte: int) -> None:
    _reserve_bytes(stream_set, stream, 1)[0] = byte
    stream_set.positions[stream] += 1


@helper
def write_varint(stream_set: StreamSet, stream: int, value: int) -> None:
    size = put_varint(_reserve_bytes(stream_set, stream, MAX_VARINT_SIZE), 0, value)
    stream_set.positions[stream] += size
