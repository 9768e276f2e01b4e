"""Codes single fields, from a block to the streams when encoding and from the streams to the block when decoding."""

from typing import Annotated

from multidiff.core.codecs.stream_set import (
    StreamSet,
    read_byte,
    read_bytes,
    read_varint,
    write_byte,
    write_bytes,
    write_varint,
)
from multidiff.core.language import I8, I64, U16, U32, Bytes, Vector, helper, inlined
from multidiff.core.language.primitives import copy, is_below, is_encoding, load, select, shift_right, store, vector
from multidiff.core.support.arena import include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.words import (
    decode_zigzag,
    encode_zigzag,
    extract_low_bits,
    get_varint,
    load_word,
    sign_extend,
)

_SHORT_COPY_SIZE = 16
_ShortVector, _LANE_INDEXES = Annotated[Vector, I8, _SHORT_COPY_SIZE], tuple(range(_SHORT_COPY_SIZE))


class Serializer(StreamSet):
    data: Bytes
    """The block's bytes, which are followed by padding."""


@inlined
def _get_field_bytes(serializer: Serializer, position: int, size: int) -> Bytes:
    require(
        0 <= size <= len(serializer.data) and 0 <= position <= len(serializer.data) - size,
        "field of {} bytes at {} is outside the block",
        size,
        position,
    )
    return serializer.data[position : position + size]


@inlined
def code_varint(serializer: Serializer, stream: int, value: int) -> int:
    """When encoding, write `value` to `stream` and return it. When decoding, ignore it and return the next varint."""
    if not is_encoding():
        return read_varint(serializer, stream)
    write_varint(serializer, stream, value)
    return value


@inlined
def load_field(serializer: Serializer, position: int, width: int) -> int:
    """Return a field of up to eight bytes that is already coded."""
    require(
        is_below(position, len(serializer.data) + 1),
        "field position {} exceeds block size {}",
        position,
        len(serializer.data),
    )
    return extract_low_bits(load_word(include_padding(serializer.data), position), 8 * width)


@helper
def load_leb(serializer: Serializer, position: int) -> tuple[int, int]:
    """Return the LEB128 at `position` and its end, which is past the block if the value is truncated."""
    return get_varint(serializer.data, position, len(serializer.data)) if position >= 0 else (0, position)


@inlined
def peek_input(serializer: Serializer, position: int, width: int) -> int:
    """Return a field that is not coded yet, or 0 when decoding. A `width` of 0 denotes a LEB128."""
    if not is_encoding():
        return 0
    return load_field(serializer, position, width) if width else load_leb(serializer, position)[0]


@inlined
def store_field(serializer: Serializer, position: int, width: int, value: int) -> None:
    """Write a field of up to eight bytes. The encoder instead checks that the field equals `value`."""
    field = _get_field_bytes(serializer, position, width)
    if is_encoding():
        require(
            load_field(serializer, position, width) == extract_low_bits(value, 8 * width),
            "field at {} differs from its canonical value {}",
            position,
            value,
        )
    elif width == 8:
        store(I64, field, 0, value)
    elif width == 4:
        store(U32, field, 0, value)
    elif width == 1:
        field[0] = value
    elif width == 2:
        store(U16, field, 0, value)
    else:
        for byte_index in range(width):
            field[byte_index] = value >> (8 * byte_index)


@inlined
def store_leb(serializer: Serializer, position: int, value: int) -> int:
    """Store `value` as an unsigned LEB128 of minimal size, and return the position after it."""
    while shift_right(value, 7):
        store_field(serializer, position, 1, value | 0x80)
        value, position = shift_right(value, 7), position + 1
    store_field(serializer, position, 1, value)
    return position + 1


@inlined
def store_integer(serializer: Serializer, position: int, width: int, value: int) -> int:
    """Store `value` and return the position after it. A `width` of 0 denotes a LEB128."""
    if not width:
        return store_leb(serializer, position, value)
    store_field(serializer, position, width, value)
    return position + width


@inlined
def code_field(serializer: Serializer, stream: int, position: int, width: int, prediction: int) -> int:
    """Code a field as its delta from `prediction`, and return its value."""
    code = encode_zigzag(sign_extend(peek_input(serializer, position, width) - prediction, 8 * width))
    value = extract_low_bits(prediction + decode_zigzag(code_varint(serializer, stream, code)), 8 * width)
    store_field(serializer, position, width, value)
    return value


@inlined
def code_byte(serializer: Serializer, stream: int, position: int) -> int:
    field = _get_field_bytes(serializer, position, 1)
    if is_encoding():
        write_byte(serializer, stream, field[0])
    else:
        field[0] = read_byte(serializer, stream)
    return field[0]


@inlined
def code_bytes(serializer: Serializer, stream: int, position: int, size: int) -> int:
    """Code `size` raw bytes, and return the position after them."""
    field = _get_field_bytes(serializer, position, size)
    if is_encoding():
        write_bytes(serializer, stream, field)
    elif size <= _SHORT_COPY_SIZE:
        # A masked copy avoids an unpredictable branch on `size`. Streams and blocks are both padded.
        source, existing = (
            load(_ShortVector, include_padding(read_bytes(serializer, stream, size)), 0),
            load(_ShortVector, include_padding(field), 0),
        )
        store(
            _ShortVector,
            include_padding(field),
            0,
            select(vector(_ShortVector, _LANE_INDEXES) < size, source, existing),
        )
    else:
        copy(read_bytes(serializer, stream, size), field)
    return position + size


@helper
def code_leb(serializer: Serializer, stream: int, position: int) -> tuple[int, int]:
    """Code a LEB128 verbatim, including any padding. Return its unsigned value and the position after it."""
    value = shift = 0
    while True:
        byte = code_byte(serializer, stream, position)
        value |= (byte & 0x7F) << min(shift, 63)
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position
