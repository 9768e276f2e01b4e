"""Raising and inspecting failures, which unwind to the nearest `attempt`. `runtime/core.py` defines their bit fields.

A failure is one word, so that it can be returned in a register and stored with an atomic operation. The two values of
its message do not fit in that word. They go into a global ring buffer, and the word holds their sequence number.
"""

from typing import Annotated

from multidiff.core.language import Global, Span, Struct, Words, helper, inlined, kernel
from multidiff.core.language.primitives import address_of, atomic_add, attempt, fail, unlikely
from multidiff.core.system.portable import get_last_error
from multidiff.runtime.core import DAMAGED, DETAIL_SHIFT, ERRNO_LIMIT, STATUS_SHIFT, SYSTEM_ERROR

RING_SIZE = 128
"""The values of this many failures are retained. An older failure keeps its status and message, but not its values."""
_DETAIL_LIMIT = 1 << (STATUS_SHIFT - DETAIL_SHIFT)
_WITHOUT_STATUS = (1 << STATUS_SHIFT) - 1
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x2545F491, 0x5851F42D


class _SavedValues(Struct):
    first: int
    second: int
    checksum: int
    """Covers the values and their failure, so a reader detects an overwritten or torn slot without taking a lock."""


class _ValueRing(Struct):
    write_count: Annotated[Words, 1]
    slots: Annotated[Span[_SavedValues], RING_SIZE]


_RING = Global(_ValueRing)


@inlined
def _make_failure(status: int, message: str) -> int:
    return (status << STATUS_SHIFT) | address_of(message)


@inlined
def _get_detail(failure: int) -> int:
    return (failure & _WITHOUT_STATUS) >> DETAIL_SHIFT


@inlined
def _compute_checksum(failure: int, first: int, second: int) -> int:
    return (failure & _WITHOUT_STATUS) + first * _FIRST_MULTIPLIER + second * _SECOND_MULTIPLIER


@kernel
def _fail_with_values(failure: int, first: int, second: int) -> None:
    sequence_number = ERRNO_LIMIT + atomic_add(_RING.write_count, 0, 1) % (_DETAIL_LIMIT - ERRNO_LIMIT)
    failure |= sequence_number << DETAIL_SHIFT
    slot = _RING.slots[sequence_number % RING_SIZE]
    slot.first, slot.second, slot.checksum = first, second, _compute_checksum(failure, first, second)
    fail(failure)


@inlined
def require_status(condition: bool, status: int, message: str, first: int = 0, second: int = 0) -> None:
    """Fail with `status` unless `condition` holds. `first` and `second` replace each `{}` of the constant `message`."""
    if unlikely(not condition):
        failure = _make_failure(status, message)
        if first | second:
            # Setting the status again tells the optimiser that this path never rejoins the caller's code.
            failure = attempt(_fail_with_values, failure, first, second) | (status << STATUS_SHIFT)
        fail(failure)


@inlined
def require(condition: bool, message: str, first: int = 0, second: int = 0) -> None:
    """`require_status` with the status DAMAGED, which Python raises as `Malformed`."""
    require_status(condition, DAMAGED, message, first, second)


@inlined
def require_system(has_succeeded: bool, message: str) -> None:
    """Fail with SYSTEM_ERROR and the calling thread's errno unless `has_succeeded`."""
    if unlikely(not has_succeeded):
        fail(_make_failure(SYSTEM_ERROR, message) | ((get_last_error() & (ERRNO_LIMIT - 1)) << DETAIL_SHIFT))


@inlined
def get_status(failure: int) -> int:
    return failure >> STATUS_SHIFT


@inlined
def replace_status(failure: int, status: int) -> int:
    return (status << STATUS_SHIFT) | (failure & _WITHOUT_STATUS)


@inlined
def get_errno(failure: int) -> int:
    return _get_detail(failure) if _get_detail(failure) < ERRNO_LIMIT else 0


@inlined
def get_message_address(failure: int) -> int:
    """Return the address of the unformatted message, a C string. `format_failure` inserts the values."""
    return failure & ((1 << DETAIL_SHIFT) - 1)


@helper
def get_values(failure: int) -> tuple[bool, int, int]:
    """Return whether the values of `failure` are still in the ring buffer, and the two values."""
    if _get_detail(failure) < ERRNO_LIMIT:
        return True, 0, 0
    slot = _RING.slots[_get_detail(failure) % RING_SIZE]
    first, second = slot.first, slot.second
    return slot.checksum == _compute_checksum(failure, first, second), first, second
