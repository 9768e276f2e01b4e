"""Builds the index tables that describe the encoded files and blocks."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from multidiff.encoding.arrays import Array
from multidiff.encoding.plan.planner import PlannedBlock
from multidiff.encoding.scan.blobs import Blob, StoredFile
from multidiff.encoding.write import frames
from multidiff.encoding.write.columns import encode_table, encode_varint
from multidiff.runtime.bases import DIGEST
from multidiff.runtime.files.modes import PERMISSION_BITS
from multidiff.runtime.ranges import Range
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE, TABLES, FileType

_ZSTD_LEVEL = 19
ROW_DTYPES = {table: np.dtype([(column.name, np.int64) for column in columns]) for table, columns in TABLES.items()}


class IndexTables(NamedTuple):
    strings: Sequence[str]
    tables: Mapping[str, Array]


class WrittenBlock(NamedTuple):
    spooled: Range
    checksum: int
    digest: tuple[int, int]
    codec_bytes: Sequence[Mapping[int, int]]
    """For each piece, the number of its bytes that each codec stores."""
    base: int = NONE
    origin: int = 0
    """For a borrowed block, `base` is the archive that stores it, and `origin` is its block index there."""


class _IdTable(dict[Hashable, int]):
    """Assigns consecutive IDs to keys in order of first use. The key None maps to NONE."""

    def get_id(self, key: Hashable) -> int:
        return NONE if key is None else self.setdefault(key, len(self))


def serialize_index(index: IndexTables) -> bytes:
    text = "".join(string + "\0" for string in index.strings).encode(errors="surrogateescape")
    tables = (
        encode_table(
            index.tables[table],
            [column.name for column in columns],
            [column.name for column in columns if column.is_delta_coded],
        )
        for table, columns in TABLES.items()
    )
    return b"".join([encode_varint(len(text)), text, *tables])


def encode_index(index: IndexTables) -> bytes:
    return frames.compress(serialize_index(index), _ZSTD_LEVEL)


def build_index(
    files: Sequence[StoredFile], plan: Sequence[PlannedBlock], written: Sequence[WrittenBlock], bases: Sequence[Reader]
) -> IndexTables:
    strings, families, blobs = _IdTable(), _IdTable(), _IdTable()
    rows: dict[str, list[tuple[int, ...]]] = {table: [] for table in ROW_DTYPES}

    def get_blob_id(blob: Blob | None) -> int:
        return blobs.get_id((blob and blob.digest) or None)

    names = [strings.get_id(file.scanned_file.input.name) for file in files]
    file_indexes = {file.scanned_file.input.name: row_index for row_index, file in enumerate(files)}
    for file, name in zip(files, names, strict=True):
        source, loose = file.scanned_file.input, file.scanned_file.family_candidate
        mode = 0 if source.type == FileType.LINK else source.mode & PERMISSION_BITS
        target = (
            strings.get_id(loose.target),
            families.get_id(loose.family),
            loose.guessed,
            True,
            strings.get_id(source.label),
        )
        rows["files"].append((name, source.type, mode, get_blob_id(file.host), strings.get_id(source.link), *target))
        rows["needs"] += sorted(
            {(file_indexes[source.name], file_indexes[needed]) for needed in file.scanned_file.needs}
        )
        for stored in file.containers:
            container, row_index = stored.container, len(rows["containers"])
            location = (container.offset, container.size, container.image, container.inner_size)
            metadata_blob = get_blob_id(stored.shell)
            rows["containers"].append(
                (len(rows["files"]) - 1, container.kind, *location, metadata_blob, container.pinned)
            )
            for stored_entry in stored.entries:
                entry = stored_entry.entry
                family = families.get_id((name, container.get_family_key(entry)) if entry.target else None)
                content_fields = (
                    strings.get_id(entry.target),
                    family,
                    strings.get_id(entry.suffix),
                    get_blob_id(stored_entry.blob),
                )
                is_idle = (container.offset, entry.position) in file.scanned_file.empty_entries
                storage_fields = (
                    entry.compression,
                    stored_entry.opened,
                    is_idle,
                    get_blob_id(stored_entry.recipe),
                    stored_entry.is_slow,
                )
                rows["entries"].append((row_index, *content_fields, *entry.byte_range, entry.size, *storage_fields))

    pieces = []
    usage: Counter[tuple[int, int]] = Counter()
    for row_index, (block, result) in enumerate(zip(plan, written, strict=True)):
        sizes, checksums = (result.spooled.size, block.size), (result.checksum, *result.digest)
        rows["blocks"].append(
            (block.parent, strings.get_id(block.target), *sizes, *checksums, result.base, result.origin)
        )
        for piece, offset, codec_bytes in zip(block.pieces, block.offsets, result.codec_bytes, strict=True):
            blob = get_blob_id(piece.blob)
            pieces.append((blob, piece.byte_range.start, row_index, offset, piece.byte_range.size))
            usage.update({(blob, codec): size for codec, size in codec_bytes.items()})
    rows["pieces"] = [(blob, block, offset, size) for blob, _, block, offset, size in sorted(pieces)]
    rows["usage"] = [(*key, size) for key, size in sorted(usage.items())]
    rows["bases"] = [(strings.get_id(base.name), base.size, *DIGEST.unpack(base.digest)) for base in bases]
    return IndexTables(
        [str(string) for string in strings], {table: np.array(rows[table], ROW_DTYPES[table]) for table in ROW_DTYPES}
    )
