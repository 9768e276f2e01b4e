"""Expands the user's inputs into the list of files to store."""

import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from multidiff.encoding import file_system
from multidiff.runtime import limits
from multidiff.runtime.errors import InputError, convert_os_errors, escape_text
from multidiff.runtime.files.names import path_to_name
from multidiff.runtime.files.publishing import STAGING_PREFIX
from multidiff.runtime.ranges import Range, map_file, read_at
from multidiff.runtime.schema import FileType

PathName: TypeAlias = str | os.PathLike[str]
Inputs: TypeAlias = PathName | Iterable[PathName] | Mapping[str, PathName]
# A killed run leaves its staging directory behind. `tempfile` appends eight random characters to the prefix.
_STAGING_NAME = re.compile(re.escape(STAGING_PREFIX) + "[a-z0-9_]{8}")


@dataclass(frozen=True, eq=False)
class InputFile:
    name: str
    path: Path
    status: os.stat_result
    label: str | None
    relative_name: str
    """The path relative to the input that contains the file. Empty for an input itself."""
    link: str | None = None
    stored_mode: int | None = None
    """Overrides the mode in `status`, for a file that cannot carry its own mode."""

    @property
    def mode(self) -> int:
        return file_system.get_permissions(self.status) if self.stored_mode is None else self.stored_mode

    @property
    def type(self) -> FileType:
        is_directory = stat.S_ISDIR(self.status.st_mode)
        return FileType.LINK if self.link else FileType.DIRECTORY if is_directory else FileType.REGULAR

    @property
    def size(self) -> int:
        return self.status.st_size if self.type == FileType.REGULAR else 0

    def create_changed_error(self) -> InputError:
        return InputError(f"{escape_text(self.path)}: changed while it was being read")

    def check_unchanged(self) -> None:
        with convert_os_errors(InputError, self.path):
            if _get_change_stamp(self.path.stat()) != _get_change_stamp(self.status):
                raise self.create_changed_error()

    @contextmanager
    def _open_descriptor(self) -> Iterator[int]:
        with convert_os_errors(InputError, self.path), self.path.open("rb", buffering=0) as file:
            yield file.fileno()
        self.check_unchanged()

    def map(self) -> memoryview:
        """Map the file for parsing headers. Bulk data uses `read`, for which truncation is an error, not a SIGBUS."""
        with self._open_descriptor() as descriptor:
            size = os.fstat(descriptor).st_size
            if not size and os.read(descriptor, 1):
                raise InputError(
                    f"{escape_text(self.path)}: has contents but st_size is 0; copy it to a regular file first"
                )
            return map_file(descriptor) if size else memoryview(b"")

    def read(self, byte_range: Range) -> bytes:
        with self._open_descriptor() as descriptor:
            data = read_at(descriptor, byte_range)
        if len(data) != byte_range.size:
            raise self.create_changed_error()
        return data


def _get_change_stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def parse_inputs(inputs: Inputs) -> list[tuple[str | None, Path]]:
    if isinstance(inputs, Mapping):
        pairs = [(label, parse_input_path(path)) for label, path in inputs.items()]
    else:
        pairs = [_split_label(argument) for argument in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not pairs:
        raise InputError("there are no inputs")
    pairs = [(label, Path(argument)) for label, path in pairs for argument in file_system.expand_wildcards(str(path))]
    for label, path in pairs:
        if label is not None and (not label or "\0" in label):
            raise InputError(f"{escape_text(path)}: its label is empty or contains a NUL: {label!r}")
    return pairs


def parse_input_path(name: PathName) -> Path:
    """Reject an empty `name`, as from an unset shell variable. `Path` would treat it as the current directory."""
    if not os.fspath(name):
        raise InputError("an input's name is empty")
    return Path(name)


def _split_label(argument: PathName) -> tuple[str | None, Path]:
    """Split `LABEL=PATH`, unless a file with exactly that name exists."""
    if isinstance(argument, str) and not os.path.lexists(argument):
        label, _, path = argument.partition("=")
        if label and path and "/" not in label:
            return label, Path(path).expanduser()
    return None, parse_input_path(argument)


def make_absolute(path: Path) -> Path:
    """Return an absolute path that preserves symlink names, but resolves `..` as the operating system does."""
    with convert_os_errors(InputError, path):
        if ".." not in path.parts:
            return path.absolute()
        resolved_part_count = len(path.parts) - path.parts[::-1].index("..")
        return Path(os.path.realpath(Path(*path.parts[:resolved_part_count])), *path.parts[resolved_part_count:])


def list_inputs(inputs: Inputs) -> list[InputFile]:
    """Return every file, link and directory in `inputs`, sorted by name in the archive."""
    pairs = parse_inputs(inputs)
    names = assign_archive_names([make_absolute(path) for _, path in pairs])
    files: dict[str, InputFile] = {}
    # Nested inputs come last, so that their labels override the label of the enclosing directory.
    for label, path in sorted(pairs, key=lambda pair: len(make_absolute(pair[1]).parts)):
        for file in _walk_input(path, path_to_name(names[make_absolute(path)]), label):
            existing = files.get(file.name)
            if existing and not existing.relative_name and existing.label != file.label:
                raise InputError(
                    f"{escape_text(path)}: is given twice, with different labels: {existing.label!r} and {file.label!r}"
                )
            files[file.name] = file
            if len(files) > limits.MAX_MEMBERS:
                raise InputError(f"{escape_text(path)}: more than {limits.MAX_MEMBERS} files in the inputs")
    for file in files.values():
        if not file.relative_name and any(
            directory in files and files[directory].link for directory in _iter_parent_directories(file.name)
        ):
            raise InputError(f"{escape_text(file.path)}: is reached through a symbolic link that is also an input")
    return [files[name] for name in sorted(files) if name != "."]


def assign_archive_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Name each path relative to the deepest common directory. Paths on several Windows drives start with the drive
    letter.
    """
    if len({Path(path.anchor) for path in paths}) > 1:
        return {path: path.as_posix().replace(":", "", 1).lstrip("/?").rstrip("/") for path in paths}
    root = os.path.commonpath([path.parent for path in paths])
    return {path: path.relative_to(root).as_posix() for path in paths}


def _iter_parent_directories(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _walk_input(root: Path, root_name: str, label: str | None) -> Iterator[InputFile]:
    pending = [(root, "")]
    while pending:
        path, relative_name = pending.pop()
        with convert_os_errors(InputError, path):
            status = path.lstat() if relative_name else path.stat()
            link = path_to_name(file_system.read_link(path)) if stat.S_ISLNK(status.st_mode) else None
            if stat.S_ISDIR(status.st_mode):
                if relative_name and _STAGING_NAME.fullmatch(path.name):
                    continue
                pending += [
                    (path / child, posixpath.join(relative_name, path_to_name(child))) for child in os.listdir(path)
                ]
            elif not link and not stat.S_ISREG(status.st_mode):
                raise InputError(f"{escape_text(path)}: is not a regular file, a directory or a symbolic link")
        if status.st_size > limits.MAX_FILE_SIZE:
            raise InputError(
                f"{escape_text(path)}: exceeds the limit of {limits.MAX_FILE_SIZE} bytes ({status.st_size} bytes)"
            )
        name = f"{root_name}/{relative_name}".removeprefix("./").removesuffix("/") or "."
        yield InputFile(name, path, status, label, relative_name, link)
