"""Defines LZ packets and the adaptive frequencies of their symbols. Every constant here is part of the format.

Each context has a row of cumulative frequencies, and a symbol is coded with the sum of several rows. An unused row is
all zeros, so the weight of a context grows with its use.
"""

from typing import Annotated, TypeAlias

import numpy as np

from multidiff.core.language import I32, U16, Span, Struct, Table, Vector, constant, helper, inlined
from multidiff.core.language.primitives import load, select, shuffle, store, unlikely, vector
from multidiff.core.storage.lz.range_coder import (
    SYMBOL_COUNT,
    CumulativeFrequencies,
    RangeCoder,
    code_direct_bits,
    code_symbol,
)
from multidiff.core.support.arena import Arena, allocate_struct, allocate_zeros
from multidiff.core.support.words import bit_length, hash_word

LITERAL, MATCH, DELTA_MATCH, FIRST_REP = range(4)
"""The packet kinds. DELTA_MATCH codes its distance relative to the last one. Later kinds repeat a recent distance."""
REP_COUNT = 8
KIND_COUNT = FIRST_REP + REP_COUNT
RepDistances: TypeAlias = Annotated[Vector, I32, REP_COUNT]
_RANKS, _SHIFT_UP = tuple(range(REP_COUNT)), (REP_COUNT, *range(REP_COUNT - 1))

Row: TypeAlias = Span[U16]
_StoredRow: TypeAlias = Annotated[Span[U16], SYMBOL_COUNT]
_UNIFORM_CUMULATIVE = tuple(range(1, SYMBOL_COUNT + 1))
_INCREMENT_MASKS = constant(np.triu(np.ones((SYMBOL_COUNT, SYMBOL_COUNT), np.uint16)))

MAX_SHORT_LENGTH, ESCAPE_PREFIX = 8, SYMBOL_COUNT - 1
DISTANCE_CLASS_COUNT = 5
"""There is a class for each of the match lengths 2, 3, 4 to 7, and 8 or more, and one for DELTA_MATCH."""
DELTA_CLASS = DISTANCE_CLASS_COUNT - 1
_MIN_ROW_BITS, _MAX_ROW_BITS = 10, 16

# Adaptation parameters: the increment of a coded symbol's frequency, and the total above which the row is first halved.
_DEFAULT_ADAPTATION = 4, 600
_BY_HISTORY, _BY_PREVIOUS, _BY_MATCH_BYTE = (32, 1500), (24, 1200), (16, 3000)
_ORDER_0, _ORDER_1, _ORDER_2, _AFTER_MATCH = (8, 1000), (16, 1500), (56, 2500), (96, 2500)
_LITERAL_PRIOR, _KIND_PRIOR = 8, 2
"""The base frequency that is added to the rows for each literal nibble and packet kind. Other symbols use 1."""


class LzModel(Struct):
    kinds_by_history: Annotated[Table[U16], 256, SYMBOL_COUNT]
    kinds_by_previous: Annotated[Table[U16], 512, SYMBOL_COUNT]
    kinds_by_match_byte: Annotated[Table[U16], 512, SYMBOL_COUNT]
    length_prefixes: Annotated[Table[U16], KIND_COUNT, SYMBOL_COUNT]
    length_details: Annotated[Table[U16], KIND_COUNT * SYMBOL_COUNT, SYMBOL_COUNT]
    distance_prefixes: Annotated[Table[U16], DISTANCE_CLASS_COUNT, SYMBOL_COUNT]
    distance_details: Annotated[Table[U16], DISTANCE_CLASS_COUNT * SYMBOL_COUNT, SYMBOL_COUNT]
    distance_low_bits: Annotated[Table[U16], DISTANCE_CLASS_COUNT * 4, SYMBOL_COUNT]
    literals: Annotated[Table[U16], ..., SYMBOL_COUNT]
    literal_bits: int


class PacketContext(Struct):
    kind_history: int
    """The last four packet kinds, two bits each, with the most recent lowest. All rep kinds have the same value."""
    previous_bytes: int
    """The last two bytes, with the most recent in the low byte."""
    match_byte: int
    """The byte at the most recent match distance."""
    position: int


