"""Adds a DT_NEEDED entry to a library, with the search path that finds the needed file."""

import os
import posixpath
from typing import NamedTuple

from multidiff.runtime.errors import require
from multidiff.runtime.formats import elf


class DynamicChange(NamedTuple):
    """Additions to the tables of the dynamic loader."""

    strings: bytes = b""
    """The bytes to append to `.dynstr`."""
    patches: tuple[tuple[int, bytes], ...] = ()
    overflow: bytes = b""
    """The new entries, if `.dynamic` has no spare entries for them."""


NO_DYNAMIC_CHANGE = DynamicChange()


def add_dependency(image: elf.Elf, soname: str, relative_directory: str) -> DynamicChange:
    """Append `soname` and its directory to their lists, so that every other dependency resolves as before.

    `relative_directory` is searched for every dependency, so it should hold no other libraries.
    """
    entries, strings_index = image.read_dynamic_entries(), image.find_dynamic_string_table()
    used_count = next((index for index, entry in enumerate(entries) if entry.tag == elf.DT_NULL), 0)
    by_tag = {entry.tag: entry for entry in entries[:used_count]}
    require(strings_index is not None and elf.DT_STRSZ in by_tag, "it has no dynamic section")
    require(not set(relative_directory) & set(":$"), f"a search path cannot hold the directory {relative_directory!r}")
    old_strings = bytes(image.read_section(image.sections[strings_index or 0]))
    added_strings, patches = os.fsencode(soname) + b"\0", []
    added_entries = [(elf.DT_NEEDED, len(old_strings))]
    # A new DT_RUNPATH would hide the DT_RPATH of this library, and those of the program and libraries that load it.
    path_entry = by_tag.get(elf.DT_RUNPATH) or by_tag.get(elf.DT_RPATH)
    search_path = old_strings[path_entry.value :].partition(b"\0")[0] if path_entry else b""
    directory = os.fsencode(f"$ORIGIN/{posixpath.normpath(relative_directory)}".removesuffix("/."))
    if directory not in search_path.split(b":"):
        path_offset = len(old_strings) + len(added_strings)
        if path_entry:
            patches.append(path_entry.build_patch(path_entry.tag, path_offset))
        else:
            added_entries.append((elf.DT_RPATH, path_offset))
        added_strings += b":".join(filter(None, [search_path, directory])) + b"\0"
    patches.append(by_tag[elf.DT_STRSZ].build_patch(elf.DT_STRSZ, len(old_strings) + len(added_strings)))
    spare_entries = entries[used_count:]
    # A library without a constructor may need the first spare entry for DT_INIT.
    has_constructor = elf.DT_INIT in by_tag or elf.DT_INIT_ARRAY in by_tag
    are_unused = all(entry.tag == elf.DT_NULL for entry in spare_entries)
    if has_constructor and are_unused and len(spare_entries) > len(added_entries):
        patches += [entry.build_patch(*row) for entry, row in zip(spare_entries, added_entries, strict=False)]
        return DynamicChange(added_strings, tuple(patches))
    return DynamicChange(added_strings, tuple(patches), b"".join(elf.DYNAMIC_ROW.pack(*row) for row in added_entries))
