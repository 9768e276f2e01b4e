"""Reads a file's exported symbols and kernel names, which show whether one file can replace another."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from multidiff.encoding.scan.identity import read_ptx_target
from multidiff.runtime.formats import ar, elf

_CUDA_KERNEL = 0x10
"""The flag in a symbol's `st_other` that marks a kernel."""
_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$]+)")
_GPU_IN_NAME = re.compile(rb"(?:sm|gfx)_?\d\d[0-9a-f]{0,2}", re.IGNORECASE)
MODULE_ENTRY = b"PyInit_"


class Exports(NamedTuple):
    """A file's exported symbols. All sets are empty if the exports are unknown, as for a program."""

    functions: frozenset[bytes] = frozenset()
    weak_functions: frozenset[bytes] = frozenset()
    """Kept separately, because the optimiser decides which templates and inline functions are emitted."""
    objects: frozenset[bytes] = frozenset()

    @property
    def primary_symbols(self) -> frozenset[bytes]:
        return self.functions or self.weak_functions or self.objects


def read_exports(data: memoryview) -> Exports:
    functions, weak_functions, objects = set(), set(), set()
    for image in _iter_elf_images(data):
        if image.type != elf.ET_REL and image.has_interpreter:
            continue
        for name, symbol in _iter_defined_symbols(
            image, elf.SHT_SYMTAB if image.type == elf.ET_REL else elf.SHT_DYNSYM
        ):
            if symbol.type in (elf.STT_FUNC, elf.STT_GNU_IFUNC) and symbol.binding == elf.STB_GLOBAL:
                # Python derives the name of an extension's entry point from its file name, so the suffix is ignored.
                functions.add(MODULE_ENTRY if name.startswith(MODULE_ENTRY) else name)
            elif symbol.type == elf.STT_FUNC and symbol.binding == elf.STB_WEAK:
                weak_functions.add(name)
            elif symbol.type == elf.STT_OBJECT and symbol.binding == elf.STB_GLOBAL:
                objects.add(name)
    return Exports(frozenset(functions), frozenset(weak_functions), frozenset(objects))


def read_kernel_names(data: memoryview) -> frozenset[bytes]:
    """Return the kernel names in GPU code, with GPU names removed. The set is empty if the kernels are unknown."""
    names = _PTX_KERNEL.findall(data) if read_ptx_target(data) else []
    for image in _iter_elf_images(data):
        for name, symbol in _iter_defined_symbols(image, elf.SHT_SYMTAB, elf.SHT_DYNSYM):
            if image.machine == elf.EM_CUDA and symbol.type == elf.STT_FUNC and symbol.other & _CUDA_KERNEL:
                names.append(name)
            elif image.machine == elf.EM_AMDGPU and name.endswith(b".kd"):
                names.append(name.removesuffix(b".kd"))
    return frozenset(_GPU_IN_NAME.sub(b"", name) for name in names)


def is_empty_cubin(data: memoryview) -> bool:
    """Return whether `data` is a cubin without any function."""
    image = elf.parse(data)
    if not image or image.machine != elf.EM_CUDA or not image.sections:
        return False
    return not any(section.flags & elf.SHF_EXECINSTR for section in image.sections)


def _iter_elf_images(data: memoryview) -> Iterator[elf.Elf]:
    images = (elf.parse(data[byte_range.start : byte_range.end]) for byte_range in ar.list_object_ranges(data))
    return (image for image in images if image and image.is_elf64_le)


def _iter_defined_symbols(image: elf.Elf, *table_types: int) -> Iterator[tuple[bytes, elf.Symbol]]:
    for table in image.sections:
        if table.type in table_types and table.link < len(image.sections):
            strings = bytes(image.read_section(image.sections[table.link])) + b"\0"
            for symbol in image.read_symbols(table):
                if symbol.section:
                    yield strings[symbol.name : strings.find(b"\0", symbol.name)], symbol
