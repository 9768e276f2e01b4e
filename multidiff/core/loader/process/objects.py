"""Lists the ELF objects of this process, and reads their segments, names and definitions."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U8, U16, Bytes, Span, Struct, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of, is_below, local, span_at, struct_at
from multidiff.core.loader.process.symbols import (
    UNBOUNDED,
    ElfSegment,
    equals_string,
    find_segment,
    find_symbol,
    get_soname_address,
    get_table_address,
)
from multidiff.core.support.arena import Arena, allocate_zeros
from multidiff.core.support.text import Chars, find_substring, parse_leading_number, starts_with
from multidiff.core.system.portable import read_c_string
from multidiff.runtime.formats import elf

_RTLD_LAZY, _RTLD_NOLOAD, _RTLD_NODELETE = 1, 4, 0x1000


class LoadedObject(Struct):
    """The first four fields match glibc's `struct dl_phdr_info`."""

    bias: int
    path: int
    segment_table: int
    segment_count: U16
    dynamic: int


class _ObjectList(Struct):
    objects: Span[LoadedObject]
    count: int


@external("dl_iterate_phdr")
def _dl_iterate_phdr(visit: int, object_list: _ObjectList) -> I32: ...


# Before glibc 2.34 it is in libdl, which every CUDA and HIP runtime depends on.
@external("dlopen", is_weak=True)
def _dlopen(path: int, flags: I32) -> int: ...


@callback
def _append_object(info: LoadedObject, info_size: int, object_list: _ObjectList) -> I32:
    if object_list.count < len(object_list.objects):
        loaded = object_list.objects[object_list.count]
        dynamic = find_segment(info.segment_table, info.segment_count, elf.PT_DYNAMIC)
        loaded.bias, loaded.path = info.bias, info.path
        loaded.segment_table, loaded.segment_count = info.segment_table, info.segment_count
        loaded.dynamic = info.bias + dynamic.address if dynamic else 0
    object_list.count += 1
    return 0


@kernel
def list_objects(arena: Arena) -> Span[LoadedObject]:
    """Return the objects in load order. The list is stable only in a constructor, where `dlclose` is excluded."""
    object_list = local(_ObjectList)
    _dl_iterate_phdr(address_of(_append_object), object_list)
    object_list.objects, object_list.count = allocate_zeros(arena, LoadedObject, object_list.count), 0
    _dl_iterate_phdr(address_of(_append_object), object_list)
    return object_list.objects


@helper
def is_main_program(loaded: LoadedObject) -> bool:
    return not read_c_string(loaded.path)


@helper
def is_same_object(first: LoadedObject, second: LoadedObject) -> bool:
    """Return False if either is null."""
    return bool(first) and bool(second) and first.dynamic == second.dynamic


@helper
def get_segments(loaded: LoadedObject) -> Span[ElfSegment]:
    return span_at(ElfSegment, loaded.segment_table, loaded.segment_count)


@helper
def get_segment_memory(loaded: LoadedObject, segment: ElfSegment) -> Bytes:
    return span_at(U8, loaded.bias + segment.address, segment.memory_size)


@kernel
def contains_address(loaded: LoadedObject, address: int) -> bool:
    for segment in get_segments(loaded):
        if segment.type == elf.PT_LOAD and is_below(address - loaded.bias - segment.address, segment.memory_size):
            return True
    return False


@kernel
def find_object_at(objects: Span[LoadedObject], address: int) -> LoadedObject:
    for loaded in objects:
        if contains_address(loaded, address):
            return loaded
    return struct_at(LoadedObject, 0)


@helper
def get_soname(loaded: LoadedObject) -> Bytes:
    return read_c_string(get_soname_address(loaded.bias, loaded.dynamic))


@helper
def has_dependency(loaded: LoadedObject, dependency: LoadedObject) -> bool:
    """Return whether a DT_NEEDED entry of `loaded` names `dependency`."""
    words, soname = span_at(I64, loaded.dynamic, UNBOUNDED), get_soname(dependency)
    strings = get_table_address(loaded.bias, loaded.dynamic, elf.DT_STRTAB)
    while words[0] and not (words[0] == elf.DT_NEEDED and equals_string(strings + words[1], soname)):
        words = words[2:]
    return words[0] != 0


@kernel
def get_major_version(loaded: LoadedObject, stem: Chars) -> int:
    """Return 12 for the soname `STEM.so.12`, or `STEM-0a1b2c3d.so.12.8` as auditwheel renames it; otherwise -1."""
    name = get_soname(loaded) if loaded else read_c_string(0)
    stem_end = find_substring(name, ".so.")
    has_stem = starts_with(name, stem) and stem_end >= len(stem)
    if not has_stem or (stem_end > len(stem) and name[len(stem)] != ord("-")):
        return -1
    return parse_leading_number(name[stem_end + len(".so.") :])[0]


@kernel
def find_definition(loaded: LoadedObject, name: Chars) -> int:
    symbol = find_symbol(loaded.bias, loaded.dynamic, name)
    return loaded.bias + symbol.value if symbol else 0


@helper
def can_pin() -> bool:
    return address_of(_dlopen) != 0


@kernel
def pin_object(loaded: LoadedObject) -> bool:
    """Prevent `loaded` from being unloaded, and return whether that succeeded."""
    return can_pin() and _dlopen(loaded.path, _RTLD_LAZY | _RTLD_NOLOAD | _RTLD_NODELETE) != 0
