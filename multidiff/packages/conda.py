"""The `.conda` format: a zip file with two zstd-compressed tar files, for the `info` directory and for the rest."""

import dataclasses
import re
from contextlib import ExitStack
from pathlib import Path

from multidiff.packages.compression import ZSTD, StreamCompression
from multidiff.packages.interface import Changes, InvalidPackageError, PackageFile, WriteContext
from multidiff.packages.tar_archive import TarArchive, TarEdits
from multidiff.packages.tar_package import TarPackage
from multidiff.packages.zip_package import ZipPackage
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.parallel import split_into_stages

_COMPONENT_KINDS = ("info", "pkg")
_FIRST_MEMBER = re.compile(
    rb"PK\x03\x04.{26}(?:(?:info|pkg)-[ -~]+\.tar\.zst|metadata\.json.*conda_pkg_format_version)", re.DOTALL
)
_FORMAT_VERSION, _MAX_METADATA_SIZE = re.compile(rb'"conda_pkg_format_version"\s*:\s*2\b'), 1 << 16
# Conda's tools compress at level 19, so a lower level would enlarge the files that do not change.
_CONDA_ZSTD = dataclasses.replace(ZSTD, levels=(3, 19, 19))


class CondaPackage(TarPackage):
    format_name = "conda package"
    suffixes = (".conda",)

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        return name.lower().endswith(cls.suffixes) or bool(_FIRST_MEMBER.match(header))

    def _open_archives(self, cleanup: ExitStack) -> list[TarArchive]:
        self._components: dict[TarArchive, PackageFile] = {}
        try:
            self._container = cleanup.enter_context(ZipPackage(self.path, self.context))
            self._check_version()
            for file in map(self._find_component, _COMPONENT_KINDS):
                with self._container.open_file(file) as stream:
                    self._components[cleanup.enter_context(TarArchive(stream, self.context, file.stored_size))] = file
        except InvalidPackageError as error:
            raise Malformed(error.cause) from error
        return list(self._components)

    def _check_version(self) -> None:
        for file in (file for file in self._container.files if file.relative_path == "metadata.json"):
            with self._container.open_file(file) as stream:
                is_supported = _FORMAT_VERSION.search(stream.read(_MAX_METADATA_SIZE))
            require(is_supported, "its metadata.json does not have conda_pkg_format_version 2")

    def _find_component(self, kind: str) -> PackageFile:
        files = [file for file in self._container.files if re.fullmatch(rf"{kind}-[^/]*\.tar\.zst", file.relative_path)]
        require(len(files) == 1, f"it has {len(files)} {kind}-*.tar.zst members, expected 1")
        return files[0]

    def _get_compression(self, archive: TarArchive) -> StreamCompression:
        return _CONDA_ZSTD

    def _write_members(self, changes: Changes, output: Path, context: WriteContext) -> None:
        """A component that does not change keeps its compressed bytes."""
        edits = {archive: edits for archive, edits in self._create_edits(changes).items() if edits != TarEdits()}
        container_changes = Changes()
        stages = split_into_stages(context.progress, *(archive.size for archive in edits))
        for index, (archive, stage) in enumerate(zip(edits, stages, strict=True)):
            path = container_changes.replaced[self._components[archive]] = context.scratch_directory / f"{index}.zst"
            self._write_archive(archive, edits[archive], path, context._replace(progress=stage))
        self._container.write(container_changes, output, context._replace(progress=None))
