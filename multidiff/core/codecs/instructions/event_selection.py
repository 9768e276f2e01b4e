"""Selects the events that the encoder writes to an edit script. These heuristics are not part of the format."""

from multidiff.core.codecs.instructions.events import (
    CHANGE_SHAPE,
    FIRST_VALUE_DIFFERS,
    INSERT,
    JUMP_BACK,
    JUMP_TO_ANCESTORS,
    MIN_RUN_LENGTH,
    REGISTERS_DIFFER,
    RETURN,
    RUN,
    SKIP,
    STEP,
)
from multidiff.core.codecs.instructions.records import SHAPE_MASK, VALUE_COUNT, get_value
from multidiff.core.codecs.instructions.script import ScriptState, predict_record
from multidiff.core.codecs.instructions.structure import RECENT_CURSOR_COUNT, StructureState, get_recent_cursor
from multidiff.core.language import I32, Span, helper
from multidiff.core.support.words import bit_length, encode_zigzag

NO_SOURCE = -1
_MAX_STEP_DISTANCE = 128


@helper
def _select_move(state: StructureState, source: int) -> tuple[int, int, int]:
    """Return the cheapest (event, rank, argument) that moves the cursor to `source`. Costs are approximate bits."""
    cursor, index = state.cursor, state.index
    step = encode_zigzag(source - cursor)
    if source == cursor + 1:
        return SKIP, 0, 0
    is_in_current_block = source >= state.inherited_count
    event, rank, argument = (
        (JUMP_BACK, 0, index - 1 - source) if is_in_current_block else (JUMP_TO_ANCESTORS, 0, source)
    )
    cost = bit_length(argument if is_in_current_block else state.inherited_count) + 2
    if bit_length(step) <= cost and (abs(source - cursor) < _MAX_STEP_DISTANCE or not is_in_current_block):
        event, argument, cost = STEP, step, bit_length(step) - 2
    for candidate in range(2 * RECENT_CURSOR_COUNT):
        offset = encode_zigzag(source - get_recent_cursor(state, candidate))
        return_cost = bit_length(offset) + 2 + candidate // 4
        if return_cost < cost:
            event, rank, argument, cost = RETURN, candidate, offset, return_cost
    return event, rank, argument


@helper
def _count_predicted_records(state: ScriptState, sources: Span[I32]) -> int:
    records = state.structure.records[state.structure.index :]
    for length, record in enumerate(records):
        source = sources[0] + length
        if sources[length] != source or predict_record(state, source) != (record.header, record.values):
            return length
    return len(records)


@helper
def select_event(state: ScriptState, sources: Span[I32]) -> tuple[int, int, int]:
    """Return the next (event, rank, argument). Only RETURN uses the rank.

    `sources` holds the source that the aligner selected for the next record, and for each later one.
    """
    structure = state.structure
    source, record = sources[0], structure.records[structure.index]
    if source == NO_SOURCE:
        return INSERT, 0, 0
    if source != structure.cursor:
        return _select_move(structure, source)
    if (record.header ^ structure.records[source].header) & SHAPE_MASK:
        return CHANGE_SHAPE, 0, 0
    length = _count_predicted_records(state, sources)
    if length >= MIN_RUN_LENGTH:
        return RUN, 0, length - MIN_RUN_LENGTH
    header, values = predict_record(state, source)
    event = REGISTERS_DIFFER * (header != record.header)
    for slot in range(VALUE_COUNT):
        event |= (FIRST_VALUE_DIFFERS << slot) * (get_value(values, slot) != get_value(record.values, slot))
    return event, 0, 0
