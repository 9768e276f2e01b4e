"""Reads an archive's index, members and blocks through the core, and converts the core's failures to exceptions."""

import os
import threading
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from . import core, kernels, system
from .arena import scoped_arena
from .bases import DIGEST, Source, create_missing_bases_error, create_wrong_base_error, read_bases
from .errors import (
    EDITED_AFTER_PACKING,
    HOST_LIBRARY_MISSING,
    DamagedArchiveError,
    InputError,
    Malformed,
    NewerArchiveError,
    NotAnArchiveError,
    escape_text,
    format_names,
)
from .files.names import path_to_name
from .index import ArchiveHandle, Index, SingleFileIndex
from .kernels import BlockCopy
from .lazy import import_lock
from .limits import DEFAULT_CACHE_SIZE
from .options import format_option
from .parallel import Progress
from .ranges import Bytes, Range, find_uncovered_ranges
from .schema import NONE
from .sources import ByteSource

if TYPE_CHECKING:
    from .packed_sources import PackedSource

_ERROR_TYPES = {core.NOT_AN_ARCHIVE: NotAnArchiveError, core.NEWER: NewerArchiveError}
_MAX_CACHE_SIZE = 1 << 62


class Reader:
    """Thread-safe, and usable after a fork. A packed library is read as an archive of its original."""

    def __init__(self, source: Source, cache_size: int = DEFAULT_CACHE_SIZE, store: str | None = None) -> None:
        """`store` is the path of a packed library's store, if the library cannot locate it."""
        self._base_readers: dict[str, Reader] = {}
        self._input = self._archive_source = ByteSource(source)
        self.label, self._is_closed = self._input.label, False
        self.packed: PackedSource | None = None
        try:
            with self.report_damage(), self._translate_errors():
                self.packed = self._find_packed_source(store)
                self._archive_source = archive_source = self.packed.holder if self.packed else self._input
                start, self.size = self.packed.archive if self.packed else (0, archive_source.size)
                archive_memory = archive_source.memory[start : start + self.size]
                descriptor = system.get_native_handle(archive_source.file.fileno()) if archive_source.file else -1
                cache_size = max(0, min(int(cache_size), _MAX_CACHE_SIZE))
                address, *digest = kernels.open_source(archive_memory, descriptor, start, self.size, cache_size)
                self._handle = ArchiveHandle(address)
                self.index = Index(self._handle)
                if self.packed:
                    self.packed.check_count(len(self.index.files))
                if self.packed and self.packed.file_index is not None:
                    self.index = SingleFileIndex(self.index, self.packed.file_index)
        except BaseException:
            self._close_files()
            raise
        self.digest = DIGEST.pack(*digest) + (self.packed.digest if self.packed else b"")
        """Identifies the archive's contents, because the index holds the digest of every block."""
        self.id, self.bases = self.digest[: DIGEST.size].hex(), read_bases(self.index)

    def attach_bases(self, base_readers: Iterable["Reader"]) -> None:
        """Attach the bases of an update. The caller remains responsible for closing `base_readers`."""
        for base_reader in base_readers:
            if all(base.id != base_reader.id for base in self.bases):
                raise create_wrong_base_error(self.label, self.bases, base_reader.label, base_reader.id)
            with self.report_damage():
                kernels.attach_base(self._handle.address, base_reader._handle.address)
            self._base_readers[base_reader.id] = base_reader

    def require_bases(self) -> None:
        if missing := [base for base in self.bases if base.id not in self._base_readers]:
            raise create_missing_bases_error(self.label, missing)

    def _find_packed_source(self, store: str | None) -> "PackedSource | None":
        if not self._input.may_be_packed:
            return None
        with import_lock:
            from .packed_sources import open_packed
        return open_packed(self._input, store)

    def open_host(self, file: int) -> AbstractContextManager[ByteSource]:
        """Open the packed file that holds the host code of `file`. Raises Malformed."""
        assert self.packed
        return self.packed.open_host(file, self.index.strings[self.index.files.name[file]])

    def read_host_parts(self, file: int) -> Iterator[tuple[int, Bytes]]:
        """Yield the position and bytes of the host code, which the archive stores as zeros. Raises Malformed."""
        if self.packed:
            rows = self.index.containers
            container_ranges = (
                Range(rows.offset[row], rows.size[row]) for row in self.index.get_rows("containers", file)
            )
            with self._translate_errors(), self.open_host(file) as host:
                undo_record = self.packed.get_packed_file(file, host)
                yield from undo_record.read_host_parts(
                    host.read, find_uncovered_ranges(container_ranges, self.index.file_sizes[file])
                )

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = True
        kernels.detach_source(self._handle.address)
        self._close_files()

    def _close_files(self) -> None:
        self._input.close()
        self._archive_source.close()

    @property
    def status(self) -> os.stat_result | None:
        return self._input.status

    @property
    def name(self) -> str:
        return path_to_name(os.path.basename(self._input.path or ""))

    def is_file(self, status: os.stat_result) -> bool:
        """Return whether `status` belongs to the archive, its store or one of its bases."""
        statuses = [self._archive_source.status, *(reader.status for reader in (self, *self._base_readers.values()))]
        return any(known_status and os.path.samestat(known_status, status) for known_status in statuses)

    @contextmanager
    def report_damage(self, member: str | None = None) -> Iterator[None]:
        try:
            yield
        except Malformed as cause:
            raise self.create_damage_error(str(cause), [member] if member else []) from cause

    def create_damage_error(self, cause: str, members: Collection[str]) -> DamagedArchiveError:
        lost_members = f"; lost: {format_names(list(members))}" if members else ""
        is_store = self.packed and self.packed.is_store
        if cause == EDITED_AFTER_PACKING:
            cause += (
                f"; extracting with {format_option('arch')} or {format_option('repack', True)} gives a working library"
            )
            names = f"{format_names(list(members))}: " if is_store else ""
            return DamagedArchiveError(f"{self.label}: {names}{cause}", list(members))
        if is_store and cause == HOST_LIBRARY_MISSING:
            return DamagedArchiveError(f"{self.label}: {format_names(list(members))}: {cause}", list(members))
        if cause == core.DAMAGED_BASE:
            base_labels = " or ".join(base_reader.label for base_reader in self._base_readers.values())
            return DamagedArchiveError(f"{self.label}: its base {base_labels} is damaged{lost_members}", list(members))
        subject = "the archive" if self._archive_source is self._input else f"its store {self._archive_source.label}"
        return DamagedArchiveError(f"{self.label}: {subject} is damaged ({cause}){lost_members}", list(members))

    @contextmanager
    def _translate_errors(self, member: Callable[[], str] | None = None) -> Iterator[None]:
        if self._is_closed:
            raise ValueError(f"{self.label}: the archive is closed")
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.label}: {error.strerror}") from error
        except core.CoreError as core_error:
            if core_error.status == core.WRONG_BASE:
                self.require_bases()
            subject = ""
            if member and core_error.status == core.UNSUPPORTED:
                subject = f"{escape_text(member())} was stored with its vendor compression, but does not decompress: "
            raise _ERROR_TYPES.get(core_error.status, InputError)(f"{self.label}: {subject}{core_error}") from None

    def check_envelope(self) -> None:
        """Check both copies of the header and index, and that the archive is neither truncated nor extended."""
        with self.report_damage(), self._translate_errors(), scoped_arena() as scratch:
            kernels.check_archive_envelope(self._handle.address, scratch)

    def read_stored_block(self, block: int) -> bytes:
        with self._translate_errors(), scoped_arena() as scratch:
            return bytes(kernels.read_stored_block(self._handle.address, block, scratch))

    def read_member(self, file: int, entry: int = NONE) -> bytes:
        """Decode a member on the calling thread, through the block cache. Raises Malformed."""
        self.require_bases()
        with self._translate_errors(lambda: self.index.entry_names[entry]):
            output = core.allocate_bytes(self.index.file_sizes[file] if entry == NONE else self._get_entry_size(entry))
            kernels.read_whole_member(
                self._handle.address, self._get_core_row("files", file), self._get_core_row("entries", entry), output
            )
        if self.packed and entry == NONE:
            original = bytearray(output)
            for position, part in self.read_host_parts(file):
                original[position : position + len(part)] = part
            return bytes(original)
        return output

    def _get_entry_size(self, entry: int) -> int:
        rows, row = self.index.entries, self._get_core_row("entries", entry)
        return rows.size[entry] if rows.opened[entry] else kernels.get_checked_entry_size(self._handle.address, row)

    def _get_core_row(self, table: str, row: int) -> int:
        """Convert a row of `self.index`, which may be a view, to the row of the core's full index."""
        return row if row == NONE else self.index.first_rows.get(table, 0) + row

    def read_blob(self, blob: int) -> bytes:
        with self._translate_errors(), scoped_arena() as scratch:
            output = core.allocate_bytes(self.index.blob_sizes[blob])
            kernels.read_whole_blob(self._handle.address, blob, output, scratch)
        return output

    def is_entry_uncompressed(self, entry: int) -> bool:
        """Return whether the blob of `entry` is its code, without vendor compression."""
        return kernels.is_entry_uncompressed(self._handle.address, self._get_core_row("entries", entry))

    def decompress_entry(self, entry: int, blob: bytes) -> bytes:
        with self._translate_errors(lambda: self.index.entry_names[entry]), scoped_arena() as scratch:
            output = core.allocate_bytes(self._get_entry_size(entry))
            kernels.decompress_stored_entry(
                self._handle.address, self._get_core_row("entries", entry), blob, output, scratch
            )
        return output

    def plan_file_copies(self, file: int, is_omitted: bytes = b"") -> list[BlockCopy]:
        """Plan the copies that assemble `file`. `is_omitted` has one byte per container, non-zero to skip it."""
        with scoped_arena() as arena:
            return kernels.plan_file_copies(self._handle.address, self._get_core_row("files", file), is_omitted, arena)

    def plan_blob_copies(self, blob: int, position: int = 0) -> list[BlockCopy]:
        with scoped_arena() as arena:
            return kernels.plan_blob_copies(self._handle.address, blob, position, arena)

    def plan_recompression(self, entry: int, position: int) -> tuple[list[BlockCopy], Range]:
        """Return the copies that place a recipe's content and then the recipe at `position`, and its output range."""
        with scoped_arena() as arena:
            row = self._get_core_row("entries", entry)
            copies, start, size = kernels.plan_recompression(self._handle.address, row, position, arena)
            return copies, Range(start, size)

    def check_recipes(self, containers: range, threads: int) -> None:
        """Apply the recipes of `containers` and verify the results. Raises Malformed."""
        with self._translate_errors():
            first = self._get_core_row("containers", containers.start)
            kernels.check_recipes(self._handle.address, first, first + len(containers), threads)

    def decode_blocks(
        self,
        requested_blocks: Collection[int],
        consume_block: Callable[[int, memoryview], None],
        threads: int,
        progress: Progress | None,
    ) -> dict[int, str]:
        """Decode `requested_blocks` on several threads. The bytes passed to `consume_block` are valid only in that
        call.

        Returns the cause of each block that failed.
        """
        self.require_bases()
        with scoped_arena() as arena:
            with self._translate_errors():
                blocks = array("q", requested_blocks)
                job, worker_count, size = kernels.start_job(self._handle.address, blocks, threads, arena)
            try:
                workers = [kernels.create_worker(arena) for _ in range(worker_count)]
                _run_job(
                    job, workers, consume_block, lambda decoded_size: progress(decoded_size, size) if progress else None
                )
            finally:
                failures = kernels.end_job(job)
        if progress:
            progress(size, size)
        causes = {block: core.make_exception(failure) for block, failure in enumerate(failures) if failure}
        with self._translate_errors():
            for cause in causes.values():
                if not isinstance(cause, Malformed):
                    raise cause
        return {block: str(cause) for block, cause in causes.items()}


