"""Codes NVIDIA's scheduling control bits, using a simulation of the scoreboard that they control.

A record holds the control bits of the previous instruction: the barriers that it waits for, the barriers that it sets,
its stall count, and its operand reuse flags.
"""

from multidiff.core.codecs.instructions.mixed.field_coder import (
    ABSENT,
    AGREEMENT,
    BARRIERS,
    CANDIDATE,
    REUSE,
    STALL,
    WAIT,
    add_context,
    begin_field,
    code_candidate_or_literal,
)
from multidiff.core.codecs.instructions.mixed.history import estimate_operand_width
from multidiff.core.codecs.instructions.mixed.match_models import NO_MATCH, get_confidence, has_role
from multidiff.core.codecs.instructions.mixed.state import (
    MixedModelState,
    ScoreboardEntry,
    get_cached_value,
    get_joint_confidence,
    set_cached_value,
)
from multidiff.core.codecs.instructions.records import (
    FIRST_VALUE,
    FIRST_WRITTEN,
    SCHEDULE,
    SHAPE_MASK,
    get_register,
    get_register_mask,
    get_role,
    get_value,
    hash_pair,
    pop_field,
)
from multidiff.core.language import helper, inlined
from multidiff.core.support.words import count_trailing_zeros

_STALL_SHIFT, _REUSE_SHIFT, _WAIT_SHIFT, _BARRIERS_SHIFT = 0, 5, 9, 15
_STALL_BITS, _REUSE_BITS, _GROUP_BITS = 5, 4, 6
_NO_BARRIER = 7
_WRITE, _READ = 0, 1
_STALL_CACHE_TAG = -5
# The maximum number of cycles for which a result can stall an instruction that reads it.
_GENERAL_LATENCY, _SPECIAL_LATENCY = 7, 16


@inlined
def _get_scoreboard_entry(state: MixedModelState, bank: int, register: int) -> ScoreboardEntry:
    return state.scoreboard[(bank << 8) | (register & 0xFF)]


