"""Selects a source record for each record, with a beam search over cursor positions.

Costs are estimates in quarter bits. A register counts as predictable if it equals the source's register or has the same
reuse distance, because the predictor has then learned the renaming.
"""

from typing import Annotated

from multidiff.core.codecs.instructions.event_selection import NO_SOURCE
from multidiff.core.codecs.instructions.records import (
    ADDRESS,
    BANK_COUNT,
    FIRST_VALUE,
    REGISTER_COUNT,
    SCHEDULE,
    SHAPE_MASK,
    VALUE_COUNT,
    CodeState,
    get_register,
    get_role,
    get_value,
    is_relocatable,
    pack_register,
)
from multidiff.core.language import (
    I8,
    I32,
    U8,
    U16,
    Span,
    Struct,
    Table,
    Words,
    helper,
    inlined,
    vectorised,
)
from multidiff.core.language.primitives import local, prefetch, shift_right
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct
from multidiff.core.support.words import bit_length, hash_word, mix_hash

_EXACT_COST, _CHANGED_COST, _REGISTER_COST, _VALUE_COST, _SCHEDULE_COST, _RESHAPE_COST = 1, 10, 10, 24, 16, 20
_LITERAL_RECORD_COST, _LITERAL_REGISTER_COST, _LITERAL_VALUE_COST, _LITERAL_SCHEDULE_COST = 12, 11, 24, 16
_STEP_COST, _RETURN_COST, _JUMP_COST = 20, 24, 36
_COST_PER_BIT = 4
# A path is pruned if its cost exceeds that of the best path by more than this.
_PRUNING_THRESHOLD = 200
_INFINITE_COST = 1 << 20

_BEAM_WIDTH = 8
_WINDOW_SIZE = 2048
_MIN_JUMP_DISTANCE = 24
"""A cursor move longer than this adds an entry to `BeamSearch.recent_distances`."""
_LOOKAHEAD = 24
_RECENT_DISTANCE_COUNT = 8
_MAX_JUMP_CANDIDATES = 32
_MAX_REUSE_DISTANCE = 200
_HASH_BITS = 18
_VALUE_HASH_BITS = 14
_ROLLING_HASH_BASE = 0x3D4D51CB
_NGRAM_LENGTHS = (2, 4, 12)
"""A jump target must begin an equal n-gram of headers, operations or shapes, of these respective lengths."""
_NGRAM_COUNT = len(_NGRAM_LENGTHS)
_OLDEST_SHAPE_WEIGHT = (_ROLLING_HASH_BASE ** (_NGRAM_LENGTHS[2] - 1) + 2**63) % 2**64 - 2**63


class RecordFeatures(Struct):
    """The features of a record that the cost estimate uses."""

    header: int
    values: int
    reuse_distances: int
    """One byte for each field, which holds the distance to the previous use of its register or value."""
    operation: U16
    kinds: Annotated[Span[U8], VALUE_COUNT]
    literal_cost: I32
    """The cost of coding the record without a source."""


class HashChainNode(Struct):
    """For each n-gram type, the index of the previous record with the same hash. Index 0 ends a chain."""

    previous: Annotated[Span[I32], _NGRAM_COUNT]


class BeamSearch(Struct):
    jump_candidates: int
    max_step: int
    tolerance: int
    path_count: int
    cursors: Annotated[Words, _BEAM_WIDTH]
    costs: Annotated[Words, _BEAM_WIDTH]
    predecessors: Annotated[Words, _BEAM_WIDTH]
    recent_distances: Annotated[Words, _RECENT_DISTANCE_COUNT]
    candidates: Annotated[Table[I32], _NGRAM_COUNT, _MAX_JUMP_CANDIDATES]
    back_pointers: Annotated[Table[I8], _WINDOW_SIZE, _BEAM_WIDTH]
    sources: Annotated[Table[I32], _WINDOW_SIZE, _BEAM_WIDTH]
    hash_heads: Annotated[Table[I32], _NGRAM_COUNT, 1 << _HASH_BITS]


class LastUseIndexes(Struct):
    registers: Annotated[Table[I32], BANK_COUNT, 256]
    values: Annotated[Span[I32], 1 << _VALUE_HASH_BITS]


