"""The front end for NVIDIA's SASS from sm_50 to sm_62.

Each 32-byte group consists of a control word and three instructions. The control word holds three schedules, but a
record has only two values, so the word is split into two records.
"""

import numpy as np

from multidiff.core.codecs.instructions.front_ends.builder import (
    InstructionBuilder,
    append_zero_bits,
    extract_bits,
    extract_signed_bits,
    peek_bits,
)
from multidiff.core.codecs.instructions.records import BRANCH, FIRST_VALUE, FIRST_WRITTEN, OFFSET, PLAIN, SCHEDULE
from multidiff.core.language import helper, inlined

_GROUP_SIZE, _INSTRUCTION_SIZE, _FIRST_CONTROL_SIZE = 32, 8, 5
_FIRST_CONTROL, _SECOND_CONTROL = 0xFFFF, 0xFFFE
"""Operation IDs for the two records of a control word. No instruction has these IDs."""
_GENERAL, _PREDICATE = 1, 3
_ZERO_REGISTER, _TRUE_PREDICATE = 255, 7

# Bit positions in a schedule (first line) and in an instruction (second line).
_BARRIERS, _WAIT, _REUSE, _SCHEDULE_BITS = 5, 11, 17, 21
_DESTINATION, _PREDICATE_WRITTEN, _SOURCE_A, _GUARD, _SOURCE_B, _SOURCE_C, _OPCODE, _SIGN = 0, 3, 8, 16, 20, 39, 51, 56

# Operand flags: how an instruction uses its registers (first line), and the type of the non-register operand at
# `_SOURCE_B` (second line).
_WRITES, _STORES, _SETS_PREDICATE, _READS_A, _READS_B, _READS_C, _READS_PREDICATE = (1 << bit for bit in range(7))
_CONSTANT, _CONSTANT_OFFSET, _DISPLACEMENT, _BRANCH, _SHORT, _IMMEDIATE, _LONG = (1 << bit for bit in range(7, 14))
_BINARY = _WRITES | _READS_A
_OPERANDS, _OPERATIONS = np.zeros(1 << 13, np.uint16), np.arange(1 << 13, dtype=np.uint16)
"""The operand flags and the operation ID for each opcode, which is the top 13 bits of an instruction."""


def _get_opcode_slice(first: int, last: int = 0) -> slice:
    """Return the table slice for opcodes `first` to `last`, which are given as the top 16 bits of an instruction."""
    return slice(first >> 3, (max(first, last) >> 3) + 1)


def _init_arithmetic_opcodes() -> None:
    """Fill the tables for each arithmetic opcode, whose second operand is a register, a constant or an immediate."""
    _OPERANDS[_get_opcode_slice(0x5800, 0x5CFF)] = _BINARY
    three_sources = ((0x5980, 0x5B4F), (0x5B70, 0x5B7F), (0x5BA0, 0x5BAF), (0x5BC0, 0x5BFF), (0x5CC0,), (0x5CF8,))
    for operations in three_sources:
        _OPERANDS[_get_opcode_slice(*operations)] |= _READS_C
    for comparison in (0x5B60, 0x5B80, 0x5BB0):
        _OPERANDS[_get_opcode_slice(comparison, comparison + 8)] = _SETS_PREDICATE | _READS_A | _READS_PREDICATE
    for move_or_conversion in (0x5C98, 0x5CA8, 0x5CB0, 0x5CB8, 0x5CE0):
        _OPERANDS[_get_opcode_slice(move_or_conversion)] = _WRITES
    select, multiply_halves = _get_opcode_slice(0x5CA0), _get_opcode_slice(0x5B00, 0x5B3F)
    _OPERANDS[select] |= _READS_PREDICATE
    _OPERATIONS[multiply_halves] = multiply_halves.start
    for row, first_opcode in enumerate(range(0x5800, 0x5D00, 0x100)):
        register_form, immediate = _get_opcode_slice(first_opcode, first_opcode + 0xFF), 0x3000 + 0x200 * row
        for form, operand in (
            (first_opcode - 0x1000, _CONSTANT),
            (immediate, _IMMEDIATE),
            (immediate + 0x100, _IMMEDIATE),
        ):
            _OPERANDS[_get_opcode_slice(form, form + 0xFF)] = _OPERANDS[register_form] | operand
            _OPERATIONS[_get_opcode_slice(form, form + 0xFF)] = _OPERATIONS[register_form]
        _OPERANDS[register_form] |= _READS_B
    for opcode_range in ((0x4E00, 0x4FFF), (0x5100, 0x53FF)):
        _OPERANDS[_get_opcode_slice(*opcode_range)] = _BINARY | _READS_C | _CONSTANT
    _OPERATIONS[_get_opcode_slice(0x4E00, 0x4FFF)] = multiply_halves.start
    _OPERANDS[_get_opcode_slice(0x3600, 0x363F)] = _BINARY | _READS_C | _SHORT


