"""The register pass of an edit script.

A register is predicted from the source's by the renamings observed so far. A mispredicted one is coded as a candidate,
a rank in a move-to-front list, or a literal.
"""

from typing import Annotated

from multidiff.core.codecs.instructions import context_ids
from multidiff.core.codecs.instructions.events import (
    CURRENT_BLOCK,
    INSERT,
    JUMP_BACK,
    REGISTERS_DIFFER,
    RUN,
    RUN_TAIL_LENGTH,
    ScriptStep,
)
from multidiff.core.codecs.instructions.move_to_front import LANE_COUNT, Lanes, find_lane, move_to_front, remove_value
from multidiff.core.codecs.instructions.rans_coder import FrequencyRow, RansCoder, code_symbol, select_context
from multidiff.core.codecs.instructions.records import (
    BANK_COUNT,
    FIRST_WRITTEN,
    REGISTER_COUNT,
    SHAPE_MASK,
    CodeState,
    InstructionRecord,
    get_register,
    get_register_mask,
    get_role,
    hash_pair,
    pack_register,
    pop_field,
)
from multidiff.core.language import I16, I64, U8, Span, Struct, Table, helper, inlined
from multidiff.core.language.primitives import fill, is_encoding, load, select, store
from multidiff.core.support.arena import Arena, allocate_struct, allocate_zeros
from multidiff.core.support.words import count_trailing_zeros

# A mode below these three is an index into `RegisterState.candidates`.
_UNREAD_LIST_MODE, _READ_LIST_MODE, _LITERAL_MODE = 13, 14, 15
_MAX_CONTEXT_RANK = 4
_UNALIGNED_CONTEXT = (_MAX_CONTEXT_RANK + 1) ** 2
_LOW_7_BITS_MASK = 0x7F7F7F7F7F7F7F7F
_LANE_ONES = 0x0001000100010001


class ShapeRegisters(Struct):
    roles: int
    operation: int
    header: int
    """The header of the last record with this shape."""


class RegisterState(Struct):
    unread_registers: Annotated[Table[I16], BANK_COUNT, LANE_COUNT]
    read_registers: Annotated[Table[I16], BANK_COUNT, LANE_COUNT]
    candidates: Annotated[Span[I16], LANE_COUNT]
    records: Span[InstructionRecord]
    shapes: Span[ShapeRegisters]
    index: int
    """The index of the next record."""
    modes: int
    """The coding modes of the current record's registers so far, four bits each, and from bit 32 their list ranks."""
    previous_modes: int
    register_delta: int
    register_deltas: Annotated[Table[U8], 2, BANK_COUNT * 256]
    """Indexed by region. The table stores deltas, so that zeros predict no change."""


@helper
def create_register_state(code: CodeState, arena: Arena) -> RegisterState:
    state = allocate_struct(arena, RegisterState)
    state.records, state.index = code.records, code.inherited_count
    state.shapes = allocate_zeros(arena, ShapeRegisters, len(code.shapes))
    for shape_id, shape in enumerate(code.shapes):
        state.shapes[shape_id].roles, state.shapes[shape_id].operation = shape.roles, shape.operation
    return state


@inlined
def predict_header(state: RegisterState, region: int, source: int) -> int:
    """Return the header of record `source`, with its registers renamed."""
    header = state.records[source].header
    roles, register_deltas, deltas = state.shapes[header & SHAPE_MASK].roles, state.register_deltas[region], 0
    for field in range(REGISTER_COUNT):
        deltas |= pack_register(register_deltas[(get_role(roles, field) << 8) | get_register(header, field)], field)
    # This is a bytewise SWAR addition, with no carry between bytes.
    return ((header & _LOW_7_BITS_MASK) + (deltas & _LOW_7_BITS_MASK)) ^ ((header ^ deltas) & ~_LOW_7_BITS_MASK)


