"""Codes a function's `.nv.info`, which lists instructions by offset, and the Mercury copy of that section.

An attribute consists of a format, an ID, and either a value or the size of the words that follow.
"""

import numpy as np

from multidiff.core.codecs.cubin.state import (
    ATTRIBUTES,
    COLUMNS,
    HEADERS,
    INSTRUCTION_OFFSETS,
    INSTRUCTION_SIZE,
    MERCURY_DELTAS,
    CubinSerializer,
    consume_scan_budget,
    get_code_range,
    get_section_range,
)
from multidiff.core.codecs.serializing.fields import (
    code_bytes,
    code_field,
    code_varint,
    load_field,
    peek_input,
    store_field,
)
from multidiff.core.language import I32, U16, U32, Bytes, Span, helper, inlined
from multidiff.core.language.primitives import copy, is_encoding, load
from multidiff.core.support.failures import require
from multidiff.core.support.words import are_bytes_equal, decode_zigzag, encode_zigzag, sign_extend

_HEADER_SIZE, _WORD_SIZE = 4, 4
_SIZED_FORMAT = 4
_PARAMETER_BANK, _BARRIERS, _UNUSED_LOADS, _ANNOTATIONS = 0x0A, 0x39, 0x44, 0x55
_ROW_SIZES = np.zeros(256, np.uint8)
"""The row size of each attribute that lists instructions, by attribute ID."""
_ROW_SIZES[[0x1C, 0x1D, 0x25, 0x27, 0x28, 0x2D, 0x31, 0x46, 0x47, 0x57, 0x59]] = 4
_ROW_SIZES[[_UNUSED_LOADS, _ANNOTATIONS, _BARRIERS]] = 8, 8, 16
_END, _LITERAL, _FIRST_OPERATION = range(3)
_OPERATION_MASK = 0x1FF
_MAX_REFERENCE_DISTANCE = 8


@inlined
def _get_payload_size(header: int) -> int:
    return header >> 16 if header & 0xFF == _SIZED_FORMAT else 0


@inlined
def _read_operation(code: Bytes, offset: int) -> int:
    return load(U16, code, offset) & _OPERATION_MASK


@helper
def _code_instruction_offset(
    serializer: CubinSerializer, position: int, code: Bytes, scan_offset: int, token: int
) -> int:
    """Code an instruction's offset as its operation and the count of equal operations between `scan_offset` and it."""
    if token == _LITERAL:
        return code_field(serializer, INSTRUCTION_OFFSETS, position, _WORD_SIZE, scan_offset)
    operation, skip_count, offset = token - _FIRST_OPERATION, 0, scan_offset
    for candidate in range(scan_offset, peek_input(serializer, position, _WORD_SIZE), INSTRUCTION_SIZE):
        skip_count += _read_operation(code, candidate) == operation
    skip_count = code_varint(serializer, INSTRUCTION_OFFSETS, skip_count)
    while True:
        require(offset < len(code), "cubin attribute: offset {} is past the code size {}", offset, len(code))
        if _read_operation(code, offset) == operation:
            if not skip_count:
                break
            skip_count -= 1
        offset += INSTRUCTION_SIZE
    consume_scan_budget(serializer, offset - scan_offset)
    store_field(serializer, position, _WORD_SIZE, offset)
    return offset


@helper
def _code_barrier(serializer: CubinSerializer, row: int, instruction: Bytes) -> None:
    """Code a barrier's address, which consists of a register, a displacement and a uniform register."""
    code_field(serializer, COLUMNS, row + 4, 4, instruction[3])
    code_field(serializer, COLUMNS, row + 8, 4, sign_extend(load(U32, instruction, 5), 24))
    code_field(serializer, COLUMNS, row + 12, 2, 0)
    code_field(serializer, COLUMNS, row + 14, 2, instruction[8 if instruction[0] & 1 else 3])


@helper
def _code_instruction_list(serializer: CubinSerializer, start: int, end: int, attribute: int, code: Bytes) -> int:
    """Code the rows after the header at `start`, and derive the header's size field from them. Return their end."""
    row, row_size, scan_offset = start + _HEADER_SIZE, _ROW_SIZES[attribute], 0
    list_end, column = row + peek_input(serializer, start + 2, 2), _WORD_SIZE * (attribute == _ANNOTATIONS)
    while True:
        token = _END
        if is_encoding() and row < list_end:
            offset = load_field(serializer, row + column, _WORD_SIZE)
            is_ahead = scan_offset <= offset < len(code) and not offset % INSTRUCTION_SIZE
            token = _FIRST_OPERATION + _read_operation(code, offset) if is_ahead else _LITERAL
        token = code_varint(serializer, INSTRUCTION_OFFSETS, token)
        if token == _END:
            store_field(serializer, start + 2, 2, row - start - _HEADER_SIZE)
            return row
        require(row + row_size <= end, "cubin attribute: row end {} exceeds section end {}", row + row_size, end)
        offset = _code_instruction_offset(serializer, row + column, code, scan_offset, token)
        is_instruction = offset < len(code) and not offset % INSTRUCTION_SIZE
        if attribute == _BARRIERS and is_instruction:
            _code_barrier(serializer, row, code[offset:])
        else:
            code_bytes(serializer, COLUMNS, row + _WORD_SIZE - column, row_size - _WORD_SIZE)
        row, scan_offset = row + row_size, offset + INSTRUCTION_SIZE if is_instruction else scan_offset


