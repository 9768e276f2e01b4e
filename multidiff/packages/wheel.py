"""The wheel format: a zip file that is one Python distribution, with a RECORD of all its files."""

import functools
from collections.abc import Sequence

from multidiff.packages.interface import PackageFile
from multidiff.packages.metadata import record
from multidiff.packages.metadata.file_lists import InstalledDistribution
from multidiff.packages.zip_package import ZipPackage
from multidiff.runtime.parallel import Progress
from multidiff.runtime.schema import FileType


class Wheel(ZipPackage):
    format_name = "wheel"
    suffixes = (".whl",)
    has_nested_packages = False
    # Installers write a link's target as the contents of a regular file.
    _has_symbolic_links = False

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        """The name decides, so that the empty file of a failed build is an invalid wheel and not an ordinary file."""
        return name.lower().endswith(cls.suffixes)

    def check_rewritable(self) -> None:
        if len({info.filename for info in self._infos.values()}) < len(self._infos):
            raise self._create_error("two of its members have the same name")
        if len(self._top_records) != 1:
            raise self._create_error(f"it has {len(self._top_records)} .dist-info/RECORD files, expected 1")
        with self._translate_errors():
            record.Record.check_size(sum(file.size for file in self._records))
        super().check_rewritable()

    def check_metadata(self, threads: int = 1, progress: Progress | None = None) -> list[str]:
        """Vendored RECORDs are skipped, since vendoring usually edits or omits their files."""
        self.check_rewritable()
        top_record = self._file_lists.get_list(self._top_records[0].relative_path)
        files = {file.relative_path: file for file in self.files if file.type == FileType.REGULAR}
        unlisted = [
            f"{path}: is not listed in {top_record.path}"
            for path, file in files.items()
            if not file.is_metadata and not top_record.has_file(path)
        ]
        sizes = {path: file.size for path, file in files.items()}
        return unlisted + top_record.check_files(sizes, lambda path: self.open_file(files[path]), threads, progress)

    def find_rewrite_obstacle(self) -> None:
        """A wheel's signatures are dropped instead."""

    def _find_distribution(self, file: PackageFile) -> InstalledDistribution:
        return InstalledDistribution(
            tuple(top_record.relative_path for top_record in self._top_records), is_python_package=True
        )

    def _is_metadata(self, name: str) -> bool:
        return record.is_record_or_signature(name)

    def _check_lists(self, texts: Sequence[bytes]) -> None:
        record.check_line_count(b"".join(texts))

    @functools.cached_property
    def _records(self) -> list[PackageFile]:
        return [file for file in self.files if file.is_metadata and record.Record.has_path_pattern(file.relative_path)]

    @functools.cached_property
    def _top_records(self) -> list[PackageFile]:
        return [file for file in self._records if file.relative_path.count("/") == 1]
