"""Defines the DWARF codec's streams and state."""

from typing import Annotated

from multidiff.core.codecs.dwarf.abbreviations import AbbreviationTable
from multidiff.core.codecs.serializing.object_file import KIND_COUNT, ObjectSerializer
from multidiff.core.language import I32, Span, Struct, Words, helper, inlined
from multidiff.core.support.words import count_trailing_zeros

(
    UNPARSED,
    DERIVED,
    DIES,
    STRINGS,
    HEADERS,
    SCOPE_STARTS,
    SCOPE_RANGES,
    LOCATION_STARTS,
    LOCATION_RANGES,
    EXPRESSIONS,
    LINES,
    LINE_STEPS,
    ADDRESS_INDEXES,
    LIST_INDEXES,
    FLAGS,
) = range(15)

MAX_DEPTH = 256

# The flags of an object file. Format 1 has neither.
IN_SERIES, STAGED = 1, 2
"""With `IN_SERIES`, references and indexes are deltas within their series. With `STAGED`, indexed lists are staged."""
FUNCTION_SERIES, SCOPE_SERIES, LIST_SERIES, SERIES_COUNT = range(4)


class StagedList(Struct):
    offset: I32
    size: I32


class Staging(Struct):
    base: int
    table: int
    """The position of `base` in the block."""
    size: int
    """The size of the offset table and of the lists coded so far."""
    lists: Span[StagedList]


class UnitState(Struct):
    start: int
    version: int
    address_size: int
    base_address: int
    last_base: int
    last_base_index: int
    last_scope: int
    """The instruction at which the previous scope started."""
    scopes: Annotated[Words, MAX_DEPTH]
    # Indexed by section kind: the offset of this unit's table, the next index, and the offset of the next list.
    table_bases: Annotated[Words, KIND_COUNT]
    next_indexes: Annotated[Words, KIND_COUNT]
    next_lists: Annotated[Words, KIND_COUNT]
    last_address_indexes: Annotated[Words, SERIES_COUNT]
    has_list_ended: bool
    stagings: Annotated[Span[Staging], 2]
    """The staging state of location lists and of range lists, in that order."""


class TreeState(Struct):
    referent_count: int
    reference_count: int
    next_string: int
    next_string_index: int
    last_offset: int
    last_referents: Annotated[Words, 2]
    origins: Annotated[Words, MAX_DEPTH + 1]
    """For each open DIE, the last non-type referent at its depth, or else at its parent's depth."""
    siblings: Annotated[Words, MAX_DEPTH]
    """For each open DIE, the position of its sibling attribute."""


class DieReference(Struct):
    position: I32
    unit_start: I32
    referent: int


class DwarfSerializer(ObjectSerializer):
    flags: int
    unit: UnitState
    tree: TreeState
    row_count: int
    rows: Span[I32]
    """The instructions at which a row of the line table starts."""
    row_ranks: Span[I32]
    """For each instruction, the number of rows that precede it."""
    covered: Words
    """A bitmap of the block's bytes that are already coded."""
    references: Span[DieReference]
    referents: Words
    """The positions of the referenced DIEs coded so far."""
    all_referents: Words
    """The positions of all referenced DIEs, from `collect_references`. Only the encoder has them."""
    abbreviations: AbbreviationTable


@inlined
def mark_covered(serializer: DwarfSerializer, start: int, end: int) -> None:
    """Mark a range as coded. It needs no bounds check, because coding it has checked the range."""
    while start < end:
        count = min(end - start, 64 - (start & 63))
        serializer.covered[start >> 6] |= ((2 << (count - 1)) - 1) << (start & 63)
        start += count


@inlined
def is_covered(serializer: DwarfSerializer, position: int) -> bool:
    return bool((serializer.covered[position >> 6] >> (position & 63)) & 1)


@helper
def find_run_end(serializer: DwarfSerializer, position: int, end: int) -> int:
    """Return the end of the run of all covered or all uncovered bytes that starts at `position`, at most `end`."""
    invert_mask = -1 if is_covered(serializer, position) else 0
    while position < end:
        differing_bits = (serializer.covered[position >> 6] ^ invert_mask) >> (position & 63)
        if differing_bits:
            return min(position + count_trailing_zeros(differing_bits), end)
        position = (position | 63) + 1
    return end
