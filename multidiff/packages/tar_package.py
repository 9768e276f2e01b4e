"""A tar file as a package. With an `info` directory and bzip2, it is also the older format of conda packages."""

import posixpath
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, ClassVar

from multidiff.packages.archive_package import ArchivePackage, Insertion
from multidiff.packages.compression import StreamCompression
from multidiff.packages.decompression import peek_decompressed
from multidiff.packages.interface import Changes, PackageFile, WriteContext
from multidiff.packages.link_resolution import list_ancestors
from multidiff.packages.metadata.file_lists import is_metadata_path
from multidiff.packages.tar_archive import NewMember, TarArchive, TarEdits
from multidiff.packages.tar_headers import TarMember, create_member_info
from multidiff.packages.tar_storage import has_ustar_magic
from multidiff.runtime.errors import require
from multidiff.runtime.parallel import ProgressMeter
from multidiff.runtime.schema import FileType


class TarPackage(ArchivePackage):
    """Devices, FIFOs and hard links without a target are not among `files`. They are copied like other members."""

    format_name = "tar file"
    suffixes: ClassVar[tuple[str, ...]] = (
        *(".tar", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.zstd"),
        *(".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
    )

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        return (
            name.lower().endswith(cls.suffixes) or has_ustar_magic(header) or has_ustar_magic(peek_decompressed(header))
        )

    @contextmanager
    def open_file(self, file: PackageFile) -> Iterator[IO[bytes]]:
        archive, member = self._members[file]
        with self._translate_errors(), archive.open_member(member) as stream:
            yield stream

    def _open(self, cleanup: ExitStack) -> list[PackageFile]:
        self._archives = self._open_archives(cleanup)
        self.is_solid = any(archive.compression.is_compressed for archive in self._archives)
        self._members: dict[PackageFile, tuple[TarArchive, TarMember]] = {}
        for archive in self._archives:
            require(
                archive.has_end_marker, f"it is truncated at offset {archive.size}, before the end-of-archive marker"
            )
            for member in archive.members:
                if file := _describe_member(archive, member, self._get_compression(archive)):
                    self._members[file] = archive, member
        return list(self._members)

    def _open_archives(self, cleanup: ExitStack) -> list[TarArchive]:
        return [cleanup.enter_context(TarArchive(self.path, self.context, self.size))]

    def _get_compression(self, archive: TarArchive) -> StreamCompression:
        return archive.compression

    def _write_members(self, changes: Changes, output: Path, context: WriteContext) -> None:
        [archive] = self._archives
        self._write_archive(archive, self._create_edits(changes)[archive], output, context)

    def _write_archive(self, archive: TarArchive, edits: TarEdits, output: Path, context: WriteContext) -> None:
        chunks = archive.generate_chunks(edits, ProgressMeter(context.progress, archive.size))
        compression = self._get_compression(archive)
        with output.open("wb") as stream:
            stream.writelines(compression.compress_chunks(chunks, context.compression_effort, context.threads))

    def _create_edits(self, changes: Changes) -> dict[TarArchive, TarEdits]:
        edits = {archive: TarEdits() for archive in self._archives}
        for file, contents in changes.replaced.items():
            archive, member = self._members[file]
            edits[archive].replaced[member.target or member] = contents
        for file in (*changes.removed, *changes.relinked):
            archive, member = self._members[file]
            edits[archive].removed.add(member)
            if link_target := changes.relinked.get(file):
                info = create_member_info(member.path, tarfile.SYMTYPE, 0o777, member)
                info.linkname = link_target
                edits[archive].inserted.setdefault(member, []).append(NewMember(info))
        for insertion in self._plan_insertions(changes):
            archive, predecessor = self._members[self._find_predecessor(insertion)]
            member_type = tarfile.REGTYPE if insertion.contents else tarfile.DIRTYPE
            info = create_member_info(insertion.path, member_type, insertion.mode, self._members[insertion.template][1])
            edits[archive].inserted.setdefault(predecessor, []).append(NewMember(info, insertion.contents))
        return edits

    def _find_predecessor(self, insertion: Insertion) -> PackageFile:
        """GNU tar sets a directory's mode and time at the first member outside it, so no directory may be split."""
        ancestors = filter(None, map(self._files_by_path.get, list_ancestors(insertion.path)))
        has_entry = posixpath.dirname(insertion.template.relative_path) in self._files_by_path
        return next(ancestors, self.files[-1] if has_entry else insertion.template)


def _describe_member(archive: TarArchive, member: TarMember, compression: StreamCompression) -> PackageFile | None:
    data_member = member.target or member
    info = data_member.info
    if not member.path or not (info.isreg() or info.isdir() or info.issym()):
        return None
    file_type = FileType.REGULAR if info.isreg() else FileType.DIRECTORY if info.isdir() else FileType.LINK
    return PackageFile(
        member.path,
        file_type,
        info.size if info.isreg() else 0,
        info.mode & 0o7777,
        archive.estimate_stored_size(data_member) if info.isreg() else 0,
        compression,
        info.linkname if info.issym() else None,
        data_member,
        is_metadata_path(member.path),
    )
