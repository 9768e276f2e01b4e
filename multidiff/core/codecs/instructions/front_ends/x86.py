"""The front end for x86-64, including the VEX, EVEX and XOP encodings."""

import numpy as np

from multidiff.core.codecs.instructions.front_ends.builder import InstructionBuilder, extract_bits, extract_signed_bits
from multidiff.core.codecs.instructions.records import ADDRESS, BRANCH, FIRST_VALUE, FIRST_WRITTEN, OFFSET, PLAIN
from multidiff.core.language import (
    Bytes,
    Struct,
    helper,
)
from multidiff.core.support.words import sign_extend

_GENERAL, _VECTOR = 1, 2
_LEGACY, _REX, _VEX2, _VEX3, _EVEX = range(5)
_MAX_INSTRUCTION_LENGTH = 15
_MAX_PREFIX_COUNT = 11

# A form describes the bytes that follow an opcode. A SIZED immediate has 2 or 4 bytes, depending on the operand size.
_BYTE, _WORD, _SIZED, _ENTER, _FULL_IMMEDIATE, _FULL_ADDRESS = b"bwzevq"
_MODRM, _MODRM_BYTE, _MODRM_SIZED = b"mBZ"
_TEST_BYTE, _TEST_SIZED = b"tT"
"""Forms with a ModRM byte, followed by an immediate only if ModRM selects the `test` instruction."""
_SHORT_BRANCH, _LONG_BRANCH, _REGISTER, _PREFIX = b"jJrp"
_ONE_BYTE = (
    "mmmmbz..mmmmbz.." "mmmmbz..mmmmbz.." "mmmmbzp.mmmmbzp." "mmmmbzp.mmmmbzp."
    "................" "rrrrrrrrrrrrrrrr" "...mppppzZbB...." "jjjjjjjjjjjjjjjj"
    "BZBBmmmmmmmmmmmm" "................" "qqqq....bz......" "bbbbbbbbvvvvvvvv"
    "BBw...BZe.w..b.." "mmmm....mmmmmmmm" "jjjjbbbbJJ.j...." "p.pp..tT......mm"
)  # fmt: skip
_AFTER_0F = (
    "mmmm.........m.B" "mmmmmmmmmmmmmmmm" "mmmm....mmmmmmmm" "................"
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "BBBBmmm.mmmmmmmm"
    "JJJJJJJJJJJJJJJJ" "mmmmmmmmmmmmmmmm" "...mBm.....mBmmm" "mmmmmmmmmmBmmmmm"
    "mmBmBBBmrrrrrrrr" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm"
)  # fmt: skip
_FORMS = np.frombuffer((_ONE_BYTE + _AFTER_0F).encode(), np.uint8)
# The tables are indexed by `opcode_map << 8 | opcode`. In an opcode group, ModRM's `reg` field selects the operation.
_GROUPS = np.zeros(512, np.bool_)
_GROUPS[[*b"\x80\x81\x83\x8f\xc0\xc1\xc6\xc7\xd0\xd1\xd2\xd3\xf6\xf7\xfe\xff", *range(0xD8, 0xE0)]] = True
_GROUPS[0x100:][[*b"\x00\x01\x0d\x71\x72\x73\xae\xba\xc7", *range(0x18, 0x20), *range(0x90, 0xA0)]] = True
_STORES = (0x88, 0x89, 0x111, 0x129, 0x17E, 0x17F, 0x1D6, 0x339, 0x319)
_COMPARISONS = (0x38, 0x39, 0x3A, 0x3B, 0x84, 0x85)
_ONE_SOURCE = (0x110, 0x128, 0x16F, 0x16E, 0x218, 0x258, 0x213, 0x15B)
_CROSS_BANKS = (0x12A, 0x16E, 0x17E)


class ParsedInstruction(Struct):
    """The layout of an instruction. Offsets are relative to its start, and are -1 for an absent component."""

    encoding: int
    prefix_offset: int
    opcode_offset: int
    modrm_offset: int
    sib_offset: int
    displacement_offset: int
    displacement_size: int
    immediate_size: int
    opcode_map: int
    opcode: int
    form: int
    implied_prefix: int


