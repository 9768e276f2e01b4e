"""Converts items to tokens, maintaining the same counters as the decoder."""

from typing import Annotated

from multidiff.core.codecs import live_list
from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode import outline, tokens
from multidiff.core.codecs.bitcode.analysis import ARGUMENTS, EFFECT, LAST_USE, resolve_value_id
from multidiff.core.codecs.bitcode.items import CODE, COUNT, ID, OPERANDS, get_item, skip_item
from multidiff.core.codecs.bitcode.roles import (
    ABSOLUTE_VALUE,
    ATTRIBUTE_GROUP,
    ATTRIBUTE_LIST,
    BASIC_BLOCK,
    LITERAL,
    LITERAL_TAIL,
    METADATA_ID,
    OPTIONAL_METADATA,
    RELATIVE_VALUE,
    SECOND_SERIES,
    SERIES,
    SIGNED_VALUE,
    TYPE,
)
from multidiff.core.codecs.bitcode.tokens import TokenState
from multidiff.core.codecs.stream_set import StreamSet, write_byte, write_varint
from multidiff.core.language import Bytes, Ref, Span, Struct, Words, helper, kernel
from multidiff.core.support.failures import require
from multidiff.core.support.words import encode_zigzag, hash_word, mix_hash

SPACE_OF_KIND = (
    tokens.TYPE_SPACE,
    tokens.GLOBAL_SPACE,
    tokens.ATTRIBUTE_SPACE,
    tokens.ATTRIBUTE_SPACE,
    tokens.METADATA_SPACE,
)
UNLABELLED = -1
_HEADER_HASH_BITS = 15
HEADER_SLOTS = 1 << _HEADER_HASH_BITS
_MAX_NODE_DISTANCE, _MAX_RANK_DELTA, _MAX_CONSTANT_DISTANCE = 12, 6, 64
_DEBUG_LOCATION, _FIRST_DEBUG_RECORD = 35, 61
_STRING_BASE, _FORWARD_BASE = tokens.FIRST_METADATA_BASE, tokens.FIRST_METADATA_BASE + 1


class _HeaderSlot(Struct):
    stream: int
    abbreviation_id: int
    code: int
    traits: int
    ordinal: int
    """The header's index plus 1, so that 0 marks a free slot."""


class HeaderTable(Struct):
    """A hash table of item headers, which child blocks inherit."""

    counts: Annotated[Words, tokens.HEADER_STREAMS]
    slots: Annotated[Span[_HeaderSlot], HEADER_SLOTS]


class Tokenizer(StreamSet):
    state: TokenState
    headers: Ref[HeaderTable]
    headers_defined: Span[bool]
    labels: Words
    labels_defined: Span[bool]
    label_counts: Annotated[Words, tokens.SPACE_COUNT]
    kind_starts: Annotated[Words, len(SPACE_OF_KIND) + 1]
    """The index in `labels` at which each entity kind starts. A metadata ID has two entries: for the ID and for the ID
    plus 1.
    """
    constant_slots: Words
    first_constant: int
    constant_count: int
    strings_end: int
    blocks: Annotated[Words, layout.MAX_DEPTH + 1]
    # These fields describe the current item.
    stream: int
    form: int
    in_function: bool


@helper
def _put_header(tokenizer: Tokenizer, abbreviation_id: int, code: int, traits: int) -> None:
    stream, slots = tokens.get_header_stream(tokenizer.state), tokenizer.headers.slots
    key = (stream, abbreviation_id, code, traits)
    slot = hash_word(mix_hash(mix_hash(mix_hash(stream, abbreviation_id), code), traits), _HEADER_HASH_BITS)
    header = slots[slot]
    while header.ordinal and (header.stream, header.abbreviation_id, header.code, header.traits) != key:
        slot = (slot + 1) % HEADER_SLOTS
        header = slots[slot]
    if not header.ordinal:
        require(
            tokenizer.headers.counts[stream] < tokens.MAX_HEADERS - 1,
            "bitcode: stream {} has more than {} item headers",
            stream,
            tokens.MAX_HEADERS - 1,
        )
        tokenizer.headers.counts[stream] += 1
        header.stream, header.abbreviation_id, header.code, header.traits = key
        header.ordinal = tokenizer.headers.counts[stream]
    write_varint(tokenizer, stream, header.ordinal - 1)
    if not tokenizer.headers_defined[slot]:
        tokenizer.headers_defined[slot] = True
        for field in (abbreviation_id, code, traits):
            write_varint(tokenizer, tokens.DEFINITIONS, field)