class CursorMove(Struct):
    max_gain: int
    gain: int
    source: int
    move_cost: int


@helper
def _compute_features(code: CodeState, last_uses: LastUseIndexes, features: Span[RecordFeatures]) -> None:
    for index, record in enumerate(code.records):
        header, values, feature = record.header, record.values, features[index]
        shape = code.shapes[header & SHAPE_MASK]
        reuse_distances, literal_cost = 0, _LITERAL_RECORD_COST
        for field in range(REGISTER_COUNT):
            bank, register = get_role(shape.roles, field), get_register(header, field)
            if bank:
                distance = index - last_uses.registers[bank, register]
                reuse_distances |= pack_register(distance + 1 if distance < _MAX_REUSE_DISTANCE else 0, field)
                last_uses.registers[bank, register] = index
                literal_cost += _LITERAL_REGISTER_COST
        for slot in range(VALUE_COUNT):
            kind = feature.kinds[slot] = get_role(shape.roles, FIRST_VALUE + slot)
            if is_relocatable(kind):
                bucket = hash_word(get_value(values, slot), _VALUE_HASH_BITS)
                reuse_distances |= ((index - last_uses.values[bucket]) % 255 + 1) << (8 * slot)
                last_uses.values[bucket] = index
            literal_cost += (
                0
                if not kind
                else _LITERAL_SCHEDULE_COST
                if kind == SCHEDULE
                else _LITERAL_VALUE_COST * (1 + (kind == ADDRESS))
            )
        feature.header = header
        feature.values = values
        feature.reuse_distances = reuse_distances
        feature.literal_cost = literal_cost
        feature.operation = shape.operation


@helper
def _build_hash_chains(features: Span[RecordFeatures], search: BeamSearch, chains: Span[HashChainNode]) -> None:
    """Link records with equal n-gram hashes. An n-gram that extends past the end repeats the last record.

    The hash of shapes is a rolling hash.
    """
    last_index, shape_hash = len(features) - 1, 0
    for offset in range(_NGRAM_LENGTHS[2] - 1):
        shape_hash = shape_hash * _ROLLING_HASH_BASE + (features[min(offset, last_index)].header & SHAPE_MASK)
    for index in range(len(features)):
        header_hash = operation_hash = 0
        for offset in range(_NGRAM_LENGTHS[0]):
            header_hash = mix_hash(header_hash, features[min(index + offset, last_index)].header)
        for offset in range(_NGRAM_LENGTHS[1]):
            operation_hash = operation_hash * _ROLLING_HASH_BASE + features[min(index + offset, last_index)].operation
        shape_hash = shape_hash * _ROLLING_HASH_BASE + (
            features[min(index + _NGRAM_LENGTHS[2] - 1, last_index)].header & SHAPE_MASK
        )
        for ngram, key in enumerate((header_hash, operation_hash, shape_hash)):
            slot = hash_word(key, _HASH_BITS)
            chains[index].previous[ngram], search.hash_heads[ngram, slot] = search.hash_heads[ngram, slot], index
        shape_hash -= (features[index].header & SHAPE_MASK) * _OLDEST_SHAPE_WEIGHT


@helper
def _mask_nonzero_bytes(word: int) -> int:
    """Return a mask with the lowest bit set in each nonzero byte of `word`."""
    low_bits_mask = 0x7F7F7F7F7F7F7F7F
    return shift_right(((word & low_bits_mask) + low_bits_mask) | word, 7) & 0x0101010101010101


@helper
def _estimate_cost(record: RecordFeatures, source: RecordFeatures) -> int:
    if record.operation != source.operation:
        return _INFINITE_COST
    unpredictable = _mask_nonzero_bytes(record.reuse_distances ^ source.reuse_distances) | (
        _mask_nonzero_bytes(record.reuse_distances) ^ 0x0101010101010101
    )
    renamed = _mask_nonzero_bytes(record.header ^ source.header) >> 16
    miss_count = (((renamed & (unpredictable >> 16)) * 0x010101010101) >> 40) & 0xFF
    cost = (
        miss_count * _REGISTER_COST
        + (renamed != 0)
        + _RESHAPE_COST * (((record.header ^ source.header) & SHAPE_MASK) != 0)
    )
    for slot in range(VALUE_COUNT):
        if get_value(record.values ^ source.values, slot):
            is_predictable = not (unpredictable >> (8 * slot)) & 1
            cost += 1 if is_predictable else _SCHEDULE_COST if record.kinds[slot] == SCHEDULE else _VALUE_COST
    return cost + (_CHANGED_COST if cost > 2 else _EXACT_COST)


