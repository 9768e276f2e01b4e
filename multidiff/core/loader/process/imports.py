"""Finds the GOT slots of an object's imported functions, and the functions that they are bound to."""

from multidiff.core.language import I64, U32, Bytes, Span, Struct, helper, kernel
from multidiff.core.language.primitives import is_machine, size_of, span_at, struct_at
from multidiff.core.loader.process.objects import (
    LoadedObject,
    contains_address,
    find_definition,
    find_object_at,
    get_major_version,
    has_dependency,
    is_same_object,
)
from multidiff.core.loader.process.symbols import (
    UNBOUNDED,
    Symbol,
    equals_string,
    get_table_address,
    get_tag_value,
    has_prefix,
)
from multidiff.core.support.text import Chars
from multidiff.core.system.portable import read_c_string
from multidiff.runtime.formats import elf

_DT_RELACOUNT = 0x6FFFFFF9
# GLOB_DAT and JUMP_SLOT.
_X86_SLOT_TYPES, _AARCH64_SLOT_TYPES = (6, 7), (1025, 1026)


class _Relocation(Struct):
    slot: int
    type: U32
    symbol: U32
    addend: int


class Namespace(Struct):
    """The objects that an import can be bound to."""

    objects: Span[LoadedObject]
    is_audited: bool


@helper
def _get_relocations(loaded: LoadedObject, table_tag: int) -> Span[_Relocation]:
    """Omits the relative relocations, which come first and may number millions."""
    is_plt = table_tag == elf.DT_JMPREL
    count = get_tag_value(loaded.dynamic, elf.DT_PLTRELSZ if is_plt else elf.DT_RELASZ) // size_of(_Relocation)
    relative_count = 0 if is_plt else get_tag_value(loaded.dynamic, _DT_RELACOUNT)
    table = get_table_address(loaded.bias, loaded.dynamic, table_tag)
    return span_at(_Relocation, table, count)[min(relative_count, count) :]


@helper
def _get_symbol_tables(loaded: LoadedObject) -> tuple[Span[Symbol], int]:
    symbols = span_at(Symbol, get_table_address(loaded.bias, loaded.dynamic, elf.DT_SYMTAB), UNBOUNDED)
    return symbols, get_table_address(loaded.bias, loaded.dynamic, elf.DT_STRTAB)


@helper
def _fills_got_slot(relocation: _Relocation) -> bool:
    return relocation.type in _X86_SLOT_TYPES if is_machine("x86_64") else relocation.type in _AARCH64_SLOT_TYPES


@kernel
def find_got_slot(loaded: LoadedObject, name: Chars, table_tag: int) -> int:
    """Return the address of the slot for `name` in the relocation table DT_JMPREL or DT_RELA, or 0."""
    symbols, strings = _get_symbol_tables(loaded)
    for relocation in _get_relocations(loaded, table_tag):
        if _fills_got_slot(relocation) and equals_string(strings + symbols[relocation.symbol].name, name):
            return loaded.bias + relocation.slot
    return 0


@kernel
def find_import_name(loaded: LoadedObject, prefix: Chars) -> Bytes:
    """Return the name of the first function with a GOT slot that starts with `prefix`, or an empty string."""
    symbols, strings = _get_symbol_tables(loaded)
    for table_tag in (elf.DT_JMPREL, elf.DT_RELA):
        for relocation in _get_relocations(loaded, table_tag):
            if _fills_got_slot(relocation) and has_prefix(strings + symbols[relocation.symbol].name, prefix):
                return read_c_string(strings + symbols[relocation.symbol].name)
    return read_c_string(0)


@helper
def _is_cudart_of_other_version(candidate: LoadedObject, dependency: LoadedObject) -> bool:
    """cudart's symbol versions contain its major version, so an import cannot be bound to such a `candidate`."""
    version = get_major_version(candidate, "libcudart")
    return version >= 0 and get_major_version(dependency, "libcudart") not in (-1, version)


@kernel
def _predict_binding(loaded: LoadedObject, name: Bytes, slot: int, namespace: Namespace) -> int:
    """Return the function that a call through `slot` reaches, or 0 if lazy binding has more than one outcome."""
    target = span_at(I64, slot, 1)[0]
    if not contains_address(loaded, target) or target == find_definition(loaded, name):
        return target
    dependency, function, definition_count = struct_at(LoadedObject, 0), 0, 0
    for candidate in namespace.objects:
        if find_definition(candidate, name) and has_dependency(loaded, candidate):
            dependency = candidate
    for candidate in namespace.objects:
        if find_definition(candidate, name) and not _is_cudart_of_other_version(candidate, dependency):
            function, definition_count = find_definition(candidate, name), definition_count + 1
    return function if definition_count == 1 and not namespace.is_audited else 0


@kernel
def find_exporter(
    loaded: LoadedObject, prefix: Chars, excluded_prefix: Chars, namespace: Namespace
) -> tuple[bool, LoadedObject]:
    """Find the one object to which `loaded` binds all its imports whose names start with `prefix`.

    Returns whether there are such imports, and that object or null. A non-empty `excluded_prefix` omits imports.
    """
    symbols, strings = _get_symbol_tables(loaded)
    exporter = struct_at(LoadedObject, 0)
    for table_tag in (elf.DT_JMPREL, elf.DT_RELA):
        for relocation in _get_relocations(loaded, table_tag):
            name = strings + symbols[relocation.symbol].name
            if not _fills_got_slot(relocation) or not has_prefix(name, prefix):
                continue
            if excluded_prefix and has_prefix(name, excluded_prefix):
                continue
            function = _predict_binding(loaded, read_c_string(name), loaded.bias + relocation.slot, namespace)
            owner = find_object_at(namespace.objects, function)
            if not owner or (exporter and not is_same_object(owner, exporter)):
                return True, struct_at(LoadedObject, 0)
            exporter = owner
    return bool(exporter), exporter
