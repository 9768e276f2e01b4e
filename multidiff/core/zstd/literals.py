"""Decoding the literals section of a block."""

from typing import Annotated

import numpy as np

from multidiff.core.language import I64, U8, U16, Bytes, Span, Struct, helper, inlined, kernel, vectorised
from multidiff.core.language.primitives import copy, fill, local, local_span, shift_right, store
from multidiff.core.support.cursor import Cursor, take_bytes
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, count_trailing_zeros, load_word
from multidiff.core.zstd import bits as backward
from multidiff.core.zstd.frame import COMPRESSED, RAW, RUN, take_integer
from multidiff.core.zstd.fse import Distribution, FseState, build_states, take_distribution

MAX_CODE_LENGTH = 11
WEIGHT_COUNT, MAX_WEIGHT_LOG = MAX_CODE_LENGTH + 1, 6
DIRECT_WEIGHTS = 127
"""If a tree's header byte exceeds this value, the difference is the count of directly stored weights."""
STREAM_COUNT, JUMP_TABLE_SIZE = 4, 6
_WEIGHT_STATES, _TABLE_SIZE = 1 << MAX_WEIGHT_LOG, 1 << MAX_CODE_LENGTH
_CODES_PER_WORD = 5
_WEIGHTS, _NO_EXTRA_BITS = np.arange(WEIGHT_COUNT, dtype=np.uint32), bytes(WEIGHT_COUNT)
_BROADCAST_U16 = 0x0001000100010001


class HuffmanTree(Struct):
    depth: int
    """The maximum code length, or 0 until a block defines a tree."""
    weights: Annotated[Span[U8], 256]


class LiteralTable(Struct):
    tree: HuffmanTree
    entries: Annotated[Span[U16], _TABLE_SIZE]
    """Indexed by the next MAX_CODE_LENGTH bits. An entry is `literal << 8 | code_length`."""


@inlined
def get_header_layout(kind: int, size_format: int) -> tuple[int, int, int]:
    """Return the size of a literals header, and the bit offset and bit width of its literal count."""
    if kind >= COMPRESSED:
        size = 2 + max(size_format, 1)
        return size, 4, 4 * size - 2
    size = 1 if not size_format & 1 else 2 + (size_format >> 1)
    return (size, 3, 5) if size == 1 else (size, 4, 8 * size - 4)


@helper
def take_literals_section(cursor: Cursor) -> tuple[int, int, int, Bytes]:
    """Return the section's type, size format, literal count and body."""
    require(len(cursor.rest) > 0, "zstd block has no literals header")
    kind, size_format = cursor.rest[0] & 3, (cursor.rest[0] >> 2) & 3
    header_size, count_shift, width = get_header_layout(kind, size_format)
    sizes = take_integer(cursor, header_size) >> count_shift
    count = sizes & ((1 << width) - 1)
    return kind, size_format, count, take_bytes(cursor, count if kind == RAW else 1 if kind == RUN else sizes >> width)


@helper
def _read_coded_weights(coded: Bytes, weights: Bytes) -> int:
    cursor, distribution, states = local(Cursor), local(Distribution), local_span(FseState, _WEIGHT_STATES)
    cursor.rest = coded
    take_distribution(cursor, MAX_WEIGHT_LOG, WEIGHT_COUNT, distribution)
    build_states(distribution, _WEIGHTS, _NO_EXTRA_BITS, states)
    bits = local(backward.BackwardBitReader)
    backward.start_reading(bits, cursor.rest, local_span(U8, 8))
    current = backward.read_bits(bits, distribution.log)
    other = backward.read_bits(bits, distribution.log)
    count = 0
    while backward.count_remaining_bits(bits) >= 0:
        require(count < len(weights) - 2, "zstd tree has over 255 weights")
        weights[count] = states[current].base
        count += 1
        backward.refill_bits(bits)
        current, other = (
            other,
            states[current].next_state_baseline + backward.read_bits(bits, states[current].step_bits),
        )
    weights[count] = states[current].base
    return count + 1


@kernel
def take_tree(cursor: Cursor, tree: HuffmanTree) -> None:
    weights, first = tree.weights, take_integer(cursor, 1)
    fill(weights, 0)
    count = first - DIRECT_WEIGHTS
    if count > 0:
        packed = take_bytes(cursor, (count + 1) >> 1)
        for literal in range(count):
            weights[literal] = (packed[literal >> 1] >> (0 if literal & 1 else 4)) & 15
    else:
        count = _read_coded_weights(take_bytes(cursor, first), weights)
    total = 0
    for weight in weights[:count]:
        total += (1 << weight) >> 1
    tree.depth = bit_length(total)
    missing = (1 << tree.depth) - total
    require(
        0 < tree.depth <= MAX_CODE_LENGTH and not missing & (missing - 1),
        "zstd tree of depth {} is invalid",
        tree.depth,
    )
    weights[count] = bit_length(missing)


@helper
def compute_first_codes(tree: HuffmanTree, starts: Span[int]) -> None:
    """Store the first decoding-table index of each weight in `starts`, which must be WEIGHT_COUNT zeros."""
    for weight in tree.weights:
        starts[weight] += 1
    start = 0
    for weight in range(1, tree.depth + 1):
        starts[weight], start = start, start + (starts[weight] << (weight - 1 + MAX_CODE_LENGTH - tree.depth))


