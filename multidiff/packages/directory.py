"""A directory tree, or a single file, as a package. It is written as a copy or in place."""

import functools
import os
import shutil
import stat
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from multidiff.encoding import file_system
from multidiff.packages import file_tree
from multidiff.packages.interface import (
    DEFAULT_OPEN_CONTEXT,
    HEADER_SIZE,
    Changes,
    FileFilter,
    OpenContext,
    Package,
    PackageFile,
    WriteContext,
    WriteResult,
)
from multidiff.packages.metadata.file_lists import (
    FileLists,
    InstalledDistribution,
    ListEdits,
    get_list_type,
    is_metadata_path,
)
from multidiff.packages.metadata.journal import read_pending_edits
from multidiff.packages.publication import Publication, inherit_mode, recover_lists
from multidiff.packages.staging import remove_if_abandoned
from multidiff.runtime.errors import InputError, OutputError, convert_os_errors, escape_text
from multidiff.runtime.files.names import name_to_path, path_to_name
from multidiff.runtime.parallel import Progress, ProgressMeter, split_into_stages
from multidiff.runtime.schema import FileType

_FILE_TYPES = {stat.S_IFREG: FileType.REGULAR, stat.S_IFDIR: FileType.DIRECTORY, stat.S_IFLNK: FileType.LINK}


