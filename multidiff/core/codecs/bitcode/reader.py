"""Parses bits into items. It rejects input that the writer would not reproduce, such as a padded VBR."""

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode.derived import PositionLog, xor_derived_operands, xor_symbol_table
from multidiff.core.codecs.bitcode.items import (
    CODE,
    COUNT,
    ID,
    OPERANDS,
    AbbreviationField,
    Nesting,
    get_abbreviation,
    get_item,
    reset_nesting,
    update_nesting,
)
from multidiff.core.language import Bytes, Span, Words, helper, inlined, kernel
from multidiff.core.language.primitives import copy, shift_right
from multidiff.core.support.arena import PADDING
from multidiff.core.support.failures import require
from multidiff.core.support.words import load_word

# A piece ends inside a function only if the function continues for this many bits.
_FUNCTION_SLACK = 8 << 21


class BitReader(Nesting):
    data: Bytes
    """The input, followed by `PADDING` bytes."""
    position: int
    items: Words
    words_used: int
    blobs: Bytes
    blobs_used: int


@inlined
def _count_remaining_bits(reader: BitReader) -> int:
    return 8 * (len(reader.data) - PADDING) - reader.position


@inlined
def _read_fixed(reader: BitReader, width: int) -> int:
    require(width <= _count_remaining_bits(reader), "bitcode: truncated {}-bit field at bit {}", width, reader.position)
    position, reader.position = reader.position, reader.position + width
    return (load_word(reader.data, position >> 3) >> (position & 7)) & ((1 << width) - 1)


@helper
def _read_vbr(reader: BitReader, width: int) -> int:
    value = shift = 0
    continuation_bit = 1 << (width - 1)
    while True:
        require(shift < 64, "bitcode: VBR exceeds 64 bits at bit {}", reader.position)
        group = _read_fixed(reader, width)
        bits = group & (continuation_bit - 1)
        value |= bits << shift
        if not group & continuation_bit:
            require(
                not shift or (bits != 0 and shift_right(bits << shift, shift) == bits),
                "bitcode: padded VBR at bit {}",
                reader.position,
            )
            return value
        shift += width - 1


@helper
def _skip_padding(reader: BitReader) -> None:
    require(not _read_fixed(reader, -reader.position & 31), "bitcode: nonzero padding at bit {}", reader.position)


@helper
def _read_scalar(reader: BitReader, field: AbbreviationField) -> int:
    if field.kind == layout.LITERAL:
        return field.value
    if field.kind == layout.CHAR6:
        return layout.CHAR6_ALPHABET[_read_fixed(reader, 6)]
    return (
        _read_vbr(reader, field.value) if field.kind == layout.VBR and field.value else _read_fixed(reader, field.value)
    )


@helper
def _check_count(count: int, max_count: int) -> int:
    require(0 <= count <= max_count, "bitcode: record length {} exceeds {}", count, max_count)
    return count


@helper
def _read_definition(reader: BitReader, operands: Words) -> int:
    count = _check_count(_read_vbr(reader, 5), len(operands) // 2)
    for field in range(count):
        is_literal = _read_fixed(reader, 1)
        kind = layout.LITERAL if is_literal else _read_fixed(reader, 3)
        require(bool(is_literal) or kind != layout.LITERAL, "bitcode: abbreviation field {} has encoding 0", field)
        has_width = kind in (layout.FIXED, layout.VBR)
        operands[2 * field] = kind
        operands[2 * field + 1] = _read_vbr(reader, 8) if is_literal else _read_vbr(reader, 5) if has_width else 0
    return 2 * count


@helper
def _read_blob(reader: BitReader, position_log: PositionLog) -> int:
    size = _read_vbr(reader, 6)
    _skip_padding(reader)
    blob = reader.blobs[reader.blobs_used :][: _check_count(size, _count_remaining_bits(reader) >> 3)]
    copy(reader.data[reader.position >> 3 :][:size], blob)
    xor_symbol_table(position_log, reader.scopes[reader.depth].block, blob)
    reader.blobs_used += size
    reader.position += 8 * size
    _skip_padding(reader)
    return size


@helper
def _read_abbreviated(
    reader: BitReader, position_log: PositionLog, fields: Span[AbbreviationField], operands: Words
) -> int:
    """Read the operands of an abbreviated record, and return their count."""
    for count in range(_check_count(len(fields), len(operands))):
        if fields[count].kind == layout.ARRAY:
            length = _check_count(_read_vbr(reader, 6), len(operands) - count)
            for element in range(length):
                operands[count + element] = _read_scalar(reader, fields[count + 1])
            return count + length
        is_blob = fields[count].kind == layout.BLOB
        operands[count] = _read_blob(reader, position_log) if is_blob else _read_scalar(reader, fields[count])
    return len(fields)


@helper
def _read_item(reader: BitReader, position_log: PositionLog, buffer: Words) -> Words:
    require(len(buffer) >= OPERANDS + 2, "bitcode: too many operands at bit {}", reader.position)
    scope, operands = reader.scopes[reader.depth], buffer[OPERANDS:]
    abbreviation_id, code, count = _read_fixed(reader, scope.width), 0, 0
    if abbreviation_id == layout.END_BLOCK:
        _skip_padding(reader)
        if (
            scope.body_start >= 0
            and reader.items[scope.length_index] == ((reader.position - scope.body_start) >> 5) + 1
        ):
            reader.items[scope.length_index] = 0
    elif abbreviation_id == layout.ENTER_BLOCK:
        code, count, operands[0] = _read_vbr(reader, 8), 2, _read_vbr(reader, 4)
        _skip_padding(reader)
        operands[1] = _read_fixed(reader, 32) + 1
    elif abbreviation_id == layout.DEFINE_ABBREVIATION:
        count = _read_definition(reader, operands)
    elif abbreviation_id == layout.UNABBREVIATED:
        code, count = _read_vbr(reader, 6), _check_count(_read_vbr(reader, 6), len(operands))
        for operand in range(count):
            operands[operand] = _read_vbr(reader, 6)
    else:
        fields = get_abbreviation(reader, scope, abbreviation_id)
        code = _read_scalar(reader, fields[0])
        count = _read_abbreviated(reader, position_log, fields[1:], operands)
    buffer[ID], buffer[CODE], buffer[COUNT] = abbreviation_id, code, count
    return buffer[: OPERANDS + count]


@kernel
def read_bits(reader: BitReader, position_log: PositionLog, prologue_size: int, stop: int) -> None:
    """Append items to `reader.items`, which starts with the prologue. After a failure, the earlier items remain
    valid.
    """
    reset_nesting(reader)
    while reader.words_used < prologue_size:
        item = get_item(reader.items, reader.words_used)
        update_nesting(reader, item)
        reader.words_used += len(item)
    while _count_remaining_bits(reader):
        block, start = reader.scopes[reader.depth].block, reader.position
        in_function = reader.depth > 1 and reader.scopes[2].block == layout.FUNCTION
        if start >= stop + _FUNCTION_SLACK * in_function and (start & 31) == 0:
            break
        item = _read_item(reader, position_log, reader.items[reader.words_used :])
        xor_derived_operands(position_log, block, item, start, False)
        update_nesting(reader, item)
        if item[ID] == layout.ENTER_BLOCK:
            scope = reader.scopes[reader.depth]
            scope.length_index, scope.body_start = reader.words_used + OPERANDS + 1, reader.position
        reader.words_used += len(item)
