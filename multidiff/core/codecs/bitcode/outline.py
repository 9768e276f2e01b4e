"""Builds a module's outline: a content hash for each type, global, attribute list and metadata node.

Equal hashes get equal labels in a block and its parent, regardless of their IDs.
"""

from typing import Annotated

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode.items import CODE, COUNT, ID, OPERANDS, skip_item
from multidiff.core.codecs.bitcode.roles import (
    ABSOLUTE_VALUE,
    ATTRIBUTE_GROUP,
    ATTRIBUTE_LIST,
    METADATA_ID,
    OPTIONAL_METADATA,
    SECOND_SERIES,
    SERIES,
    TYPE,
    assign_roles,
)
from multidiff.core.language import Bytes, Span, Struct, Table, Words, helper, kernel
from multidiff.core.language.primitives import copy, local_span
from multidiff.core.support.arena import PADDING
from multidiff.core.support.words import load_word, mix_hash

TYPES, VALUES, ATTRIBUTES, GROUPS, METADATA, BODIES = range(6)
"""The entity kinds. The `digest` of a function body is the ID of the function's type."""
KIND_COUNT = 6
IS_STRING = 1
_VOID_TYPE, _TYPE_COUNT, _STRUCT_NAME, _FUNCTION_TYPE = 2, 1, 19, 21
_STRING_ATTRIBUTES, _LOWERCASE = (3, 4), ord("a")
_STACK_SIZE = layout.MAX_DEPTH + 1


class Entity(Struct):
    digest: int
    detail: int
    """For a function type, twice its parameter count, plus 1 if it returns a value. For a metadata ID, `IS_STRING` or a
    hash that excludes the nodes that it references.
    """


class OutlineState(Struct):
    depth: int
    pending_digest: int
    strings_start: int
    strings_size: int
    counts: Annotated[Words, KIND_COUNT]
    blocks: Annotated[Words, _STACK_SIZE]
    entities: Annotated[Table[Entity], ..., KIND_COUNT]
    """The entities, with one column per kind."""


@kernel
def compute_max_entity_count(items: Words, blob_size: int) -> int:
    """Return an upper bound on the entities. An item adds at most one, except for metadata strings of 6 bits or more
    each.
    """
    item = count = 0
    while item < len(items):
        count += 1
        item = skip_item(items, item)
    return count + 2 * blob_size


@helper
def _add_entity(state: OutlineState, kind: int, digest: int, detail: int) -> None:
    entity = state.entities[state.counts[kind], kind]
    entity.digest, entity.detail = digest, detail
    state.counts[kind] += 1


@helper
def _get_digest(state: OutlineState, kind: int, entity_id: int) -> int:
    return state.entities[entity_id, kind].digest if 0 <= entity_id < state.counts[kind] else 0


@helper
def _get_detail(state: OutlineState, kind: int, entity_id: int) -> int:
    return state.entities[entity_id, kind].detail if 0 <= entity_id < state.counts[kind] else 0


@helper
def _hash_record(items: Words, item: int, roles: Bytes, state: OutlineState) -> tuple[int, int]:
    """Return a record's hash with and without the nodes that it references. Forward references are excluded."""
    shallow_digest, nodes_digest = mix_hash(0, items[item + CODE]), 0
    is_attribute_group = state.blocks[state.depth] == layout.ATTRIBUTE_GROUPS
    for operand in range(item + OPERANDS, skip_item(items, item)):
        role, value = roles[operand], items[operand]
        # Skip the string attributes, which come last, because they name the target and its features.
        if is_attribute_group and value >= _LOWERCASE and items[operand - 1] in _STRING_ATTRIBUTES:
            break
        if role == OPTIONAL_METADATA or role == METADATA_ID:
            entity_id = value - (role == OPTIONAL_METADATA)
            detail = _get_detail(state, METADATA, entity_id)
            nodes_digest = mix_hash(nodes_digest, detail)
            value = _get_digest(state, METADATA, entity_id) if detail == IS_STRING else 0
        elif role == TYPE or role == ABSOLUTE_VALUE:
            value = _get_digest(state, TYPES if role == TYPE else VALUES, value)
        elif role == ATTRIBUTE_GROUP or role == ATTRIBUTE_LIST:
            value = _get_digest(state, GROUPS if role == ATTRIBUTE_GROUP else ATTRIBUTES, value - 1)
        shallow_digest = mix_hash(shallow_digest, 0 if role == SERIES or role == SECOND_SERIES else value)
    return mix_hash(shallow_digest, nodes_digest), shallow_digest | 2


@helper
def _add_strings(state: OutlineState, blob: Bytes, size: int, count: int, text_offset: int) -> None:
    """Add metadata strings. `blob` holds each length as a 6-bit VBR, and the characters from `text_offset` on."""
    bit = 0
    for _ in range(min(count, size) if 0 <= text_offset <= size else 0):
        length = shift = digest = 0
        while bit < 8 * size and shift < 32:
            group = load_word(blob, bit >> 3) >> (bit & 7)
            length |= (group & 31) << shift
            bit, shift = bit + 6, shift + 5
            if not group & 32:
                break
        for position in range(text_offset, min(text_offset + length, size)):
            digest = mix_hash(digest, blob[position])
        text_offset += length
        _add_entity(state, METADATA, digest, IS_STRING)


