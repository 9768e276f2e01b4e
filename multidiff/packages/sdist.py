"""The format that `multidiff sdist` writes. Its files are the uncompressed wheels that an installer gets from it."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from multidiff.encoding.archive_formats import convert_format_errors
from multidiff.packages.expansion import ExpansionBudget
from multidiff.packages.interface import (
    DEFAULT_OPEN_CONTEXT,
    FileFilter,
    InvalidPackageError,
    OpenContext,
    Package,
    PackageFile,
)
from multidiff.packages.tar_archive import TarArchive
from multidiff.runtime.errors import (
    DamagedArchiveError,
    InputError,
    Malformed,
    NewerArchiveError,
    NotAnArchiveError,
    convert_os_errors,
    escape_text,
    require,
)
from multidiff.runtime.files.publishing import create_staging_directory, get_temporary_directory
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import FileType
from multidiff.runtime.sdist.manifest import ARCHIVE_NAME, BACKEND_DIRECTORY, GZIP_NAME, MANIFEST_NAME, parse_manifest
from multidiff.runtime.wheels.index_view import WheelIndex
from multidiff.runtime.wheels.rebuilding import WheelRebuilder

# The gzip header, whose only optional field is the name.
_HEADER = re.compile(rb"\x1f\x8b\x08\x08.{6}" + re.escape(GZIP_NAME.encode()) + rb"\0", re.DOTALL)
_WHEEL_HEADER = b"PK\3\4"
_MAX_MANIFEST_SIZE = 256 * MIB


class Sdist(Package):
    format_name = "sdist"
    is_writable = False
    has_nested_packages = True
    is_solid = True

    def __init__(self, path: Path, context: OpenContext = DEFAULT_OPEN_CONTEXT) -> None:
        self.path, self._rebuild_lock = path, threading.Lock()
        with convert_os_errors(InputError, path):
            self.size = path.stat().st_size
        self._budget = context.budget or ExpansionBudget(self.size)
        self.context = context._replace(budget=self._budget)
        parent_directory = context.scratch_directory or get_temporary_directory()
        with ExitStack() as cleanup:
            self._scratch_directory = cleanup.enter_context(
                create_staging_directory(parent_directory, parent_directory)
            )
            self._archive_path = self._scratch_directory / ARCHIVE_NAME
            with self._translate_errors():
                manifest_names = self._extract_archive()
                self._reader = cleanup.enter_context(Reader(self._archive_path, cache_size=0))
                self._list_wheels(manifest_names)
            self._cleanup = cleanup.pop_all()

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        return bool(_HEADER.match(header))

    def write_original(self, name: str, path: Path, threads: int, progress: Progress | None) -> None:
        """Write the wheel `name` to the new `path`, compressed as it was in the input of `multidiff sdist`."""
        with self._translate_errors(), self._reader.report_damage(name):
            WheelRebuilder(self._reader, self.wheels[name], threads).write_original(path, progress)

    @contextmanager
    def open_file(self, file: PackageFile) -> Iterator[IO[bytes]]:
        with create_staging_directory(self._scratch_directory, self._scratch_directory) as directory:
            # Each rebuild uses all cores.
            with self._rebuild_lock:
                self._write_file(file, directory / "wheel", resolve_thread_count(None), None)
            with (directory / "wheel").open("rb") as stream:
                yield stream

    def extract_files(
        self,
        scratch_directory: Path,
        select: FileFilter | None = None,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> dict[PackageFile, Path]:
        files = [file for file in self.files if not select or select(file, _WHEEL_HEADER)]
        paths = {file: scratch_directory / f"{index}.original" for index, file in enumerate(files)}
        for file, stage in zip(files, split_into_stages(progress, *(file.size for file in files)), strict=True):
            self._write_file(file, paths[file], threads, stage)
        return paths

    def close(self) -> None:
        self._cleanup.close()

    def _write_file(self, file: PackageFile, path: Path, threads: int, progress: Progress | None) -> None:
        with self._translate_errors(), self._reader.report_damage(file.relative_path):
            WheelRebuilder(self._reader, self.wheels[file.relative_path], threads).write_uncompressed(path, progress)

    def _extract_archive(self) -> list[str]:
        """Copy the archive out of the tarball, and return the names of the manifest's wheels."""
        with TarArchive(self.path, self.context, self.size) as tar, convert_format_errors():
            members = {member.path.partition("/")[2]: member for member in tar.members if member.info.isreg()}
            archive, manifest = (members.get(f"{BACKEND_DIRECTORY}/{name}") for name in (ARCHIVE_NAME, MANIFEST_NAME))
            if not archive or not manifest:
                raise Malformed(f"it lacks {BACKEND_DIRECTORY}/{MANIFEST_NAME if archive else ARCHIVE_NAME}")
            with tar.open_member(archive) as source, self._archive_path.open("xb") as output:
                shutil.copyfileobj(source, output)
            with tar.open_member(manifest) as source:
                return [entry.name for entry in parse_manifest(source.read(_MAX_MANIFEST_SIZE))]

    def _list_wheels(self, manifest_names: list[str]) -> None:
        reader = self._reader
        reader.check_envelope()
        self._budget.consume(sum(reader.index.file_sizes))
        self.wheels = {wheel.name: wheel for wheel in WheelIndex(reader.index).wheels.values()}
        require(sorted(self.wheels) == sorted(map(str, manifest_names)), "its manifest does not match its archive")
        require(not any(set(name) & set("/\\:") for name in self.wheels), "a wheel's name is not a plain file name")
        with reader.report_damage():
            sizes = {
                name: WheelRebuilder(reader, wheel, 1).uncompressed_skeleton.size for name, wheel in self.wheels.items()
            }
        modes, total_size = reader.index.files.mode, sum(sizes.values())
        self.files = [
            PackageFile(
                name, FileType.REGULAR, size, modes[self.wheels[name].layout_file], self.size * size // total_size
            )
            for name, size in sizes.items()
        ]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """The archive's errors name a temporary file, which users never see."""
        try:
            yield
        except (Malformed, DamagedArchiveError, NotAnArchiveError, NewerArchiveError) as error:
            cause = str(error).replace(escape_text(self._archive_path), ARCHIVE_NAME)
            if isinstance(error, NewerArchiveError):
                raise NewerArchiveError(f"{escape_text(self.path)}: {cause}") from error
            raise InvalidPackageError(self.path, self.format_name, cause) from error