@helper
def _compute_required_waits(state: MixedModelState, header: int) -> int:
    """Return the mask of barriers that the instruction with `header` must wait for."""
    shape_history, waits = state.shape_histories[header & SHAPE_MASK], 0
    remaining_fields = get_register_mask(shape_history.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        for register_offset in range(estimate_operand_width(shape_history, field)):
            entry = _get_scoreboard_entry(
                state, get_role(shape_history.roles, field), get_register(header, field) + register_offset
            )
            for access in range(1 + (field >= FIRST_WRITTEN)):
                barrier = entry.barriers[access]
                waits |= (entry.set_at[access] > state.waited_at[barrier]) << barrier
    return waits & ((1 << _GROUP_BITS) - 1)


@helper
def _issue_instruction(state: MixedModelState, header: int, waits: int, barriers: int) -> None:
    shape_history, timestamp = state.shape_histories[header & SHAPE_MASK], 2 * state.index
    state.busy_barriers &= ~waits
    while waits:
        state.waited_at[count_trailing_zeros(waits)], waits = timestamp, waits & (waits - 1)
    remaining_fields = get_register_mask(shape_history.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        access = _READ if field < FIRST_WRITTEN else _WRITE
        barrier = ((barriers >> (3 * access)) & 7) ^ _NO_BARRIER
        for register_offset in range(estimate_operand_width(shape_history, field)):
            entry = _get_scoreboard_entry(
                state, get_role(shape_history.roles, field), get_register(header, field) + register_offset
            )
            if barrier != _NO_BARRIER:
                entry.barriers[access], entry.set_at[access] = barrier, timestamp + 1
            if access == _WRITE:
                entry.write_clock = state.clock
                entry.producer = shape_history.operation + 1 if barrier == _NO_BARRIER else 0
    if barriers:
        state.busy_barriers |= (1 << ((barriers & 7) ^ _NO_BARRIER)) | (1 << ((barriers >> 3) ^ _NO_BARRIER))
        state.busy_barriers &= (1 << _GROUP_BITS) - 1
        state.recent_barriers = (state.recent_barriers << _GROUP_BITS) | barriers


@helper
def _compute_dependency_context(state: MixedModelState, header: int) -> int:
    """Pack the writer and remaining latency of the most recently written source register, for bank 1 and for the
    others.
    """
    shape_history, max_general, max_special = state.shape_histories[header & SHAPE_MASK], 0, 0
    remaining_fields = get_register_mask(shape_history.roles) & ((1 << (8 * FIRST_WRITTEN)) - 1)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        bank = get_role(shape_history.roles, field)
        for register_offset in range(estimate_operand_width(shape_history, field)):
            entry = _get_scoreboard_entry(state, bank, get_register(header, field) + register_offset)
            remaining_latency = (_GENERAL_LATENCY if bank == 1 else _SPECIAL_LATENCY) - (
                state.clock - entry.write_clock
            )
            dependency = (
                (remaining_latency << 20) | (entry.producer << 3) | (field if bank > 1 else 0)
                if remaining_latency > 0 and entry.producer
                else 0
            )
            max_general = max(max_general, dependency * (bank == 1))
            max_special = max(max_special, dependency * (bank != 1))
    return (max_general << 32) | max_special


@inlined
def _find_shared_operands(state: MixedModelState, previous_header: int, header: int) -> int:
    roles = state.shape_histories[header & SHAPE_MASK].roles
    previous_roles = state.shape_histories[previous_header & SHAPE_MASK].roles
    shared_mask = 0
    for field in range(3):
        is_present = get_role(roles, field) == 1 and get_role(previous_roles, field) == 1
        shared_mask |= (is_present and get_register(header, field) == get_register(previous_header, field)) << field
    return shared_mask


@helper
def _begin_part(state: MixedModelState, context_id: int, bit_offset: int, width: int, simulated: int) -> int:
    """Add the candidates and contexts that all parts of a schedule share. Return the best match model's value."""
    field_coder, best_model = state.field_coder, state.match_models[0]
    begin_field(field_coder, context_id, get_joint_confidence(state))
    candidates, previous_shape = field_coder.candidates, state.recent_shapes & SHAPE_MASK
    for rank, model in enumerate(state.match_models):
        source = model.match if context_id == STALL and model.match != NO_MATCH else model.previous_match + 1
        if 0 < source < state.index and has_role(state, source, FIRST_VALUE + 1, SCHEDULE):
            candidates[1 + rank] = (get_value(state.records[source].values, 1) >> bit_offset) & ((1 << width) - 1)
    matched_value = candidates[1]
    candidates[0] = simulated
    candidates[5] = (state.shape_histories[previous_shape].schedule >> bit_offset) & ((1 << width) - 1)
    add_context(field_coder, AGREEMENT, previous_shape, get_confidence(best_model) >> 1, simulated)
    add_context(field_coder, CANDIDATE, matched_value, candidates[2], simulated)
    return matched_value


@inlined
def _code_part(state: MixedModelState, actual: int, bit_offset: int, width: int) -> int:
    field_coder = state.field_coder
    return code_candidate_or_literal(field_coder, (actual >> bit_offset) & ((1 << width) - 1), 8, width)


@helper
def simulate_schedule(state: MixedModelState, schedule: int) -> None:
    """Update the simulation for a `schedule` that was predicted instead of coded."""
    previous_header = state.records[state.index - 1].header
    _issue_instruction(state, previous_header, (schedule >> _WAIT_SHIFT) & 63, (schedule >> _BARRIERS_SHIFT) & 63)
    state.clock += schedule & 15


@inlined
def _code_waits(state: MixedModelState, previous_header: int, actual: int) -> int:
    field_coder, required_waits = state.field_coder, _compute_required_waits(state, previous_header)
    matched_value = _begin_part(state, WAIT, _WAIT_SHIFT, _GROUP_BITS, required_waits)
    field_coder.candidates[6], field_coder.candidates[7] = 0, state.busy_barriers
    add_context(field_coder, CANDIDATE, required_waits, state.busy_barriers, state.recent_operations & 0xFF)
    add_context(field_coder, CANDIDATE, required_waits, state.busy_barriers, matched_value)
    return _code_part(state, actual, _WAIT_SHIFT, _GROUP_BITS)


@inlined
def _code_barriers(state: MixedModelState, waits: int, actual: int) -> int:
    """Code the barriers, and update the best match model's mapping from matched barriers to current ones."""
    field_coder, best_model, previous_shape = state.field_coder, state.match_models[0], state.recent_shapes & SHAPE_MASK
    busy, operation, matched_barriers = state.busy_barriers & ~waits, state.recent_operations & 0xFF, 0
    if best_model.previous_match != NO_MATCH and best_model.previous_match + 1 < state.index:
        matched_barriers = (get_value(state.records[best_model.previous_match + 1].values, 1) >> _BARRIERS_SHIFT) & 63
    matched_value = _begin_part(
        state, BARRIERS, _BARRIERS_SHIFT, _GROUP_BITS, best_model.barriers[matched_barriers] ^ matched_barriers
    )
    field_coder.candidates[6] = 0
    add_context(field_coder, CANDIDATE, operation, busy)
    add_context(field_coder, CANDIDATE, operation, state.recent_barriers & 0xFFF)
    add_context(field_coder, CANDIDATE, matched_value, busy, state.recent_barriers & 63)
    add_context(
        field_coder, CANDIDATE, previous_shape, waits, state.shape_histories[previous_shape].schedule >> _BARRIERS_SHIFT
    )
    barriers = _code_part(state, actual, _BARRIERS_SHIFT, _GROUP_BITS)
    if barriers and matched_barriers:
        best_model.barriers[matched_barriers] = barriers ^ matched_barriers
    return barriers


@inlined
def _code_stall(state: MixedModelState, header: int, shared_mask: int, barriers: int, actual: int) -> int:
    """Code the 4-bit stall count together with the yield flag in bit 4."""
    field_coder, previous_shape, shape = state.field_coder, state.recent_shapes & SHAPE_MASK, header & SHAPE_MASK
    dependency_context = _compute_dependency_context(state, header)
    operations = state.recent_operations
    operation = state.shape_histories[shape].operation
    stall_context = hash_pair(hash_pair(dependency_context, operations & 0xFF), operation)
    matched_value = _begin_part(
        state,
        STALL,
        _STALL_SHIFT,
        _STALL_BITS,
        get_cached_value(state, hash_pair(stall_context, _STALL_CACHE_TAG), ABSENT),
    )
    add_context(field_coder, CANDIDATE, stall_context, shared_mask)
    add_context(field_coder, CANDIDATE, dependency_context, matched_value)
    add_context(field_coder, CANDIDATE, previous_shape, shape, state.recent_schedules & 31)
    add_context(field_coder, CANDIDATE, operations & 0xFFFF, operation, state.recent_schedules & 0x3FF)
    add_context(field_coder, CANDIDATE, min(state.clock - state.yielded_at, 40), dependency_context != 0, shared_mask)
    add_context(
        field_coder,
        CANDIDATE,
        stall_context,
        matched_value,
        (barriers != 0) + 2 * (_compute_required_waits(state, header) != 0),
    )
    stall = _code_part(state, actual, _STALL_SHIFT, _STALL_BITS)
    set_cached_value(state, hash_pair(stall_context, _STALL_CACHE_TAG), stall)
    state.clock += stall & 15
    state.yielded_at = state.yielded_at if stall >> 4 else state.clock
    state.recent_schedules = (state.recent_schedules << _STALL_BITS) | stall
    return stall


@inlined
def _code_reuse(state: MixedModelState, shape: int, shared_mask: int, stall: int, actual: int) -> int:
    field_coder, operation = state.field_coder, state.shape_histories[shape].operation
    _begin_part(state, REUSE, _REUSE_SHIFT, _REUSE_BITS, shared_mask * (stall >> 4))
    field_coder.candidates[6] = 0
    add_context(field_coder, CANDIDATE, state.recent_operations & 0xFF, operation, shared_mask * 32 + stall)
    add_context(field_coder, CANDIDATE, state.recent_dataflows & 0xFFFF, shape, shared_mask * 32 + stall)
    return _code_part(state, actual, _REUSE_SHIFT, _REUSE_BITS)


@helper
def code_schedule(state: MixedModelState, header: int, actual: int) -> int:
    previous_header = state.records[state.index - 1].header if state.index else header
    waits = _code_waits(state, previous_header, actual)
    barriers = _code_barriers(state, waits, actual)
    _issue_instruction(state, previous_header, waits, barriers)
    shared_mask = _find_shared_operands(state, previous_header, header)
    stall = _code_stall(state, header, shared_mask, barriers, actual)
    reuse = _code_reuse(state, header & SHAPE_MASK, shared_mask, stall, actual)
    shape_history = state.shape_histories[state.recent_shapes & SHAPE_MASK]
    shape_history.schedule = stall | (reuse << _REUSE_SHIFT) | (waits << _WAIT_SHIFT) | (barriers << _BARRIERS_SHIFT)
    return shape_history.schedule
