"""Lays out a packed Windows file: its own sections, then the stub, manifest, archive and undo record."""

from multidiff.packing.editing.guard_table import read_guard_table
from multidiff.packing.libraries.undo_writer import build_undo_record
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE, LibrarySpec, ManifestWriter
from multidiff.packing.stubs.stub import MemoryImage, Stub
from multidiff.packing.stubs.windows_stub import WindowsStub
from multidiff.runtime import packed
from multidiff.runtime.errors import require
from multidiff.runtime.formats import pe
from multidiff.runtime.hosts.edits import Edits, Extent, create_edits
from multidiff.runtime.hosts.linked import PAGE_SIZE
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.hosts.pe.rewriting import Rewriter
from multidiff.runtime.ranges import Range, align_up

_READ_ONLY, _CODE = pe.DATA | pe.READABLE, pe.CODE | pe.READABLE | pe.EXECUTABLE
_TABLE_ALIGNMENT = 8


def build_layout(
    library: LibrarySpec, stub: Stub, manifest_writer: ManifestWriter, source: Extent, archive: Extent
) -> Edits:
    host, file = library.host, library.host.file
    assert isinstance(file, LinkedPe) and isinstance(stub, WindowsStub)
    alignment = file.image.options.section_alignment
    require(alignment == PAGE_SIZE, f"its section alignment is {alignment}, and the loader needs {PAGE_SIZE}")
    rewriter = file.compact(source, host.moves, len(packed.WINDOWS_SECTIONS))
    code, data = Edits(len(stub.code.contents)), Edits(len(stub.data.contents))
    stub_address = rewriter.next_address - stub.code.address
    rewriter.add_section(packed.CODE_SECTION, _CODE, code, stub.data.address - stub.code.address)
    data.writes.append((0, stub.relocate_data(stub_address)))
    rewriter.add_section(packed.DATA_SECTION, _READ_ONLY | pe.WRITABLE, data, stub.data_size)
    constants = Edits(DESCRIPTORS_SIZE + manifest_writer.size)
    _add_tables(rewriter, constants, file.image, stub, stub_address)
    call_targets = {stub.trampoline, *stub.list_address_taken_functions()}
    rewriter.patches += host.entry_point_patch.writes(stub_address + stub.trampoline)
    if callback := file.find_first_tls_callback():
        # Replacing the first element, which has a base relocation already, leaves the array at its address.
        rewriter.patches += file.retarget_pointer(callback, stub_address + stub.tls_trampoline)
        call_targets.add(stub.tls_trampoline)
    if guard_table := read_guard_table(file):
        guard_table = guard_table.add_targets(stub_address + target for target in call_targets)
        rewriter.patches += guard_table.create_patches(file, _append_table(rewriter, constants, guard_table.rows).start)
    # This makes the archive's distance from the manifest equal in the file and in memory, which offline readers need.
    constants.size = align_up(constants.size, PAGE_SIZE)
    descriptor_address = rewriter.add_section(packed.MANIFEST_SECTION, _READ_ONLY, constants)
    archive_range = Range(
        rewriter.add_section(packed.ARCHIVE_SECTION, _READ_ONLY, create_edits(archive)), archive.byte_range.size
    )
    original_callback = callback.target - stub_address if callback else None
    with_trampoline = MemoryImage(
        stub.code.address, stub.build_code(descriptor_address - stub_address, original_callback)
    )
    code.writes.append((0, with_trampoline.contents))
    descriptor = library.build_descriptors(descriptor_address, Range(0, 0), 0, DESCRIPTORS_SIZE)
    constants.writes.insert(
        0,
        (
            0,
            descriptor
            + manifest_writer.serialize(
                descriptor_address + DESCRIPTORS_SIZE, stub_address, archive_range, with_trampoline
            ),
        ),
    )
    _add_undo_record(rewriter, file.data, host.container_ranges)
    return rewriter.finish()


def _add_tables(rewriter: Rewriter, section: Edits, image: pe.Pe, stub: WindowsStub, stub_address: int) -> None:
    """Copy the import and function tables into `section` and append the stub's rows: a file has one of each."""
    imports = [*image.read_import_rows(), *stub.relocate_imports(stub_address), (0, 0, 0, 0, 0)]
    functions = b"".join(pe.FUNCTION_ROW.pack(*row) for row in image.read_rows(pe.EXCEPTIONS, pe.FUNCTION_ROW))
    tables = {
        pe.IMPORTS: b"".join(pe.IMPORT_ROW.pack(*row) for row in imports),
        pe.EXCEPTIONS: functions + stub.relocate_function_table(stub_address),
    }
    for directory, table in tables.items():
        rewriter.directories[directory] = _append_table(rewriter, section, table)


def _append_table(rewriter: Rewriter, section: Edits, table: bytes) -> Range:
    """Append `table` to `section`, which is the next one to be added, and return its addresses."""
    start = section.size = align_up(section.size, _TABLE_ALIGNMENT)
    section.append(table)
    return Range(rewriter.next_address + start, len(table))


def _add_undo_record(rewriter: Rewriter, original: memoryview, containers: list[Range]) -> None:
    """Build the record twice: its size shifts the symbols that follow the sections, and so changes its contents."""
    record = Edits(len(build_undo_record(original, containers, rewriter)))
    rewriter.add_section(packed.UNDO_SECTION, _READ_ONLY | pe.DISCARDABLE, record)
    record.writes.append((0, build_undo_record(original, containers, rewriter)))