@helper
def _parse_opcode(parsed: ParsedInstruction, code: Bytes) -> None:
    offset = parsed.implied_prefix = parsed.opcode_map = 0
    while offset < _MAX_PREFIX_COUNT and _FORMS[code[offset]] == _PREFIX:
        parsed.implied_prefix |= (code[offset] == 0x66) | (2 * (code[offset] == 0xF3)) | (4 * (code[offset] == 0xF2))
        offset += 1
    first, second = code[offset], code[offset + 1]
    parsed.encoding, parsed.prefix_offset = _LEGACY, offset
    if first == 0xC5:
        parsed.encoding, parsed.opcode_map, parsed.implied_prefix = _VEX2, 1, (1 << (second & 3)) >> 1
        offset += 2
    elif first == 0xC4 or first == 0x62 or (first == 0x8F and (second & 31) >= 8):
        parsed.encoding, parsed.opcode_map = (_EVEX, second & 7) if first == 0x62 else (_VEX3, second & 31)
        parsed.implied_prefix = (1 << (code[offset + 2] & 3)) >> 1
        offset += 4 if first == 0x62 else 3
    else:
        if (first >> 4) == 4:
            parsed.encoding = _REX
            offset += 1
        if code[offset] == 0x0F:
            parsed.opcode_map = 2 if code[offset + 1] == 0x38 else 3 if code[offset + 1] == 0x3A else 1
            offset += 1 + (parsed.opcode_map > 1)
    parsed.opcode_offset, parsed.opcode = offset, code[offset]
    if parsed.opcode_map < 2:
        parsed.form = _FORMS[(parsed.opcode_map << 8) | parsed.opcode]
    else:
        parsed.form = (
            _MODRM_BYTE
            if parsed.opcode_map == 3 or parsed.opcode_map == 8
            else _MODRM_SIZED
            if parsed.opcode_map == 10
            else _MODRM
        )


@helper
def parse_instruction(parsed: ParsedInstruction, code: Bytes) -> int:
    """Parse the first instruction in `code`, and return its length. `code` must have at least 24 readable bytes."""
    _parse_opcode(parsed, code)
    form, offset = parsed.form, parsed.opcode_offset + 1
    is_wide = parsed.encoding == _REX and (code[parsed.prefix_offset] & 8) != 0
    operand_size = 2 if parsed.implied_prefix & 1 and not is_wide else 4
    parsed.modrm_offset = parsed.sib_offset = parsed.displacement_offset = -1
    parsed.displacement_size = immediate_size = 0
    if form in (_MODRM, _MODRM_BYTE, _MODRM_SIZED, _TEST_BYTE, _TEST_SIZED):
        parsed.modrm_offset, mode, base = offset, code[offset] >> 6, code[offset] & 7
        is_test = ((code[offset] >> 3) & 7) < 2
        offset += 1
        if mode != 3 and base == 4:
            parsed.sib_offset, base = offset, code[offset] & 7
            offset += 1
        parsed.displacement_offset = offset
        parsed.displacement_size = 1 if mode == 1 else 4 if mode == 2 or (mode == 0 and base == 5) else 0
        if form == _TEST_BYTE or form == _TEST_SIZED:
            immediate_size = is_test * (1 if form == _TEST_BYTE else operand_size)
    if form in (_BYTE, _MODRM_BYTE, _SHORT_BRANCH):
        immediate_size = 1
    elif form in (_SIZED, _MODRM_SIZED, _FULL_IMMEDIATE):
        immediate_size = 8 if form == _FULL_IMMEDIATE and is_wide else operand_size
    elif form in (_WORD, _ENTER, _LONG_BRANCH, _FULL_ADDRESS):
        immediate_size = 2 if form == _WORD else 3 if form == _ENTER else 4 if form == _LONG_BRANCH else 8
    parsed.immediate_size = immediate_size
    length: int = offset + parsed.displacement_size + immediate_size
    return length if length <= _MAX_INSTRUCTION_LENGTH else 1


@helper
def _extract_register(
    builder: InstructionBuilder, parsed: ParsedInstruction, field: int, bank: int, bit: int, extension_bit: int
) -> None:
    """Extract three register bits at `bit`, and a fourth from the prefix.

    `extension_bit` is that bit's position in a REX prefix: 2 for R, 1 for X, and 0 for B.
    """
    extract_bits(builder, field, bank, bit, 3)
    prefix_bit = 8 * parsed.prefix_offset
    if parsed.encoding == _REX:
        extract_bits(builder, field, bank, prefix_bit + extension_bit, 1)
    elif parsed.encoding >= _VEX3 or (parsed.encoding == _VEX2 and extension_bit == 2):
        extract_bits(builder, field, bank, prefix_bit + 13 + extension_bit, 1, 1)


@helper
def _is_vector(parsed: ParsedInstruction) -> bool:
    opcode = parsed.opcode
    if parsed.opcode_map == 1:
        return bool(
            0x10 <= opcode < 0x18
            or 0x28 <= opcode < 0x30
            or 0x50 <= opcode < 0x80
            or opcode >= 0xD0
            or 0xC2 <= opcode < 0xC7
        )
    return bool(parsed.opcode_map > 1 and opcode < 0xF0)


