"""Derives keys and dataflow information for every record, including inherited ones, and tracks register accesses."""

from typing import Annotated

from multidiff.core.codecs.instructions.mixed.field_coder import ABSENT
from multidiff.core.codecs.instructions.records import (
    BANK_COUNT,
    FIRST_WRITTEN,
    REGISTER_COUNT,
    SHAPE_MASK,
    CodeState,
    InstructionRecord,
    Shape,
    compute_strides,
    get_register,
    get_register_mask,
    get_role,
    hash_pair,
    pop_field,
)
from multidiff.core.language import I32, U8, U16, Span, Struct, Words, helper, inlined
from multidiff.core.support.arena import Arena, allocate_span, allocate_zeros
from multidiff.core.support.words import count_trailing_zeros, hash_word

KEY_PADDING = 160
"""The padding at both ends of each key array, which lets a window extend past either end."""
_NEVER = -(1 << 30)
_MAX_LINK_DISTANCE = (1 << 13) - 1
_MAX_DATAFLOW_LINK = 16 << 3
_MIN_USES_FOR_WIDTH = 6
LOOKUP_COUNT, _LOOKUP_BITS = 4, 17


class RegisterLinks(Struct):
    previous_accesses: Annotated[Span[U16], REGISTER_COUNT]
    """For each register field, `(distance << 3 | field) + 1` of the register's previous access, or 0 if it is too far.
    """
    last_use_mask: U8
    """One bit for each register field whose next known access overwrites the register."""


class MixedRegisterState(Struct):
    accessed_at: int
    access_field: int
    written_at: int
    writer: int
    """The operation index of the last instruction that wrote the register."""
    read_count: int
    """The number of reads since the last write."""
    liveness: int
    value: int
    stride: int
    """`value` and `stride` track value 0 of the instructions that have this register in field 0."""


class ShapeHistory(Struct):
    """The properties and usage statistics of one shape."""

    roles: int
    operation: int
    """The operation index. Operations are indexed in the order of their first shapes."""
    variant: int
    """The index of this shape among the shapes of its operation."""
    use_count: int
    header_bits: int
    """The bitwise OR of the headers of all records with this shape."""
    header: int
    values: int
    strides: int
    index: int
    previous_header: int
    next_id: int
    """The ID of the shape that most recently followed this one."""
    replacement: int
    """The shape that was most recently coded where the best model's inherited match had this shape."""
    schedule: int
    """The most recent schedule of this shape, which was stored in the following record."""


class OperationHistory(Struct):
    opcode: int
    """The value of `Shape.operation`."""
    variants: Span[U16]
    recent_variants: Annotated[Words, 2]
    next_id: int
    """The index of the operation that most recently followed this one."""


class RecordHistory(Struct):
    records: Span[InstructionRecord]
    inherited_count: int
    index: int
    """The index of the record that is being coded."""
    shape_histories: Span[ShapeHistory]
    operations: Span[OperationHistory]
    links: Span[RegisterLinks]
    operation_keys: Span[U16]
    shape_keys: Span[U16]
    dataflow_keys: Span[U16]
    """A hash of each record's shape and links, which is invariant under register renaming."""
    record_keys: Span[U16]
    trigram_keys: Span[U16]
    """A hash of the last three operations at each record."""
    recent_operations: int
    recent_shapes: int
    recent_dataflows: int
    dataflow_hash: int
    record_hash: int
    registers: Annotated[Span[MixedRegisterState], BANK_COUNT * 256]
    lookup_table: Annotated[Span[I32], LOOKUP_COUNT << _LOOKUP_BITS]
    """Maps the hash of a context to the index of the most recent record that followed that context."""
    lookup_results: Annotated[Words, LOOKUP_COUNT]
    """The results from `lookup_table` for the record that is being coded."""


@helper
def _index_operations(history: RecordHistory, shapes: Span[Shape], arena: Arena) -> None:
    operation_indexes, counts = allocate_zeros(arena, I32, 1 << 16), allocate_zeros(arena, int, len(shapes))
    operations, count = allocate_zeros(arena, OperationHistory, len(shapes)), 0
    for index, shape in enumerate(shapes):
        if not operation_indexes[shape.operation]:
            operations[count].opcode, count = shape.operation, count + 1
            operation_indexes[shape.operation] = count
        shape_history = history.shape_histories[index]
        shape_history.roles = shape.roles
        shape_history.operation = operation_indexes[shape.operation] - 1
        shape_history.replacement = index
        shape_history.variant = counts[shape_history.operation]
        counts[shape_history.operation] += 1
    history.operations, variants = operations[:count], allocate_span(arena, U16, len(shapes))
    for index, operation in enumerate(history.operations):
        operation.variants, variants = variants[: counts[index]], variants[counts[index] :]
        operation.recent_variants[0] = operation.recent_variants[1] = ABSENT
    for index, shape_history in enumerate(history.shape_histories):
        operations[shape_history.operation].variants[shape_history.variant] = index


