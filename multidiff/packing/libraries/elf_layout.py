"""Lays out a packed ELF file: its original segments, and then three for the archive, the manifest and the stub."""

from multidiff.packing.editing.loader_relinker import compact_for_loader
from multidiff.packing.libraries.undo_writer import build_undo_record
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE, LibrarySpec, ManifestWriter
from multidiff.packing.stubs import debug_frames
from multidiff.packing.stubs.stub import MemoryImage, Stub
from multidiff.runtime import packed
from multidiff.runtime.formats import elf
from multidiff.runtime.hosts.edits import Edits, Extent, create_edits
from multidiff.runtime.hosts.elf.relinking import NewSection, NewSegment
from multidiff.runtime.hosts.linked import PAGE_SIZE
from multidiff.runtime.ranges import Range, align_up

_MANIFEST_ALIGNMENT = 64
_SEGMENT_FLAGS = (elf.PF_R, elf.PF_R | elf.PF_X, elf.PF_R | elf.PF_W)


def build_layout(
    library: LibrarySpec, stub: Stub, manifest_writer: ManifestWriter, source: Extent, archive: Extent
) -> Edits:
    """The library descriptor, the manifest and the stub's constants share a segment with the archive, and follow it."""
    host = library.host
    relinker = compact_for_loader(host.elf_file, source, host.moves, len(_SEGMENT_FLAGS))
    reserved_region = Range(relinker.reserve_addresses(library.region_size), library.region_size)
    descriptor_start = align_up(archive.byte_range.size, _MANIFEST_ALIGNMENT)
    manifest_end = descriptor_start + DESCRIPTORS_SIZE + manifest_writer.size
    stub_start = align_up(manifest_end - stub.constants.address, PAGE_SIZE)
    after_manifest = bytes(stub_start + stub.constants.address - manifest_end) + stub.constants.contents
    constants, code = Edits(manifest_end + len(after_manifest) - descriptor_start), Edits(len(stub.code.contents))
    readable = [
        NewSection(packed.ARCHIVE_SECTION, 0, create_edits(archive)),
        NewSection(packed.MANIFEST_SECTION, descriptor_start, constants),
    ]
    executable = [NewSection(packed.CODE_SECTION, stub_start + stub.code.address, code)]
    writable = [NewSection(packed.DATA_SECTION, stub_start + stub.data.address, create_edits(stub.data.contents))]
    segments = map(NewSegment, _SEGMENT_FLAGS, (readable, executable, writable))
    base = relinker.add_segments(list(segments), PAGE_SIZE)
    descriptor_address, stub_address = base + descriptor_start, base + stub_start
    with_trampoline = MemoryImage(stub.code.address, stub.build_code(descriptor_address - stub_address))
    manifest = manifest_writer.serialize(
        descriptor_address + DESCRIPTORS_SIZE,
        stub_address,
        Range(base, archive.byte_range.size),
        with_trampoline,
        after_manifest,
    )
    constants.writes.append(
        (0, library.build_descriptors(descriptor_address, reserved_region, 0, DESCRIPTORS_SIZE) + manifest)
    )
    code.writes.append((0, with_trampoline.contents))
    relinker.patches += host.entry_point_patch.writes(stub_address + stub.trampoline)
    frames = debug_frames.build_debug_frames(stub.frames.contents, stub_address + stub.frames.address)
    if frames and not host.file.find_sections(debug_frames.SECTION):
        relinker.add_unloaded_section(debug_frames.SECTION, frames)
    relinker.add_unloaded_section(
        packed.UNDO_SECTION, build_undo_record(host.image.data, host.container_ranges, relinker)
    )
    return relinker.finish()
