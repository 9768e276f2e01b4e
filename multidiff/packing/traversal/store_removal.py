"""Finds and removes the stores that no library needs any more.

A store may hold the only copy of a library's device code, so removal needs two conditions. Some library of the store
must be accounted for: this run replaced it or packed its successor, or another file is at its recorded path. Otherwise
the store may have been shipped apart from its libraries. And no file in the input, near the store or in its environment
may still refer to it.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from multidiff.encoding.scan.inputs import InputFile
from multidiff.packages.directory import Directory
from multidiff.packages.file_tree import exclude_installer_caches, find_environment_root, resolve_parent, scan_tree
from multidiff.packages.interface import Changes, Package, PackageFile
from multidiff.packages.metadata.file_lists import FileLists, InstalledDistribution
from multidiff.packages.publication import remove_listed_files
from multidiff.packing.libraries.packed_library import is_packed
from multidiff.runtime import stores
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.errors import Malformed, MultidiffError
from multidiff.runtime.formats.dynamic import read_linkage
from multidiff.runtime.ranges import read_at
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import FileType

Key = TypeVar("Key")

# Tools that rename libraries keep the key.
_STORE_NAME = re.compile(rf"libmultidiff-([0-9a-f]{{{stores.KEY_DIGITS}}})[^/]*$")
_STORE_DIRECTORY_NAME = "multidiff.libs"
_VERSION = re.compile(r"[0-9][0-9.]*")


class _StoreInfo(NamedTuple):
    key: str
    member_paths: list[str]
    """The paths at which its libraries were packed, with the same base as the store's path."""


def map_file(path: Path) -> memoryview:
    return InputFile(path.name, path, path.stat(), None, "").map()


def find_unused_stores(package: Package, sources: Mapping[PackageFile, Path], changes: Changes) -> list[PackageFile]:
    """Return the stores in an archive that nothing needs after `changes`, and the directories that they leave empty."""
    candidates = _read_stores({file: (file.relative_path, path) for file, path in sources.items()})
    if not candidates:
        return []
    needed_keys = _read_needed_keys(changes.replaced.get(file, path) for file, path in sources.items())
    released_keys = _read_needed_keys(sources[file] for file in changes.replaced)
    released_keys |= find_superseded_keys(package, sources, changes)
    names = {file.relative_path for file in package.files}
    unused = [
        file
        for file, store in candidates.items()
        if store.key not in needed_keys and (store.key in released_keys or not names.isdisjoint(store.member_paths))
    ]
    return _add_empty_directories(package, unused, changes)


def find_unused_stores_for_copy(
    source: Directory, sources: Mapping[PackageFile, Path], changes: Changes
) -> list[PackageFile]:
    """Return the stores and directories to omit from a copy of `source` with `changes`."""
    replaced = {source.get_path(file): contents for file, contents in changes.replaced.items()}
    candidates = _read_stores({file: (path.as_posix(), path) for file, path in sources.items()})
    if source.is_single_file or not candidates:
        return []
    search = _ReferenceSearch(
        _read_needed_keys(replaced) | find_superseded_keys(source, sources, changes), replaced, FileLists([])
    )
    unused = [file for file, store in candidates.items() if search.is_unused(sources[file], store, source.root)]
    return _add_empty_directories(source, unused, changes)


def find_superseded_keys(package: Package, sources: Mapping[PackageFile, Path], changes: Changes) -> set[str]:
    """Return the keys of the stores in whose members' directories `changes` packs new libraries, as for a new version.

    Version numbers in the paths may differ. A store that a file list names is superseded only by that list's libraries.
    """

    def get_path(file: PackageFile) -> str:
        return package.get_path(file).as_posix() if isinstance(package, Directory) else file.relative_path

    def get_directory(path: str) -> str:
        return _VERSION.sub("0", posixpath.dirname(path))

    candidates = _read_stores({file: (get_path(file), path) for file, path in sources.items()})
    successors = {
        (get_directory(get_path(file)), package.get_distribution(file))
        for file, contents in (changes.replaced.items() if candidates else ())
        if is_packed(contents) and not is_packed(sources[file])
    }
    keys = set()
    for file, store in candidates.items():
        directories, owner = set(map(get_directory, store.member_paths)), package.get_distribution(file)
        if any(
            directory in directories and owner in (distribution, InstalledDistribution(root=distribution.root))
            for directory, distribution in successors
        ):
            keys.add(store.key)
    return keys


class StoreCollector:
    """Removes the stores on disk that a publication leaves unused. Create it before the files are replaced."""

    def __init__(
        self,
        root: Path,
        replaced_paths: Collection[Path],
        existing_paths: Iterable[Path],
        file_lists: FileLists,
        superseded_keys: Collection[str] = (),
    ) -> None:
        """The candidates are the stores among `existing_paths`, and those of the libraries at `replaced_paths`.

        Removed stores lose their rows in `file_lists`.
        """
        self._root, self._file_lists, self._released_keys = root, file_lists, _read_needed_keys(replaced_paths)
        self._stores = _read_stores({path: (path.as_posix(), path) for path in existing_paths})
        for path in replaced_paths if self._released_keys else ():
            self._stores |= _find_stores_of(path, file_lists)
        self._released_keys.update(superseded_keys)

    def remove_unused_stores(self) -> dict[Path, int]:
        """Return the size of each removed store."""
        sizes: dict[Path, int] = {}

        def select_paths() -> Iterator[Path]:
            search = _ReferenceSearch(self._released_keys, {}, self._file_lists)
            for path, store in self._stores.items():
                if path.exists() and search.is_unused(path, store, self._root):
                    sizes[path] = path.stat().st_size
                    yield path
            yield from {path.parent for path in sizes if path.parent.name == _STORE_DIRECTORY_NAME}

        if self._stores:
            remove_listed_files(list(self._stores), self._file_lists, select_paths)
        return sizes


