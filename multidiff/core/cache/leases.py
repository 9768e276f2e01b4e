"""The locks on the entries of `files/`. Releases 2.0.0 and 3.0.0 take the same locks, so the protocol is fixed.

A process that was given an entry holds a lease, which prevents eviction: a library may be opened again by name long
after it was loaded, as HIP does at its first launch. A lease is a shared lock on one byte of the lease file, so any
number of leases cost one descriptor. A process that builds an entry holds an exclusive lock on the entry's lock file.
"""

from multidiff.core.language import Bytes, helper, runtime_kernel
from multidiff.core.language.primitives import is_windows
from multidiff.core.system import locks

_OFFSET_DIGIT_COUNT = 15


@helper
def _compute_lease_offset(key: Bytes) -> int:
    offset = 0
    for digit in key[:_OFFSET_DIGIT_COUNT]:
        offset = 16 * offset + (digit - ord("0") if digit <= ord("9") else digit - ord("a") + 10)
    return offset


@runtime_kernel
def acquire_lease(lease_file: int, key: Bytes, is_exclusive: bool) -> int:
    """Try to lease the entry with the hexadecimal `key`. Eviction passes `is_exclusive`, which excludes all users."""
    kind = locks.EXCLUSIVE if is_exclusive else locks.SHARED
    return locks.lock_byte(lease_file, _compute_lease_offset(key), kind)


@runtime_kernel
def release_lease(lease_file: int, key: Bytes) -> None:
    locks.unlock_byte(lease_file, _compute_lease_offset(key))


@runtime_kernel
def acquire_build_lock(lock_file: int) -> int:
    """Try to become the only builder of an entry. On Windows, release 3.0.0 locks byte 0."""
    if is_windows():
        return locks.lock_byte(lock_file, 0, locks.EXCLUSIVE)
    return locks.lock_file(lock_file, locks.EXCLUSIVE)


@runtime_kernel
def release_build_lock(lock_file: int) -> None:
    if is_windows():
        locks.unlock_byte(lock_file, 0)
    else:
        locks.unlock_file(lock_file)
