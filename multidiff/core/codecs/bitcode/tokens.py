"""Defines the bitcode tokens and the counters that they refer to.

Tokens are self-describing, so the decoder does not depend on LLVM's record layouts or version.
"""

from typing import Annotated

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode.items import CODE, COUNT, ID, OPERANDS
from multidiff.core.language import Struct, Words, helper, inlined
from multidiff.core.support.words import hash_word, mix_hash

# The stream indexes.
(
    DEFINITIONS,
    BLOBS,
    OTHER,
    INSTRUCTIONS,
    CONSTANTS,
    METADATA,
    ATTACHMENTS,
    USE_LISTS,
    NAMES,
    LOCATIONS,
    VARIABLES,
    NAMED,
    SIZES,
) = range(13)
HEADER_STREAMS = NAMES + 1
"""Item headers occur only in the streams below this index."""

# The tokens. A token below REPEAT is a literal operand.
REPEAT = 51
LITERAL = 52
REST_LITERAL = 53
"""This operand and all remaining ones are varints in the header's stream."""
ABSOLUTE_FROM_HERE = 54
NEXT_CONSTANT = 55
NEAR_BASE = 56
"""Each base has four tokens: one followed by a delta, and one each for the deltas 0, 1 and -1."""
LIVE = 104
"""Each rank has two tokens. The odd one marks the value's last use."""
FAR_RANK, FAR_DELTA = 30, 31
HASHED_CONSTANT = 168
LABEL = 176
"""Each label space has 20 tokens: the next label, a varint label, 8 pages of 256 labels, and the first 10 labels."""
TOKENS_PER_SPACE, NEXT_LABEL, LONG_LABEL, PAGED_LABEL, SHORT_LABEL = 20, 0, 1, 2, 10
TYPE_SPACE, GLOBAL_SPACE, ATTRIBUTE_SPACE, METADATA_SPACE = range(4)
SPACE_COUNT = 4
MAX_LABELS = 1 << 22
MAX_HEADERS = 1 << 12
CONSTANT_BITS = 11

# The bases. The first three are counters, and each other base is set to the last value coded against it.
BLOCK_COUNT, METADATA_COUNT, VALUE_COUNT, LAST_VALUE, LAST_PLAIN, FIRST_METADATA_BASE = range(6)
BASE_COUNT = 12

# The effects of an item on the counters.
NOTHING, LIVE_VALUE, UNUSED_VALUE, LOCAL_CONSTANT, SETS_TYPE, NODE, STRINGS, ENDS_BLOCK, START = range(9)
# The forms in which an operand encodes a value ID.
RELATIVE, SIGNED, ABSOLUTE = range(3)
COUNT_FOLLOWS = 15


class TokenState(Struct):
    depth: int
    live: Words
    live_count: int
    far_rank: int
    next_constant: int
    constant_type: int
    first_value_id: int
    first_metadata_id: int
    bases: Annotated[Words, BASE_COUNT]
    next_labels: Annotated[Words, SPACE_COUNT]
    last_defined: Annotated[Words, SPACE_COUNT]
    header_streams: Annotated[Words, layout.MAX_DEPTH]
    constants: Annotated[Words, 1 << CONSTANT_BITS]


@helper
def pack_traits(count: int, effect: int, form: int, stream: int) -> int:
    return min(count, COUNT_FOLLOWS) | (effect << 4) | (form << 8) | (stream << 10)


@helper
def unpack_traits(traits: int) -> tuple[int, int, int, int]:
    return traits & 15, (traits >> 4) & 15, (traits >> 8) & 3, (traits >> 10) & 15


@helper
def get_header_stream(state: TokenState) -> int:
    return state.header_streams[state.depth] or OTHER


@helper
def _get_block_stream(block: int) -> int:
    if block == layout.FUNCTION or block == layout.CONSTANTS:
        return INSTRUCTIONS if block == layout.FUNCTION else CONSTANTS
    if layout.VALUE_NAMES <= block <= layout.USE_LISTS:
        return (NAMES, METADATA, ATTACHMENTS, OTHER, USE_LISTS)[block - layout.VALUE_NAMES]
    return OTHER


@helper
def encode_value_operand(state: TokenState, form: int, value: int) -> int:
    distance: int = state.bases[VALUE_COUNT] - value
    if form == RELATIVE:
        return distance & 0xFFFFFFFF
    return value if form == ABSOLUTE else distance << 1 if distance >= 0 else (-distance << 1) | 1


@helper
def _add_live_value(state: TokenState) -> None:
    if state.live_count < len(state.live):
        state.live[state.live_count] = state.bases[VALUE_COUNT]
        state.live_count += 1
    state.bases[VALUE_COUNT] += 1


@helper
def reset_counters(state: TokenState, value_delta: int, metadata_delta: int, arguments: int) -> None:
    """Reset the counters for a function or the module. Its first IDs are deltas from those of the previous reset."""
    state.first_value_id += value_delta
    state.first_metadata_id += metadata_delta
    for base in range(BASE_COUNT):
        is_value_base = base == VALUE_COUNT or base == LAST_VALUE
        is_plain = base == BLOCK_COUNT or base == LAST_PLAIN
        state.bases[base] = state.first_value_id if is_value_base else 0 if is_plain else state.first_metadata_id
    state.live_count = state.far_rank = 0
    for _ in range(arguments & 0xFF):
        _add_live_value(state)
    state.next_constant = state.bases[VALUE_COUNT]


@inlined
def finish_item(state: TokenState, item: Words, effect: int, digest: int) -> None:
    """Apply `effect` to the counters. `digest` is the item's content hash."""
    abbreviation_id = item[ID]
    if abbreviation_id == layout.ENTER_BLOCK and state.depth + 1 < layout.MAX_DEPTH:
        state.depth += 1
        state.header_streams[state.depth] = _get_block_stream(item[CODE])
        state.bases[LAST_PLAIN] = 0
    elif abbreviation_id == layout.END_BLOCK and state.depth:
        state.depth -= 1
    if effect == LIVE_VALUE:
        _add_live_value(state)
    elif effect == UNUSED_VALUE or effect == LOCAL_CONSTANT:
        if effect == LOCAL_CONSTANT:
            state.constants[compute_constant_slot(state, digest)] = state.bases[VALUE_COUNT]
        state.bases[VALUE_COUNT] += 1
    elif effect == SETS_TYPE:
        state.constant_type = digest
    elif effect == NODE or effect == STRINGS:
        state.bases[METADATA_COUNT] += 1 if effect == NODE else item[OPERANDS] if item[COUNT] else 0
    elif effect == ENDS_BLOCK:
        state.bases[BLOCK_COUNT] += 1


@helper
def compute_constant_slot(state: TokenState, digest: int) -> int:
    return hash_word(mix_hash(state.constant_type, digest), CONSTANT_BITS)
