"""Codes each register of a record as a match model's prediction, a recently used register, or a literal."""

from multidiff.core.codecs.instructions.mixed.field_coder import (
    ABSENT,
    AGREEMENT,
    CANDIDATE,
    FEATURE,
    LINK,
    MAX_CANDIDATES,
    PRODUCER,
    READ,
    WRITTEN,
    add_context,
    begin_field,
    code_decision,
    code_literal,
    get_candidate_mask,
    get_next_candidate,
)
from multidiff.core.codecs.instructions.mixed.history import (
    MixedRegisterState,
    ShapeHistory,
    compute_link,
    estimate_operand_width,
    get_register_state,
    record_register_access,
)
from multidiff.core.codecs.instructions.mixed.match_models import (
    NO_MATCH,
    get_confidence,
    has_role,
    predict_register,
    rematch_by_register,
)
from multidiff.core.codecs.instructions.mixed.state import MixedModelState
from multidiff.core.codecs.instructions.move_to_front import Lanes, move_to_front, remove_value
from multidiff.core.codecs.instructions.records import (
    BANK_COUNT,
    FIRST_WRITTEN,
    SHAPE_MASK,
    get_register,
    get_register_mask,
    get_role,
    pack_register,
    pop_field,
)
from multidiff.core.language import helper, inlined
from multidiff.core.language.primitives import load, select, store
from multidiff.core.support.words import bit_length, count_trailing_zeros, extract_low_bits

_AGREEMENT_BITS, _FIRST_LIST_RANK = 10, 10
_PRIMARY_LIST_LENGTH, _SECONDARY_LIST_LENGTH = 12, 8
_LITERAL_RANK = 15
_ALIGNMENT_MASKS = (-1, 0x5555555555555555, 0x1111111111111111)
"""Indexed by `width >> 1`: a mask of the registers at which an operand of that width can start."""
_LIVE, _DEAD = 1, 2
"""Liveness values, which are DEAD if the matched record was the last use of its register. 0 means unknown."""


@inlined
def _compute_register_feature(state: MixedModelState, register: MixedRegisterState) -> int:
    """Pack the register's write age, access age, read count and liveness into one key."""
    write_age, access_age = state.index - register.written_at, state.index - register.accessed_at
    ages = min(bit_length(write_age), 9) * 8 + min(bit_length(access_age), 7)
    return (ages * 4 + min(register.read_count, 3)) * 4 + register.liveness


@helper
def _find_lowest_dead_register(state: MixedModelState, bank: int, width: int) -> int:
    dead_mask = state.dead_masks[bank]
    for shift in (1, 2):
        dead_mask &= dead_mask >> shift if shift < width else dead_mask
    dead_mask &= _ALIGNMENT_MASKS[width >> 1]
    return count_trailing_zeros(dead_mask) if dead_mask else ABSENT


@helper
def _list_candidates(state: MixedModelState, shape_history: ShapeHistory, field: int, bank: int) -> None:
    """Fill the candidates that rank after the match models' predictions."""
    candidates = state.field_coder.candidates
    best_model = state.match_models[0]
    width = estimate_operand_width(shape_history, field)
    last_register = get_register(shape_history.header, field)
    unread = state.unread_registers[bank]
    read = state.read_registers[bank]
    if has_role(state, best_model.match, field, bank):
        source_register = get_register(state.records[best_model.match].header, field)
        candidates[4], candidates[9] = source_register, (source_register + best_model.register_deltas[bank]) & 0xFF
    candidates[7] = last_register
    candidates[8] = (2 * last_register - get_register(shape_history.previous_header, field)) & 0xFF
    if field < FIRST_WRITTEN:
        candidates[5], candidates[6] = unread[0] & 0xFF, (last_register + width) & 0xFF
        primary_list, secondary_list = unread, read
    else:
        candidates[5], candidates[6] = read[0] & 0xFF, _find_lowest_dead_register(state, bank, width)
        primary_list, secondary_list = read, unread
    for rank in range(_PRIMARY_LIST_LENGTH):
        candidates[_FIRST_LIST_RANK + rank] = (
            ABSENT if primary_list[rank] < 0 or primary_list[rank] & (width - 1) else primary_list[rank]
        )
    for rank in range(_SECONDARY_LIST_LENGTH):
        is_invalid = secondary_list[rank] < 0 or secondary_list[rank] & (width - 1) != 0
        candidates[_FIRST_LIST_RANK + _PRIMARY_LIST_LENGTH + rank] = ABSENT if is_invalid else secondary_list[rank]
    if field >= FIRST_WRITTEN:
        candidates[_FIRST_LIST_RANK + _PRIMARY_LIST_LENGTH] = (state.last_written[bank] + width) & 0xFF


