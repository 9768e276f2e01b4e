"""An adaptive rANS coder for 4-bit symbols.

Each context hashes to a row of sixteen cumulative frequencies, and a symbol is coded with the sum of three rows. An
unused row is all zeros, so the weight of a context grows with its use. Each `code_` function serves both directions: it
returns its argument when encoding, and the decoded value when decoding.
"""

from typing import Annotated, TypeAlias

from multidiff.core.codecs.instructions.move_to_front import LANE_COUNT, LANE_INDEXES, Lanes, get_lane_mask
from multidiff.core.codecs.instructions.records import SINGLE_PASS, CodeState
from multidiff.core.language import I16, I64, U16, U32, Bytes, Span, Struct, Vector, helper, inlined
from multidiff.core.language.primitives import (
    address_of,
    divide,
    is_encoding,
    load,
    prefetch,
    reinterpret,
    select,
    shuffle,
    span_at,
    store,
    vector,
)
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length, count_set_bits, hash_word

Contexts: TypeAlias = tuple[int, int, int]
"""The three contexts of a symbol, from the lowest order to the highest."""
FrequencyRow: TypeAlias = Annotated[Span[I16], LANE_COUNT]
_Unsigned: TypeAlias = Annotated[Vector, U16, LANE_COUNT]
_Wide: TypeAlias = Annotated[Vector, U32, LANE_COUNT]
_LAST_LANE = (LANE_COUNT - 1,) * LANE_COUNT

_CONTEXT_ID_FACTOR = 0x2545F4914F6CDD1D
_SCALE_BITS = 16
_SCALE = 1 << _SCALE_BITS
_WORD_SIZE, _WORD_BITS, _MIN_STATE = 4, 32, 1 << 31
STATE_SIZE = 8
_FIRST_LENGTH_SYMBOL = 7


class RansCoder(Struct):
    bounds: Annotated[Span[I16], 2 * LANE_COUNT]
    """Sixteen zeros, followed by the current symbol's cumulative frequencies."""
    rows: Span[FrequencyRow]
    row_bits: int
    words: Bytes
    """The input when decoding. When encoding, it buffers each symbol's interval, since rANS encodes in reverse order.
    """
    position: int
    state: int
    is_single_pass: bool


@helper
def attach_model(coder: RansCoder, code: CodeState, pass_index: int) -> None:
    """Attach the table of pass `pass_index`. The model of a single-pass script has only table 0."""
    row_count = 1 << code.model_bits
    rows = span_at(FrequencyRow, address_of(code.model), (pass_index + 1) * row_count)
    coder.rows, coder.row_bits = rows[pass_index * row_count :], code.model_bits
    coder.is_single_pass = code.model_kind == SINGLE_PASS


@inlined
def select_context(coder: RansCoder, single_pass_context: int, three_pass_context: int = 0) -> int:
    """Return the context, or the term of one, for the script that `coder` reads or writes.

    The three-pass script has coarser contexts. They use fewer rows, which both miss the cache less and adapt sooner.
    """
    return select(coder.is_single_pass, single_pass_context, three_pass_context)


@helper
def start_decoding(coder: RansCoder, words: Bytes) -> None:
    require(
        len(words) >= STATE_SIZE and len(words) % _WORD_SIZE == 0, "instruction script has invalid size {}", len(words)
    )
    coder.words, coder.position, coder.state = words, STATE_SIZE, load(I64, words, 0) & ((1 << 63) - 1)


@inlined
def require_input(coder: RansCoder, index: int) -> None:
    """Fail if the decoder has read past the end of its input, before record `index`."""
    require(coder.position <= len(coder.words), "instruction script is truncated at record {}", index)


@helper
def finish_decoding(coder: RansCoder) -> None:
    size = len(coder.words)
    require(coder.position == size, "instruction script ends at byte {} of {}", coder.position, size)
    require(coder.state == _MIN_STATE, "instruction script has invalid final rANS state {}", coder.state)


