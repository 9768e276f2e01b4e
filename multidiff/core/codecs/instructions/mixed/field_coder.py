"""Codes a field as binary decisions: one for each candidate until one matches, and otherwise the bits of a literal.

The caller first adds the field's contexts. Each decision combines every context with one of the keys, and uses that
hash to look up a counter. A counter supplies two mixer inputs: its probability, and the probability that an adaptive
table maps its bit history to.
"""

from typing import Annotated, TypeAlias

import numpy as np

from multidiff.core.codecs.instructions.records import hash_pair
from multidiff.core.codecs.mixing.arithmetic import (
    PROBABILITY_BITS,
    PROBABILITY_SCALE,
    BitCoder,
    code_bit,
    start_bit_coder,
)
from multidiff.core.codecs.mixing.mixer import compute_weight_update, mix_logits, squash, stretch
from multidiff.core.language import (
    I16,
    I32,
    U8,
    U32,
    Bytes,
    Span,
    Struct,
    Table,
    Vector,
    Words,
    constant,
    helper,
    inlined,
)
from multidiff.core.language.primitives import (
    address_of,
    bit_mask,
    load,
    prefetch,
    select,
    size_of,
    span_at,
    store,
    vector,
)
from multidiff.core.support.words import bit_length, count_trailing_zeros, extract_low_bits, hash_word, mix_hash

(OPERATION, SHAPE, READ, WRITTEN, VALUE, WAIT, BARRIERS, STALL, REUSE, WHOLE_RECORD) = range(10)
_CONTEXT_ID_COUNT = 20
_LITERAL_ID_OFFSET = _CONTEXT_ID_COUNT // 2
"""This offset is added to a field's context ID for the bits of a literal."""

AGREEMENT, CANDIDATE, DENSE_CANDIDATE, FEATURE, PRODUCER, LINK = range(6)
"""The key types, which a decision combines with a context.

AGREEMENT is the set of predictors that supply the candidate. CANDIDATE and DENSE_CANDIDATE are the candidate itself,
for rare and for frequent contexts. FEATURE describes the candidate. For a register, PRODUCER describes the instruction
that wrote it, and LINK its previous access.
"""
_KEY_COUNT = 6
# For each key type, the mask of the offset that a key applies to its context's counter index. A rare context has few
# keys, so their counters share a cache line.
_KEY_OFFSET_MASKS = (255, 15, 4095, 1023, 1023, 63)
Keys: TypeAlias = tuple[int, int, int, int, int]
"""One value for each key type, except that CANDIDATE and DENSE_CANDIDATE share the second element."""

MAX_CANDIDATES = 32
ABSENT = -(1 << 31)
Candidates: TypeAlias = Annotated[Vector, I32, MAX_CANDIDATES]
MIXER_SELECTOR_COUNT = 64

_MAX_CONTEXTS = 8
_INPUT_COUNT = 2 * _MAX_CONTEXTS
_INITIAL_WEIGHT = 11000
_MIN_LEARNING_RATE, _INITIAL_LEARNING_RATE, _HISTORY_RATE_SHIFT = 4, 72, 6
_FAST_PATH_THRESHOLD = 1000
"""If the first counter's probability is this close to 0 or 1, the bit is coded without mixing."""
_Inputs: TypeAlias = Annotated[Vector, I32, _INPUT_COUNT]

