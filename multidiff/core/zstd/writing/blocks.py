"""Writing a block from its plan.

The steps are `collect_symbols`, `build_description` for each missing description, `write_body` and `put_block`.
"""

from typing import Annotated

from multidiff.core.language import U8, U32, Bytes, Span, Struct, Table, helper, inlined, kernel, vectorised
from multidiff.core.language.primitives import copy, fill, local
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.copying import MAX_OVERRUN, copy_with_overrun
from multidiff.core.support.cursor import Cursor
from multidiff.core.support.failures import require
from multidiff.core.support.matches import Match
from multidiff.core.support.sink import Sink, put_bytes, put_integer, reserve_bytes
from multidiff.core.zstd import codes, frame, sequences
from multidiff.core.zstd.codes import FIELD_COUNT, LITERAL_LENGTH, MATCH_LENGTH, OFFSET
from multidiff.core.zstd.fse import MAX_SYMBOLS, Distribution
from multidiff.core.zstd.plan import DESCRIPTION_COUNT, MAX_MATCHES, TREE, BlockPlan
from multidiff.core.zstd.writing import tables
from multidiff.core.zstd.writing.bits import BitWriter, finish_stream, flush_bits, write_bits
from multidiff.core.zstd.writing.literals import LiteralCodes, write_literals
from multidiff.core.zstd.writing.trees import write_tree_description

MAX_DESCRIPTION_SIZE = 256
# A literal takes at most 11 bits. A sequence covers at least three bytes and takes at most 89 bits.
_MAX_BODY_SIZE = 4 * frame.MAX_BLOCK_SIZE + 8 * MAX_DESCRIPTION_SIZE
_MIN_SEQUENCES_FOR_LESS_THAN_ONE = 2048


class Sequence(Struct):
    values: Annotated[Span[U32], FIELD_COUNT]
    codes: Annotated[Span[U8], FIELD_COUNT]


class BlockWriter(Struct):
    content: Bytes
    literal_buffer: Bytes
    sequence_buffer: Span[Sequence]
    body: Sink
    literals: Bytes
    sequences: Span[Sequence]
    literal_counts: Annotated[Span[U32], 256]
    code_counts: Annotated[Table[U32], FIELD_COUNT, MAX_SYMBOLS]
    description_buffers: Annotated[Table[U8], DESCRIPTION_COUNT, MAX_DESCRIPTION_SIZE]
    literal_codes: LiteralCodes
    encoders: Annotated[Span[tables.FseEncoder], FIELD_COUNT]


@kernel
def create_block_writer(content: Bytes, arena: Arena) -> BlockWriter:
    writer = allocate_struct(arena, BlockWriter)
    writer.content, writer.body.buffer = content, allocate_span(arena, U8, _MAX_BODY_SIZE)
    writer.literal_buffer = allocate_span(arena, U8, frame.MAX_BLOCK_SIZE + MAX_OVERRUN)
    writer.sequence_buffer = allocate_span(arena, Sequence, MAX_MATCHES)
    return writer


@inlined
def _record_field(writer: BlockWriter, sequence: Sequence, field: int, value: int) -> None:
    code = codes.get_code(field, value)
    sequence.values[field], sequence.codes[field] = value, code
    writer.code_counts[field, code] += 1


@vectorised
def collect_symbols(writer: BlockWriter, plan: BlockPlan, matches: Span[Match]) -> None:
    """Collect the block's literals, sequences and symbol counts. `matches` must be in order and within the block."""
    content, buffer, position, literal_count = writer.content, writer.literal_buffer, plan.start, 0
    fill(writer.code_counts, 0)
    fill(writer.literal_counts, 0)
    for sequence_index, match in enumerate(matches):
        literal_length, sequence = match.start - position, writer.sequence_buffer[sequence_index]
        if match.start + MAX_OVERRUN <= len(content):
            copy_with_overrun(content, position, buffer, literal_count, literal_length)
        else:
            copy(content[position : match.start], buffer[literal_count:])
        _record_field(writer, sequence, LITERAL_LENGTH, literal_length)
        _record_field(writer, sequence, OFFSET, match.offset_value)
        _record_field(writer, sequence, MATCH_LENGTH, match.length)
        position, literal_count = match.start + match.length, literal_count + literal_length
    copy(content[position : plan.end], buffer[literal_count:])
    writer.literals, writer.sequences = (
        buffer[: literal_count + plan.end - position],
        writer.sequence_buffer[: len(matches)],
    )
    for literal in writer.literals:
        writer.literal_counts[literal] += 1


