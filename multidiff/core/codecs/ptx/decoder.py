"""The PTX codec's decoder."""

from typing import Annotated

import numpy as np

from multidiff.core.codecs import live_list
from multidiff.core.codecs.interface import Block, Codec
from multidiff.core.codecs.ptx import tokens
from multidiff.core.codecs.ptx.tokens import NameClass
from multidiff.core.language import I32, U8, Bytes, Span, Struct, Vector, helper, inlined, vectorised
from multidiff.core.language.primitives import divide, is_below, load, local, shift_right, store, unlikely
from multidiff.core.support.arena import PADDING, Arena, allocate_span, allocate_zeros, include_padding
from multidiff.core.support.failures import require
from multidiff.core.support.words import count_trailing_zeros, decode_zigzag, get_varint, store_word

_Chunk = Annotated[Vector, U8, PADDING]
_DIGIT_TRIPLES = np.array([int.from_bytes(b"%03d" % number, "little") for number in range(1000)], np.int32)
_SIX_ZEROS, _LAST_DIGIT = int.from_bytes(b"000000", "little"), 1 << 40


class _TemplatePart(Struct):
    """A run of a template's text, the control byte that follows it, and the last number written at that placeholder."""

    start: I32
    size: I32
    control_byte: I32
    previous_value: I32


class _TemplateTable(Struct):
    text: Bytes
    text_position: int
    first_parts: Span[I32]
    """The index in `parts` of each template's first part, or 0 if the template is not defined yet."""
    parts: Span[_TemplatePart]
    part_count: int
    next_template: int


class _LineReader(Struct):
    tokens: Bytes
    position: int
    counter: int


@helper
def _define_template(templates: _TemplateTable, template: int) -> None:
    """Define `template` by splitting the next template text into parts."""
    templates.first_parts[template], templates.next_template = templates.part_count, template + 1
    start = position = templates.text_position
    byte = -1
    while byte != tokens.END:
        require(position < len(templates.text), "PTX: template {} is truncated", template)
        byte = templates.text[position]
        position += 1
        if tokens.is_control_byte(byte):
            part = templates.parts[templates.part_count]
            part.start, part.size, part.control_byte, part.previous_value = start, position - 1 - start, byte, 0
            templates.part_count += 1
            start = position
            position += byte == tokens.ESCAPE
    templates.text_position = position


@inlined
def _read_byte(reader: _LineReader) -> int:
    require(reader.position < len(reader.tokens), "PTX: tokens are truncated at {}", len(reader.tokens))
    reader.position += 1
    return reader.tokens[reader.position - 1]


@inlined
def _read_varint(reader: _LineReader) -> int:
    number, reader.position = get_varint(reader.tokens, reader.position, len(reader.tokens))
    require(reader.position <= len(reader.tokens), "PTX: tokens are truncated at {}", len(reader.tokens))
    return number


@inlined
def _read_name(reader: _LineReader, names: NameClass) -> int:
    byte = _read_byte(reader)
    token, is_last_use = byte >> 1, byte & 1
    rank = token - tokens.FIRST_RANK
    if token < tokens.NEAR_CURSOR:
        return tokens.add_name(names, names.cursors[token] + 1, token, is_last_use)
    if unlikely(rank < 0):
        number = _read_varint(reader)
        if token == tokens.NEW_CURSOR:
            return tokens.add_name(
                names, names.cursors[0] + 1 + decode_zigzag(number), tokens.CURSOR_COUNT - 1, is_last_use
            )
        if token < tokens.NEW_CURSOR:
            cursor = token - tokens.NEAR_CURSOR
            return tokens.add_name(names, names.cursors[cursor] + 1 + decode_zigzag(number), cursor, is_last_use)
        rank = names.far_rank = number if token == tokens.FAR_RANK else names.far_rank + decode_zigzag(number)
    name = live_list.move_to_front(names.live, names.live_count, rank)
    names.live_count -= is_last_use
    return name


