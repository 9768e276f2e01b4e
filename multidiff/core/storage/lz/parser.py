"""An optimal parser, which finds the cheapest packet sequence for a chunk of the stream at the current prices."""

from typing import Annotated

from multidiff.core.language import I32, Bytes, Ref, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import load, local, store
from multidiff.core.matching.match_tree import MatchTree, count_common_bytes, find_matches
from multidiff.core.storage.lz import model as packets
from multidiff.core.storage.lz.model import (
    FIRST_REP,
    LITERAL,
    REP_COUNT,
    LzModel,
    PacketContext,
    RepDistances,
    get_kind_cumulative,
)
from multidiff.core.storage.lz.prices import (
    BIT_PRICE,
    MAX_PRICED_LENGTH,
    LzPrices,
    get_distance_price,
    get_literal_price,
    get_symbol_price,
)
from multidiff.core.storage.lz.range_coder import CumulativeFrequencies
from multidiff.core.support.words import encode_zigzag

_CHUNK_SIZE = 1024
_NODE_COUNT = _CHUNK_SIZE + 2 * MAX_PRICED_LENGTH + 2
_NICE_LENGTH = 128
"""A match of at least this length is accepted immediately, without further parsing."""
_MAX_MATCH_LENGTH = 1 << 26
_MAX_DISTANCE_DELTA = 1 << 16
# Adaptive prices reinforce earlier choices. These penalties keep the parser out of two such local optima.
_LITERAL_PENALTY, _OLD_REP_PENALTY = BIT_PRICE // 2, BIT_PRICE
_INFINITE_COST = (1 << 31) - 1


class Packet(Struct):
    kind: int
    length: int
    distance: int


class _ParseNode(Struct):
    """The cheapest known path to a position: a packet, optionally followed by a literal and a rep0 match."""

    packet: Packet
    rep0_length: int
    kind_history: int
    reps: Annotated[Span[I32], REP_COUNT]


class LzParser(Struct):
    data: Bytes
    """One padding byte, the parent's stream, and the stream."""
    stream_start: int
    model: Ref[LzModel]
    prices: LzPrices
    tree: MatchTree
    start: int
    """The offset of the current chunk in `data`."""
    last_node: int
    costs: Annotated[Words, _NODE_COUNT]
    nodes: Annotated[Span[_ParseNode], _NODE_COUNT]
    selected_packets: Annotated[Span[Packet], _NODE_COUNT]


@inlined
def set_context(parser: LzParser, context: PacketContext, position: int, kind_history: int, distance: int) -> None:
    data, stream_position = parser.data, position - parser.stream_start
    context.kind_history, context.position, context.match_byte = (
        kind_history,
        stream_position,
        data[max(position - distance, 0)],
    )
    context.previous_bytes = (data[position - 1] if stream_position > 0 else 0) | (
        data[position - 2] << 8 if stream_position > 1 else 0
    )


@inlined
def _extend_nodes(parser: LzParser, node: int) -> None:
    while parser.last_node < node:
        parser.last_node += 1
        parser.costs[parser.last_node] = _INFINITE_COST


@inlined
def _relax_node(
    parser: LzParser, node: int, cost: int, kind: int, length: int, distance: int, rep0_length: int
) -> None:
    if cost < parser.costs[node]:
        parser.costs[node], target = cost, parser.nodes[node]
        target.packet.kind, target.packet.length, target.packet.distance = kind, length, distance
        target.rep0_length = rep0_length


@helper
def _relax_match_literal_rep0(parser: LzParser, node: int, cost: int, kind: int, length: int, distance: int) -> None:
    """Try a match, one literal, and a rep0 match as a unit. With one path for each position, it would be missed."""
    data = parser.data
    model = parser.model
    context = local(PacketContext)
    mismatch_position = parser.start + node + length
    rep0_length = count_common_bytes(
        data,
        mismatch_position + 1 - distance,
        mismatch_position + 1,
        min(len(data) - mismatch_position - 1, MAX_PRICED_LENGTH),
    )
    if rep0_length < 2:
        return
    set_context(
        parser, context, mismatch_position, packets.update_kind_history(parser.nodes[node].kind_history, kind), distance
    )
    cost += get_symbol_price(get_kind_cumulative(model, context), LITERAL) + get_literal_price(
        model, context, data[mismatch_position]
    )
    set_context(
        parser, context, mismatch_position + 1, packets.update_kind_history(context.kind_history, LITERAL), distance
    )
    cost += (
        get_symbol_price(get_kind_cumulative(model, context), FIRST_REP) + parser.prices.lengths[FIRST_REP, rep0_length]
    )
    _extend_nodes(parser, node + length + 1 + rep0_length)
    _relax_node(parser, node + length + 1 + rep0_length, cost, kind, length, distance, rep0_length)


@inlined
def _relax_lengths(
    parser: LzParser, node: int, cost: int, kind: int, min_length: int, max_length: int, distance: int
) -> None:
    prices = parser.prices.lengths[kind]
    _extend_nodes(parser, node + max_length)
    for length in range(min_length, max_length + 1):
        _relax_node(parser, node + length, cost + prices[length], kind, length, distance, 0)


@inlined
def _select_match_kind(
    parser: LzParser, kind_cumulative: CumulativeFrequencies, length: int, distance: int, last_distance: int
) -> tuple[int, int]:
    """Return the cheaper packet kind for an explicit `distance`, and its price excluding the length."""
    slot_class = packets.get_distance_class(packets.MATCH, length)
    price = get_symbol_price(kind_cumulative, packets.MATCH) + get_distance_price(
        parser.prices, slot_class, distance - 1
    )
    if abs(distance - last_distance) < _MAX_DISTANCE_DELTA:
        delta_price = get_distance_price(parser.prices, packets.DELTA_CLASS, encode_zigzag(distance - last_distance))
        delta_price += get_symbol_price(kind_cumulative, packets.DELTA_MATCH)
        if delta_price < price:
            return packets.DELTA_MATCH, delta_price
    return packets.MATCH, price


