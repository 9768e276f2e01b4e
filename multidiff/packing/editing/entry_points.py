"""Finds the first code that a linked file runs, which the loader replaces and then calls."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from multidiff.packing.editing.guard_table import read_guard_table
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.formats import elf
from multidiff.runtime.formats.dynamic import has_foreign_c_library
from multidiff.runtime.hosts.elf.constructors import find_first_array_constructor
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.elf.pointers import retarget_pointer
from multidiff.runtime.hosts.linked import LinkedFile, Patch
from multidiff.runtime.hosts.pe.file import OTHER_MACHINE, LinkedPe

_DT_FLAGS_1, _DF_1_PIE = 0x6FFFFFFB, 0x8000000
# `.ctors` begins and ends with a sentinel word.
_EMPTY_CTORS_SIZE = 16
_FORCE_INTEGRITY = 0x80
_GUI_SUBSYSTEM, _CONSOLE_SUBSYSTEM = 2, 3


class EntryPointPatch(NamedTuple):
    displaced: int
    """The address of the code that runs first now, or 0 if there is none."""
    writes: Callable[[int], Iterable[Patch]]
    """Returns the patches that make the given address run first."""


def find_entry_point(file: LinkedFile) -> EntryPointPatch:
    """Raises Malformed, with the reason why `file` cannot carry a loader."""
    if isinstance(file, LinkedPe):
        return _find_pe_entry_point(file)
    assert isinstance(file, LinkedElf)
    require(file.machine, "it is for another machine than x86-64 or AArch64")
    return _find_first_constructor(file.image)


def _find_first_constructor(image: elf.Elf) -> EntryPointPatch:
    """Before glibc 2.34 a program calls its own `_init` and ignores DT_INIT, so programs use `.init_array`."""
    entries, is_program = image.read_dynamic_entries(), image.has_interpreter
    is_pie = any(entry.tag == _DT_FLAGS_1 and entry.value & _DF_1_PIE for entry in entries)
    if not entries or (not is_program and (is_pie or image.type == elf.ET_EXEC)):
        raise Malformed("it is linked statically, so it could not ask the driver for its GPUs")
    require(not has_foreign_c_library(image), "it is linked against another C library than glibc")
    if is_program and any(section.size > _EMPTY_CTORS_SIZE for section in image.find_sections(".ctors")):
        raise Malformed("it has constructors in .ctors, which would run before its code is rebuilt")
    if not is_program and (init := next((entry for entry in entries if entry.tag == elf.DT_INIT), None)):
        return EntryPointPatch(init.value, lambda address: [init.build_patch(elf.DT_INIT, address)])
    if constructor := find_first_array_constructor(image):
        return EntryPointPatch(constructor.target, lambda address: retarget_pointer(image, constructor, address))
    terminators = [entry for entry in entries if entry.tag == elf.DT_NULL]
    if not is_program and len(terminators) > 1 and terminators[:2] == entries[entries.index(terminators[0]) :][:2]:
        return EntryPointPatch(0, lambda address: [terminators[0].build_patch(elf.DT_INIT, address)])
    raise Malformed("it has no constructor for the loader to replace")


def _find_pe_entry_point(file: LinkedPe) -> EntryPointPatch:
    options = file.image.options
    require(file.machine, OTHER_MACHINE)
    require(options.entry, "it has no entry point for the loader to replace")
    is_ordinary = options.subsystem in (_GUI_SUBSYSTEM, _CONSOLE_SUBSYSTEM)
    require(is_ordinary, f"it is not an ordinary Windows library or program: its subsystem is {options.subsystem}")
    require(not options.flags & _FORCE_INTEGRITY, "Windows loads it only with a signature")
    read_guard_table(file)
    if callback := file.find_first_tls_callback():
        is_internal = file.is_relocated(callback.slot) and file.get_file_offset(callback.target) is not None
        require(is_internal, f"its first TLS callback, at address {callback.slot:#x}, does not point into the file")
    return EntryPointPatch(options.entry, file.patch_entry_point)
