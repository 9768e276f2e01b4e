"""The limit on decompressed sizes, which stops decompression bombs."""

import threading

from multidiff.runtime.errors import require
from multidiff.runtime.limits import MIB

# Real packages expand by a factor of 2 to 20. The slack allows for files of zeros.
MAX_EXPANSION, EXPANSION_SLACK = 100, 8192 * MIB


class ExpansionBudget:
    """The number of bytes to which an archive of `stored_size` bytes may expand, with all the archives inside it."""

    def __init__(self, stored_size: int) -> None:
        self._stored_size, self._limit = stored_size, EXPANSION_SLACK + MAX_EXPANSION * stored_size
        self._consumed_size, self._lock = 0, threading.Lock()

    @property
    def is_exceeded(self) -> bool:
        return self._consumed_size > self._limit

    def consume(self, size: int) -> None:
        """Raises Malformed. Call it with a declared `size`, before decompressing that many bytes."""
        with self._lock:
            self._consumed_size += size
            require(
                not self.is_exceeded,
                f"its decompressed size of at least {self._consumed_size} bytes exceeds the limit of {self._limit} "
                f"for an input of {self._stored_size} bytes",
            )
