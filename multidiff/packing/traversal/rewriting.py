"""Rewrites a list of inputs, and publishes all outputs together."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from multidiff.encoding.scan.inputs import PathName
from multidiff.packages.file_tree import resolve_parent
from multidiff.packages.formats import wrap_package
from multidiff.packages.interface import OpenContext, WriteContext
from multidiff.packages.metadata.file_lists import FileLists
from multidiff.packages.publication import Publication
from multidiff.packages.staging import create_subdirectory
from multidiff.packing.batch import Rewrite
from multidiff.packing.host import NO_DEVICE_CODE, NOT_LINKED
from multidiff.packing.outcomes import IS_STORE, Outcome, Packed
from multidiff.packing.scheduler import schedule_tasks
from multidiff.packing.settings import Settings
from multidiff.packing.traversal.destinations import OutputOptions, RewriteJob, plan_jobs
from multidiff.packing.traversal.package_rewriter import PackageRewriter, RewriteStep
from multidiff.packing.traversal.store_removal import (
    StoreCollector,
    find_superseded_keys,
    find_unused_stores,
    find_unused_stores_for_copy,
)
from multidiff.runtime.files.publishing import remap_error_path
from multidiff.runtime.parallel import ProgressMeter, split_into_stages

_STAGING_WEIGHT = 1
"""In the same unit as the `weight` of a rewrite."""
_PREPARATION_PERCENT = 99


def rewrite_inputs(
    sources: PathName | Iterable[PathName],
    destination: OutputOptions,
    rewrite: Rewrite,
    settings: Settings,
    approve: Callable[[], None] = lambda: None,
    *,
    weight: int = 30,
) -> list[Packed]:
    """No output is published until all are ready and `approve` has returned.

    `weight` divides the progress: it is the time that `rewrite` takes, relative to decompressing its libraries.
    """
    jobs = plan_jobs(sources, destination)
    preparing, publishing = split_into_stages(settings.progress, _PREPARATION_PERCENT, 100 - _PREPARATION_PERCENT)
    rewriting, staging = split_into_stages(preparing, weight, _STAGING_WEIGHT)
    sizes = [job.source.size for job in jobs]
    with Publication(destination.force or destination.in_place) as publication, ExitStack() as packages:
        step = RewriteStep(rewrite, weight, publication)
        tasks = [_InputRewriter(job, destination.in_place, step, packages) for job in jobs]
        schedule_tasks(_InputRewriter.rewrite_files, tasks, sizes, settings._replace(progress=rewriting))
        approve()
        for task, progress in zip(tasks, split_into_stages(staging, *(size + 1 for size in sizes)), strict=True):
            task.stage_output(settings._replace(progress=progress))
        packages.close()
        meter = ProgressMeter(publishing, 1)
        publication.publish()
    results = [task.finish() for task in tasks]
    meter.advance(1)
    return results


class _InputRewriter:
    """The steps for one input, in the order of its methods."""

    def __init__(self, job: RewriteJob, in_place: bool, step: RewriteStep, packages: ExitStack) -> None:
        self._source, self._output, self._in_place, self._publication = *job, in_place, step.publication
        target = job.source.root if in_place else job.output
        # An existing output directory may be a mount point, so staging happens inside it.
        staged_path = target if job.source.is_single_file else target / "file"
        self._staging_directory = step.publication.get_staging_directory(staged_path, job.output)
        self._scratch_directory = create_subdirectory(self._staging_directory)
        job.source.context = OpenContext(self._scratch_directory)
        self._package = packages.enter_context(wrap_package(job.source))
        self._rewriter = PackageRewriter(self._package, self._scratch_directory, step)

    def rewrite_files(self, settings: Settings) -> None:
        with remap_error_path(self._output, self._staging_directory):
            self._rewriter.run(settings)

    def stage_output(self, settings: Settings) -> None:
        source, rewriter, changes = self._source, self._rewriter, self._rewriter.changes
        context = WriteContext(
            self._scratch_directory, self._publication, settings.compression_effort, settings.threads, settings.progress
        )
        with remap_error_path(self._output, self._staging_directory):
            if self._package is not source:
                rewriter.remove_files(find_unused_stores(self._package, rewriter.sources, changes))
            elif not self._in_place:
                rewriter.remove_files(find_unused_stores_for_copy(source, rewriter.sources, changes))
            self._collector = self._create_collector()
            result = self._package.write(changes, self._output, context)
            self._size = result.size
            rewriter.report.dropped_signatures += result.dropped_signatures

    def finish(self) -> Packed:
        """Remove the stores that the published files have made unnecessary, and return the result."""
        source, report = self._source, self._rewriter.report
        for path, size in self._collector.remove_unused_stores().items():
            base = self._root.parent if source.is_single_file else self._root
            report.removed.append(Path(os.path.relpath(path, base)).as_posix())
            if self._in_place and path.is_relative_to(self._root):
                self._size -= size
        is_one_file = source.is_single_file and not self._rewriter.nested_formats
        outcomes = (dataclasses.replace(report.outcomes[name], name=name) for name in sorted(report.outcomes))
        return Packed(
            self._output,
            source.size,
            self._size,
            tuple(outcome for outcome in outcomes if is_one_file or _has_device_code(outcome)),
            dropped_signatures=tuple(sorted(report.dropped_signatures)),
            added=tuple(sorted(report.added)),
            is_one_file=is_one_file,
            removed=tuple(sorted(set(report.removed))),
            unopened=tuple(sorted(report.unopened)),
        )

    @property
    def _root(self) -> Path:
        """The output's absolute path."""
        if self._in_place:
            return self._source.root
        return resolve_parent(self._output) if self._source.is_single_file else self._output.resolve()

    def _create_collector(self) -> StoreCollector:
        source, sources, root = self._source, self._rewriter.sources, self._root
        if self._package is not source:
            return StoreCollector(root, (), (), FileLists([]))
        if self._in_place:
            replaced = [sources[file] for file in self._rewriter.changes.replaced]
            existing = () if source.is_single_file else sources.values()
            superseded_keys = find_superseded_keys(source, sources, self._rewriter.changes)
            return StoreCollector(root, replaced, existing, source.file_lists, superseded_keys)
        # A copy may overwrite the libraries of an earlier output.
        paths = (source.get_output_path(path, root) for path in sources.values())
        replaced = [path for path in paths if path.is_file() and os.access(path, os.R_OK)]
        return StoreCollector(root, replaced, (), FileLists([]))


def _has_device_code(outcome: Outcome) -> bool:
    """Only these files of a package are reported. A store's code is reported with its libraries."""
    has_size = bool(outcome.unmoved_size or outcome.dropped_size)
    return has_size or outcome.reason not in (NOT_LINKED, NO_DEVICE_CODE, IS_STORE)
