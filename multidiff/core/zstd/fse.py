"""Finite state entropy (FSE) tables: reading their descriptions, and building their decoding states."""

from typing import Annotated

from multidiff.core.language import I16, U8, U16, U32, Bytes, Span, Struct, helper, kernel
from multidiff.core.language.primitives import local_span
from multidiff.core.support.cursor import Cursor, take_bytes
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length

MIN_TABLE_LOG, MAX_TABLE_LOG = 5, 9
MAX_STATES = 1 << MAX_TABLE_LOG
MAX_SYMBOLS = 53
TOO_MANY_SYMBOLS = "zstd table has over {} symbols"
LESS_THAN_ONE = -1
"""The normalised count "less than 1". Such a symbol has one state."""


class Distribution(Struct):
    """The normalised counts of the first `count` symbols, which sum to `1 << log` states."""

    log: int
    count: int
    frequencies: Annotated[Span[I16], MAX_SYMBOLS]


class FseState(Struct):
    next_state_baseline: U16
    """The next state is this baseline plus the next `step_bits` bits."""
    step_bits: U8
    extra_bits: U8
    base: U32
    """The decoded value is this baseline plus the next `extra_bits` bits."""


@helper
def _peek_bits(data: Bytes, position: int) -> int:
    """Return at least 17 bits from the bit `position`. Bits past the end of `data` are zeros."""
    word, start = 0, position >> 3
    for index in range(min(3, len(data) - start)):
        word |= data[start + index] << (8 * index)
    return word >> (position & 7)


@kernel
def take_distribution(cursor: Cursor, max_log: int, max_symbols: int, distribution: Distribution) -> None:
    data, position, symbol = cursor.rest, 4, 0
    distribution.log = MIN_TABLE_LOG + (_peek_bits(data, 0) & 15)
    require(distribution.log <= max_log, "zstd table log {} exceeds {}", distribution.log, max_log)
    remaining_states = 1 << distribution.log
    while remaining_states:
        require(symbol < max_symbols, TOO_MANY_SYMBOLS, max_symbols)
        width = bit_length(remaining_states + 1)
        half, short_codes = 1 << (width - 1), (1 << width) - 2 - remaining_states
        code = _peek_bits(data, position) & (2 * half - 1)
        if code & (half - 1) < short_codes:
            code, width = code & (half - 1), width - 1
        elif code >= half:
            code -= short_codes
        distribution.frequencies[symbol] = code - 1
        position, symbol, remaining_states = position + width, symbol + 1, remaining_states - abs(code - 1)
        zeros = 3 * (code == 1)
        while zeros == 3:
            zeros = _peek_bits(data, position) & 3
            require(symbol + zeros < max_symbols, TOO_MANY_SYMBOLS, max_symbols)
            for absent_symbol in range(symbol, symbol + zeros):
                distribution.frequencies[absent_symbol] = 0
            position, symbol = position + 2, symbol + zeros
    distribution.count = symbol
    take_bytes(cursor, (position + 7) >> 3)


@helper
def make_single_symbol_distribution(symbol: int, distribution: Distribution) -> None:
    distribution.log, distribution.count = 0, symbol + 1
    for other in range(symbol + 1):
        distribution.frequencies[other] = int(other == symbol)


@helper
def spread_symbols(distribution: Distribution, symbols: Bytes) -> None:
    """Store the symbol of each state in `symbols`."""
    size = 1 << distribution.log
    frequencies, regular_state_count = distribution.frequencies[: distribution.count], size
    for symbol, frequency in enumerate(frequencies):
        if frequency == LESS_THAN_ONE:
            regular_state_count -= 1
            symbols[regular_state_count] = symbol
    state, step = 0, (size >> 1) + (size >> 3) + 3
    for symbol, frequency in enumerate(frequencies):
        for _ in range(frequency):
            symbols[state] = symbol
            state = (state + step) & (size - 1)
            while state >= regular_state_count:
                state = (state + step) & (size - 1)


@kernel
def build_states(distribution: Distribution, bases: Span[U32], extra_bits: Bytes, states: Span[FseState]) -> None:
    symbols, ranks = local_span(U8, MAX_STATES), local_span(U16, MAX_SYMBOLS)
    spread_symbols(distribution, symbols)
    for symbol in range(distribution.count):
        ranks[symbol] = abs(distribution.frequencies[symbol])
    log = distribution.log
    for state_index in range(1 << log):
        symbol, state = symbols[state_index], states[state_index]
        rank = ranks[symbol]
        ranks[symbol] = rank + 1
        step_bits = log + 1 - bit_length(rank)
        state.next_state_baseline, state.step_bits = (rank << step_bits) - (1 << log), step_bits
        state.base, state.extra_bits = bases[symbol], extra_bits[symbol]
