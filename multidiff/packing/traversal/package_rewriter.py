"""Computes the changes to one package: it rewrites each batch of libraries, and each nested package."""

import dataclasses
import functools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from multidiff.encoding.scan import nested_archives
from multidiff.packages.compression import MAX_EFFORT
from multidiff.packages.detection import may_hold_device_code
from multidiff.packages.formats import check_budget, detect_format, detect_nested_format, open_package
from multidiff.packages.interface import AddedFile, Changes, InvalidPackageError, Package, PackageFile, WriteContext
from multidiff.packages.metadata.file_lists import InstalledDistribution
from multidiff.packages.publication import Publication
from multidiff.packing.batch import Batch, Library, Rewrite, create_scratch_directory
from multidiff.packing.libraries.packed_library import index_stores
from multidiff.packing.outcomes import Outcome
from multidiff.packing.scheduler import schedule_tasks
from multidiff.packing.settings import Settings
from multidiff.packing.traversal import store_removal
from multidiff.runtime import packed
from multidiff.runtime.parallel import split_into_stages

NOT_OPENED = "it is an archive or a compressed file, which was not opened"
_IS_INDEXED = "{} beside it lists its hash; rewrite it as an input of its own, and update that index"
_INDEX_NAMES = ("repodata.json", "urls.txt")
"""The index of a conda channel, and that of conda's package cache."""
_CONDA_SUFFIXES = (".conda", ".tar.bz2")
_PACKAGE_WOULD_GROW = "the {} would be larger afterwards"
# Progress weights, in the same unit as `RewriteStep.weight`.
_EXTRACTION_WEIGHT, _COMPRESSION_WEIGHT = 1, 4


@dataclass(frozen=True)
class RewriteStep:
    rewrite: Rewrite
    weight: int
    """The time that `rewrite` takes, relative to decompressing its libraries."""
    publication: Publication


@dataclass
class RewriteReport:
    """Every name is a relative path in the package."""

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    dropped_signatures: list[str] = field(default_factory=list)
    unopened: list[str] = field(default_factory=list)
    has_unpacked_library: bool = False

    def include(self, nested: "RewriteReport", prefix: str) -> None:
        self.outcomes |= {prefix + name: outcome for name, outcome in nested.outcomes.items()}
        self.added += (prefix + name for name in nested.added)
        self.removed += (prefix + name for name in nested.removed)
        self.dropped_signatures += (prefix + name for name in nested.dropped_signatures)
        self.unopened += (prefix + name for name in nested.unopened)
        self.has_unpacked_library |= nested.has_unpacked_library


