"""The file lists of a package or an environment, which are edited together since one may list another."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from multidiff.packages.metadata.conda_info import CondaFiles, CondaPaths, CondaPrefixFiles
from multidiff.packages.metadata.conda_record import CondaRecord
from multidiff.packages.metadata.file_list import FileList, normalize_path
from multidiff.packages.metadata.record import Record, is_record_or_signature
from multidiff.packages.staging import create_subdirectory
from multidiff.runtime.errors import InputError, Malformed, convert_os_errors, escape_text

LIST_TYPES: tuple[type[FileList], ...] = (Record, CondaRecord, CondaPaths, CondaFiles, CondaPrefixFiles)
_LIST_SUFFIXES = tuple(list_type.glob.rpartition("*")[2] for list_type in LIST_TYPES)


class InstalledDistribution(NamedTuple):
    """The files that are installed and uninstalled together. The default stands for files that no installer lists."""

    list_paths: tuple[str, ...] = ()
    """The file lists on disk that name them."""
    is_python_package: bool = False
    root: str = ""
    """Separates files that are never installed together, such as those of two images."""


@dataclass
class ListEdits:
    changed: dict[str, Path] = field(default_factory=dict)
    """The new contents, keyed by the file's path."""
    added: dict[str, dict[str, Path]] = field(default_factory=dict)
    """The same for new files, keyed first by the path of the list that gains them."""
    removed: set[str] = field(default_factory=set)

    def merge(self, other: "ListEdits") -> None:
        self.changed |= other.changed
        self.removed |= other.removed
        for list_path, files in other.added.items():
            self.added.setdefault(list_path, {}).update(files)


def get_list_type(path: str) -> type[FileList] | None:
    if not path.endswith(_LIST_SUFFIXES):
        return None
    return next((list_type for list_type in LIST_TYPES if list_type.has_path_pattern(path)), None)


def is_metadata_path(path: str) -> bool:
    return bool(get_list_type(path)) or is_record_or_signature(path)


def sort_inner_first(list_paths: Iterable[str]) -> list[str]:
    """A vendored RECORD is listed by the enclosing one, and a RECORD by conda's, so it has to change first."""
    return sorted(list_paths, key=lambda path: (get_list_type(path) is not Record, -path.count("/"), path))


class FileLists:
    def __init__(self, file_lists: Iterable[FileList]) -> None:
        by_path = {file_list.path: file_list for file_list in file_lists}
        self._lists = {path: by_path[path] for path in sort_inner_first(by_path)}

    @classmethod
    def from_paths(cls, list_paths: Iterable[str]) -> Self:
        """Read lists from disk. `list_paths` are absolute."""
        resolve_directory, file_lists = functools.cache(os.path.realpath), []
        for path in list_paths:
            list_type = get_list_type(path)
            assert list_type
            try:
                with convert_os_errors(InputError, path):
                    list_type.check_size(os.path.getsize(path))
                    file_lists.append(list_type(path, Path(path).read_bytes(), resolve_directory))
            except Malformed as cause:
                raise InputError(f"{escape_text(path)}: {escape_text(str(cause))}") from cause
        return cls(file_lists)

    def __iter__(self) -> Iterator[FileList]:
        return iter(self._lists.values())

    def get_list(self, path: str) -> FileList:
        return self._lists[path]

    def find_owners(self, path: str) -> list[FileList]:
        return self._owners.get(normalize_path(path), [])

    @functools.cached_property
    def _owners(self) -> dict[str, list[FileList]]:
        owners = defaultdict(list)
        for file_list in self:
            for key in file_list.files:
                owners[key].append(file_list)
        return owners

    def list_installed(self) -> list[FileList]:
        """Omit the lists that another package contains, since vendoring and conda builds edit or omit their files."""
        return [
            file_list for file_list in self if all(owner is file_list for owner in self.find_owners(file_list.path))
        ]

    def get_distribution(self, path: str) -> InstalledDistribution:
        owners = [owner for owner in self.find_owners(path) if owner.is_complete]
        return InstalledDistribution(
            tuple(owner.path for owner in owners), any(isinstance(owner, Record) for owner in owners)
        )

    def get_prefix_placeholder(self, path: str) -> bytes:
        placeholders = (owner.files[normalize_path(path)].prefix_placeholder for owner in self.find_owners(path))
        return next(filter(None, placeholders), "").encode(errors="backslashreplace")

    def find_affected_lists(self, edits: ListEdits) -> list[str]:
        keys, list_paths = set(map(normalize_path, [*edits.changed, *edits.removed])), []
        for file_list in self:
            if edits.added.get(file_list.path) or not file_list.files.keys().isdisjoint(keys):
                list_paths.append(file_list.path)
                keys.add(normalize_path(file_list.path))
        return list_paths

    def write_updated_lists(self, edits: ListEdits, scratch_directory: Path) -> dict[str, Path]:
        """Write each list that `edits` affects into `scratch_directory`. The result is keyed by the list's path."""
        changed = {normalize_path(path): contents for path, contents in edits.changed.items()}
        removed, outputs = set(map(normalize_path, edits.removed)), {}
        output_directory = create_subdirectory(scratch_directory)
        for index, list_path in enumerate(self.find_affected_lists(edits)):
            added = {normalize_path(path): contents for path, contents in edits.added.get(list_path, {}).items()}
            output = output_directory / f"list{index}"
            output.write_bytes(self._lists[list_path].apply_edits(changed, added, removed))
            outputs[list_path] = changed[normalize_path(list_path)] = output
        return outputs
