"""The PTX codec's encoder."""

from multidiff.core.codecs import live_list
from multidiff.core.codecs.ptx import tokens
from multidiff.core.codecs.ptx.scanner import FUNCTION_START, LINE_END, LineField
from multidiff.core.codecs.ptx.tokens import NameClass
from multidiff.core.language import I32, Bytes, Span, Words, inlined, kernel
from multidiff.core.language.primitives import copy
from multidiff.core.support.words import encode_zigzag, put_varint

_MAX_CURSOR_DELTA, _MAX_RANK_DELTA = 63, 4
_SHORT_RANKS = 40


@inlined
def _put_name(names: NameClass, number: int, is_last_use: int, lines: Bytes, size: int) -> int:
    rank = live_list.find_rank(names.live, names.live_count, number)
    if rank >= 0:
        token, delta = tokens.FIRST_RANK + rank, rank - names.far_rank
        if rank >= _SHORT_RANKS:
            token, argument = (
                (tokens.FAR_DELTA, encode_zigzag(delta)) if abs(delta) <= _MAX_RANK_DELTA else (tokens.FAR_RANK, rank)
            )
            names.far_rank = rank
        live_list.move_to_front(names.live, names.live_count, rank)
        names.live_count -= is_last_use
    else:
        cursor = 0
        for candidate in range(1, tokens.CURSOR_COUNT):
            if abs(number - 1 - names.cursors[candidate]) < abs(number - 1 - names.cursors[cursor]):
                cursor = candidate
        delta = number - 1 - names.cursors[cursor]
        token, argument = (tokens.NEAR_CURSOR if delta else tokens.AFTER_CURSOR) + cursor, encode_zigzag(delta)
        if abs(delta) > _MAX_CURSOR_DELTA:
            token, argument, cursor = (
                tokens.NEW_CURSOR,
                encode_zigzag(number - 1 - names.cursors[0]),
                tokens.CURSOR_COUNT - 1,
            )
        tokens.add_name(names, number, cursor, is_last_use)
    lines[size] = 2 * token + is_last_use
    return put_varint(lines, size + 1, argument) if tokens.NEAR_CURSOR <= token < tokens.FIRST_RANK else size + 1


@kernel
def write_tokens(
    text: Bytes,
    fields: Span[LineField],
    templates: Words,
    first_fields: Words,
    previous_values: Span[I32],
    names: Span[NameClass],
    lines: Bytes,
    used_text: Bytes,
) -> tuple[int, int]:
    """Write the tokens of all lines, and the text of each new template. Return the sizes of both outputs.

    `first_fields` holds, for each template, the first field of the line that defined it, or -1 if none has yet.
    """
    size = text_size = field_index = text_start = next_template = counter = 0
    for template in templates:
        is_new = first_fields[template] < 0
        size = put_varint(lines, size, tokens.NEXT_TEMPLATE if is_new and template == next_template else template + 1)
        if is_new:
            first_fields[template], next_template = field_index, template + 1
        template_field = first_fields[template]
        while fields[field_index].kind != LINE_END:
            kind, number = fields[field_index].kind, fields[field_index].number
            if kind == FUNCTION_START:
                tokens.reset_name_classes(names)
            elif kind < tokens.NAME_CLASSES:
                size = _put_name(names[kind], number, fields[field_index].is_last_use, lines, size)
            else:
                previous = counter if kind == tokens.COUNTER else previous_values[template_field]
                size = put_varint(lines, size, encode_zigzag(number - previous))
                previous_values[template_field], counter = number, number if kind == tokens.COUNTER else counter
            field_index, template_field = field_index + 1, template_field + 1
        text_end = fields[field_index].number
        if is_new:
            copy(text[text_start:text_end], used_text[text_size:])
            text_size += text_end - text_start
        field_index, text_start = field_index + 1, text_end
    return size, text_size
