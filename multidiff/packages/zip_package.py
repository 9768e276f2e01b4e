"""A zip file as a package. Unchanged members keep their order, compressed bytes, names, dates, modes and owners."""

import re
import stat
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from multidiff.packages import zip_members
from multidiff.packages.archive_package import ArchivePackage
from multidiff.packages.compression import DEFLATE
from multidiff.packages.interface import Changes, PackageFile, WriteContext
from multidiff.packages.metadata.file_lists import is_metadata_path
from multidiff.runtime.errors import require
from multidiff.runtime.limits import MAX_PATH_LENGTH
from multidiff.runtime.parallel import ProgressMeter, map_in_order, split_into_stages
from multidiff.runtime.schema import FileType

_MAGIC = b"PK\x03\x04"
_DEFAULT_MODE = 0o644
_MEMBER_HEADERS_SIZE, _END_RECORD_SIZE = 76, 22
# Compressing a byte takes about this many times as long as copying it.
_COMPRESSION_COST = 30
# The signatures of a JAR file, a NuGet package and an MSIX package.
_SIGNATURE_PATH = re.compile(r"META-INF/[^/]+\.SF|\.signature\.p7s|AppxSignature\.p7x", re.IGNORECASE)


class ZipPackage(ArchivePackage):
    format_name = "zip file"
    suffixes = (".zip",)
    default_compression = DEFLATE
    _has_symbolic_links = True

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        return header.startswith(_MAGIC) or name.lower().endswith(cls.suffixes)

    @staticmethod
    def estimate_overhead(names: Iterable[str]) -> int:
        """Return the size of a zip file's headers. Each member has two, and both contain its name."""
        return _END_RECORD_SIZE + sum(_MEMBER_HEADERS_SIZE + 2 * len(name) for name in names)

    @contextmanager
    def open_file(self, file: PackageFile) -> Iterator[IO[bytes]]:
        with self._translate_errors(), zip_members.open_member(self._archive, self._infos[file]) as stream:
            yield stream

    def find_rewrite_obstacle(self) -> str | None:
        if signature := next(filter(_SIGNATURE_PATH.fullmatch, self._files_by_path), None):
            return f"it is signed by {signature}, which a change would invalidate"
        if offset := min((info.header_offset for info in self._infos.values()), default=0):
            return f"it has {offset} bytes before its first member, as a self-extracting archive does"
        return None

    def _open(self, cleanup: ExitStack) -> list[PackageFile]:
        self._archive = cleanup.enter_context(zipfile.ZipFile(self.path))
        infos = self._archive.infolist()
        self._budget.consume(sum(info.file_size for info in infos))
        stored_size = sum(info.compress_size for info in infos)
        require(stored_size <= self.size, f"its members overlap: they take {stored_size} of its {self.size} bytes")
        self._infos = {self._describe_member(info): info for info in infos}
        return list(self._infos)

    def _describe_member(self, info: zipfile.ZipInfo) -> PackageFile:
        name, mode, link_target = zip_members.decode_name(info), info.external_attr >> 16, None
        file_type = FileType.DIRECTORY if name.endswith("/") else FileType.REGULAR
        if self._has_symbolic_links and stat.S_ISLNK(mode) and info.file_size <= MAX_PATH_LENGTH:
            with zip_members.open_member(self._archive, info) as stream:
                file_type, link_target = FileType.LINK, stream.read().decode(errors="surrogateescape")
        return PackageFile(
            name.removesuffix("/").removeprefix("./"),
            file_type,
            info.file_size if file_type == FileType.REGULAR else 0,
            mode & 0o777 or _DEFAULT_MODE,
            info.compress_size,
            zip_members.COMPRESSIONS.get(info.compress_type, DEFLATE),
            link_target,
            is_metadata=self._is_metadata(name),
        )

    def _is_metadata(self, name: str) -> bool:
        return is_metadata_path(name)

    def _write_members(self, changes: Changes, output: Path, context: WriteContext) -> None:
        members = self._order_members(changes)
        changed_size = sum(contents.stat().st_size for _, contents in members if contents)
        compression_progress, copy_progress = split_into_stages(
            context.progress, _COMPRESSION_COST * changed_size, self.size
        )
        meter, old_infos = ProgressMeter(compression_progress, changed_size), set(self._infos.values())

        def prepare_member(index: int) -> zip_members.CompressedMember:
            (info, contents), path = members[index], context.scratch_directory / f"{index}.compressed"
            member = zip_members.CompressedMember(info, self.path, 0, info.extra)
            if info in old_infos:
                member = zip_members.locate_member(info, self.path)
            if not contents:
                return member
            return zip_members.compress_member(member, contents, path, context.compression_effort, meter)

        compressed = map_in_order(prepare_member, range(len(members)), context.threads)
        copy_meter = ProgressMeter(copy_progress, sum(member.info.compress_size for member in compressed))
        zip_members.write_archive(output, compressed, self._archive.comment, copy_meter)

    def _order_members(self, changes: Changes) -> list[tuple[zipfile.ZipInfo, Path | None]]:
        """Return each member of the output, with its contents if they are new. Metadata stays at the end."""
        inserted: Mapping[PackageFile, list[tuple[zipfile.ZipInfo, Path | None]]] = defaultdict(list)
        methods = (self._infos[file].compress_type for file in changes.replaced if file.compression.is_compressed)
        method = next(methods, zipfile.ZIP_DEFLATED)
        for path, contents, mode, template in self._plan_insertions(changes):
            name, file_type = (path, stat.S_IFREG) if contents else (f"{path}/", stat.S_IFDIR)
            info = zip_members.create_info(name, file_type | mode, self._infos[template])
            info.compress_type = method if contents else zipfile.ZIP_STORED
            inserted[template].append((info, contents))
        members, removed = [], set(changes.removed)
        for file, info in self._infos.items():
            members += [] if file in removed else [(info, changes.replaced.get(file))]
            members += inserted.get(file, ())
        return members