@helper
def create_model(stream_size: int, scratch: Arena) -> LzModel:
    model = allocate_struct(scratch, LzModel)
    model.literal_bits = min(max(bit_length(stream_size) + 1, _MIN_ROW_BITS), _MAX_ROW_BITS)
    model.literals = allocate_zeros(scratch, _StoredRow, 1 << model.literal_bits)
    return model


@inlined
def get_initial_reps(parent_size: int) -> RepDistances:
    """Return the initial rep distances. The first points to the start of the parent, which directly precedes the
    stream.
    """
    return vector(RepDistances, (max(parent_size, 1), 1, 2, 4, 8, 16, 24, 32))


@inlined
def update_reps(reps: RepDistances, kind: int, distance: int) -> RepDistances:
    rank = kind - FIRST_REP if kind >= FIRST_REP else REP_COUNT
    return select(vector(RepDistances, _RANKS) > rank, reps, shuffle(reps, vector(RepDistances, distance), _SHIFT_UP))


@inlined
def update_kind_history(kind_history: int, kind: int) -> int:
    return ((kind_history << 2) | min(kind, FIRST_REP)) & 0xFF


@inlined
def _update_row(row: Row, symbol: int, adaptation: tuple[int, int]) -> None:
    increment, limit = adaptation
    cumulative = load(CumulativeFrequencies, row, 0)
    if unlikely(row[SYMBOL_COUNT - 1] > limit):
        cumulative >>= 1
    store(
        CumulativeFrequencies, row, 0, cumulative + load(CumulativeFrequencies, _INCREMENT_MASKS[symbol], 0) * increment
    )


@inlined
def get_cumulative(row: Row, prior: int = 1) -> CumulativeFrequencies:
    return load(CumulativeFrequencies, row, 0) + vector(CumulativeFrequencies, _UNIFORM_CUMULATIVE) * prior


@inlined
def _code_with_row(coder: RangeCoder, symbol: int, row: Row) -> int:
    symbol = code_symbol(coder, symbol, get_cumulative(row))
    _update_row(row, symbol, _DEFAULT_ADAPTATION)
    return symbol


@inlined
def _get_kind_rows(model: LzModel, context: PacketContext) -> tuple[Row, Row, Row]:
    follows_match = int(context.kind_history & 3 != LITERAL) << 8
    by_previous = model.kinds_by_previous[follows_match | (context.previous_bytes & 0xFF)]
    return (
        model.kinds_by_history[context.kind_history],
        by_previous,
        model.kinds_by_match_byte[follows_match | context.match_byte],
    )


@inlined
def get_kind_cumulative(model: LzModel, context: PacketContext) -> CumulativeFrequencies:
    by_history, by_previous, by_match_byte = _get_kind_rows(model, context)
    return (
        get_cumulative(by_history, _KIND_PRIOR)
        + load(CumulativeFrequencies, by_previous, 0)
        + load(CumulativeFrequencies, by_match_byte, 0)
    )


@inlined
def code_kind(coder: RangeCoder, model: LzModel, context: PacketContext, kind: int) -> int:
    kind = code_symbol(coder, kind, get_kind_cumulative(model, context))
    by_history, by_previous, by_match_byte = _get_kind_rows(model, context)
    _update_row(by_history, kind, _BY_HISTORY)
    _update_row(by_previous, kind, _BY_PREVIOUS)
    _update_row(by_match_byte, kind, _BY_MATCH_BYTE)
    return kind


@inlined
def _get_literal_row(model: LzModel, order: int, context_value: int, nibble_context: int) -> Row:
    return model.literals[
        (hash_word(4 * context_value + order + 1, model.literal_bits) + nibble_context) & (len(model.literals) - 1)
    ]


@inlined
def _get_literal_rows(model: LzModel, context: PacketContext, nibble_context: int) -> tuple[Row, Row, Row, Row]:
    """Return the four rows for a nibble. `nibble_context` is 0 for the high nibble, else the high nibble plus 1."""
    return (
        _get_literal_row(model, 0, context.position & 1, nibble_context),
        _get_literal_row(model, 1, context.previous_bytes & 0xFF, nibble_context),
        _get_literal_row(model, 2, context.previous_bytes, nibble_context),
        _get_literal_row(model, 3, 2 * context.match_byte + (context.kind_history & 3 != LITERAL), nibble_context),
    )


