"""Binds the stub to glibc without the dynamic loader, so that packing adds no symbol and no dependency to a library.

This module runs before the stub is bound, so it must not call libc or use a global or a local struct.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I64, Bytes, external, helper
from multidiff.core.language.primitives import address_of, call_at, span_at, struct_at
from multidiff.core.loader.manifest.layout import BindingRow, Manifest, get_bytes, get_rows
from multidiff.core.loader.process.startup import LinkMap, call_kernel, find_debug_record
from multidiff.core.loader.process.symbols import find_symbol, get_tag_value, is_glibc
from multidiff.core.support.text import Chars
from multidiff.core.system import libc
from multidiff.core.system.portable import read_c_string
from multidiff.core.system.process import STANDARD_ERROR
from multidiff.runtime.formats import elf


@external("resolver")
def _ifunc_resolver(hardware_capabilities: int, extension: int) -> int: ...


@external("write")
def _write(file: int, data: Chars, size: int) -> int: ...


@helper
def _get_first_object(vector: int) -> LinkMap:
    record = find_debug_record(vector)
    return record.first if record else struct_at(LinkMap, 0)


@helper
def find_glibc_function(name: Chars, vector: int) -> int:
    """Return glibc's definition of `name`, or 0. It bypasses interposers, for the reason in `system/isolation.py`."""
    link_map = _get_first_object(vector)
    while link_map:
        if is_glibc(link_map.bias, link_map.dynamic):
            symbol = find_symbol(link_map.bias, link_map.dynamic, name)
            if symbol and symbol.info & 0xF == elf.STT_GNU_IFUNC:
                return call_at(link_map.bias + symbol.value, _ifunc_resolver, get_tag_value(vector, libc.AT_HWCAP), 0)
            if symbol:
                return link_map.bias + symbol.value
        link_map = link_map.next
    return 0


@helper
def bind_to_glibc(manifest: Manifest, vector: int) -> bool:
    """Apply the stub's relocations, and return whether glibc has every required function."""
    for binding in get_rows(manifest, BindingRow, manifest.bindings):
        name = get_bytes(manifest, binding.name)
        target = find_glibc_function(name, vector) if name else address_of(manifest) + binding.target
        if not target and not binding.is_optional:
            return False
        span_at(I64, address_of(manifest) + binding.slot, 1)[0] = target
    return True


@helper
def log_without_bindings(message: Chars, address: int, vector: int, system_call_routine: int) -> None:
    """Write `message` to stderr, after the path of the file that is mapped at `address`."""
    write, path = find_glibc_function("write", vector), _find_path_at(address, vector)
    _write_text("multidiff: ", write, system_call_routine)
    _write_text(path if path else "a packed file", write, system_call_routine)
    _write_text(message, write, system_call_routine)


@helper
def _write_text(text: Chars, write: int, system_call_routine: int) -> None:
    if write:
        call_at(write, _write, STANDARD_ERROR, text, len(text))
    else:
        call_kernel(system_call_routine, libc.SYS_WRITE, STANDARD_ERROR, address_of(text), len(text))


@helper
def _find_path_at(address: int, vector: int) -> Bytes:
    """Return the path of the object that starts nearest below `address`. The main program's path is empty."""
    link_map, bias, name = _get_first_object(vector), 0, 0
    while link_map:
        if bias < link_map.bias <= address:
            bias, name = link_map.bias, link_map.name
        link_map = link_map.next
    return read_c_string(name)
