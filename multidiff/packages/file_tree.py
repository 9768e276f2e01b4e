"""Lists the files under a directory, and finds the installers' metadata around it."""

import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan.inputs import make_absolute
from multidiff.packages.metadata.file_lists import LIST_TYPES
from multidiff.packages.metadata.journal import is_journal_name
from multidiff.runtime import limits
from multidiff.runtime.errors import InputError, convert_os_errors, escape_text
from multidiff.runtime.files.publishing import STAGING_PREFIX

_UV_CACHE_BUCKET = re.compile(r"(?:archive|files|wheels)-v[0-9]+")
_PREFIX_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")
_SITE_PATTERNS, _MAX_SITE_DEPTH = ("lib/python*/site-packages", "Lib/site-packages"), 3
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class FileTree(NamedTuple):
    statuses: dict[Path, os.stat_result]
    """From `lstat`, for everything below the root, sorted by path."""
    staging_directories: list[Path]


def scan_tree(root: Path) -> FileTree:
    """Staging directories and journals belong to another run, possibly a killed one, and are never inputs."""
    statuses, staging_directories, pending = {}, [], [root]
    while pending:
        directory = pending.pop()
        with convert_os_errors(InputError, directory), os.scandir(directory) as iterator:
            entries = list(iterator)
        for entry in entries:
            path = Path(entry.path)
            if entry.name.startswith(STAGING_PREFIX) and entry.is_dir(follow_symlinks=False):
                staging_directories.append(path)
            elif not is_journal_name(entry.name):
                with convert_os_errors(InputError, path):
                    statuses[path] = path.lstat()
                if stat.S_ISDIR(statuses[path].st_mode):
                    pending.append(path)
        if len(statuses) > limits.MAX_MEMBERS:
            raise InputError(f"{escape_text(root)}: has more than {limits.MAX_MEMBERS} files")
    return FileTree({path: statuses[path] for path in sorted(statuses, key=Path.as_posix)}, staging_directories)


def resolve_parent(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def follow_links(path: Path) -> Iterator[Path]:
    """Yield `path` as an absolute path, and then each target in its chain of symbolic links."""
    # Unlike the working directory, $PWD keeps the links through which the shell entered it.
    with suppress(KeyError, OSError):
        if os.path.samefile(os.environ["PWD"], os.curdir):
            path = Path(os.environ["PWD"], path)
    path = make_absolute(path)
    for _ in range(limits.MAX_SYMLINK_HOPS):
        yield path
        if not path.is_symlink():
            return
        path = make_absolute(path.parent / os.readlink(path))


def find_enclosing_lists(paths: Collection[Path], owner_ids: Collection[int]) -> set[str]:
    """Return the file lists in the ancestors of `paths`, as they are spelled and with their links resolved."""
    spellings = {spelling for path in paths for link in follow_links(path) for spelling in (link, link.resolve())}
    ancestors = {ancestor.resolve() for ancestor in {parent for path in spellings for parent in path.parents}}
    candidates = (path for ancestor in ancestors for list_type in LIST_TYPES for path in ancestor.glob(list_type.glob))
    return {path.as_posix() for path in candidates if _is_trusted(path, owner_ids)}


def find_environment_links(paths: Iterable[Path]) -> list[Path]:
    """Return the packages of the active Python environments that are symbolic links to, above or into `paths`.

    Nothing in a directory tells which links lead to it, so no other environment can be found.
    """
    prefixes = [Path(prefix) for name in _PREFIX_VARIABLES if (prefix := os.environ.get(name))]
    directories = {path for prefix in prefixes for pattern in _SITE_PATTERNS for path in prefix.glob(pattern)}
    directories.update(Path(entry).absolute() for entry in sys.path)
    targets = {link: Path(os.path.realpath(link)) for path in sorted(directories) for link in list_symbolic_links(path)}
    roots = [path.resolve() for path in paths]
    return [
        link
        for link, target in targets.items()
        if any(root.is_relative_to(target) or target.is_relative_to(root) for root in roots) and target.is_dir()
    ]


def find_environment_root(directory: Path) -> Path:
    """Return the virtual environment or conda environment whose packages are in `directory`, or else `directory`."""
    candidates = (directory, *directory.parents[:_MAX_SITE_DEPTH])
    return next(
        (path for path in candidates if any((path / name).exists() for name in _ENVIRONMENT_MARKERS)), directory
    )


def _is_trusted(list_path: Path, owner_ids: Collection[int]) -> bool:
    """Any user can create a list in an ancestor such as /tmp, so it must belong to an owner of the inputs."""
    is_readable = list_path.is_file() and os.access(list_path, os.R_OK)
    return is_readable and all(path.lstat().st_uid in owner_ids for path in (list_path, list_path.parent))


def is_installer_cache(directory: Path) -> bool:
    """Return whether `directory` contains the unpacked packages that uv or conda links into environments."""
    if directory.name == "pkgs":
        return (directory / "urls.txt").is_file() or (directory.parent / "conda-meta").is_dir()
    return bool(_UV_CACHE_BUCKET.fullmatch(directory.name)) and (directory.parent / "CACHEDIR.TAG").is_file()


def exclude_installer_caches(paths: Collection[Path]) -> list[Path]:
    """Omit the paths that are below an installer's cache among `paths`."""
    caches = tuple(f"{path}{os.sep}" for path in paths if is_installer_cache(path))
    return [path for path in paths if not str(path).startswith(caches)]


def index_symbolic_links(links: Iterable[Path]) -> dict[Path, list[Path]]:
    """Return `links`, keyed by each target in their chains."""
    by_target = defaultdict(list)
    for link in dict.fromkeys(links):
        for target in list(follow_links(link))[1:]:
            by_target[resolve_parent(target)].append(link)
    return by_target


def list_symbolic_links(directory: Path) -> list[Path]:
    """An unreadable directory gives an empty list."""
    with suppress(OSError), os.scandir(directory) as entries:
        return [Path(entry.path) for entry in entries if entry.is_symlink()]
    return []
