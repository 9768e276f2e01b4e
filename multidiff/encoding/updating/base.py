"""Describes the previous release for the planner: its blocks of sketched pieces, and its blobs by digest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from multidiff.encoding.archives import schedule_blob_writes, write_all_blocks
from multidiff.encoding.plan import sketch
from multidiff.encoding.plan.splitting import Piece, split_by_sizes
from multidiff.encoding.scan.blobs import OPAQUE, RECIPE, Blob, fingerprint_blob
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.identity import identify_file
from multidiff.encoding.scan.recipes import RecipeKey, get_recipe_key
from multidiff.runtime.block_writer import BlockFileWriter
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.lazy import lazy
from multidiff.runtime.parallel import map_in_order
from multidiff.runtime.ranges import Range
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE


@dataclass(eq=False)
class BaseBlock:
    reader: Reader
    """The archive that stores the block."""
    base: int
    """The row of that archive in the update's `bases` table."""
    block_index: int
    parent: "BaseBlock | None"
    pieces: list["BasePiece"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.reader.index.blocks.size[self.block_index]

    @property
    def depth(self) -> int:
        return self.parent.depth + 1 if self.parent else 0

    @lazy
    def sketch(self) -> sketch.Sketch:
        return sketch.merge_sketches([base_piece.piece.sketch for base_piece in self.pieces])


class BasePiece(NamedTuple):
    piece: Piece
    block: BaseBlock
    offset: int


class BaseBlob(NamedTuple):
    blob: Blob
    pieces: Sequence[BasePiece]
    codec_bytes: dict[int, int]


class BaseRelease:
    """The contents of a chain of archives, oldest first, decoded into `spool`."""

    def __init__(self, chain: Sequence[Reader], spool: Spool, foreign_reader: ForeignReader, threads: int) -> None:
        self.blobs: dict[bytes, BaseBlob] = {}
        self.recipes: dict[RecipeKey, Range] = {}
        self._blocks_by_archive: dict[str, list[BaseBlock]] = {}
        for base_index, reader in enumerate(chain):
            self._add_blocks(reader, base_index)
            self._add_blobs(reader, spool, foreign_reader, threads)

    def _add_blocks(self, reader: Reader, base_index: int) -> None:
        rows, blocks = reader.index.blocks, self._blocks_by_archive.setdefault(reader.id, [])
        for block_index, (parent, source_base, origin) in enumerate(
            zip(rows.parent, rows.base, rows.origin, strict=True)
        ):
            if source_base == NONE:
                blocks.append(BaseBlock(reader, base_index, block_index, None if parent == NONE else blocks[parent]))
            else:
                blocks.append(self._blocks_by_archive[reader.bases[source_base].id][origin])

    def _add_blobs(self, reader: Reader, spool: Spool, foreign_reader: ForeignReader, threads: int) -> None:
        index, blocks, block_writer = reader.index, self._blocks_by_archive[reader.id], BlockFileWriter(reader)
        rows_of_blob = defaultdict(list)
        for row, (blob, block) in enumerate(zip(index.pieces.blob, index.pieces.block, strict=True)):
            if index.blocks.base[block] == NONE:
                rows_of_blob[blob].append(row)
        blob_ranges = schedule_blob_writes(block_writer, reader, rows_of_blob, spool)
        write_all_blocks(block_writer, reader, threads)
        self.recipes |= _index_recipes(reader, blob_ranges, spool)
        formats = _read_blob_formats(reader)

        def analyze_blob(blob_index: int) -> BaseBlob:
            format, target = formats.get(blob_index, (OPAQUE, None))
            blob, rows = (
                Blob(spool, [blob_ranges[blob_index]], format or OPAQUE, target),
                index.get_rows("pieces", blob_index),
            )
            blob.format = format or identify_file(blob.map_bytes()).suffix
            # Finding segments is slow, and only the sketch of bitcode depends on them.
            fingerprint_blob(blob, foreign_reader, find_kinds=blob.format == "bc")
            pieces = split_by_sizes(blob, [index.pieces.size[row] for row in rows])
            base_pieces = [
                BasePiece(piece, blocks[index.pieces.block[row]], index.pieces.offset[row])
                for piece, row in zip(pieces, rows, strict=True)
            ]
            usage = index.get_rows("usage", blob_index)
            return BaseBlob(blob, base_pieces, {index.usage.codec[row]: index.usage.size[row] for row in usage})

        for base_blob in map_in_order(analyze_blob, rows_of_blob, threads):
            self.blobs.setdefault(base_blob.blob.digest, base_blob)
            for piece in base_blob.pieces:
                piece.block.pieces.append(piece)


def _read_blob_formats(reader: Reader) -> dict[int, tuple[str | None, str | None]]:
    """Return the format and the target of each member's blob. The index does not record the format of a file."""
    index, entries = reader.index, reader.index.entries
    formats: dict[int, tuple[str | None, str | None]] = {}
    for blob, target in zip(index.files.blob, index.files.target, strict=True):
        formats.setdefault(blob, (None, index.get_string(target)))
    for entry, blob in enumerate(entries.blob):
        format = index.strings[entries.suffix[entry]] if reader.is_entry_uncompressed(entry) else OPAQUE
        formats.setdefault(blob, (format, index.get_string(entries.target[entry])))
        formats.setdefault(entries.recipe[entry], (RECIPE, None))
    return formats


def _index_recipes(reader: Reader, blob_ranges: Mapping[int, Range], spool: Spool) -> dict[RecipeKey, Range]:
    catalog, blobs = Catalog(reader.index), reader.index.entries.recipe
    return {
        get_recipe_key(spool.read(blob_ranges[blobs[entry]]), content_size): blob_ranges[blobs[entry]]
        for container in range(len(reader.index.containers))
        for entry, content_size in catalog.list_recipes(container).items()
        if blobs[entry] in blob_ranges
    }
