"""Assembles members and files from blobs, in a staging directory.

The first pass writes all bytes that keep their offsets, and spools the inputs of the containers that are rebuilt.
Payloads that those containers keep unchanged are pending: after layout, a second pass writes them to their offsets.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import system
from .block_writer import BlockFileWriter
from .catalog import Catalog, MemberId
from .containers.model import ContainerKind, Pinning
from .containers.parts import PendingPayload, sum_part_sizes
from .errors import Malformed, attach_error_path, require
from .files.spool import Spool
from .hosts.edits import AssembledContainer, Extent
from .kernels import BlockCopy
from .lazy import import_lock
from .parallel import Progress, ProgressMeter, map_in_order, split_into_stages
from .ranges import Range, write_into_hole
from .reader import Reader
from .schema import NONE
from .sources import ByteSource


class _RecompressionTask(NamedTuple):
    output: int
    content: Range
    recipe: Range
    """The recipe's range in the spool, which also holds `content`."""
    output_range: Range


class SharedOutput(NamedTuple):
    """An existing file with a range of zeros for each output. Every output must be restored byte for byte."""

    path: Path
    offsets: Sequence[int]


class Assembler:
    """Writes output N to the file named N in `staging`, or to its offset in `shared_output`.

    With `repack`, and in a thin file, slow recipes are not applied. `unchanged_containers` are restored byte for byte.
    With `repack` or `is_thin`, a packed file whose host code was edited yields a library with the edited code.
    """

    def __init__(
        self,
        reader: Reader,
        catalog: Catalog,
        staging: Path,
        spool: Spool,
        repack: bool = False,
        unchanged_containers: Collection[int] = (),
        is_thin: bool = False,
        shared_output: SharedOutput | None = None,
    ) -> None:
        self._reader, self._catalog, self._index = reader, catalog, catalog.index
        self._staging, self._spool, self._shared_output = staging, spool, shared_output
        self._repack, self._unchanged_containers, self._is_thin = repack, unchanged_containers, is_thin
        self._edited_outputs: set[int] = set()
        self._first_pass, self._second_pass = BlockFileWriter(reader), BlockFileWriter(reader)
        self._blocks_by_output: dict[int, set[int]] = defaultdict(set)
        self._spooled_blobs: dict[int, Range] = {}
        self._entries_to_decompress: dict[int, int] = {}
        self._containers_to_rebuild: dict[int, list[int]] = {}
        self._pending_payloads: dict[int, dict[int, PendingPayload]] = defaultdict(dict)
        """Indexed by output, and then by entry."""
        self._recompressions: list[_RecompressionTask] = []
        self._failures: dict[int, str] = {}

    def get_output_path(self, output: int) -> Path:
        return self._shared_output.path if self._shared_output else self._staging / str(output)

    def assemble_members(
        self, member_ids: Mapping[int, MemberId], kept_entries: Collection[int], threads: int, progress: Progress | None
    ) -> dict[int, str]:
        """Build `member_ids`, keeping only `kept_entries` in each file. Returns the cause of each failed output."""
        for output, member_id in member_ids.items():
            if not self._shared_output:
                self._create_output(output, member_id)
            if member_id.entry == NONE:
                self._plan_file(output, member_id.file, kept_entries)
            else:
                self._plan_entry(output, member_id.entry)
        # The largest tasks run first, so that no thread is left with a long one at the end.
        tasks = sorted(self._recompressions, key=lambda task: -task.content.size)
        content_size = sum(task.content.size for task in tasks)
        pending_size = sum(sum_part_sizes(entries.values()) for entries in self._pending_payloads.values())
        decode_progress, recompress_progress, fill_progress = split_into_stages(
            progress, max(self._first_pass.size, 1), content_size, pending_size
        )
        self._record_block_failures(self._first_pass.write_blocks(threads, decode_progress))
        for output, member_id in member_ids.items() if self._reader.packed else ():
            if member_id.entry == NONE:
                self._write_host_code(output, member_id.file)
        meter = ProgressMeter(recompress_progress, content_size)
        map_in_order(lambda task: self._apply_recipe(task, meter), tasks, threads)
        meter.advance(0)
        map_in_order(
            self._decompress_entry, sorted(self._entries_to_decompress.keys() - self._failures.keys()), threads
        )
        for output in sorted(self._containers_to_rebuild.keys() - self._failures.keys()):
            try:
                if oversized_containers := self._rebuild_file(output, member_ids[output].file, kept_entries, threads):
                    self.get_output_path(output).unlink()
                    unchanged_containers = {*self._unchanged_containers, *oversized_containers}
                    retry_assembler = Assembler(
                        self._reader, self._catalog, self._staging, self._spool, self._repack, unchanged_containers
                    )
                    self._failures |= retry_assembler.assemble_members(
                        {output: member_ids[output]}, kept_entries, threads, None
                    )
            except Malformed as cause:
                self._failures[output] = str(cause)
        if pending_size:
            self._record_block_failures(self._second_pass.write_blocks(threads, fill_progress))
        return self._failures

    def _create_output(self, output: int, member_id: MemberId) -> None:
        index, path = self._index, self.get_output_path(output)
        size = index.file_sizes[member_id.file] if member_id.entry == NONE else index.entries.size[member_id.entry]
        with attach_error_path(path), path.open("xb", buffering=0) as file:
            system.resize(file.fileno(), size)

    def _get_output_offset(self, output: int) -> int:
        return self._shared_output.offsets[output] if self._shared_output else 0

    def _write_host_code(self, output: int, file: int) -> None:
        with (
            attach_error_path(self.get_output_path(output)),
            self.get_output_path(output).open("r+b", buffering=0) as output_file,
        ):
            try:
                for position, part in self._reader.read_host_parts(file):
                    write_into_hole(output_file.fileno(), position, part)
            except Malformed as cause:
                if self._is_thin or self._repack:
                    self._edited_outputs.add(output)
                    self._containers_to_rebuild.setdefault(output, [])
                else:
                    self._failures.setdefault(output, str(cause))

    def _record_block_failures(self, block_failures: dict[int, str]) -> None:
        for output, blocks in self._blocks_by_output.items():
            if failed_blocks := blocks & block_failures.keys():
                self._failures.setdefault(output, block_failures[min(failed_blocks)])

    def _plan_copies(self, block_writer: BlockFileWriter, output: int, copies: Sequence[BlockCopy]) -> None:
        self._blocks_by_output[output].update(copy.block for copy in copies)
        if offset := self._get_output_offset(output):
            copies = [copy._replace(position=copy.position + offset) for copy in copies]
        block_writer.add_copies(self.get_output_path(output), copies)

    def _plan_file(self, output: int, file: int, kept_entries: Collection[int]) -> None:
        index, containers = self._index, self._index.get_rows("containers", file)
        avoids_slow_recipes = self._repack or any(
            entry not in kept_entries for entry in self._catalog.get_entries(file)
        )
        change_flags = bytes(
            self._needs_rebuild(container_index, kept_entries, avoids_slow_recipes) for container_index in containers
        )
        self._plan_copies(self._first_pass, output, self._reader.plan_file_copies(file, change_flags))
        for container_index, is_changed in zip(containers, change_flags, strict=True):
            if not is_changed:
                for entry, content_size in self._catalog.list_recipes(container_index).items():
                    self._plan_recompression(output, entry, content_size)
                continue
            self._containers_to_rebuild.setdefault(output, []).append(container_index)
            self._plan_spooling(output, index.containers.shell[container_index])
            entries = index.get_rows("entries", container_index)
            slot_use_counts = Counter(
                index.entries.position[entry] for entry in entries if index.entries.compression[entry]
            )
            for entry in (entry for entry in entries if entry in kept_entries):
                is_independent = index.containers.kind[container_index] != ContainerKind.COMPRESSED_BUNDLE
                if (
                    not index.entries.opened[entry]
                    and is_independent
                    and slot_use_counts[index.entries.position[entry]] < 2
                ):
                    self._pending_payloads[output][entry] = PendingPayload(index.blob_sizes[index.entries.blob[entry]])
                    continue
                self._plan_spooling(output, index.entries.blob[entry])
                if index.entries.recipe[entry] != NONE and index.entries.compression[entry]:
                    self._plan_spooling(output, index.entries.recipe[entry])

    def _needs_rebuild(self, container: int, kept_entries: Collection[int], avoids_slow_recipes: bool) -> bool:
        if container in self._unchanged_containers or self._index.containers.pinned[container] == Pinning.WHOLE:
            return False
        return any(
            entry not in kept_entries
            or self._catalog.lacks_recipe(entry)
            or (avoids_slow_recipes and self._index.entries.slow[entry])
            for entry in self._index.get_rows("entries", container)
        )

    def _plan_recompression(self, output: int, entry: int, content_size: int) -> None:
        recipe_size = self._index.blob_sizes[self._index.entries.recipe[entry]]
        start = self._spool.reserve(content_size + recipe_size).start
        copies, output_range = self._reader.plan_recompression(entry, start)
        self._blocks_by_output[output].update(copy.block for copy in copies)
        self._first_pass.add_copies(self._spool, copies)
        recipe = Range(start + content_size, recipe_size)
        self._recompressions.append(_RecompressionTask(output, Range(start, content_size), recipe, output_range))

    def _plan_entry(self, output: int, entry: int) -> None:
        blob = self._index.entries.blob[entry]
        if self._reader.is_entry_uncompressed(entry):
            blob_size, size = self._index.blob_sizes[blob], self._index.entries.size[entry]
            require(blob_size == size, f"entry {entry}: blob size {blob_size} differs from entry size {size}")
            self._plan_copies(self._first_pass, output, self._reader.plan_blob_copies(blob))
        else:
            self._entries_to_decompress[output] = entry
            self._plan_spooling(output, blob)

    def _plan_spooling(self, output: int, blob: int) -> None:
        self._blocks_by_output[output].update(
            self._index.pieces.block[row] for row in self._index.get_rows("pieces", blob)
        )
        if blob not in self._spooled_blobs:
            self._spooled_blobs[blob] = self._spool.reserve(self._index.blob_sizes[blob])
            self._first_pass.add_copies(
                self._spool, self._reader.plan_blob_copies(blob, self._spooled_blobs[blob].start)
            )

    def _read_spooled_blob(self, blob: int) -> bytes:
        return self._spool.read(self._spooled_blobs[blob])

    def _decompress_entry(self, output: int) -> None:
        entry = self._entries_to_decompress[output]
        self._write_output(
            output, 0, self._reader.decompress_entry(entry, self._read_spooled_blob(self._index.entries.blob[entry]))
        )

    def _write_output(self, output: int, position: int, data: bytes) -> None:
        with (
            attach_error_path(self.get_output_path(output)),
            self.get_output_path(output).open("r+b", buffering=0) as file,
        ):
            write_into_hole(file.fileno(), self._get_output_offset(output) + position, data)

    def _apply_recipe(self, task: _RecompressionTask, meter: ProgressMeter) -> None:
        with import_lock:
            from .containers.compression import apply_recipe
        try:
            if task.output not in self._failures:
                stored = apply_recipe(
                    self._spool.read(task.recipe), self._spool.read(task.content), task.output_range.size
                )
                self._write_output(task.output, task.output_range.start, stored)
        except Malformed as cause:
            self._failures[task.output] = str(cause)
        meter.advance(task.content.size)

    def _rebuild_file(self, output: int, file: int, kept_entries: Collection[int], threads: int) -> set[int]:
        """Rebuild the file's changed containers. Returns those that do not fit, which leave the file incomplete."""
        with import_lock:
            from .hosts.placement import place_containers, place_in_packed_file
            from .thinning import Thinner, spill_large_part
        containers = {
            container_index: self._catalog.get_container(container_index)
            for container_index in self._index.get_rows("containers", file)
        }
        container_indexes, pending_payloads, is_edited = (
            self._containers_to_rebuild[output],
            self._pending_payloads[output],
            output in self._edited_outputs,
        )
        thinner = Thinner(
            self._catalog,
            self._read_spooled_blob,
            pending_payloads,
            kept_entries,
            self.get_output_path(output),
            containers,
            is_edited,
        )

        def rebuild_container(container_index: int) -> AssembledContainer | None:
            parts = thinner.rebuild(container_index)
            return (
                None if parts is None else AssembledContainer([spill_large_part(part, self._spool) for part in parts])
            )

        # Threads help only if some payload must be compressed.
        needs_compression = any(
            entry in kept_entries and entry not in pending_payloads for entry in self._catalog.get_entries(file)
        )
        rebuilt = dict(
            zip(
                container_indexes,
                map_in_order(rebuild_container, container_indexes, threads if needs_compression else 1),
                strict=True,
            )
        )
        if oversized_containers := {container_index for container_index, assembled in rebuilt.items() if not assembled}:
            return oversized_containers
        with attach_error_path(self.get_output_path(output)):
            by_offset = {
                containers[container_index].offset: assembled
                for container_index, assembled in rebuilt.items()
                if assembled
            }
            if is_edited:
                with self._reader.open_host(file) as host:
                    packed = host.map_contents(), self._get_host_extent(host)
                    place_in_packed_file(self.get_output_path(output), list(containers.values()), by_offset, *packed)
            else:
                place_containers(self.get_output_path(output), list(containers.values()), by_offset)
        for entry, pending_payload in pending_payloads.items():
            for position in pending_payload.positions:
                self._plan_copies(
                    self._second_pass, output, self._reader.plan_blob_copies(self._index.entries.blob[entry], position)
                )
        return set()

    def _get_host_extent(self, host: ByteSource) -> Extent:
        if not host.file:
            return Extent(self._spool.descriptor, self._spool.append(host.memory))
        return Extent(host.file.fileno(), Range(0, host.size))