@helper
def _code_register_candidate(state: MixedModelState, actual: int, bank: int) -> tuple[int, int]:
    field_coder = state.field_coder
    remaining_ranks = get_candidate_mask(field_coder)
    while remaining_ranks:
        rank, candidate, agreement_mask = get_next_candidate(field_coder, remaining_ranks)
        register = get_register_state(state, bank, candidate)
        feature = _compute_register_feature(state, register)
        age = min(state.index - register.written_at, 3)
        producer = ((register.writer * 4 + age) * 2 + (register.read_count > 0)) * 8 + register.access_field
        keys = (
            extract_low_bits(agreement_mask, _AGREEMENT_BITS) * MAX_CANDIDATES + rank,
            candidate,
            feature * 2 + (rank == 0),
            producer,
            compute_link(register, state.index),
        )
        if code_decision(field_coder, candidate == actual, rank, keys):
            return candidate, min(rank, _LITERAL_RANK - 1)
        remaining_ranks &= ~agreement_mask
    return code_literal(field_coder, actual, 8, field_coder.candidates[0]), _LITERAL_RANK


@helper
def _code_register(state: MixedModelState, shape_history: ShapeHistory, header: int, field: int, actual: int) -> int:
    """Code the register in `field`, and return `header` with that register added."""
    field_coder = state.field_coder
    bank = get_role(shape_history.roles, field)
    best_model = state.match_models[0]
    second_model = state.match_models[1]
    begin_field(field_coder, READ if field < FIRST_WRITTEN else WRITTEN, 0)
    candidates, methods = field_coder.candidates, 0
    for rank, model in enumerate(state.match_models):
        candidates[rank], method = predict_register(state, model, model.match, header, field, bank)
        methods |= method << (3 * rank)
    _list_candidates(state, shape_history, field, bank)
    field_coder.mixer_selector = (
        (methods & 7) * 8 + get_confidence(best_model) if not best_model.has_source_miss else 40 + (methods & 7)
    )
    shape, last_register = header & SHAPE_MASK, get_register(shape_history.header, field)
    role = field * BANK_COUNT + bank
    operand = shape * 8 + field
    misses = best_model.has_source_miss + 2 * second_model.has_source_miss
    matched_link = state.links[best_model.match].previous_accesses[field] if methods & 7 else -1
    add_context(
        field_coder,
        AGREEMENT,
        role * 8 + (methods & 7),
        bit_length(best_model.run_length) * 4 + misses,
        best_model.register_hits & 7,
    )
    add_context(field_coder, AGREEMENT, operand, state.ranks)
    add_context(field_coder, FEATURE, role, methods & 7, get_confidence(best_model) >> 1)
    add_context(field_coder, FEATURE, operand)
    add_context(field_coder, PRODUCER, operand)
    add_context(field_coder, CANDIDATE, field, header)
    add_context(field_coder, LINK, role, matched_link)
    add_context(field_coder, CANDIDATE, operand, last_register)
    register, rank = _code_register_candidate(state, actual, bank)
    header |= pack_register(register, field)
    is_first = not state.ranks
    state.ranks = (state.ranks << 4) | (_LITERAL_RANK - rank)
    for model_rank, model in enumerate(state.match_models):
        is_hit = candidates[model_rank] == register
        model.register_hits = 2 * model.register_hits + is_hit
        model.has_field_miss |= not is_hit
        if not is_hit and model.match != NO_MATCH:
            had_source_miss = model.has_source_miss
            model.has_source_miss = model.has_source_miss or field < FIRST_WRITTEN
            if field < FIRST_WRITTEN and (had_source_miss or is_first):
                rematch_by_register(state, model, header, field, bank)
    return header


@inlined
def _predict_liveness(state: MixedModelState, field: int, bank: int) -> int:
    for model in state.match_models[:2]:
        if has_role(state, model.match, field, bank) and not model.has_source_miss:
            return _DEAD if (state.links[model.match].last_use_mask >> field) & 1 else _LIVE
    return 0


@helper
def update_register_state(state: MixedModelState, shape_history: ShapeHistory, field: int, register: int) -> None:
    bank, width = get_role(shape_history.roles, field), estimate_operand_width(shape_history, field)
    liveness = _predict_liveness(state, field, bank)
    record_register_access(state, shape_history, field, register, liveness)
    unread, read = state.unread_registers[bank], state.read_registers[bank]
    old_list, new_list = select(field < FIRST_WRITTEN, unread, read), select(field < FIRST_WRITTEN, read, unread)
    for covered_register in range(register + width - 1, register - 1, -1):
        store(Lanes, old_list, 0, remove_value(load(Lanes, old_list, 0), covered_register & 0xFF))
        if covered_register == register or field >= FIRST_WRITTEN:
            store(Lanes, new_list, 0, move_to_front(load(Lanes, new_list, 0), covered_register & 0xFF))
    register_mask = (((1 << width) - 1) << register) * (register < 64)
    state.dead_masks[bank] = (
        state.dead_masks[bank] | register_mask
        if liveness == _DEAD and field < FIRST_WRITTEN
        else state.dead_masks[bank] & ~register_mask
    )
    if field >= FIRST_WRITTEN:
        state.last_written[bank] = register


@inlined
def code_registers(state: MixedModelState, shape: int, actual_header: int) -> int:
    """Code all registers of a record with `shape`, and return its header."""
    shape_history, header = state.shape_histories[shape], shape
    state.ranks, remaining_fields = 0, get_register_mask(shape_history.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        header = _code_register(state, shape_history, header, field, get_register(actual_header, field))
        update_register_state(state, shape_history, field, get_register(header, field))
    return header
