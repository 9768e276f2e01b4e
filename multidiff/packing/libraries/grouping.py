"""Packs the libraries of a batch: individually, or with a shared store where that saves enough."""

import itertools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from multidiff.packing.batch import Batch, Library
from multidiff.packing.host import Unpackable
from multidiff.packing.libraries.library import WOULD_NOT_SHRINK, pack_library
from multidiff.packing.libraries.member import can_use_store
from multidiff.packing.libraries.packable import Packable, examine_library
from multidiff.packing.libraries.size_estimator import SizeEstimator
from multidiff.packing.libraries.store import write_store
from multidiff.packing.outcomes import Outcome
from multidiff.packing.scheduler import Result, schedule_tasks
from multidiff.packing.settings import Settings
from multidiff.runtime.limits import MAX_MEMBERS
from multidiff.runtime.parallel import map_in_order, split_into_stages

_MIN_SAVING = 1 / 10
# With less device code, a library would not recover the overhead of being a member.
_MIN_DEVICE_SIZE = 1 << 11
# Each mapping keeps a file open, so beyond this count the smaller libraries are read into memory.
_MAX_MAPPED_FILES = 64
_SAMPLING_WEIGHT, _STORE_WEIGHT, _FALLBACK_WEIGHT = 2, 16, 1
"""The progress weights of the stages of a group."""


def pack_libraries(batch: Batch, settings: Settings) -> list[Outcome]:
    # A member finds its store through $ORIGIN, which a symbolic link or a new RPATH breaks. Python packages already
    # depend on $ORIGIN, and other libraries may not.
    is_store_allowed = not settings.self_contained and (batch.is_python_package or settings.shared_store)
    if not is_store_allowed or len(batch.libraries) < 2:
        return schedule_tasks(
            _examine_and_pack, batch.libraries, [library.size for library in batch.libraries], settings
        )
    results = _examine_libraries(batch.libraries, settings)
    outcomes = {library: result for library, result in results.items() if isinstance(result, Outcome)}
    packables = [packable for packable in results.values() if isinstance(packable, Packable)]
    groups = _find_store_groups(packables, settings.threads)
    grouped = {member.library for group in groups for member in group}
    ungrouped = [packable for packable in packables if packable.library not in grouped]
    sizes = (sum(packable.file.size for packable in part) + 1 for part in (ungrouped, *groups))
    ungrouped_progress, *stages = split_into_stages(settings.progress, *sizes)
    outcomes |= _pack_individually(ungrouped, settings._replace(progress=ungrouped_progress))
    for group, stage in zip(groups, stages, strict=True):
        outcomes |= _pack_group(group, batch, settings._replace(progress=stage))
    return [outcomes[library] for library in batch.libraries]


def _examine_libraries(libraries: Sequence[Library], settings: Settings) -> dict[Library, Packable | Outcome]:
    largest = set(sorted(libraries, key=lambda library: -library.size)[:_MAX_MAPPED_FILES])
    results = map_in_order(
        lambda library: examine_library(library, settings.drop_signatures, library in largest),
        libraries,
        settings.threads,
    )
    return dict(zip(libraries, results, strict=True))


def _find_store_groups(packables: Sequence[Packable], threads: int) -> list[list[Packable]]:
    """Return the groups of libraries that could share a store, one for each machine."""
    candidates = [packable for packable in packables if packable.host.device_size >= _MIN_DEVICE_SIZE]
    by_machine = defaultdict(list)
    for member in itertools.compress(candidates, map_in_order(can_use_store, candidates, threads)):
        by_machine[member.host.file.machine].append(member)
    groups = [sorted(group, key=lambda member: member.file_in_store.name) for group in by_machine.values()]
    return [group for group in groups if len(group) > 1 and _fits_one_archive(group)]


def _fits_one_archive(members: Sequence[Packable]) -> bool:
    return (
        sum(1 + sum(len(container.entries) for container in member.host.containers) for member in members)
        <= MAX_MEMBERS
    )


