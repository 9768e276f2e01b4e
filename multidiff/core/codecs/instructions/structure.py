"""The structure pass of an edit script, which codes the events, the cursor moves and the shape of each record.

A cursor points to an earlier record, the source. Each event either moves the cursor or appends records. An appended
record is predicted from the source, with its mispredicted fields coded explicitly, or is coded without a source.
"""

from typing import Annotated

from multidiff.core.codecs.instructions import context_ids
from multidiff.core.codecs.instructions.events import (
    CHANGE_SHAPE,
    INSERT,
    JUMP_TO_ANCESTORS,
    MIN_RUN_LENGTH,
    RETURN,
    RUN,
    SKIP,
    STEP,
    ScriptStep,
)
from multidiff.core.codecs.instructions.rans_coder import (
    RansCoder,
    code_integer,
    code_symbol,
    prefetch_row,
    select_context,
)
from multidiff.core.codecs.instructions.records import SHAPE_MASK, CodeState, InstructionRecord, Shape
from multidiff.core.language import Span, Struct, helper, inlined
from multidiff.core.language.primitives import copy, is_encoding, select
from multidiff.core.support.arena import Arena, allocate_struct
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, decode_zigzag

RECENT_CURSOR_COUNT = 8
# The prefix symbol of a shape ID determines whether one, two or four digits follow.
_FIRST_MEDIUM_PREFIX, _LONG_PREFIX = 8, 15
_SHORT_ID_COUNT, _MEDIUM_ID_COUNT = _FIRST_MEDIUM_PREFIX << 4, (_LONG_PREFIX - _FIRST_MEDIUM_PREFIX) << 8


class RecentCursor(Struct):
    """The cursor before a jump, and the index of the record that was being coded at that time."""

    cursor: int
    index: int


class StructureState(Struct):
    records: Span[InstructionRecord]
    inherited_count: int
    shapes: Span[Shape]
    index: int
    """The index of the next record."""
    cursor: int
    event_history: int
    """The events so far, four bits each, with the most recent lowest."""
    last_step: int
    recent_cursors: Annotated[Span[RecentCursor], RECENT_CURSOR_COUNT]


@helper
def create_structure_state(code: CodeState, arena: Arena) -> StructureState:
    state = allocate_struct(arena, StructureState)
    state.records, state.shapes = code.records, code.shapes
    state.inherited_count = state.index = code.inherited_count
    return state


@inlined
def has_source(state: StructureState) -> bool:
    return 0 <= state.cursor < state.index


@inlined
def get_region(state: StructureState) -> int:
    return int(state.cursor >= state.inherited_count)


@inlined
def get_recent_cursor(state: StructureState, rank: int) -> int:
    """Return recent cursor `rank >> 1`. For an odd `rank`, advance it by the number of records coded since its jump."""
    recent_cursor = state.recent_cursors[rank >> 1]
    return recent_cursor.cursor + (rank & 1) * (state.index - recent_cursor.index)


@inlined
def _get_source_shape(state: StructureState) -> int:
    return state.records[state.cursor].header & SHAPE_MASK if has_source(state) else 0


@inlined
def _get_previous_shape(state: StructureState) -> tuple[int, int]:
    """Return the shape ID and operation of the current block's last record, or zeros before its first."""
    if state.index == state.inherited_count:
        return 0, 0
    shape = state.records[state.index - 1].header & SHAPE_MASK
    return shape, state.shapes[shape].operation


@helper
def _code_cursor_move(coder: RansCoder, state: StructureState, event: int, rank: int, argument: int) -> int:
    """Code the operands of the cursor move `event`, and return the new cursor."""
    index, contexts = state.index, (0, state.event_history & 0xFFF, state.last_step)
    if event in (SKIP, STEP):
        state.last_step = (
            1 if event == SKIP else decode_zigzag(code_integer(coder, argument, context_ids.STEP_SIZE, contexts, 2))
        )
        return state.cursor + state.last_step
    recent_cursors, evicted = state.recent_cursors, RECENT_CURSOR_COUNT - 1
    if event == RETURN:
        rank = code_symbol(coder, rank, context_ids.RETURN_RANK, contexts)
        evicted = rank >> 1
        age = select_context(coder, index - recent_cursors[evicted].index)
        contexts = (get_region(state), rank, (age << 1) | (rank & 1))
        offset = decode_zigzag(code_integer(coder, argument, context_ids.RETURN_OFFSET, contexts, 2))
        target = get_recent_cursor(state, rank) + offset
    else:
        contexts = (0, bit_length(index), _get_previous_shape(state)[1])
        if event == JUMP_TO_ANCESTORS:
            target = code_integer(coder, argument, context_ids.ANCESTOR, contexts, 1)
        else:
            target = index - 1 - code_integer(coder, argument, context_ids.DISTANCE_BACK, contexts, 1)
    copy(recent_cursors[:evicted], recent_cursors[1:])
    recent_cursors[0].cursor, recent_cursors[0].index = state.cursor, index
    return target