class _ReferenceSearch:
    """Searches directories for libraries that need a store. `replaced` overrides the contents of some paths."""

    def __init__(self, released_keys: Collection[str], replaced: Mapping[Path, Path], file_lists: FileLists) -> None:
        """The search extends to the installations of those `file_lists` that name a store or its members."""
        self._released_keys, self._replaced, self._file_lists = released_keys, replaced, file_lists
        self._keys_by_directory: dict[Path, set[str]] = {}

    def is_unused(self, path: Path, store: _StoreInfo, input_root: Path) -> bool:
        members = [Path(member) for member in store.member_paths if os.path.isfile(member)]
        if not members and store.key not in self._released_keys:
            return False
        directories = {Path(os.path.commonpath([path.parent, *members]))}
        directories.add(input_root if input_root.is_dir() else input_root.parent)
        owners = {
            owner for name in (path.as_posix(), *store.member_paths) for owner in self._file_lists.find_owners(name)
        }
        directories.update(find_environment_root(Path(owner.root)) for owner in owners)
        listed_paths = [Path(name) for owner in owners for name in owner.files if os.path.isfile(name)]
        try:
            return store.key not in self._read_keys([*members, *listed_paths]) and not any(
                store.key in self._search_directory(directory) for directory in directories
            )
        except (OSError, MultidiffError):
            # An unreadable file may need the store.
            return False

    def _search_directory(self, directory: Path) -> set[str]:
        if directory not in self._keys_by_directory:
            # A library in an installer's cache has its own copy of the store.
            paths = exclude_installer_caches(scan_tree(directory).statuses)
            self._keys_by_directory[directory] = self._read_keys(filter(Path.is_file, paths))
        return self._keys_by_directory[directory]

    def _read_keys(self, paths: Iterable[Path]) -> set[str]:
        if not self._replaced:
            return _read_needed_keys(paths)
        return _read_needed_keys(self._replaced.get(path) or self._replaced.get(path.resolve(), path) for path in paths)


def _read_needed_keys(paths: Iterable[Path]) -> set[str]:
    """The keys come from DT_NEEDED, which survives any edit after which a library still loads."""
    keys = set()
    for path in paths:
        with path.open("rb", buffering=0) as stream:
            size = os.fstat(stream.fileno()).st_size
            linkage = read_linkage(lambda span: read_at(stream.fileno(), span) if span.start < size else b"")  # noqa: B023
        keys |= {match[1] for name in linkage.needed if (match := _STORE_NAME.search(name))}
    return keys


def _read_stores(files: Mapping[Key, tuple[str, Path]]) -> dict[Key, _StoreInfo]:
    """`files` gives the POSIX path and the contents of each file. A damaged store is omitted, and so is kept."""
    infos = {}
    for identifier, (posix_path, contents) in files.items():
        with suppress(OSError, Malformed, MultidiffError):
            if _STORE_NAME.search(posix_path) and (store := stores.read_store(map_file(contents))):
                root = "/".join(posix_path.split("/")[: -store.depth - 1]) or "/" * posix_path.startswith("/")
                with Reader(contents) as reader:
                    names = Catalog(reader.index).file_names
                infos[identifier] = _StoreInfo(store.key, [posixpath.join(root, name) for name in names])
    return infos


def _find_stores_of(library: Path, file_lists: FileLists) -> dict[Path, _StoreInfo]:
    """Return the stores that record `library` at its path or share a list with it, and so are of its installation."""
    paths = {
        resolve_parent(Path(candidate))
        for key in _read_needed_keys([library])
        for candidate in stores.list_store_candidates(str(library), map_file(library), key)
        if os.path.isfile(candidate)
    }
    infos = _read_stores({path: (path.as_posix(), path) for path in paths})
    owners = file_lists.find_owners(library.as_posix())
    return {
        path: store
        for path, store in infos.items()
        if library.as_posix() in store.member_paths or any(owner.has_file(path.as_posix()) for owner in owners)
    }


def _add_empty_directories(package: Package, removed: Sequence[PackageFile], changes: Changes) -> list[PackageFile]:
    all_removed = {*removed, *changes.removed}
    remaining = [*(file.relative_path for file in package.files if file not in all_removed), *changes.added]
    emptied = {posixpath.dirname(file.relative_path) for file in removed} - set(map(posixpath.dirname, remaining))
    names = {name for name in emptied if posixpath.basename(name) == _STORE_DIRECTORY_NAME}
    return [
        *removed,
        *(file for file in package.files if file.type == FileType.DIRECTORY and file.relative_path in names),
    ]
