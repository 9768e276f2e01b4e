"""Packs one library or program: its containers are replaced by placeholders, and an archive and the stub are added."""

from multidiff.packing.batch import Library, create_scratch_directory
from multidiff.packing.host import Unpackable
from multidiff.packing.libraries import conda_prefix, elf_layout, self_check, windows_layout
from multidiff.packing.libraries.archiving import WrittenArchive, archive_containers, split_progress
from multidiff.packing.libraries.packable import Packable
from multidiff.packing.manifest.writer import LibrarySpec, ManifestWriter, build_library_spec
from multidiff.packing.outcomes import Outcome
from multidiff.packing.settings import Settings
from multidiff.packing.stubs.selection import select_stub
from multidiff.runtime.errors import Malformed
from multidiff.runtime.hosts.edits import Extent
from multidiff.runtime.hosts.elf.file import LinkedElf
from multidiff.runtime.hosts.linked import catch_field_overflow
from multidiff.runtime.hosts.pe.file import LinkedPe
from multidiff.runtime.ranges import map_file
from multidiff.runtime.reader import Reader

WOULD_NOT_SHRINK = "it would not shrink"

_LAYOUTS = {LinkedElf: elf_layout.build_layout, LinkedPe: windows_layout.build_layout}


def pack_library(packable: Packable, settings: Settings) -> Outcome:
    """Write and check the library's output, unless the outcome has a reason. The caller compares the sizes."""
    try:
        if outcome := _try_packing(packable, settings):
            return outcome
        host = conda_prefix.exclude_compressed_prefix(packable.host, packable.library.prefix_placeholder)
        packable = packable._replace(host=host)
    except Unpackable as error:
        return packable.make_unchanged_outcome(str(error))
    return _try_packing(packable, settings) or packable.make_unchanged_outcome(conda_prefix.HOLDS_PREFIX)


def _try_packing(packable: Packable, settings: Settings) -> Outcome | None:
    """Return None if the output would contain conda's build prefix."""
    (library, file, host), (archiving, checking) = packable, split_progress(settings)
    try:
        # The stub compresses to more than a quarter of its size.
        if 4 * host.device_size < select_stub(host.file, settings.effort).size:
            raise Unpackable(WOULD_NOT_SHRINK)
        with create_scratch_directory(library.output) as scratch:
            archive = archive_containers([(file, host.containers)], scratch / "archive", archiving)
            planned = _write_packed_file(packable, archive, settings)
        _check_packed_file(planned, library, checking)
    except conda_prefix.PrefixInOutput:
        outcome = None
    except (Unpackable, Malformed) as error:
        outcome = packable.make_unchanged_outcome(str(error))
    else:
        return packable.make_packed_outcome(archive.closed_sizes[0])
    # Windows cannot remove a mapped file, and the exception held a mapping until here.
    library.output.unlink(missing_ok=True)
    return outcome


@catch_field_overflow()
def _write_packed_file(packable: Packable, archive: WrittenArchive, settings: Settings) -> LibrarySpec:
    library, file, host = packable
    with Reader(archive.path) as reader:
        stub = select_stub(host.file, settings.effort, reader.index.usage.codec)
        planned = build_library_spec(file.name, host, reader.index, 0)
    with file.path.open("rb") as original, archive.path.open("rb") as stored, library.output.open("xb") as written:
        manifest_writer = ManifestWriter([planned], stub, archive)
        _LAYOUTS[type(host.file)](
            planned, stub, manifest_writer, Extent.from_file(original), Extent.from_file(stored)
        ).write_into(written)
    return planned


def _check_packed_file(planned: LibrarySpec, library: Library, settings: Settings) -> None:
    with library.output.open("rb") as written:
        data = map_file(written.fileno())
    conda_prefix.check_added_sections(data, library.prefix_placeholder)
    try:
        self_check.check_host(planned.host.file, planned.host.containers, data)
        self_check.check_code([planned], data, settings.threads, settings.progress)
    except Malformed as cause:
        raise Unpackable(f"the packed file failed its check: {cause}") from cause
