"""Delays `exit` while another thread is inside a hook.

An exit handler of cudart frees the state that such a thread returns to. The original library has the same race for
microseconds, but a rebuild would widen it to seconds. Exit handlers run in reverse order, so one that is registered
from inside a hook runs before the runtime's.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, Struct, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of
from multidiff.core.support.threads import Lock, acquire_lock, release_lock
from multidiff.core.system import libc
from multidiff.core.system.portable import sleep
from multidiff.core.system.process import get_time_microseconds

_GRACE_PERIOD_MS = 50
"""The time that a thread gets to return from the runtime after it has left the hook."""
_MAX_GRACE_PERIODS = 20
"""A thread that never stops loading code must not prevent the exit."""


class ExitGuard(Struct):
    lock: Lock
    """Held while code is rebuilt."""
    is_registered: bool
    last_thread: int
    last_active_time: int


@external("__cxa_atexit")
def _cxa_atexit(handler: int, argument: ExitGuard, owner: ExitGuard) -> I32: ...


@external("__cxa_finalize")
def _cxa_finalize(owner: ExitGuard) -> None: ...


@helper
def record_activity(guard: ExitGuard) -> None:
    guard.last_thread, guard.last_active_time = libc.make_system_call(libc.SYS_GETTID, 0, 0), get_time_microseconds()


@kernel
def register_exit_handler(guard: ExitGuard) -> None:
    """Call this outside the isolated context, because glibc may call the program's allocator."""
    record_activity(guard)
    if not guard.is_registered:
        guard.is_registered = True
        _cxa_atexit(address_of(_wait_for_other_threads), guard, guard)


@kernel
def unregister_exit_handler(guard: ExitGuard) -> None:
    """Run the handler now and remove it, before its code is unmapped. The next call of the hook registers it again."""
    _cxa_finalize(guard)


@callback
def _wait_for_other_threads(guard: ExitGuard) -> None:
    for _ in range(_MAX_GRACE_PERIODS):
        acquire_lock(guard.lock)
        release_lock(guard.lock)
        idle_ms = (get_time_microseconds() - guard.last_active_time) // 1000
        if idle_ms >= _GRACE_PERIOD_MS or guard.last_thread == libc.make_system_call(libc.SYS_GETTID, 0, 0):
            break
        sleep(_GRACE_PERIOD_MS - idle_ms)
    guard.is_registered = False
