"""The matches of an LZ77 parse. The bytes between two matches are literals."""

from multidiff.core.language import U32, Bytes, Span, Struct, inlined
from multidiff.core.support.words import count_trailing_zeros, load_word


class Match(Struct):
    start: U32
    length: U32
    offset_value: U32
    """zstd's encoding, also used for LZ4: 1 to 3 select a repeat offset, and larger values are the offset plus 3."""


class Matches(Struct):
    buffer: Span[Match]
    count: int


@inlined
def add_match(matches: Matches, start: int, length: int, offset_value: int) -> None:
    """Append a match. `matches.buffer` must have capacity for the maximum number of adjacent matches."""
    match = matches.buffer[matches.count]
    match.start, match.length, match.offset_value = start, length, offset_value
    matches.count += 1


@inlined
def get_matches(matches: Matches) -> Span[Match]:
    return matches.buffer[: matches.count]


@inlined
def count_common_prefix(data: Bytes, earlier: int, position: int, end: int) -> int:
    """Return the length of the common prefix of `data[earlier:]` and `data[position:end]`."""
    length = 0
    while position + length + 8 <= end:
        difference = load_word(data, earlier + length) ^ load_word(data, position + length)
        if difference:
            return length + (count_trailing_zeros(difference) >> 3)
        length += 8
    while position + length < end and data[earlier + length] == data[position + length]:
        length += 1
    return length


@inlined
def count_common_suffix(data: Bytes, earlier: int, position: int, max_length: int) -> int:
    length = 0
    while length < max_length and data[earlier - length - 1] == data[position - length - 1]:
        length += 1
    return length
