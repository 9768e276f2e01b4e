"""Codes a record's operation, and then its shape among the variants of that operation."""

from multidiff.core.codecs.instructions.mixed.field_coder import (
    ABSENT,
    AGREEMENT,
    CANDIDATE,
    DENSE_CANDIDATE,
    FEATURE,
    MAX_CANDIDATES,
    OPERATION,
    SHAPE,
    add_context,
    begin_field,
    code_candidate,
    code_decision,
    code_literal,
    get_candidate_mask,
    get_next_candidate,
)
from multidiff.core.codecs.instructions.mixed.history import KEY_PADDING, get_register_state
from multidiff.core.codecs.instructions.mixed.match_models import (
    NO_MATCH,
    get_confidence,
    get_operation_distance,
    get_skipped_operation,
    match_operation,
    match_shape,
    predict_operation,
)
from multidiff.core.codecs.instructions.mixed.state import (
    MixedModelState,
    get_cached_value,
    get_joint_confidence,
    set_cached_value,
)
from multidiff.core.codecs.instructions.records import SHAPE_MASK, hash_pair
from multidiff.core.language import helper, inlined
from multidiff.core.language.primitives import is_below
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, extract_low_bits

_OPERATION_AGREEMENT_BITS, _SHAPE_AGREEMENT_BITS = 11, 8
_OPERATIONS_CACHE_TAG, _SHAPES_CACHE_TAG = -1, -2


@helper
def _code_operation_candidate(state: MixedModelState, actual: int) -> int:
    field_coder, best_model, second_model = state.field_coder, state.match_models[0], state.match_models[1]
    remaining_ranks = get_candidate_mask(field_coder)
    while remaining_ranks:
        rank, candidate, agreement_mask = get_next_candidate(field_coder, remaining_ranks)
        feature = get_operation_distance(state, best_model, candidate) * 16 + get_operation_distance(
            state, second_model, candidate
        )
        keys = (
            extract_low_bits(agreement_mask, _OPERATION_AGREEMENT_BITS) * MAX_CANDIDATES + rank,
            candidate,
            feature * 2 + (rank == 0),
            0,
            0,
        )
        if code_decision(field_coder, candidate == actual, rank, keys):
            return candidate
        remaining_ranks &= ~agreement_mask
    return ABSENT


@helper
def _code_operation(state: MixedModelState, actual: int) -> int:
    field_coder, best_model, second_model = state.field_coder, state.match_models[0], state.match_models[1]
    operations, shapes = state.recent_operations, state.recent_shapes
    previous_operation = state.operations[state.shape_histories[shapes & SHAPE_MASK].operation]
    operations_key = hash_pair(operations & 0xFFFFFF, _OPERATIONS_CACHE_TAG)
    shapes_key = hash_pair(shapes & 0xFFFFFFFF, _SHAPES_CACHE_TAG)
    begin_field(field_coder, OPERATION, get_joint_confidence(state))
    candidates = field_coder.candidates
    for rank, model in enumerate(state.match_models):
        candidates[rank] = predict_operation(state, model, 0)
    candidates[4], candidates[5] = get_skipped_operation(state, best_model), predict_operation(state, best_model, 1)
    candidates[6] = get_cached_value(state, operations_key, ABSENT)
    candidates[7] = get_cached_value(state, shapes_key, ABSENT)
    candidates[8], candidates[9] = get_skipped_operation(state, second_model), predict_operation(state, second_model, 1)
    candidates[10], candidates[11] = predict_operation(state, best_model, 2), previous_operation.next_id
    add_context(field_coder, AGREEMENT, bit_length(best_model.run_length), candidates[0], get_confidence(best_model))
    add_context(
        field_coder,
        FEATURE,
        best_model.operation_hits & 7,
        get_confidence(best_model),
        best_model.cursor < state.inherited_count,
    )
    add_context(field_coder, DENSE_CANDIDATE, 0)
    add_context(field_coder, DENSE_CANDIDATE, shapes & SHAPE_MASK)
    add_context(field_coder, CANDIDATE, operations & 0xFFFFFFFF)
    add_context(field_coder, CANDIDATE, candidates[0], candidates[1])
    add_context(field_coder, CANDIDATE, _get_unread_writers(state))
    add_context(field_coder, CANDIDATE, state.record_keys[KEY_PADDING + state.index - 1])
    operation = _code_operation_candidate(state, actual)
    if operation == ABSENT:
        operation = code_literal(field_coder, actual, bit_length(len(state.operations) - 1), candidates[0])
    operation_count = len(state.operations)
    require(is_below(operation, operation_count), "operation {} exceeds operation count {}", operation, operation_count)
    previous_operation.next_id = operation
    set_cached_value(state, operations_key, operation)
    set_cached_value(state, shapes_key, operation)
    return operation


