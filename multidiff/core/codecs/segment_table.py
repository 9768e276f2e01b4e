"""Decodes the segment table, the stream that assigns each byte of a block to a codec."""

from multidiff.core.codecs.interface import CODEC_OF_KIND, BlockSegment, Codec
from multidiff.core.language import Bytes, Span, helper
from multidiff.core.language.primitives import is_below, local
from multidiff.core.storage.columns import read_column, read_row_count
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.cursor import Cursor, require_end
from multidiff.core.support.failures import require

COLUMNS = ("codec", "kind", "image", "size", "address")
_COLUMN_COUNT, _IMAGE = len(COLUMNS), COLUMNS.index("image")


@helper
def decode_segments(stream: Bytes, block_size: int, result_arena: Arena, scratch: Arena) -> Span[BlockSegment]:
    cursor = local(Cursor)
    cursor.rest = stream
    row_count = read_row_count(cursor, block_size)
    cells, segments = (
        allocate_span(scratch, int, _COLUMN_COUNT * row_count),
        allocate_span(result_arena, BlockSegment, row_count),
    )
    for column in range(_COLUMN_COUNT):
        read_column(cursor, cells[column * row_count :][:row_count], column == _IMAGE)
    require_end(cursor)
    start = 0
    for row in range(row_count):
        segment = segments[row]
        segment.codec, segment.kind, segment.image = cells[row], cells[row_count + row], cells[2 * row_count + row]
        segment.start, segment.size, segment.address = start, cells[3 * row_count + row], cells[4 * row_count + row]
        require(
            0 < segment.size <= block_size - start, "segment size {} is not in 1..{}", segment.size, block_size - start
        )
        require(is_below(segment.kind, len(CODEC_OF_KIND)), "segment {} has unknown kind {}", row, segment.kind)
        require(
            segment.codec in (Codec.BYTES, CODEC_OF_KIND[segment.kind]),
            "segment kind {} does not allow codec {}",
            segment.kind,
            segment.codec,
        )
        require(
            not row or segments[row - 1].image <= segment.image,
            "segment {}: image {} is out of order",
            row,
            segment.image,
        )
        start += segment.size
    require(start == block_size, "segment sizes total {}, not the block size {}", start, block_size)
    return segments
