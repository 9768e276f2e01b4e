"""The public `Archive` class, which selects, reads, extracts and verifies members."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from . import system
from .assembly import Assembler
from .base_reference import Base
from .bases import Bases, Source, list_base_sources
from .catalog import Catalog, Member, MemberId
from .errors import HOST_LIBRARY_MISSING, DamagedArchiveError, Malformed
from .files.destination import Destination, Extracted, check_not_archive
from .files.modes import READ_AND_WRITE, probe_permitted_mode
from .files.names import check_names, check_names_for_platform, name_to_path
from .files.publishing import (
    check_output_available,
    create_staging_directory,
    get_temporary_directory,
    publish_file,
    validate_output_path,
)
from .files.spool import Spool
from .files.streams import copy_to_stream, is_stream, open_stream
from .lazy import import_lock
from .limits import DEFAULT_CACHE_SIZE
from .parallel import Progress, ProgressMeter, resolve_thread_count, split_into_stages
from .reader import Reader
from .schema import NONE, FileType
from .selection import Gaps, Selection, Selector
from .targets.request import Arch
from .wheels.index_view import create_wheel_view

if TYPE_CHECKING:
    from .wheels.rebuilding import WheelRebuilder

_VERIFY_BATCH_SIZE = 8 << 20
"""The bytes per thread that `verify` recompresses between progress reports."""


class _ExtractOptions(NamedTuple):
    repack: bool = False
    threads: int | None = None
    progress: Progress | None = None
    is_thin: bool = False


_DEFAULT_OPTIONS = _ExtractOptions()


def open(source: Source, *, base: Bases = None, cache_size: int = DEFAULT_CACHE_SIZE) -> "Archive":
    """Open an archive from a path or from its bytes. `cache_size` limits the decoded bytes that `read` caches.

    An update can be listed without its bases. To read it, pass `base`: a path or bytes, or a list of all its bases.
    """
    return Archive(source, base=base, cache_size=cache_size)


class Archive:
    """An open archive. It is thread-safe, and remains usable after a fork."""

    def __init__(
        self, source: Source, *, base: Bases = None, cache_size: int = DEFAULT_CACHE_SIZE, store: str | None = None
    ) -> None:
        """`store` is the path of a packed library's store, if the library cannot locate it."""
        with ExitStack() as exit_stack:
            self._reader = exit_stack.enter_context(Reader(source, cache_size, store))
            if base_readers := [
                exit_stack.enter_context(Reader(base_source, cache_size=0)) for base_source in list_base_sources(base)
            ]:
                self._reader.attach_bases(base_readers)
                self._reader.require_bases()
            self._exit_stack = exit_stack.pop_all()
        self._index = create_wheel_view(self._reader.index)
        self._catalog = Catalog(self._index)
        self._selector = Selector(self._catalog, self._reader.label, self._reader.read_blob)

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    @property
    def size(self) -> int:
        return self._reader.size

    @property
    def id(self) -> str:
        """A digest of the archive's contents, as 32 hexadecimal digits. An update refers to its bases by their IDs."""
        return self._reader.id

    @property
    def bases(self) -> tuple[Base, ...]:
        """The archives that an update needs, oldest first. It is empty for a self-contained archive."""
        return self._reader.bases

    @property
    def targets(self) -> tuple[str, ...]:
        return self._catalog.targets

    @property
    def members(self) -> tuple[Member, ...]:
        return self._catalog.members

    @property
    def costs(self) -> Mapping[str | None, int]:
        """The stored bytes of each target. The key None counts the data that has no target."""
        return self._catalog.costs

    def read(self, name: str | None = None, arch: Arch = None) -> bytes:
        """Return the single member that `name` and `arch` select, without any vendor compression.

        With `arch`, the name of a library selects the device code in it. Without `arch`, it selects the library itself.
        """
        member_id, selection = self._select_member(name, arch, members=arch is not None)
        if member_id.entry == NONE and (
            self._catalog.is_repacked(member_id.file) or member_id.file in self._index.wheels
        ):
            with self._stage_member(member_id, selection.entries) as staged:
                return staged.read_bytes()
        try:
            return self._reader.read_member(*member_id)
        except Malformed as cause:
            raise self._reader.create_damage_error(str(cause), [self._catalog.get_name(member_id)]) from cause

    def path(self, name: str | None = None, arch: Arch = None, *, allow_missing: bool = False) -> Path:
        """Return a cached copy of the single file that `name` and `arch` select, thinned to `arch`, for `dlopen`.

        The stored files that it needs in order to load are rebuilt too, at their relative paths.
        """
        member_id, selection = self._select_member(name, arch, members=False, allow_missing=allow_missing)
        if member_id.entry != NONE:
            directory = self._get_cached_directory([member_id], ())
        else:
            selection = self._selector.add_dependencies(member_id.file, selection)
            directory = self._get_cached_directory(
                self._selector.list_selected_members(selection, members=False), selection.entries, arch is not None
            )
        return directory / name_to_path(self._catalog.get_name(member_id))

    def tree(self, arch: Arch = None, *, names: str | Iterable[str] = (), allow_missing: bool = False) -> Path:
        """Return a directory in the user's cache that holds what `extract` would write."""
        selection = self._selector.select(names, arch, allow_missing)
        return self._get_cached_directory(
            self._selector.list_selected_members(selection, members=False), selection.entries, arch is not None
        )

    def gaps(self, arch: Arch, *, names: str | Iterable[str] = ()) -> Gaps:
        """Report the families without code for `arch`, and the libraries that thinning would leave without code."""
        return self._selector.select(names, arch, allow_missing=True).gaps

    def extract(
        self,
        directory: str | os.PathLike[str] = ".",
        arch: Arch = None,
        *,
        names: str | Iterable[str] = (),
        members: bool = False,
        repack: bool = False,
        allow_missing: bool = False,
        force: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
        on_gaps: Callable[[Gaps], object] | None = None,
    ) -> list[Extracted]:
        """Write the selected files under `directory`, or with `members` the code objects that they contain.

        With `repack`, code whose vendor compression is slow to reproduce is compressed at a fast level instead. If the
        archive is damaged, every intact member is written before DamagedArchiveError is raised.
        """
        selection = self._selector.select(names, arch, allow_missing)
        member_ids = self._selector.list_selected_members(selection, members)
        _report_gaps(selection, on_gaps)
        self._reader.require_bases()
        destination = Destination(Path(directory), force, self._reader.is_file, self._get_stored_mode)
        return self._write_members(
            member_ids, selection.entries, destination, _ExtractOptions(repack, threads, progress, arch is not None)
        )

    def extract_file(
        self,
        output: str | os.PathLike[str] | BinaryIO,
        name: str | None = None,
        arch: Arch = None,
        *,
        members: bool = False,
        repack: bool = False,
        allow_missing: bool = False,
        force: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
        on_gaps: Callable[[Gaps], object] | None = None,
    ) -> Extracted | None:
        """Write the single selected file to `output`. A stream, pipe or device receives it only after verification."""
        member_id, selection = self._select_member(name, arch, members, allow_missing)
        kept_entries, options = selection.entries, _ExtractOptions(repack, threads, progress, arch is not None)
        _report_gaps(selection, on_gaps)
        if not isinstance(output, str | os.PathLike):
            self._write_to_stream(member_id, kept_entries, output, options)
            return None
        path = validate_output_path(output)
        if is_stream(path):
            with open_stream(path, force) as stream:
                self._write_to_stream(member_id, kept_entries, stream, options)
            return None
        check_not_archive(path, self._reader.is_file)
        check_output_available(path, force)
        with self._stage_member(member_id, kept_entries, path, options) as staged:
            publish_file(staged, path, force)
        return Extracted.from_status(path, path.lstat())

    def check_envelope(self) -> None:
        """Raise DamagedArchiveError if the archive is truncated or extended, or a copy of its index is damaged.

        Unlike `verify`, this reads no blocks and needs no base.
        """
        self._reader.check_envelope()

    def verify(self, *, threads: int | None = None, progress: Progress | None = None) -> None:
        """Decode and check every block and every recipe, without writing any file. Raises DamagedArchiveError."""
        catalog, reader, threads = Catalog(self._reader.index), self._reader, resolve_thread_count(threads)
        content_sizes = [
            sum(catalog.list_recipes(container).values()) for container in range(len(self._index.containers))
        ]
        blocks = list(self._index.block_costs)
        decode_progress, recompress_progress = split_into_stages(
            progress, sum(self._index.blocks.size[block] for block in blocks), sum(content_sizes)
        )
        failures = reader.decode_blocks(blocks, lambda *_: None, threads, decode_progress)
        if failures:
            raise reader.create_damage_error(
                failures[min(failures)],
                [catalog.get_name(member_id) for member_id in catalog.find_dependent_members(failures)],
            )
        reader.check_envelope()
        directories = {
            name for file, name in enumerate(catalog.file_names) if catalog.get_file_type(file) == FileType.DIRECTORY
        }
        with reader.report_damage():
            check_names([name for name in catalog.file_names if name not in directories], directories)
            catalog.check_blob_sizes()
        self._check_recipes(content_sizes, threads, ProgressMeter(recompress_progress, sum(content_sizes)))
        for file in self._index.wheels:
            with reader.report_damage(self._catalog.file_names[file]):
                self._open_wheel(file, threads)
        if reader.packed:
            self._check_host_code()

    def _open_wheel(self, file: int, threads: int) -> "WheelRebuilder":
        with import_lock:
            from .wheels.rebuilding import WheelRebuilder
        return WheelRebuilder(self._reader, self._index.wheels[file], threads)

    def _check_host_code(self) -> None:
        """Check a packed file's host code. This runs last: packagers edit host code on purpose, and need the other
        results.
        """
        for file, name in enumerate(self._catalog.file_names):
            try:
                deque(self._reader.read_host_parts(file), maxlen=0)
            except Malformed as cause:
                # A store is valid without the libraries that use it.
                if str(cause) != HOST_LIBRARY_MISSING:
                    error = self._reader.create_damage_error(str(cause), [name])
                    raise DamagedArchiveError(f"{error}. The packed device code is intact", error.members) from cause

    def _check_recipes(self, content_sizes: Sequence[int], threads: int, meter: ProgressMeter) -> None:
        for file in sorted(set(self._index.containers.file)):
            containers, size = self._index.get_rows("containers", file), 0
            batch_start = containers.start
            for container in containers:
                size += content_sizes[container]
                if size >= _VERIFY_BATCH_SIZE * threads or container == containers[-1]:
                    with self._reader.report_damage(self._catalog.file_names[file]):
                        self._reader.check_recipes(range(batch_start, container + 1), threads)
                    meter.advance(size)
                    batch_start, size = container + 1, 0

    def _select_member(
        self, name: str | None, arch: Arch, members: bool, allow_missing: bool = False
    ) -> tuple[MemberId, Selection]:
        selection = self._selector.select(() if name is None else name, arch, allow_missing)
        return self._selector.select_single_member(selection, members), selection

    def _get_cached_directory(
        self, member_ids: Sequence[MemberId], kept_entries: Collection[int], is_thin: bool = False
    ) -> Path:
        with import_lock:
            from .files import file_cache, user_cache

        def build_entry(directory: Path) -> None:
            destination = Destination(
                directory, False, self._reader.is_file, lambda _: user_cache.PRIVATE_DIRECTORY_MODE
            )
            self._write_members(member_ids, kept_entries, destination, _ExtractOptions(is_thin=is_thin))

        names = [self._catalog.get_name(member_id) for member_id in member_ids]
        with self._reader.report_damage():
            check_names([], names)
        if system.IS_WINDOWS:
            links = self._catalog.links
            names = [*(name for name in names if name not in links), *self._plan_link_copies(member_ids)]
        check_names_for_platform(names)
        identity = self._reader.digest + repr([member_ids, sorted(kept_entries)]).encode()
        return file_cache.get_or_build_entry(identity, list(map(name_to_path, names)), build_entry)

    def _write_members(
        self,
        member_ids: Sequence[MemberId],
        kept_entries: Collection[int],
        destination: Destination,
        options: _ExtractOptions = _DEFAULT_OPTIONS,
    ) -> list[Extracted]:
        catalog = self._catalog
        by_type = {
            file_type: [member_id for member_id in member_ids if catalog.get_file_type(member_id.file) == file_type]
            for file_type in FileType
        }
        files, links = by_type[FileType.REGULAR], by_type[FileType.LINK]
        file_names = [catalog.get_name(member_id) for member_id in files + links]
        directories = [catalog.get_name(member_id) for member_id in by_type[FileType.DIRECTORY]]
        with self._reader.report_damage():
            check_names(file_names, directories)
        copies = self._plan_link_copies(member_ids) if links and system.IS_WINDOWS else {}
        if system.IS_WINDOWS:
            file_names, links = [*file_names[: len(files)], *copies], []
        destination.check_conflicts(file_names, directories)
        with create_staging_directory(
            destination.root, destination.root, lambda output_index: destination.get_path(file_names[output_index])
        ) as staging:
            failures = self._assemble_members(files, kept_entries, staging, options)
            for output, link in enumerate(links, len(files)):
                (staging / str(output)).symlink_to(name_to_path(catalog.links[catalog.get_name(link)]))
            for output, original in enumerate(copies.values(), len(files)):
                shutil.copy(staging / str(original), staging / str(output))
            for directory in directories:
                destination.make_directory(directory)
            valid_outputs = [
                (output_index, name)
                for output_index, name in enumerate(file_names)
                if copies.get(name, output_index) not in failures
            ]
            written = [destination.add_file(staging / str(output_index), name) for output_index, name in valid_outputs]
            destination.apply_directory_modes()
        self._raise_on_failures(files, failures)
        return written

    def _plan_link_copies(self, member_ids: Sequence[MemberId]) -> dict[str, int]:
        with import_lock:
            from .files.link_copies import plan_link_copies

        catalog = self._catalog
        links, files = (
            [
                catalog.get_name(member_id)
                for member_id in member_ids
                if catalog.get_file_type(member_id.file) == file_type
            ]
            for file_type in (FileType.LINK, FileType.REGULAR)
        )
        return plan_link_copies(links, catalog.links, files)

    def _get_stored_mode(self, name: str) -> int | None:
        file = self._catalog.file_indexes.get(name)
        return None if file is None else self._index.files.mode[file]

    def _assemble_members(
        self, member_ids: Sequence[MemberId], kept_entries: Collection[int], staging: Path, options: _ExtractOptions
    ) -> dict[int, str]:
        kept_entries = self._catalog.unthinnable_entries.union(kept_entries)
        threads, outputs = resolve_thread_count(options.threads), dict(enumerate(member_ids))
        wheel_outputs = [output for output, member_id in outputs.items() if member_id.file in self._index.wheels]
        wheel_files = [outputs.pop(output).file for output in wheel_outputs]
        sizes = self._index.file_sizes
        other_size = sum(sizes[file] for file in {member_id.file for member_id in outputs.values()})
        progress, *wheel_stages = split_into_stages(
            options.progress, other_size, *(sizes[file] for file in wheel_files)
        )
        with Spool(staging) as spool, self._reader.report_damage():
            assembler = Assembler(self._reader, self._catalog, staging, spool, options.repack, is_thin=options.is_thin)
            failures = assembler.assemble_members(outputs, kept_entries, threads, progress)
        for output, file, stage in zip(wheel_outputs, wheel_files, wheel_stages, strict=True):
            try:
                self._open_wheel(file, threads).write_original(assembler.get_output_path(output), stage)
            except Malformed as cause:
                failures[output] = str(cause)
        permitted_mode = probe_permitted_mode(staging)
        for output, member_id in enumerate(member_ids):
            if output in failures:
                continue
            # An extracted code object gets the permissions of the file that contains it.
            mode = self._index.files.mode[member_id.file] & permitted_mode
            assembler.get_output_path(output).chmod(mode if member_id.entry == NONE else mode & READ_AND_WRITE)
        return failures

    @contextmanager
    def _stage_member(
        self,
        member_id: MemberId,
        kept_entries: Collection[int],
        path: Path | None = None,
        options: _ExtractOptions = _DEFAULT_OPTIONS,
    ) -> Iterator[Path]:
        """Yield the assembled file, staged in the directory of `path`, or without `path` in the temporary directory."""
        staging_parent = path.parent if path else get_temporary_directory()
        with create_staging_directory(staging_parent, path or staging_parent) as staging:
            self._raise_on_failures([member_id], self._assemble_members([member_id], kept_entries, staging, options))
            yield staging / "0"

    def _write_to_stream(
        self, member_id: MemberId, kept_entries: Collection[int], stream: BinaryIO, options: _ExtractOptions
    ) -> None:
        # `closing` hides the stream's errors from the staging context, which would report them under its own path.
        with (
            closing(ExitStack()) as staging,
            staging.enter_context(self._stage_member(member_id, kept_entries, None, options)).open("rb") as source,
        ):
            # Removing the directory early leaves no files if the process is killed while the stream blocks. Windows
            # cannot remove an open file.
            if not system.IS_WINDOWS:
                staging.close()
            copy_to_stream(source, stream)

    def _raise_on_failures(self, member_ids: Sequence[MemberId], failures: Mapping[int, str]) -> None:
        if failures:
            raise self._reader.create_damage_error(
                failures[min(failures)],
                [self._catalog.get_name(member_ids[output_index]) for output_index in sorted(failures)],
            )


def _report_gaps(selection: Selection, on_gaps: Callable[[Gaps], object] | None) -> None:
    if on_gaps and (gaps := selection.gaps):
        on_gaps(gaps)
