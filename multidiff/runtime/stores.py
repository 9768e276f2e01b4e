"""Reads a store: the shared library that holds the loader and the archive of several packed libraries, its members."""

import itertools
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import packed
from .errors import Malformed, require
from .formats import elf
from .formats.dynamic import ORIGIN, parse_linkage
from .ranges import Bytes

MEMBERS_SECTION = ".multidiff.members"
REFERENCE, REFERENCE_MAGIC = struct.Struct("<4sI"), b"MDST"
"""The contents of a member's archive section: the magic, and the index of its file in the store's archive."""
MEMBERS_HEADER, RECORD_SIZE = struct.Struct("<II"), struct.Struct("<I")
"""The member count, and the store's directory depth in the wheel or directory."""
REPLACED_SYMBOL = b"_ITM_deregisterTMCloneTable"
"""A weak symbol that every library imports and none calls. A member imports the store's symbol instead."""
KEY_DIGITS = 16
_SYMBOL = re.compile(rb"multidiff-([0-9a-f]{%d})\.so\0" % KEY_DIGITS)
_CORRUPT_TABLE = "section .multidiff.members is truncated or corrupt"


def format_store_name(key: str) -> str:
    """Return the store's file name and soname. It ends with the symbol's name, so a member needs one new string."""
    return f"lib{format_store_symbol(key)}"


def format_store_symbol(key: str) -> str:
    return f"multidiff-{key}.so"


NAMES_PLACEHOLDER = f"{format_store_name('0' * KEY_DIGITS)}-{format_store_symbol('0' * KEY_DIGITS)}"
"""The soname of a compiled stub, which reserves space for both names."""


class Membership(NamedTuple):
    key: str
    """Identifies the store, even after either file is renamed."""
    file_index: int


class Store(NamedTuple):
    key: str
    depth: int
    records: Sequence[Bytes]
    """The undo record of each member."""


def find_store_symbol(image: elf.Elf) -> tuple[int, str] | None:
    """Return the file offset of the store's symbol, and the key in its name."""
    for table in (
        section for section in image.sections if section.type == elf.SHT_DYNSYM and section.link < len(image.sections)
    ):
        names = bytes(image.read_section(image.sections[table.link]))
        for row, symbol in enumerate(image.read_symbols(table)):
            if match := _SYMBOL.match(names, symbol.name):
                return table.offset + row * elf.SYMBOL_ROW.size, match[1].decode()
    return None


def _require_key(image: elf.Elf) -> str:
    if key := _find_key(image):
        return key
    raise Malformed("the symbol multidiff-KEY.so, which links a store to its libraries, is missing")


def find_store_key(data: memoryview) -> str | None:
    """Return None unless `data` is a store. The store's contents are not validated."""
    image = elf.parse(data)
    return _find_key(image) if image and image.find_sections(MEMBERS_SECTION) else None


def find_member_key(data: memoryview) -> str | None:
    """Return the key of the store that the library `data` needs, or None if it needs none."""
    image = elf.parse(data)
    return (
        _find_key(image)
        if image and image.find_sections(packed.ARCHIVE_SECTION) and not image.find_sections(MEMBERS_SECTION)
        else None
    )


def _find_key(image: elf.Elf) -> str | None:
    symbol = find_store_symbol(image)
    return symbol[1] if symbol else None


def read_membership(data: memoryview) -> Membership | None:
    """Raises Malformed."""
    image = elf.parse(data)
    for section in image.find_sections(packed.ARCHIVE_SECTION)[:1] if image else ():
        if image and section.size == REFERENCE.size and data[section.offset :][:4] == REFERENCE_MAGIC:
            return Membership(_require_key(image), REFERENCE.unpack_from(data, section.offset)[1])
    return None


def read_store(data: memoryview) -> Store | None:
    """Raises Malformed."""
    image = elf.parse(data)
    if not image or not image.find_sections(MEMBERS_SECTION) or not image.find_sections(packed.ARCHIVE_SECTION):
        return None
    table = image.read_section(image.find_sections(MEMBERS_SECTION)[0])
    require(len(table) >= MEMBERS_HEADER.size, _CORRUPT_TABLE)
    count, depth = MEMBERS_HEADER.unpack_from(table)
    position = MEMBERS_HEADER.size + count * RECORD_SIZE.size
    require(position <= len(table), _CORRUPT_TABLE)
    sizes = (size for (size,) in RECORD_SIZE.iter_unpack(table[MEMBERS_HEADER.size : position]))
    ends = list(itertools.accumulate(sizes, initial=0))
    try:
        records = memoryview(zlib.decompressobj().decompress(table[position:], ends[-1] + 1))
    except zlib.error as error:
        raise Malformed(_CORRUPT_TABLE) from error
    require(len(records) == ends[-1], _CORRUPT_TABLE)
    return Store(_require_key(image), depth, [records[start:end] for start, end in itertools.pairwise(ends)])


def find_needed_name(data: memoryview, key: str) -> str:
    """Return the DT_NEEDED name of a member's store. Tools that rename libraries keep the key in the name."""
    needed = parse_linkage(data).needed
    return next((name for name in needed if key in name), format_store_name(key))


def list_store_candidates(path: str, data: memoryview, key: str) -> Iterator[str]:
    """Yield the store's possible paths: the dynamic loader's, and then the directory of the member at `path`."""
    search_paths = parse_linkage(data).search_paths
    directories = [*search_paths, *filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), "$ORIGIN"]
    name = find_needed_name(data, key)
    for origin in dict.fromkeys(os.path.dirname(member_path) or "." for member_path in (path, os.path.realpath(path))):
        for candidate in [name] if "/" in name else (f"{directory}/{name}" for directory in directories):
            yield origin.join(ORIGIN.split(candidate))
