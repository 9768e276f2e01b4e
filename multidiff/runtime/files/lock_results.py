"""The results of the core's lock requests, which kernels and Python both test."""

LOCK_ACQUIRED, LOCK_BUSY, LOCK_UNSUPPORTED = range(3)
