"""Decompressing a frame. No input causes a memory access outside the given spans."""

from multidiff.core.language import U8, Bytes, Struct, helper, kernel, vectorised
from multidiff.core.language.primitives import copy, fill, is_below, local, local_span, unlikely
from multidiff.core.support.arena import Arena, allocate_padded, allocate_span, include_padding
from multidiff.core.support.copying import MAX_OVERRUN, copy_match_exactly, copy_match_with_overrun, copy_with_overrun
from multidiff.core.support.cursor import Cursor, require_end
from multidiff.core.support.failures import require
from multidiff.core.zstd import frame as frames
from multidiff.core.zstd import sequences
from multidiff.core.zstd.checksum import xxh64
from multidiff.core.zstd.codes import FIELD_COUNT
from multidiff.core.zstd.literals import LiteralTable, take_literals

OUTPUT_OVERRUN = "zstd frame expands past its declared size {}"


class FrameReader(Struct):
    prefix: Bytes
    output: Bytes
    literal_buffer: Bytes
    literal_table: LiteralTable
    tables: sequences.SequenceTables


@kernel
def _execute_sequence_checked(reader: FrameReader, position: int, literals: Bytes, offset: int, length: int) -> None:
    """Execute a sequence that is near the end of the output, or whose match starts in the prefix."""
    prefix, output = reader.prefix, reader.output
    require(len(literals) + length <= len(output) - position, OUTPUT_OVERRUN, len(output))
    copy(literals, output[position:])
    position += len(literals)
    require(
        0 < offset <= position + len(prefix), "zstd match offset {} exceeds position {}", offset, position + len(prefix)
    )
    if offset > position:
        start, size = len(prefix) + position - offset, min(offset - position, length)
        copy(prefix[start : start + size], output[position:])
        position, length = position + size, length - size
    copy_match_exactly(output, position, offset, length)


@vectorised
def _execute_sequences(
    reader: FrameReader, stream: Bytes, count: int, literals: Bytes, position: int
) -> tuple[int, int]:
    """Execute `count` sequences. Return the new output position and the number of literals consumed."""
    source = local(sequences.SequenceReader)
    sequences.start_sequences(source, reader.tables, stream, local_span(U8, 8))
    output, used_literals = reader.output, 0
    while count:
        count -= 1
        literal_length, length, offset, _ = sequences.read_sequence(source, reader.tables, count == 0)
        require(used_literals + literal_length <= len(literals), "zstd sequences overrun the block's literals")
        start = position + literal_length
        if unlikely(start + length > len(output) - MAX_OVERRUN or not is_below(offset - 1, start)):
            _execute_sequence_checked(
                reader, position, literals[used_literals : used_literals + literal_length], offset, length
            )
        else:
            copy_with_overrun(include_padding(literals), used_literals, output, position, literal_length)
            copy_match_with_overrun(output, start, offset, length)
        position, used_literals = start + length, used_literals + literal_length
    sequences.finish_sequences(source, reader.tables)
    return position, used_literals


@helper
def _decompress_block(reader: FrameReader, body: Bytes, position: int) -> int:
    cursor = local(Cursor)
    cursor.rest = body
    literals = take_literals(cursor, reader.literal_table, reader.literal_buffer)
    count, used_literals = sequences.take_sequence_count(cursor), 0
    if count:
        modes = frames.take_integer(cursor, 1)
        for field in range(FIELD_COUNT):
            sequences.take_table(cursor, field, modes, reader.tables)
        position, used_literals = _execute_sequences(reader, cursor.rest, count, literals, position)
    else:
        require_end(cursor)
    require(len(literals) - used_literals <= len(reader.output) - position, OUTPUT_OVERRUN, len(reader.output))
    copy(literals[used_literals:], reader.output[position:])
    return position + len(literals) - used_literals


@kernel
def read_content_size(frame: Bytes) -> int:
    """Return the content size, or -1 if the header omits it. `frame` excludes the magic."""
    cursor = local(Cursor)
    cursor.rest = frame
    return frames.take_frame_header(cursor)[0]


@kernel
def decompress_frame(frame: Bytes, prefix: Bytes, output: Bytes, scratch: Arena) -> int:
    """Fill `output` exactly, and return the number of bytes consumed from `frame`, which excludes the magic.

    Matches may refer to `prefix` as if it preceded `output`. At most 150 kB are allocated from `scratch`.
    """
    cursor = local(Cursor)
    cursor.rest = frame
    size, has_checksum = frames.take_frame_header(cursor)
    require(
        size in (frames.UNDECLARED, len(output)),
        "zstd content size {} differs from the declared size {}",
        size,
        len(output),
    )
    reader = allocate_span(scratch, FrameReader, 1)[0]
    reader.prefix, reader.output, reader.literal_table.tree.depth = prefix, output, 0
    reader.literal_buffer = allocate_padded(scratch, min(len(output), frames.MAX_BLOCK_SIZE))
    sequences.init_tables(reader.tables)
    position, is_last = 0, False
    while not is_last:
        is_last, kind, size, body = frames.take_block(cursor)
        if kind == frames.COMPRESSED:
            position = _decompress_block(reader, body, position)
            continue
        require(size <= len(output) - position, OUTPUT_OVERRUN, len(output))
        if kind == frames.RAW:
            copy(body, output[position:])
        else:
            fill(output[position : position + size], body[0])
        position += size
    require(position == len(output), "zstd frame yields {} bytes, expected {}", position, len(output))
    if has_checksum:
        checksum = frames.take_integer(cursor, frames.CHECKSUM_SIZE)
        require(checksum == xxh64(output) & 0xFFFFFFFF, "zstd frame fails its content checksum")
    return len(frame) - len(cursor.rest)