@helper
def start_history(history: RecordHistory, code: CodeState, arena: Arena) -> None:
    history.records, history.inherited_count = code.records, code.inherited_count
    history.shape_histories = allocate_zeros(arena, ShapeHistory, len(code.shapes))
    _index_operations(history, code.shapes, arena)
    history.links = allocate_zeros(arena, RegisterLinks, len(code.records))
    size = len(code.records) + 2 * KEY_PADDING
    history.operation_keys, history.shape_keys = allocate_zeros(arena, U16, size), allocate_zeros(arena, U16, size)
    history.dataflow_keys, history.record_keys = allocate_zeros(arena, U16, size), allocate_zeros(arena, U16, size)
    history.trigram_keys = allocate_zeros(arena, U16, size)
    for register in history.registers:
        register.accessed_at = register.written_at = _NEVER


@inlined
def get_register_state(history: RecordHistory, bank: int, register: int) -> MixedRegisterState:
    return history.registers[(bank << 8) | (register & 0xFF)]


@inlined
def estimate_operand_width(shape_history: ShapeHistory, field: int) -> int:
    """Return how many registers `field` probably spans, inferred from alignment, since wide operands are aligned."""
    return (
        1 << count_trailing_zeros(get_register(shape_history.header_bits, field) | 4)
        if shape_history.use_count >= _MIN_USES_FOR_WIDTH
        else 1
    )


@inlined
def compute_link(register: MixedRegisterState, index: int) -> int:
    distance = index - register.accessed_at
    return ((distance << 3) | register.access_field) + 1 if distance < _MAX_LINK_DISTANCE else 0


@helper
def record_register_access(
    history: RecordHistory, shape_history: ShapeHistory, field: int, first_register: int, liveness: int
) -> None:
    bank, index = get_role(shape_history.roles, field), history.index
    history.links[index].previous_accesses[field] = compute_link(
        get_register_state(history, bank, first_register), index
    )
    for register_offset in range(estimate_operand_width(shape_history, field)):
        register = get_register_state(history, bank, first_register + register_offset)
        if field >= FIRST_WRITTEN:
            if register.accessed_at >= 0:
                history.links[register.accessed_at].last_use_mask |= 1 << register.access_field
            register.written_at, register.writer, register.read_count = index, shape_history.operation, 0
        else:
            register.read_count += 1
        register.accessed_at, register.access_field, register.liveness = index, field, liveness


@inlined
def _look_up_context(history: RecordHistory, table_index: int, key: int) -> None:
    slot = (table_index << _LOOKUP_BITS) + hash_word(key, _LOOKUP_BITS)
    history.lookup_results[table_index], history.lookup_table[slot] = history.lookup_table[slot], history.index


@helper
def add_record_to_history(history: RecordHistory) -> None:
    """Add the current record, whose register accesses must already be recorded, and advance `history.index`."""
    index, record = history.index, history.records[history.index]
    shape, links = record.header & SHAPE_MASK, history.links[index].previous_accesses
    shape_history = history.shape_histories[shape]
    shape_history.strides = compute_strides(shape_history.values, record.values)
    shape_history.previous_header = shape_history.header
    shape_history.header = record.header
    shape_history.values = record.values
    shape_history.index = index
    shape_history.use_count = shape_history.use_count + 1
    shape_history.header_bits = shape_history.header_bits | record.header
    recent_variants = history.operations[shape_history.operation].recent_variants
    if recent_variants[0] != shape:
        recent_variants[0], recent_variants[1] = shape, recent_variants[0]
    dataflow = shape
    for field in range(FIRST_WRITTEN):
        dataflow = hash_pair(dataflow, links[field] * (links[field] < _MAX_DATAFLOW_LINK))
    dataflow, record_key = hash_word(dataflow, 16), hash_word(hash_pair(record.header, record.values), 16)
    history.recent_operations = (history.recent_operations << 8) + shape_history.operation
    history.recent_shapes = (history.recent_shapes << 16) | shape
    history.recent_dataflows = (history.recent_dataflows << 16) | dataflow
    history.dataflow_hash = (history.dataflow_hash << 3) + dataflow
    history.record_hash = (history.record_hash << 4) + record_key
    history.operation_keys[KEY_PADDING + index] = shape_history.operation
    history.shape_keys[KEY_PADDING + index] = shape
    history.dataflow_keys[KEY_PADDING + index], history.record_keys[KEY_PADDING + index] = dataflow, record_key
    history.trigram_keys[KEY_PADDING + index] = hash_word(history.recent_operations & 0xFFFFFF, 16)
    history.index += 1
    # The four contexts are the last 16 records, 16 dataflow keys, 5 operations and 3 dataflow keys.
    _look_up_context(history, 0, history.record_hash)
    _look_up_context(history, 1, history.dataflow_hash << 16)
    _look_up_context(history, 2, history.recent_operations << 24)
    _look_up_context(history, 3, history.recent_dataflows << 16)


@helper
def add_ancestors_to_history(history: RecordHistory) -> None:
    for record in history.records[: history.inherited_count]:
        shape_history = history.shape_histories[record.header & SHAPE_MASK]
        remaining_fields = get_register_mask(shape_history.roles)
        while remaining_fields:
            field, remaining_fields = pop_field(remaining_fields)
            record_register_access(history, shape_history, field, get_register(record.header, field), 0)
        add_record_to_history(history)
