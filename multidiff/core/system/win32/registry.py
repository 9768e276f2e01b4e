"""Reads the registry through ntdll, because advapi32 must not be used under the loader lock."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U8, U16, U32, Bytes, Span, Struct, Words, helper, kernel, windows_api
from multidiff.core.language.primitives import address_of, load, local, local_span, size_of, span_at
from multidiff.core.support.text import Text, assign_text
from multidiff.core.system.win32.text import convert_to_utf8, convert_to_utf16

NO_KEY = 0
FOUND, EXHAUSTED, FAILED = range(3)
_KEY_READ, _CASE_INSENSITIVE = 0x20019, 0x40
_KEY_NAME, _KEY_NAME_SIZE_OFFSET, _VALUE_DATA, _VALUE_SIZE_OFFSET = 0, 12, 2, 8
_NO_MORE_ENTRIES = 0x8000001A - (1 << 32)
_MAX_NAME_LENGTH, _RESULT_WORDS = 256, 512


class _UnicodeString(Struct):
    size: U16
    capacity: U16
    padding: U32
    characters: int


class _ObjectAttributes(Struct):
    size: int
    parent: int
    name: int
    flags: int
    security: int
    quality_of_service: int


@windows_api("NtOpenKey")
def _open_key(key: Words, access: U32, attributes: _ObjectAttributes) -> I32: ...


@windows_api("NtEnumerateKey")
def _enumerate_key(key: int, index: U32, kind: U32, buffer: Words, capacity: U32, required_size: Words) -> I32: ...


@windows_api("NtQueryValueKey")
def _query_value(
    key: int, name: _UnicodeString, kind: U32, buffer: Words, capacity: U32, required_size: Words
) -> I32: ...


@helper
def _init_unicode_string(name: _UnicodeString, wide: Span[U16]) -> _UnicodeString:
    name.size, name.capacity, name.characters = 2 * len(wide), 2 * len(wide), address_of(wide)
    return name


@helper
def _read_sized_string(result: Words, size_offset: int, text: Text) -> Bytes:
    size = load(U32, span_at(U8, address_of(result), 8 * len(result)), size_offset)
    return convert_to_utf8(span_at(U16, address_of(result) + size_offset + 4, size // 2), text)


@kernel
def open_key(parent: int, name: Bytes) -> int:
    """Return a handle to the key `name` under `parent`, or NO_KEY. The caller closes it with `close_handle`."""
    attributes, key = local(_ObjectAttributes), local_span(I64, 1)
    attributes.size, attributes.parent, attributes.flags = size_of(_ObjectAttributes), parent, _CASE_INSENSITIVE
    attributes.name = address_of(
        _init_unicode_string(local(_UnicodeString), convert_to_utf16(name, local_span(U16, _MAX_NAME_LENGTH)))
    )
    return NO_KEY if _open_key(key, _KEY_READ, attributes) < 0 else key[0]


@kernel
def get_subkey_name(key: int, index: int, name: Text) -> int:
    result = local_span(I64, _RESULT_WORDS)
    status = _enumerate_key(key, index, _KEY_NAME, result, 8 * len(result), local_span(I64, 1))
    if status:
        return EXHAUSTED if status == _NO_MORE_ENTRIES else FAILED
    return FOUND if _read_sized_string(result, _KEY_NAME_SIZE_OFFSET, name) else FAILED


@kernel
def read_string_value(key: int, name: Bytes, text: Text) -> Bytes:
    """Read the string value `name` into `text`. It is empty on failure. NULs separate the strings of a list."""
    result, wide = local_span(I64, _RESULT_WORDS), convert_to_utf16(name, local_span(U16, _MAX_NAME_LENGTH))
    if _query_value(
        key, _init_unicode_string(local(_UnicodeString), wide), _VALUE_DATA, result, 8 * len(result), local_span(I64, 1)
    ):
        return assign_text(text, "")
    return _read_sized_string(result, _VALUE_SIZE_OFFSET, text)