@helper
def _put_token(tokenizer: Tokenizer, token: int) -> None:
    write_byte(tokenizer, tokenizer.stream, token)


@helper
def _put_token_and_varint(tokenizer: Tokenizer, token: int, varint: int) -> None:
    _put_token(tokenizer, token)
    write_varint(tokenizer, tokenizer.stream, varint)


@helper
def _put_literal(tokenizer: Tokenizer, value: int) -> int:
    """Write a literal. Like the other operand writers, it returns the operand's contribution to the item's digest."""
    if 0 <= value < tokens.REPEAT:
        _put_token(tokenizer, value)
    else:
        _put_token_and_varint(tokenizer, tokens.LITERAL, value)
    return value


@helper
def _put_repeat(tokenizer: Tokenizer, value: int) -> int:
    _put_token(tokenizer, tokens.REPEAT)
    return value


@helper
def _put_delta(tokenizer: Tokenizer, base: int, value: int) -> int:
    delta, token = value - tokenizer.state.bases[base], tokens.NEAR_BASE + 4 * base
    if -1 <= delta <= 1:
        _put_token(tokenizer, token + (3 if delta < 0 else delta + 1))
    else:
        _put_token_and_varint(tokenizer, token, encode_zigzag(delta))
    if base >= tokens.LAST_VALUE:
        tokenizer.state.bases[base] = value
    return 0


@helper
def _put_label(tokenizer: Tokenizer, kind: int, entity_index: int, label_value: int) -> int:
    state, space = tokenizer.state, SPACE_OF_KIND[kind]
    if not 0 <= entity_index < tokenizer.kind_starts[kind + 1] - tokenizer.kind_starts[kind]:
        return _put_literal(tokenizer, label_value)
    label_index, token = tokenizer.kind_starts[kind] + entity_index, tokens.LABEL + space * tokens.TOKENS_PER_SPACE
    if tokenizer.labels[label_index] == UNLABELLED:
        tokenizer.labels[label_index] = tokenizer.label_counts[space]
        tokenizer.label_counts[space] += 1
    label: int = tokenizer.labels[label_index]
    if label == state.next_labels[space] and not tokenizer.labels_defined[label_index]:
        _put_token(tokenizer, token + tokens.NEXT_LABEL)
    elif label < tokens.TOKENS_PER_SPACE - tokens.SHORT_LABEL:
        _put_token(tokenizer, token + tokens.SHORT_LABEL + label)
    elif (label >> 8) < tokens.SHORT_LABEL - tokens.PAGED_LABEL:
        _put_token(tokenizer, token + tokens.PAGED_LABEL + (label >> 8))
        _put_token(tokenizer, label & 0xFF)
    else:
        _put_token_and_varint(tokenizer, token + tokens.LONG_LABEL, label)
    if not tokenizer.labels_defined[label_index]:
        tokenizer.labels_defined[label_index] = True
        write_varint(tokenizer, tokens.DEFINITIONS, encode_zigzag(label_value - state.last_defined[space]))
        state.last_defined[space], state.next_labels[space] = label_value, label + 1
    return label


@helper
def _put_live_value(tokenizer: Tokenizer, rank: int, is_last_use: bool) -> None:
    state, delta = tokenizer.state, rank - tokenizer.state.far_rank
    if rank < tokens.FAR_RANK:
        _put_token(tokenizer, tokens.LIVE + 2 * rank + is_last_use)
    else:
        is_delta = abs(delta) <= _MAX_RANK_DELTA
        token = tokens.LIVE + 2 * (tokens.FAR_DELTA if is_delta else tokens.FAR_RANK) + is_last_use
        _put_token_and_varint(tokenizer, token, encode_zigzag(delta) if is_delta else rank)
        state.far_rank = rank
    live_list.move_to_front(state.live, state.live_count, rank)
    state.live_count -= is_last_use


