"""Writes a store's member: the library's host code, with a descriptor and a trampoline into the store's loader."""

import posixpath
from pathlib import Path
from typing import NamedTuple

from multidiff.packing.editing.dependencies import add_dependency
from multidiff.packing.editing.loader_relinker import LoaderRelinker, compact_for_loader
from multidiff.packing.editing.store_import import find_spare_import, import_store_symbol
from multidiff.packing.host import Host
from multidiff.packing.libraries import self_check
from multidiff.packing.libraries.packable import Packable
from multidiff.packing.libraries.undo_writer import build_undo_record
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE, LibrarySpec
from multidiff.packing.stubs import trampolines
from multidiff.runtime import packed, stores
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.edits import Edits, Extent, create_edits
from multidiff.runtime.hosts.elf import splitting
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.elf.relinking import NewSection, NewSegment
from multidiff.runtime.hosts.linked import catch_field_overflow
from multidiff.runtime.ranges import Range, map_file

_SEGMENT_FLAGS = (elf.PF_R, elf.PF_R | elf.PF_X)
_ALIGNMENT = 8


class StoreLink(NamedTuple):
    """What a member must record about its store."""

    key: str
    directory: str
    """The store's directory, relative to the wheel or input directory."""
    manifest_offset: int
    """The address of the manifest, relative to the store's entry point."""


def can_use_store(packable: Packable) -> bool:
    """Return whether `$ORIGIN` leads to the store from every path at which the library is installed and loaded."""
    library, _, host = packable
    directory = posixpath.dirname(library.relative_path)
    is_installed_elsewhere = directory.partition("/")[0].endswith(".data")
    is_loaded_elsewhere = any(posixpath.dirname(alias) != directory for alias in library.aliases)
    has_unnormalized_path = not {"", ".", ".."}.isdisjoint(library.relative_path.split("/"))
    if is_installed_elsewhere or is_loaded_elsewhere or has_unnormalized_path:
        return False
    if not isinstance(host.file, LinkedElf) or host.is_program:
        return False
    try:
        find_spare_import(host.image)
        _compact_member(host, Extent(-1, Range(0, library.size)), "0" * stores.KEY_DIGITS, ".")
    except Malformed:
        return False
    return True


@catch_field_overflow()
def write_member(
    member: Packable, planned: LibrarySpec, member_index: int, store_link: StoreLink, output: Path
) -> bytes:
    """Write and check `output`. Return its undo record, which the store holds. Raises Malformed."""
    host, member_directory = member.host, posixpath.dirname(member.library.relative_path)
    with member.file.path.open("rb") as original, output.open("x+b") as written:
        relinker = _compact_member(
            host,
            Extent.from_file(original),
            store_link.key,
            posixpath.relpath(f"/{store_link.directory}", f"/{member_directory}"),
        )
        _add_descriptor(relinker, planned, member_index, store_link)
        record = build_undo_record(host.image.data, host.container_ranges, relinker)
        relinker.finish().write_into(written)
        self_check.check_host(host.file, host.containers, map_file(written.fileno()), record)
    return record


@catch_field_overflow()
def _compact_member(host: Host, source: Extent, key: str, directory: str) -> LoaderRelinker:
    return compact_for_loader(
        host.elf_file,
        source,
        host.moves,
        len(_SEGMENT_FLAGS),
        add_dependency(host.image, stores.format_store_name(key), directory),
    )


def _add_descriptor(relinker: LoaderRelinker, planned: LibrarySpec, member_index: int, store_link: StoreLink) -> None:
    """The trampoline is one page after the descriptor in memory, and so directly after it in the file."""
    image, reference = planned.host.image, stores.REFERENCE.pack(stores.REFERENCE_MAGIC, member_index)
    spare_import = find_spare_import(image)
    reserved_region = Range(relinker.reserve_addresses(planned.region_size), planned.region_size)
    descriptor, code = Edits(DESCRIPTORS_SIZE), Edits(len(trampolines.encode_indirect_jump(image.machine, 0, 0, 0)))
    code_start = len(reference) + DESCRIPTORS_SIZE + splitting.get_page_size(image)
    readable = [
        NewSection(packed.ARCHIVE_SECTION, 0, create_edits(reference)),
        NewSection(packed.MANIFEST_SECTION, len(reference), descriptor),
    ]
    sections = (readable, [NewSection(packed.CODE_SECTION, code_start, code)])
    base = relinker.add_segments(list(map(NewSegment, _SEGMENT_FLAGS, sections)), _ALIGNMENT)
    descriptor_address = base + len(reference)
    descriptor.writes.append(
        (
            0,
            planned.build_descriptors(
                descriptor_address, reserved_region, member_index, store_link.manifest_offset, spare_import.slot
            ),
        )
    )
    code.writes.append(
        (0, trampolines.encode_indirect_jump(image.machine, base + code_start, descriptor_address, spare_import.slot))
    )
    relinker.patches += [
        *planned.host.entry_point_patch.writes(base + code_start),
        import_store_symbol(image, spare_import, store_link.key),
    ]