class Directory(Package):
    """A symbolic link that an installer made instead of a file, as `uv --link-mode symlink` does, is a regular file.

    Rewriting it in place replaces the link, and leaves its target in the installer's cache unchanged.
    """

    format_name = "directory"
    is_archive = False
    has_nested_packages = True

    def __init__(self, path: Path, context: OpenContext = DEFAULT_OPEN_CONTEXT) -> None:
        with convert_os_errors(InputError, path):
            self.root_status = path.stat()
        if stat.S_IFMT(self.root_status.st_mode) not in _FILE_TYPES:
            raise InputError(f"{escape_text(path)}: is not a regular file or a directory")
        self.path, self.root, self.context = path, path.resolve(), context
        self.is_single_file = stat.S_ISREG(self.root_status.st_mode)
        self._tree = file_tree.FileTree({}, []) if self.is_single_file else file_tree.scan_tree(self.root)
        self._is_in_place = False

    @classmethod
    def open_in_place(cls, paths: Sequence[Path]) -> list["Directory"]:
        """Open `paths` with the file lists in and above any of them, and finish what an interrupted run left.

        An input is omitted if it is in another, or if it is a link to one, as when `lib*.so*` is expanded.
        """
        directories = [cls(path) for path in paths]
        owner_ids = {directory.root_status.st_uid for directory in directories}
        owner_ids |= {path.lstat().st_uid for path in paths}
        list_paths = file_tree.find_enclosing_lists([*paths, *file_tree.find_environment_links(paths)], owner_ids)
        list_paths.update(path for directory in directories for path in directory._list_paths)
        recover_lists(list_paths)
        file_lists = FileLists.from_paths(list_paths)
        for directory in directories:
            directory.file_lists = file_lists
            if directory.is_single_file:
                chain = map(file_tree.resolve_parent, file_tree.follow_links(directory.path))
                directory.root = next(filter(directory._is_installer_link, chain), directory.root)
            for staging_directory in directory._tree.staging_directories:
                remove_if_abandoned(staging_directory)
        by_root = {
            source.root: source for source in sorted(directories, key=lambda source: not source.path.is_symlink())
        }
        group = [source for source in directories if by_root[source.root] is source]
        group = [source for source in group if by_root.keys().isdisjoint(source.root.parents)]
        links = [link for directory in group for link in directory._list_symbolic_links()]
        links += (file_tree.resolve_parent(path) for path in paths if path.is_symlink())
        for parent in sorted({directory.root.parent for directory in group if directory.is_single_file}):
            links += file_tree.list_symbolic_links(parent)
        symbolic_links = file_tree.index_symbolic_links(links)
        for directory in group:
            directory._is_in_place, directory._symbolic_links = True, symbolic_links
            if cache := next(filter(file_tree.is_installer_cache, (directory.root, *directory.root.parents)), None):
                raise OutputError(f"{escape_text(directory.path)}: is in the shared package cache {escape_text(cache)}")
        return group

    @classmethod
    def has_format(cls, name: str, header: bytes) -> bool:
        return False

    @functools.cached_property
    def files(self) -> list[PackageFile]:  # type: ignore[override]
        return list(self._locations)

    @functools.cached_property
    def size(self) -> int:  # type: ignore[override]
        return sum(file.size for file in self.files)

    @functools.cached_property
    def file_lists(self) -> FileLists:
        return FileLists.from_paths(self._list_paths)

    def get_path(self, file: PackageFile) -> Path:
        return self._locations[file][0]

    def get_status(self, file: PackageFile) -> os.stat_result:
        """Return the status that `file` had when it was listed."""
        return self._locations[file][1]

    def get_output_path(self, path: Path, output: Path) -> Path:
        """Return the path in a copy at `output` that corresponds to `path` under `root`."""
        return output / path.relative_to(self.root)

    @contextmanager
    def open_file(self, file: PackageFile) -> Iterator[IO[bytes]]:
        with convert_os_errors(InputError, self.get_path(file)):
            stream = self.get_path(file).open("rb")
        with stream:
            yield stream

    def extract_files(
        self,
        scratch_directory: Path,
        select: FileFilter | None = None,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> dict[PackageFile, Path]:
        """Return the files' own paths. An in-place run skips an installer's cache among them."""
        files = [file for file in self.files if file.type == FileType.REGULAR]
        if self._is_in_place:
            included = {self.root, *file_tree.exclude_installer_caches(self._tree.statuses)}
            files = [file for file in files if self.get_path(file) in included]
        meter, paths = ProgressMeter(progress, len(files)), {}
        for file in files:
            if not select or select(file, self._read_header(file)):
                paths[file] = self.get_path(file)
            meter.advance(1)
        return paths

    def get_distribution(self, file: PackageFile) -> InstalledDistribution:
        return self.file_lists.get_distribution(self.get_path(file).as_posix())

    def get_prefix_placeholder(self, file: PackageFile) -> bytes:
        return self.file_lists.get_prefix_placeholder(self.get_path(file).as_posix())

    def get_aliases(self, file: PackageFile) -> list[str]:
        """Symbolic links in the other inputs of an in-place run are included, with paths that start with `..`."""
        paths = self._hard_links[file.inode]
        paths = [*paths, *(link for path in paths for link in self._symbolic_links.get(path, ()))]
        base = self.root.parent if self.is_single_file else self.root
        return [Path(os.path.relpath(path, base)).as_posix() for path in paths if path != self.get_path(file)]

    def check_metadata(self, threads: int = 1, progress: Progress | None = None) -> list[str]:
        file_lists = self.file_lists.list_installed()
        stages, messages = split_into_stages(progress, *(len(file_list.files) for file_list in file_lists)), []
        for file_list, stage in zip(file_lists, stages, strict=False):
            sizes = {path: os.path.getsize(path) for path in file_list.files if os.path.isfile(path)}
            with convert_os_errors(InputError, file_list.root):
                messages += file_list.check_files(sizes, lambda path: open(path, "rb"), threads, stage)  # noqa: SIM115
        return messages

    def write(self, changes: Changes, output: Path, context: WriteContext) -> WriteResult:
        """Stage the files in `context.publication`. A package from `open_in_place` is written over itself."""
        size = self.size - sum(file.size for file in (*changes.replaced, *changes.removed))
        size += sum(contents.stat().st_size for contents in changes.replaced.values())
        size += sum(file.contents.stat().st_size for file in changes.added.values())
        if self._is_in_place:
            self._stage_in_place(changes, context)
        else:
            self._stage_copy(changes, output, context)
        return WriteResult(size)

    @property
    def _list_paths(self) -> list[str]:
        paths = map(Path.as_posix, self._tree.statuses)
        return [path for path in paths if get_list_type(path) and os.path.isfile(path)]

    @functools.cached_property
    def _locations(self) -> dict[PackageFile, tuple[Path, os.stat_result]]:
        """FIFOs, sockets and devices are omitted."""
        if self.is_single_file:
            return {_describe_file(self.path.name, self.root, self.root_status): (self.root, self.root_status)}
        locations = {}
        prefix_length = len(self.root.as_posix().removesuffix("/")) + 1
        for path, status in self._tree.statuses.items():
            if stat.S_ISLNK(status.st_mode) and self._is_installer_link(path):
                status = path.stat()
            if stat.S_IFMT(status.st_mode) in _FILE_TYPES:
                locations[_describe_file(path.as_posix()[prefix_length:], path, status)] = (path, status)
        return locations

    @functools.cached_property
    def _hard_links(self) -> dict[object, list[Path]]:
        paths = defaultdict(list)
        for file in self.files:
            paths[file.inode].append(self.get_path(file))
        return paths

    @functools.cached_property
    def _symbolic_links(self) -> dict[Path, list[Path]]:
        """Keyed by target. `open_in_place` replaces it with the links in all inputs, and beside single files."""
        return file_tree.index_symbolic_links(self._list_symbolic_links())

    def _list_symbolic_links(self) -> list[Path]:
        return [self.get_path(file) for file in self.files if file.type == FileType.LINK]

    def _is_installer_link(self, path: Path) -> bool:
        """Return whether an installer lists `path`, and it is a link to a file outside that installation."""
        if not path.is_symlink() or not path.is_file():
            return False
        target = file_tree.resolve_parent(path.parent / os.readlink(path))
        return any(
            not owner.has_file(target.as_posix()) and not target.is_relative_to(owner.root)
            for owner in self.file_lists.find_owners(path.as_posix())
        )

    def _read_header(self, file: PackageFile) -> bytes:
        with convert_os_errors(InputError, self.get_path(file)), self.get_path(file).open("rb", buffering=0) as stream:
            return stream.read(HEADER_SIZE)

    def _collect_list_edits(
        self, changes: Changes, replaced: Mapping[Path, Path], added: Mapping[str, Path]
    ) -> ListEdits:
        """`replaced` and `added` give the current paths of the new contents."""
        edits = ListEdits(removed={self.get_path(file).as_posix() for file in changes.removed})
        for path, contents in replaced.items():
            edits.changed |= {alias.as_posix(): contents for alias in (path, *self._symbolic_links.get(path, ()))}
        for name, file in changes.added.items():
            for list_path in file.distribution.list_paths:
                edits.added.setdefault(list_path, {})[(self.root / name_to_path(name)).as_posix()] = added[name]
        return edits

    def _stage_added_files(self, changes: Changes, root: Path, publication: Publication) -> dict[str, Path]:
        """New files are published first, since the replaced libraries need them."""
        return {
            name: publication.stage_new_file(root / name_to_path(name), file.contents)
            for name, file in changes.added.items()
        }

    def _stage_in_place(self, changes: Changes, context: WriteContext) -> None:
        publication, meter = context.publication, ProgressMeter(context.progress, len(changes.replaced))
        added, replaced = self._stage_added_files(changes, self.root, publication), {}
        for file, contents in changes.replaced.items():
            path = self.get_path(file)
            replaced[path] = publication.stage_replacement(path, contents, self.get_status(file))
            meter.advance(1)
        for file in changes.removed:
            publication.stage_removal(self.get_path(file))
        publication.stage_list_edits(self.file_lists, self._collect_list_edits(changes, replaced, added))

    def _stage_copy(self, changes: Changes, output: Path, context: WriteContext) -> None:
        """Symbolic links, hard links and special files keep their types."""
        publication, meter = context.publication, ProgressMeter(context.progress, self.size)
        replaced = {self.get_path(file): contents for file, contents in changes.replaced.items()}
        edits = ListEdits()
        for file_list in self.file_lists:
            edits.merge(read_pending_edits(file_list.path))
        edits.merge(self._collect_list_edits(changes, replaced, self._stage_added_files(changes, output, publication)))
        updated_lists = self.file_lists.write_updated_lists(edits, context.scratch_directory)
        replaced |= {Path(path): contents for path, contents in updated_lists.items()}
        removed = set(map(self.get_path, changes.removed))
        copies: dict[tuple[int, int], Path] = {}
        for path, status in {self.root: self.root_status, **self._tree.statuses}.items():
            destination, inode = self.get_output_path(path, output), (status.st_dev, status.st_ino)
            if path in removed:
                continue
            if path in replaced:
                inherit_mode(publication.stage_file(destination, replaced[path]), path.stat())
            elif stat.S_ISDIR(status.st_mode):
                publication.stage_directory(destination, stat.S_IMODE(status.st_mode))
            elif stat.S_ISLNK(status.st_mode):
                publication.reserve_path(destination).symlink_to(os.readlink(path))
            elif inode in copies:
                publication.reserve_path(destination).hardlink_to(copies[inode])
            else:
                copies[inode] = publication.reserve_path(destination)
                _copy_file(path, copies[inode], status)
            meter.advance(status.st_size if stat.S_ISREG(status.st_mode) else 0)


def _describe_file(relative_path: str, path: Path, status: os.stat_result) -> PackageFile:
    file_type = _FILE_TYPES[stat.S_IFMT(status.st_mode)]
    size = status.st_size if file_type == FileType.REGULAR else 0
    with convert_os_errors(InputError, path):
        link_target = path_to_name(file_system.read_link(path)) if file_type == FileType.LINK else None
    return PackageFile(
        path_to_name(relative_path),
        file_type,
        size,
        file_system.get_permissions(status),
        size,
        link_target=link_target,
        inode=(status.st_dev, status.st_ino),
        is_metadata=is_metadata_path(relative_path),
    )


def _copy_file(source: Path, destination: Path, status: os.stat_result) -> None:
    if stat.S_ISREG(status.st_mode):
        shutil.copy2(source, destination)
    else:
        if sys.platform != "win32":  # Windows has no special files.
            os.mknod(destination, status.st_mode, status.st_rdev)
    inherit_mode(destination, status)
