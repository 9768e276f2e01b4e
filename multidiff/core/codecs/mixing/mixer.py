"""Mixes predictions of a bit in the logistic domain, as PAQ does.

A probability is scaled by 65,536. A logit is ln(p / (1 - p)), scaled by 256. The inputs are a vector of any number of
32-bit logits. The weights are a vector of the same length, in which UNIT_WEIGHT represents 1.
"""

import bisect

import numpy as np

from multidiff.core.codecs.mixing.arithmetic import PROBABILITY_BITS, PROBABILITY_SCALE
from multidiff.core.language import Vector, constant, inlined
from multidiff.core.language.primitives import sum_of_lanes

MAX_LOGIT = 2815
UNIT_WEIGHT = 1 << 16
_STRETCH_SHIFT = 4
_ODDS_FACTOR = 0xFF007FD5
"""exp(-1 / 256), in units of 2**-32."""


def _compute_squash_values() -> list[int]:
    """Return the probability for each logit. Integer arithmetic makes the table identical on every machine."""
    odds, upper_half = 1 << 32, []
    for _ in range(MAX_LOGIT + 1):
        upper_half.append((PROBABILITY_SCALE << 32) // ((1 << 32) + odds))
        odds = (odds * _ODDS_FACTOR) >> 32
    return [PROBABILITY_SCALE - probability for probability in upper_half[:0:-1]] + upper_half


_SQUASH_VALUES = _compute_squash_values()
_BUCKET_MIDPOINTS = range(1 << (_STRETCH_SHIFT - 1), PROBABILITY_SCALE, 1 << _STRETCH_SHIFT)
_SQUASH_TABLE = constant(np.array(_SQUASH_VALUES, np.uint16))
_STRETCH_TABLE = constant(
    np.array(
        [bisect.bisect_left(_SQUASH_VALUES, probability) - MAX_LOGIT for probability in _BUCKET_MIDPOINTS], np.int16
    )
)


@inlined
def stretch(probability: int) -> int:
    return _STRETCH_TABLE[probability >> _STRETCH_SHIFT]


@inlined
def squash(logit: int) -> int:
    """Return the probability, from 1 to 65,535, for `logit`, which is clamped to the range of the table."""
    return _SQUASH_TABLE[min(max(logit, -MAX_LOGIT), MAX_LOGIT) + MAX_LOGIT]


@inlined
def mix_logits(inputs: Vector, weights: Vector) -> int:
    """Return the dot product of `inputs` and `weights`, as a clamped logit."""
    return min(max(sum_of_lanes((inputs * (weights >> 2)) >> 6) >> 8, -MAX_LOGIT), MAX_LOGIT)


@inlined
def compute_weight_update(inputs: Vector, bit: int, probability: int, rate: int) -> Vector:
    """Return the gradient step for the weights that predicted `probability`.

    `rate` is at most 128, and 16 corresponds to a learning rate of 1/256.
    """
    return (inputs * ((((bit << PROBABILITY_BITS) - probability) * rate) >> 4) + (1 << 15)) >> 16
