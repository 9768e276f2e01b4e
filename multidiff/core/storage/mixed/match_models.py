"""Match models, which predict the next byte from an earlier occurrence of its context.

Every constant here is part of the format.
"""

from typing import Annotated

from multidiff.core.language import I32, U8, Bytes, Span, Struct, helper, inlined
from multidiff.core.language.primitives import shift_right
from multidiff.core.support.arena import Arena, allocate_zeros
from multidiff.core.support.words import bit_length, count_set_bits, hash_word, load_word, mix_hash

_ORDERS = (32, 12, 5, 2)
"""The context length of each match model, which is the minimum match length for moving it to a new position."""
MATCH_MODEL_COUNT = len(_ORDERS)
_STICKY_MODEL_COUNT = 2
"""The first two models keep a match that is at least as long as their order. The others use the most recent match."""
PREFIX_SIZE = 32
"""The number of zeros before the parent, which keeps the context of every order in bounds."""
_MIN_TABLE_BITS, _MAX_TABLE_BITS = 10, 18
_MAX_MATCH_LENGTH = 1 << 16


class ByteMatchModel(Struct):
    """A pointer that advances through earlier data in step with the stream, and keeps its match after a miss."""

    source: int
    match_length: int
    """The number of consecutive bytes that matched."""
    miss_history: int
    """One bit for each of the last sixteen bytes, which is set if the prediction was wrong."""


class ByteMatchSet(Struct):
    data: Bytes
    """The zero prefix, the parent's stream, and the stream."""
    uncertainties: Bytes
    """For each byte, how unpredictable it was, or how unpredictable the byte that predicted it was."""
    table_bits: int
    hash_table: Span[I32]
    match_models: Annotated[Span[ByteMatchModel], MATCH_MODEL_COUNT]


@helper
def init_match_set(match_set: ByteMatchSet, data: Bytes, scratch: Arena) -> None:
    match_set.data, match_set.uncertainties = data, allocate_zeros(scratch, U8, len(data))
    match_set.table_bits = min(max(bit_length(len(data)) - 1, _MIN_TABLE_BITS), _MAX_TABLE_BITS)
    match_set.hash_table = allocate_zeros(scratch, I32, MATCH_MODEL_COUNT << match_set.table_bits)


@inlined
def load_bytes_before(data: Bytes, position: int, count: int) -> int:
    """Return the `count` bytes before `position` as a little-endian integer. `count` is at most 8."""
    return shift_right(load_word(data, position - 8), 64 - 8 * count)


@inlined
def hash_bytes_before(data: Bytes, position: int, count: int) -> int:
    context_hash = load_bytes_before(data, position, min(count, 8))
    for offset in range(8, count, 8):
        context_hash = mix_hash(context_hash, 0) + load_bytes_before(data, position - offset, min(count - offset, 8))
    return context_hash


@inlined
def _count_equal_bytes_before(data: Bytes, source: int, position: int) -> int:
    for match_length in range(0, PREFIX_SIZE, 8):
        difference = load_word(data, source - match_length - 8) ^ load_word(data, position - match_length - 8)
        if difference:
            return match_length + ((64 - bit_length(difference)) >> 3)
    return PREFIX_SIZE


@inlined
def look_up_match(match_set: ByteMatchSet, model_index: int, position: int) -> None:
    """Insert `position` into the table of model `model_index`, and move that model if the table has a better match."""
    data, match_model, order = match_set.data, match_set.match_models[model_index], _ORDERS[model_index]
    slot = (model_index << match_set.table_bits) + hash_word(
        hash_bytes_before(data, position, order), match_set.table_bits
    )
    source, match_set.hash_table[slot] = match_set.hash_table[slot], position
    if (
        (match_model.match_length < order or model_index >= _STICKY_MODEL_COUNT)
        and source
        and source != match_model.source
    ):
        match_length = _count_equal_bytes_before(data, source, position)
        if match_length >= order:
            match_model.source, match_model.match_length, match_model.miss_history = source, match_length, 0


@inlined
def look_up_long_match(match_set: ByteMatchSet, position: int) -> None:
    """Look up the highest-order model at a content-defined quarter of all positions."""
    if not hash_word(load_bytes_before(match_set.data, position, 8), 2):
        look_up_match(match_set, 0, position)


@inlined
def _compute_score(match_model: ByteMatchModel) -> int:
    """Rank a model. One with a recent miss was not moved, so no better match exists and it is likely to recover."""
    return min(match_model.match_length, PREFIX_SIZE) + (
        12 - 4 * count_set_bits(match_model.miss_history) if match_model.miss_history else 0
    )


@inlined
def select_best_model(match_set: ByteMatchSet) -> int:
    best = 0
    for model_index in range(1, MATCH_MODEL_COUNT):
        if _compute_score(match_set.match_models[model_index]) > _compute_score(match_set.match_models[best]):
            best = model_index
    return best


@inlined
def advance_match_models(match_set: ByteMatchSet, byte: int) -> None:
    for match_model in match_set.match_models:
        is_miss = match_set.data[match_model.source] != byte
        match_model.match_length = 0 if is_miss else min(match_model.match_length + 1, _MAX_MATCH_LENGTH)
        match_model.miss_history = ((match_model.miss_history << 1) | is_miss) & 0xFFFF
        match_model.source += 1