@helper
def _put_value(tokenizer: Tokenizer, role: int, operand: int, is_last_use: bool) -> int:
    state = tokenizer.state
    count, form = state.bases[tokens.VALUE_COUNT], tokens.ABSOLUTE if role == ABSOLUTE_VALUE else tokenizer.form
    value = resolve_value_id(role, operand, count)
    if tokens.encode_value_operand(state, form, value) != operand:
        return _put_literal(tokenizer, operand)
    if form != tokenizer.form:
        _put_token(tokenizer, tokens.ABSOLUTE_FROM_HERE)
        tokenizer.form = form
    constant = value - tokenizer.first_constant
    is_global = 0 <= value < tokenizer.kind_starts[outline.VALUES + 1] - tokenizer.kind_starts[outline.VALUES]
    if is_global and (tokenizer.in_function or not -_MAX_CONSTANT_DISTANCE < value - count < _MAX_CONSTANT_DISTANCE):
        return _put_label(tokenizer, outline.VALUES, value, value)
    if 0 <= constant < tokenizer.constant_count:
        slot: int = tokenizer.constant_slots[constant]
        if value == state.next_constant:
            _put_token(tokenizer, tokens.NEXT_CONSTANT)
            state.next_constant += 1
            return 0
        if state.constants[slot] == value:
            _put_token(tokenizer, tokens.HASHED_CONSTANT + (slot >> 8))
            _put_token(tokenizer, slot & 0xFF)
            return slot
    if form == tokens.ABSOLUTE and tokenizer.in_function:
        return _put_delta(tokenizer, tokens.LAST_VALUE, value)
    rank = live_list.find_rank(state.live, state.live_count, value) if value < count else -1
    if rank < 0:
        return _put_delta(tokenizer, tokens.VALUE_COUNT, value)
    _put_live_value(tokenizer, rank, is_last_use)
    return 0


@helper
def _put_metadata(tokenizer: Tokenizer, operand: int, bias: int, position: int, is_node: bool) -> int:
    state = tokenizer.state
    metadata_id, count = operand - bias, state.bases[tokens.METADATA_COUNT]
    global_count = (tokenizer.kind_starts[outline.METADATA + 1] - tokenizer.kind_starts[outline.METADATA]) // 2
    if metadata_id < 0:
        return _put_literal(tokenizer, operand)
    if is_node and metadata_id < tokenizer.strings_end and operand == state.bases[_STRING_BASE] + 1:
        return _put_delta(tokenizer, _STRING_BASE, operand)
    if is_node and metadata_id >= tokenizer.strings_end and -_MAX_NODE_DISTANCE <= metadata_id - count <= 0:
        return _put_delta(tokenizer, tokens.METADATA_COUNT, operand)
    if is_node and metadata_id > count:
        return _put_delta(tokenizer, _FORWARD_BASE, operand)
    if metadata_id < global_count:
        return _put_label(tokenizer, outline.METADATA, 2 * metadata_id + bias, operand)
    bases = tokens.BASE_COUNT - _FORWARD_BASE - 1
    return _put_delta(tokenizer, _FORWARD_BASE + 1 + position % bases, operand)


@helper
def _put_operands(tokenizer: Tokenizer, items: Words, item: int, roles: Bytes, block: int) -> int:
    digest, first, rest_is_literal = 0, item + OPERANDS, False
    # Debug locations and variables use separate bases for the nodes that they reference.
    base_offset = 1 if tokenizer.stream == tokens.LOCATIONS else 0
    for operand in range(first, skip_item(items, item)):
        role, value = roles[operand] & (LAST_USE - 1), items[operand]
        if role == LITERAL_TAIL and not rest_is_literal and operand + 1 < skip_item(items, item):
            _put_token(tokenizer, tokens.REST_LITERAL)
            rest_is_literal = True
        if rest_is_literal:
            write_varint(tokenizer, tokens.get_header_stream(tokenizer.state), value)
            digest_input = value
        elif role == LITERAL and operand > first and roles[operand - 1] == role and value == items[operand - 1]:
            digest_input = (
                _put_literal(tokenizer, value) if 0 <= value < tokens.REPEAT else _put_repeat(tokenizer, value)
            )
        elif role == RELATIVE_VALUE or role == SIGNED_VALUE or role == ABSOLUTE_VALUE:
            digest_input = _put_value(tokenizer, role, value, roles[operand] >= LAST_USE)
        elif role == OPTIONAL_METADATA or role == METADATA_ID:
            bias = int(role == OPTIONAL_METADATA)
            digest_input = _put_metadata(
                tokenizer, value, bias, operand - first + base_offset, block == layout.METADATA
            )
        elif role == TYPE:
            digest_input = _put_label(tokenizer, outline.TYPES, value, value)
        elif role == ATTRIBUTE_LIST or role == ATTRIBUTE_GROUP:
            kind = outline.ATTRIBUTES if role == ATTRIBUTE_LIST else outline.GROUPS
            digest_input = _put_label(tokenizer, kind, value - 1, value)
        elif role == BASIC_BLOCK:
            digest_input = _put_delta(tokenizer, tokens.BLOCK_COUNT, value)
        elif (role == SERIES or role == SECOND_SERIES) and (value or block == layout.USE_LISTS):
            digest_input = _put_delta(tokenizer, tokens.LAST_PLAIN if role == SERIES else tokens.LAST_VALUE, value)
        else:
            digest_input = _put_literal(tokenizer, value)
        digest = mix_hash(digest, digest_input)
    return digest


