"""String building and parsing, for the core's paths, names and messages."""

from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from multidiff.core.language import U8, Bytes, Span, Struct, helper, kernel
from multidiff.core.language.primitives import copy, local_span, shift_right
from multidiff.core.support.words import are_bytes_equal

# A string parameter. The compiler treats a `str` literal as a span, but mypy does not.
if TYPE_CHECKING:
    Chars: TypeAlias = Any
else:
    Chars = Bytes

PATH_MAX = 4096
HEX_DIGITS = b"0123456789abcdef"
MAX_DECIMAL_LENGTH = 20
_MAX_PARSED_DIGITS = 18


class Text(Struct):
    """A NUL-terminated string buffer. Appending truncates the string at PATH_MAX - 1 bytes."""

    buffer: Annotated[Span[U8], PATH_MAX]
    size: int


@helper
def get_text_bytes(text: Text) -> Bytes:
    return text.buffer[: text.size]


@kernel
def append_text(text: Text, suffix: Chars) -> None:
    truncated = suffix[: min(len(suffix), PATH_MAX - 1 - text.size)]
    copy(truncated, text.buffer[text.size :])
    text.size += len(truncated)
    text.buffer[text.size] = 0


@helper
def format_decimal(value: int, buffer: Bytes) -> Bytes:
    """Write the signed `value` at the end of `buffer`, which has MAX_DECIMAL_LENGTH bytes, and return that part."""
    start, magnitude = len(buffer), abs(value)
    while magnitude or start == len(buffer):
        quotient = shift_right(magnitude, 1) // 5  # An unsigned division by 10, since abs(-2**63) overflows.
        start -= 1
        buffer[start], magnitude = ord("0") + magnitude - 10 * quotient, quotient
    if value < 0:
        start -= 1
        buffer[start] = ord("-")
    return buffer[start:]


@kernel
def append_number(text: Text, value: int) -> None:
    append_text(text, format_decimal(value, local_span(U8, MAX_DECIMAL_LENGTH)))


@helper
def assign_text(text: Text, value: Chars) -> Bytes:
    """Replace the contents of `text` with `value`, and return them."""
    text.size = 0
    append_text(text, value)
    return get_text_bytes(text)


@helper
def concatenate_text(text: Text, first: Chars, second: Chars) -> Bytes:
    """Replace the contents of `text` with `first` followed by `second`, and return them."""
    assign_text(text, first)
    append_text(text, second)
    return get_text_bytes(text)


@helper
def is_text_equal(text: Bytes, name: Chars) -> bool:
    """Compare like `are_bytes_equal`, with an annotation for which mypy accepts a `str` literal."""
    return are_bytes_equal(text, name)


@helper
def starts_with(text: Bytes, prefix: Chars) -> bool:
    return len(text) >= len(prefix) and are_bytes_equal(text[: len(prefix)], prefix)


@helper
def find_substring(text: Bytes, pattern: Chars) -> int:
    """Return the index of the first occurrence of the non-empty `pattern` in `text`, or -1."""
    for position in range(len(text) - len(pattern) + 1):
        if text[position] == pattern[0] and starts_with(text[position:], pattern):
            return position
    return -1


@helper
def is_byte_in(byte: int, byte_set: Chars) -> bool:
    is_found = False
    for candidate in byte_set:
        is_found |= candidate == byte
    return is_found


@helper
def to_lower_case(byte: int) -> int:
    return byte | 0x20 if ord("A") <= byte <= ord("Z") else byte


@helper
def split_text(text: Bytes, separators: Chars) -> tuple[Bytes, Bytes]:
    """Return the parts of `text` before and after the first byte that is in `separators`."""
    for position in range(len(text)):
        if is_byte_in(text[position], separators):
            return text[:position], text[position + 1 :]
    return text, text[len(text) :]


@helper
def parse_leading_number(text: Bytes) -> tuple[int, Bytes]:
    """Return the decimal number at the start of `text`, or -1 if there is none, and the remaining text."""
    value = size = 0
    while size < min(len(text), _MAX_PARSED_DIGITS) and ord("0") <= text[size] <= ord("9"):
        value = value * 10 + text[size] - ord("0")
        size += 1
    return value if size else -1, text[size:]
