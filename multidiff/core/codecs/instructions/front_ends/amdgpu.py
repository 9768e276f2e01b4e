"""The front end for AMDGPU, from GFX8 to GFX12. GFX9 has the same encodings as GFX8."""

from multidiff.core.codecs.instructions.front_ends.builder import (
    InstructionBuilder,
    extract_bits,
    extract_signed_bits,
    peek_bits,
)
from multidiff.core.codecs.instructions.records import FIRST_VALUE, FIRST_WRITTEN, OFFSET, PLAIN, WORD_BRANCH
from multidiff.core.codecs.interface import Kind
from multidiff.core.language import (
    helper,
)

_VECTOR, _SCALAR, _CONSTANT = 1, 2, 3
_DPP8, _DPP8_FETCHING, _SDWA, _DPP, _LITERAL = 233, 234, 249, 250, 255
_FIRST_SPECIAL, _FIRST_CONSTANT, _LAST_CONSTANT = 106, 128, 208

# The top two bits of a scalar instruction, and the top four bits of a scalar instruction with a 16-bit constant.
_SCALAR_ALU, _SOPK = 2, 0xB
# Encodings that are identified by the top eight bits of the first word.
_GFX11_VOP3P, _GFX11_LDSDIR = 0xCC, 0xCE
# Scalar encodings that are identified by the top nine bits.
_SOP1, _SOPC, _SOPP = 0x17D, 0x17E, 0x17F
# Vector encodings that are identified by the top seven bits.
_VOPC, _VOP1 = 0x3E, 0x3F
# Encodings that are identified by the top six bits.
_VOPD, _VOP3P, _VOP3 = 0x32, 0x33, 0x35
_GFX8_SMEM, _GFX8_VOP3, _GFX8_VINTRP, _GFX10_VINTRP, _SMEM = 0x30, 0x34, 0x35, 0x32, 0x3D
_DS, _FLAT, _MIMG = 0x36, 0x37, 0x3C
_VBUFFER, _VIMAGE, _VSAMPLE, _VFLAT = 0x31, 0x34, 0x39, 0x3B


@helper
def _has_literal(operands: int) -> bool:
    return (operands & 511) == _LITERAL or ((operands >> 9) & 511) == _LITERAL or ((operands >> 18) & 511) == _LITERAL


@helper
def _has_modifier_word(operand: int, generation: int) -> bool:
    """Return whether `operand` selects DPP or SDWA, which add a word of modifiers to the instruction."""
    is_dpp8 = generation >= Kind.GFX10 and (operand == _DPP8 or operand == _DPP8_FETCHING)
    return operand == _DPP or is_dpp8 or (operand == _SDWA and generation <= Kind.GFX10)


@helper
def _has_mandatory_literal(opcode: int, generation: int) -> bool:
    """Return whether `opcode` is one of the multiply-add instructions that always have a literal operand."""
    if generation == Kind.GFX8:
        return opcode in (0x17, 0x18, 0x24, 0x25)
    return opcode in (0x2C, 0x2D, 0x37, 0x38) or (generation == Kind.GFX10 and opcode in (0x20, 0x21))


@helper
def _get_scalar_length(word: int, generation: int) -> int:
    first_literal, second_literal = (word & 255) == _LITERAL, ((word >> 8) & 255) == _LITERAL
    if (word >> 23) == _SOPP:
        return 4
    if (word >> 23) == _SOP1:
        return 8 if first_literal else 4
    if (word >> 28) == _SOPK and (word >> 23) != _SOPC:
        set_register_immediate = 20 if generation == Kind.GFX8 else 21 if generation == Kind.GFX10 else 19
        return 8 if ((word >> 23) & 31) == set_register_immediate else 4
    has_constant = generation >= Kind.GFX11 and ((word >> 23) & 127) in (0x45, 0x46)
    return 8 if first_literal or second_literal or has_constant else 4


