"""The value pass of an edit script.

A value is predicted from the source's by the deltas observed so far. A mispredicted one is coded as a candidate, a
recently used value, or a delta from a base.
"""

from typing import Annotated

from multidiff.core.codecs.instructions import context_ids
from multidiff.core.codecs.instructions.events import (
    ANCESTORS,
    FIRST_VALUE_DIFFERS,
    INSERT,
    JUMP_BACK,
    RUN,
    RUN_TAIL_LENGTH,
    ScriptStep,
)
from multidiff.core.codecs.instructions.rans_coder import RansCoder, code_integer, code_symbol, select_context
from multidiff.core.codecs.instructions.records import (
    ADDRESS,
    BRANCH,
    FIRST_VALUE,
    KIND_COUNT,
    PLAIN,
    SCHEDULE,
    SHAPE_MASK,
    VALUE_COUNT,
    CodeState,
    InstructionRecord,
    compute_strides,
    get_register,
    get_role,
    get_value,
    hash_pair,
    is_relocatable,
    pack_value,
)
from multidiff.core.codecs.instructions.schedules import ScheduleState, code_schedule, has_dependency
from multidiff.core.language import I32, Span, Struct, Table, Words, helper, inlined
from multidiff.core.language.primitives import copy, is_encoding, select
from multidiff.core.support.arena import Arena, allocate_struct, allocate_zeros
from multidiff.core.support.sorting import move_value_to_front
from multidiff.core.support.words import bit_length, decode_zigzag, encode_zigzag, hash_word, sign_extend

_PREDICTED, _SOURCE, _SOURCE_PLUS_DELTA, _LAST, _STRIDE, _FIRST_RECENT = range(6)
_DELTA_FROM_SOURCE, _DELTA_FROM_LAST, _LITERAL = 13, 14, 15
_RECENT_VALUE_COUNT = 8
_DELTA_TABLE_BITS = 13
_ADDRESS_RANGE_BITS = 9
_JUMP_HASH_FACTOR = 0x1F3D5B79


class ShapeValues(Struct):
    """A shape's roles and operation, and the values and coding modes of the last record with that shape."""

    roles: int
    values: int
    strides: int
    operation: I32
    modes: I32


class ValueDelta(Struct):
    key: I32
    delta: I32


class ValueState(Struct):
    recent_values: Annotated[Table[I32], KIND_COUNT, _RECENT_VALUE_COUNT]
    candidates: Annotated[Span[I32], _DELTA_FROM_SOURCE]
    """Indexed by mode."""
    records: Span[InstructionRecord]
    shapes: Span[ShapeValues]
    index: int
    """The index of the next record."""
    jump_count: int
    """The number of JUMP_BACK events. It salts the keys of `delta_table`, so each jump invalidates the current block's
    deltas.
    """
    modes: int
    """The coding modes of the current record's values so far, four bits each."""
    previous_modes: int
    previous_header: int
    previous_operation: int
    schedule: ScheduleState
    value_deltas: Annotated[Words, KIND_COUNT]
    delta_table: Annotated[Span[ValueDelta], 1 << _DELTA_TABLE_BITS]
    """This table and the next store deltas, so that zeros predict no change."""
    range_deltas: Annotated[Span[I32], 1 << _DELTA_TABLE_BITS]


@helper
def create_value_state(code: CodeState, arena: Arena) -> ValueState:
    state = allocate_struct(arena, ValueState)
    state.records, state.index = code.records, code.inherited_count
    state.shapes = allocate_zeros(arena, ShapeValues, len(code.shapes))
    for shape_id, shape in enumerate(code.shapes):
        state.shapes[shape_id].roles, state.shapes[shape_id].operation = shape.roles, shape.operation
    return state


@inlined
def _compute_delta_key(state: ValueState, region: int, value: int) -> int:
    return sign_extend(value + region * state.jump_count * _JUMP_HASH_FACTOR, 32)


