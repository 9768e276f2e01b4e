"""Converts and validates member names. A name is a byte string, displayed as UTF-8 in every locale."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable

from .. import system
from ..errors import Malformed, OutputError, escape_text

_UNSAFE_COMPONENTS = ("//", "/./", "/../")


def path_to_name(path: str) -> str:
    """Return the member name that has the same bytes as the OS path `path`."""
    return os.fsencode(path).decode(errors="surrogateescape")


def name_to_path(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))


def check_names_for_platform(names: Iterable[str]) -> None:
    """Raise OutputError unless all `names` are valid and distinct file names on this system."""
    spellings: dict[str, str] = {}
    for name in names if system.IS_WINDOWS else ():
        if problem := system.find_name_problem(name):
            raise OutputError(f"{escape_text(name)}: {problem}; extract it separately, to another output path")
        while name and spellings.get(key := system.fold_case(name)) != name:
            if spellings.setdefault(key, name) != name:
                raise OutputError(
                    f"{escape_text(spellings[key])} and {escape_text(name)}: are the same file name on Windows"
                )
            name = name.rpartition("/")[0]


def check_names(files: Iterable[str], directories: Iterable[str]) -> None:
    """Raise Malformed unless the names form one tree, in which only directories have children."""
    file_paths, directory_paths = [f"/{name}/" for name in files], [f"/{name}/" for name in directories]
    unique_file_paths = set(file_paths)
    if len(unique_file_paths) < len(file_paths) or not unique_file_paths.isdisjoint(directory_paths):
        counts = Counter(file_paths + directory_paths)
        duplicate = next(path for path in file_paths if counts[path] > 1)
        raise Malformed(f"the name {escape_text(duplicate[1:-1])} occurs twice")
    # In sorted order, the descendants of a name directly follow it.
    sorted_paths = sorted(file_paths + directory_paths)
    for name in sorted_paths:
        if any(component in name for component in _UNSAFE_COMPONENTS):
            raise Malformed(f"the name {escape_text(name[1:-1])} is not safe")
    for name, next_path in itertools.pairwise(sorted_paths):
        if name in unique_file_paths and next_path.startswith(name):
            raise Malformed(f"{escape_text(next_path[1:-1])} has a symlink or a file as its ancestor")
