"""A binary-tree match finder, like LZMA's BT4, which finds earlier occurrences of the bytes at a position."""

from typing import Annotated

from multidiff.core.language import I32, U8, Bytes, Span, Struct, Vector, helper, inlined
from multidiff.core.language.primitives import bit_mask, load, prefetch
from multidiff.core.support.arena import PADDING, Arena, allocate_span, allocate_zeros, include_padding
from multidiff.core.support.words import bit_length, count_trailing_zeros, hash_word, load_word

_Chunk = Annotated[Vector, U8, PADDING]
_HASH_LENGTH, _HASH3_BITS, _MAX_ROOT_BITS = 4, 16, 22
_MAX_DEPTH = 32
_MAX_COMPARE_LENGTH = 1024
"""Suffixes with a common prefix of this length are treated as equal."""
_SKIP_MATCH_LENGTH, _INDEXED_TAIL_LENGTH = 96, 16
"""Only the start and the tail of a match this long are indexed, since the earlier copy covers the other positions."""


class TreeMatch(Struct):
    length: int
    distance: int


class MatchTree(Struct):
    data: Bytes
    """The padded input. Position 0 is never matched, so 0 serves as the null link."""
    root_bits: int
    roots: Span[I32]
    hash3_table: Span[I32]
    children: Span[I32]
    """Two links for each position: the subtrees of lexicographically smaller and larger suffixes."""
    next_position: int
    matches: Annotated[Span[TreeMatch], _MAX_DEPTH + 1]


@inlined
def count_common_bytes(data: Bytes, earlier: int, position: int, max_length: int) -> int:
    length = 0
    while length < max_length:
        chunk = load(_Chunk, include_padding(data), position + length)
        differences = bit_mask(load(_Chunk, include_padding(data), earlier + length) != chunk)
        if differences:
            return min(length + count_trailing_zeros(differences), max_length)
        length += PADDING
    return max_length


@helper
def init_match_tree(tree: MatchTree, data: Bytes, scratch: Arena) -> None:
    tree.data, tree.next_position = data, 1
    tree.root_bits = min(bit_length(len(data)) + 1, _MAX_ROOT_BITS)
    tree.roots = allocate_zeros(scratch, I32, 1 << tree.root_bits)
    tree.hash3_table = allocate_zeros(scratch, I32, 1 << _HASH3_BITS)
    tree.children = allocate_span(scratch, I32, 2 * len(data))


@inlined
def _hash_bytes(tree: MatchTree, position: int, size: int, bits: int) -> int:
    return hash_word(load_word(include_padding(tree.data), position) << (64 - 8 * size) >> 16, bits)


@helper
def _insert_position(tree: MatchTree, position: int) -> Span[TreeMatch]:
    """Insert `position` as the root of its tree, and return the matches found, in order of increasing length."""
    data, children, matches, max_length = (
        tree.data,
        tree.children,
        tree.matches,
        min(len(tree.data) - position, _MAX_COMPARE_LENGTH),
    )
    hash3, root = _hash_bytes(tree, position, 3, _HASH3_BITS), _hash_bytes(tree, position, _HASH_LENGTH, tree.root_bits)
    prefetch(tree.roots, _hash_bytes(tree, position + 2, _HASH_LENGTH, tree.root_bits))
    nearest, tree.hash3_table[hash3] = tree.hash3_table[hash3], position
    candidate, tree.roots[root] = tree.roots[root], position
    best_length = count_common_bytes(data, nearest, position, max_length) if nearest else 0
    matches[0].length, matches[0].distance = best_length, position - nearest
    count, left_link, right_link, left_length, right_length = int(best_length > 1), 2 * position, 2 * position + 1, 0, 0
    for _ in range(_MAX_DEPTH):
        if not candidate:
            break
        prefetch(children, 2 * candidate)
        length = min(left_length, right_length)
        length += count_common_bytes(data, candidate + length, position + length, max_length - length)
        if length > max(best_length, 1):
            best_length = matches[count].length = length
            matches[count].distance = position - candidate
            count += 1
        if length == max_length:
            children[left_link], children[right_link] = children[2 * candidate], children[2 * candidate + 1]
            return matches[:count]
        if data[candidate + length] < data[position + length]:
            children[left_link] = candidate
            left_link, left_length, candidate = 2 * candidate + 1, length, children[2 * candidate + 1]
        else:
            children[right_link] = candidate
            right_link, right_length, candidate = 2 * candidate, length, children[2 * candidate]
    children[left_link] = children[right_link] = 0
    return matches[:count]


@helper
def find_matches(tree: MatchTree, position: int) -> Span[TreeMatch]:
    """Index any skipped positions, and return the matches at `position`, which must increase with each call."""
    while tree.next_position < position:
        matches = _insert_position(tree, tree.next_position)
        best_length = matches[len(matches) - 1].length if matches else 0
        tree.next_position += best_length - _INDEXED_TAIL_LENGTH if best_length >= _SKIP_MATCH_LENGTH else 1
    tree.next_position = position + 1
    return _insert_position(tree, position)