@helper
def get_length(words: int, generation: int) -> int:
    word, second_word = words & 0xFFFFFFFF, (words >> 32) & 0xFFFFFFFF
    encoding = word >> 26
    if (word >> 31) == 0:
        is_long = (
            (word & 511) == _LITERAL
            or _has_modifier_word(word & 511, generation)
            or _has_mandatory_literal(word >> 25, generation)
        )
        return 8 if is_long else 4
    if (word >> 30) == _SCALAR_ALU:
        return _get_scalar_length(word, generation)
    if generation == Kind.GFX8:
        return 4 if encoding == _GFX8_VINTRP else 8
    if encoding == _VOP3 or (encoding == _VOP3P and (generation == Kind.GFX10 or (word >> 24) == _GFX11_VOP3P)):
        return (
            12
            if _has_literal(second_word)
            or (generation >= Kind.GFX11 and _has_modifier_word(second_word & 511, generation))
            else 8
        )
    if generation == Kind.GFX10:
        return 4 if encoding == _GFX10_VINTRP else 8 + 4 * ((word >> 1) & 3) if encoding == _MIMG else 8
    if encoding == _VOPD:
        has_constant = ((word >> 22) & 15) in (1, 2) or ((word >> 17) & 31) in (1, 2)
        return 12 if (word & 511) == _LITERAL or (second_word & 511) == _LITERAL or has_constant else 8
    if (word >> 24) == _GFX11_LDSDIR:
        return 4
    if generation == Kind.GFX11:
        return 8 + 4 * (word & 1) if encoding == _MIMG else 8
    return 12 if encoding in (_VBUFFER, _VIMAGE, _VSAMPLE, _VFLAT) else 8


@helper
def _extract_operand(builder: InstructionBuilder, field: int, bit: int, width: int) -> None:
    """Extract a register or inline constant. Special registers, such as vcc and exec, remain in the shape."""
    operand = peek_bits(builder, bit, width)
    if operand >= 256:
        extract_bits(builder, field, _VECTOR, bit, 8)
    elif operand < _FIRST_SPECIAL:
        extract_bits(builder, field, _SCALAR, bit, 7)
    elif _FIRST_CONSTANT <= operand <= _LAST_CONSTANT:
        extract_bits(builder, field, _CONSTANT, bit, 7)


@helper
def _extract_vector_fields(builder: InstructionBuilder, word: int, generation: int) -> int:
    encoding = word >> 25
    if _has_modifier_word(word & 511, generation):
        extract_bits(builder, 0, _VECTOR, 32, 8)
    else:
        _extract_operand(builder, 0, 0, 9)
        if builder.shape.length == 8:
            extract_signed_bits(builder, FIRST_VALUE, PLAIN, 32, 32)
    if encoding != _VOP1:
        extract_bits(builder, 1, _VECTOR, 9, 8)
    if encoding == _VOPC:
        return 0x100 | ((word >> 17) & 255)
    is_read_first_lane = encoding == _VOP1 and ((word >> 9) & 255) == 2
    extract_bits(builder, FIRST_WRITTEN, _SCALAR if is_read_first_lane else _VECTOR, 17, 8)
    return 0x200 | ((word >> 9) & 255) if encoding == _VOP1 else encoding


@helper
def _extract_scalar_fields(builder: InstructionBuilder, word: int, generation: int) -> int:
    encoding = word >> 23
    if builder.shape.length == 8:
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, 32, 32)
    if encoding == _SOPP:
        opcode = (word >> 16) & 127
        is_branch = 0x20 <= opcode <= 0x26 if generation >= Kind.GFX11 else opcode == 2 or 4 <= opcode <= 9
        if is_branch or word & 0xFFFF:
            extract_signed_bits(builder, FIRST_VALUE, WORD_BRANCH if is_branch else PLAIN, 0, 16)
        return 0x300 | opcode
    if encoding != _SOPC:
        _extract_operand(builder, FIRST_WRITTEN, 16, 7)
    if (word >> 28) == _SOPK and encoding < _SOP1:
        extract_signed_bits(builder, FIRST_VALUE + 1, PLAIN, 0, 16)
        return 0x400 | (encoding & 31)
    _extract_operand(builder, 0, 0, 8)
    if encoding == _SOP1:
        return 0x500 | ((word >> 8) & 255)
    _extract_operand(builder, 1, 8, 8)
    return 0x600 | ((word >> 16) & 127) if encoding == _SOPC else 0x700 | (encoding & 127)


@helper
def _extract_vop3_fields(builder: InstructionBuilder, word: int, generation: int) -> int:
    opcode = (word >> 16) & 0x3FF
    for field in range(3):
        # An absent trailing operand is encoded as zero, which would otherwise be extracted as s0.
        if field == 0 or peek_bits(builder, 32 + 9 * field, 27 - 9 * field):
            _extract_operand(builder, field, 32 + 9 * field, 9)
    is_packed = (word >> 26) == _VOP3P or (generation == Kind.GFX8 and opcode >= 0x380)
    extract_bits(builder, FIRST_WRITTEN, _SCALAR if opcode < 0x100 and not is_packed else _VECTOR, 0, 8)
    if generation == Kind.GFX8:
        writes_carry = 0x119 <= opcode <= 0x11E or opcode in (0x1E0, 0x1E1, 0x1E8, 0x1E9)
    else:
        writes_carry = opcode in (0x120, 0x121, 0x122, 0x128, 0x129, 0x12A, 0x16D, 0x16E, 0x176, 0x177)
        writes_carry |= 0x2FC <= opcode <= 0x302 or opcode in (0x30F, 0x310, 0x319)
    if writes_carry and not is_packed:
        _extract_operand(builder, FIRST_WRITTEN + 1, 8, 7)
    if builder.shape.length == 12:
        extract_signed_bits(builder, FIRST_VALUE, PLAIN, 64, 32)
    return 0x800 | (is_packed << 10) | opcode


