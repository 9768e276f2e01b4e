"""Runs the stages of encoding in order."""

import hashlib
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from multidiff.core.codecs.interface import CODEC_OF_KIND, Codec
from multidiff.core.storage.envelope import SHARED_SLOTS
from multidiff.core.support.arena import PADDING
from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.interface import SEGMENT_ROW
from multidiff.encoding.codecs.registry import SLOW_CODECS
from multidiff.encoding.plan.planner import PlannedBlock, plan_blocks
from multidiff.encoding.plan.splitting import Piece, split_blobs
from multidiff.encoding.scan.blobs import OPAQUE, Blob, StoredFile, fingerprint_blob, split_into_blobs
from multidiff.encoding.scan.decompression import (
    CompressedPayload,
    DecompressedPayloads,
    decompress_payloads,
    list_compressed_payloads,
)
from multidiff.encoding.scan.file_scan import ScannedFile, scan_files
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.tuning import Tuning
from multidiff.encoding.updating.base import BaseRelease
from multidiff.encoding.updating.borrowing import BorrowedBlock
from multidiff.encoding.updating.planner import plan_update
from multidiff.encoding.write.block_encoder import ParentState, encode_block
from multidiff.encoding.write.envelope import build_envelope, compute_digest, select_format_version
from multidiff.encoding.write.index_builder import IndexTables, WrittenBlock, build_index, encode_index
from multidiff.runtime import limits
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import DamagedArchiveError, InputError, OutputError, escape_text
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order, run_in_dependency_order, split_into_stages
from multidiff.runtime.ranges import write_at
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE, FileType

_log = logging.getLogger("multidiff")
_CODING_TIME_RATIO = 20
"""Coding takes about this many times as long as decompressing, scanning or writing."""

BlockCallback: TypeAlias = Callable[[int, Array], None]


class PrescannedInputs(NamedTuple):
    """The containers and payloads that a merge takes from its archives, and so does not scan or decompress again."""

    containers: Mapping[str, Sequence[Container]]
    decompressed_payloads: DecompressedPayloads
    spool: Spool


def write_archive(
    files: Sequence[InputFile],
    path: Path,
    tuning: Tuning,
    repack: bool,
    threads: int,
    progress: Progress | None,
    *,
    only: Mapping[str, Sequence[Container]] | None = None,
    preferred: Callable[[Container], Collection[int]] = lambda _: (),
    on_block: BlockCallback = lambda *_: None,
    bases: Sequence[Reader] = (),
    prescanned: PrescannedInputs | None = None,
) -> list[StoredFile]:
    """Encode `files` as an archive at `path`.

    `only` maps file names to containers: just those containers are stored, and the files' other bytes are zeros.
    `preferred` returns the indexes of the entries that must be readable without decoding any other entry. `on_block`
    receives the index and the content of each block that is encoded, on any thread. If `bases` is a chain of archives,
    oldest first, the result is an update.
    """
    prescanned = prescanned or PrescannedInputs({}, {}, Spool(path.parent))
    with prescanned.spool as spool:
        with ForeignReader() as foreign_reader:
            scanned_files = scan_files(files, foreign_reader, threads, only or prescanned.containers)
            _check_member_count(scanned_files)
            base = BaseRelease(bases, spool, foreign_reader, threads)
            compressed = [
                payload
                for payload in list_compressed_payloads(scanned_files, repack)
                if (payload.file.name, payload.byte_range.start) not in prescanned.decompressed_payloads
            ]
            decompression_progress, scan_progress, coding_progress, writing_progress = _split_progress(
                progress, files, compressed
            )
            # A packed file still needs a few recipes with `repack`, and its size matters more than their time.
            may_be_slow = not tuning.is_fast and (bool(only) or not repack)
            decompressed_payloads = decompress_payloads(
                compressed, may_be_slow, base.recipes, spool, threads, decompression_progress
            )
            stored = split_into_blobs(
                scanned_files, {**prescanned.decompressed_payloads, **decompressed_payloads}, spool
            )
            for file in stored if only else ():
                file.host = _create_zero_blob(file.host.size, spool)
            blobs = _deduplicate_blobs(stored, preferred, foreign_reader, threads, scan_progress)
        plan = plan_update(blobs, base, tuning, threads) if bases else plan_blocks(split_blobs(blobs, threads), tuning)
        _log.debug("%d distinct blobs in %d blocks", len(blobs), len(plan))
        written_blocks = _encode_blocks(plan, spool, tuning, threads, coding_progress, on_block)
        index = build_index(stored, plan, written_blocks, bases)
        features = _compute_feature_flags(index, scanned_files, bases)
        version = select_format_version(features, tuning.model.kind)
        header, footer = build_envelope(encode_index(index), features, version)
        # Each block counts twice: when it is written, and when it is read back.
        meter = ProgressMeter(writing_progress, 2 * sum(block.spooled.size for block in written_blocks))
        with path.open("xb") as archive:
            archive.write(header)
            for block in written_blocks:
                meter.advance(archive.write(spool.read(block.spooled)))
            archive.write(footer)
    _verify_written_archive(path, files, meter)
    return stored


