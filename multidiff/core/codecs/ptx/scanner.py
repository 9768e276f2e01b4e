"""Splits PTX text into templates and numbers."""

from multidiff.core.codecs.interface import BlockSegment
from multidiff.core.codecs.ptx import tokens
from multidiff.core.language import I32, U8, Bytes, Span, Struct, Words, helper, inlined, kernel
from multidiff.core.support.words import load_word, mix_hash

LINE_END = tokens.CLASS_COUNT
"""The kind of the field that ends a line. Its `number` is the end offset of the line's template."""
FUNCTION_START = LINE_END + 1

_LABEL_CLASS, _OTHER_CLASSES = 0, 7
_CLASS_OF_PREFIX = tuple(int.from_bytes(prefix, "big") for prefix in (b"$", b"r", b"rd", b"rs", b"f", b"fd", b"p"))
_ENTRY, _FUNC = (int.from_bytes(word, "little") for word in (b".entry", b".func"))
_MAX_LINE_LENGTH = 4096
_MAX_DIGITS = 6


class LineField(Struct):
    """A number of the class `kind` in a line, or a marker for the end of a line or the start of a function."""

    number: I32
    kind: U8
    is_last_use: U8


@helper
def _is_digit(byte: int) -> bool:
    return ord("0") <= byte <= ord("9")


@helper
def _is_letter(byte: int) -> bool:
    return ord("a") <= (byte | 0x20) <= ord("z") or byte == ord("_")


@inlined
def _classify_number(data: Bytes, line_start: int, digits_start: int, next_byte: int) -> int:
    """Return the class of the number at `digits_start`, or -1 if it should stay in the template."""
    if digits_start == line_start:
        return -1
    if data[digits_start - 1] == ord("+") or (data[digits_start - 1] == ord("-") and next_byte == ord("]")):
        return tokens.OFFSET if next_byte == ord("]") else -1
    start = digits_start
    while start > max(line_start, digits_start - 16) and (_is_letter(data[start - 1]) or _is_digit(data[start - 1])):
        start -= 1
    sigil = data[start - 1] if start > line_start else 0
    is_label = sigil == ord("$") or (data[start] == ord("L") and data[start + 1] == ord("B"))
    if is_label and start < digits_start:
        return tokens.COUNTER if next_byte == ord("_") or data[digits_start - 1] != ord("_") else _LABEL_CLASS
    if sigil != ord("%") or start == digits_start or _is_letter(next_byte):
        return -1
    prefix = 0
    for position in range(start, digits_start):
        prefix = ((prefix << 8) | data[position]) & 0xFFFFFFFF
    for kind in range(len(_CLASS_OF_PREFIX)):
        if _CLASS_OF_PREFIX[kind] == prefix:
            return kind
    return len(_CLASS_OF_PREFIX) + prefix % _OTHER_CLASSES


@inlined
def _add_field(fields: Span[LineField], field_count: int, kind: int, number: int) -> int:
    fields[field_count].kind, fields[field_count].number, fields[field_count].is_last_use = kind, number, 0
    return field_count + 1


@kernel
def scan_lines(
    data: Bytes, segments: Span[BlockSegment], text: Bytes, fields: Span[LineField], hashes: Words
) -> tuple[int, int, int]:
    """Write each line's template, fields and template hash. Return the text size, the field count and the line
    count.
    """
    size = field_count = line_count = 0
    for segment in segments:
        position, end = segment.start, segment.start + segment.size
        while position < end:
            line_start, template_start, byte = position, size, 0
            while position < min(end, line_start + _MAX_LINE_LENGTH) and byte != ord("\n"):
                byte, digits_end, number = data[position], position, 0
                while digits_end < end and _is_digit(data[digits_end]):
                    number = number * 10 + data[digits_end] - ord("0")
                    digits_end += 1
                is_plain_number = 0 < digits_end - position <= _MAX_DIGITS and (
                    byte != ord("0") or digits_end - position == 1
                )
                kind = _classify_number(data, line_start, position, data[digits_end]) if is_plain_number else -1
                if kind >= 0:
                    text[size], size, position = tokens.FIRST_PLACEHOLDER + kind, size + 1, digits_end
                    field_count = _add_field(fields, field_count, kind, number)
                    continue
                if tokens.is_control_byte(byte):
                    text[size], size = tokens.ESCAPE, size + 1
                for source_position in range(position, max(digits_end, position + 1)):
                    text[size], size = data[source_position], size + 1
                word = load_word(data, position)
                position = max(digits_end, position + 1)
                if (word & 0xFFFFFFFFFFFF) == _ENTRY or (word & 0xFFFFFFFFFF) == _FUNC:
                    text[size], size = tokens.NEW_FUNCTION, size + 1
                    field_count = _add_field(fields, field_count, FUNCTION_START, 0)
                if byte == ord("\r") and data[position] != ord("\n"):
                    break
            text[size], size = tokens.END, size + 1
            digest = 0
            for text_position in range(template_start, size):
                digest = (digest * 0x100000001B3 + text[text_position]) ^ (digest >> 40)
            hashes[line_count], line_count = mix_hash(digest, size - template_start), line_count + 1
            field_count = _add_field(fields, field_count, LINE_END, size)
    return size, field_count, line_count


@kernel
def mark_last_uses(fields: Span[LineField], last_function: Span[I32]) -> None:
    """Set `is_last_use` in one backward pass. `last_function` must be zeroed, and tracks the last function seen per
    name.
    """
    function = 1
    for field_index in range(len(fields) - 1, -1, -1):
        kind, number = fields[field_index].kind, fields[field_index].number
        function += kind == FUNCTION_START
        if kind < tokens.NAME_CLASSES:
            name = kind * tokens.NUMBER_LIMIT + number
            fields[field_index].is_last_use, last_function[name] = last_function[name] != function, function
