"""The bitcode codec's decoder. It turns tokens into items, which `writer` turns into bits."""

from typing import Annotated

from multidiff.core.codecs import live_list
from multidiff.core.codecs.bitcode import tokens
from multidiff.core.codecs.bitcode.derived import PositionLog, clear_position_log
from multidiff.core.codecs.bitcode.items import (
    CODE,
    COUNT,
    ID,
    ITEM_WORDS_PER_BYTE,
    MAX_PROLOGUE,
    OPERANDS,
    Nesting,
    reset_nesting,
    update_nesting,
)
from multidiff.core.codecs.bitcode.tokens import TokenState
from multidiff.core.codecs.bitcode.writer import BitWriter, write_item
from multidiff.core.codecs.interface import Block, Codec
from multidiff.core.codecs.stream_set import StreamSet, finish_reading, read_byte, read_varint, start_reading
from multidiff.core.language import U8, Bytes, Ref, Span, Struct, Table, Words, helper, inlined, vectorised
from multidiff.core.language.primitives import divide, fill, is_below, local, unlikely
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.failures import require
from multidiff.core.support.words import decode_zigzag, load_word, mix_hash, store_word

_LabelValues, _Flags = Annotated[Words, tokens.SPACE_COUNT], Annotated[Bytes, tokens.SPACE_COUNT]
_HEADER_COUNT = tokens.HEADER_STREAMS * tokens.MAX_HEADERS


class _ItemHeader(Struct):
    abbreviation_id: int
    code: int
    traits: int


class _TokenDecoder(StreamSet):
    state: TokenState
    headers: Span[_ItemHeader]
    is_header_defined: Annotated[Bytes, _HEADER_COUNT]
    label_values: Annotated[Table[int], ..., tokens.SPACE_COUNT]
    is_label_defined: Annotated[Table[U8], ..., tokens.SPACE_COUNT]
    item: Words
    nesting: Ref[Nesting]
    position_log: Ref[PositionLog]


@helper
def _read_segment_sizes(decoder: _TokenDecoder, segment_size: int) -> tuple[int, int, int]:
    """Return a segment's item size in words, its prologue size in words, and its label count."""
    word_count, prologue_size = read_varint(decoder, tokens.SIZES), read_varint(decoder, tokens.SIZES)
    label_count = read_varint(decoder, tokens.SIZES)
    is_within_limits = (
        0 <= word_count <= ITEM_WORDS_PER_BYTE * segment_size + MAX_PROLOGUE and 0 <= label_count <= tokens.MAX_LABELS
    )
    require(is_within_limits, "bitcode: word count {} or label count {} exceeds its limit", word_count, label_count)
    return word_count, prologue_size, label_count


@inlined
def _read_label(decoder: _TokenDecoder, stream: int, space: int, selector: int) -> int:
    """Read a label. Its first use in a segment also defines its value, as a delta from the last definition."""
    state = decoder.state
    if selector >= tokens.SHORT_LABEL:
        label = selector - tokens.SHORT_LABEL
    elif selector >= tokens.PAGED_LABEL:
        label = ((selector - tokens.PAGED_LABEL) << 8) | read_byte(decoder, stream)
    else:
        label = state.next_labels[space] if selector == tokens.NEXT_LABEL else read_varint(decoder, stream)
    require(
        is_below(label, len(decoder.is_label_defined)),
        "bitcode: label {} is not below {}",
        label,
        len(decoder.is_label_defined),
    )
    if unlikely(not decoder.is_label_defined[label, space]):
        state.last_defined[space] += decode_zigzag(read_varint(decoder, tokens.DEFINITIONS))
        decoder.is_label_defined[label, space], decoder.label_values[label, space] = 1, state.last_defined[space]
        state.next_labels[space] = label + 1
    return label


@inlined
def _read_live_value(decoder: _TokenDecoder, stream: int, token: int) -> int:
    state, rank, is_last_use = decoder.state, (token - tokens.LIVE) >> 1, (token - tokens.LIVE) & 1
    if rank >= tokens.FAR_RANK:
        rank_code = read_varint(decoder, stream)
        rank = state.far_rank = rank_code if rank == tokens.FAR_RANK else state.far_rank + decode_zigzag(rank_code)
    value = live_list.move_to_front(state.live, state.live_count, rank)
    state.live_count -= is_last_use
    return value


@inlined
def _read_operands(decoder: _TokenDecoder, stream: int, form: int, operands: Words) -> int:
    """Fill `operands` from tokens. Return a digest of the literals, labels and constants among them."""
    state, digest, rest_is_literal, value = decoder.state, 0, False, 0
    for operand in range(len(operands)):
        token = tokens.LITERAL if rest_is_literal else read_byte(decoder, stream)
        if unlikely(token == tokens.ABSOLUTE_FROM_HERE):
            form, token = tokens.ABSOLUTE, read_byte(decoder, stream)
        digest_input, is_value = 0, True
        if token < tokens.REPEAT:
            value, digest_input, is_value = token, token, False
        elif token <= tokens.REST_LITERAL:
            if token == tokens.REST_LITERAL:
                rest_is_literal, stream = True, tokens.get_header_stream(state)
            if token != tokens.REPEAT:
                value = read_varint(decoder, stream)
            digest_input, is_value = value, False
        elif token < tokens.NEAR_BASE:
            value = state.next_constant
            state.next_constant += 1
        elif token < tokens.LIVE:
            base, selector = (token - tokens.NEAR_BASE) >> 2, (token - tokens.NEAR_BASE) & 3
            delta = -1 if selector == 3 else selector - 1 if selector else decode_zigzag(read_varint(decoder, stream))
            value, is_value = state.bases[base] + delta, base == tokens.VALUE_COUNT
            if base >= tokens.LAST_VALUE:
                state.bases[base] = value
        elif token < tokens.HASHED_CONSTANT:
            value = _read_live_value(decoder, stream, token)
        elif token < tokens.LABEL:
            digest_input = ((token - tokens.HASHED_CONSTANT) << 8) | read_byte(decoder, stream)
            value = state.constants[digest_input]
        else:
            space = divide(token - tokens.LABEL, tokens.TOKENS_PER_SPACE)
            digest_input = _read_label(decoder, stream, space, token - tokens.LABEL - space * tokens.TOKENS_PER_SPACE)
            value, is_value = decoder.label_values[digest_input, space], space == tokens.GLOBAL_SPACE
        operands[operand] = tokens.encode_value_operand(state, form, value) if is_value else value
        digest = mix_hash(digest, digest_input)
    return digest