@inlined
def _update_lists(state: RegisterState, field: int, bank: int, register: int) -> None:
    unread, read = state.unread_registers[bank], state.read_registers[bank]
    old_list, new_list = select(field < FIRST_WRITTEN, unread, read), select(field < FIRST_WRITTEN, read, unread)
    store(Lanes, old_list, 0, remove_value(load(Lanes, old_list, 0), register))
    store(Lanes, new_list, 0, move_to_front(load(Lanes, new_list, 0), register))


@inlined
def _observe_header(state: RegisterState, header: int) -> None:
    """Update the state for a record whose registers were predicted instead of coded."""
    shape_state = state.shapes[header & SHAPE_MASK]
    shape_state.header, remaining_fields = header, get_register_mask(shape_state.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        _update_lists(state, field, get_role(shape_state.roles, field), get_register(header, field))


@inlined
def _find_context_rank(register_list: FrequencyRow, register: int) -> int:
    """Return the rank of `register`, up to `_MAX_CONTEXT_RANK`. SWAR has less latency than a vector comparison."""
    differences = load(I64, register_list, 0) ^ (register * _LANE_ONES)
    return count_trailing_zeros((differences - _LANE_ONES) & ~differences & (_LANE_ONES << 15)) >> 4


@inlined
def _list_candidates(
    state: RegisterState, field: int, bank: int, predicted: int, source: int, last_register: int
) -> None:
    candidates, unread, read = state.candidates, state.unread_registers[bank], state.read_registers[bank]
    candidates[0] = predicted
    if field < FIRST_WRITTEN:
        candidates[1], candidates[2], candidates[3], candidates[4] = unread[0], unread[1], unread[2], unread[3]
        candidates[5], candidates[6], candidates[7], candidates[8] = last_register, last_register + 1, read[0], read[1]
        candidates[9], candidates[10] = read[2], last_register + 2
    else:
        candidates[1], candidates[2], candidates[3], candidates[4] = read[0], read[1], read[2], unread[0] + 1
        candidates[5] = last_register
        candidates[6] = last_register + 1
        candidates[7] = last_register + 2
        candidates[8] = read[3]
        candidates[9], candidates[10] = last_register + 4, unread[0] - 1
    candidates[11], candidates[12] = source, source + state.register_delta


@helper
def _select_mode(state: RegisterState, bank: int, register: int) -> int:
    mode = find_lane(load(Lanes, state.candidates, 0), register)
    if mode < _UNREAD_LIST_MODE:
        return mode
    if find_lane(load(Lanes, state.unread_registers[bank], 0), register) < LANE_COUNT:
        return _UNREAD_LIST_MODE
    return (
        _READ_LIST_MODE
        if find_lane(load(Lanes, state.read_registers[bank], 0), register) < LANE_COUNT
        else _LITERAL_MODE
    )


@inlined
def _code_list_rank(
    coder: RansCoder,
    state: RegisterState,
    register_list: FrequencyRow,
    register: int,
    context_id: int,
    source_register: int,
    shape: int,
) -> int:
    """Code the rank of `register` in `register_list`, and return the rank."""
    lanes = load(Lanes, register_list, 0)
    previous_ranks = select_context(coder, hash_pair(state.modes >> 32, state.previous_modes >> 32))
    contexts = (previous_ranks, hash_pair(find_lane(lanes, source_register), state.register_delta == 0), shape)
    return code_symbol(coder, find_lane(lanes, register) & 15, context_id, contexts)


@inlined
def _code_literal(
    coder: RansCoder,
    register: int,
    bank: int,
    field: int,
    last_register: int,
    source_register: int,
    partial_header: int,
) -> int:
    """Code `register` as two symbols. Bit 7 is in the second symbol, because few banks use over 128 registers."""
    context_id = context_ids.REGISTER_LITERAL + bank
    contexts = (
        field,
        hash_pair(last_register, select_context(coder, field)),
        hash_pair(source_register, select_context(coder, partial_header >> 16)),
    )
    high = code_symbol(coder, (register >> 3) & 15, context_id, contexts)
    low = code_symbol(coder, (register & 7) | ((register >> 4) & 8), context_id + ((high + 1) << 8), contexts)
    return (high << 3) | (low & 7) | ((low & 8) << 4)


@inlined
def _code_registers(coder: RansCoder, state: RegisterState, step: ScriptStep, header: int) -> int:
    """Code the registers of `header`, and return it. A field is aligned if the source has the same bank for it."""
    shape = result = header & SHAPE_MASK
    shape_state, source = state.shapes[shape], state.records[step.source].header
    source_roles = state.shapes[source & SHAPE_MASK].roles * (step.event != INSERT)
    register_deltas = state.register_deltas[step.region]
    remaining_fields = get_register_mask(shape_state.roles)
    while remaining_fields:
        field, remaining_fields = pop_field(remaining_fields)
        bank = get_role(shape_state.roles, field)
        register, last_register = get_register(header, field), get_register(shape_state.header, field)
        unread, read = state.unread_registers[bank], state.read_registers[bank]
        has_source = get_role(source_roles, field) == bank
        source_register, predicted, rank_context = (last_register - 1) & 0xFF, -1, _UNALIGNED_CONTEXT
        if has_source:
            source_register = get_register(source, field)
            predicted = (source_register + register_deltas[(bank << 8) | source_register]) & 0xFF
            rank_context = _find_context_rank(read, predicted) * (_MAX_CONTEXT_RANK + 1)
            rank_context += _find_context_rank(unread, predicted) + 32 * (predicted == source_register)
        _list_candidates(state, field, bank, predicted, source_register, last_register)
        mode = _select_mode(state, bank, register) if is_encoding() else 0
        event_context = rank_context + select_context(coder, 64 * step.event) + 1024 * (state.modes == 0)
        contexts = (
            hash_pair(rank_context, select_context(coder, state.modes)),
            shape_state.operation,
            hash_pair(shape_state.operation, event_context),
        )
        mode = code_symbol(coder, mode, context_ids.REGISTER + field + 128 * has_source, contexts)
        if mode < _UNREAD_LIST_MODE:
            register = state.candidates[mode] & 0xFF
        elif mode == _LITERAL_MODE:
            register = _code_literal(coder, register, bank, field, last_register, source_register, result)
        else:
            register_list = unread if mode == _UNREAD_LIST_MODE else read
            context_id = context_ids.REGISTER_RANK + field + 8 * (mode == _UNREAD_LIST_MODE)
            rank = _code_list_rank(coder, state, register_list, register, context_id, source_register, shape)
            register = register_list[rank] & 0xFF
            state.modes |= rank << (32 + 4 * field)
        if has_source:
            # In mode 0 this stores the existing delta, which is cheaper than a mispredicted branch.
            register_deltas[(bank << 8) | source_register] = register - source_register
            state.register_delta = select(mode, register - source_register, state.register_delta)
        state.modes |= mode << (4 * field)
        _update_lists(state, field, bank, register)
        result |= pack_register(register, field)
    shape_state.header = result
    return result


@inlined
def code_step_registers(coder: RansCoder, state: RegisterState, step: ScriptStep) -> None:
    """Code or predict the registers of the records that `step` appends. Their shape IDs must already be stored."""
    records, event = state.records[state.index :][: step.length], step.event
    if not records:
        if event == JUMP_BACK:
            fill(state.register_deltas[CURRENT_BLOCK], 0)
        return
    if event > RUN or event & REGISTERS_DIFFER:
        records[0].header = _code_registers(coder, state, step, records[0].header)
    else:
        for offset, record in enumerate(records):
            record.header = predict_header(state, step.region, step.source + offset)
        for record in records[max(len(records) - RUN_TAIL_LENGTH, 0) :]:
            _observe_header(state, record.header)
    state.index, state.previous_modes, state.modes = state.index + len(records), state.modes, 0