def _init_other_opcodes() -> None:
    _OPERANDS[_get_opcode_slice(0x0000, 0x2FFF)] = _BINARY | _LONG
    _OPERANDS[_get_opcode_slice(0x0100, 0x01FF)] = _WRITES | _LONG
    _OPERATIONS[_get_opcode_slice(0x0000, 0x2FFF)] &= 0xFFE0
    _OPERANDS[_get_opcode_slice(0x5080)] = _BINARY
    _OPERANDS[_get_opcode_slice(0xC000, 0xDFFF)] = _OPERANDS[_get_opcode_slice(0xEF10)] = _BINARY | _READS_B
    _OPERANDS[_get_opcode_slice(0xE200, 0xE2FF)] = _BRANCH
    for opcode_range in ((0x8000, 0x9FFF), (0xEB00, 0xEF0F), (0xEF40, 0xEF48)):
        _OPERANDS[_get_opcode_slice(*opcode_range)] = _BINARY | _DISPLACEMENT
    for opcode_range in ((0xA000, 0xBFFF), (0xEED8, 0xEEDF), (0xEF50, 0xEF58)):
        _OPERANDS[_get_opcode_slice(*opcode_range)] = _STORES | _READS_A | _DISPLACEMENT
    _OPERANDS[_get_opcode_slice(0xEF90)], _OPERANDS[_get_opcode_slice(0xF0C8)] = _BINARY | _CONSTANT_OFFSET, _WRITES


_init_arithmetic_opcodes()
_init_other_opcodes()


@helper
def get_length(offset: int) -> int:
    group_offset = offset % _GROUP_SIZE
    return _INSTRUCTION_SIZE - group_offset % _INSTRUCTION_SIZE if group_offset else _FIRST_CONTROL_SIZE


@inlined
def _extract_schedule(builder: InstructionBuilder, field: int, bit: int, reuse_bits: int) -> None:
    extract_bits(builder, field, SCHEDULE, bit, 5)
    extract_bits(builder, field, SCHEDULE, bit + _REUSE, reuse_bits)
    if reuse_bits < 4:
        append_zero_bits(builder, field, 4 - reuse_bits)
    extract_bits(builder, field, SCHEDULE, bit + _WAIT, 6)
    extract_bits(builder, field, SCHEDULE, bit + _BARRIERS, 6, 0x3F)


@inlined
def _extract_register(builder: InstructionBuilder, is_used: int, field: int, bit: int) -> None:
    if is_used and peek_bits(builder, bit, 8) != _ZERO_REGISTER:
        extract_bits(builder, field, _GENERAL, bit, 8)


@helper
def _extract_registers(builder: InstructionBuilder, operand_flags: int) -> None:
    if peek_bits(builder, _GUARD, 3) != _TRUE_PREDICATE:
        extract_bits(builder, 3, _PREDICATE, _GUARD, 3)
    elif operand_flags & _READS_PREDICATE and peek_bits(builder, _SOURCE_C, 3) != _TRUE_PREDICATE:
        extract_bits(builder, 3, _PREDICATE, _SOURCE_C, 3)
    if operand_flags & _SETS_PREDICATE:
        extract_bits(builder, FIRST_WRITTEN + 1, _PREDICATE, _PREDICATE_WRITTEN, 3)
    _extract_register(builder, operand_flags & _WRITES, FIRST_WRITTEN, _DESTINATION)
    _extract_register(builder, operand_flags & _READS_A, 0, _SOURCE_A)
    _extract_register(builder, operand_flags & _READS_B, 1, _SOURCE_B)
    _extract_register(builder, operand_flags & _READS_C, 2, _SOURCE_C)
    _extract_register(builder, operand_flags & _STORES, 2, _DESTINATION)


@helper
def _extract_value(builder: InstructionBuilder, operand_flags: int) -> None:
    if operand_flags & (_CONSTANT | _CONSTANT_OFFSET):
        extract_bits(builder, FIRST_VALUE, OFFSET, _SOURCE_B, 14 if operand_flags & _CONSTANT else 16)
    elif operand_flags & (_DISPLACEMENT | _BRANCH):
        extract_signed_bits(builder, FIRST_VALUE, BRANCH if operand_flags & _BRANCH else OFFSET, _SOURCE_B, 24)
    elif operand_flags & _SHORT:
        extract_bits(builder, FIRST_VALUE, PLAIN, _SOURCE_B, 16)
    elif operand_flags & _IMMEDIATE:
        extract_bits(builder, FIRST_VALUE, PLAIN, _SOURCE_B, 19)
        extract_signed_bits(builder, FIRST_VALUE, PLAIN, _SIGN, 1)
    elif operand_flags & _LONG:
        extract_signed_bits(builder, FIRST_VALUE, PLAIN, _SOURCE_B, 32)


@helper
def extract_fields(builder: InstructionBuilder, length: int) -> None:
    if length == _INSTRUCTION_SIZE:
        opcode = peek_bits(builder, _OPCODE, 13)
        builder.shape.operation = _OPERATIONS[opcode]
        _extract_registers(builder, _OPERANDS[opcode])
        _extract_value(builder, _OPERANDS[opcode])
    elif length == _FIRST_CONTROL_SIZE:
        # The last two bits of the second schedule are in the next record, and remain in that record's shape.
        builder.shape.operation = _FIRST_CONTROL
        _extract_schedule(builder, FIRST_VALUE, 0, 4)
        _extract_schedule(builder, FIRST_VALUE + 1, _SCHEDULE_BITS, 2)
    else:
        builder.shape.operation = _SECOND_CONTROL
        _extract_schedule(builder, FIRST_VALUE + 1, 2 * _SCHEDULE_BITS - 8 * _FIRST_CONTROL_SIZE, 4)
