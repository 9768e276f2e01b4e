"""The front end for NVIDIA's SASS from sm_70 onward.

A record starts three bytes before its instruction, so that it includes the control bits of the previous instruction.
The stall count in those bits depends on the registers that the current instruction reads.
"""

from typing import Annotated

from multidiff.core.codecs.instructions.front_ends.builder import (
    InstructionBuilder,
    append_zero_bits,
    extract_bits,
    extract_signed_bits,
    peek_bits,
)
from multidiff.core.codecs.instructions.records import BRANCH, FIRST_VALUE, FIRST_WRITTEN, OFFSET, PLAIN, SCHEDULE
from multidiff.core.language import (
    U8,
    U16,
    Bytes,
    Struct,
    Table,
    helper,
    inlined,
)
from multidiff.core.language.primitives import load

INSTRUCTION_SIZE, _CONTROL_SIZE = 16, 3
OPCODE_COUNT = 1 << 12
_GENERAL, _UNIFORM, _PREDICATE = 1, 2, 3
_ZERO_REGISTER, _TRUE_PREDICATE = 255, 7

# These are bit positions in a record.
_STALL, _BARRIERS, _WAIT, _REUSE = 1, 6, 12, 18
_OPCODE = 8 * _CONTROL_SIZE
_GUARD, _DESTINATION, _SOURCE_A, _SOURCE_B, _SOURCE_C = (_OPCODE + bit for bit in (12, 16, 24, 32, 64))
_PREDICATE_WRITTEN, _PREDICATE_READ = _OPCODE + 81, _OPCODE + 87

# The top three bits of an opcode select the type of its second operand.
_REGISTER_FORM, _IMMEDIATE_FORMS, _CONSTANT_FORMS = 1, (2, 4), (3, 5)
_FIRST_UNIFORM, _FIRST_SPECIAL, _FIRST_CONTROL, _FIRST_MEMORY = 0x080, 0x100, 0x118, 0x180
_LOAD_CONSTANT, _LOAD_UNIFORM_CONSTANT = 0xB82, 0x7AC
_BRANCHES = (0x143, 0x144, 0x145, 0x147, 0x14E, 0x150)
_WRITE_PREDICATES = (0x0B, 0x0C, 0x10, 0x11, 0x12, 0x1C, 0x25, 0x2A, 0x34, 0x35, 0x8C, 0x90, 0x91)
_READ_PREDICATES = (0x07, 0x08, 0x0B, 0x0C, 0x10, 0x11, 0x1C, 0x24, 0x35, 0x87, 0x90, 0x91, 0x147)


class OpcodeUsage(Struct):
    """The bitwise OR of all records of each opcode. It distinguishes an unused field from R0, which is also zero."""

    bits: Annotated[Table[U8], OPCODE_COUNT, INSTRUCTION_SIZE]


@helper
def collect_used_bits(usage: OpcodeUsage, code: Bytes) -> None:
    for start in range(0, len(code) - INSTRUCTION_SIZE + 1, INSTRUCTION_SIZE):
        used_bits = usage.bits[load(U16, code, start) & (OPCODE_COUNT - 1)]
        for offset in range(INSTRUCTION_SIZE - _CONTROL_SIZE):
            used_bits[_CONTROL_SIZE + offset] |= code[start + offset]


@helper
def get_length(offset: int) -> int:
    return INSTRUCTION_SIZE if offset else INSTRUCTION_SIZE - _CONTROL_SIZE


@inlined
def _extract_register(builder: InstructionBuilder, used_bits: Bytes, field: int, bank: int, bit: int) -> None:
    if used_bits[bit // 8] and peek_bits(builder, bit, 8) != _ZERO_REGISTER:
        extract_bits(builder, field, bank, bit, 8)


@helper
def extract_fields(builder: InstructionBuilder, usage: OpcodeUsage) -> None:
    extract_bits(builder, FIRST_VALUE + 1, SCHEDULE, _STALL, 5)
    extract_bits(builder, FIRST_VALUE + 1, SCHEDULE, _REUSE, 4)
    extract_bits(builder, FIRST_VALUE + 1, SCHEDULE, _WAIT, 6)
    extract_bits(builder, FIRST_VALUE + 1, SCHEDULE, _BARRIERS, 6, 0x3F)
    opcode = peek_bits(builder, _OPCODE, 12)
    operation, form, used_bits = opcode & 0x1FF, opcode >> 9, usage.bits[opcode]
    builder.shape.operation = operation
    is_uniform = _FIRST_UNIFORM <= operation < _FIRST_SPECIAL or opcode == _LOAD_UNIFORM_CONSTANT
    bank = _UNIFORM if is_uniform else _GENERAL

    if peek_bits(builder, _GUARD, 3) != _TRUE_PREDICATE:
        extract_bits(builder, 3, _PREDICATE, _GUARD, 3)
    elif operation in _READ_PREDICATES and peek_bits(builder, _PREDICATE_READ, 3) != _TRUE_PREDICATE:
        extract_bits(builder, 3, _PREDICATE, _PREDICATE_READ, 3)
    if operation in _BRANCHES:
        # From sm_90 onward, the low bits of a branch distance occupy the destination field.
        is_split = used_bits[_DESTINATION // 8] != 0 and operation in (0x144, 0x147, 0x150)
        append_zero_bits(builder, FIRST_VALUE, 4)
        if is_split:
            extract_bits(builder, FIRST_VALUE, BRANCH, _DESTINATION + 2, 6)
            extract_signed_bits(builder, FIRST_VALUE, BRANCH, _SOURCE_B + 2, 22)
        else:
            extract_signed_bits(builder, FIRST_VALUE, BRANCH, _SOURCE_B + 4, 28)
        return
    if operation in _WRITE_PREDICATES and peek_bits(builder, _PREDICATE_WRITTEN, 3) != _TRUE_PREDICATE:
        extract_bits(builder, FIRST_WRITTEN + 1, _PREDICATE, _PREDICATE_WRITTEN, 3)
    _extract_register(builder, used_bits, FIRST_WRITTEN, bank, _DESTINATION)
    _extract_register(builder, used_bits, 0, bank, _SOURCE_A)
    _extract_register(builder, used_bits, 2, bank, _SOURCE_C)
    if opcode == _LOAD_CONSTANT or opcode == _LOAD_UNIFORM_CONSTANT:
        extract_bits(builder, FIRST_VALUE, OFFSET, _SOURCE_B + (6 if opcode == _LOAD_CONSTANT else 5), 16)
    elif operation >= _FIRST_MEMORY:
        _extract_register(builder, used_bits, 1, _UNIFORM if operation == _FIRST_MEMORY + 1 else bank, _SOURCE_B)
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, _SOURCE_B + 8, 24)
    elif form in _IMMEDIATE_FORMS:
        if operation < _FIRST_CONTROL:
            extract_signed_bits(builder, FIRST_VALUE, PLAIN, _SOURCE_B, 32)
    elif form in _CONSTANT_FORMS:
        extract_bits(builder, FIRST_VALUE, OFFSET, _SOURCE_B + 8, 14)
    else:
        _extract_register(builder, used_bits, 1, bank if form == _REGISTER_FORM else _UNIFORM, _SOURCE_B)
