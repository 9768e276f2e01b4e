"""The approximate matcher that produces byte-level edit scripts."""

from multidiff.core.language import I32, Bytes, Span, inlined, kernel
from multidiff.core.language.primitives import copy
from multidiff.core.support.words import encode_zigzag, hash_word, load_word, mix_hash, put_varint

_SEED_SIZE = 16
INDEX_STRIDE = 8
MIN_COPY_LENGTH = 24
# Extension stops when the score, matches minus mismatches, falls this far below its maximum.
_X_DROP = 48


@inlined
def _hash_seed(data: Bytes, position: int, table_bits: int) -> int:
    return hash_word(mix_hash(load_word(data, position), 0) + load_word(data, position + 8), table_bits)


@inlined
def _is_seed_equal(stream: Bytes, position: int, parent: Bytes, source: int) -> bool:
    return (
        0 <= source <= len(parent) - _SEED_SIZE
        and load_word(stream, position) == load_word(parent, source)
        and load_word(stream, position + 8) == load_word(parent, source + 8)
    )


@inlined
def _extend_match(stream: Bytes, position: int, parent: Bytes, source: int, direction: int, max_length: int) -> int:
    """Return the length in `direction`, up to `max_length`, that maximizes matches minus mismatches."""
    score = best_score = best_length = 0
    for length in range(max_length):
        score += 1 if stream[position + direction * length] == parent[source + direction * length] else -1
        if score > best_score:
            best_score, best_length = score, length + 1
        elif score < best_score - _X_DROP:
            break
    return best_length


@kernel
def match_bytes(
    stream: Bytes,
    parent: Bytes,
    table: Span[I32],
    table_bits: int,
    commands: Bytes,
    literals: Bytes,
    corrections: Bytes,
) -> tuple[int, int]:
    """Fill `commands`, `literals` and `corrections`, and return the sizes of the first two.

    The caller must allocate all three buffers for the worst case.
    """
    for source in range(0, len(parent) - _SEED_SIZE + 1, INDEX_STRIDE):
        table[_hash_seed(parent, source, table_bits)] = source
    position = encoded_end = distance = command_size = literal_size = 0
    while position <= len(stream) - _SEED_SIZE:
        source = position + distance
        if not _is_seed_equal(stream, position, parent, source):
            source = table[_hash_seed(stream, position, table_bits)]
            if not _is_seed_equal(stream, position, parent, source):
                position += 1
                continue
        forward_length = _extend_match(
            stream, position, parent, source, 1, min(len(stream) - position, len(parent) - source)
        )
        backward_length = _extend_match(
            stream, position - 1, parent, source - 1, -1, min(position - encoded_end, source)
        )
        if forward_length + backward_length < MIN_COPY_LENGTH:
            position += 1
            continue
        start, length = position - backward_length, backward_length + forward_length
        command_size = put_varint(commands, command_size, start - encoded_end)
        command_size = put_varint(commands, command_size, length)
        command_size = put_varint(commands, command_size, encode_zigzag(source - position - distance))
        distance = source - position
        copy(stream[encoded_end:start], literals[literal_size:])
        literal_size += start - encoded_end
        new, old, deltas = stream[start:], parent[start + distance :], corrections[start - literal_size :]
        for index in range(length):
            deltas[index] = new[index] - old[index]
        position = encoded_end = start + length
    command_size = put_varint(commands, command_size, len(stream) - encoded_end)
    commands[command_size] = commands[command_size + 1] = 0
    copy(stream[encoded_end:], literals[literal_size:])
    return command_size + 2, literal_size + len(stream) - encoded_end
