"""Locks, condition variables and worker threads. Only thread creation needs libpthread, which is optional."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from multidiff.core.language import I64, Struct, Words, external, helper, kernel
from multidiff.core.language.primitives import atomic_add, call_at, compare_and_swap, local_span
from multidiff.core.system import portable
from multidiff.runtime.limits import MAX_DEFAULT_THREADS

_MAX_THREADS = 1024


class Lock(Struct):
    holder: Annotated[Words, 1]
    """The holder's process ID, so that a forked child can detect a lock that none of its threads will release."""


class Condition(Struct):
    count: Annotated[Words, 1]


@external("start")
def _start_thread(context: int) -> int: ...


@helper
def acquire_lock(lock: Lock) -> bool:
    """Return False if `lock` was held when this process was forked, so the data that it guards may be inconsistent."""
    process_id, expected = portable.get_process_id(), 0
    holder = compare_and_swap(lock.holder, 0, expected, process_id)
    while holder != expected:
        expected = 0 if holder == process_id else holder
        if holder == process_id:
            portable.wait_while_equal(lock.holder, holder)
        holder = compare_and_swap(lock.holder, 0, expected, process_id)
    return expected == 0


@helper
def release_lock(lock: Lock) -> None:
    atomic_add(lock.holder, 0, -lock.holder[0])
    portable.wake_waiters(lock.holder, False)


@helper
def wait_for_condition(condition: Condition, lock: Lock) -> None:
    """Release `lock`, wait for a notification and reacquire `lock`. Spurious wakeups are possible."""
    count = condition.count[0]
    release_lock(lock)
    portable.wait_while_equal(condition.count, count)
    acquire_lock(lock)


@helper
def notify_all(condition: Condition) -> None:
    atomic_add(condition.count, 0, 1)
    portable.wake_waiters(condition.count, True)


@kernel
def get_default_thread_count() -> int:
    return min(portable.count_processors() or MAX_DEFAULT_THREADS, MAX_DEFAULT_THREADS)


@kernel
def run_on_threads(function_address: int, context: int, thread_count: int) -> None:
    """Call the `callback` at `function_address` with `context` on this thread and up to `thread_count - 1` others.

    Return once all have finished. If thread creation fails, fewer threads run. The new threads block the program's
    signals.
    """
    threads = local_span(I64, _MAX_THREADS)
    started_count = portable.start_threads(
        function_address, context, threads[: max(0, min(thread_count - 1, _MAX_THREADS))]
    )
    call_at(function_address, _start_thread, context)
    for thread in threads[:started_count]:
        portable.join_thread(thread)
