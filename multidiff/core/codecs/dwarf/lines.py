"""Codes line tables. The operations that emit a row are replaced by its line and an instruction count."""

from typing import Annotated

from multidiff.core.codecs.dwarf import state as streams
from multidiff.core.codecs.dwarf.addresses import (
    code_address,
)
from multidiff.core.codecs.dwarf.state import DwarfSerializer, mark_covered
from multidiff.core.codecs.interface import Kind
from multidiff.core.codecs.serializing.fields import (
    code_bytes,
    code_field,
    code_leb,
    code_varint,
    load_field,
    load_leb,
    peek_input,
    store_field,
)
from multidiff.core.language import Bytes, Struct, helper
from multidiff.core.language.primitives import fill, is_encoding, local
from multidiff.core.support.failures import require
from multidiff.core.support.words import sign_extend

_EXTENDED, _COPY, _ADVANCE_ADDRESS, _ADVANCE_LINE, _ADD_CONSTANT, _FIXED_ADVANCE = 0, 1, 2, 3, 8, 9
_END_SEQUENCE, _SET_ADDRESS = 1, 2
_ROW = 0x1F
"""The token for a row. In the stream, each opcode from this value up is incremented by 1."""
_MAX_DELTA = 1 << 27


class _LineProgram(Struct):
    unit_size: int
    line_base: int
    line_range: int
    first_special: int
    constant_units: int
    """The address advance of `_ADD_CONSTANT`, in units."""
    operand_counts: int
    line: int
    address: int
    instruction: int
    encoding_size: int
    encoding: Annotated[Bytes, 32]


@helper
def _emit_byte(program: _LineProgram, byte: int) -> None:
    program.encoding[program.encoding_size] = byte
    program.encoding_size += 1


@helper
def _emit_leb(program: _LineProgram, operation: int, value: int, is_signed: bool) -> None:
    _emit_byte(program, operation)
    while not (-64 <= value < 64 if is_signed else 0 <= value < 128):
        _emit_byte(program, (value & 0x7F) | 0x80)
        value >>= 7
    _emit_byte(program, value & 0x7F)


@helper
def _emit_row(program: _LineProgram, line_delta: int, address_delta: int) -> None:
    """Assemble the operations that LLVM's and GNU's assemblers emit for a row. Both deltas are within `_MAX_DELTA`."""
    program.encoding_size = 0
    is_far = not 0 <= line_delta - program.line_base < program.line_range
    if is_far:
        _emit_leb(program, _ADVANCE_LINE, line_delta, True)
        line_delta = 0
    special = program.first_special + line_delta - program.line_base
    constant = program.constant_units
    if not line_delta and not address_delta:
        _emit_byte(program, _COPY)
    elif special + address_delta * program.line_range <= 255:
        _emit_byte(program, special + address_delta * program.line_range)
    elif special + (address_delta - constant) * program.line_range <= 255:
        _emit_byte(program, _ADD_CONSTANT)
        _emit_byte(program, special + (address_delta - constant) * program.line_range)
    else:
        _emit_leb(program, _ADVANCE_ADDRESS, address_delta, False)
        _emit_byte(program, _COPY if is_far else special)


@helper
def _read_deltas(serializer: DwarfSerializer, program: _LineProgram, position: int) -> tuple[int, int, int]:
    """Return the line delta and the address delta of the operation at `position`, and its end if it has a delta."""
    operation = load_field(serializer, position, 1)
    if operation >= program.first_special:
        address_delta, line_delta = divmod(operation - program.first_special, program.line_range)
        return line_delta + program.line_base, address_delta, position + 1
    if operation == _ADVANCE_LINE or operation == _ADVANCE_ADDRESS:
        value, end = load_leb(serializer, position + 1)
        bits = min(7 * max(end - position - 1, 1), 64)
        return (sign_extend(value, bits), 0, end) if operation == _ADVANCE_LINE else (0, value, end)
    return 0, program.constant_units * (operation == _ADD_CONSTANT), position + 1


@helper
def _find_row(serializer: DwarfSerializer, program: _LineProgram, position: int, end: int) -> tuple[bool, int, int]:
    """Return whether the next operations are the canonical encoding of a row, and the row's two deltas."""
    line_delta = address_delta = 0
    cursor = position
    for _ in range(3):
        if cursor >= end:
            break
        operation = load_field(serializer, cursor, 1)
        line_step, address_step, cursor = _read_deltas(serializer, program, cursor)
        line_delta, address_delta = line_delta + line_step, address_delta + address_step
        if operation == _COPY or operation >= program.first_special:
            if not (
                abs(line_delta) < _MAX_DELTA and 0 <= address_delta < _MAX_DELTA and program.line + line_delta >= 0
            ):
                break
            _emit_row(program, line_delta, address_delta)
            is_canonical = cursor <= end and program.encoding_size == cursor - position
            for offset in range(program.encoding_size * is_canonical):
                is_canonical &= program.encoding[offset] == serializer.data[position + offset]
            return is_canonical, line_delta, address_delta
    return False, 0, 0


@helper
def _code_row_address(serializer: DwarfSerializer, program: _LineProgram, address: int) -> None:
    program.address, program.instruction = code_address(
        serializer, streams.LINE_STEPS, address, program.instruction, program.address, False
    )
    serializer.row_ranks[program.instruction] = 1


