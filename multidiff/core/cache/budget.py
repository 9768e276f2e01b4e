"""Size accounting: how many bytes this process may add to a cache directory before it must scan the directory again.

Threads that race on the budget only delay the next scan slightly.
"""

from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import Bytes, Global, Struct, helper, runtime_kernel

# A file occupies whole disk blocks, and its validation stamp occupies one more.
DISK_BLOCK_SIZE = 4096
MAX_ENTRY_OVERHEAD = 2 * DISK_BLOCK_SIZE
_HEADROOM_DIVISOR = 16


class _Budget(Struct):
    """The libraries of a store have one budget between them."""

    remaining: int
    fingerprint: int
    """Identifies the directory and the limit that `remaining` applies to."""


_BUDGET = Global(_Budget)


@helper
def get_headroom(limit: int) -> int:
    """Return how far below `limit` a full directory is trimmed, so that not every addition needs a scan."""
    return limit // _HEADROOM_DIVISOR


@runtime_kernel
def charge_budget(directory: Bytes, limit: int, size: int) -> bool:
    """Deduct an entry of `size` bytes. Returns False if the caller must trim `directory` and renew the budget."""
    fingerprint = crc32(directory) ^ limit
    remaining = (_BUDGET.remaining if _BUDGET.fingerprint == fingerprint else 0) - size - MAX_ENTRY_OVERHEAD
    _BUDGET.fingerprint, _BUDGET.remaining = fingerprint, remaining
    return remaining >= 0


@runtime_kernel
def renew_budget(directory: Bytes, limit: int, used_size: int) -> bool:
    """Set the budget after a trim that left `used_size` bytes. Returns whether those are within `limit`.

    The budget is at most the headroom, because other processes see the same free space.
    """
    remaining = min(limit - DISK_BLOCK_SIZE - used_size, get_headroom(limit))
    _BUDGET.fingerprint, _BUDGET.remaining = crc32(directory) ^ limit, remaining
    return remaining >= 0
