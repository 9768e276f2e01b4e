"""Codes a block's records, field by field, with the context-mixing model."""

from multidiff.core.codecs.instructions.mixed.field_coder import (
    AGREEMENT,
    CANDIDATE,
    WHOLE_RECORD,
    add_context,
    begin_field,
    code_decision,
    start_field_coder,
)
from multidiff.core.codecs.instructions.mixed.history import (
    KEY_PADDING,
    add_ancestors_to_history,
    add_record_to_history,
    start_history,
)
from multidiff.core.codecs.instructions.mixed.match_models import (
    LONG_RUN_LENGTH,
    MATCH_MODEL_COUNT,
    NO_MATCH,
    MatchModel,
    match_operation,
    predict_register,
    refresh_match_models,
    update_match_models,
)
from multidiff.core.codecs.instructions.mixed.registers import code_registers, update_register_state
from multidiff.core.codecs.instructions.mixed.schedules import code_schedule, simulate_schedule
from multidiff.core.codecs.instructions.mixed.shapes import code_shape
from multidiff.core.codecs.instructions.mixed.state import MixedModelState, get_joint_confidence
from multidiff.core.codecs.instructions.mixed.values import code_value, predict_value
from multidiff.core.codecs.instructions.records import (
    FIRST_VALUE,
    SCHEDULE,
    SHAPE_MASK,
    VALUE_COUNT,
    CodeState,
    InstructionRecord,
    get_register,
    get_register_mask,
    get_role,
    get_value,
    is_relocatable,
    pack_register,
    pack_value,
    pop_field,
)
from multidiff.core.codecs.mixing.arithmetic import finish_bit_coder, has_overrun
from multidiff.core.language import Bytes, helper, inlined
from multidiff.core.language.primitives import is_encoding
from multidiff.core.support.arena import Arena, allocate_struct
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length


@helper
def _create_state(code: CodeState, data: Bytes, arena: Arena) -> MixedModelState:
    state = allocate_struct(arena, MixedModelState)
    start_history(state, code, arena)
    start_field_coder(state.field_coder, code.model, code.model_bits, data)
    for rank in range(MATCH_MODEL_COUNT):
        state.match_models[rank] = allocate_struct(arena, MatchModel)
    add_ancestors_to_history(state)
    return state


@helper
def _predict_record(state: MixedModelState, model: MatchModel) -> tuple[int, int]:
    """Return the (header, values) that `model` predicts from the record at its cursor."""
    source = state.records[model.cursor]
    header, values = source.header & SHAPE_MASK, source.values
    roles, model.match = state.shape_histories[header].roles, model.cursor
    remaining_fields = get_register_mask(roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        header |= pack_register(
            predict_register(state, model, model.cursor, header, field, get_role(roles, field))[0], field
        )
    if is_relocatable(get_role(roles, FIRST_VALUE)):
        first_value = predict_value(state, model, 0, get_role(roles, FIRST_VALUE))[1]
        values = pack_value(first_value, 0) | pack_value(get_value(values, 1), 1)
    return header, values


@helper
def _code_predicted_record(state: MixedModelState, record: InstructionRecord) -> bool:
    """After a long run, code one decision for whether the best model predicts all of `record`, and return it."""
    field_coder, best_model, second_model = state.field_coder, state.match_models[0], state.match_models[1]
    if best_model.cursor >= state.index:
        return False
    header, values = _predict_record(state, best_model)
    shape = header & SHAPE_MASK
    models_agree = (
        state.record_keys[KEY_PADDING + second_model.cursor] == state.record_keys[KEY_PADDING + best_model.cursor]
    )
    begin_field(field_coder, WHOLE_RECORD, get_joint_confidence(state))
    add_context(
        field_coder,
        AGREEMENT,
        shape,
        bit_length(best_model.run_length) >> 1,
        values == state.records[best_model.cursor].values,
    )
    add_context(
        field_coder,
        AGREEMENT,
        bit_length(best_model.run_length),
        bit_length(second_model.run_length),
        best_model.cursor < state.inherited_count,
    )
    add_context(field_coder, CANDIDATE, header, values)
    add_context(field_coder, CANDIDATE, shape, state.recent_shapes)
    is_match = is_encoding() and record.header == header and record.values == values
    if not code_decision(field_coder, is_match, 0, (int(models_agree), 0, 0, 0, 0)):
        return False
    record.header, record.values, shape_history = header, values, state.shape_histories[shape]
    match_operation(state, shape_history.operation)
    for model in state.match_models[1:]:
        model.has_source_miss = model.has_field_miss = (
            model.match == NO_MATCH or state.records[model.match].header != header
        )
    remaining_fields = get_register_mask(shape_history.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        update_register_state(state, shape_history, field, get_register(header, field))
    if get_role(shape_history.roles, FIRST_VALUE + 1) == SCHEDULE:
        simulate_schedule(state, get_value(values, 1))
    return True


@inlined
def _code_record(state: MixedModelState, record: InstructionRecord) -> None:
    actual_header, actual_values = (record.header, record.values) if is_encoding() else (0, 0)
    shape = code_shape(state, actual_header & SHAPE_MASK)
    shape_history, header, values = state.shape_histories[shape], code_registers(state, shape, actual_header), 0
    for slot in range(VALUE_COUNT):
        kind, actual = get_role(shape_history.roles, FIRST_VALUE + slot), get_value(actual_values, slot)
        if kind:
            value = (
                code_schedule(state, header, actual)
                if kind == SCHEDULE
                else code_value(state, shape_history, header, slot, actual)
            )
            values |= pack_value(value, slot)
    record.header, record.values = header, values


@inlined
def code_mixed_records(code: CodeState, data: Bytes, scratch: Arena) -> int:
    """Encode the current block's records into `data`, or decode them from it. Return the coded size."""
    state = _create_state(code, data, scratch)
    for record in code.records[code.inherited_count :]:
        if state.match_models[0].run_length < LONG_RUN_LENGTH or not _code_predicted_record(state, record):
            refresh_match_models(state)
            _code_record(state, record)
        require(not has_overrun(state.field_coder), "mixed instructions are truncated at record {}", state.index)
        update_match_models(state, record)
        add_record_to_history(state)
    return finish_bit_coder(state.field_coder)
