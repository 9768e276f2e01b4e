"""The subset of MessagePack needed to edit a kpack table. The runtime cannot depend on a package for it."""

from typing import Any

from ..errors import require
from ..ranges import Bytes

_MAX_DEPTH = 32
# The base code of each type. Adding `power` gives the code for a length or value of `1 << power` bytes.
_UNSIGNED, _TEXT, _ARRAY, _MAP, _BINARY, _EXTENSION = 0xCC, 0xD9, 0xDB, 0xDD, 0xC4, 0xC7
_WIDTHS = {
    _UNSIGNED: (0, 1, 2, 3),
    _TEXT: (0, 1, 2),
    _ARRAY: (1, 2),
    _MAP: (1, 2),
    _BINARY: (0, 1, 2),
    _EXTENSION: (0, 1, 2),
}
_SHORT_FORMS = {_UNSIGNED: range(0x80), _MAP: range(0x80, 0x90), _ARRAY: range(0x90, 0xA0), _TEXT: range(0xA0, 0xC0)}
_LONG_FORMS = {family + power: (family, 1 << power) for family, powers in _WIDTHS.items() for power in powers}
_BODY_SIZES = {
    **dict.fromkeys([0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], 0),  # Nil, booleans and small negative numbers.
    **{0xCA: 4, 0xCB: 8},  # Floats.
    **{0xD0 + power: 1 << power for power in range(4)},  # Signed numbers.
    **{0xD4 + power: (1 << power) + 1 for power in range(5)},  # Extensions of a fixed size.
}


def unpack(data: Bytes) -> Any:
    """Decode maps, arrays, strings and unsigned integers. Any other value is returned as its encoded `bytes`."""
    reader = _MessagePackReader(bytes(data))
    value = reader.read_value(0)
    require(reader.position == len(data), f"MessagePack: trailing bytes at offset {reader.position}")
    return value


def pack(value: Any) -> bytes:
    if isinstance(value, dict):
        return _pack_header(_MAP, len(value)) + b"".join(pack(key) + pack(item) for key, item in value.items())
    if isinstance(value, list):
        return _pack_header(_ARRAY, len(value)) + b"".join(map(pack, value))
    if isinstance(value, str):
        text = value.encode(errors="surrogateescape")
        return _pack_header(_TEXT, len(text)) + text
    return _pack_header(_UNSIGNED, value) if isinstance(value, int) else value


def _pack_header(family: int, argument: int) -> bytes:
    if argument < len(_SHORT_FORMS[family]):
        return bytes([_SHORT_FORMS[family][argument]])
    power = next(power for power in _WIDTHS[family] if argument < 1 << (8 << power))
    return bytes([family + power]) + argument.to_bytes(1 << power, "big")


class _MessagePackReader:
    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0

    def _read_bytes(self, size: int) -> bytes:
        require(
            size <= len(self._data) - self.position, f"MessagePack: the value at offset {self.position} is truncated"
        )
        self.position += size
        return self._data[self.position - size : self.position]

    def _read_header(self, code: int) -> tuple[int, int]:
        for family, codes in _SHORT_FORMS.items():
            if code in codes:
                return family, code - codes.start
        require(code in _LONG_FORMS, f"MessagePack: unknown type code {code:#x}")
        family, width = _LONG_FORMS[code]
        return family, int.from_bytes(self._read_bytes(width), "big")

    def read_value(self, depth: int) -> Any:
        require(depth <= _MAX_DEPTH, f"MessagePack: nesting depth exceeds {_MAX_DEPTH}")
        start, code = self.position, self._read_bytes(1)[0]
        if code in _BODY_SIZES:
            return bytes([code]) + self._read_bytes(_BODY_SIZES[code])
        family, argument = self._read_header(code)
        if family == _UNSIGNED:
            return argument
        if family == _TEXT:
            return self._read_bytes(argument).decode(errors="surrogateescape")
        if family == _ARRAY:
            return [self.read_value(depth + 1) for _ in range(argument)]
        if family == _MAP:
            return self._read_map(argument, depth + 1)
        self._read_bytes(argument + (family == _EXTENSION))
        return self._data[start : self.position]

    def _read_map(self, count: int, depth: int) -> dict[Any, Any]:
        items = {}
        for _ in range(count):
            key = self.read_value(depth)
            require(
                not isinstance(key, dict | list) and key not in items,
                f"MessagePack: invalid or duplicate key before offset {self.position}",
            )
            items[key] = self.read_value(depth)
        return items