def _split_progress(
    progress: Progress | None, files: Sequence[InputFile], compressed: Sequence[CompressedPayload]
) -> list[Progress | None]:
    """Split `progress` among decompression, scanning, coding and writing. Only recipes can be as slow as coding."""
    total = sum(payload.size for payload in compressed) + sum(file.size for file in files)
    decompression_cost = sum(
        payload.size if payload.needs_recipe else payload.size // _CODING_TIME_RATIO for payload in compressed
    )
    return split_into_stages(
        progress, decompression_cost, total // _CODING_TIME_RATIO, total + 1, total // _CODING_TIME_RATIO
    )


def _deduplicate_blobs(
    stored: Sequence[StoredFile],
    preferred: Callable[[Container], Collection[int]],
    foreign_reader: ForeignReader,
    threads: int,
    progress: Progress | None,
) -> list[Blob]:
    """Fingerprint all blobs, and return the first blob with each digest."""
    blobs = list(dict.fromkeys(blob for file in stored for blob in file.iter_blobs() if blob.size))
    meter = ProgressMeter(progress, sum(blob.size for blob in blobs))

    def scan_blob(blob: Blob) -> None:
        fingerprint_blob(blob, foreign_reader)
        meter.advance(blob.size)

    map_in_order(scan_blob, blobs, threads)
    blobs_by_digest: dict[bytes, Blob] = {}
    for blob in blobs:
        blobs_by_digest.setdefault(blob.digest, blob)
    for container in (container for file in stored for container in file.containers):
        for blob in (container.entries[entry_index].blob for entry_index in preferred(container.container)):
            blobs_by_digest.get(blob.digest, blob).is_preferred = True
    return list(blobs_by_digest.values())


def _compute_feature_flags(index: IndexTables, scanned_files: Sequence[ScannedFile], bases: Sequence[Reader]) -> int:
    codecs = {*index.tables["usage"]["codec"].tolist(), *(codec for base in bases for codec in base.index.usage.codec)}
    shares_slots = any(
        slot.is_shared for file in scanned_files for container in file.containers for slot in container.slots
    )
    return sum(1 << codec for codec in codecs) | (SHARED_SLOTS if shares_slots else 0)


def _create_zero_blob(size: int, spool: Spool) -> Blob:
    byte_range = spool.reserve(size)
    write_at(spool.descriptor, max(byte_range.end - 1, 0), b"\0"[:size])
    return Blob(spool, [byte_range], OPAQUE)


def _check_member_count(files: Sequence[ScannedFile]) -> None:
    member_count = len(files)
    for file in files:
        member_count += sum(len(container.entries) for container in file.containers)
        if member_count > limits.MAX_MEMBERS:
            raise InputError(
                f"{escape_text(file.input.path)}: more than {limits.MAX_MEMBERS} members (at least {member_count})"
            )