@helper
def _put_start(tokenizer: Tokenizer, values: int, metadata: int, arguments: int) -> None:
    state = tokenizer.state
    _put_header(tokenizer, 0, 0, tokens.pack_traits(0, tokens.START, 0, tokens.OTHER))
    value_delta, metadata_delta = values - state.first_value_id, metadata - state.first_metadata_id
    for varint in (encode_zigzag(value_delta), encode_zigzag(metadata_delta), arguments):
        write_varint(tokenizer, tokens.OTHER, varint)
    tokens.reset_counters(state, value_delta, metadata_delta, arguments)
    tokenizer.first_constant, tokenizer.constant_count = state.next_constant, 0


@helper
def _determine_form(items: Words, item: int, roles: Bytes) -> int:
    for operand in range(item + OPERANDS, skip_item(items, item)):
        role = roles[operand] & (LAST_USE - 1)
        if role == RELATIVE_VALUE:
            break
        if role == SIGNED_VALUE or role == ABSOLUTE_VALUE:
            return tokens.SIGNED if role == SIGNED_VALUE else tokens.ABSOLUTE
    return tokens.RELATIVE


@helper
def _select_operand_stream(block: int, code: int, default_stream: int) -> int:
    if block == layout.FUNCTION and code == _DEBUG_LOCATION:
        return tokens.LOCATIONS
    if block == layout.FUNCTION and code >= _FIRST_DEBUG_RECORD:
        return tokens.VARIABLES
    return tokens.NAMED if block == layout.VALUE_NAMES else default_stream


@kernel
def write_tokens(tokenizer: Tokenizer, items: Words, roles: Bytes, values_before: int, metadata_before: int) -> None:
    state = tokenizer.state
    _put_start(tokenizer, values_before, metadata_before, 0)
    item = 0
    while item < len(items):
        abbreviation_id, code, count = items[item + ID], items[item + CODE], items[item + COUNT]
        block, effect = tokenizer.blocks[state.depth], roles[item + EFFECT]
        tokenizer.in_function = state.depth > 1 and tokenizer.blocks[2] == layout.FUNCTION
        tokenizer.form, tokenizer.stream = _determine_form(items, item, roles), tokens.get_header_stream(state)
        if abbreviation_id >= layout.UNABBREVIATED:
            tokenizer.stream = _select_operand_stream(block, code, tokenizer.stream)
        _put_header(
            tokenizer, abbreviation_id, code, tokens.pack_traits(count, effect, tokenizer.form, tokenizer.stream)
        )
        if count >= tokens.COUNT_FOLLOWS:
            write_varint(tokenizer, tokens.get_header_stream(state), count)
        digest = mix_hash(_put_operands(tokenizer, items, item, roles, block), code)
        if effect == tokens.LOCAL_CONSTANT:
            tokenizer.constant_slots[tokenizer.constant_count] = tokens.compute_constant_slot(state, digest)
            tokenizer.constant_count += 1
        tokens.finish_item(state, get_item(items, item), effect, digest)
        if effect == tokens.STRINGS:
            tokenizer.strings_end = state.bases[tokens.METADATA_COUNT]
        if abbreviation_id == layout.ENTER_BLOCK:
            tokenizer.blocks[state.depth] = code
            if code == layout.FUNCTION:
                global_values = tokenizer.kind_starts[outline.VALUES + 1] - tokenizer.kind_starts[outline.VALUES]
                global_metadata = (
                    tokenizer.kind_starts[outline.METADATA + 1] - tokenizer.kind_starts[outline.METADATA]
                ) // 2
                _put_start(tokenizer, global_values, global_metadata, roles[item + ARGUMENTS])
        item = skip_item(items, item)
