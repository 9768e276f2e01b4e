"""The message padding that MD5 and SHA-256 share."""

from multidiff.core.language import Bytes, helper
from multidiff.core.language.primitives import copy
from multidiff.core.support.words import store_word

CHUNK_SIZE, MAX_PADDED_SIZE = 64, 128


@helper
def pad_message(tail: Bytes, length_word: int, zeros: Bytes) -> Bytes:
    """Return `tail` followed by a 1 bit, zeros and `length_word`, written into `zeros` of MAX_PADDED_SIZE bytes."""
    size = (len(tail) + 8 + CHUNK_SIZE) & -CHUNK_SIZE
    copy(tail, zeros)
    zeros[len(tail)] = 0x80
    store_word(zeros, size - 8, length_word)
    return zeros[:size]