@inlined
def _predict_value(state: ValueState, region: int, kind: int, source: int) -> int:
    """Predict a value from `source`. The code is branchless, because branches on `kind` would often be mispredicted."""
    key = _compute_delta_key(state, region, source)
    # A table that does not apply is read at index 0, which stays in the L1 cache.
    entry = state.delta_table[hash_word(key + 1, _DELTA_TABLE_BITS) & -is_relocatable(kind)]
    is_known = (entry.key == key) & is_relocatable(kind)
    uses_range_delta = (kind == ADDRESS) & (region == ANCESTORS)
    range_delta = state.range_deltas[hash_word(source >> _ADDRESS_RANGE_BITS, _DELTA_TABLE_BITS) & -uses_range_delta]
    return sign_extend(source + select(is_known, entry.delta, select(uses_range_delta, range_delta, 0)), 32)


@inlined
def predict_values(state: ValueState, region: int, source: int) -> int:
    """Return the values predicted from those of record `source`. Value 1 is copied unchanged."""
    record = state.records[source]
    kind = get_role(state.shapes[record.header & SHAPE_MASK].roles, FIRST_VALUE)
    first_value = _predict_value(state, region, kind, get_value(record.values, 0))
    return pack_value(first_value, 0) | pack_value(get_value(record.values, 1), 1)


@inlined
def _update_deltas(state: ValueState, region: int, kind: int, value: int, source: int) -> None:
    state.value_deltas[kind] = select(value != source, value - source, state.value_deltas[kind])
    if is_relocatable(kind):
        key = _compute_delta_key(state, region, source)
        entry = state.delta_table[hash_word(key + 1, _DELTA_TABLE_BITS)]
        entry.key, entry.delta = key, value - source
    if kind == ADDRESS and region == ANCESTORS:
        state.range_deltas[hash_word(source >> _ADDRESS_RANGE_BITS, _DELTA_TABLE_BITS)] = value - source


@inlined
def _list_candidates(
    state: ValueState, shape_state: ShapeValues, slot: int, kind: int, source: int, predicted: int
) -> None:
    candidates, last_value = state.candidates, get_value(shape_state.values, slot)
    candidates[_PREDICTED], candidates[_SOURCE] = predicted, source
    candidates[_SOURCE_PLUS_DELTA] = source + state.value_deltas[kind]
    candidates[_LAST], candidates[_STRIDE] = last_value, last_value + get_value(shape_state.strides, slot)
    copy(state.recent_values[kind], candidates[_FIRST_RECENT:])


@helper
def _select_mode(state: ValueState, kind: int, value: int, has_source: bool) -> int:
    for mode in range(_PREDICTED if has_source else _LAST, _DELTA_FROM_SOURCE):
        if state.candidates[mode] == value:
            return mode
    source, last_value = state.candidates[_SOURCE], state.candidates[_LAST]
    # Literals recur, so the model learns them. A delta is selected only if it is clearly shorter.
    literal_bits = bit_length(encode_zigzag(value)) - (5 if kind == PLAIN else 2)
    last_delta_bits = bit_length(encode_zigzag(value - last_value)) + (8 if kind >= BRANCH else 0)
    source_delta_bits = bit_length(encode_zigzag(value - source)) if has_source else 64
    if literal_bits <= min(last_delta_bits, source_delta_bits):
        return _LITERAL
    return _DELTA_FROM_SOURCE if source_delta_bits <= last_delta_bits else _DELTA_FROM_LAST


@helper
def _code_value(
    coder: RansCoder, state: ValueState, step: ScriptStep, slot: int, value: int, source: int, has_source: bool
) -> int:
    header, event = state.records[state.index].header, step.event
    shape = header & SHAPE_MASK
    shape_state = state.shapes[shape]
    kind = get_role(shape_state.roles, FIRST_VALUE + slot)
    predicted = _predict_value(state, step.region, kind, source)
    _list_candidates(state, shape_state, slot, kind, source, predicted)
    mode = _select_mode(state, kind, value, has_source) if is_encoding() else 0
    last_value, mode_shift = get_value(shape_state.values, slot), 4 * slot
    previous_mode = (state.previous_modes >> mode_shift) & 15
    similarity = (predicted == source) + 2 * (source == last_value) + 4 * (event > RUN)
    mode_context = hash_pair((shape_state.modes >> mode_shift) & 15, previous_mode + 16 * event)
    contexts = (hash_pair(kind, similarity), hash_pair(kind, mode_context), hash_pair(shape, event))
    mode = code_symbol(coder, mode, context_ids.VALUE + slot + 2 * has_source, contexts)
    if mode < _DELTA_FROM_SOURCE:
        value = state.candidates[mode]
    else:
        base = source if mode == _DELTA_FROM_SOURCE else last_value if mode == _DELTA_FROM_LAST else 0
        contexts = (hash_pair(shape, select_context(coder, get_register(header, 0))), kind, shape)
        coded_delta = code_integer(
            coder, encode_zigzag(sign_extend(value - base, 32)), context_ids.VALUE_DELTA + mode, contexts, 4
        )
        value = sign_extend(base + decode_zigzag(coded_delta), 32)
    state.modes |= mode << mode_shift
    if mode != _PREDICTED:
        move_value_to_front(state.recent_values[kind], value)
        if has_source:
            _update_deltas(state, step.region, kind, value, source)
    return value


