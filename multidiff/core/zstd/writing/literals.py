"""Writing the literals section of a block."""

from typing import Annotated

from multidiff.core.language import U8, U16, Bytes, Span, Struct, helper, inlined, vectorised
from multidiff.core.language.primitives import local, local_span, store
from multidiff.core.support.cursor import Cursor
from multidiff.core.support.failures import require
from multidiff.core.support.sink import Sink, put_bytes, put_integer, reserve_bytes
from multidiff.core.zstd import literals as reading
from multidiff.core.zstd.frame import COMPRESSED, RAW, RUN
from multidiff.core.zstd.plan import TREE, BlockPlan
from multidiff.core.zstd.writing.bits import BitWriter, finish_stream, flush_bits, write_bits

_CODES_PER_FLUSH = 5


class LiteralCodes(Struct):
    codes: Annotated[Span[U16], 256]
    lengths: Annotated[Span[U8], 256]


@helper
def _build_literal_codes(description: Bytes, table: LiteralCodes) -> None:
    cursor, tree, starts = local(Cursor), local(reading.HuffmanTree), local_span(int, reading.WEIGHT_COUNT)
    cursor.rest = description
    reading.take_tree(cursor, tree)
    reading.compute_first_codes(tree, starts)
    for literal, weight in enumerate(tree.weights):
        length = tree.depth + 1 - weight if weight else 0
        spare_bits = reading.MAX_CODE_LENGTH - length
        table.codes[literal], table.lengths[literal] = starts[weight] >> spare_bits if weight else 0, length
        starts[weight] += 1 << spare_bits


@inlined
def _write_literal(bits: BitWriter, table: LiteralCodes, literal: int) -> None:
    write_bits(bits, table.codes[literal], table.lengths[literal])


@helper
def _write_stream(sink: Sink, table: LiteralCodes, literals: Bytes) -> int:
    bits, remaining = local(BitWriter), len(literals)
    bits.buffer = sink.buffer[sink.used :]
    while remaining >= _CODES_PER_FLUSH:
        for index in range(_CODES_PER_FLUSH):
            _write_literal(bits, table, literals[remaining - 1 - index])
        flush_bits(bits)
        remaining -= _CODES_PER_FLUSH
    for index in range(remaining):
        _write_literal(bits, table, literals[remaining - 1 - index])
    return len(reserve_bytes(sink, finish_stream(bits, True)))


@helper
def _write_four_streams(sink: Sink, table: LiteralCodes, literals: Bytes) -> None:
    jump_table, quarter = reserve_bytes(sink, reading.JUMP_TABLE_SIZE), (len(literals) + 3) >> 2
    require(3 * quarter <= len(literals), "{} zstd literals are too few for 4 streams", len(literals))
    for stream in range(reading.STREAM_COUNT):
        size = _write_stream(sink, table, literals[stream * quarter : min((stream + 1) * quarter, len(literals))])
        if stream < reading.STREAM_COUNT - 1:
            store(U16, jump_table, 2 * stream, size)


@vectorised
def write_literals(sink: Sink, plan: BlockPlan, table: LiteralCodes, literals: Bytes) -> None:
    """`sink` must have capacity for the maximum code length of every literal."""
    kind = plan.literals_kind
    header_size, count_shift, width = reading.get_header_layout(kind, plan.size_format)
    header, sizes = local(Sink), len(literals)
    header.buffer = reserve_bytes(sink, header_size)
    start = sink.used
    if kind == RAW:
        put_bytes(sink, literals)
    elif kind == RUN:
        put_integer(sink, literals[0] if literals else 0, 1)
    else:
        if kind == COMPRESSED:
            _build_literal_codes(plan.descriptions[TREE], table)
            put_bytes(sink, plan.descriptions[TREE])
        if plan.size_format:
            _write_four_streams(sink, table, literals)
        else:
            _write_stream(sink, table, literals)
        require(sink.used - start < 1 << width, "zstd literals size {} exceeds {} bits", sink.used - start, width)
        sizes |= (sink.used - start) << width
    put_integer(header, kind | (plan.size_format << 2) | (sizes << count_shift), header_size)
