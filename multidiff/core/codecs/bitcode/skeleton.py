"""Computes a module's skeleton: one hash byte per record. Modules with dissimilar bits often have similar skeletons."""

from multidiff.core.codecs.bitcode.items import CODE, OPERANDS, skip_item
from multidiff.core.language import Bytes, Words, kernel
from multidiff.core.support.words import hash_word, mix_hash

# Larger operands are mostly IDs, which differ between variants.
_MAX_STABLE_OPERAND = 12


@kernel
def hash_records(items: Words, record_hashes: Bytes) -> int:
    item = count = 0
    while item < len(items):
        digest, next_offset = mix_hash(0, items[item + CODE]), skip_item(items, item)
        for operand in range(item + OPERANDS, next_offset):
            digest = mix_hash(digest, min(items[operand], _MAX_STABLE_OPERAND))
        record_hashes[count] = hash_word(digest, 8)
        item, count = next_offset, count + 1
    return count