@inlined
def _estimate_gain(features: Span[RecordFeatures], index: int, source: int, max_gain: int, gain_threshold: int) -> int:
    """Return the maximum gain over literal records from following `source` for up to `_LOOKAHEAD` records.

    `max_gain` is the gain of a perfect source. The estimate stops early once it cannot exceed `gain_threshold`.
    """
    gain = best_gain = 0
    for offset in range(min(_LOOKAHEAD, len(features) - index)):
        if max_gain <= gain_threshold:
            break
        record = features[index + offset]
        cost = min(_estimate_cost(record, features[source + offset]), record.literal_cost + _STEP_COST)
        gain, max_gain = gain + record.literal_cost - cost, max_gain - (cost - _EXACT_COST)
        best_gain = max(best_gain, gain)
        if gain < best_gain - _STEP_COST:
            break
    return best_gain


@helper
def _insert_path(search: BeamSearch, cursor: int, cost: int, predecessor: int) -> None:
    """Insert a path into the beam, replacing a costlier path with the same cursor, or else the costliest path."""
    worst = 0
    for slot in range(search.path_count):
        if search.cursors[slot] == cursor:
            worst = slot
            break
        if search.costs[slot] > search.costs[worst]:
            worst = slot
    if search.cursors[worst] != cursor and search.path_count < _BEAM_WIDTH:
        worst = search.path_count
        search.path_count += 1
    elif (search.cursors[worst] == cursor and search.costs[worst] <= cost) or (
        search.predecessors[worst] == predecessor and search.costs[worst] < cost
    ):
        return
    search.cursors[worst], search.costs[worst], search.predecessors[worst] = cursor, cost, predecessor


@inlined
def _evaluate_move(features: Span[RecordFeatures], index: int, source: int, move_cost: int, best: CursorMove) -> None:
    if 0 <= source < index and features[source].operation == features[index].operation:
        gain = _estimate_gain(features, index, source, best.max_gain, best.gain + move_cost) - move_cost
        if gain > best.gain:
            best.gain, best.source, best.move_cost = gain, source, move_cost


@helper
def _expand_path(
    features: Span[RecordFeatures], chains: Span[HashChainNode], index: int, search: BeamSearch, path: int
) -> None:
    """Insert the best step and the best jump from `path` into the beam."""
    cursor, cost, predecessor = search.cursors[path], search.costs[path], search.predecessors[path]
    step, jump = local(CursorMove), local(CursorMove)
    for record in features[index : min(index + _LOOKAHEAD, len(features))]:
        step.max_gain = jump.max_gain = step.max_gain + record.literal_cost - _EXACT_COST
    # The hash chains are traversed in an interleaved order, so that their cache misses overlap.
    for rank in range(search.jump_candidates):
        for ngram in range(_NGRAM_COUNT):
            chain_index = search.candidates[ngram, rank - 1] if rank else index
            search.candidates[ngram, rank] = chains[chain_index].previous[ngram]
            prefetch(features, search.candidates[ngram, rank])
    for distance in range(1, search.max_step + 1):
        for source in (cursor + distance, cursor - distance):
            _evaluate_move(features, index, source, _STEP_COST + _COST_PER_BIT * bit_length(2 * distance - 2), step)
    for ngram in range(_NGRAM_COUNT):
        for source in search.candidates[ngram][: search.jump_candidates]:
            if not source:
                break
            if source != cursor:
                move_cost = _JUMP_COST + _COST_PER_BIT * min(
                    bit_length(index - source), bit_length(abs(cursor - source))
                )
                _evaluate_move(features, index, source, move_cost, jump)
    for recent_distance in search.recent_distances:
        for source in range(index - recent_distance - 1, index - recent_distance + 2):
            if source != cursor:
                _evaluate_move(features, index, source, _STEP_COST + _RETURN_COST, jump)
    for move in (step, jump):
        if move.gain:
            _insert_path(search, move.source, cost + move.move_cost, predecessor)