def _encode_blocks(
    plan: Sequence[PlannedBlock],
    spool: Spool,
    tuning: Tuning,
    threads: int,
    progress: Progress | None,
    on_block: BlockCallback,
) -> list[WrittenBlock]:
    written_blocks: dict[int, WrittenBlock] = {}

    def encode_planned_block(block_index: int, parent: ParentState | None) -> ParentState | None:
        block = plan[block_index]
        if isinstance(block, BorrowedBlock):
            written_blocks[block_index] = block.written_block
            return block.restore_parent_state(parent)
        data = np.frombuffer(bytearray().join([*map(_read_piece, block.pieces), bytes(PADDING)]), np.uint8)
        segments = _build_segment_table(block.pieces)
        if tuning.is_fast:
            segments["codec"][np.isin(segments["codec"], SLOW_CODECS)] = Codec.BYTES
        codec_contexts = [segment.codec_context for piece in block.pieces for segment in piece.segments]
        is_host = any(piece.blob.is_host for piece in block.pieces)
        stored, parent_state = encode_block(data, segments, codec_contexts, parent, tuning, is_host)
        on_block(block_index, data[: block.size])
        digest = compute_digest(data.data[: block.size])
        written_blocks[block_index] = WrittenBlock(
            spool.append(stored), zlib.crc32(stored), digest, _count_bytes_by_codec(block, segments)
        )
        _log.debug("block %d (parent %d): %d -> %d bytes", block_index, block.parent, block.size, len(stored))
        return parent_state

    meter = ProgressMeter(progress, sum(block.size for block in plan))
    parents = {block_index: block.parent for block_index, block in enumerate(plan)}
    run_in_dependency_order(
        parents, encode_planned_block, threads, lambda block_index: meter.advance(plan[block_index].size)
    )
    return [written_blocks[block_index] for block_index in range(len(plan))]


def _read_piece(piece: Piece) -> bytes:
    blob = piece.blob
    data = blob.read(piece.byte_range)
    # Timestamps can miss a change, and deduplication relies on the digest, so check the digest again.
    if isinstance(blob.backing, InputFile) and len(data) == blob.size and hashlib.sha256(data).digest() != blob.digest:
        raise blob.backing.create_changed_error()
    return data


def _build_segment_table(pieces: Sequence[Piece]) -> Array:
    """Return the block's segments. Consecutive pieces of one object file get one image, so they predict each other."""
    rows, start, image, previous_object_file = [], 0, -1, None
    for piece in pieces:
        for segment in piece.segments:
            image += (piece.blob, segment.image) != previous_object_file
            rows.append((start, segment.size, segment.kind, image, segment.address, CODEC_OF_KIND[segment.kind]))
            start, previous_object_file = start + segment.size, (piece.blob, segment.image)
    return np.array(rows, SEGMENT_ROW)


def _count_bytes_by_codec(block: PlannedBlock, segments: Array) -> list[Counter[int]]:
    codecs = iter(segments["codec"].tolist())
    totals: list[Counter[int]] = [Counter() for _ in block.pieces]
    for total, piece in zip(totals, block.pieces, strict=True):
        for segment in piece.segments:
            total[next(codecs)] += segment.size
    return totals


def _verify_written_archive(path: Path, files: Sequence[InputFile], meter: ProgressMeter) -> None:
    """Check that the file at `path` holds the bytes that were verified when each block was encoded."""
    try:
        with Reader(path) as reader:
            reader.check_envelope()
            for block_index, base in enumerate(reader.index.blocks.base):
                if base == NONE:
                    meter.advance(len(reader.read_stored_block(block_index)))
            sizes = reader.index.file_sizes
    except DamagedArchiveError as error:
        raise OutputError(f"{escape_text(path)}: the archive did not read back as it was written ({error})") from error
    for file, size in zip(files, sizes, strict=True):
        if file.type == FileType.REGULAR:
            file.check_unchanged()
        if size != file.size:
            raise file.create_changed_error()
