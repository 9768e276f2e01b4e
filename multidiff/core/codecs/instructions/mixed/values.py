"""Codes each value of a record as a match model's prediction, a recently used value, or a delta from a base."""

from multidiff.core.codecs.instructions.mixed.field_coder import (
    ABSENT,
    AGREEMENT,
    CANDIDATE,
    DENSE_CANDIDATE,
    FEATURE,
    VALUE,
    FieldCoder,
    add_context,
    begin_field,
    code_candidate,
    code_literal,
)
from multidiff.core.codecs.instructions.mixed.history import ShapeHistory, get_register_state
from multidiff.core.codecs.instructions.mixed.match_models import (
    MATCH_MODEL_COUNT,
    MatchModel,
    get_confidence,
    has_role,
)
from multidiff.core.codecs.instructions.mixed.state import (
    RECENT_VALUE_COUNT,
    MixedModelState,
    get_cached_value,
    set_cached_value,
)
from multidiff.core.codecs.instructions.records import (
    ADDRESS,
    BRANCH,
    FIRST_VALUE,
    PLAIN,
    SHAPE_MASK,
    WORD_BRANCH,
    get_register,
    get_role,
    get_value,
    hash_pair,
    is_relocatable,
)
from multidiff.core.language import helper, inlined
from multidiff.core.language.primitives import is_encoding
from multidiff.core.support.failures import require
from multidiff.core.support.sorting import move_value_to_front
from multidiff.core.support.words import bit_length, sign_extend

_AGREEMENT_BITS = 12
_BASE_ZERO, _BASE_MATCH, _BASE_LAST = range(3)
_LENGTH_BITS, _MAX_BIT_LENGTH = 6, 32
_ADDRESS_RANGE_BITS = 9
# These tags distinguish keys of the value cache that could otherwise collide.
_RANGE_CACHE_TAG, _NEXT_VALUE_CACHE_TAG = -3, -4


@inlined
def _compute_relocation_key(state: MixedModelState, model: MatchModel, kind: int, source_value: int) -> int:
    """Return the cache key for `source_value`. For a match in the current block, it is valid only for this `model`.

    A relocation that was observed in the ancestors remains valid for the whole block.
    """
    return hash_pair(hash_pair(source_value, kind), 0 if model.match < state.inherited_count else model.created_at)


@inlined
def _compute_range_key(source_value: int) -> int:
    return hash_pair(source_value >> _ADDRESS_RANGE_BITS, _RANGE_CACHE_TAG)


@helper
def predict_value(state: MixedModelState, model: MatchModel, slot: int, kind: int) -> tuple[int, int]:
    """Return the value in the record that `model` matches, and the value predicted from it, or ABSENT for both."""
    if not has_role(state, model.match, FIRST_VALUE + slot, kind):
        return ABSENT, ABSENT
    source_value = get_value(state.records[model.match].values, slot)
    if not is_relocatable(kind):
        return source_value, source_value
    delta = (
        get_cached_value(state, _compute_range_key(source_value), 0)
        if kind == ADDRESS and model.match < state.inherited_count
        else 0
    )
    return source_value, get_cached_value(
        state, _compute_relocation_key(state, model, kind, source_value), sign_extend(source_value + delta, 32)
    )


@helper
def update_value_prediction(
    state: MixedModelState, shape_history: ShapeHistory, header: int, slot: int, value: int
) -> None:
    kind = get_role(shape_history.roles, FIRST_VALUE + slot)
    for rank in range(MATCH_MODEL_COUNT - 1, -1, -1):
        model = state.match_models[rank]
        source_value, predicted = predict_value(state, model, slot, kind)
        model.value_hits = 2 * model.value_hits + (predicted == value)
        model.has_field_miss |= predicted != value
        if source_value != ABSENT and source_value != value:
            model.value_deltas[kind] = value - source_value
        if (
            source_value != ABSENT
            and predicted != value
            and is_relocatable(kind)
            and (not model.has_source_miss or not rank)
        ):
            set_cached_value(state, _compute_relocation_key(state, model, kind, source_value), value)
            if kind == ADDRESS and model.match < state.inherited_count and not rank:
                set_cached_value(state, _compute_range_key(source_value), value - source_value)
    recent = state.recent_values[kind]
    set_cached_value(state, hash_pair(hash_pair(recent[0], kind), _NEXT_VALUE_CACHE_TAG), value)
    move_value_to_front(recent, value)
    if kind in (BRANCH, WORD_BRANCH):
        move_value_to_front(state.recent_targets, state.index + value)
    elif not slot:
        base = get_register_state(state, get_role(shape_history.roles, 0), get_register(header, 0))
        base.value, base.stride = value, value - base.value


