"""Codes a stream byte by byte, with the same helpers for encoding and decoding.

Every constant here is part of the format.
"""

from typing import Annotated

from multidiff.core.codecs.mixing.arithmetic import PROBABILITY_BITS, BitCoder, code_bit, has_overrun
from multidiff.core.language import I32, Bytes, Ref, Span, Struct, helper, inlined
from multidiff.core.language.primitives import copy, fill, is_encoding, local, shuffle
from multidiff.core.storage.mixed.match_models import (
    MATCH_MODEL_COUNT,
    PREFIX_SIZE,
    ByteMatchSet,
    advance_match_models,
    hash_bytes_before,
    init_match_set,
    load_bytes_before,
    look_up_long_match,
    look_up_match,
    select_best_model,
)
from multidiff.core.storage.mixed.predictor import (
    BitPredictor,
    Prediction,
    create_predictor,
    hash_contexts,
    predict_bit,
    update_predictor,
)
from multidiff.core.support.arena import Arena, allocate_padded, allocate_struct
from multidiff.core.support.words import bit_length, mix_hash

_PRIMING_SIZE = 1 << 17
"""The model is trained on this many bytes at the parent's end. The rest is only indexed, which is several times faster.
"""
_MIN_SLOT_BITS, _MAX_SLOT_BITS = 14, 20
_FAST_PATH_LENGTH, _FAST_PATH_BITS, _FAST_PATH_RATE_SHIFT, _INITIAL_FAST_PROBABILITY = 24, 28, 10, 1 << 19
_MISS_UNCERTAINTY, _UNCERTAINTY_THRESHOLD = 7, 128
_REPLACE_LAST_LANE = (0, 1, 2, 3, 4, 5, 6, 15)


class MixedStreamModel(Struct):
    match_set: ByteMatchSet
    miss_predictor: Ref[BitPredictor]
    literal_predictor: Ref[BitPredictor]
    is_priming: bool
    """True while the parent's bytes train the model, during which no bits are coded."""
    miss_flags: int
    """One bit for each recent byte, which is set if it was mispredicted. The most recent is in bit 0."""
    fast_path_probabilities: Annotated[Span[I32], 32]


@inlined
def _code_or_prime_bit(coder: BitCoder, model: MixedStreamModel, bit: int, probability: int) -> int:
    return bit if model.is_priming else code_bit(coder, bit, probability)


@inlined
def _get_vote(byte: int, decoded: int, bit_index: int) -> int:
    """Return 1 plus bit `bit_index` of `byte`, or 0 if its higher bits, after a sentinel 1, differ from `decoded`."""
    bits = (byte | 0x100) >> bit_index
    return 1 + (bits & 1) if bits >> 1 == decoded else 0


@inlined
def _code_literal(coder: BitCoder, model: MixedStreamModel, position: int, predicted: int) -> int:
    """Code a mispredicted byte bit by bit, and return it."""
    data, prediction, decoded, node = model.match_set.data, local(Prediction), 1, 1
    order_1 = load_bytes_before(data, position, 1)
    order_2 = load_bytes_before(data, position, 2)
    order_3 = load_bytes_before(data, position, 3)
    order_4 = load_bytes_before(data, position, 4)
    contexts = (0, order_1, order_2, order_3, order_4, predicted, (predicted << 8) | order_1, 0)
    hashes = hash_contexts(contexts, 0)
    for bit_index in range(7, -1, -1):
        if bit_index == 3:
            hashes, node = hash_contexts(contexts, decoded << 50), 1
        votes, excluded_vote = 0, _get_vote(predicted, decoded, bit_index)
        for match_model in model.match_set.match_models:
            votes = 3 * votes + (
                _get_vote(data[match_model.source], decoded, bit_index) if data[match_model.source] != predicted else 0
            )
        votes = 3 * votes + excluded_vote
        with_votes = shuffle(hashes, hash_contexts((0, 0, 0, 0, 0, 0, 0, votes), bit_index << 8), _REPLACE_LAST_LANE)
        probability = predict_bit(
            model.literal_predictor, prediction, with_votes, node, (votes, 3 * bit_index + excluded_vote)
        )
        bit = _code_or_prime_bit(coder, model, (data[position] >> bit_index) & 1, probability)
        update_predictor(model.literal_predictor, prediction, bit)
        decoded, node = (decoded << 1) | bit, (node << 1) | bit
    return decoded & 0xFF


@inlined
def _code_fast_path_miss(coder: BitCoder, model: MixedStreamModel, match_length: int, is_miss: int) -> int:
    probability = model.fast_path_probabilities[bit_length(match_length)]
    is_miss = _code_or_prime_bit(coder, model, is_miss, max(probability >> (_FAST_PATH_BITS - PROBABILITY_BITS), 1))
    model.fast_path_probabilities[bit_length(match_length)] = probability + (
        ((is_miss << _FAST_PATH_BITS) - is_miss - probability) >> _FAST_PATH_RATE_SHIFT
    )
    return is_miss