@helper
def _code_shape(coder: RansCoder, state: StructureState, source_shape: int) -> int:
    """Code the next record's shape ID. Frequent shapes have low IDs. `source_shape` is -1 if there is no source."""
    shape = state.records[state.index].header & SHAPE_MASK if is_encoding() else 0
    previous_shape, previous_operation = _get_previous_shape(state)
    previous_instruction = select_context(coder, previous_shape, previous_operation)
    contexts = (previous_operation, source_shape, source_shape if source_shape >= 0 else ~previous_instruction)
    medium_offset = shape - _SHORT_ID_COUNT
    prefix = (
        shape >> 4
        if medium_offset < 0
        else _FIRST_MEDIUM_PREFIX + (medium_offset >> 8)
        if medium_offset < _MEDIUM_ID_COUNT
        else _LONG_PREFIX
    )
    prefix = code_symbol(coder, prefix, context_ids.SHAPE, contexts)
    if prefix < _FIRST_MEDIUM_PREFIX:
        digit_count, base = 1, prefix << 4
    elif prefix < _LONG_PREFIX:
        digit_count, base = 2, _SHORT_ID_COUNT + ((prefix - _FIRST_MEDIUM_PREFIX) << 8)
    else:
        digit_count, base = 4, 0
    decoded = 0
    for digit in range(digit_count - 1, -1, -1):
        context_id = context_ids.SHAPE + ((prefix + 1) << 8) + (digit << 14) + (decoded << 16)
        decoded = (decoded << 4) | code_symbol(coder, ((shape - base) >> (4 * digit)) & 15, context_id, contexts)
    require(base + decoded < len(state.shapes), "shape ID {} exceeds shape count {}", base + decoded, len(state.shapes))
    return base + decoded


@inlined
def _compute_event_contexts(
    coder: RansCoder, state: StructureState, source_shape: int, change_flags: int
) -> tuple[int, int, int]:
    recent_context = ((state.event_history & 0xFF) << 1) | get_region(state)
    roles_context = (state.shapes[source_shape].roles * 31) << 11
    roles_context += select_context(coder, (recent_context << 2) | change_flags, state.event_history & 15)
    return recent_context, roles_context, (source_shape << 6) | ((state.event_history & 15) << 2) | change_flags


@inlined
def prefetch_event_rows(coder: RansCoder, state: StructureState, change_flags: int) -> None:
    contexts = _compute_event_contexts(coder, state, _get_source_shape(state), change_flags)
    prefetch_row(coder, context_ids.EVENT, contexts[1], 1)
    prefetch_row(coder, context_ids.EVENT, contexts[2], 2)


@inlined
def code_event(
    coder: RansCoder, state: StructureState, selected: tuple[int, int, int], change_flags: int, step: ScriptStep
) -> None:
    """Code one event, store it in `step`, and when decoding, store the shape ID of each record that it appends.

    `selected` is the encoder's (event, rank, argument). `change_flags` is a context that depends on the later passes,
    so it is 0 in a three-pass script.
    """
    records, index, cursor, previous_events = state.records, state.index, state.cursor, state.event_history
    (event, rank, argument), shape, length = selected, _get_source_shape(state), 1
    event = code_symbol(coder, event, context_ids.EVENT, _compute_event_contexts(coder, state, shape, change_flags))
    state.event_history = (previous_events << 4) | event
    require(has_source(state) or event >= INSERT, "instruction {} has invalid source index {}", index, cursor)
    step.source, step.event, step.region = select(event == INSERT, index, cursor), event, get_region(state)
    if event >= SKIP:
        require(previous_events & 15 < SKIP, "instruction {} has two consecutive cursor moves", index)
        state.cursor, step.length = _code_cursor_move(coder, state, event, rank, argument), 0
        return
    if event == RUN:
        contexts = (0, previous_events & 0xFF, shape)
        length = MIN_RUN_LENGTH + code_integer(coder, argument, context_ids.RUN_LENGTH, contexts, 2)
        remaining = len(records) - index
        require(length <= remaining, "run length {} exceeds {} remaining instructions", length, remaining)
        for offset in range(0 if is_encoding() else length):
            records[index + offset].header = records[cursor + offset].header & SHAPE_MASK
    else:
        if event >= CHANGE_SHAPE:
            shape = _code_shape(coder, state, shape if event == CHANGE_SHAPE else -1)
        if not is_encoding():
            records[index].header = shape
    step.length, state.index, state.cursor = length, index + length, cursor + length * (event != INSERT)
