"""Predicts one bit by mixing eight contexts. Every constant here is part of the format."""

from typing import Annotated, TypeAlias

from multidiff.core.codecs.mixing.arithmetic import PROBABILITY_SCALE
from multidiff.core.codecs.mixing.mixer import UNIT_WEIGHT, compute_weight_update, mix_logits, squash, stretch
from multidiff.core.language import I32, I64, Span, Struct, Table, Vector, helper, inlined
from multidiff.core.language.primitives import flat, load, select, shuffle, store, vector
from multidiff.core.support.arena import Arena, allocate_struct, allocate_zeros
from multidiff.core.support.words import bit_length, count_set_bits

_CONTEXT_COUNT, _INPUT_COUNT, _HISTORY_COUNT, _WEIGHT_SET_COUNT = 8, 16, 256, 256
Contexts: TypeAlias = tuple[int, int, int, int, int, int, int, int]
Lanes: TypeAlias = Annotated[Vector, I32, _CONTEXT_COUNT]
_WideLanes: TypeAlias = Annotated[Vector, I64, _CONTEXT_COUNT]
_Inputs: TypeAlias = Annotated[Vector, I32, _INPUT_COUNT]
_LANE_INDEXES, _CONCATENATE = tuple(range(_CONTEXT_COUNT)), tuple(range(_INPUT_COUNT))
_SALT, _FACTOR = 0x9E3779B97F4A7C15, 0x2545F4914F6CDD1D
_INITIAL_SLOT = -(1 << 31) | 1
_INITIAL_WEIGHT, _MIXER_RATE, _HISTORY_SHIFT = UNIT_WEIGHT // 8, 24, 6


class BitPredictor(Struct):
    slots: Span[I32]
    """From the top, a slot holds a 16-bit probability, an 8-bit hash check, and a history of up to 7 bits after a 1."""
    history_probabilities: Annotated[Table[I32], _CONTEXT_COUNT, _HISTORY_COUNT]
    weights: Annotated[Table[I32], 2 * _WEIGHT_SET_COUNT, _INPUT_COUNT]


class Prediction(Struct):
    """The intermediate results of `predict_bit` that `update_predictor` needs."""

    probability: int
    slot_indexes: Annotated[Span[I32], _CONTEXT_COUNT]
    slots: Annotated[Span[I32], _CONTEXT_COUNT]
    by_history: Annotated[Span[I32], _CONTEXT_COUNT]
    inputs: Annotated[Span[I32], _INPUT_COUNT]
    first_weights: Span[I32]
    second_weights: Span[I32]


@helper
def create_predictor(slot_bits: int, scratch: Arena) -> BitPredictor:
    predictor = allocate_struct(scratch, BitPredictor)
    predictor.slots = allocate_zeros(scratch, I32, 1 << slot_bits)
    for history in range(1, _HISTORY_COUNT):
        ones, count = count_set_bits(history) - 1, bit_length(history) - 1
        for probabilities in predictor.history_probabilities:
            probabilities[history] = (4 * ones + 1) * PROBABILITY_SCALE // (4 * count + 2)
    for weights in predictor.weights:
        store(_Inputs, weights, 0, vector(_Inputs, _INITIAL_WEIGHT))
    return predictor


@inlined
def hash_contexts(contexts: Contexts, salt: int) -> Lanes:
    salted = vector(_WideLanes, contexts) + vector(_WideLanes, _LANE_INDEXES) * _SALT + salt
    return vector(Lanes, (salted * _FACTOR) >> 32)


@inlined
def _gather(table: Span[I32], indexes: Lanes) -> Lanes:
    elements = (
        table[indexes[0]],
        table[indexes[1]],
        table[indexes[2]],
        table[indexes[3]],
        table[indexes[4]],
        table[indexes[5]],
        table[indexes[6]],
        table[indexes[7]],
    )
    return vector(Lanes, elements)