@inlined
def _write_number(data: Bytes, position: int, number: int) -> int:
    require(is_below(number, tokens.NUMBER_LIMIT), "PTX: number {} is not below {}", number, tokens.NUMBER_LIMIT)
    thousands = divide(number, 1000)
    digits = _DIGIT_TRIPLES[thousands] | (_DIGIT_TRIPLES[number - 1000 * thousands] << 24)
    leading_zeros = count_trailing_zeros((digits ^ _SIX_ZEROS) | _LAST_DIGIT) >> 3
    store_word(data, position, shift_right(digits, 8 * leading_zeros))
    return position + 6 - leading_zeros


@inlined
def _write_line(
    reader: _LineReader, templates: _TemplateTable, names: Span[NameClass], data: Bytes, start: int, end: int
) -> int:
    token = _read_varint(reader)
    template = templates.next_template if token == tokens.NEXT_TEMPLATE else token - 1
    require(
        is_below(template, len(templates.first_parts)),
        "PTX: template index {} is not below {}",
        template,
        len(templates.first_parts),
    )
    if unlikely(not templates.first_parts[template]):
        _define_template(templates, template)
    position, part_index, text = start, templates.first_parts[template], include_padding(templates.text)
    while True:
        part = templates.parts[part_index]
        require(part.size <= end - position, "PTX: line at {} crosses the segment end {}", start, end)
        store(_Chunk, data, position, load(_Chunk, text, part.start))
        copied = PADDING
        while unlikely(copied < part.size):
            store(_Chunk, data, position + copied, load(_Chunk, text, part.start + copied))
            copied += PADDING
        position, part_index, kind = position + part.size, part_index + 1, part.control_byte - tokens.FIRST_PLACEHOLDER
        if is_below(kind, tokens.NAME_CLASSES):
            position = _write_number(data, position, _read_name(reader, names[kind]))
        elif part.control_byte == tokens.END:
            require(position > start, "PTX: empty line at {}", start)
            return position
        elif kind == tokens.OFFSET:
            number = part.previous_value + decode_zigzag(_read_varint(reader))
            position, part.previous_value = _write_number(data, position, number), number
        elif kind == tokens.COUNTER:
            reader.counter += decode_zigzag(_read_varint(reader))
            position = _write_number(data, position, reader.counter)
        elif part.control_byte == tokens.NEW_FUNCTION:
            require(position > start, "PTX: line at {} starts with a function marker", start)
            tokens.reset_name_classes(names)


@vectorised
def rebuild_segments(block: Block, streams: Span[Bytes], scratch: Arena) -> None:
    reader, templates = local(_LineReader), local(_TemplateTable)
    reader.tokens, templates.text = streams[tokens.LINES], streams[tokens.TEMPLATES]
    template_count = _read_varint(reader)
    require(
        0 <= template_count <= tokens.MAX_TEMPLATES,
        "PTX: template count {} exceeds {}",
        template_count,
        tokens.MAX_TEMPLATES,
    )
    templates.first_parts = allocate_zeros(scratch, I32, template_count)
    templates.parts, templates.part_count = allocate_span(scratch, _TemplatePart, len(templates.text) + 1), 1
    names = allocate_span(scratch, NameClass, tokens.NAME_CLASSES)
    tokens.reset_name_classes(names)
    for segment in block.segments:
        if segment.codec == Codec.PTX:
            position, end = segment.start, segment.start + segment.size
            # Text is written in whole chunks, so save the bytes after the segment and restore them afterwards.
            saved_chunk = load(_Chunk, block.data, end)
            while position < end:
                position = _write_line(reader, templates, names, block.data, position, end)
            store(_Chunk, block.data, end, saved_chunk)
    is_fully_consumed = reader.position == len(reader.tokens) and templates.text_position == len(templates.text)
    require(
        is_fully_consumed,
        "PTX: {} token bytes and {} template bytes are unused",
        len(reader.tokens) - reader.position,
        len(templates.text) - templates.text_position,
    )
