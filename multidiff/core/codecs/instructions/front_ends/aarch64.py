"""The front end for AArch64, including NEON and SVE.

An AArch64 branch is relative to its own start, so its record refers to the instruction after the target. This constant
offset does not affect compression.
"""

from multidiff.core.codecs.instructions.front_ends.builder import (
    InstructionBuilder,
    append_zero_bits,
    extract_bits,
    extract_signed_bits,
    peek_bits,
)
from multidiff.core.codecs.instructions.records import (
    ADDRESS,
    FIRST_VALUE,
    FIRST_WRITTEN,
    OFFSET,
    PAGE,
    PAGE_BITS,
    PLAIN,
    WORD_BRANCH,
)
from multidiff.core.language import helper
from multidiff.core.support.words import hash_word

INSTRUCTION_SIZE = 4
_GENERAL, _VECTOR = 1, 2
_SPECIAL_REGISTER = 31
_RD, _RN, _RA, _RM = 0, 5, 10, 16

# Values of bits 25 to 23 in an instruction with an immediate operand.
_ADD, _LOGICAL, _MOVE_WIDE, _BITFIELD, _EXTRACT = 2, 4, 5, 6, 7
# Values of bits 29 to 27 in a load or store instruction.
_LITERAL, _PAIR, _SINGLE = 3, 5, 7


@helper
def _extract_register(builder: InstructionBuilder, field: int, bank: int, bit: int) -> None:
    """Extract a register field, except that the stack pointer and the zero register remain in the shape."""
    if bank != _GENERAL or peek_bits(builder, bit, 5) != _SPECIAL_REGISTER:
        extract_bits(builder, field, bank, bit, 5)


@helper
def _get_special_register_flags(word: int) -> int:
    """Return a flag each for Rd and Rn being 31, which makes an encoding a compare, move or stack adjustment."""
    return ((word >> _RD) & 31 == _SPECIAL_REGISTER) + 2 * ((word >> _RN) & 31 == _SPECIAL_REGISTER)


@helper
def _extract_address(builder: InstructionBuilder, bit: int, width: int) -> None:
    append_zero_bits(builder, FIRST_VALUE, 2)
    extract_signed_bits(builder, FIRST_VALUE, ADDRESS, bit, width)
    builder.fields[FIRST_VALUE] += builder.end_address


@helper
def _extract_immediate_form_fields(builder: InstructionBuilder, word: int) -> int:
    """Extract the fields. Like the other `_extract_*_fields` helpers, return the bits that identify the operation."""
    group = (word >> 23) & 7
    _extract_register(builder, FIRST_WRITTEN, _GENERAL, _RD)
    if group < _ADD:
        is_page = word >> 31
        extract_bits(builder, FIRST_VALUE, PAGE, 29, 2)
        extract_signed_bits(builder, FIRST_VALUE, PAGE if is_page else ADDRESS, 5, 19)
        builder.fields[FIRST_VALUE] += (builder.end_address - 1) >> PAGE_BITS if is_page else builder.end_address
        return word & 0x9F000000
    if group == _MOVE_WIDE:
        extract_bits(builder, FIRST_VALUE, PLAIN, 5, 16)
        return word & 0x7F800000
    _extract_register(builder, 0, _GENERAL, _RN)
    if group == _ADD:
        extract_bits(builder, FIRST_VALUE, PLAIN if (word >> 29) & 3 else OFFSET, 10, 12)
    elif group == _EXTRACT:
        _extract_register(builder, 1, _GENERAL, _RM)
    elif group in (_LOGICAL, _BITFIELD):
        extract_bits(builder, FIRST_VALUE, PLAIN, 10, 12)
    return (word & 0xFF800000) | _get_special_register_flags(word)


@helper
def _extract_branch_fields(builder: InstructionBuilder, word: int) -> int:
    if word & 0xFC000000 == 0x94000000:
        _extract_address(builder, 0, 26)
        return word & 0xFC000000
    if word & 0xFC000000 == 0x14000000:
        extract_signed_bits(builder, FIRST_VALUE, WORD_BRANCH, 0, 26)
        return word & 0xFC000000
    if word & 0xFF000000 == 0x54000000:
        extract_signed_bits(builder, FIRST_VALUE, WORD_BRANCH, 5, 19)
        return word & 0xFF00000F
    if word & 0x7C000000 == 0x34000000:
        is_bit_test = (word >> 25) & 1
        _extract_register(builder, 0, _GENERAL, _RD)
        extract_signed_bits(builder, FIRST_VALUE, WORD_BRANCH, 5, 14 if is_bit_test else 19)
        if is_bit_test:
            extract_bits(builder, FIRST_VALUE + 1, PLAIN, 19, 5)
        return word & 0x7F000000
    if word & 0xFFDFFC1F == 0xD61F0000:
        _extract_register(builder, 0, _GENERAL, _RN)
    return word & 0xFFFFF000