# From the top, a counter holds a 9-bit hash check, a history of up to six bits after a sentinel 1, and a 16-bit
# probability.
_HISTORY_SHIFT, _CHECK_SHIFT, _CHECK_BITS = 16, 23, 9
_CHECK_MASK = (1 << _CHECK_BITS) - 1
_HISTORY_COUNT, _FULL_HISTORY = 128, 64
_HALF_PROBABILITY = PROBABILITY_SCALE // 2
_INITIAL_COUNTER = (1 << _HISTORY_SHIFT) | _HALF_PROBABILITY
_COUNTER_RATES = constant(
    np.array(
        [0, *(PROBABILITY_SCALE * 2 // (2 * history.bit_length() + 1) for history in range(1, _FULL_HISTORY))]
        + [PROBABILITY_SCALE // 20] * _FULL_HISTORY,
        np.uint16,
    )
)
_NEXT_HISTORY = constant(
    np.array(
        [bits if bits < _HISTORY_COUNT else _FULL_HISTORY | bits % _FULL_HISTORY for bits in range(2 * _HISTORY_COUNT)],
        np.uint8,
    )
)
# The counters for each three bits of a literal share one cache line of sixteen counters.
_GROUP_BITS, _LINE_BITS = 3, 4


class FieldMixer(Struct):
    """The mixer weights and adaptive tables for one context ID. All fields start at zero."""

    rank_weights: Annotated[Table[I32], MAX_CANDIDATES, _INPUT_COUNT]
    selector_weights: Annotated[Table[I32], MIXER_SELECTOR_COUNT, _INPUT_COUNT]
    """The mixer's weights are the sum of one row of this table and one row of `rank_weights`."""
    history_probabilities: Annotated[Table[I16], _MAX_CONTEXTS, _HISTORY_COUNT]
    """The probability of a 1 after each bit history, minus one half."""
    use_count: int
    miss_probabilities: Annotated[Span[I32], 14]
    """The fast path's miss probability, indexed by the expected bit. The other twelve elements pad a cache line."""


class FieldCoder(BitCoder):
    counters: Span[U32]
    bits: int
    mixers: Span[FieldMixer]
    context_id: int
    mixer_selector: int
    """Selects the row of `FieldMixer.selector_weights` for the current field."""
    context_count: int
    contexts: Annotated[Words, _MAX_CONTEXTS]
    """Each element, like those of `keys`, holds a counter index above a hash check."""
    key_types: Annotated[Span[U8], _MAX_CONTEXTS]
    keys: Annotated[Words, _KEY_COUNT]
    hashes: Annotated[Words, _MAX_CONTEXTS]
    current_counters: Annotated[Words, _MAX_CONTEXTS]
    inputs: Annotated[Span[I32], _INPUT_COUNT]
    candidates: Annotated[Span[I32], MAX_CANDIDATES]


@inlined
def get_model_size(bits: int) -> int:
    return _CONTEXT_ID_COUNT * size_of(FieldMixer) + (size_of(U32) << bits)


@helper
def start_field_coder(field_coder: FieldCoder, mixer: Bytes, bits: int, data: Bytes) -> None:
    field_coder.mixers = span_at(FieldMixer, address_of(mixer), _CONTEXT_ID_COUNT)
    field_coder.counters = span_at(U32, address_of(mixer[_CONTEXT_ID_COUNT * size_of(FieldMixer) :]), 1 << bits)
    field_coder.bits = bits
    start_bit_coder(field_coder, data)


@inlined
def begin_field(field_coder: FieldCoder, context_id: int, mixer_selector: int) -> None:
    field_coder.context_id, field_coder.mixer_selector, field_coder.context_count = context_id, mixer_selector, 0
    store(Candidates, field_coder.candidates, 0, vector(Candidates, ABSENT))
    store(_Inputs, field_coder.inputs, 0, vector(_Inputs, 0))


@inlined
def add_context(field_coder: FieldCoder, key_type: int, first: int, second: int = 0, third: int = 0) -> None:
    context_index = field_coder.context_count
    context = hash_pair(
        hash_pair(hash_pair(third, second), first), field_coder.context_id * _MAX_CONTEXTS + context_index
    )
    context_hash = hash_word(mix_hash(0, context), field_coder.bits + _CHECK_BITS)
    field_coder.contexts[context_index] = context_hash
    field_coder.key_types[context_index] = key_type
    field_coder.context_count = context_index + 1
    prefetch(field_coder.counters, context_hash >> _CHECK_BITS)


@inlined
def _set_key(field_coder: FieldCoder, key_type: int, value: int, offset_mask: int) -> None:
    field_coder.keys[key_type] = hash_word(value + 1, 32) & (((offset_mask + 1) << _CHECK_BITS) - 1)


@inlined
def _find_counter(field_coder: FieldCoder, context_index: int) -> int:
    """Return the counter for context `context_index`, or an initial counter if the stored hash check differs."""
    context_hash = field_coder.hashes[context_index]
    index, check = context_hash >> _CHECK_BITS, context_hash & _CHECK_MASK
    counter = field_coder.counters[index]
    counter = select(
        (counter >> _CHECK_SHIFT == check) & (counter != 0), counter, (check << _CHECK_SHIFT) | _INITIAL_COUNTER
    )
    field_coder.current_counters[context_index] = counter
    return counter


@inlined
def _get_history(counter: int) -> int:
    return (counter >> _HISTORY_SHIFT) & (_HISTORY_COUNT - 1)


@inlined
def _update_counter(field_coder: FieldCoder, context_index: int, bit: int) -> None:
    counter = field_coder.current_counters[context_index]
    history, probability = _get_history(counter), counter & (PROBABILITY_SCALE - 1)
    probability += (
        (bit * (PROBABILITY_SCALE - 1) - probability) * _COUNTER_RATES[history] + _HALF_PROBABILITY
    ) >> PROBABILITY_BITS
    next_history = _NEXT_HISTORY[2 * history + bit]
    field_coder.counters[field_coder.hashes[context_index] >> _CHECK_BITS] = (
        (counter >> _CHECK_SHIFT << _CHECK_SHIFT) | (next_history << _HISTORY_SHIFT) | probability
    )


@helper
def _code_mixed_bit(field_coder: FieldCoder, mixer: FieldMixer, bit: int, rank: int) -> int:
    for context_index in range(field_coder.context_count):
        counter = _find_counter(field_coder, context_index)
        field_coder.inputs[2 * context_index] = stretch(counter & (PROBABILITY_SCALE - 1))
        field_coder.inputs[2 * context_index + 1] = stretch(
            mixer.history_probabilities[context_index, _get_history(counter)] + _HALF_PROBABILITY
        )
    inputs = load(_Inputs, field_coder.inputs, 0)
    rank_weights = load(_Inputs, mixer.rank_weights[rank], 0)
    selector_weights = load(_Inputs, mixer.selector_weights[field_coder.mixer_selector], 0)
    probability = squash(mix_logits(inputs, rank_weights + selector_weights + _INITIAL_WEIGHT))
    bit = code_bit(field_coder, bit, probability)
    mixer.use_count += 1
    weight_update = compute_weight_update(
        inputs,
        bit,
        probability,
        _MIN_LEARNING_RATE + (_INITIAL_LEARNING_RATE >> (bit_length(mixer.use_count >> 8) >> 1)),
    )
    store(_Inputs, mixer.rank_weights[rank], 0, rank_weights + weight_update)
    store(_Inputs, mixer.selector_weights[field_coder.mixer_selector], 0, selector_weights + weight_update)
    for context_index in range(field_coder.context_count):
        history_probabilities = mixer.history_probabilities[context_index]
        history = _get_history(field_coder.current_counters[context_index])
        history_probabilities[history] += (
            bit * (PROBABILITY_SCALE - 1) - _HALF_PROBABILITY - history_probabilities[history]
        ) >> _HISTORY_RATE_SHIFT
        _update_counter(field_coder, context_index, bit)
    return bit


@helper
def _code_adaptive_bit(field_coder: FieldCoder, bit: int, context_id: int, rank: int) -> int:
    """Code `bit`. For speed, the other counters and the mixer are skipped if the first counter is nearly certain."""
    mixer = field_coder.mixers[context_id]
    for context_index in range(field_coder.context_count):
        field_coder.hashes[context_index] = (
            field_coder.contexts[context_index] ^ field_coder.keys[field_coder.key_types[context_index]]
        )
        prefetch(field_coder.counters, field_coder.hashes[context_index] >> _CHECK_BITS)
    probability = _find_counter(field_coder, 0) & (PROBABILITY_SCALE - 1)
    if _FAST_PATH_THRESHOLD <= probability < PROBABILITY_SCALE - _FAST_PATH_THRESHOLD:
        return _code_mixed_bit(field_coder, mixer, bit, rank)
    expected = probability >> (PROBABILITY_BITS - 1)
    miss_probability = mixer.miss_probabilities[expected]
    probability = (miss_probability >> 12) + 2
    is_miss = code_bit(field_coder, bit ^ expected, probability)
    mixer.miss_probabilities[expected] += ((is_miss << 27) - miss_probability) >> 9
    _update_counter(field_coder, 0, is_miss ^ expected)
    return is_miss ^ expected


@inlined
def code_decision(field_coder: FieldCoder, is_match: bool, rank: int, keys: Keys) -> int:
    agreement_mask, candidate, feature, producer, link = keys
    for key_type, value in enumerate((agreement_mask, candidate, candidate, feature, producer, link)):
        _set_key(field_coder, key_type, value, _KEY_OFFSET_MASKS[key_type])
    return _code_adaptive_bit(field_coder, is_match, field_coder.context_id, rank)


@inlined
def get_candidate_mask(field_coder: FieldCoder) -> int:
    """Return a mask with one bit for each rank that holds a candidate."""
    return bit_mask(load(Candidates, field_coder.candidates, 0) != ABSENT)


@inlined
def get_next_candidate(field_coder: FieldCoder, remaining_ranks: int) -> tuple[int, int, int]:
    """Return the lowest of `remaining_ranks`, its candidate, and the mask of all ranks that hold that candidate."""
    rank = count_trailing_zeros(remaining_ranks)
    candidate = field_coder.candidates[rank]
    return rank, candidate, bit_mask(load(Candidates, field_coder.candidates, 0) == candidate)


@helper
def code_candidate(field_coder: FieldCoder, actual: int, agreement_bits: int, feature_base: int) -> int:
    """Code which candidate equals `actual`, and return it, or ABSENT if none does.

    The AGREEMENT key covers the first `agreement_bits` ranks. The FEATURE key is the candidate minus `feature_base`.
    """
    remaining_ranks = get_candidate_mask(field_coder)
    while remaining_ranks:
        rank, candidate, agreement_mask = get_next_candidate(field_coder, remaining_ranks)
        keys = (
            extract_low_bits(agreement_mask, agreement_bits) * MAX_CANDIDATES + rank,
            candidate,
            candidate - feature_base,
            0,
            0,
        )
        if code_decision(field_coder, candidate == actual, rank, keys):
            return candidate
        remaining_ranks &= ~agreement_mask
    return ABSENT


@helper
def code_literal(field_coder: FieldCoder, actual: int, width: int, predicted: int, salt: int = 0) -> int:
    """Code the low `width` bits of `actual`, most significant first.

    While the coded bits equal those of `predicted`, the next bit of `predicted` is part of the AGREEMENT key.
    """
    decoded = cache_line = 0
    for bit_index in range(width - 1, -1, -1):
        predicted_bit = 1 + ((predicted >> bit_index) & 1) if predicted >> (bit_index + 1) == decoded else 0
        node = (salt << 6) | bit_index
        prefix = hash_pair(decoded, node)
        if bit_index == width - 1 or bit_index % _GROUP_BITS == _GROUP_BITS - 1:
            cache_line = hash_word(prefix + 1, field_coder.bits - _LINE_BITS) << (_LINE_BITS + _CHECK_BITS)
        _set_key(field_coder, CANDIDATE, prefix, _KEY_OFFSET_MASKS[CANDIDATE])
        field_coder.keys[CANDIDATE] ^= cache_line
        field_coder.keys[DENSE_CANDIDATE] = field_coder.keys[PRODUCER] = field_coder.keys[LINK] = field_coder.keys[
            CANDIDATE
        ]
        _set_key(field_coder, AGREEMENT, ~(node * 3 + predicted_bit), _KEY_OFFSET_MASKS[AGREEMENT])
        _set_key(field_coder, FEATURE, hash_pair(decoded & 3, ~node), _KEY_OFFSET_MASKS[FEATURE])
        rank = min(bit_index, 7) + 8 * min(salt, 3)
        decoded = 2 * decoded + _code_adaptive_bit(
            field_coder, (actual >> bit_index) & 1, field_coder.context_id + _LITERAL_ID_OFFSET, rank
        )
    return decoded


@inlined
def code_candidate_or_literal(field_coder: FieldCoder, actual: int, agreement_bits: int, width: int) -> int:
    candidate = code_candidate(field_coder, actual, agreement_bits, 0)
    return candidate if candidate != ABSENT else code_literal(field_coder, actual, width, field_coder.candidates[0])
