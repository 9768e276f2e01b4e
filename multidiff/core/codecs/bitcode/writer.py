"""Writes items as an LLVM bitstream."""

import numpy as np

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode.derived import PositionLog, xor_derived_operands, xor_symbol_table
from multidiff.core.codecs.bitcode.items import (
    CODE,
    ID,
    OPERANDS,
    AbbreviationField,
    Nesting,
    get_abbreviation,
    update_nesting,
)
from multidiff.core.codecs.bitcode.tokens import BLOBS
from multidiff.core.codecs.stream_set import StreamSet, read_bytes
from multidiff.core.language import U32, Bytes, Span, Struct, Words, inlined
from multidiff.core.language.primitives import copy, shift_right, store
from multidiff.core.support.arena import include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.words import store_word

_CHAR6_CODES = np.zeros(256, np.uint8)
_CHAR6_CODES[layout.CHAR6_ALPHABET] = range(64)


class BitWriter(Struct):
    data: Bytes
    """The output. Up to eight bytes past its end are overwritten."""
    position: int
    pending: int
    """The bits already written to the byte that contains `position`."""


@inlined
def _write_fixed(writer: BitWriter, value: int, width: int) -> None:
    position = writer.position
    require(
        position + width <= 8 * len(writer.data),
        "bitcode: bit {} is past the {}-byte segment",
        position + width,
        len(writer.data),
    )
    bits = writer.pending | ((value & ((1 << width) - 1)) << (position & 7))
    store_word(include_padding(writer.data), position >> 3, bits)
    writer.position, writer.pending = position + width, bits >> (((position & 7) + width) & ~7)


@inlined
def _write_vbr(writer: BitWriter, value: int, width: int) -> None:
    while shift_right(value, width - 1):
        _write_fixed(writer, value | (1 << (width - 1)), width)
        value = shift_right(value, width - 1)
    _write_fixed(writer, value, width)


@inlined
def _write_padding(writer: BitWriter) -> None:
    _write_fixed(writer, 0, -writer.position & 31)


@inlined
def _write_scalar(writer: BitWriter, field: AbbreviationField, value: int) -> None:
    if field.kind == layout.VBR and field.value:
        _write_vbr(writer, value, field.value)
    elif field.kind == layout.CHAR6:
        _write_fixed(writer, _CHAR6_CODES[value & 255], 6)
    elif field.kind != layout.LITERAL:
        _write_fixed(writer, value, field.value)


@inlined
def _write_definition(writer: BitWriter, operands: Words) -> None:
    _write_vbr(writer, len(operands) >> 1, 5)
    for field in range(0, len(operands), 2):
        kind = operands[field]
        _write_fixed(writer, 1 if kind == layout.LITERAL else kind << 1, 1 if kind == layout.LITERAL else 4)
        if kind in (layout.LITERAL, layout.FIXED, layout.VBR):
            _write_vbr(writer, operands[field + 1], 8 if kind == layout.LITERAL else 5)


@inlined
def _write_abbreviated(writer: BitWriter, fields: Span[AbbreviationField], operands: Words) -> int:
    """Write the operands of an abbreviated record. Return the size of the blob that follows, or -1."""
    for count in range(len(fields)):
        if fields[count].kind == layout.ARRAY:
            _write_vbr(writer, len(operands) - count, 6)
            for element in operands[count:]:
                _write_scalar(writer, fields[count + 1], element)
            return -1
        require(count < len(operands), "bitcode: record has {} operands for {} fields", len(operands), len(fields))
        if fields[count].kind == layout.BLOB:
            require(operands[count] >= 0, "bitcode: negative blob size {}", operands[count])
            _write_vbr(writer, operands[count], 6)
            _write_padding(writer)
            return operands[count]
        _write_scalar(writer, fields[count], operands[count])
    require(len(operands) == len(fields), "bitcode: record has {} operands for {} fields", len(operands), len(fields))
    return -1


@inlined
def _write_blob(writer: BitWriter, position_log: PositionLog, block: int, blob: Bytes) -> None:
    remaining = writer.data[writer.position >> 3 :]
    require(len(blob) <= len(remaining), "bitcode: blob size {} exceeds the {} bytes left", len(blob), len(remaining))
    copy(blob, remaining)
    xor_symbol_table(position_log, block, remaining[: len(blob)])
    writer.position += 8 * len(blob)
    _write_padding(writer)


@inlined
def write_item(
    writer: BitWriter, nesting: Nesting, position_log: PositionLog, stream_set: StreamSet, item: Words
) -> None:
    scope, abbreviation_id, operands = nesting.scopes[nesting.depth], item[ID], item[OPERANDS:]
    update_nesting(nesting, item)
    xor_derived_operands(position_log, scope.block, item, writer.position, True)
    _write_fixed(writer, abbreviation_id, scope.width)
    if abbreviation_id == layout.UNABBREVIATED:
        _write_vbr(writer, item[CODE], 6)
        _write_vbr(writer, len(operands), 6)
        for operand in operands:
            _write_vbr(writer, operand, 6)
    elif abbreviation_id > layout.UNABBREVIATED:
        fields = get_abbreviation(nesting, scope, abbreviation_id)
        _write_scalar(writer, fields[0], item[CODE])
        blob_size = _write_abbreviated(writer, fields[1:], operands)
        if blob_size >= 0:
            _write_blob(writer, position_log, scope.block, read_bytes(stream_set, BLOBS, blob_size))
    elif abbreviation_id == layout.END_BLOCK:
        _write_padding(writer)
        if scope.body_start >= 0:
            store(U32, writer.data, (scope.body_start >> 3) - 4, (writer.position - scope.body_start) >> 5)
    elif abbreviation_id == layout.ENTER_BLOCK:
        _write_vbr(writer, item[CODE], 8)
        _write_vbr(writer, operands[0], 4)
        _write_padding(writer)
        _write_fixed(writer, max(operands[1] - 1, 0), 32)
        nesting.scopes[nesting.depth].body_start = -1 if operands[1] else writer.position
    else:
        _write_definition(writer, operands)
