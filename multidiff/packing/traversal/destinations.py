"""Pairs each input with its output path, and detects conflicts before any work starts."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.file_system import expand_wildcards
from multidiff.encoding.scan.inputs import PathName, make_absolute, parse_input_path
from multidiff.packages.directory import Directory
from multidiff.packages.formats import detect_format
from multidiff.packages.zip_package import ZipPackage
from multidiff.runtime.errors import InputError, OutputError, escape_text
from multidiff.runtime.files.publishing import (
    STAGING_PREFIX,
    check_output_available,
    check_path_available,
    validate_output_path,
)
from multidiff.runtime.options import format_option
from multidiff.runtime.schema import FileType


@dataclass(frozen=True)
class OutputOptions:
    """Where the outputs go. Exactly one of `output`, `directory` and `in_place` is set."""

    output: PathName | None = None
    directory: PathName | None = None
    in_place: bool = False
    force: bool = False


class RewriteJob(NamedTuple):
    source: Directory
    """A wheel or a library is a directory package with one file."""
    output: Path
    """As the user spelled it. In place, it is the input's path."""


def list_sources(sources: PathName | Iterable[PathName], destination: OutputOptions) -> list[Path]:
    """Return the input paths, after checking that `destination` is valid for that many."""
    output, directory, in_place = destination.output, destination.directory, destination.in_place
    if (output is not None) + (directory is not None) + in_place != 1:
        raise ValueError(
            "exactly one of output, directory and in_place must be set; "
            f"got output={output!r}, directory={directory!r}, in_place={in_place!r}"
        )
    paths = _expand_sources(sources, in_place)
    if output is not None and len(paths) > 1:
        raise OutputError(
            f"{format_option('output')} takes one input, but there are {len(paths)}; use {format_option('directory')}"
        )
    return paths


def plan_jobs(sources: PathName | Iterable[PathName], destination: OutputOptions) -> list[RewriteJob]:
    paths = list_sources(sources, destination)
    if destination.in_place:
        jobs = [RewriteJob(source, source.path) for source in Directory.open_in_place(paths)]
    else:
        jobs = [RewriteJob(source, _get_output_path(source, destination)) for source in map(Directory, paths)]
        _check_outputs(jobs, destination.force)
    for source in (job.source for job in jobs if job.source.is_single_file):
        package_format = detect_format(source.path)
        # A tar file would have to be decompressed.
        if package_format and issubclass(package_format, ZipPackage):
            with package_format(source.path) as package:
                package.check_rewritable()
    return jobs


def _expand_sources(sources: PathName | Iterable[PathName], in_place: bool) -> list[Path]:
    names = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths = [parse_input_path(match) for name in names for match in expand_wildcards(os.fspath(name))]
    if not paths:
        raise InputError("there are no inputs")
    # `find -exec` and globs also match the staging directories of other runs.
    return [path for path in paths if not (in_place and any(part.startswith(STAGING_PREFIX) for part in path.parts))]


def _get_output_path(source: Directory, destination: OutputOptions) -> Path:
    if destination.output is None:
        return Path(destination.directory or "", make_absolute(source.path).name)
    if destination.output and not source.is_single_file:
        return Path(destination.output)
    return validate_output_path(destination.output)


class _InputInodes:
    """Recognizes an input under any of its names, so that no output overwrites it."""

    def __init__(self, sources: Iterable[Directory]) -> None:
        self._inodes: set[tuple[int, int]] = set()
        for source in sources:
            self._inodes |= _get_inodes(source.path)
            for file in source.files:
                path, status = source.get_path(file), source.get_status(file)
                self._inodes.add((status.st_dev, status.st_ino))
                # The target of a link inside an input is protected only if it is a regular file.
                if stat.S_ISLNK(status.st_mode) and os.path.isfile(path):
                    self._inodes |= _get_inodes(path)

    def check_not_input(self, path: Path, label: Path) -> None:
        if not self._inodes.isdisjoint(_get_inodes(path)):
            option = format_option("in_place", True)
            raise OutputError(f"{escape_text(label)}: is the input or is inside it; only {option} changes an input")


def _get_inodes(path: Path) -> set[tuple[int, int]]:
    """Return the inodes of `path` and of its target, where they exist."""
    inodes = set()
    for follow_symlinks in (False, True):
        with suppress(OSError):
            status = os.stat(path, follow_symlinks=follow_symlinks)
            inodes.add((status.st_dev, status.st_ino))
    return inodes


def _check_outputs(jobs: Sequence[RewriteJob], force: bool) -> None:
    if duplicates := [path for path, count in Counter(job.output for job in jobs).items() if count > 1]:
        raise OutputError(f"two inputs would both be written as {escape_text(duplicates[0].name)}")
    inputs = _InputInodes(job.source for job in jobs)
    for source, output in jobs:
        for path in (output, *Path(os.path.realpath(output)).parents):
            inputs.check_not_input(path, output)
        if source.is_single_file:
            check_output_available(output, force)
        elif os.path.lexists(output):
            _check_directory_vacant(output, allow_link=True)
            for file in source.files:
                path = source.get_output_path(source.get_path(file), output)
                inputs.check_not_input(path, path)
                if file.type == FileType.DIRECTORY:
                    _check_directory_vacant(path, allow_link=False)
                else:
                    check_path_available(path, force)


def _check_directory_vacant(path: Path, allow_link: bool) -> None:
    if os.path.lexists(path) and (not path.is_dir() or (path.is_symlink() and not allow_link)):
        raise OutputError(f"{escape_text(path)}: exists and is not a directory")
