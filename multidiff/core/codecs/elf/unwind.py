"""Codes unwind tables: `.eh_frame`, its index `.eh_frame_hdr`, and `.debug_frame`."""

import numpy as np

from multidiff.core.codecs.elf import state as streams
from multidiff.core.codecs.elf.sections import find_next_code_section, get_section_size
from multidiff.core.codecs.elf.state import ElfSerializer, add_function, get_function, sort_functions
from multidiff.core.codecs.interface import BlockSegment, Kind
from multidiff.core.codecs.serializing.fields import (
    code_bytes,
    code_field,
    code_leb,
    code_varint,
    peek_input,
    store_field,
)
from multidiff.core.codecs.serializing.object_file import find_instruction, get_instruction_address
from multidiff.core.language import helper
from multidiff.core.language.primitives import is_encoding
from multidiff.core.support.words import decode_zigzag, encode_zigzag, sign_extend

_LONG_FORMAT = 0xFFFFFFFF
_ADVANCE, _CFA_OFFSET = 0x40, 0x80
_ADVANCE_1, _ADVANCE_4 = 2, 4
_INDEX_HEADER_SIZE = 12
# For each call frame operation: its count of LEB128 operands, plus 4 if the last operand is an expression's size.
_OPERANDS = np.zeros(64, np.uint8)
_OPERANDS[[0x06, 0x07, 0x08, 0x0D, 0x0E, 0x13, 0x2E]] = 1
_OPERANDS[[0x05, 0x09, 0x0C, 0x11, 0x12, 0x14, 0x15]] = 2
_OPERANDS[[0x0F, 0x10, 0x16]] = 5, 6, 6


@helper
def _code_address(serializer: ElfSerializer, origin: int, address: int) -> tuple[int, int]:
    """Code `address` as its distance in instructions from instruction `origin`, or else as a literal.

    Return the address and its instruction, which is `origin` for a literal.
    """
    instruction = find_instruction(serializer, address) if is_encoding() else 0
    code = code_varint(
        serializer, streams.UNWIND_ADDRESSES, encode_zigzag(instruction - origin) + 1 if instruction >= 0 else 0
    )
    if not code:
        return code_varint(serializer, streams.UNWIND_ADDRESSES, address), origin
    instruction = origin + decode_zigzag(code - 1)
    return get_instruction_address(serializer, instruction), instruction


@helper
def _code_frame_program(serializer: ElfSerializer, position: int, end: int, address: int, instruction: int) -> int:
    """Code a call frame program. If `instruction` is -1, advances are coded in their original units."""
    while position < end:
        operation = peek_input(serializer, position, 1)
        operation = (
            code_varint(serializer, streams.UNWIND, _ADVANCE if (operation & 0xC0) == _ADVANCE else operation) & 0xFF
        )
        if operation == _ADVANCE or _ADVANCE_1 <= operation <= _ADVANCE_4:
            width = 0 if operation == _ADVANCE else 1 << (operation - _ADVANCE_1)
            if position + 1 + width > end:
                break
            advance = peek_input(serializer, position + 1, width) if width else peek_input(serializer, position, 1) & 63
            if instruction < 0:
                advance = code_varint(serializer, streams.UNWIND_ADDRESSES, advance)
            else:
                new_address, instruction = _code_address(serializer, instruction, address + advance)
                advance, address = new_address - address, new_address
            store_field(
                serializer, position, 1 + width, operation | (advance << 8) if width else operation | (advance & 63)
            )
            position += 1 + width
            continue
        store_field(serializer, position, 1, operation)
        operands = _OPERANDS[operation] if operation < _ADVANCE else 1 if (operation & 0xC0) == _CFA_OFFSET else 0
        position, last_operand = position + 1, 0
        for _ in range(operands & 3):
            last_operand, position = code_leb(serializer, streams.UNWIND, position)
        if operands & 4:
            position = code_bytes(serializer, streams.UNWIND, position, max(min(last_operand, end - position), 0))
    return code_bytes(serializer, streams.UNPARSED, position, end - position) if position < end else position


@helper
def code_unwind_table(serializer: ElfSerializer, segment: BlockSegment) -> int:
    is_debug, end = segment.kind == Kind.DEBUG_FRAME, segment.start + segment.size
    position = cie_position = segment.start
    instruction = section = location = 0
    while position + 32 <= end:
        record, width = position, 4
        length = code_field(serializer, streams.UNWIND, position, 4, 0)
        position += 4
        if length == _LONG_FORMAT:
            length, position, width = code_field(serializer, streams.UNWIND, position, 8, 0), position + 8, 8
        if not width <= length <= end - position:
            break
        record_end, address_size = position + length, 8 if is_debug else 4
        cie_id = (-1 if width == 8 else _LONG_FORMAT) if is_debug else 0
        is_cie = code_varint(
            serializer,
            streams.UNWIND,
            peek_input(serializer, position, width) == cie_id or length <= width + 2 * address_size,
        )
        if is_cie:
            cie_position, position = record, code_bytes(serializer, streams.UNWIND, position, length)
            continue
        code_field(
            serializer,
            streams.UNWIND,
            position,
            width,
            cie_position - segment.start if is_debug else position - cie_position,
        )
        position += width
        if is_debug:
            # In a cubin each function fills a section, and the records are in section order.
            start = code_field(serializer, streams.UNWIND_ADDRESSES, position, 8, location)
            section = find_next_code_section(serializer, section) if not start else section
            size = code_field(
                serializer,
                streams.UNWIND_ADDRESSES,
                position + 8,
                8,
                0 if start else get_section_size(serializer, section),
            )
            location = start + size if start and width == 4 else 0
            position = _code_frame_program(serializer, position + 16, record_end, 0, -1)
            continue
        field_address = segment.address + position - segment.start
        start, first_instruction = _code_address(
            serializer, instruction, field_address + sign_extend(peek_input(serializer, position, 4), 32)
        )
        stop, instruction = _code_address(
            serializer, first_instruction, start + peek_input(serializer, position + 4, 4)
        )
        store_field(serializer, position, 8, ((start - field_address) & 0xFFFFFFFF) | ((stop - start) << 32))
        add_function(serializer, start, stop - start, segment.address + record - segment.start)
        augmentation_size, position = code_leb(serializer, streams.UNWIND, position + 8)
        position = code_bytes(
            serializer, streams.UNWIND_ADDRESSES, position, max(min(augmentation_size, record_end - position), 0)
        )
        position = _code_frame_program(
            serializer, position, record_end, start, first_instruction if instruction > first_instruction else -1
        )
    if not is_debug:
        sort_functions(serializer)
    return position


@helper
def code_unwind_index(serializer: ElfSerializer, segment: BlockSegment) -> int:
    """Code `.eh_frame_hdr`, which lists every function and its unwind record in address order."""
    if segment.size < _INDEX_HEADER_SIZE:
        return segment.start
    row = code_bytes(serializer, streams.UNWIND_ADDRESSES, segment.start, _INDEX_HEADER_SIZE)
    for rank in range((segment.size - _INDEX_HEADER_SIZE) // 8):
        if rank >= serializer.function_count:
            break
        address, _, record = get_function(serializer, rank)
        code_field(serializer, streams.DERIVED, row, 4, address - segment.address)
        code_field(serializer, streams.DERIVED, row + 4, 4, record - segment.address)
        row += 8
    return row