@inlined
def _predict_miss(model: MixedStreamModel, prediction: Prediction, position: int, best_index: int) -> int:
    data, best_model, miss_flags = model.match_set.data, model.match_set.match_models[best_index], model.miss_flags
    predicted, uncertainty = data[best_model.source], model.match_set.uncertainties[best_model.source]
    predictions = agreement_mask = match_lengths = 0
    for match_model in model.match_set.match_models:
        predictions = (predictions << 8) | data[match_model.source]
        agreement_mask = (agreement_mask << 1) | (data[match_model.source] == predicted)
        match_lengths = (match_lengths << 2) | min(bit_length(match_model.match_length) >> 1, 3)
    length_context = (
        best_model.match_length
        if best_model.match_length < 4
        else min(bit_length(best_model.match_length * best_model.match_length) - 1, 15)
    )
    contexts = (
        (uncertainty << 8) | (length_context << 4) | agreement_mask,
        (match_lengths << 8) | (agreement_mask << 4) | (miss_flags & 15),
        (load_bytes_before(data, position, 1) << 32) | predictions,
        (load_bytes_before(data, position, 2) << 8) | predicted,
        (load_bytes_before(data, position, 4) << 8) | predicted,
        mix_hash(hash_bytes_before(data, position, 8), predicted),
        mix_hash(hash_bytes_before(data, position, 16), predicted),
        ((miss_flags & 0xFFF) << 8) | predicted,
    )
    selectors = (length_context << 4) | agreement_mask, (uncertainty << 5) | (best_index << 3) | (miss_flags & 7)
    return predict_bit(model.miss_predictor, prediction, hash_contexts(contexts, 0), 0, selectors)


@inlined
def _code_byte(coder: BitCoder, model: MixedStreamModel, position: int) -> None:
    match_set, data, best_model = model.match_set, model.match_set.data, model.match_set.match_models[0]
    look_up_long_match(match_set, position)
    predicted, uncertainty = data[best_model.source], match_set.uncertainties[best_model.source]
    if (
        best_model.match_length >= _FAST_PATH_LENGTH
        and not uncertainty
        and data[match_set.match_models[1].source] == predicted
    ):
        is_miss = _code_fast_path_miss(coder, model, best_model.match_length, data[position] != predicted)
    else:
        for model_index in range(1, MATCH_MODEL_COUNT):
            look_up_match(match_set, model_index, position)
        best_index, prediction = select_best_model(match_set), local(Prediction)
        source = match_set.match_models[best_index].source
        probability = _predict_miss(model, prediction, position, best_index)
        predicted = data[source]
        is_miss = _code_or_prime_bit(coder, model, data[position] != predicted, probability)
        update_predictor(model.miss_predictor, prediction, is_miss)
        uncertainty = (
            (probability > _UNCERTAINTY_THRESHOLD)
            + (probability > 4 * _UNCERTAINTY_THRESHOLD)
            + (probability > 16 * _UNCERTAINTY_THRESHOLD)
        )
        uncertainty = max(uncertainty, match_set.uncertainties[source] - 1)
    data[position] = _code_literal(coder, model, position, predicted) if is_miss else predicted
    match_set.uncertainties[position] = _MISS_UNCERTAINTY if is_miss else uncertainty
    model.miss_flags = (model.miss_flags << 1) | is_miss
    advance_match_models(match_set, data[position])


@inlined
def _index_byte(match_set: ByteMatchSet, position: int) -> None:
    look_up_long_match(match_set, position)
    source = match_set.match_models[0].source
    if match_set.match_models[0].match_length < _FAST_PATH_LENGTH:
        look_up_match(match_set, 1, position)
        look_up_match(match_set, 2, position)
        source = match_set.match_models[select_best_model(match_set)].source
    is_miss = match_set.data[source] != match_set.data[position]
    match_set.uncertainties[position] = _MISS_UNCERTAINTY if is_miss else max(match_set.uncertainties[source] - 1, 0)
    advance_match_models(match_set, match_set.data[position])


@helper
def _create_model(data: Bytes, scratch: Arena) -> MixedStreamModel:
    model = allocate_struct(scratch, MixedStreamModel)
    slot_bits = min(max(bit_length(len(data)) + 1, _MIN_SLOT_BITS), _MAX_SLOT_BITS)
    init_match_set(model.match_set, data, scratch)
    model.miss_predictor = create_predictor(slot_bits, scratch)
    model.literal_predictor = create_predictor(slot_bits, scratch)
    for length_bits in range(len(model.fast_path_probabilities)):
        model.fast_path_probabilities[length_bits] = _INITIAL_FAST_PROBABILITY
    return model


@helper
def code_stream(coder: BitCoder, parent: Bytes, stream: Bytes, scratch: Arena) -> None:
    """Encode or decode `stream`. Return early if `coder` overruns its buffer."""
    start, priming_start = PREFIX_SIZE + len(parent), PREFIX_SIZE + max(len(parent) - _PRIMING_SIZE, 0)
    data = allocate_padded(scratch, start + len(stream))
    fill(data[:PREFIX_SIZE], 0)
    copy(parent, data[PREFIX_SIZE:])
    if is_encoding():
        copy(stream, data[start:])
    else:
        fill(data[start:], 0)
    model = _create_model(data, scratch)
    for position in range(PREFIX_SIZE, priming_start):
        _index_byte(model.match_set, position)
    for position in range(priming_start, len(data)):
        model.is_priming = position < start
        if position == start and parent:
            first_model = model.match_set.match_models[0]
            first_model.source, first_model.match_length, first_model.miss_history = PREFIX_SIZE, PREFIX_SIZE, 0
        _code_byte(coder, model, position)
        if has_overrun(coder):
            return
    if not is_encoding():
        copy(data[start:], stream)
