"""Match models: cursors that track earlier records similar to the current ones, and tolerate local reordering.

The stream does not describe them. The encoder and the decoder both find them by hash, score them by their prediction
accuracy, and retain the best three.
"""

from typing import Annotated, TypeAlias

from multidiff.core.codecs.instructions.mixed.field_coder import ABSENT
from multidiff.core.codecs.instructions.mixed.history import (
    KEY_PADDING,
    RecordHistory,
    ShapeHistory,
    estimate_operand_width,
)
from multidiff.core.codecs.instructions.records import (
    BANK_COUNT,
    KIND_COUNT,
    SHAPE_MASK,
    InstructionRecord,
    get_register,
    get_register_mask,
    get_role,
    pop_field,
)
from multidiff.core.language import I32, U8, U16, Ref, Span, Struct, Vector, Words, helper, inlined
from multidiff.core.language.primitives import (
    address_of,
    bit_mask,
    is_below,
    load,
    select,
    struct_at,
    sum_of_lanes,
    vector,
)
from multidiff.core.support.words import bit_length, count_trailing_zeros, extract_low_bits

MATCH_MODEL_COUNT = 3
NO_MATCH = -1
_WINDOW_SIZE, _LOOKBEHIND = 32, 8
_Keys: TypeAlias = Annotated[Vector, U16, _WINDOW_SIZE]
_LOOKBEHIND_MASK = (1 << _LOOKBEHIND) - 1
_CURSOR_BIT = 1 << _LOOKBEHIND
_SEARCH_RANGE = 128