@inlined
def _scatter(table: Span[I32], indexes: Lanes, values: Lanes) -> None:
    for lane in range(_CONTEXT_COUNT):
        table[indexes[lane]] = values[lane]


@inlined
def _stretch_lanes(probabilities: Lanes) -> Lanes:
    first = stretch(probabilities[0])
    second = stretch(probabilities[1])
    third = stretch(probabilities[2])
    fourth = stretch(probabilities[3])
    fifth = stretch(probabilities[4])
    sixth = stretch(probabilities[5])
    seventh = stretch(probabilities[6])
    eighth = stretch(probabilities[7])
    return vector(Lanes, (first, second, third, fourth, fifth, sixth, seventh, eighth))


@inlined
def _get_history_indexes(slots: Lanes) -> Lanes:
    return vector(Lanes, _LANE_INDEXES) * _HISTORY_COUNT + (slots & 0xFF)


@inlined
def predict_bit(
    predictor: BitPredictor, prediction: Prediction, hashes: Lanes, node: int, selectors: tuple[int, int]
) -> int:
    """Return the probability of a 1. `node`, below 16, selects a slot in the same cache line, and `selectors` the
    weights.
    """
    slot_indexes, checks = ((hashes >> 8) & (len(predictor.slots) - 1)) ^ node, (hashes & 0xFF) << 8
    slots = _gather(predictor.slots, slot_indexes)
    slots = select(((slots & 0xFF00) == checks) & (slots != 0), slots, checks | _INITIAL_SLOT)
    by_history = _gather(flat(predictor.history_probabilities), _get_history_indexes(slots))
    inputs = shuffle(_stretch_lanes((slots >> 16) & 0xFFFF), _stretch_lanes(by_history), _CONCATENATE)
    prediction.first_weights = predictor.weights[selectors[0]]
    prediction.second_weights = predictor.weights[_WEIGHT_SET_COUNT + selectors[1]]
    weights = (load(_Inputs, prediction.first_weights, 0) + load(_Inputs, prediction.second_weights, 0)) >> 1
    store(Lanes, prediction.slot_indexes, 0, slot_indexes)
    store(Lanes, prediction.slots, 0, slots)
    store(Lanes, prediction.by_history, 0, by_history)
    store(_Inputs, prediction.inputs, 0, inputs)
    prediction.probability = squash(mix_logits(inputs, weights))
    return prediction.probability


@inlined
def update_predictor(predictor: BitPredictor, prediction: Prediction, bit: int) -> None:
    weight_update = compute_weight_update(load(_Inputs, prediction.inputs, 0), bit, prediction.probability, _MIXER_RATE)
    store(_Inputs, prediction.first_weights, 0, load(_Inputs, prediction.first_weights, 0) + weight_update)
    store(_Inputs, prediction.second_weights, 0, load(_Inputs, prediction.second_weights, 0) + weight_update)
    target = (PROBABILITY_SCALE - 1) * bit
    slots = load(Lanes, prediction.slots, 0)
    by_history = load(Lanes, prediction.by_history, 0)
    by_history += (target - by_history) >> _HISTORY_SHIFT
    _scatter(flat(predictor.history_probabilities), _get_history_indexes(slots), by_history)
    probabilities, histories = (slots >> 16) & 0xFFFF, slots & 0xFF
    # A true vector comparison is -1, so the adaptation rate halves after 1, 3 and 7 bits of history.
    shifts = 1 - vector(Lanes, histories > 1) - vector(Lanes, histories > 7) - vector(Lanes, histories > 127)
    probabilities, histories = probabilities + ((target - probabilities) >> shifts), (histories << 1) | bit
    histories = select(histories > 0xFF, (histories & 0xFF) | 0x80, histories)
    _scatter(
        predictor.slots, load(Lanes, prediction.slot_indexes, 0), (probabilities << 16) | (slots & 0xFF00) | histories
    )
