"""Normalising, serialising and encoding with finite state entropy (FSE) tables."""

from typing import Annotated

from multidiff.core.language import I16, U8, U16, U32, Bytes, Span, Struct, helper, inlined, kernel
from multidiff.core.language.primitives import local, local_span
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length
from multidiff.core.zstd.fse import LESS_THAN_ONE, MAX_STATES, MAX_SYMBOLS, MIN_TABLE_LOG, Distribution, spread_symbols
from multidiff.core.zstd.writing.bits import BitWriter, finish_stream, flush_bits, write_bits

_PRECISION = 62
# Indexed by a normalised count below 8: the fraction, in units of 2**-20, above which the count is rounded up.
_ROUNDING = (0, 473195, 504333, 520860, 550000, 700000, 750000, 830000)
_UNASSIGNED = -2


class SymbolCoding(Struct):
    max_bits: U16
    threshold: U16
    """A state below this threshold emits one bit fewer than `max_bits`."""
    bias: I16
    """Adding the state's remaining high bits to this value gives an index into `states`."""
    frequency: U16


class FseEncoder(Struct):
    """States are stored with `1 << log` added. A zeroed encoder has no table."""

    log: int
    symbols: Annotated[Span[SymbolCoding], MAX_SYMBOLS]
    states: Annotated[Span[U16], MAX_STATES]


@helper
def trim_counts(counts: Span[U32]) -> Span[U32]:
    end = len(counts)
    while end and not counts[end - 1]:
        end -= 1
    return counts[:end]


@helper
def choose_table_log(total: int, symbol_count: int, max_log: int) -> int:
    preferred_log = min(max_log, bit_length(total - 1) - 3) if total > 4 else max_log
    return max(preferred_log, min(bit_length(total), bit_length(symbol_count - 1) + 1), MIN_TABLE_LOG)


@helper
def _assign_rare_symbols(counts: Span[U32], frequencies: Span[I16], max_count: int, frequency: int) -> tuple[int, int]:
    """Give `frequency` to each unassigned symbol of at most `max_count`. Return their number and their total count."""
    assigned_count = assigned_total = 0
    for symbol, count in enumerate(counts):
        if frequencies[symbol] == _UNASSIGNED and count <= max_count:
            frequencies[symbol] = frequency
            assigned_count, assigned_total = assigned_count + 1, assigned_total + count
    return assigned_count, assigned_total