@helper
def _select_base(kind: int, actual: int, matched_value: int, last_value: int) -> int:
    """Select the base for a delta. Literals recur and the model learns them, so a delta must be clearly shorter."""
    literal_bits = bit_length(abs(actual)) - (8 if kind == PLAIN else 5)
    last_delta_bits = bit_length(abs(actual - last_value)) + (8 if kind in (BRANCH, WORD_BRANCH) else 0)
    match_delta_bits = bit_length(abs(actual - matched_value)) if matched_value != ABSENT else 64
    if literal_bits <= min(last_delta_bits, match_delta_bits):
        return _BASE_ZERO
    return _BASE_MATCH if match_delta_bits <= last_delta_bits else _BASE_LAST


@helper
def _code_value_delta(field_coder: FieldCoder, kind: int, actual: int, matched_value: int, last_value: int) -> int:
    """Code the base type, and then the delta's bit length, its sign, and its bits below the leading 1."""
    base_type = code_literal(
        field_coder, _select_base(kind, actual, matched_value, last_value) if is_encoding() else 0, 2, -1
    )
    base = matched_value if base_type == _BASE_MATCH else last_value if base_type == _BASE_LAST else 0
    delta, predicted_magnitude = sign_extend(actual - base, 32), abs(matched_value - base)
    length = code_literal(
        field_coder, bit_length(abs(delta)), _LENGTH_BITS, bit_length(predicted_magnitude), 1 + base_type
    )
    require(length <= _MAX_BIT_LENGTH, "value has {} bits, limit is {}", length, _MAX_BIT_LENGTH)
    if not length:
        return base
    salt = 8 * length + 2 * base_type
    is_negative = code_literal(field_coder, delta < 0, 1, matched_value < base, 8 * (_MAX_BIT_LENGTH + 1) + salt)
    top_bit = 1 << (length - 1)
    magnitude = top_bit | code_literal(
        field_coder, abs(delta) ^ top_bit, length - 1, predicted_magnitude ^ top_bit, salt + is_negative
    )
    return sign_extend(base - magnitude if is_negative else base + magnitude, 32)


@helper
def code_value(state: MixedModelState, shape_history: ShapeHistory, header: int, slot: int, actual: int) -> int:
    field_coder, best_model, second_model = state.field_coder, state.match_models[0], state.match_models[1]
    kind = get_role(shape_history.roles, FIRST_VALUE + slot)
    shape = header & SHAPE_MASK
    last_value = get_value(shape_history.values, slot)
    begin_field(field_coder, VALUE, kind * 8 + get_confidence(best_model))
    candidates, recent = field_coder.candidates, state.recent_values[kind]
    matched_value = ABSENT
    for rank in range(MATCH_MODEL_COUNT - 1, -1, -1):
        model = state.match_models[rank]
        source_value, candidates[rank] = predict_value(state, model, slot, kind)
        if source_value != ABSENT and rank < 2:
            candidates[5 + rank] = source_value + model.value_deltas[kind]
        matched_value = source_value if source_value != ABSENT else matched_value
    base = get_register_state(state, get_role(shape_history.roles, 0), get_register(header, 0))
    candidates[4], candidates[7] = matched_value, last_value
    if kind in (BRANCH, WORD_BRANCH):
        for rank, target in enumerate(state.recent_targets):
            candidates[8 + rank] = target - state.index
    else:
        candidates[8], candidates[9] = last_value + get_value(shape_history.strides, slot), base.value + base.stride
        candidates[10] = get_cached_value(state, hash_pair(hash_pair(recent[0], kind), _NEXT_VALUE_CACHE_TAG), ABSENT)
        candidates[11] = base.value
        for rank in range(RECENT_VALUE_COUNT):
            candidates[_AGREEMENT_BITS + rank] = recent[rank]
    operand, misses = shape * 2 + slot, best_model.has_source_miss + 2 * second_model.has_source_miss
    add_context(
        field_coder, AGREEMENT, operand, bit_length(best_model.run_length) * 4 + misses, best_model.value_hits & 7
    )
    add_context(field_coder, AGREEMENT, operand, state.ranks)
    add_context(field_coder, DENSE_CANDIDATE, kind)
    add_context(field_coder, DENSE_CANDIDATE, operand)
    add_context(field_coder, CANDIDATE, slot, header)
    add_context(field_coder, CANDIDATE, operand, matched_value)
    add_context(field_coder, CANDIDATE, operand, base.writer, base.value)
    add_context(field_coder, FEATURE, shape_history.operation, state.recent_operations & 0xFF)
    value = code_candidate(field_coder, actual, _AGREEMENT_BITS, last_value)
    if value == ABSENT:
        value = _code_value_delta(field_coder, kind, actual, matched_value, last_value)
    update_value_prediction(state, shape_history, header, slot, value)
    return value
