"""Building and serialising Huffman trees."""

from multidiff.core.language import U8, U32, Bytes, Span, Words, helper, kernel
from multidiff.core.language.primitives import local, local_span
from multidiff.core.support.failures import require
from multidiff.core.support.words import bit_length
from multidiff.core.zstd.fse import Distribution
from multidiff.core.zstd.literals import DIRECT_WEIGHTS, MAX_CODE_LENGTH, MAX_WEIGHT_LOG, WEIGHT_COUNT
from multidiff.core.zstd.writing import tables
from multidiff.core.zstd.writing.bits import BitWriter, finish_stream, flush_bits

_MAX_DIRECT_WEIGHTS = 128
_NO_TREE = "cannot build a zstd tree of depth {}"


@helper
def _rank_literals(counts: Span[U32], ranking: Bytes) -> Bytes:
    """Return the literals that occur, by descending count and then by ascending value."""
    size = 0
    for literal, count in enumerate(counts):
        if count:
            index = size
            while index and counts[ranking[index - 1]] < count:
                ranking[index] = ranking[index - 1]
                index -= 1
            ranking[index] = literal
            size += 1
    return ranking[:size]


@helper
def _count_huffman_lengths(counts: Span[U32], ranking: Bytes, depth: int, length_counts: Words) -> None:
    """Store the number of codes of each length in `length_counts`, with lengths clamped to `depth`.

    If the counts are equal, an internal node is merged before a leaf.
    """
    totals, parents, leaf_counts = local_span(U32, 256), local_span(U8, 256), local_span(U8, 256)
    leaves, next_unmerged, root = len(ranking), 0, len(ranking) - 2
    for node in range(root + 1):
        for _ in range(2):
            if next_unmerged == node or (leaves and counts[ranking[leaves - 1]] < totals[next_unmerged]):
                leaves -= 1
                totals[node] += counts[ranking[leaves]]
                leaf_counts[node] += 1
            else:
                totals[node] += totals[next_unmerged]
                parents[next_unmerged] = node
                next_unmerged += 1
    depths = local_span(U8, 256)
    for node in range(root, -1, -1):
        depths[node] = 1 if node == root else depths[parents[node]] + 1
        length_counts[min(depths[node], depth)] += leaf_counts[node]


@helper
def _get_min_count(counts: Span[U32], ranking: Bytes, length_counts: Words, length: int) -> int:
    """Return the count of the least frequent literal whose code has `length` bits."""
    end = 0
    for code_count in length_counts[: length + 1]:
        end += code_count
    return counts[ranking[end - 1]]


@helper
def _limit_code_lengths(counts: Span[U32], ranking: Bytes, depth: int, length_counts: Words) -> None:
    """Restore the Kraft equality, which clamping has violated, by lengthening the codes for which that costs least."""
    excess = -(1 << depth)
    for length in range(1, depth + 1):
        excess += length_counts[length] << (depth - length)
    while excess > 0:
        length = max(depth - bit_length(excess), 0)
        while length < depth - 1 and not (
            length_counts[length]
            and (
                not length_counts[length + 1]
                or _get_min_count(counts, ranking, length_counts, length)
                <= 2 * _get_min_count(counts, ranking, length_counts, length + 1)
            )
        ):
            length += 1
        while length and not length_counts[length]:
            length -= 1
        require(length > 0, _NO_TREE, depth)
        length_counts[length] -= 1
        length_counts[length + 1] += 1
        excess -= 1 << (depth - length - 1)
    length_counts[depth] += excess
    length_counts[depth - 1] -= excess
    require(length_counts[depth] >= 0, _NO_TREE, depth)


@helper
def _write_coded_weights(weights: Bytes, buffer: Bytes) -> int:
    """Return the encoded size, or 0 if `weights` are all equal or all distinct."""
    counts, max_count = local_span(U32, WEIGHT_COUNT), 0
    for weight in weights:
        counts[weight] += 1
        max_count = max(max_count, counts[weight])
    if max_count in (1, len(weights)):
        return 0
    counts, distribution, encoder = tables.trim_counts(counts), local(Distribution), local(tables.FseEncoder)
    log = tables.choose_table_log(len(weights), len(counts), MAX_WEIGHT_LOG)
    size = tables.write_table_description(counts, log, False, distribution, buffer)
    tables.build_encoder(distribution, encoder)
    bits = local(BitWriter)
    bits.buffer = buffer[size:]
    later = tables.get_initial_state(encoder, weights[len(weights) - 1])
    earlier = tables.get_initial_state(encoder, weights[len(weights) - 2])
    for index in range(len(weights) - 3, -1, -1):
        later, earlier = earlier, tables.write_symbol(bits, encoder, later, weights[index])
        flush_bits(bits)
    tables.write_state(bits, encoder, later)
    tables.write_state(bits, encoder, earlier)
    return size + finish_stream(bits, True)


@kernel
def write_tree_description(counts: Span[U32], depth: int, buffer: Bytes) -> int:
    """Serialise a tree for the literal `counts`, with codes of at most `depth` bits, and return its size."""
    ranking, length_counts = _rank_literals(counts, local_span(U8, 256)), local_span(int, WEIGHT_COUNT)
    require(depth <= MAX_CODE_LENGTH and 2 <= len(ranking) <= 1 << depth, _NO_TREE, depth)
    _count_huffman_lengths(counts, ranking, depth, length_counts)
    _limit_code_lengths(counts, ranking, depth, length_counts)
    while not length_counts[depth]:
        depth -= 1
    weights, rank = local_span(U8, 256), 0
    for length in range(1, depth + 1):
        for literal in ranking[rank : rank + length_counts[length]]:
            weights[literal] = depth + 1 - length
        rank += length_counts[length]
    count = len(tables.trim_counts(counts)) - 1
    size = _write_coded_weights(weights[:count], buffer[1:])
    if 0 < size < count >> 1:
        buffer[0] = size
        return 1 + size
    require(count <= _MAX_DIRECT_WEIGHTS, _NO_TREE, depth)
    buffer[0], weights[count] = DIRECT_WEIGHTS + count, 0
    for literal in range(0, count, 2):
        buffer[1 + (literal >> 1)] = (weights[literal] << 4) | weights[literal + 1]
    return 1 + ((count + 1) >> 1)