@helper
def _add_record(items: Words, item: int, roles: Bytes, state: OutlineState) -> None:
    block, code, count = state.blocks[state.depth], items[item + CODE], items[item + COUNT]
    operands = items[item + OPERANDS :]
    assign_roles(block, items, item, 0, roles)
    digest, shallow_digest = _hash_record(items, item, roles, state)
    if (block == layout.TYPES and code == _STRUCT_NAME) or (block == layout.CONSTANTS and code == layout.SET_TYPE):
        state.pending_digest = digest
    elif block == layout.TYPES and code != _TYPE_COUNT:
        detail = 0 if code == _VOID_TYPE else 1
        if code == _FUNCTION_TYPE and count >= 2:
            detail = 2 * (count - 2) + (_get_detail(state, TYPES, operands[1]) != 0)
        _add_entity(state, TYPES, mix_hash(digest, state.pending_digest), detail)
        state.pending_digest = 0
    elif block == layout.CONSTANTS:
        _add_entity(state, VALUES, mix_hash(digest, state.pending_digest), 0)
    elif block == layout.ATTRIBUTES or block == layout.ATTRIBUTE_GROUPS:
        _add_entity(state, ATTRIBUTES if block == layout.ATTRIBUTES else GROUPS, digest, 0)
    elif block == layout.METADATA and layout.is_metadata_node(code):
        _add_entity(state, METADATA, digest, shallow_digest)
    elif block == layout.MODULE and code in layout.GLOBALS:
        _add_entity(state, VALUES, digest, 0)
        if code == layout.FUNCTION_HEADER and count > 4 and not operands[4]:
            _add_entity(state, BODIES, operands[2], 0)


@kernel
def collect_entities(items: Words, item: int, blobs: Bytes, roles: Bytes, state: OutlineState) -> int:
    """Add the entities outside functions, starting at offset `item`. Return the number of function bodies entered."""
    body_count = blob = 0
    while item < len(items):
        abbreviation_id, code, count = items[item + ID], items[item + CODE], items[item + COUNT]
        block, last_operand = state.blocks[state.depth], items[item + OPERANDS + count - 1]
        is_in_function = state.depth > 1 and state.blocks[2] == layout.FUNCTION
        is_strings = block == layout.METADATA and code == layout.METADATA_STRINGS and count == 3
        has_blob = is_strings or block == layout.STRING_TABLE or block == layout.SYMBOL_TABLE
        if abbreviation_id == layout.ENTER_BLOCK:
            state.depth += 1
            state.blocks[state.depth] = code
            body_count += code == layout.FUNCTION
        elif abbreviation_id == layout.END_BLOCK:
            state.depth -= 1
        elif abbreviation_id > layout.UNABBREVIATED and has_blob:
            size = last_operand if 0 <= last_operand <= len(blobs) - PADDING - blob else 0
            if block == layout.STRING_TABLE:
                state.strings_start, state.strings_size = blob, size
            elif is_strings and not is_in_function:
                string_count, text_offset = items[item + OPERANDS], items[item + OPERANDS + 1]
                _add_strings(state, blobs[blob:], size, string_count, text_offset)
            blob += size
        elif abbreviation_id >= layout.UNABBREVIATED and not is_in_function:
            _add_record(items, item, roles, state)
        item = skip_item(items, item)
    return body_count


@kernel
def hash_names(names: Words, strings: Bytes, values: Span[Entity]) -> None:
    """Replace the hash of each named global with the hash of its name."""
    for entity_id in range(min(len(names), len(values))):
        start, size = names[entity_id] & 0xFFFFFFFF, names[entity_id] >> 32
        if size and start + size <= len(strings):
            digest = 0
            for position in range(start, start + size):
                digest = mix_hash(digest, strings[position])
            values[entity_id].digest = digest


@kernel
def extract_prologue(items: Words, prologue: Words) -> int:
    """Copy to `prologue` the items that put a reader in the state that it has after `items`. Return their size."""
    item = size = depth = 0
    starts, in_blockinfo = local_span(int, _STACK_SIZE), False
    while item < len(items):
        abbreviation_id, next_offset = items[item + ID], skip_item(items, item)
        if abbreviation_id == layout.ENTER_BLOCK:
            depth += 1
            starts[depth], in_blockinfo = size, items[item + CODE] == layout.BLOCKINFO
        if abbreviation_id == layout.END_BLOCK and not in_blockinfo:
            size = starts[depth]
        elif (abbreviation_id < layout.UNABBREVIATED or in_blockinfo) and size + next_offset - item <= len(prologue):
            copy(items[item:next_offset], prologue[size:])
            size += next_offset - item
        if abbreviation_id == layout.END_BLOCK:
            depth, in_blockinfo = depth - 1, False
        item = next_offset
    return size