@helper
def _fill_entries(table: LiteralTable) -> None:
    starts, depth = local_span(int, WEIGHT_COUNT), table.tree.depth
    compute_first_codes(table.tree, starts)
    for literal, weight in enumerate(table.tree.weights):
        if weight:
            length = depth + 1 - weight
            start, size, entry = starts[weight], 1 << (MAX_CODE_LENGTH - length), (literal << 8) | length
            starts[weight] = start + size
            if size < 4:
                table.entries[start] = table.entries[start + size - 1] = entry
            else:
                for index in range(start, start + size, 4):
                    store(I64, table.entries, index, entry * _BROADCAST_U16)


@inlined
def _decode_word(entries: Span[U16], data: Bytes, position: int, literals: Bytes, start: int) -> int:
    """Decode `_CODES_PER_WORD` literals below the bit `position`, which is at least 64. Return the new position."""
    end = (position + 7) >> 3
    # Bit 0 is never consumed, so it serves as a sentinel whose position counts the bits that were shifted out.
    word = (load_word(data, end - 8) | 1) << (-position & 7)
    for index in range(_CODES_PER_WORD):
        entry = entries[shift_right(word, 64 - MAX_CODE_LENGTH)]
        literals[start + index] = entry >> 8
        word <<= entry
    return 8 * end - count_trailing_zeros(word)


@helper
def _decode_stream_tail(entries: Span[U16], data: Bytes, position: int, end: int, literals: Bytes) -> None:
    """Decode the rest of a stream, backwards from the bit `position` to the byte `end`."""
    decoded_count = 0
    while position >= 64 and decoded_count + _CODES_PER_WORD <= len(literals):
        position = _decode_word(entries, data, position, literals, decoded_count)
        decoded_count += _CODES_PER_WORD
    for index in range(decoded_count, len(literals)):
        start = max(((position + 7) >> 3) - 8, 0)
        entry = entries[shift_right(load_word(data, start) << (8 * start - position), 64 - MAX_CODE_LENGTH)]
        literals[index] = entry >> 8
        position -= entry & 0xFF
    require(position == 8 * end, "zstd literals end at bit {}, expected {}", position, 8 * end)


@helper
def _decode_four_streams(entries: Span[U16], data: Bytes, literals: Bytes) -> None:
    quarter = (len(literals) + 3) >> 2
    require(
        len(data) >= JUMP_TABLE_SIZE + STREAM_COUNT and 3 * quarter <= len(literals),
        "{} zstd literals in {} bytes are too few for 4 streams",
        len(literals),
        len(data),
    )
    starts, positions, start = local_span(int, STREAM_COUNT), local_span(int, STREAM_COUNT), JUMP_TABLE_SIZE
    for stream in range(STREAM_COUNT):
        end = start + data[2 * stream] + (data[2 * stream + 1] << 8) if stream < STREAM_COUNT - 1 else len(data)
        require(end <= len(data), "zstd literal stream end {} exceeds size {}", end, len(data))
        starts[stream], positions[stream] = start, 8 * start + backward.get_stream_bit_count(data[start:end])
        start = end
    first, second, third, fourth = positions[0], positions[1], positions[2], positions[3]
    decoded_count = 0
    while min(first, second, third, fourth) >= 64 and 3 * quarter + decoded_count + _CODES_PER_WORD <= len(literals):
        first = _decode_word(entries, data, first, literals, decoded_count)
        second = _decode_word(entries, data, second, literals, quarter + decoded_count)
        third = _decode_word(entries, data, third, literals, 2 * quarter + decoded_count)
        fourth = _decode_word(entries, data, fourth, literals, 3 * quarter + decoded_count)
        decoded_count += _CODES_PER_WORD
    positions[0], positions[1], positions[2], positions[3] = first, second, third, fourth
    for stream in range(STREAM_COUNT):
        rest = literals[stream * quarter + decoded_count : min((stream + 1) * quarter, len(literals))]
        _decode_stream_tail(entries, data, positions[stream], starts[stream], rest)


@vectorised
def take_literals(cursor: Cursor, table: LiteralTable, buffer: Bytes) -> Bytes:
    """Decode the literals into the start of `buffer`, and return them."""
    kind, size_format, count, body = take_literals_section(cursor)
    require(count <= len(buffer), "zstd literal count {} exceeds {}", count, len(buffer))
    literals = buffer[:count]
    if kind == RAW:
        copy(body, literals)
    elif kind == RUN:
        fill(literals, body[0])
    else:
        streams = local(Cursor)
        streams.rest = body
        if kind == COMPRESSED:
            take_tree(streams, table.tree)
            _fill_entries(table)
        require(table.tree.depth != 0, "zstd block reuses an undefined tree")
        if size_format:
            _decode_four_streams(table.entries, streams.rest, literals)
        else:
            data = backward.pad_to_word(streams.rest, local_span(U8, 8))
            _decode_stream_tail(table.entries, data, backward.get_stream_bit_count(streams.rest), 0, literals)
    return literals