def _pack_group(members: Sequence[Packable], batch: Batch, settings: Settings) -> dict[Library, Outcome]:
    """Use a store if both the estimate and the result save enough. Otherwise pack each library individually."""
    sampling, packing = split_into_stages(settings.progress, _SAMPLING_WEIGHT, _STORE_WEIGHT + _FALLBACK_WEIGHT)
    try:
        estimator = SizeEstimator(members, settings)
    except Unpackable as reason:
        return {member.library: member.make_unchanged_outcome(str(reason)) for member in members}
    indices = estimator.choose_sample()
    sample = [members[index] for index in indices]
    sample_results = _run_jobs(_pack_and_measure, sample, settings._replace(progress=sampling))
    estimator.calibrate({index: size for index, (_, size) in zip(indices, sample_results, strict=True) if size})
    # The saving is measured against all the libraries of the batch.
    non_members = set(batch.libraries).difference(member.library for member in members)
    max_size = estimator.individual_size - _MIN_SAVING * (
        estimator.individual_size + sum(library.stored_size for library in non_members)
    )
    if estimator.shared_size <= max_size:
        sharing, packing = split_into_stages(packing, _STORE_WEIGHT, _FALLBACK_WEIGHT)
        if shared := _pack_with_store(members, batch, max_size, settings._replace(progress=sharing)):
            return shared
    outcomes = {
        member.library: _keep_if_smaller(member, *result) for member, result in zip(sample, sample_results, strict=True)
    }
    unsampled = [member for member in members if member.library not in outcomes]
    return outcomes | _pack_individually(unsampled, settings._replace(progress=packing))


def _pack_with_store(
    members: Sequence[Packable], batch: Batch, max_size: float, settings: Settings
) -> dict[Library, Outcome]:
    """Write a store. Return no outcomes if it and its members ship in more than `max_size` bytes."""
    scratch_directory = Path(tempfile.mkdtemp(dir=batch.scratch_directory))
    try:
        store = write_store(members, scratch_directory, settings)
    except Unpackable:
        shutil.rmtree(scratch_directory)
        return {}
    compressions = [member.library.compression for member in members]
    store_compression = max(compressions, key=lambda compression: compression.is_compressed)
    files = [(store_compression, store.path), *zip(compressions, store.members, strict=True)]
    if sum(map_in_order(lambda file: file[0].measure_file(file[1]), files, settings.threads)) > max_size:
        shutil.rmtree(scratch_directory)
        return {}
    batch.added[store.relative_path], outcomes = store.path, {}
    for member, path, closed_size in zip(members, store.members, store.closed_sizes, strict=True):
        path.replace(member.library.output)
        outcomes[member.library] = member.make_packed_outcome(closed_size, store.relative_path)
    return outcomes


def _run_jobs(
    job_function: Callable[[Packable, Settings], Result], packables: Sequence[Packable], settings: Settings
) -> list[Result]:
    return schedule_tasks(job_function, packables, [packable.file.size for packable in packables], settings)


def _pack_individually(packables: Sequence[Packable], settings: Settings) -> dict[Library, Outcome]:
    return dict(
        zip((packable.library for packable in packables), _run_jobs(_pack_if_smaller, packables, settings), strict=True)
    )


def _examine_and_pack(library: Library, settings: Settings) -> Outcome:
    result = examine_library(library, settings.drop_signatures)
    return _pack_if_smaller(result, settings) if isinstance(result, Packable) else result


def _pack_if_smaller(packable: Packable, settings: Settings) -> Outcome:
    return _keep_if_smaller(packable, *_pack_and_measure(packable, settings))


def _pack_and_measure(packable: Packable, settings: Settings) -> tuple[Outcome, int]:
    """Return the outcome and the shipped size of the output, which is 0 if nothing was written."""
    outcome, library = pack_library(packable, settings), packable.library
    return outcome, 0 if outcome.reason else library.compression.measure_file(library.output)


def _keep_if_smaller(packable: Packable, outcome: Outcome, size: int) -> Outcome:
    if outcome.reason or size < packable.library.stored_size:
        return outcome
    packable.library.output.unlink()
    return packable.make_unchanged_outcome(WOULD_NOT_SHRINK)