@inlined
def _update_long_match(parser: LzParser, long_match: Packet, position: int, kind: int, distance: int) -> None:
    length = count_common_bytes(
        parser.data, position - distance, position, min(len(parser.data) - position, _MAX_MATCH_LENGTH)
    )
    # An explicit distance costs as much as a few literals, so it must give a longer match than a rep.
    if length > long_match.length + (2 if kind < FIRST_REP <= long_match.kind else 0):
        long_match.kind, long_match.length, long_match.distance = kind, length, distance


@inlined
def _expand_node(parser: LzParser, node: int, long_match: Packet) -> None:
    """Try every packet that can start at `node`. Store the best match of at least `_NICE_LENGTH` in `long_match`."""
    data, position, cost = parser.data, parser.start + node, parser.costs[node]
    reps, context, max_length = parser.nodes[node].reps, local(PacketContext), min(len(data) - position, _NICE_LENGTH)
    set_context(parser, context, position, parser.nodes[node].kind_history, reps[0])
    kind_cumulative, covered_length = get_kind_cumulative(parser.model, context), 1
    _extend_nodes(parser, node + 1)
    literal_cost = get_symbol_price(kind_cumulative, LITERAL) + get_literal_price(parser.model, context, data[position])
    _relax_node(parser, node + 1, cost + literal_cost + _LITERAL_PENALTY, LITERAL, 1, 0, 0)
    for rank in range(REP_COUNT):
        kind, distance = FIRST_REP + rank, reps[rank]
        length = count_common_bytes(data, position - distance, position, max_length) if distance < position else 0
        if length == _NICE_LENGTH:
            _update_long_match(parser, long_match, position, kind, distance)
        elif length > (rank > 0):
            price = cost + get_symbol_price(kind_cumulative, kind) + _OLD_REP_PENALTY * (rank > 2)
            _relax_lengths(parser, node, price, kind, 1 + (rank > 0), length, distance)
            _relax_match_literal_rep0(parser, node, price + parser.prices.lengths[kind, length], kind, length, distance)
            covered_length = max(covered_length, length) if rank == 0 else covered_length
    for match in find_matches(parser.tree, position):
        if match.length >= _NICE_LENGTH:
            kind, _ = _select_match_kind(parser, kind_cumulative, match.length, match.distance, reps[0])
            _update_long_match(parser, long_match, position, kind, match.distance)
        elif match.length > covered_length:
            while covered_length < match.length:
                # The price of a distance depends on the length class, so each class is priced separately.
                class_max_length = min(
                    match.length,
                    covered_length + 1 if covered_length < 3 else 7 if covered_length < 7 else _NICE_LENGTH,
                )
                kind, price = _select_match_kind(parser, kind_cumulative, class_max_length, match.distance, reps[0])
                _relax_lengths(parser, node, cost + price, kind, covered_length + 1, class_max_length, match.distance)
                covered_length = class_max_length
            _relax_match_literal_rep0(
                parser,
                node,
                cost + price + parser.prices.lengths[kind, covered_length],
                kind,
                covered_length,
                match.distance,
            )


@inlined
def _get_predecessor(parser: LzParser, node: int) -> int:
    target = parser.nodes[node]
    return node - target.packet.length - (1 + target.rep0_length if target.rep0_length else 0)


@inlined
def _compute_node_state(parser: LzParser, node: int) -> None:
    target, predecessor = parser.nodes[node], parser.nodes[_get_predecessor(parser, node)]
    reps = load(RepDistances, predecessor.reps, 0)
    kind_history = packets.update_kind_history(predecessor.kind_history, target.packet.kind)
    if target.packet.kind != LITERAL:
        reps = packets.update_reps(reps, target.packet.kind, target.packet.distance)
    if target.rep0_length:
        kind_history = packets.update_kind_history(packets.update_kind_history(kind_history, LITERAL), FIRST_REP)
    store(RepDistances, target.reps, 0, reps)
    target.kind_history = kind_history


@helper
def _trace_back(parser: LzParser, node: int, long_match: Packet) -> Span[Packet]:
    selected_packets, first = parser.selected_packets, _NODE_COUNT - (long_match.length > 0)
    selected_packets[_NODE_COUNT - 1] = long_match
    while node:
        target = parser.nodes[node]
        if target.rep0_length:
            first -= 2
            literal, rep0 = selected_packets[first], selected_packets[first + 1]
            literal.kind, literal.length = LITERAL, 1
            rep0.kind = FIRST_REP
            rep0.length = target.rep0_length
            rep0.distance = target.packet.distance
        first -= 1
        selected_packets[first], node = target.packet, _get_predecessor(parser, node)
    return selected_packets[first:]


@helper
def parse_chunk(parser: LzParser, position: int, kind_history: int, reps: RepDistances) -> Span[Packet]:
    """Return the packets for the chunk at `position`. The chunk ends where all paths converge."""
    parser.start, parser.last_node, parser.costs[0], parser.nodes[0].kind_history = position, 0, 0, kind_history
    store(RepDistances, parser.nodes[0].reps, 0, reps)
    node, long_match = 0, local(Packet)
    while True:
        _expand_node(parser, node, long_match)
        if long_match.length:
            return _trace_back(parser, node, long_match)
        node += 1
        if node in (parser.last_node, _CHUNK_SIZE):
            return _trace_back(parser, node, long_match)
        _compute_node_state(parser, node)