@helper
def finish_encoding(coder: RansCoder) -> Bytes:
    """Encode the buffered intervals in reverse order, in place, and return the output.

    The intervals begin at offset `STATE_SIZE` of `coder.words`, which reserves space for the final state.
    """
    words, state, output_start = coder.words, _MIN_STATE, coder.position
    for position in range(coder.position - _WORD_SIZE, STATE_SIZE - 1, -_WORD_SIZE):
        start, frequency = divmod(load(U32, words, position), _SCALE)
        if (state >> (63 - _SCALE_BITS)) >= frequency:
            output_start -= _WORD_SIZE
            store(U32, words, output_start, state)
            state >>= _WORD_BITS
        state = ((state // frequency) << _SCALE_BITS) + state % frequency + start
    store(I64, words, output_start - STATE_SIZE, state)
    return words[output_start - STATE_SIZE : coder.position]


@inlined
def _code_interval(coder: RansCoder, start: int, frequency: int) -> None:
    """Code the interval of `frequency` slots at `start`. Past the end of `coder.words`, only `position` advances."""
    position = coder.position
    if is_encoding():
        if position < len(coder.words):
            store(U32, coder.words, position, (start << _SCALE_BITS) | frequency)
        coder.position = position + _WORD_SIZE
        return
    state = frequency * (coder.state >> _SCALE_BITS) + (coder.state & (_SCALE - 1)) - start
    if state < _MIN_STATE:
        state = (state << _WORD_BITS) | (load(U32, coder.words, position) if position < len(coder.words) else 0)
        coder.position = position + _WORD_SIZE
    coder.state = state


@inlined
def _update_row(row: FrequencyRow, symbol: int, increment: int, decay: int) -> None:
    """Add `increment` to the frequency of `symbol`. The decay keeps the row's total near `increment << decay`."""
    cumulative = load(Lanes, row, 0)
    increments = select(vector(Lanes, LANE_INDEXES) < symbol, vector(Lanes, 0), vector(Lanes, increment))
    store(Lanes, row, 0, cumulative - (cumulative >> decay) + increments)


@inlined
def _compute_row_index(coder: RansCoder, context_id: int, context: int, order: int) -> int:
    return hash_word(context_id * _CONTEXT_ID_FACTOR + context * 4 + order, coder.row_bits)


@inlined
def prefetch_row(coder: RansCoder, context_id: int, context: int, order: int) -> None:
    """Prefetch the row of a likely `context` of `order` 0 to 2. Row cache misses take a fifth of decoding time."""
    prefetch(coder.rows, _compute_row_index(coder, context_id, context, order))


@inlined
def code_symbol(coder: RansCoder, symbol: int, context_id: int, contexts: Contexts) -> int:
    """Code `symbol` with the rows of `contexts`. `context_id` identifies the field that the symbol belongs to."""
    low_order_row = coder.rows[_compute_row_index(coder, context_id, contexts[0], 0)]
    middle_order_row = coder.rows[_compute_row_index(coder, context_id, contexts[1], 1)]
    high_order_row = coder.rows[_compute_row_index(coder, context_id, contexts[2], 2)]
    cumulative = (
        vector(Lanes, LANE_INDEXES)
        + 1
        + load(Lanes, low_order_row, 0)
        + load(Lanes, middle_order_row, 0)
        + load(Lanes, high_order_row, 0)
    )
    total = cumulative[LANE_COUNT - 1]
    if not is_encoding():
        totals = vector(_Wide, reinterpret(_Unsigned, shuffle(cumulative, cumulative, _LAST_LANE)))
        scaled_slot = vector(Lanes, (totals * vector(_Wide, vector(_Unsigned, coder.state))) >> _SCALE_BITS)
        symbol = LANE_COUNT - (count_set_bits(get_lane_mask(cumulative > scaled_slot)) >> 1)
    store(Lanes, coder.bounds, LANE_COUNT, cumulative)
    start = divide((coder.bounds[LANE_COUNT + symbol - 1] << _SCALE_BITS) + total - 1, total)
    end = divide((coder.bounds[LANE_COUNT + symbol] << _SCALE_BITS) + total - 1, total)
    _code_interval(coder, start, end - start)
    _update_row(low_order_row, symbol, 16, 6)
    _update_row(middle_order_row, symbol, 62, 5)
    _update_row(high_order_row, symbol, 89, 6)
    return symbol


@helper
def code_integer(coder: RansCoder, value: int, context_id: int, contexts: Contexts, modelled_digits: int) -> int:
    """Code a `value` below 2**36.

    The prefix symbol holds a value of 0 to 6 directly, or else the number of hexadecimal digits, which follow most
    significant first. Only the first `modelled_digits` use the adaptive model. The others are coded as uniformly
    distributed.
    """
    prefix = value if value < _FIRST_LENGTH_SYMBOL else _FIRST_LENGTH_SYMBOL + (bit_length(value) - 1) // 4
    prefix = code_symbol(coder, prefix, context_id, contexts)
    if prefix < _FIRST_LENGTH_SYMBOL:
        return prefix
    decoded, top_digit = 0, prefix - _FIRST_LENGTH_SYMBOL
    for digit in range(top_digit, -1, -1):
        symbol = (value >> (4 * digit)) & 15
        if top_digit - digit < modelled_digits:
            symbol = code_symbol(coder, symbol, context_id + (decoded << 16) + (digit << 12) + (prefix << 8), contexts)
        else:
            symbol = symbol if is_encoding() else (coder.state >> (_SCALE_BITS - 4)) & 15
            _code_interval(coder, symbol << (_SCALE_BITS - 4), _SCALE >> 4)
        decoded = (decoded << 4) | symbol
    return decoded