@helper
def _extract_nonzero_register(builder: InstructionBuilder, field: int, bit: int) -> None:
    """Extract a vector register unless it is zero, which is how memory instructions encode an unused operand."""
    if peek_bits(builder, bit, 8):
        extract_bits(builder, field, _VECTOR, bit, 8)


@helper
def _extract_memory_fields(builder: InstructionBuilder, word: int, generation: int) -> int:
    encoding = word >> 26
    if builder.shape.length == 12 and generation == Kind.GFX12:
        _extract_operand(builder, 2, 0, 7)
        _extract_nonzero_register(builder, FIRST_WRITTEN, 32)
        if encoding == _VFLAT:
            _extract_nonzero_register(builder, 1, 55)
        extract_bits(builder, 0, _VECTOR, 64, 8)
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, 72, 24)
        return 0x1000 | ((encoding & 15) << 8) | ((word >> 14) & 255)
    if encoding == (_GFX8_SMEM if generation == Kind.GFX8 else _SMEM):
        extract_bits(builder, 0, _SCALAR, 0, 6)
        _extract_operand(builder, FIRST_WRITTEN, 6, 7)
        extract_signed_bits(builder, FIRST_VALUE, OFFSET, 32, 21)
        return 0x2000 | ((word >> (13 if generation == Kind.GFX12 else 18)) & 255)
    extract_bits(builder, 0, _VECTOR, 32, 8)
    if encoding == _DS or encoding == _FLAT:
        opcode = (word >> 18) & 127
        is_flat_load = encoding == _FLAT and opcode < 24
        _extract_nonzero_register(builder, 1, 40)
        if is_flat_load:
            extract_bits(builder, FIRST_WRITTEN, _VECTOR, 56, 8)
        else:
            _extract_nonzero_register(builder, FIRST_WRITTEN, 56)
        if encoding == _DS:
            _extract_nonzero_register(builder, 2, 48)
            extract_bits(builder, FIRST_VALUE, OFFSET, 0, 16)
        else:
            _extract_operand(builder, 2, 48, 7)
            extract_signed_bits(builder, FIRST_VALUE, OFFSET, 0, 12 if generation == Kind.GFX10 else 13)
    else:
        extract_bits(builder, FIRST_WRITTEN, _VECTOR, 40, 8)
        extract_bits(builder, FIRST_VALUE, OFFSET, 0, 12)
    return 0x3000 | ((encoding & 15) << 8) | ((word >> 17) & 255)


@helper
def _extract_vopd_fields(builder: InstructionBuilder, word: int) -> int:
    _extract_operand(builder, 0, 0, 9)
    extract_bits(builder, 1, _VECTOR, 9, 8)
    _extract_operand(builder, 2, 32, 9)
    extract_bits(builder, 3, _VECTOR, 41, 8)
    extract_bits(builder, FIRST_WRITTEN, _VECTOR, 56, 8)
    extract_bits(builder, FIRST_WRITTEN + 1, _VECTOR, 48, 8)
    if builder.shape.length == 12:
        extract_signed_bits(builder, FIRST_VALUE, PLAIN, 64, 32)
    return 0x4000 | ((word >> 17) & 511)


@helper
def extract_fields(builder: InstructionBuilder, generation: int) -> None:
    word = peek_bits(builder, 0, 32)
    encoding = word >> 26
    is_three_operand = encoding == _GFX8_VOP3 if generation == Kind.GFX8 else encoding in (_VOP3, _VOP3P)
    if (word >> 31) == 0:
        operation = _extract_vector_fields(builder, word, generation)
    elif (word >> 30) == _SCALAR_ALU:
        operation = _extract_scalar_fields(builder, word, generation)
    elif builder.shape.length == 4:
        extract_bits(builder, FIRST_VALUE, PLAIN, 0, 24)
        operation = encoding << 8
    elif is_three_operand:
        operation = _extract_vop3_fields(builder, word, generation)
    elif encoding == _VOPD and generation >= Kind.GFX11:
        operation = _extract_vopd_fields(builder, word)
    else:
        operation = _extract_memory_fields(builder, word, generation)
    builder.shape.operation = operation