# The gains that a record can add to a model's score. Each record also decays the score by one eighth.
_IN_WINDOW_GAIN, _IN_ORDER_GAIN, _SAME_OPERANDS_GAIN, _SAME_DATAFLOW_GAIN, _IDENTICAL_GAIN = 2, 2, 2, 1, 3
_DECAY_BITS, _SCORE_UNIT = 3, 256
_MAX_SCORE = (
    _IN_WINDOW_GAIN + _IN_ORDER_GAIN + _SAME_OPERANDS_GAIN + _SAME_DATAFLOW_GAIN + _IDENTICAL_GAIN
) * _SCORE_UNIT << _DECAY_BITS
# The score advantage that is required to move a model's cursor, to rank above a model, and to replace a model.
_MOVE_MARGIN, _SORT_MARGIN, _REPLACE_MARGIN = 1000, 300, 500
_SCORE_TO_REPLACE_ANCHOR = 10000
_INITIAL_HIT_HISTORY = 0b101
_MAX_CONFIDENCE = 7
LONG_RUN_LENGTH = 8
_SHAPE_LOOKAHEAD, _MAX_REMATCH_ATTEMPTS, _MAX_UNCONFIRMED_STEP = 5, 3, 1
_AGE_WEIGHTS = tuple(_SCORE_UNIT * 7**age // 8**age for age in range(_WINDOW_SIZE - 1, -1, -1))

UNCHANGED, STALE, LINKED, RENAMED = range(1, 5)
"""The methods of predicting a register. 0 means that there is no prediction.

UNCHANGED copies the source register. STALE applies an older renaming. LINKED applies the delta of the register that was
accessed at the same distance. RENAMED applies the renaming observed at the source register's previous access.
"""


class Renaming(Struct):
    source: I32
    index: I32
    """`source` and `index` are the matched record and the current record when the renaming was observed."""
    delta: U8


class MatchModel(Struct):
    cursor: int
    """The index of the record that is expected to match next."""
    matched_mask: int
    """One bit for each record in the window that has already been matched."""
    candidate_mask: int
    """One bit for each unmatched record in the window that has the current operation."""
    match: int
    last_match: int
    previous_match: int
    score: int
    created_at: int
    run_length: int
    """The number of consecutive records that the model predicted completely."""
    operation_hits: int
    register_hits: int
    value_hits: int
    """The three `_hits` fields are bit histories of correct predictions, with the most recent in bit 0."""
    has_source_miss: bool
    """Whether the model mispredicted a source register of the current record."""
    has_field_miss: bool
    """Whether the model mispredicted any field of the current record."""
    register_deltas: Annotated[Words, BANK_COUNT]
    value_deltas: Annotated[Words, KIND_COUNT]
    barriers: Annotated[Span[U8], 64]
    renamings: Annotated[Span[Renaming], BANK_COUNT * 256]


class MatchSet(RecordHistory):
    match_models: Annotated[Span[Ref[MatchModel]], MATCH_MODEL_COUNT]
    """The models in rank order, best first."""


@inlined
def _compare_window(keys: Span[U16], cursor: int, key: int) -> int:
    return bit_mask(load(_Keys, keys, KEY_PADDING + cursor - _LOOKBEHIND) == key)


@inlined
def _get_unmatched_mask(match_set: MatchSet, model: MatchModel) -> int:
    """Return the mask of records in the window of `model` that exist and have not been matched."""
    window_start = model.cursor - _LOOKBEHIND
    return extract_low_bits(~model.matched_mask, min(match_set.index - window_start, _WINDOW_SIZE)) & (
        -1 << max(-window_start, 0)
    )


@inlined
def _select_match(model: MatchModel, candidate_mask: int) -> int:
    """Return the index of the most likely record in `candidate_mask`, or NO_MATCH.

    The order of preference is the record at the cursor, the record after the last match, the nearest skipped record,
    and the nearest record after the cursor.
    """
    if not candidate_mask:
        return NO_MATCH
    window_start = model.cursor - _LOOKBEHIND
    continuation = model.last_match + 1 - window_start
    if candidate_mask & _CURSOR_BIT:
        return model.cursor
    if is_below(continuation, _WINDOW_SIZE) and (candidate_mask >> continuation) & 1:
        return window_start + continuation
    lookbehind_mask = candidate_mask & _LOOKBEHIND_MASK
    return window_start + (bit_length(lookbehind_mask) - 1 if lookbehind_mask else count_trailing_zeros(candidate_mask))


@inlined
def predict_operation(match_set: MatchSet, model: MatchModel, offset: int) -> int:
    source = model.cursor + offset
    return match_set.operation_keys[KEY_PADDING + source] if source < match_set.index else ABSENT


@inlined
def get_skipped_operation(match_set: MatchSet, model: MatchModel) -> int:
    lookbehind_mask = _get_unmatched_mask(match_set, model) & _LOOKBEHIND_MASK
    return (
        match_set.operation_keys[KEY_PADDING + model.cursor - _LOOKBEHIND + bit_length(lookbehind_mask) - 1]
        if lookbehind_mask
        else ABSENT
    )


@inlined
def get_operation_distance(match_set: MatchSet, model: MatchModel, operation: int) -> int:
    """Return the quantized position of an unmatched record with `operation` in the window, or 0 if there is none."""
    source = _select_match(
        model,
        _compare_window(match_set.operation_keys, model.cursor, operation) & _get_unmatched_mask(match_set, model),
    )
    if source == NO_MATCH:
        return 0
    return 1 + (source == model.cursor - 1) if source < model.cursor else 3 + bit_length(source - model.cursor)


@helper
def match_operation(match_set: MatchSet, operation: int) -> None:
    for model in match_set.match_models:
        model.candidate_mask = _compare_window(match_set.operation_keys, model.cursor, operation) & _get_unmatched_mask(
            match_set, model
        )
        model.match = _select_match(model, model.candidate_mask)
        model.has_source_miss = False
        model.has_field_miss = False


@helper
def match_shape(match_set: MatchSet, shape: int) -> None:
    for model in match_set.match_models:
        if (
            model.candidate_mask & (model.candidate_mask - 1)
            and match_set.shape_histories[match_set.shape_keys[KEY_PADDING + model.match]].replacement != shape
        ):
            same_shape_mask = (
                model.candidate_mask
                & _compare_window(match_set.shape_keys, model.cursor, shape)
                & ((_CURSOR_BIT << _SHAPE_LOOKAHEAD) - 1)
            )
            model.match = _select_match(model, same_shape_mask) if same_shape_mask else model.match


@inlined
def has_role(match_set: MatchSet, source: int, field: int, role: int) -> bool:
    return (
        source != NO_MATCH
        and get_role(match_set.shape_histories[match_set.shape_keys[KEY_PADDING + source]].roles, field) == role
    )


@helper
def predict_register(
    match_set: MatchSet, model: MatchModel, source: int, header: int, field: int, bank: int
) -> tuple[int, int]:
    """Return the register predicted from `field` of record `source`, and the prediction method.

    `header` holds the fields of the current record that have been coded so far.
    """
    if not has_role(match_set, source, field, bank):
        return ABSENT, 0
    source_register = get_register(match_set.records[source].header, field)
    link = match_set.links[source].previous_accesses[field] - 1
    renaming, distance, linked_field = model.renamings[(bank << 8) | source_register], link >> 3, link & 7
    is_current = renaming.index >= model.created_at
    if is_current and renaming.source == source - distance:
        return (source_register + renaming.delta) & 0xFF, RENAMED
    linked_index, source_linked_index = match_set.index - distance, source - distance
    if link >= 0 and (
        not distance
        or match_set.operation_keys[KEY_PADDING + linked_index]
        == match_set.operation_keys[KEY_PADDING + source_linked_index]
    ):
        linked_header = match_set.records[linked_index].header if distance else header
        delta = get_register(linked_header, linked_field) - get_register(
            match_set.records[source_linked_index].header, linked_field
        )
        if not is_current or renaming.source < source_linked_index:
            return (source_register + delta) & 0xFF, LINKED
    return ((source_register + renaming.delta) & 0xFF, STALE) if is_current else (source_register, UNCHANGED)


@helper
def rematch_by_register(match_set: MatchSet, model: MatchModel, header: int, field: int, bank: int) -> None:
    """After a register miss, switch `model.match` to a nearby record that predicts the register correctly, if any."""
    candidate_mask = model.candidate_mask
    for _ in range(_MAX_REMATCH_ATTEMPTS):
        candidate_mask &= ~(1 << (model.match - model.cursor + _LOOKBEHIND))
        source = _select_match(model, candidate_mask)
        if source == NO_MATCH:
            break
        predicted, method = predict_register(match_set, model, source, header, field, bank)
        if predicted == get_register(header, field) and method >= LINKED:
            model.match, model.has_source_miss = source, False
            break
        candidate_mask &= ~(1 << (source - model.cursor + _LOOKBEHIND))


@inlined
def _update_renamings(match_set: MatchSet, model: MatchModel, shape_history: ShapeHistory, header: int) -> None:
    source_header = match_set.records[model.match].header
    source_roles = match_set.shape_histories[source_header & SHAPE_MASK].roles
    remaining_fields = get_register_mask(shape_history.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        bank, source_register = get_role(shape_history.roles, field), get_register(source_header, field)
        if get_role(source_roles, field) == bank:
            delta = model.register_deltas[bank] = get_register(header, field) - source_register
            for register_offset in range(estimate_operand_width(shape_history, field)):
                renaming = model.renamings[(bank << 8) | ((source_register + register_offset) & 0xFF)]
                renaming.source, renaming.index, renaming.delta = model.match, match_set.index, delta


@inlined
def _advance_cursor(model: MatchModel) -> None:
    """Advance the cursor past the match. A distant match may be accidental, so it needs a second, consecutive match."""
    step = model.match - model.cursor
    model.matched_mask |= 1 << (step + _LOOKBEHIND)
    if 0 <= step <= _MAX_UNCONFIRMED_STEP or (step > 0 and model.match == model.last_match + 1):
        step += count_trailing_zeros(~(model.matched_mask >> (step + _LOOKBEHIND)))
        model.cursor, model.matched_mask = model.cursor + step, model.matched_mask >> step
    model.last_match = model.match


@helper
def update_match_models(match_set: MatchSet, record: InstructionRecord) -> None:
    """Update each model's score with the completed `record`, and advance its cursor."""
    shape_history = match_set.shape_histories[record.header & SHAPE_MASK]
    for model in match_set.match_models:
        is_in_order, gain, is_full_match = model.match == model.cursor, 0, False
        model.operation_hits = 2 * model.operation_hits + is_in_order
        model.previous_match = model.match
        if model.match != NO_MATCH:
            source = match_set.records[model.match]
            has_same_dataflow = not model.has_source_miss and not (source.header ^ record.header) & SHAPE_MASK
            is_exact = source.values == record.values and source.header == record.header
            gain = (
                _IN_WINDOW_GAIN
                + _IN_ORDER_GAIN * is_in_order
                + _SAME_DATAFLOW_GAIN * has_same_dataflow
                + _IDENTICAL_GAIN * is_exact
                + _SAME_OPERANDS_GAIN * (not model.has_source_miss)
            )
            is_full_match = (
                is_in_order
                and has_same_dataflow
                and not model.has_field_miss
                and not (source.values ^ record.values) >> 32
            )
            _update_renamings(match_set, model, shape_history, record.header)
            _advance_cursor(model)
        model.run_length = model.run_length + 1 if is_full_match else 0
        model.score += gain * _SCORE_UNIT - (model.score >> _DECAY_BITS)


@inlined
def _compute_similarity(keys: Span[U16], index: int, source: int) -> int:
    is_equal = load(_Keys, keys, KEY_PADDING + index - _WINDOW_SIZE) == load(
        _Keys, keys, KEY_PADDING + source - _WINDOW_SIZE
    )
    return sum_of_lanes(select(is_equal, vector(_Keys, _AGE_WEIGHTS), vector(_Keys, 0)))


@helper
def _estimate_score(match_set: MatchSet, source: int) -> int:
    """Return the score that a model would have after matching, in order, the records before `source`."""
    score = (_IN_WINDOW_GAIN + _IN_ORDER_GAIN) * _compute_similarity(match_set.operation_keys, match_set.index, source)
    return (
        score
        + (_SAME_DATAFLOW_GAIN + _SAME_OPERANDS_GAIN)
        * _compute_similarity(match_set.dataflow_keys, match_set.index, source)
        + _IDENTICAL_GAIN * _compute_similarity(match_set.record_keys, match_set.index, source)
    )


@inlined
def _reset_model(model: MatchModel, cursor: int, score: int) -> None:
    model.cursor, model.last_match, model.matched_mask, model.score, model.run_length = (
        cursor,
        cursor - 1,
        _LOOKBEHIND_MASK,
        score,
        0,
    )
    model.previous_match = cursor - 1


@inlined
def _has_cursor_at(match_set: MatchSet, source: int) -> bool:
    is_followed = False
    for model in match_set.match_models:
        is_followed |= model.cursor == source
    return is_followed


@helper
def _recover_match(match_set: MatchSet, model: MatchModel) -> None:
    """Move a mismatching `model` to the best nearby position that follows the same three operations."""
    trigram, cursor = match_set.trigram_keys[KEY_PADDING + match_set.index - 1], model.cursor
    for start in range(cursor - _SEARCH_RANGE // 2, cursor + _SEARCH_RANGE, _WINDOW_SIZE):
        equal_mask = bit_mask(load(_Keys, match_set.trigram_keys, KEY_PADDING + start) == trigram)
        source = start + count_trailing_zeros(equal_mask) + 1
        if equal_mask and 0 < source < match_set.index and not _has_cursor_at(match_set, source):
            score = _estimate_score(match_set, source)
            if score > model.score + _MOVE_MARGIN:
                _reset_model(model, source, score)


@helper
def _sort_models(match_set: MatchSet) -> None:
    match_models = match_set.match_models
    for last in range(1, MATCH_MODEL_COUNT):
        rank = last
        while rank and match_models[rank].score > match_models[rank - 1].score + _SORT_MARGIN:
            better, worse = address_of(match_models[rank]), address_of(match_models[rank - 1])
            match_models[rank - 1], match_models[rank] = struct_at(MatchModel, better), struct_at(MatchModel, worse)
            rank -= 1


@inlined
def _find_anchor(match_set: MatchSet) -> int:
    """Return the rank of the oldest model whose cursor is in the ancestors, which best tracks the parent."""
    anchor, created_at = MATCH_MODEL_COUNT, match_set.index
    for rank, model in enumerate(match_set.match_models):
        if model.cursor < match_set.inherited_count and model.created_at < created_at:
            anchor, created_at = rank, model.created_at
    return anchor


@helper
def refresh_match_models(match_set: MatchSet) -> None:
    """Before coding a record, recover mismatching models, and replace the worst model if a lookup scores higher."""
    anchor = _find_anchor(match_set)
    for rank, model in enumerate(match_set.match_models):
        if rank in (0, anchor) and model.operation_hits & 3 != 3:
            _recover_match(match_set, model)
    _sort_models(match_set)
    for source in match_set.lookup_results:
        if source and not _has_cursor_at(match_set, source):
            score, anchor = _estimate_score(match_set, source) - _REPLACE_MARGIN, _find_anchor(match_set)
            keeps_anchor = anchor == MATCH_MODEL_COUNT - 1 and (
                source >= match_set.inherited_count or score < _SCORE_TO_REPLACE_ANCHOR
            )
            worst = match_set.match_models[MATCH_MODEL_COUNT - 1 - keeps_anchor]
            if score > worst.score:
                _reset_model(worst, source, score)
                worst.created_at = match_set.index
                worst.operation_hits = worst.register_hits = worst.value_hits = _INITIAL_HIT_HISTORY
                _sort_models(match_set)


@inlined
def get_confidence(model: MatchModel) -> int:
    """Return the confidence in `model`, from 0 to 7."""
    return (
        _MAX_CONFIDENCE
        if model.run_length >= LONG_RUN_LENGTH
        else min(model.score * _MAX_CONFIDENCE // _MAX_SCORE, _MAX_CONFIDENCE - 1)
    )