@helper
def _normalise_counts_fallback(counts: Span[U32], total: int, rare_frequency: int, distribution: Distribution) -> None:
    """The fallback for when rounding assigns too many states: rare symbols get one state, and the others divide the
    rest.
    """
    frequencies, log = distribution.frequencies, distribution.log
    for symbol, count in enumerate(counts):
        frequencies[symbol] = _UNASSIGNED if count else 0
    low_count_limit = (3 * total) >> (log + 1)
    rare, rare_total = _assign_rare_symbols(counts, frequencies, total >> log, rare_frequency)
    single, single_total = _assign_rare_symbols(counts, frequencies, low_count_limit, 1)
    remaining_states, total = (1 << log) - rare - single, total - rare_total - single_total
    if remaining_states and total // remaining_states > low_count_limit:
        single, single_total = _assign_rare_symbols(counts, frequencies, 3 * total // (2 * remaining_states), 1)
        remaining_states, total = remaining_states - single, total - single_total
    require(
        total > 0 and remaining_states > 0, "zstd table has {} states left for a count of {}", remaining_states, total
    )
    scale = _PRECISION - log
    cumulative = (1 << (scale - 1)) - 1
    step = ((remaining_states << scale) + cumulative) // total
    for symbol, count in enumerate(counts):
        if frequencies[symbol] == _UNASSIGNED:
            frequencies[symbol] = ((cumulative + count * step) >> scale) - (cumulative >> scale)
            cumulative += count * step


@helper
def _normalise_counts(counts: Span[U32], total: int, rare_frequency: int, distribution: Distribution) -> None:
    frequencies, scale = distribution.frequencies, _PRECISION - distribution.log
    step, remaining_states, largest, largest_frequency = (1 << _PRECISION) // total, 1 << distribution.log, 0, 0
    for symbol, count in enumerate(counts):
        frequency = rare_frequency * (count > 0)
        if count > total >> distribution.log:
            frequency = (count * step) >> scale
            if frequency < len(_ROUNDING):
                frequency += count * step - (frequency << scale) > _ROUNDING[frequency] << (scale - 20)
            if frequency > largest_frequency:
                largest, largest_frequency = symbol, frequency
        frequencies[symbol] = frequency
        remaining_states -= abs(frequency)
    if -remaining_states >= frequencies[largest] >> 1:
        _normalise_counts_fallback(counts, total, rare_frequency, distribution)
    else:
        frequencies[largest] += remaining_states


@kernel
def write_table_description(
    counts: Span[U32], log: int, allows_less_than_one: bool, distribution: Distribution, buffer: Bytes
) -> int:
    """Normalise `counts` into `distribution`, serialise it into `buffer`, and return the serialised size."""
    total = 0
    for count in counts:
        total += count
    require(total > 0, "zstd table has no symbols")
    distribution.log, distribution.count = log, len(counts)
    _normalise_counts(counts, total, LESS_THAN_ONE if allows_less_than_one else 1, distribution)
    bits, remaining_states, symbol = local(BitWriter), 1 << log, 0
    bits.buffer = buffer
    write_bits(bits, log - MIN_TABLE_LOG, 4)
    while symbol < len(counts):
        frequency, width = distribution.frequencies[symbol], bit_length(remaining_states + 1)
        require(
            abs(frequency) <= remaining_states and (frequency != 0) == (counts[symbol] != 0),
            "zstd symbol {} has the invalid frequency {}",
            symbol,
            frequency,
        )
        code, short_codes = frequency + 1, (1 << width) - 2 - remaining_states
        write_bits(bits, code + short_codes * (code >= 1 << (width - 1)), width - (code < short_codes))
        symbol, remaining_states = symbol + 1, remaining_states - abs(frequency)
        zeros = 3 * (frequency == 0)
        while zeros == 3:
            zeros = 0
            while zeros < 3 and not counts[symbol]:
                symbol, zeros = symbol + 1, zeros + 1
            write_bits(bits, zeros, 2)
        flush_bits(bits)
    require(remaining_states == 0, "zstd table leaves {} states unassigned", remaining_states)
    return finish_stream(bits, False)


@kernel
def build_encoder(distribution: Distribution, encoder: FseEncoder) -> None:
    log, symbols, next_indexes = distribution.log, local_span(U8, MAX_STATES), local_span(U16, MAX_SYMBOLS)
    encoder.log, first = log, 0
    for symbol, coding in enumerate(encoder.symbols):
        frequency = abs(distribution.frequencies[symbol]) if symbol < distribution.count else 0
        coding.frequency, coding.bias, coding.max_bits = frequency, first - frequency, log + 1 - bit_length(frequency)
        coding.threshold, next_indexes[symbol] = frequency << coding.max_bits, first
        first += frequency
    spread_symbols(distribution, symbols)
    for state in range(1 << log):
        encoder.states[next_indexes[symbols[state]]] = (1 << log) + state
        next_indexes[symbols[state]] += 1


@inlined
def get_initial_state(encoder: FseEncoder, symbol: int) -> int:
    """Return the lowest state of `symbol`, whose frequency must not be 0."""
    return encoder.states[encoder.symbols[symbol].bias + encoder.symbols[symbol].frequency]


@inlined
def write_symbol(bits: BitWriter, encoder: FseEncoder, state: int, symbol: int) -> int:
    coding = encoder.symbols[symbol]
    count = coding.max_bits - (state < coding.threshold)
    write_bits(bits, state & ((1 << count) - 1), count)
    return encoder.states[coding.bias + (state >> count)]


@inlined
def write_state(bits: BitWriter, encoder: FseEncoder, state: int) -> None:
    write_bits(bits, state - (1 << encoder.log), encoder.log)