@helper
def _extract_modrm_fields(builder: InstructionBuilder, parsed: ParsedInstruction, code: Bytes, is_group: bool) -> None:
    modrm = code[parsed.modrm_offset]
    modrm_bit = 8 * parsed.modrm_offset
    opcode = (parsed.opcode_map << 8) | parsed.opcode
    bank, prefix_bit = _VECTOR if _is_vector(parsed) else _GENERAL, 8 * parsed.prefix_offset
    is_store = (opcode < 0x40 and not opcode & 2) or opcode in _STORES
    # With a VEX or EVEX prefix, field 2 holds `vvvv` and has no room for a second register.
    is_comparison = parsed.encoding < _VEX2 and opcode in _COMPARISONS
    if not is_group:
        field = 2 if is_store or is_comparison else FIRST_WRITTEN
        _extract_register(builder, parsed, field, bank, modrm_bit + 3, 2)
        if parsed.encoding == _EVEX:
            extract_bits(builder, field, bank, prefix_bit + 12, 1, 1)
    if parsed.encoding >= _VEX2 and not is_store:
        vvvv_bit = prefix_bit + (11 if parsed.encoding == _VEX2 else 19)
        is_move = opcode in _ONE_SOURCE and ((code[vvvv_bit >> 3] >> 3) & 15) == 15
        if not is_move:
            field = FIRST_WRITTEN if is_group else 2
            extract_bits(builder, field, bank, vvvv_bit, 4, 15)
            if parsed.encoding == _EVEX:
                extract_bits(builder, field, bank, prefix_bit + 27, 1, 1)
    if (modrm >> 6) == 3:
        is_written = (is_store and not is_comparison) or (
            is_group and parsed.encoding < _VEX2 and ((modrm >> 3) & 7) != 7
        )
        field, bank = FIRST_WRITTEN if is_written else 0, _GENERAL if opcode in _CROSS_BANKS else bank
        _extract_register(builder, parsed, field, bank, modrm_bit, 0)
        if parsed.encoding == _EVEX:
            extract_bits(builder, field, bank, prefix_bit + 14, 1, 1)
    elif parsed.sib_offset >= 0:
        sib = code[parsed.sib_offset]
        has_high_index = parsed.encoding >= _VEX3 and not code[parsed.prefix_offset + 1] & 0x40
        has_high_index |= parsed.encoding == _REX and (code[parsed.prefix_offset] & 2) != 0
        if ((sib >> 3) & 7) != 4 or has_high_index:
            _extract_register(builder, parsed, 1, _GENERAL, 8 * parsed.sib_offset + 3, 1)
            if modrm >> 6 or (sib & 7) != 5:
                _extract_register(builder, parsed, 0, _GENERAL, 8 * parsed.sib_offset, 0)
    elif (modrm & 0xC7) != 5:
        _extract_register(builder, parsed, 0, _GENERAL, modrm_bit, 0)


@helper
def _make_address_absolute(builder: InstructionBuilder) -> None:
    builder.fields[FIRST_VALUE] = sign_extend(builder.fields[FIRST_VALUE] + builder.end_address, 32)


@helper
def extract_fields(builder: InstructionBuilder, parsed: ParsedInstruction, code: Bytes, length: int) -> None:
    opcode, form, immediate_size = (parsed.opcode_map << 8) | parsed.opcode, parsed.form, parsed.immediate_size
    if length <= parsed.opcode_offset or (length == 1 and (parsed.modrm_offset >= 0 or immediate_size)):
        return
    operation = opcode | (parsed.implied_prefix << 13) if _is_vector(parsed) else opcode
    if parsed.modrm_offset >= 0:
        is_group = parsed.opcode_map < 2 and _GROUPS[opcode] and (parsed.encoding < _VEX2 or opcode < 0x190)
        _extract_modrm_fields(builder, parsed, code, is_group)
        if is_group:
            operation = (0x83 if opcode == 0x81 else opcode) | (((code[parsed.modrm_offset] >> 3) & 7) << 10)
        if parsed.displacement_size:
            is_relative = (code[parsed.modrm_offset] & 0xC7) == 5
            kind = ADDRESS if is_relative else OFFSET
            extract_signed_bits(
                builder, FIRST_VALUE, kind, 8 * parsed.displacement_offset, 8 * parsed.displacement_size
            )
            if is_relative:
                _make_address_absolute(builder)
    elif form == _REGISTER or form == _FULL_IMMEDIATE:
        _extract_register(
            builder, parsed, 0 if 0x50 <= opcode < 0x58 else FIRST_WRITTEN, _GENERAL, 8 * parsed.opcode_offset, 0
        )
        operation &= ~7
    immediate_bit = 8 * (length - immediate_size)
    if form == _SHORT_BRANCH or form == _LONG_BRANCH:
        is_call = opcode == 0xE8
        extract_signed_bits(builder, FIRST_VALUE, ADDRESS if is_call else BRANCH, immediate_bit, 8 * immediate_size)
        if is_call:
            _make_address_absolute(builder)
        operation = 0xE9 if opcode == 0xEB else opcode - 0x110 if parsed.opcode_map else opcode
    elif immediate_size:
        if immediate_size == 8:
            extract_signed_bits(builder, FIRST_VALUE, PLAIN, immediate_bit + 32, 32)
        extract_signed_bits(builder, FIRST_VALUE + 1, PLAIN, immediate_bit, 8 * min(immediate_size, 4))
    builder.shape.operation = operation