@inlined
def _code_schedule_value(
    coder: RansCoder, state: ValueState, step: ScriptStep, value: int, source: int, register_modes: int
) -> int:
    header, previous_operation = state.records[state.index].header, state.previous_operation
    previous_instruction = select_context(coder, state.previous_header & SHAPE_MASK, previous_operation)
    register_context = select_context(coder, register_modes, has_dependency(state.previous_header, header))
    contexts = (
        previous_operation,
        hash_pair(hash_pair(previous_operation, state.shapes[header & SHAPE_MASK].operation), register_context),
        hash_pair(previous_instruction, source),
    )
    return code_schedule(coder, state.schedule, value, source, contexts, previous_instruction, step.event > RUN)


@inlined
def _code_values(coder: RansCoder, state: ValueState, step: ScriptStep, register_modes: int) -> int:
    """Code the mispredicted values of the next record, and return both of its values."""
    record, source, event = state.records[state.index], state.records[step.source], step.event
    roles, source_roles = state.shapes[record.header & SHAPE_MASK].roles, state.shapes[source.header & SHAPE_MASK].roles
    predicted, values = predict_values(state, step.region, step.source), 0
    for slot in range(VALUE_COUNT):
        kind, value = get_role(roles, FIRST_VALUE + slot), get_value(predicted, slot)
        if (kind != 0) & ((event > RUN) | (event & (FIRST_VALUE_DIFFERS << slot) != 0)):
            is_aligned = (kind == get_role(source_roles, FIRST_VALUE + slot)) & (event != INSERT)
            actual = get_value(record.values, slot) if is_encoding() else 0
            source_value = get_value(source.values, slot)
            if kind == SCHEDULE:
                source_value = select(is_aligned, source_value, -1)
                value = _code_schedule_value(coder, state, step, actual, source_value, register_modes)
            else:
                value = _code_value(coder, state, step, slot, actual, source_value * is_aligned, is_aligned)
        values |= pack_value(value, slot) * (kind != 0)
    return values


@inlined
def _observe_values(state: ValueState, record: InstructionRecord) -> None:
    shape_state = state.shapes[record.header & SHAPE_MASK]
    shape_state.strides = compute_strides(shape_state.values, record.values)
    shape_state.values, shape_state.modes = record.values, state.modes
    state.previous_header, state.previous_operation = record.header, shape_state.operation
    state.previous_modes, state.modes = state.modes, 0


@inlined
def code_step_values(coder: RansCoder, state: ValueState, step: ScriptStep, register_modes: int = 0) -> None:
    """Code or predict the values of the records that `step` appends. Their headers must already be stored.

    `register_modes` is a context of the single-pass script only.
    """
    records, event = state.records[state.index :][: step.length], step.event
    if not records:
        state.jump_count += event == JUMP_BACK
    elif event == RUN:
        for offset, record in enumerate(records):
            record.values = predict_values(state, step.region, step.source + offset)
        for record in records[len(records) - RUN_TAIL_LENGTH :]:
            _observe_values(state, record)
    else:
        if event < FIRST_VALUE_DIFFERS:
            records[0].values = predict_values(state, step.region, step.source)
        else:
            records[0].values = _code_values(coder, state, step, register_modes)
        _observe_values(state, records[0])
    state.index += len(records)
