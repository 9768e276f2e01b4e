"""Parses the top-level structure of an LLVM bitcode file."""

import struct

from multidiff.runtime.ranges import Range

MAGIC = b"BC\xc0\xde"
_WRAPPER_MAGIC = struct.pack("<I", 0x0B17C0DE)
_ENTER_BLOCK = 1
_IDENTIFICATION_BLOCK = 13


def is_bitcode(data: memoryview) -> bool:
    return data[:4] in (MAGIC, _WRAPPER_MAGIC)


def find_modules(data: memoryview) -> list[Range]:
    """Return runs of top-level blocks, each with at most one module. Magics, wrappers and padding are excluded."""
    position, module_ranges = 0, []
    if data[:4] == _WRAPPER_MAGIC and len(data) >= 20:
        position = int.from_bytes(data[8:12], "little")
    while data[position : position + 4] == MAGIC:
        position += 4
        follows_magic = True
        while position + 8 <= len(data):
            header, word_count = struct.unpack_from("<II", data, position)
            size = 8 + 4 * word_count
            if (header & 3) != _ENTER_BLOCK or position + size > len(data):
                break
            if follows_magic or ((header >> 2) & 0xFF) == _IDENTIFICATION_BLOCK:
                module_ranges.append(Range(position, size))
            else:
                module_ranges[-1] = Range(module_ranges[-1].start, module_ranges[-1].size + size)
            position, follows_magic = position + size, False
    return module_ranges
