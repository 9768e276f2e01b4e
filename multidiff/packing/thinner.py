"""`thin`: writes libraries with only the device code that given GPUs might use."""

import dataclasses
from pathlib import Path
from typing import Any

from multidiff.encoding.scan.inputs import PathName
from multidiff.packing.batch import Batch, Library
from multidiff.packing.host import format_signed_reason
from multidiff.packing.libraries.packed_library import is_packed, is_signed
from multidiff.packing.outcomes import Outcome, Packed
from multidiff.packing.scheduler import schedule_tasks
from multidiff.packing.settings import Settings
from multidiff.packing.sources import Sources, select_results
from multidiff.packing.target_filter import TargetFilter
from multidiff.packing.thin_file import thin_file
from multidiff.packing.traversal.destinations import OutputOptions
from multidiff.packing.traversal.rewriting import rewrite_inputs
from multidiff.packing.unpack_file import UNPACKING_WEIGHT, unpack_library
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages
from multidiff.runtime.targets.request import Arch

_THINNING_WEIGHT = 1


def thin(
    source: Sources,
    output: PathName | None = None,
    *,
    arch: Arch,
    directory: PathName | None = None,
    in_place: bool = False,
    allow_missing: bool = False,
    remove_files: bool = False,
    drop_signatures: bool = False,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Packed | Any:
    """Rewrite a library, program, wheel or directory without the device code that no GPU in `arch` might use.

    The result goes to `output`, into `directory` under the input's name, or `in_place`. Packed libraries become
    ordinary ones. Unless `allow_missing`, it is an error if the input has device code, but none for one of the GPUs.
    With `remove_files`, standalone cubins and code objects for other GPUs are removed from packages and directories.
    A signed Windows file is left unchanged unless `drop_signatures`. A list of inputs gives a list of results.
    """
    settings = Settings("fast", resolve_thread_count(threads), progress, drop_signatures=drop_signatures)
    destination = OutputOptions(output, directory, in_place, force)
    return select_results(source, thin_all(source, destination, settings, arch, allow_missing, remove_files))


def thin_all(
    sources: Sources,
    destination: OutputOptions,
    settings: Settings,
    arch: Arch,
    allow_missing: bool,
    remove_files: bool,
) -> list[Packed]:
    target_filter = TargetFilter(arch, allow_missing)

    def thin_batch(batch: Batch, batch_settings: Settings) -> list[Outcome]:
        return thin_libraries(batch, batch_settings, target_filter, remove_files)

    return rewrite_inputs(
        sources, destination, thin_batch, settings, target_filter.check_all_devices_matched, weight=_THINNING_WEIGHT
    )


def thin_libraries(
    batch: Batch, settings: Settings, target_filter: TargetFilter, remove_files: bool = False
) -> list[Outcome]:
    stores_by_key = batch.stores_by_key

    def thin_library(library: Library, job_settings: Settings) -> Outcome:
        if not is_packed(library.source):
            return thin_file(library, target_filter, job_settings, remove_files)
        if not settings.drop_signatures and is_signed(library.source):
            return library.make_unchanged_outcome(format_signed_reason())
        unpacking, _ = split_into_stages(job_settings.progress, UNPACKING_WEIGHT, _THINNING_WEIGHT)
        unpacked_path = library.output.with_name(f"{library.output.name}.unpacked")
        unpacked = unpack_library(
            dataclasses.replace(library, output=unpacked_path), stores_by_key, job_settings._replace(progress=unpacking)
        )
        if unpacked.reason:
            return unpacked
        outcome = thin_file(dataclasses.replace(library, source=unpacked_path), target_filter, job_settings)
        keep_unless_superseded(unpacked_path, library.output)
        difference = outcome.reason and f"it was only unpacked, since {outcome.reason}"
        return dataclasses.replace(outcome, original_size=unpacked.original_size, reason=None, difference=difference)

    return schedule_tasks(thin_library, batch.libraries, [library.size for library in batch.libraries], settings)


def keep_unless_superseded(intermediate: Path, output: Path) -> None:
    """Make the `intermediate` file the `output` if a later step wrote none, and otherwise remove it."""
    if intermediate.exists() and not output.exists():
        intermediate.rename(output)
    intermediate.unlink(missing_ok=True)
