"""Estimates the prices of LZ packets under the current model, in units of 1/32 bit."""

from typing import Annotated

import numpy as np

from multidiff.core.language import I32, Struct, Table, constant, helper, inlined
from multidiff.core.language.primitives import select
from multidiff.core.storage.lz import model as packets
from multidiff.core.storage.lz.model import (
    DISTANCE_CLASS_COUNT,
    KIND_COUNT,
    LzModel,
    PacketContext,
    get_cumulative,
    get_literal_cumulative,
)
from multidiff.core.storage.lz.range_coder import SYMBOL_COUNT, CumulativeFrequencies

BIT_PRICE = 32
MAX_PRICED_LENGTH = 255
_LOG2_TABLE = constant(np.round(BIT_PRICE * np.log2(np.maximum(np.arange(1 << 16), 1))).astype(np.uint16))


class LzPrices(Struct):
    """Cached prices that are too slow to compute for each packet. The encoder refreshes them periodically."""

    lengths: Annotated[Table[I32], KIND_COUNT, MAX_PRICED_LENGTH + 1]
    distance_high_bits: Annotated[Table[I32], DISTANCE_CLASS_COUNT, SYMBOL_COUNT * SYMBOL_COUNT]
    distance_low_bits: Annotated[Table[I32], DISTANCE_CLASS_COUNT * 4, SYMBOL_COUNT]


@inlined
def get_symbol_price(cumulative: CumulativeFrequencies, symbol: int) -> int:
    return (
        _LOG2_TABLE[cumulative[SYMBOL_COUNT - 1]]
        - _LOG2_TABLE[cumulative[symbol] - select(symbol, cumulative[symbol - 1], 0)]
    )


@inlined
def get_literal_price(model: LzModel, context: PacketContext, byte: int) -> int:
    high = get_symbol_price(get_literal_cumulative(model, context, 0), byte >> 4)
    return high + get_symbol_price(get_literal_cumulative(model, context, (byte >> 4) + 1), byte & 15)


@inlined
def get_distance_price(prices: LzPrices, slot_class: int, coded_distance: int) -> int:
    prefix, detail, low_bit_count = packets.split_distance(coded_distance)
    aligned_bits = min(low_bit_count, 4)
    aligned_price = prices.distance_low_bits[
        4 * slot_class + aligned_bits - 1, (coded_distance + 16) & ((1 << aligned_bits) - 1)
    ]
    return (
        prices.distance_high_bits[slot_class, prefix * SYMBOL_COUNT + detail]
        + (low_bit_count - aligned_bits) * BIT_PRICE
        + aligned_price
    )


@helper
def refresh_prices(prices: LzPrices, model: LzModel) -> None:
    for kind in range(packets.MATCH, KIND_COUNT):
        for length in range(1, MAX_PRICED_LENGTH + 1):
            prefix, detail, extra_bits = packets.split_length(length)
            price = get_symbol_price(get_cumulative(model.length_prefixes[kind]), prefix)
            if prefix >= packets.MAX_SHORT_LENGTH:
                price += (
                    get_symbol_price(get_cumulative(model.length_details[kind * SYMBOL_COUNT + prefix]), detail)
                    + extra_bits * BIT_PRICE
                )
            prices.lengths[kind, length] = price
    for slot_class in range(DISTANCE_CLASS_COUNT):
        for prefix in range(SYMBOL_COUNT):
            price = get_symbol_price(get_cumulative(model.distance_prefixes[slot_class]), prefix)
            details = get_cumulative(model.distance_details[slot_class * SYMBOL_COUNT + prefix])
            for detail in range(SYMBOL_COUNT):
                prices.distance_high_bits[slot_class, prefix * SYMBOL_COUNT + detail] = price + get_symbol_price(
                    details, detail
                )
    for row in range(len(prices.distance_low_bits)):
        for symbol in range(SYMBOL_COUNT):
            prices.distance_low_bits[row, symbol] = get_symbol_price(
                get_cumulative(model.distance_low_bits[row]), symbol
            )
