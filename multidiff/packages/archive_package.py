"""The base class of archive formats, which keeps the file lists inside an archive consistent with its files."""

import dataclasses
import functools
import posixpath
import stat
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.archive_formats import convert_format_errors
from multidiff.encoding.file_system import get_permissions
from multidiff.packages.compression import read_chunks
from multidiff.packages.expansion import ExpansionBudget
from multidiff.packages.interface import (
    DEFAULT_OPEN_CONTEXT,
    HEADER_SIZE,
    Changes,
    FileFilter,
    InvalidPackageError,
    OpenContext,
    Package,
    PackageFile,
    WriteContext,
    WriteResult,
)
from multidiff.packages.link_resolution import LinkResolver, list_ancestors
from multidiff.packages.metadata.file_list import normalize_path
from multidiff.packages.metadata.file_lists import FileLists, InstalledDistribution, ListEdits, get_list_type
from multidiff.packages.metadata.record import SIGNATURE_SUFFIXES, count_lines
from multidiff.runtime.errors import InputError, Malformed, convert_os_errors, require
from multidiff.runtime.limits import MAX_PATH_LENGTH, MIB
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order, split_into_stages
from multidiff.runtime.schema import FileType

MAX_LISTS_SIZE, MAX_LISTS_LINE_COUNT = 512 * MIB, 2_000_000
"""The limits for all file lists together, since a small archive can contain many large ones."""
_DIRECTORY_MODE = 0o755


class Insertion(NamedTuple):
    """A new member."""

    path: str
    contents: Path | None
    """None for a directory."""
    mode: int
    template: PackageFile
    """The member whose owner and time it gets: the last replaced file of its distribution."""