def _run_job(
    job: kernels.DecodeJobPointer,
    workers: Sequence[kernels.DecodeWorkerPointer],
    consume_block: Callable[[int, memoryview], None],
    report_progress: Callable[[int], None],
) -> None:
    """Run `workers`. The calling thread runs the first and reports progress. The first error stops all of them."""
    errors: list[BaseException] = []

    def run_worker(
        worker: kernels.DecodeWorkerPointer,
        finished_event: threading.Event,
        report_progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        try:
            report_progress(0)
            while (result := kernels.decode_next_block(job, worker))[0] != NONE:
                block, data, decoded_size = result
                consume_block(block, data)
                report_progress(decoded_size)
        except BaseException as error:
            errors.append(error)
            kernels.stop_job(job)
            kernels.decode_next_block(job, worker)
        finally:
            finished_event.set()

    helper_threads: list[tuple[threading.Thread, threading.Event]] = []
    try:
        for worker in workers[1:]:
            finished_event = threading.Event()
            helper_threads.append((threading.Thread(target=run_worker, args=(worker, finished_event)), finished_event))
            helper_threads[-1][0].start()
        run_worker(workers[0], threading.Event(), report_progress)
    finally:
        # The job's memory is freed next, so every thread must finish, even after KeyboardInterrupt.
        while helper_threads:
            try:
                kernels.stop_job(job)
                if helper_threads[-1][0].ident is not None:
                    helper_threads[-1][1].wait()
                helper_threads.pop()
            except BaseException as error:
                errors.append(error)
    if errors:
        raise errors[0]
