"""Formatting a failure's message with its values, for Python, the C interface and the loader."""

from multidiff.core.language import U8, Bytes, runtime_kernel
from multidiff.core.language.primitives import copy, local_span, span_at
from multidiff.core.support.failures import get_message_address, get_values
from multidiff.core.support.text import MAX_DECIMAL_LENGTH, format_decimal


@runtime_kernel
def format_failure(failure: int, buffer: Bytes) -> int:
    """Write the message of `failure` into `buffer`, truncated to fit and without a NUL, and return its length.

    Each `{}` becomes the next value, or `?` if later failures have overwritten the values.
    """
    has_values, value, next_value = get_values(failure)
    address, digits, length = get_message_address(failure), local_span(U8, MAX_DECIMAL_LENGTH), 0
    while span_at(U8, address, 1)[0]:
        text: Bytes = span_at(U8, address, 1)
        address += 1
        if text[0] == ord("{") and span_at(U8, address, 1)[0] == ord("}"):
            digits[0] = ord("?")
            text = format_decimal(value, digits) if has_values else digits[:1]
            address, value = address + 1, next_value
        text = text[: min(len(text), len(buffer) - length)]
        copy(text, buffer[length:])
        length += len(text)
    return length