@inlined
def _is_misaligned(features: Span[RecordFeatures], index: int, cursor: int, tolerance: int) -> bool:
    cost = _estimate_cost(features[index], features[cursor])
    if cost <= _CHANGED_COST:
        return False
    if cost > tolerance or index + 2 >= len(features):
        return True
    return (
        cost
        + _estimate_cost(features[index + 1], features[cursor + 1])
        + _estimate_cost(features[index + 2], features[cursor + 2])
        > tolerance
    )


@helper
def _find_best_path(search: BeamSearch) -> int:
    best = 0
    for slot in range(1, search.path_count):
        if search.costs[slot] < search.costs[best]:
            best = slot
    return best


@helper
def _run_beam_search(
    features: Span[RecordFeatures],
    chains: Span[HashChainNode],
    inherited_count: int,
    search: BeamSearch,
    sources: Span[I32],
) -> None:
    search.path_count = 1
    for window_start in range(inherited_count, len(features), _WINDOW_SIZE):
        count = min(_WINDOW_SIZE, len(features) - window_start)
        for step in range(count):
            index, record = window_start + step, features[window_start + step]
            best = _find_best_path(search)
            cursor, max_cost = search.cursors[best], search.costs[best] + _PRUNING_THRESHOLD
            survivor_count = 0
            for slot in range(search.path_count):
                if search.costs[slot] <= max_cost and (slot == best or search.cursors[slot] != cursor):
                    search.cursors[survivor_count] = search.cursors[slot]
                    search.costs[survivor_count] = search.costs[slot]
                    search.predecessors[survivor_count] = slot
                    survivor_count += 1
            search.path_count = survivor_count
            if abs(index - cursor - search.recent_distances[0]) > _MIN_JUMP_DISTANCE:
                for rank in range(_RECENT_DISTANCE_COUNT - 1, 0, -1):
                    search.recent_distances[rank] = search.recent_distances[rank - 1]
            search.recent_distances[0] = index - cursor
            if cursor >= index or _is_misaligned(features, index, cursor, search.tolerance):
                _expand_path(features, chains, index, search, _find_best_path(search))
            for slot in range(search.path_count):
                source = search.cursors[slot]
                cost = _estimate_cost(record, features[source]) if source < index else _INFINITE_COST
                is_aligned = cost <= record.literal_cost + _STEP_COST // 2
                search.back_pointers[step, slot] = search.predecessors[slot]
                search.sources[step, slot] = source if is_aligned else NO_SOURCE
                search.cursors[slot] += is_aligned
                search.costs[slot] += cost if is_aligned else record.literal_cost
        slot = _find_best_path(search)
        search.path_count, search.cursors[0], search.costs[0] = 1, search.cursors[slot], 0
        for step in range(count - 1, -1, -1):
            sources[window_start + step - inherited_count] = search.sources[step, slot]
            slot = search.back_pointers[step, slot]


@vectorised
def align_records(
    code: CodeState, jump_candidates: int, max_step: int, tolerance: int, sources: Span[I32], scratch: Arena
) -> None:
    """Store in `sources` the index of the source record, or NO_SOURCE, for each record of the current block.

    `jump_candidates`, `max_step` and `tolerance` are the search parameters from encoding/tuning.py.
    """
    features = allocate_span(scratch, RecordFeatures, len(code.records))
    chains = allocate_span(scratch, HashChainNode, len(code.records))
    search = allocate_struct(scratch, BeamSearch)
    search.jump_candidates = min(jump_candidates, _MAX_JUMP_CANDIDATES)
    search.max_step = max_step
    search.tolerance = tolerance
    _compute_features(code, allocate_struct(scratch, LastUseIndexes), features)
    _build_hash_chains(features, search, chains)
    _run_beam_search(features, chains, code.inherited_count, search, sources)