@inlined
def _read_header(decoder: _TokenDecoder) -> _ItemHeader:
    stream = tokens.get_header_stream(decoder.state)
    header_index = read_varint(decoder, stream)
    require(
        is_below(header_index, tokens.MAX_HEADERS),
        "bitcode: header index {} is not below {}",
        header_index,
        tokens.MAX_HEADERS,
    )
    header = decoder.headers[stream * tokens.MAX_HEADERS + header_index]
    if unlikely(not decoder.is_header_defined[stream * tokens.MAX_HEADERS + header_index]):
        decoder.is_header_defined[stream * tokens.MAX_HEADERS + header_index] = 1
        header.abbreviation_id = read_varint(decoder, tokens.DEFINITIONS)
        header.code = read_varint(decoder, tokens.DEFINITIONS)
        header.traits = read_varint(decoder, tokens.DEFINITIONS)
    return header


@inlined
def _read_item(decoder: _TokenDecoder, max_word_count: int) -> Words:
    """Read one item. The result is empty if the header only starts a function."""
    state, header = decoder.state, _read_header(decoder)
    count, effect, form, stream = tokens.unpack_traits(header.traits)
    if unlikely(effect == tokens.START):
        value_delta, metadata_delta = (
            decode_zigzag(read_varint(decoder, stream)),
            decode_zigzag(read_varint(decoder, stream)),
        )
        tokens.reset_counters(state, value_delta, metadata_delta, read_varint(decoder, stream))
        return decoder.item[:0]
    if count == tokens.COUNT_FOLLOWS:
        count = read_varint(decoder, tokens.get_header_stream(state))
    require(
        0 <= count <= max_word_count - OPERANDS and header.abbreviation_id >= 0,
        "bitcode: invalid operand count {} or abbreviation ID {}",
        count,
        header.abbreviation_id,
    )
    item = decoder.item[: OPERANDS + count]
    item[ID], item[CODE], item[COUNT] = header.abbreviation_id, header.code, count
    digest = mix_hash(_read_operands(decoder, stream, form, item[OPERANDS:]), header.code)
    tokens.finish_item(state, item, effect, digest)
    return item


@helper
def _rebuild_segment(
    decoder: _TokenDecoder, data: Bytes, live: Words, defined_flags: Annotated[Table[U8], ..., tokens.SPACE_COUNT]
) -> None:
    word_count, prologue_size, label_count = _read_segment_sizes(decoder, len(data))
    decoder.state, decoder.is_label_defined = local(TokenState), defined_flags[:label_count]
    decoder.state.live = live[:word_count]
    fill(decoder.is_label_defined, 0)
    reset_nesting(decoder.nesting)
    clear_position_log(decoder.position_log)
    writer, words_read = local(BitWriter), 0
    writer.data = data
    while words_read < word_count:
        item = _read_item(decoder, word_count - words_read)
        if item and words_read >= prologue_size:
            write_item(writer, decoder.nesting, decoder.position_log, decoder, item)
        elif item:
            update_nesting(decoder.nesting, item)
        words_read += len(item)
    require(
        writer.position == 8 * len(data), "bitcode: wrote {} bits of a {}-bit segment", writer.position, 8 * len(data)
    )


@vectorised
def rebuild_segments(block: Block, streams: Span[Bytes], scratch: Arena) -> None:
    decoder, max_word_count, max_label_count = allocate_struct(scratch, _TokenDecoder), 0, 0
    start_reading(decoder, streams)
    for segment in block.segments:
        if segment.codec == Codec.BITCODE:
            word_count, _, label_count = _read_segment_sizes(decoder, segment.size)
            max_word_count, max_label_count = max(max_word_count, word_count), max(max_label_count, label_count)
    decoder.positions[tokens.SIZES] = 0
    decoder.headers, decoder.item = (
        allocate_span(scratch, _ItemHeader, _HEADER_COUNT),
        allocate_span(scratch, int, max_word_count),
    )
    decoder.label_values = allocate_span(scratch, _LabelValues, max_label_count)
    decoder.nesting, decoder.position_log = (
        allocate_span(scratch, Nesting, 1)[0],
        allocate_span(scratch, PositionLog, 1)[0],
    )
    live, defined_flags = allocate_span(scratch, int, max_word_count), allocate_span(scratch, _Flags, max_label_count)
    for segment in block.segments:
        if segment.codec == Codec.BITCODE:
            end = segment.start + segment.size
            saved_word = load_word(block.data, end)
            _rebuild_segment(decoder, block.data[segment.start : end], live, defined_flags)
            store_word(block.data, end, saved_word)
    finish_reading(decoder)
