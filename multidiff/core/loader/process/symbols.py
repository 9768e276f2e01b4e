"""Reads the dynamic tables of a loaded ELF object. It runs before binding, so it uses no libc and no global."""

from multidiff.core.language import I64, U8, U16, U32, Bytes, Struct, helper
from multidiff.core.language.primitives import address_of, is_below, span_at, struct_at
from multidiff.core.support.text import Chars
from multidiff.runtime.formats import elf

UNBOUNDED = 1 << 32
_HIDDEN_VERSION = 0x8000


class ElfSegment(Struct):
    type: U32
    flags: U32
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class Symbol(Struct):
    name: U32
    info: U8
    other: U8
    section: U16
    value: int
    size: int


@helper
def find_tag(table: int, tag: int) -> int:
    """Return the address of the value for `tag` in the auxiliary vector or dynamic section `table`, or 0."""
    words = span_at(I64, table, UNBOUNDED)
    while table and words[0] and words[0] != tag:
        words = words[2:]
    return address_of(words) + 8 if table and words[0] else 0


@helper
def get_tag_value(table: int, tag: int) -> int:
    """Return 0 if `table` lacks `tag`."""
    address = find_tag(table, tag)
    return span_at(I64, address, 1)[0] if address else 0


@helper
def find_segment(table: int, count: int, segment_type: int) -> ElfSegment:
    for segment in span_at(ElfSegment, table, count):
        if segment.type == segment_type:
            return segment
    return struct_at(ElfSegment, 0)


@helper
def get_table_address(bias: int, dynamic: int, tag: int) -> int:
    """The dynamic loader adds `bias` to the entries of a writable dynamic section, but not of a read-only one."""
    value = get_tag_value(dynamic, tag)
    return value + bias if value and is_below(value, bias) else value


@helper
def has_prefix(address: int, prefix: Chars) -> bool:
    """`address` is a C string."""
    characters = span_at(U8, address, len(prefix))
    for position in range(len(prefix)):
        if characters[position] != prefix[position]:
            return False
    return True


@helper
def equals_string(address: int, text: Chars) -> bool:
    return has_prefix(address, text) and not span_at(U8, address + len(text), 1)[0]


@helper
def get_soname_address(bias: int, dynamic: int) -> int:
    """Return the address of a C string, or 0."""
    offset = get_tag_value(dynamic, elf.DT_SONAME)
    return get_table_address(bias, dynamic, elf.DT_STRTAB) + offset if offset else 0


@helper
def is_glibc(bias: int, dynamic: int) -> bool:
    soname = get_soname_address(bias, dynamic)
    return soname != 0 and (equals_string(soname, "libc.so.6") or equals_string(soname, "libdl.so.2"))


@helper
def find_symbol(bias: int, dynamic: int, name: Chars) -> Symbol:
    """Return the default version of the symbol `name` if the object defines it, or null."""
    hashes, sysv_table = (
        get_table_address(bias, dynamic, elf.DT_GNU_HASH),
        get_table_address(bias, dynamic, elf.DT_HASH),
    )
    first, end = (
        _find_gnu_hash_chain(hashes, name) if hashes else (0, span_at(U32, sysv_table, 2)[1] if sysv_table else 0)
    )
    symbols = span_at(Symbol, get_table_address(bias, dynamic, elf.DT_SYMTAB), UNBOUNDED)
    versions = span_at(U16, get_table_address(bias, dynamic, elf.DT_VERSYM), UNBOUNDED)
    strings = get_table_address(bias, dynamic, elf.DT_STRTAB)
    for index in range(first, end):
        is_hidden = address_of(versions) != 0 and versions[index] & _HIDDEN_VERSION != 0
        if symbols[index].section and not is_hidden and equals_string(strings + symbols[index].name, name):
            return symbols[index]
    return struct_at(Symbol, 0)


@helper
def _find_gnu_hash_chain(table: int, name: Bytes) -> tuple[int, int]:
    """Return the range of the symbols that are in the same hash bucket as `name`."""
    hashes = span_at(U32, table, UNBOUNDED)
    bucket_count, first_hashed, buckets = hashes[0], hashes[1], hashes[4 + 2 * hashes[2] :]
    hash_value = 5381
    for byte in name:
        hash_value = (hash_value * 33 + byte) & 0xFFFFFFFF
    first = last = buckets[hash_value % bucket_count] if bucket_count else 0
    while first and not buckets[bucket_count + last - first_hashed] & 1:
        last += 1
    return first, last + (first != 0)