@helper
def _extract_memory_fields(builder: InstructionBuilder, word: int) -> int:
    group, bank = (word >> 27) & 7, _VECTOR if (word >> 26) & 1 else _GENERAL
    is_literal = group == _LITERAL and not (word >> 24) & 1
    is_load = is_literal or (word >> 22) & (3 if group == _SINGLE and bank == _GENERAL else 1) != 0
    _extract_register(builder, FIRST_WRITTEN if is_load else 1 if group == _PAIR else 2, bank, _RD)
    if is_literal:
        _extract_address(builder, 5, 19)
        return word & 0xFF000000
    _extract_register(builder, 0, _GENERAL, _RN)
    if group == _PAIR:
        _extract_register(builder, FIRST_WRITTEN + 1 if is_load else 3, bank, _RA)
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, 15, 7)
    elif group == _SINGLE and (word >> 24) & 1:
        extract_bits(builder, FIRST_VALUE, OFFSET, 10, 12)
    elif group == _SINGLE and not (word >> 21) & 1:
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, 12, 9)
    elif group == _SINGLE or (word >> 23) & 1:
        _extract_register(builder, 1, _GENERAL, _RM)
    return (word & 0x7C400000) | (_get_special_register_flags(word) & 2)


@helper
def _extract_register_form_fields(builder: InstructionBuilder, word: int) -> int:
    is_comparison, has_one_source = word & 0x1FE00000 == 0x1A400000, word & 0x5FE00000 == 0x5AC00000
    if not is_comparison:
        _extract_register(builder, FIRST_WRITTEN, _GENERAL, _RD)
    _extract_register(builder, 0, _GENERAL, _RN)
    if is_comparison and (word >> 11) & 1:
        extract_bits(builder, FIRST_VALUE, PLAIN, _RM, 5)
    elif not has_one_source:
        _extract_register(builder, 1, _GENERAL, _RM)
    if word & 0x1F000000 == 0x1B000000:
        _extract_register(builder, 2, _GENERAL, _RA)
    return (word & 0xFFE00000) | _get_special_register_flags(word)


@helper
def _extract_vector_fields(builder: InstructionBuilder, word: int) -> int:
    is_float = word & 0x5F200000 == 0x1E200000
    if word & 0x9FF80400 == 0x0F000400 or (is_float and word & 0x1C00 == 0x1000):
        _extract_register(builder, FIRST_WRITTEN, _VECTOR, _RD)
        extract_bits(builder, FIRST_VALUE, PLAIN, 13 if is_float else 5, 8 if is_float else 5)
        return word & 0xFFE00400
    is_conversion, is_copy = is_float and not word & 0xFC00, word & 0x8FE08400 == 0x0E000400
    conversion, copy_kind = (word >> 16) & 7, (word >> 11) & 15
    reads_general = (
        conversion in (2, 3, 7) if is_conversion else is_copy and not (word >> 29) & 1 and copy_kind in (1, 3)
    )
    writes_general = not reads_general if is_conversion else is_copy and not (word >> 29) & 1 and copy_kind in (5, 7)
    is_comparison = is_float and word & 0x3C00 == 0x2000
    if not is_comparison:
        _extract_register(builder, FIRST_WRITTEN, _GENERAL if writes_general else _VECTOR, _RD)
    _extract_register(builder, 0, _GENERAL if reads_general else _VECTOR, _RN)
    if word & 0x5F000000 == 0x1F000000:
        _extract_register(builder, 1, _VECTOR, _RM)
        _extract_register(builder, 2, _VECTOR, _RA)
        return word & 0xFFE08000
    is_shift = word & 0x0F800400 == 0x0F000400
    has_one_source = word & 0x7C00 == 0x4000 if is_float else word & 0x0F200C00 == 0x0E200800
    if is_conversion or has_one_source:
        return word & 0xFFFFFC00
    if not is_copy and not is_shift:
        _extract_register(builder, 1, _VECTOR, _RM)
    is_by_element = word & 0x0F000400 == 0x0F000000
    return word & (0x3F00F400 if is_by_element else 0x3F20FC00)


@helper
def _extract_sve_fields(builder: InstructionBuilder, word: int) -> int:
    is_memory, is_store = word >> 31, word >> 29 == 7
    _extract_register(builder, 2 if is_store else FIRST_WRITTEN, _VECTOR, _RD)
    _extract_register(builder, 0, _GENERAL if is_memory else _VECTOR, _RN)
    if is_memory and (word >> 13) & 7 == 2:
        _extract_register(builder, 1, _GENERAL, _RM)
    elif is_memory:
        extract_bits(builder, FIRST_VALUE, OFFSET, _RM, 4)
    elif (word >> 21) & 1 or word >> 24 in (0x44, 0x45):
        _extract_register(builder, 1, _VECTOR, _RM)
    return word & 0xFF20E000


@helper
def extract_fields(builder: InstructionBuilder) -> None:
    word = peek_bits(builder, 0, 32)
    group = (word >> 25) & 15
    if group >> 1 == 0b100:
        operation = _extract_immediate_form_fields(builder, word)
    elif group >> 1 == 0b101:
        operation = _extract_branch_fields(builder, word)
    elif group & 0b101 == 0b100:
        operation = _extract_memory_fields(builder, word)
    elif group & 0b111 == 0b101:
        operation = _extract_register_form_fields(builder, word)
    elif group & 0b111 == 0b111:
        operation = _extract_vector_fields(builder, word)
    else:
        operation = _extract_sve_fields(builder, word) if group == 0b0010 else 0
    builder.shape.operation = ((operation >> 24) << 8) | hash_word(operation, 8)
