"""Samples the rolling hashes of a byte string, to build its similarity sketch."""

from multidiff.core.language import I32, U32, Bytes, Span, kernel
from multidiff.core.support.words import hash_word


@kernel
def sample_windows(data: Bytes, threshold: int, is_text: bool, hashes: Span[U32], positions: Span[I32]) -> int:
    """Store the window hashes below `threshold` with their positions, and return their count.

    A window is 8 bytes. If `is_text` is set, it is 32 bytes and skips digits, which differ between variants.
    """
    count = window = 0
    previous_hash = -1
    for position in range(len(data)):
        byte = data[position]
        if not is_text:
            window = (window << 8) | byte
        elif not ord("0") <= byte <= ord("9"):
            window = (window << 2) + byte
        window_hash = hash_word(window + 1, 32)
        if window_hash < threshold and window_hash != previous_hash:
            hashes[count], positions[count] = window_hash, position
            previous_hash = window_hash
            count += 1
    return count