@helper
def _code_attribute(serializer: CubinSerializer, start: int, end: int, code: Bytes, is_mercury: bool) -> int:
    """Code one attribute. Return the position after it, or `end` if it is truncated."""
    code_bytes(serializer, ATTRIBUTES, start, 2)
    attribute, payload_start = serializer.data[start + 1], start + _HEADER_SIZE
    if serializer.data[start] == _SIZED_FORMAT and _ROW_SIZES[attribute]:
        size = peek_input(serializer, start + 2, 2)
        if (
            code_varint(
                serializer, INSTRUCTION_OFFSETS, size % _ROW_SIZES[attribute] != 0 or payload_start + size > end
            )
            == 0
        ):
            return _code_instruction_list(serializer, start, end, attribute, code)
    code_bytes(serializer, ATTRIBUTES, start + 2, 2)
    attribute_end = min(payload_start + _get_payload_size(load_field(serializer, start, _HEADER_SIZE)), end)
    if attribute == _PARAMETER_BANK and attribute_end - payload_start >= _WORD_SIZE:
        symbols = serializer.last_symbols[int(is_mercury) :]
        symbols[0] = code_field(serializer, COLUMNS, payload_start, _WORD_SIZE, symbols[0])
        payload_start += _WORD_SIZE
    return code_bytes(serializer, ATTRIBUTES, payload_start, attribute_end - payload_start)


@helper
def _get_first_attribute(references: Bytes) -> Bytes:
    """Return the first attribute in `references`, or an empty span if it is truncated or misaligned."""
    size = _HEADER_SIZE + _get_payload_size(load(U32, references, 0)) if len(references) >= _HEADER_SIZE else 0
    return references[: size if size <= len(references) and not size % _WORD_SIZE else 0]


@helper
def _find_reference(references: Bytes, attribute: Bytes) -> int:
    """Search the next few reference attributes for one with the same header as `attribute`.

    Return 0 if there is none, and otherwise twice its 1-based index, plus 1 if its words differ.
    """
    for distance in range(1, _MAX_REFERENCE_DISTANCE + 1):
        reference = _get_first_attribute(references)
        if (
            len(reference) > 0
            and len(reference) <= len(attribute)
            and load(U32, reference, 0) == load(U32, attribute, 0)
        ):
            return 2 * distance + (not are_bytes_equal(reference, attribute[: len(reference)]))
        references = references[len(reference) :]
    return 0


@helper
def _code_relocated_words(serializer: CubinSerializer, start: int, reference: Bytes, offsets: Span[I32]) -> None:
    """Code each word as equal to the word in `reference`, or relative to the Mercury offset of that instruction."""
    drift = 0
    for word_offset in range(_HEADER_SIZE, len(reference), _WORD_SIZE):
        reference_word, word = (
            load(U32, reference, word_offset),
            peek_input(serializer, start + word_offset, _WORD_SIZE),
        )
        predicted = (
            offsets[reference_word // INSTRUCTION_SIZE]
            if reference_word // INSTRUCTION_SIZE < len(offsets)
            else reference_word
        )
        delta_code = code_varint(
            serializer, MERCURY_DELTAS, 0 if word == reference_word else 1 + encode_zigzag(word - predicted - drift)
        )
        drift += decode_zigzag(delta_code - 1) if delta_code else 0
        store_field(serializer, start + word_offset, _WORD_SIZE, predicted + drift if delta_code else reference_word)


@helper
def code_attributes(serializer: CubinSerializer, start: int, end: int, code_section: int) -> int:
    """Code a function's attributes. Return the position up to which the section is coded."""
    code_start, code_end = get_code_range(serializer, code_section)
    while start + _HEADER_SIZE <= end:
        start = _code_attribute(serializer, start, end, serializer.data[code_start:code_end], False)
    return start


@helper
def code_mercury_attributes(serializer: CubinSerializer, start: int, end: int, code_section: int) -> int:
    reference_start, reference_end = get_section_range(serializer, serializer.linked_sections[code_section])
    code_start, code_end = get_code_range(serializer, code_section)
    references, offsets = serializer.data[reference_start:reference_end], serializer.mercury_offsets[:0]
    if serializer.mercury_offsets:
        offsets = serializer.mercury_offsets[code_start // INSTRUCTION_SIZE : code_end // INSTRUCTION_SIZE]
    while start + _HEADER_SIZE <= end:
        reference_code = code_varint(
            serializer, HEADERS, _find_reference(references, serializer.data[start:end]) if is_encoding() else 0
        )
        if not reference_code:
            start = _code_attribute(serializer, start, end, serializer.data[:0], True)
            continue
        require(
            0 < reference_code >> 1 <= _MAX_REFERENCE_DISTANCE,
            "cubin attribute: reference index {} is not in 1..{}",
            reference_code >> 1,
            _MAX_REFERENCE_DISTANCE,
        )
        reference = references[:0]
        for _ in range(reference_code >> 1):
            reference = _get_first_attribute(references)
            references = references[len(reference) :]
        require(
            0 < len(reference) <= end - start,
            "cubin attribute: reference size {} is not in 1..{}",
            len(reference),
            end - start,
        )
        if not is_encoding():
            copy(reference, serializer.data[start:])
        if reference_code & 1:
            _code_relocated_words(serializer, start, reference, offsets)
        start += len(reference)
    return start