@inlined
def get_literal_cumulative(model: LzModel, context: PacketContext, nibble_context: int) -> CumulativeFrequencies:
    order_0, order_1, order_2, by_match_byte = _get_literal_rows(model, context, nibble_context)
    return (
        get_cumulative(order_0, _LITERAL_PRIOR)
        + load(CumulativeFrequencies, order_1, 0)
        + load(CumulativeFrequencies, order_2, 0)
        + load(CumulativeFrequencies, by_match_byte, 0)
    )


@inlined
def _code_nibble(coder: RangeCoder, model: LzModel, context: PacketContext, nibble_context: int, symbol: int) -> int:
    order_0, order_1, order_2, by_match_byte = _get_literal_rows(model, context, nibble_context)
    symbol = code_symbol(coder, symbol, get_literal_cumulative(model, context, nibble_context))
    _update_row(order_0, symbol, _ORDER_0)
    _update_row(order_1, symbol, _ORDER_1)
    _update_row(order_2, symbol, _ORDER_2)
    _update_row(by_match_byte, symbol, _AFTER_MATCH)
    return symbol


@inlined
def code_literal(coder: RangeCoder, model: LzModel, context: PacketContext, byte: int) -> int:
    high = _code_nibble(coder, model, context, 0, byte >> 4)
    return (high << 4) | _code_nibble(coder, model, context, high + 1, byte & 15)


@inlined
def split_length(length: int) -> tuple[int, int, int]:
    """Return the prefix symbol of `length`, and for a long length also a 4-bit detail symbol and an extra-bit count."""
    if length <= MAX_SHORT_LENGTH:
        return length - 1, 0, 0
    extra_bits = bit_length(length + 7) - 5
    return min(MAX_SHORT_LENGTH + extra_bits, ESCAPE_PREFIX), ((length + 7) >> extra_bits) & 15, extra_bits


@inlined
def code_length(coder: RangeCoder, model: LzModel, kind: int, length: int) -> int:
    prefix, detail, extra_bits = split_length(length)
    prefix = _code_with_row(coder, prefix, model.length_prefixes[kind])
    if prefix < MAX_SHORT_LENGTH:
        return prefix + 1
    min_extra_bits = prefix - MAX_SHORT_LENGTH
    extra_bits = min_extra_bits + (
        _code_with_row(coder, extra_bits - min_extra_bits, model.length_details[kind * SYMBOL_COUNT])
        if prefix == ESCAPE_PREFIX
        else 0
    )
    detail = _code_with_row(coder, detail, model.length_details[kind * SYMBOL_COUNT + prefix])
    return (((16 | detail) << extra_bits) | code_direct_bits(coder, length + 7, extra_bits)) - 7


@inlined
def get_distance_class(kind: int, length: int) -> int:
    return DELTA_CLASS if kind == DELTA_MATCH else (length > 2) + (length > 3) + (length > 7)


@inlined
def split_distance(coded_distance: int) -> tuple[int, int, int]:
    """Return the prefix and detail symbols for the top four bits of `coded_distance + 16`, and its other bit count."""
    low_bit_count = bit_length(coded_distance + 16) - 4
    return (
        (low_bit_count - 1) >> 1,
        (((low_bit_count - 1) & 1) << 3) | (((coded_distance + 16) >> low_bit_count) & 7),
        low_bit_count,
    )


@inlined
def code_distance(coder: RangeCoder, model: LzModel, slot_class: int, coded_distance: int) -> int:
    """Code `coded_distance`. Its lowest four bits are also modelled, because much data is aligned."""
    prefix, detail, _ = split_distance(coded_distance)
    prefix = _code_with_row(coder, prefix, model.distance_prefixes[slot_class])
    detail = _code_with_row(coder, detail, model.distance_details[slot_class * SYMBOL_COUNT + prefix])
    low_bit_count = 2 * prefix + (detail >> 3) + 1
    aligned_bits = min(low_bit_count, 4)
    middle_part = code_direct_bits(coder, (coded_distance + 16) >> aligned_bits, low_bit_count - aligned_bits)
    aligned_part = _code_with_row(
        coder,
        (coded_distance + 16) & ((1 << aligned_bits) - 1),
        model.distance_low_bits[4 * slot_class + aligned_bits - 1],
    )
    return ((8 | (detail & 7)) << low_bit_count) + (middle_part << aligned_bits) + aligned_part - 16