class ArchivePackage(Package):
    """A subclass implements `_open`, `open_file` and `_write_members`. Nothing is ever extracted under its own name."""

    has_nested_packages = True

    def __init__(self, path: Path, context: OpenContext = DEFAULT_OPEN_CONTEXT) -> None:
        self.path = path
        with ExitStack() as cleanup, convert_os_errors(InputError, path), self._translate_errors():
            self.size = path.stat().st_size
            self._budget = context.budget or ExpansionBudget(self.size)
            self.context = context._replace(budget=self._budget)
            self.files = self._open(cleanup)
            self._cleanup = cleanup.pop_all()

    @abstractmethod
    def _open(self, cleanup: ExitStack) -> list[PackageFile]:
        """Return the files in their stored order. `close` unwinds `cleanup`."""

    @abstractmethod
    def _write_members(self, changes: Changes, output: Path, context: WriteContext) -> None:
        """`changes` includes the metadata."""

    def extract_files(
        self,
        scratch_directory: Path,
        select: FileFilter | None = None,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> dict[PackageFile, Path]:
        return extract_regular_files(self, scratch_directory, select, threads, progress)

    def get_distribution(self, file: PackageFile) -> InstalledDistribution:
        """A file that extraction overwrites or puts outside the root is alone, so that it never shares a store."""
        if self._name_counts[file.relative_path] > 1 or not _is_safe_path(file.relative_path):
            return InstalledDistribution(root=str(id(file)))
        return self._find_distribution(file)

    def get_prefix_placeholder(self, file: PackageFile) -> bytes:
        return self._file_lists.get_prefix_placeholder(file.relative_path)

    def get_aliases(self, file: PackageFile) -> list[str]:
        paths = [name.relative_path for name in self._hard_links.get(file.inode, [file])]
        paths += [link for path in paths for link in self._links.find_links(path)]
        return [path for path in paths if path != file.relative_path]

    def check_rewritable(self) -> None:
        _ = self._file_lists

    def check_metadata(self, threads: int = 1, progress: Progress | None = None) -> list[str]:
        self.check_rewritable()
        regular = {file.relative_path: file for file in self.files if file.type == FileType.REGULAR}
        targets = {
            normalize_path(self._links.resolve_parent(file.relative_path)): regular.get(file.relative_path)
            or regular.get(self._links.resolve_path(file.relative_path))
            for file in self.files
            if file.type != FileType.DIRECTORY
        }
        file_lists = self._file_lists.list_installed()
        stages, messages = split_into_stages(progress, *(len(file_list.files) for file_list in file_lists)), []
        for file_list, stage in zip(file_lists, stages, strict=False):
            files = {key: target for key in file_list.files if (target := targets.get(key))}
            # The target of such a link is outside the archive, as in an installer's cache.
            external = {key for key in file_list.files if key in targets and key not in files}
            sizes = {key: file.size for key, file in files.items()}
            messages += file_list.check_files(sizes, lambda key: self.open_file(files[key]), threads, stage, external)  # noqa: B023
        return messages

    def write(self, changes: Changes, output: Path, context: WriteContext) -> WriteResult:
        self._check_added_paths(changes.added)
        removed_keys = {self._links.resolve_parent(file.relative_path) for file in changes.removed}
        edits = ListEdits(removed=removed_keys)
        for file, contents in changes.replaced.items():
            if self._files_by_path[file.relative_path] is file:
                for path in (file.relative_path, *self._links.find_links(file.relative_path)):
                    edits.changed[self._links.resolve_parent(path)] = contents
        for path, added in changes.added.items():
            for list_path in added.distribution.list_paths:
                edits.added.setdefault(list_path, {})[self._links.resolve_parent(path)] = added.contents
        signatures = [
            signature
            for list_path in self._file_lists.find_affected_lists(edits)
            for suffix in SIGNATURE_SUFFIXES
            if (signature := self._files_by_path.get(list_path + suffix))
        ]
        edits.removed.update(file.relative_path for file in signatures)
        updated_lists = self._file_lists.write_updated_lists(edits, context.scratch_directory)
        # An added file replaces a member of the same name.
        contents_by_path = updated_lists | {path: added.contents for path, added in changes.added.items()}
        replaced = {old: path for name, path in contents_by_path.items() if (old := self._files_by_path.get(name))}
        all_changes = dataclasses.replace(
            changes,
            replaced=changes.replaced | replaced,
            added={path: added for path, added in changes.added.items() if path not in self._files_by_path},
            removed=[*changes.removed, *signatures],
        )
        with self._translate_errors():
            self._write_members(all_changes, output, context)
        return WriteResult(output.stat().st_size, [file.relative_path for file in signatures])

    def close(self) -> None:
        self._cleanup.close()

    @functools.cached_property
    def _files_by_path(self) -> dict[str, PackageFile]:
        """The last member of each name, which is the one that extraction leaves."""
        return {file.relative_path: file for file in self.files}

    @functools.cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(file.relative_path for file in self.files)

    @functools.cached_property
    def _hard_links(self) -> dict[object, list[PackageFile]]:
        names = defaultdict(list)
        for file in self.files:
            if file.inode is not None:
                names[file.inode].append(file)
        return names

    @functools.cached_property
    def _links(self) -> LinkResolver:
        return LinkResolver({path: file.link_target for path, file in self._files_by_path.items() if file.link_target})

    @functools.cached_property
    def _file_lists(self) -> FileLists:
        files = [file for file in self._files_by_path.values() if file.is_metadata and file.type == FileType.REGULAR]
        list_types = {file: list_type for file in files if (list_type := get_list_type(file.relative_path))}
        with self._translate_errors():
            for file, list_type in list_types.items():
                list_type.check_size(file.size)
            size = sum(file.size for file in list_types)
            require(size <= MAX_LISTS_SIZE, f"its file lists have {size} bytes, and the limit is {MAX_LISTS_SIZE}")
            contents = {file: self._read_file(file) for file in list_types}
            self._check_lists([data for file, data in contents.items() if not file.relative_path.endswith(".json")])
            return FileLists(
                list_type(file.relative_path, contents[file], self._links.resolve_path)
                for file, list_type in list_types.items()
            )

    def _find_distribution(self, file: PackageFile) -> InstalledDistribution:
        return self._file_lists.get_distribution(self._links.resolve_parent(file.relative_path))

    def _check_lists(self, texts: Sequence[bytes]) -> None:
        """Raise Malformed if the line-based file lists exceed a limit together."""
        count = sum(map(count_lines, texts))
        require(
            count <= MAX_LISTS_LINE_COUNT, f"its file lists have {count} lines, and the limit is {MAX_LISTS_LINE_COUNT}"
        )

    def _check_added_paths(self, paths: Iterable[str]) -> None:
        """An extraction tool must not be led through a link by a member that this program adds."""
        for path in paths:
            for ancestor in list_ancestors(path):
                file = self._files_by_path.get(ancestor)
                if file and file.type != FileType.DIRECTORY:
                    raise self._create_error(f"{path} cannot be added, since {ancestor} is not a directory")

    def _plan_insertions(self, changes: Changes) -> list[Insertion]:
        replaced = {self.get_distribution(file): file for file in changes.replaced if not file.is_metadata}
        has_directory_entries = any(file.type == FileType.DIRECTORY for file in self.files)
        used_directories = {posixpath.dirname(path) for path in self._files_by_path} | self._files_by_path.keys()
        insertions = []
        for path, added in sorted(changes.added.items()):
            template, directory = replaced.get(added.distribution, self.files[-1]), posixpath.dirname(path)
            if has_directory_entries and directory and directory not in used_directories:
                used_directories.add(directory)
                insertions.append(Insertion(directory, None, _DIRECTORY_MODE, template))
            insertions.append(Insertion(path, added.contents, get_permissions(added.contents.stat()), template))
        return insertions

    def _read_file(self, file: PackageFile) -> bytes:
        with self.open_file(file) as stream:
            return stream.read(file.size)

    def _create_error(self, cause: str) -> InvalidPackageError:
        return InvalidPackageError(self.path, self.format_name, cause)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with convert_format_errors():
                yield
        except Malformed as cause:
            raise self._create_error(str(cause)) from cause


def extract_regular_files(
    package: Package, scratch_directory: Path, select: FileFilter | None, threads: int, progress: Progress | None
) -> dict[PackageFile, Path]:
    """Implement `Package.extract_files` with `open_file`. Hard links share one path.

    Unless the package is solid, unselected files are read too, which checks their checksums.
    """
    files, hard_links = [file for file in package.files if file.type == FileType.REGULAR], defaultdict(list)
    for file in files:
        hard_links[file if file.inode is None else file.inode].append(file)
    groups = list(hard_links.values())
    meter = ProgressMeter(progress, sum(names[0].size for names in groups))

    def extract_file(index: int) -> dict[PackageFile, Path]:
        names, path = groups[index], scratch_directory / f"{index}.original"
        with package.open_file(names[0]) as stream:
            header = stream.read(HEADER_SIZE)
            meter.advance(len(header))
            if select and not any([select(name, header) for name in names]):  # noqa: C419
                for size in [names[0].size - len(header)] if package.is_solid else map(len, read_chunks(stream)):
                    meter.advance(size)
                return {}
            with path.open("xb") as output:
                output.write(header)
                for chunk in read_chunks(stream):
                    meter.advance(output.write(chunk))
        path.chmod(names[0].mode & 0o777 | stat.S_IRUSR)
        return dict.fromkeys(names, path)

    results = map_in_order(extract_file, range(len(groups)), threads)
    meter.advance(0)
    paths = {file: path for result in results for file, path in result.items()}
    return {file: paths[file] for file in files if file in paths}


def _is_safe_path(path: str) -> bool:
    names = path.replace("\\", "/").split("/")
    return len(path) <= MAX_PATH_LENGTH and {"", ".", ".."}.isdisjoint(names) and not names[0].endswith(":")