@kernel
def build_description(writer: BlockWriter, plan: BlockPlan, part: int) -> None:
    """Store in `plan` the description that libzstd would choose for `part`, which is a field or TREE."""
    buffer = writer.description_buffers[part]
    if part == TREE:
        plan.descriptions[part] = buffer[: write_tree_description(writer.literal_counts, plan.tree_depth, buffer)]
        return
    total = len(writer.sequences)
    require(total > 0, "zstd table {} has no sequences", part)
    counts, last = tables.trim_counts(writer.code_counts[part]), writer.sequences[total - 1].codes[part]
    buffer[0], size = last, 1
    if sequences.get_mode(plan.modes, part) == codes.DESCRIBED:
        # The last sequence sets the initial state, so it costs no bits and is not counted.
        discount = int(counts[last] > 1)
        counts[last] -= discount
        log = tables.choose_table_log(total, len(counts), codes.MAX_TABLE_LOGS[part])
        size = tables.write_table_description(
            counts, log, total - discount >= _MIN_SEQUENCES_FOR_LESS_THAN_ONE, local(Distribution), buffer
        )
        counts[last] += discount
    plan.descriptions[part] = buffer[:size]


@helper
def _prepare_encoder(writer: BlockWriter, plan: BlockPlan, field: int) -> None:
    mode, encoder = sequences.get_mode(plan.modes, field), writer.encoders[field]
    if mode != codes.REPEATED:
        cursor, distribution = local(Cursor), local(Distribution)
        cursor.rest = plan.descriptions[field]
        sequences.take_field_distribution(cursor, field, mode, distribution)
        tables.build_encoder(distribution, encoder)
        if mode != codes.PREDEFINED:
            put_bytes(writer.body, plan.descriptions[field])
    for code, count in enumerate(writer.code_counts[field]):
        require(not count or encoder.symbols[code].frequency > 0, "zstd table {} lacks symbol {}", field, code)


@inlined
def _write_extra_bits(bits: BitWriter, sequence: Sequence, field: int) -> None:
    code = sequence.codes[field]
    write_bits(bits, sequence.values[field] - codes.BASES[field, code], codes.EXTRA_BITS[field, code])


@vectorised
def _write_sequence_stream(writer: BlockWriter) -> None:
    bits, encoders, all_sequences = local(BitWriter), writer.encoders, writer.sequences
    bits.buffer = writer.body.buffer[writer.body.used :]
    sequence_index = len(all_sequences) - 1
    sequence = all_sequences[sequence_index]
    literal_state = tables.get_initial_state(encoders[LITERAL_LENGTH], sequence.codes[LITERAL_LENGTH])
    offset_state = tables.get_initial_state(encoders[OFFSET], sequence.codes[OFFSET])
    match_state = tables.get_initial_state(encoders[MATCH_LENGTH], sequence.codes[MATCH_LENGTH])
    while True:
        _write_extra_bits(bits, sequence, LITERAL_LENGTH)
        flush_bits(bits)
        _write_extra_bits(bits, sequence, MATCH_LENGTH)
        _write_extra_bits(bits, sequence, OFFSET)
        flush_bits(bits)
        if not sequence_index:
            break
        sequence_index -= 1
        sequence = all_sequences[sequence_index]
        offset_state = tables.write_symbol(bits, encoders[OFFSET], offset_state, sequence.codes[OFFSET])
        match_state = tables.write_symbol(bits, encoders[MATCH_LENGTH], match_state, sequence.codes[MATCH_LENGTH])
        literal_state = tables.write_symbol(
            bits, encoders[LITERAL_LENGTH], literal_state, sequence.codes[LITERAL_LENGTH]
        )
    tables.write_state(bits, encoders[MATCH_LENGTH], match_state)
    tables.write_state(bits, encoders[OFFSET], offset_state)
    tables.write_state(bits, encoders[LITERAL_LENGTH], literal_state)
    reserve_bytes(writer.body, finish_stream(bits, True))


@helper
def _put_sequence_count(sink: Sink, count: int) -> None:
    if count >= sequences.THREE_BYTE_BIAS:
        put_integer(sink, sequences.THREE_BYTE_COUNT | ((count - sequences.THREE_BYTE_BIAS) << 8), 3)
        return
    if count >= sequences.TWO_BYTE_COUNT:
        put_integer(sink, sequences.TWO_BYTE_COUNT + (count >> 8), 1)
    put_integer(sink, count, 1)


@kernel
def write_body(writer: BlockWriter, plan: BlockPlan) -> None:
    """Write the body of a compressed block into `writer.body`. Call `collect_symbols` first."""
    writer.body.used = 0
    write_literals(writer.body, plan, writer.literal_codes, writer.literals)
    _put_sequence_count(writer.body, len(writer.sequences))
    if writer.sequences:
        put_integer(writer.body, plan.modes, 1)
        for field in range(FIELD_COUNT):
            _prepare_encoder(writer, plan, field)
        _write_sequence_stream(writer)


@kernel
def put_block(sink: Sink, writer: BlockWriter, plan: BlockPlan) -> None:
    """Append the block with its header to `sink`. For a compressed block, call `write_body` first."""
    body = (
        writer.body.buffer[: writer.body.used]
        if plan.kind == frame.COMPRESSED
        else writer.content[plan.start : plan.end]
    )
    put_integer(sink, plan.is_last | (plan.kind << 1) | (len(body) << 3), frame.BLOCK_HEADER_SIZE)
    if plan.kind == frame.RUN:
        put_integer(sink, body[0] if body else 0, 1)
    else:
        put_bytes(sink, body)
