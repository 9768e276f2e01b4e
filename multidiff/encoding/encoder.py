"""Implements `encode`: validates the arguments and summarises the result. The stages are in `pipeline`."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from multidiff.core.storage.envelope import MAGIC
from multidiff.encoding.archives import find_latest_archives, open_archives
from multidiff.encoding.file_system import flush_to_disk, restrict_permissions
from multidiff.encoding.pipeline import write_archive
from multidiff.encoding.scan.blobs import StoredFile
from multidiff.encoding.scan.inputs import InputFile, Inputs, PathName, list_inputs, make_absolute, parse_inputs
from multidiff.encoding.scan.wheels import is_reserved_name, open_wheel
from multidiff.encoding.tuning import ARCHIVE_TUNINGS, Effort
from multidiff.runtime.bases import Bases, list_base_sources
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.errors import InputError, Malformed, OutputError, WrongBaseError, convert_os_errors, escape_text
from multidiff.runtime.files.publishing import (
    check_output_available,
    create_staging_directory,
    publish_file,
    validate_output_path,
)
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages
from multidiff.runtime.ranges import Range
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import FileType
from multidiff.runtime.targets.names import get_natural_sort_key
from multidiff.runtime.wheels.stored_wheel import WHEEL_SUFFIX, find_wheels

SUFFIX = ".mdiff"
OPENED_WHEEL_WEIGHT = 8
"""The time that encoding a wheel takes, relative to opening it."""
_log = logging.getLogger("multidiff")


@dataclass(frozen=True)
class Summary:
    path: Path
    file_count: int
    targets: tuple[str, ...]
    input_size: int
    archive_size: int
    vendor_compressed_size: int
    """The size in bytes of the device code that is stored as the vendor compressed it."""
    closed_archives: tuple[str, ...]
    """The names of nested archives, such as tarballs, which are stored without being unpacked."""


def encode(
    inputs: Inputs,
    output: PathName | None = None,
    *,
    base: Bases = None,
    effort: Effort = "default",
    repack: bool = False,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    open_wheels: bool = True,
) -> Summary:
    """Store `inputs` in a new archive, which is decoded and verified before it is published at `output`.

    An input is a file, a directory or `"LABEL=PATH"`; a mapping gives paths by label. `repack` decompresses code that
    the vendor compressed: its members are still extracted exactly, but their library is only equivalent. `base` is the
    previous release, or a list of that release and its bases. The result is then an update, which stores only what
    `base` lacks.

    With `open_wheels`, a wheel is stored as its members and extracted as a wheel. One whose exact bytes cannot be
    reproduced is opened only with `repack`.
    """
    check_effort(effort)
    if not isinstance(inputs, str | os.PathLike) and iter(inputs) is inputs:
        inputs = list(inputs)
    path = validate_output_path(output) if output is not None else _get_default_output(inputs)
    files = _exclude_output(list_inputs(inputs), path)
    if reserved := next((file for file in files if is_reserved_name(file.name)), None):
        raise InputError(f"{escape_text(reserved.path)}: its name is reserved for the wheels in an archive; rename it")
    with open_archives(list_base_sources(base)) as bases:
        _check_bases(bases, path)
        with stage_archive(path, force, [file.status for file in files if file.type != FileType.LINK]) as staged_path:
            threads, wheels = resolve_thread_count(threads), _select_wheels(files, bases) if open_wheels else []
            opening, encoding = split_into_stages(
                progress, sum(wheel.size for wheel in wheels), OPENED_WHEEL_WEIGHT * sum(file.size for file in files)
            )
            opened = _open_wheels(wheels, staged_path.parent, repack, threads, opening)
            files = sorted((part for file in files for part in opened.get(file, [file])), key=lambda file: file.name)
            # A wheel's libraries must be restored exactly, since its RECORD has their hashes.
            stored_files = write_archive(
                files, staged_path, ARCHIVE_TUNINGS[effort], repack and not opened, threads, encoding, bases=bases
            )
            return build_summary(path, staged_path, stored_files)


def _select_wheels(files: Sequence[InputFile], bases: Sequence[Reader]) -> list[InputFile]:
    """Skip a wheel that a base may hold unopened, since the update can then borrow all of it."""
    unopened_sizes = {
        size
        for base in bases
        for name, size in zip(Catalog(base.index).file_names, base.index.file_sizes, strict=True)
        if name.endswith(WHEEL_SUFFIX)
    }
    return [
        file for file in files if file.name.endswith(WHEEL_SUFFIX) and file.size and file.size not in unopened_sizes
    ]


def _open_wheels(
    wheels: Sequence[InputFile], scratch_directory: Path, allow_inexact: bool, threads: int, progress: Progress | None
) -> dict[InputFile, list[InputFile]]:
    """Return the files that replace each wheel. A wheel that cannot be opened is stored like any other file."""
    opened = {}
    stages = split_into_stages(progress, *(wheel.size for wheel in wheels))
    for index, (wheel, stage) in enumerate(zip(wheels, stages, strict=True)):
        try:
            opened[wheel] = open_wheel(wheel, scratch_directory / f"wheel-{index}", allow_inexact, threads, stage)
        except Malformed as cause:
            _log.debug("%s: not opened: %s", escape_text(wheel.name), escape_text(str(cause)))
    return opened


def check_effort(effort: str) -> None:
    if effort not in get_args(Effort):
        raise ValueError(f"effort must be one of {get_args(Effort)}; got {effort!r}")


def _check_bases(bases: Sequence[Reader], output: Path) -> None:
    if len(latest_bases := find_latest_archives(bases)) > 1:
        raise WrongBaseError(
            f"{latest_bases[0].label} and {latest_bases[1].label} are not one chain of updates; "
            "merge them into a single base"
        )
    if os.path.exists(output) and any(base.is_file(output.stat()) for base in bases):
        raise OutputError(f"{escape_text(output)}: is the base, which the update needs; choose another output")


@contextmanager
def stage_archive(path: Path, force: bool, sources: Sequence[os.stat_result]) -> Iterator[Path]:
    """Yield a temporary path to write to. On success, publish it at `path`, no more accessible than `sources`."""
    check_output_available(path, force)
    with create_staging_directory(path.parent, path) as staging_path:
        staged_path = staging_path / "archive"
        yield staged_path
        restrict_permissions(staged_path, sources)
        flush_to_disk(staged_path)
        publish_file(staged_path, path, force)
        flush_to_disk(path.parent)


def build_summary(path: Path, staged_path: Path, stored_files: Sequence[StoredFile]) -> Summary:
    inputs = [file.scanned_file.input for file in stored_files]
    wheels = find_wheels([file.name for file in inputs], {file.name: file.link for file in inputs if file.link})
    wheel_rows = {row for wheel in wheels for row in wheel.files.values()}
    files = [file for row, file in enumerate(inputs) if row not in wheel_rows]
    containers = [container for file in stored_files for container in file.containers]
    targets = {file.scanned_file.family_candidate.target for file in stored_files} | {
        stored_entry.entry.target for container in containers for stored_entry in container.entries
    }
    return Summary(
        path,
        file_count=sum(file.type != FileType.DIRECTORY for file in files) + len(wheels),
        targets=tuple(sorted(filter(None, targets), key=get_natural_sort_key)),
        input_size=sum(file.size for file in files) + sum(wheel.size for wheel in wheels),
        archive_size=staged_path.stat().st_size,
        vendor_compressed_size=sum(container.vendor_compressed_size for container in containers),
        closed_archives=tuple(
            file.scanned_file.input.name for file in stored_files if file.scanned_file.is_nested_archive
        ),
    )


def _get_default_output(inputs: Inputs) -> Path:
    first_input = make_absolute(parse_inputs(inputs)[0][1])
    is_versioned_library = ".so." in first_input.name
    stem = (
        first_input.name
        if first_input.is_dir()
        else first_input.name.partition(".so.")[0]
        if is_versioned_library
        else first_input.stem
    )
    return Path((stem or "archive") + SUFFIX)


def _exclude_output(files: list[InputFile], output: Path) -> list[InputFile]:
    """Remove from `files` an earlier archive at `output` that was found in an input directory."""
    if not os.path.lexists(output):
        return files
    with convert_os_errors(OutputError, output):
        output_statuses = [output.lstat(), *([output.stat()] if output.exists() else [])]
    conflicts = [file for file in files if any(os.path.samestat(file.status, status) for status in output_statuses)]
    for file in conflicts:
        is_archive = file.size >= len(MAGIC) and file.read(Range(0, len(MAGIC))) == MAGIC
        if not file.relative_name or not is_archive:
            raise OutputError(f"{escape_text(output)}: is one of the inputs, so it cannot be the output")
    return [file for file in files if file not in conflicts]
