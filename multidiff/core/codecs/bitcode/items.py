"""Represents a bitstream as a flat array of items, and defines the state that the reader and the writer share.

An item consists of its abbreviation ID, its code, its operand count and its operands. A blob is one operand, its size,
and its bytes are stored separately. An item that enters a block has the block ID as its code. Its operands are the new
width of abbreviation IDs, and the block's length plus 1, or 0 if the length is derived from the items. An abbreviation
definition has a kind and a value for each field.
"""

from typing import Annotated

import numpy as np

from multidiff.core.language import I32, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import local
from multidiff.core.support.failures import require

ID, CODE, COUNT, OPERANDS = range(4)
END_BLOCK, ENTER_BLOCK, DEFINE_ABBREVIATION, UNABBREVIATED, FIRST_ABBREVIATION = range(5)
LITERAL, FIXED, VBR, ARRAY, CHAR6, BLOB = range(6)
CHAR6_ALPHABET = np.frombuffer(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._", np.uint8)

TOP_LEVEL, BLOCKINFO, MODULE, ATTRIBUTES, ATTRIBUTE_GROUPS, CONSTANTS, FUNCTION = -1, 0, 8, 9, 10, 11, 12
VALUE_NAMES, METADATA, ATTACHMENTS, TYPES, USE_LISTS, STRING_TABLE, SYMBOL_TABLE = 14, 15, 16, 17, 18, 23, 25
SET_BLOCK_ID = SET_TYPE = 1
"""Record codes in the BLOCKINFO block and in a constants block, respectively."""
TRIPLE, GLOBAL_VARIABLE, FUNCTION_HEADER, COMDAT, ALIAS, IFUNC = 2, 7, 8, 12, 14, 15
GLOBALS = (GLOBAL_VARIABLE, FUNCTION_HEADER, ALIAS, IFUNC)
METADATA_STRINGS, METADATA_INDEX_OFFSET, METADATA_INDEX = 35, 38, 39

MAX_DEPTH = 32
ITEM_WORDS_PER_BYTE = 4
"""The limit on item words per byte. Real bitcode has about one operand per byte, but zero-width fields allow any
number.
"""
MAX_PROLOGUE = 1 << 16
_MAX_FIELDS, _MAX_ABBREVIATIONS, _MAX_SHARED = 1 << 14, 1 << 12, 1 << 8
_MAX_FIELD_WIDTH = 32


class AbbreviationField(Struct):
    kind: int
    value: int


class Abbreviation(Struct):
    first_field: I32
    end_field: I32
    block: int
    """For a BLOCKINFO abbreviation, the ID of the block that it applies to."""


class Scope(Struct):
    block: int
    width: int
    first_abbreviation: int
    first_field: int
    body_start: int
    """The bit offset of the block's contents if its length is processed when the block ends, or -1."""
    length_index: int
    """The index in the items of the block's length. Only the reader uses it."""


class Nesting(Struct):
    """The stack of open blocks, and the abbreviations that are in scope."""

    depth: int
    abbreviation_count: int
    field_count: int
    shared_count: int
    described_block: int
    scopes: Annotated[Span[Scope], MAX_DEPTH]
    abbreviations: Annotated[Span[Abbreviation], _MAX_ABBREVIATIONS]
    shared: Annotated[Span[Abbreviation], _MAX_SHARED]
    fields: Annotated[Span[AbbreviationField], _MAX_FIELDS]


@helper
def skip_item(items: Words, item: int) -> int:
    return item + OPERANDS + items[item + COUNT]


@helper
def get_item(items: Words, item: int) -> Words:
    return items[item : skip_item(items, item)]


@helper
def _open_scope(nesting: Nesting, block: int, width: int) -> None:
    scope = nesting.scopes[nesting.depth]
    scope.block, scope.width, scope.body_start = block, width, -1
    scope.first_abbreviation, scope.first_field = nesting.abbreviation_count, nesting.field_count


@helper
def reset_nesting(nesting: Nesting) -> None:
    nesting.depth = nesting.abbreviation_count = nesting.field_count = 0
    nesting.shared_count = nesting.described_block = 0
    _open_scope(nesting, TOP_LEVEL, 2)


@helper
def _add_abbreviation(nesting: Nesting, abbreviation: Abbreviation) -> None:
    require(nesting.abbreviation_count < _MAX_ABBREVIATIONS, "bitcode: more than {} abbreviations", _MAX_ABBREVIATIONS)
    nesting.abbreviations[nesting.abbreviation_count] = abbreviation
    nesting.abbreviation_count += 1


@helper
def _is_valid_field(fields: Span[AbbreviationField], field_index: int) -> bool:
    kind, value = fields[field_index].kind, fields[field_index].value
    if kind in (ARRAY, BLOB):
        return (
            field_index > 0
            and fields[field_index - 1].kind != ARRAY
            and field_index == len(fields) - (2 if kind == ARRAY else 1)
        )
    if kind in (FIXED, VBR):
        return 0 <= value <= _MAX_FIELD_WIDTH and not (kind == VBR and value == 1)
    return kind in (LITERAL, CHAR6)


@helper
def _define_abbreviation(nesting: Nesting, operands: Words) -> None:
    first, count = nesting.field_count, len(operands) >> 1
    has_capacity = first + count <= _MAX_FIELDS and nesting.shared_count < _MAX_SHARED
    require(
        count > 0 and not len(operands) & 1 and has_capacity,
        "bitcode: abbreviation with {} operands is invalid or exceeds a limit",
        len(operands),
    )
    fields, abbreviation = nesting.fields[first : first + count], local(Abbreviation)
    for field_index in range(count):
        fields[field_index].kind, fields[field_index].value = operands[2 * field_index], operands[2 * field_index + 1]
        require(
            _is_valid_field(fields, field_index),
            "bitcode: invalid abbreviation field: kind {}, value {}",
            operands[2 * field_index],
            operands[2 * field_index + 1],
        )
    nesting.field_count += count
    abbreviation.first_field, abbreviation.end_field, abbreviation.block = first, first + count, nesting.described_block
    if nesting.scopes[nesting.depth].block == BLOCKINFO:
        nesting.shared[nesting.shared_count] = abbreviation
        nesting.shared_count += 1
    else:
        _add_abbreviation(nesting, abbreviation)


@helper
def _enter_block(nesting: Nesting, item: Words) -> None:
    is_valid = nesting.depth + 1 < MAX_DEPTH and item[COUNT] == 2 and 2 <= item[OPERANDS] <= _MAX_FIELD_WIDTH
    require(is_valid, "bitcode: invalid block {} at depth {}", item[CODE], nesting.depth)
    nesting.depth += 1
    _open_scope(nesting, item[CODE], item[OPERANDS])
    for shared in nesting.shared[: nesting.shared_count]:
        if shared.block == item[CODE]:
            _add_abbreviation(nesting, shared)


@helper
def _end_block(nesting: Nesting) -> None:
    require(nesting.depth > 0, "bitcode: END_BLOCK at depth 0")
    scope = nesting.scopes[nesting.depth]
    nesting.depth, nesting.abbreviation_count = nesting.depth - 1, scope.first_abbreviation
    # BLOCKINFO abbreviations outlive their block, so their fields must be retained.
    shared_end = nesting.shared[nesting.shared_count - 1].end_field if nesting.shared_count else 0
    nesting.field_count = max(scope.first_field, shared_end)


@inlined
def update_nesting(nesting: Nesting, item: Words) -> None:
    """Update `nesting` for an item that enters or ends a block, or that affects the abbreviations."""
    if item[ID] >= UNABBREVIATED:
        if nesting.scopes[nesting.depth].block == BLOCKINFO and item[CODE] == SET_BLOCK_ID and item[COUNT]:
            nesting.described_block = item[OPERANDS]
    elif item[ID] == END_BLOCK:
        _end_block(nesting)
    elif item[ID] == ENTER_BLOCK:
        _enter_block(nesting, item)
    else:
        _define_abbreviation(nesting, item[OPERANDS:])


@inlined
def get_abbreviation(nesting: Nesting, scope: Scope, abbreviation_id: int) -> Span[AbbreviationField]:
    abbreviation_index = scope.first_abbreviation + abbreviation_id - FIRST_ABBREVIATION
    require(
        scope.first_abbreviation <= abbreviation_index < nesting.abbreviation_count,
        "bitcode: abbreviation ID {} is undefined",
        abbreviation_id,
    )
    return nesting.fields[
        nesting.abbreviations[abbreviation_index].first_field : nesting.abbreviations[abbreviation_index].end_field
    ]


@helper
def is_metadata_node(code: int) -> bool:
    """Return whether a metadata record with this `code` is assigned the next metadata ID."""
    return code not in (4, 6, 10, METADATA_STRINGS, 36, METADATA_INDEX_OFFSET, METADATA_INDEX)
