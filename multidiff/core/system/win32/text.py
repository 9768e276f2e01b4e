"""Converts between UTF-8 and UTF-16, which the Windows API uses."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, U16, U32, Bytes, Span, helper, windows_api
from multidiff.core.language.primitives import address_of
from multidiff.core.support.text import PATH_MAX, Chars, Text
from multidiff.core.system.windows import MB_ERR_INVALID_CHARS, UTF8, multi_byte_to_wide_char


@windows_api("WideCharToMultiByte")
def _wide_char_to_multi_byte(
    code_page: U32,
    flags: U32,
    wide: Span[U16],
    size: I32,
    buffer: Bytes,
    capacity: I32,
    default: int,
    used_default: int,
) -> I32: ...


@helper
def convert_to_utf16(text: Chars, buffer: Span[U16]) -> Span[U16]:
    """Convert `text` to NUL-terminated UTF-16 in `buffer`. The result is empty if it does not fit."""
    size = multi_byte_to_wide_char(UTF8, MB_ERR_INVALID_CHARS, address_of(text), len(text), buffer, len(buffer) - 1)
    buffer[size] = 0
    return buffer[:size]


@helper
def convert_to_utf8(wide: Span[U16], text: Text) -> Bytes:
    """Convert `wide` to UTF-8, replacing the contents of `text`. The result is empty if it does not fit."""
    text.size = _wide_char_to_multi_byte(UTF8, 0, wide, len(wide), text.buffer, PATH_MAX - 1, 0, 0)
    text.buffer[text.size] = 0
    return text.buffer[: text.size]