@inlined
def _get_unread_writers(state: MixedModelState) -> int:
    """Pack the operations that wrote the three most recent unread registers of bank 1."""
    writers = 0
    for rank in range(3):
        writers = (writers << 16) | get_register_state(state, 1, state.unread_registers[1, rank]).writer
    return writers


@helper
def _code_variant(state: MixedModelState, operation_index: int, actual: int) -> int:
    field_coder, best_model, operation = state.field_coder, state.match_models[0], state.operations[operation_index]
    begin_field(field_coder, SHAPE, get_joint_confidence(state))
    candidates, shapes = field_coder.candidates, state.recent_shapes
    for rank, model in enumerate(state.match_models):
        if model.match != NO_MATCH:
            candidates[rank + 1] = state.shape_keys[KEY_PADDING + model.match]
    matched_shape = candidates[1]
    if matched_shape != ABSENT:
        candidates[0] = (
            state.shape_histories[matched_shape].replacement
            if best_model.match < state.inherited_count
            else matched_shape
        )
    candidates[5], candidates[6] = operation.recent_variants[0], operation.recent_variants[1]
    candidates[7] = state.shape_histories[shapes & SHAPE_MASK].next_id
    if state.shape_histories[candidates[7]].operation != operation_index:
        candidates[7] = ABSENT
    add_context(
        field_coder, AGREEMENT, matched_shape, get_confidence(best_model), best_model.match == best_model.cursor
    )
    add_context(field_coder, AGREEMENT, get_joint_confidence(state), best_model.match == best_model.cursor)
    add_context(field_coder, DENSE_CANDIDATE, operation_index)
    add_context(field_coder, CANDIDATE, operation_index, shapes & SHAPE_MASK)
    add_context(field_coder, CANDIDATE, operation_index, matched_shape, best_model.match < state.inherited_count)
    add_context(field_coder, CANDIDATE, operation_index, candidates[5], candidates[6])
    add_context(field_coder, CANDIDATE, operation_index, _get_unread_writers(state) >> 16)
    shape = code_candidate(field_coder, actual, _SHAPE_AGREEMENT_BITS, 0)
    if shape == ABSENT:
        predicted = state.shape_histories[matched_shape].variant if matched_shape != ABSENT else -1
        variant = code_literal(
            field_coder, state.shape_histories[actual].variant, bit_length(len(operation.variants) - 1), predicted
        )
        variant_count = len(operation.variants)
        require(variant < variant_count, "shape variant {} exceeds variant count {}", variant, variant_count)
        shape = operation.variants[variant]
    state.shape_histories[shapes & SHAPE_MASK].next_id = shape
    return shape


@inlined
def code_shape(state: MixedModelState, actual: int) -> int:
    operation_index = _code_operation(state, state.shape_histories[actual].operation)
    match_operation(state, operation_index)
    variants, best_model = state.operations[operation_index].variants, state.match_models[0]
    shape = variants[0] if len(variants) == 1 else _code_variant(state, operation_index, actual)
    match_shape(state, shape)
    if best_model.match != NO_MATCH and best_model.match < state.inherited_count:
        state.shape_histories[state.shape_keys[KEY_PADDING + best_model.match]].replacement = shape
    return shape
