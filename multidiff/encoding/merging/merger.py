"""Implements `merge`, which combines the files of several archives into one archive."""

import os
import stat
from collections.abc import Iterable, Sequence

from multidiff.encoding.archives import find_latest_archives, open_archives
from multidiff.encoding.encoder import Summary, build_summary, check_effort, stage_archive
from multidiff.encoding.merging.labels import may_have_unrecorded_label, recover_labels
from multidiff.encoding.merging.name_collisions import deduplicate_files
from multidiff.encoding.merging.staging import StagedFile, stage_archive_files
from multidiff.encoding.pipeline import PrescannedInputs, write_archive
from multidiff.encoding.scan.file_scan import scan_files
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile, PathName
from multidiff.encoding.tuning import ARCHIVE_TUNINGS, Effort
from multidiff.runtime.bases import list_base_sources
from multidiff.runtime.errors import InputError, OutputError, escape_text
from multidiff.runtime.files.publishing import validate_output_path
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.parallel import Progress, resolve_thread_count
from multidiff.runtime.schema import FileType


def merge(
    archives: PathName | Iterable[PathName],
    output: PathName,
    *,
    effort: Effort = "default",
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Write the archive that encoding all the files of `archives` would produce.

    An update must be passed with its bases, and supersedes them. Two different files with the same name are an error.
    """
    check_effort(effort)
    path, threads, sources = validate_output_path(output), resolve_thread_count(threads), list_base_sources(archives)
    if not sources:
        raise InputError("there are no inputs: no archive was given to merge")
    with open_archives(sources) as readers:
        superseded = [reader for reader in readers if reader not in find_latest_archives(readers)]
        if os.path.exists(path) and any(base.is_file(path.stat()) for base in superseded):
            raise OutputError(
                f"{escape_text(path)}: is a base, and the merged archive would lack its files; choose another output"
            )
        statuses = [reader.status for reader in readers if reader.status]
        with stage_archive(path, force, statuses) as staged_path, Spool(staged_path.parent) as spool:
            staged_files: list[StagedFile] = []
            # Sort by archive ID, so that the result does not depend on the order of `archives`.
            for reader in sorted(find_latest_archives(readers), key=lambda reader: reader.id):
                archive_files = stage_archive_files(reader, staged_path.parent / reader.id, spool, threads)
                if any(map(may_have_unrecorded_label, archive_files)):
                    _recover_labels(archive_files, spool, threads)
                staged_files += archive_files
            files = deduplicate_files(staged_files, spool)
            inputs, prescanned = list(map(_convert_to_input_file, files)), _build_prescanned_inputs(files, spool)
            stored_files = write_archive(
                inputs, staged_path, ARCHIVE_TUNINGS[effort], False, threads, progress, prescanned=prescanned
            )
            # The output may be one of the inputs, and Windows cannot replace an open file.
            for reader in readers:
                reader.close()
            return build_summary(path, staged_path, stored_files)


def _recover_labels(files: Sequence[StagedFile], spool: Spool, threads: int) -> None:
    with ForeignReader() as foreign_reader:
        scanned_files = scan_files(
            list(map(_convert_to_input_file, files)),
            foreign_reader,
            threads,
            _build_prescanned_inputs(files, spool).containers,
        )
    recover_labels(files, {scanned.input.name: scanned.family_candidate for scanned in scanned_files})


def _convert_to_input_file(file: StagedFile) -> InputFile:
    staged_status = file.path.stat()
    mode = (stat.S_IFDIR if file.type == FileType.DIRECTORY else stat.S_IFREG) | file.mode
    times = {"st_mtime_ns": staged_status.st_mtime_ns, "st_ctime_ns": staged_status.st_ctime_ns}
    status = os.stat_result((mode, *staged_status[1:]), times)
    return InputFile(file.name, file.path, status, file.label, file.relative_name, file.link, file.mode)


def _build_prescanned_inputs(files: Sequence[StagedFile], spool: Spool) -> PrescannedInputs:
    containers = {file.name: file.containers for file in files if file.containers}
    decompressed_by_location = {
        (file.name, byte_range.start): decompressed for file in files for byte_range, decompressed in file.holes.items()
    }
    return PrescannedInputs(containers, decompressed_by_location, spool)