class PackageRewriter:
    """`run` fills `changes` and `report`. The new contents are written into `scratch_directory`."""

    def __init__(self, package: Package, scratch_directory: Path, step: RewriteStep) -> None:
        self._package, self._scratch_directory, self._step = package, scratch_directory, step
        self.changes, self.report = Changes(), RewriteReport()
        self.sources: Mapping[PackageFile, Path] = {}
        """The original contents of the libraries and the nested packages."""
        self.nested_formats: dict[PackageFile, type[Package]] = {}
        self._hard_links: dict[PackageFile, list[PackageFile]] = {}
        """The names of each file, keyed by the first."""
        self._outputs: dict[PackageFile, Path] = {}
        self._removed_paths: set[str] = set()

    def run(self, settings: Settings) -> None:
        # Reading the headers in a directory costs far less than decompressing an archive.
        scale = 1 if self._package.is_archive else 16
        extracting, rewriting = split_into_stages(settings.progress, _EXTRACTION_WEIGHT, scale * self._step.weight)
        self.sources = self._package.extract_files(
            self._scratch_directory, self._select_file, settings.threads, extracting
        )
        by_inode = defaultdict(list)
        for file in self.sources:
            by_inode[file.inode or file].append(file)
        self._hard_links = {names[0]: names for names in by_inode.values()}
        self._outputs = {file: self._scratch_directory / str(index) for index, file in enumerate(self._hard_links)}
        self._stores_by_key = index_stores(self.sources[file] for file in self._hard_links)
        self._name_counts = Counter(file.relative_path for file in self._package.files)
        tasks = self._create_tasks()
        schedule_tasks(
            lambda task, share: task(share), list(tasks), list(tasks.values()), settings._replace(progress=rewriting)
        )
        # Tasks finish in any order, and the output must not depend on it.
        self.changes.replaced = {
            name: self._outputs[file]
            for file, names in self._hard_links.items()
            if self._outputs[file].exists()
            for name in names
        }
        self.changes.removed += (file for file in self._package.files if file.relative_path in self._removed_paths)

    def remove_files(self, files: Sequence[PackageFile]) -> None:
        self.changes.removed += files
        self.report.removed += (file.relative_path for file in files if file in self.sources)

    def _select_file(self, file: PackageFile, header: bytes) -> bool:
        package = self._package
        is_input = package.is_single_file
        package_format = detect_format(package.path) if is_input else detect_nested_format(package, file, header)
        if package_format and package_format.is_writable:
            self.nested_formats[file] = package_format
            return True
        if nested_archives.detect_archive_kind(memoryview(header)):
            self.report.unopened.append(file.relative_path)
            if self._package.is_single_file:
                self.report.outcomes[file.relative_path] = Outcome("", file.size, file.size, NOT_OPENED)
            return False
        return self._package.is_single_file or may_hold_device_code(header)

    def _create_tasks(self) -> dict[Callable[[Settings], None], int]:
        """Return a task for each nested package and each distribution, with its size."""
        tasks: dict[Callable[[Settings], None], int] = {}
        batches = defaultdict(list)
        for file in self._hard_links:
            if file in self.nested_formats:
                tasks[functools.partial(self._rewrite_nested_package, file)] = file.size
            else:
                batches[self._package.get_distribution(file)].append(file)
        for distribution, files in batches.items():
            tasks[functools.partial(self._rewrite_batch, distribution, files)] = sum(file.size for file in files)
        return tasks

    def _rewrite_batch(
        self, distribution: InstalledDistribution, files: Sequence[PackageFile], settings: Settings
    ) -> None:
        scratch_directory = self._outputs[files[0]].with_suffix(".batch")
        scratch_directory.mkdir()
        libraries = list(map(self._create_library, files))
        batch = Batch(libraries, scratch_directory, {}, distribution.is_python_package, self._stores_by_key)
        if self._package.is_single_file:
            settings = settings._replace(self_contained=True)
        for file, outcome in zip(files, self._step.rewrite(batch, settings), strict=True):
            if outcome.is_removed:
                for name in self._hard_links[file]:
                    self._removed_paths.update((name.relative_path, *self._package.get_aliases(name)))
            self.report.outcomes |= {name.relative_path: outcome for name in self._hard_links[file]}
        self.changes.added |= {name: AddedFile(contents, distribution) for name, contents in batch.added.items()}
        self.report.added += batch.added

    def _create_library(self, file: PackageFile) -> Library:
        aliases = tuple(self._package.get_aliases(file))
        paths = self.sources[file], self._outputs[file]
        # A link outside the package would dangle, and removing one of two members of a name would expose the other.
        is_removable = not self._package.is_single_file and all(
            self._name_counts[path] == 1 for path in (file.relative_path, *aliases)
        )
        recorded_size = None if self._package.is_solid else file.stored_size
        placeholder = max(map(self._package.get_prefix_placeholder, self._hard_links[file]))
        return Library(file.relative_path, *paths, recorded_size, file.compression, aliases, is_removable, placeholder)

    def _rewrite_nested_package(self, file: PackageFile, settings: Settings) -> None:
        """An invalid package is an error if it is the input. Inside another, it is reported and left unchanged."""
        is_input, context = self._package.is_single_file, self._package.context
        path = self._package.path if is_input else self.sources[file]
        if reason := self._find_index_obstacle(file):
            self._report_unchanged(file, reason)
            return
        try:
            context = context._replace(scratch_directory=self._scratch_directory)
            with open_package(path, context, self.nested_formats[file]) as package:
                package.check_rewritable()
                if reason := package.find_rewrite_obstacle():
                    self._report_unchanged(file, reason)
                    return
                report = _rewrite_archive(package, self._outputs[file], self._step, settings)
        except InvalidPackageError as error:
            if is_input:
                raise
            check_budget(self._package, file, error)
            self._outputs[file].unlink(missing_ok=True)
            self._report_unchanged(file, f"it {error.reason}")
        else:
            self.report.include(report, "" if is_input else f"{file.relative_path}/")

    def _find_index_obstacle(self, file: PackageFile) -> str | None:
        """Conda refuses a package whose hash differs from the one in its index."""
        directory = posixpath.dirname(file.relative_path)
        indexes = [name for name in _INDEX_NAMES if posixpath.join(directory, name) in self._name_counts]
        return _IS_INDEXED.format(indexes[0]) if indexes and file.relative_path.endswith(_CONDA_SUFFIXES) else None

    def _report_unchanged(self, file: PackageFile, reason: str) -> None:
        self.report.outcomes[file.relative_path] = Outcome("", file.size, file.size, reason)


def _rewrite_archive(package: Package, output: Path, step: RewriteStep, settings: Settings) -> RewriteReport:
    """`output` is written only if the package changes. It never grows, unless a packed library in it is replaced."""
    rewriting, writing = split_into_stages(settings.progress, _EXTRACTION_WEIGHT + step.weight, _COMPRESSION_WEIGHT)
    with create_scratch_directory(output) as scratch_directory:
        rewriter = PackageRewriter(package, scratch_directory, step)
        rewriter.run(settings._replace(progress=rewriting))
        changes, report = rewriter.changes, rewriter.report
        rewriter.remove_files(store_removal.find_unused_stores(package, rewriter.sources, changes))
        if not changes.replaced and not changes.removed:
            return report
        may_grow = report.has_unpacked_library = report.has_unpacked_library or any(
            packed.parse_packed_file(store_removal.map_file(rewriter.sources[file])) for file in changes.replaced
        )
        for effort, progress in ((settings.compression_effort, writing), (MAX_EFFORT, None)):
            context = WriteContext(scratch_directory, step.publication, effort, settings.threads, progress)
            result = package.write(changes, output, context)
            if may_grow or result.size <= package.size:
                report.dropped_signatures += result.dropped_signatures
                return report
    output.unlink()
    reason = _PACKAGE_WOULD_GROW.format(package.format_name)
    outcomes = {
        name: Outcome("", outcome.original_size, outcome.original_size, reason)
        for name, outcome in report.outcomes.items()
        if not outcome.reason or outcome.dropped_size
    }
    return dataclasses.replace(report, outcomes=report.outcomes | outcomes, added=[], removed=[], dropped_signatures=[])