@helper
def _code_row(
    serializer: DwarfSerializer, program: _LineProgram, position: int, line_delta: int, address_delta: int
) -> int:
    previous_line, previous_address = program.line, program.address
    program.line = code_varint(serializer, streams.LINES, program.line + line_delta)
    _code_row_address(serializer, program, program.address + address_delta * program.unit_size)
    line_delta, address_delta = program.line - previous_line, (program.address - previous_address) // program.unit_size
    require(
        -_MAX_DELTA < line_delta < _MAX_DELTA and 0 <= address_delta < _MAX_DELTA,
        "DWARF: line delta {} or address delta {} is out of range",
        line_delta,
        address_delta,
    )
    _emit_row(program, line_delta, address_delta)
    for offset in range(program.encoding_size):
        store_field(serializer, position + offset, 1, program.encoding[offset])
    return position + program.encoding_size


@helper
def _code_operation(serializer: DwarfSerializer, program: _LineProgram, position: int, operation: int) -> int:
    store_field(serializer, position, 1, operation)
    next_position = position + 1
    if operation == _EXTENDED:
        size, next_position = code_leb(serializer, streams.LINES, next_position)
        if size == 9 and code_varint(
            serializer, streams.LINES, peek_input(serializer, next_position, 1) == _SET_ADDRESS
        ):
            _code_row_address(serializer, program, peek_input(serializer, next_position + 1, 8))
            store_field(serializer, next_position, 1, _SET_ADDRESS)
            store_field(serializer, next_position + 1, 8, program.address)
            return next_position + size
        next_position = code_bytes(serializer, streams.LINES, next_position, size)
        if size == 1 and load_field(serializer, next_position - 1, 1) == _END_SEQUENCE:
            program.line = 1
            _code_row_address(serializer, program, program.address)
        return next_position
    if operation == _FIXED_ADVANCE and operation < program.first_special:
        program.address += code_field(serializer, streams.LINE_STEPS, next_position, 2, 0)
        return next_position + 2
    if operation < program.first_special:
        stream = streams.LINE_STEPS if operation == _ADVANCE_ADDRESS else streams.LINES
        for _ in range(load_field(serializer, program.operand_counts + operation, 1)):
            _, next_position = code_leb(serializer, stream, next_position)
    if next_position > position + 1 or operation > _ADVANCE_LINE:
        line_delta, address_delta, _ = _read_deltas(serializer, program, position)
        program.line, program.address = program.line + line_delta, program.address + address_delta * program.unit_size
    return next_position


@helper
def _code_unit(serializer: DwarfSerializer, program: _LineProgram, position: int, section_end: int) -> int:
    """Code one unit. Return its end, or -1 if it is unsupported and stays unparsed."""
    length = code_field(serializer, streams.DERIVED, position, 4, section_end - position - 4)
    version = code_field(serializer, streams.LINES, position + 4, 2, 0)
    mark_covered(serializer, position, position + 6)
    end, header = position + 4 + length, position + (12 if version >= 5 else 10)
    if not 2 <= version <= 5 or not header + 6 <= end <= section_end:
        return -1
    code_bytes(serializer, streams.UNPARSED, position + 6, header - position - 6)
    header_size = load_field(serializer, header - 4, 4)
    fields = header + (version >= 4)
    cursor = code_bytes(serializer, streams.UNPARSED, header, min(max(header_size, 6), end - header))
    program.unit_size, program.line_base = (
        max(load_field(serializer, header, 1), 1),
        sign_extend(load_field(serializer, fields + 2, 1), 8),
    )
    program.line_range, program.first_special = (
        max(load_field(serializer, fields + 3, 1), 1),
        load_field(serializer, fields + 4, 1),
    )
    program.constant_units = (255 - program.first_special) // program.line_range
    program.operand_counts, program.line = fields + 4, 1
    while fields + 4 + program.first_special <= header + header_size and cursor < end:
        is_row, line_delta, address_delta = (
            _find_row(serializer, program, cursor, end) if is_encoding() else (False, 0, 0)
        )
        operation = peek_input(serializer, cursor, 1)
        operation = code_varint(serializer, streams.LINES, _ROW if is_row else operation + (operation >= _ROW))
        if operation == _ROW:
            cursor = _code_row(serializer, program, cursor, line_delta, address_delta)
        else:
            cursor = _code_operation(serializer, program, cursor, (operation - (operation > _ROW)) & 0xFF)
    mark_covered(serializer, position, cursor)
    return max(end, cursor)


@helper
def code_line_tables(serializer: DwarfSerializer) -> None:
    """Code the line tables, and build the list of rows that scope addresses are coded against."""
    ranks = serializer.row_ranks[: len(serializer.instruction_starts) + 1]
    fill(ranks, 0)
    position, end = serializer.sections[Kind.DEBUG_LINE].start, serializer.sections[Kind.DEBUG_LINE].end
    program = local(_LineProgram)
    while 0 <= position <= end - 6:
        position = _code_unit(serializer, program, position, end)
    row_count = 0
    for instruction in range(len(ranks)):
        serializer.rows[row_count] = instruction
        ranks[instruction], row_count = row_count, row_count + ranks[instruction]
    serializer.row_count = row_count
