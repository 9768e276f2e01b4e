"""Decoding the sequences section of a block."""

from typing import Annotated

from multidiff.core.language import Bytes, Span, Struct, Table, helper, inlined, kernel
from multidiff.core.language.primitives import local, unlikely
from multidiff.core.support.cursor import Cursor
from multidiff.core.support.failures import require
from multidiff.core.zstd import codes
from multidiff.core.zstd.bits import BackwardBitReader, count_remaining_bits, read_bits, refill_bits, start_reading
from multidiff.core.zstd.codes import FIELD_COUNT, LITERAL_LENGTH, MATCH_LENGTH, OFFSET, RepeatOffsets
from multidiff.core.zstd.frame import take_integer
from multidiff.core.zstd.fse import (
    MAX_STATES,
    TOO_MANY_SYMBOLS,
    Distribution,
    FseState,
    build_states,
    make_single_symbol_distribution,
    take_distribution,
)

TWO_BYTE_COUNT, THREE_BYTE_COUNT, THREE_BYTE_BIAS = 0x80, 0xFF, 0x7F00
_NO_TABLE = -1
# A refill provides 57 bits, of which the three state updates consume up to 26.
_SPARE_BITS = 31


class SequenceTables(Struct):
    """The state that persists from one block to the next."""

    states: Annotated[Table[FseState], FIELD_COUNT, MAX_STATES]
    logs: Annotated[Span[int], FIELD_COUNT]
    repeats: RepeatOffsets


class SequenceReader(Struct):
    """Allocate it with `local`, so that the optimiser keeps its fields in registers."""

    bits: BackwardBitReader
    repeats: RepeatOffsets
    literal_state: int
    offset_state: int
    match_state: int


@helper
def init_tables(tables: SequenceTables) -> None:
    for field in range(FIELD_COUNT):
        tables.logs[field] = _NO_TABLE
    codes.init_repeats(tables.repeats)


@inlined
def get_mode(modes: int, field: int) -> int:
    return (modes >> (6 - 2 * field)) & 3


@helper
def take_sequence_count(cursor: Cursor) -> int:
    first = take_integer(cursor, 1)
    if first == THREE_BYTE_COUNT:
        return take_integer(cursor, 2) + THREE_BYTE_BIAS
    return first if first < TWO_BYTE_COUNT else ((first - TWO_BYTE_COUNT) << 8) + take_integer(cursor, 1)


@kernel
def take_field_distribution(cursor: Cursor, field: int, mode: int, distribution: Distribution) -> None:
    """`mode` must not be REPEATED."""
    if mode == codes.PREDEFINED:
        codes.make_predefined_distribution(field, distribution)
    elif mode == codes.CONSTANT:
        symbol = take_integer(cursor, 1)
        require(symbol < codes.CODE_COUNTS[field], TOO_MANY_SYMBOLS, codes.CODE_COUNTS[field])
        make_single_symbol_distribution(symbol, distribution)
    else:
        take_distribution(cursor, codes.MAX_TABLE_LOGS[field], codes.CODE_COUNTS[field], distribution)


@kernel
def take_table(cursor: Cursor, field: int, modes: int, tables: SequenceTables) -> None:
    require(not modes & 3, "zstd modes byte {} has a reserved bit set", modes)
    if get_mode(modes, field) != codes.REPEATED:
        distribution = local(Distribution)
        take_field_distribution(cursor, field, get_mode(modes, field), distribution)
        build_states(distribution, codes.BASES[field], codes.EXTRA_BITS[field], tables.states[field])
        tables.logs[field] = distribution.log
    require(tables.logs[field] != _NO_TABLE, "zstd block reuses the undefined table {}", field)


@inlined
def start_sequences(reader: SequenceReader, tables: SequenceTables, stream: Bytes, short_stream_buffer: Bytes) -> None:
    start_reading(reader.bits, stream, short_stream_buffer)
    codes.copy_repeats(tables.repeats, reader.repeats)
    reader.literal_state = read_bits(reader.bits, tables.logs[LITERAL_LENGTH])
    reader.offset_state = read_bits(reader.bits, tables.logs[OFFSET])
    reader.match_state = read_bits(reader.bits, tables.logs[MATCH_LENGTH])


@inlined
def read_sequence(reader: SequenceReader, tables: SequenceTables, is_last: bool) -> tuple[int, int, int, int]:
    """Return the literal length, the match length, the offset and the offset value that encoded it."""
    bits = reader.bits
    literal = tables.states[LITERAL_LENGTH, reader.literal_state]
    offset = tables.states[OFFSET, reader.offset_state]
    match = tables.states[MATCH_LENGTH, reader.match_state]
    refill_bits(bits)
    offset_value = offset.base + read_bits(bits, offset.extra_bits)
    match_length = match.base + read_bits(bits, match.extra_bits)
    if unlikely(offset.extra_bits + match.extra_bits + literal.extra_bits > _SPARE_BITS):
        refill_bits(bits)
    literal_length = literal.base + read_bits(bits, literal.extra_bits)
    if not unlikely(is_last):
        reader.literal_state = literal.next_state_baseline + read_bits(bits, literal.step_bits)
        reader.match_state = match.next_state_baseline + read_bits(bits, match.step_bits)
        reader.offset_state = offset.next_state_baseline + read_bits(bits, offset.step_bits)
    distance = codes.resolve_offset(reader.repeats, offset_value, literal_length)
    return literal_length, match_length, distance, offset_value


@inlined
def finish_sequences(reader: SequenceReader, tables: SequenceTables) -> None:
    require(
        count_remaining_bits(reader.bits) == 0, "zstd sequences leave {} bits unread", count_remaining_bits(reader.bits)
    )
    codes.copy_repeats(reader.repeats, tables.repeats)
