"""The isolated context, in which the loader runs inside a host process without calling any of that process's code.

An allocator or a tool that interposes libc may take the dynamic loader's lock, which the thread that waits for the
loader's workers often holds. The stub therefore binds directly to glibc and gets its memory and threads from the
kernel. It also switches to a private stack, because the caller's may be very small.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated, Any

from multidiff.core.language import I32, I64, U8, Global, Span, Struct, Words, external, helper, inlined
from multidiff.core.language.primitives import address_of, call_on_stack, fill, local, local_span, span_at
from multidiff.core.system import libc, pages

_STACK_SIZE = 1 << 19
_ALLOCATION_HEADER_SIZE = 64
"""Each allocation is preceded by its size, in a separate cache line."""
# VM, FS, FILES, SIGHAND, THREAD, SYSVSEM, PARENT_SETTID and CHILD_CLEARTID.
_THREAD_FLAGS = 0x100 | 0x200 | 0x400 | 0x800 | 0x10000 | 0x40000 | 0x100000 | 0x200000
_ACTION_WORDS = 20
# ILL, TRAP, ABRT, BUS, FPE, SEGV and SYS, which are synchronous and must not be blocked; then
# HUP, INT, QUIT, TERM and TSTP.
_FAULT_SIGNALS, _INTERRUPT_SIGNALS = (4, 5, 6, 7, 8, 11, 31), (1, 2, 3, 15, 20)
_CANCEL_DISABLE = 1


class _IsolationState(Struct):
    is_active: bool


class _SavedThreadState(Struct):
    errno: int
    cancel_state: Annotated[Span[I32], 1]
    mask: Annotated[Words, libc.SIGNAL_SET_WORDS]


_STATE = Global(_IsolationState)


@external("clone")
def _clone(function: int, stack: int, flags: I32, context: int, parent_tid: int, tls: int, child_tid: int) -> I32: ...


@external("sigaction")
def _sigaction(signal: I32, action: int, previous: Words) -> I32: ...


@external("pthread_setcancelstate")
def _set_cancel_state(state: I32, previous: int) -> I32: ...


@helper
def is_active() -> bool:
    """Return True in a stub after its first `run_isolated` call. It is always False in the core's own libraries."""
    return _STATE.is_active


@inlined
def run_isolated(function: Any, context: int) -> bool:
    """Call the callback `function` with `context` on a private stack. Returns False if no stack can be allocated."""
    saved = local(_SavedThreadState)
    _enter_context(saved)
    stack = pages.allocate_pages(_STACK_SIZE)
    if stack:
        call_on_stack(address_of(stack) + len(stack), function, context)
    pages.unmap_pages(stack)
    _leave_context(saved)
    return len(stack) > 0


@helper
def _enter_context(saved: _SavedThreadState) -> None:
    """Save the thread's state in `saved`, disable cancellation and block signals.

    A handler that ran on the private stack could confuse a garbage collector, or exit while the loader's lock is held.
    """
    _STATE.is_active, saved.errno = True, libc.get_errno()
    _set_cancel_state(_CANCEL_DISABLE, address_of(saved.cancel_state))
    blocked, action = local_span(I64, libc.SIGNAL_SET_WORDS), local_span(I64, _ACTION_WORDS)
    fill(blocked, 0xFF)
    for signal in _FAULT_SIGNALS:
        blocked[0] ^= 1 << (signal - 1)
    for signal in _INTERRUPT_SIGNALS:
        has_no_handler = not _sigaction(signal, 0, action) and not action[0]
        blocked[0] ^= has_no_handler << (signal - 1)
    libc.sigprocmask(libc.SIG_BLOCK, blocked, address_of(saved.mask))


@helper
def _leave_context(saved: _SavedThreadState) -> None:
    libc.sigprocmask(libc.SIG_SETMASK, saved.mask, 0)
    _set_cancel_state(saved.cancel_state[0], address_of(saved.cancel_state))
    libc.set_errno(saved.errno)


@helper
def allocate_memory(size: int) -> int:
    memory = pages.allocate_pages(_ALLOCATION_HEADER_SIZE + size)
    if not memory:
        return 0
    span_at(I64, address_of(memory), 1)[0] = len(memory)
    return address_of(memory) + _ALLOCATION_HEADER_SIZE


@helper
def free_memory(address: int) -> None:
    start = address - _ALLOCATION_HEADER_SIZE
    pages.unmap_pages(span_at(U8, start, span_at(I64, start, 1)[0]))


@helper
def start_thread(function: int, context: int) -> int:
    """Start a thread that calls `function`, and return the address of its stack, or 0 on failure.

    glibc does not know the thread, so it shares its creator's errno and must not do file I/O.
    """
    stack = address_of(pages.allocate_pages(_STACK_SIZE))
    if stack and _clone(function, stack + _STACK_SIZE, _THREAD_FLAGS, context, stack, 0, stack) < 0:
        pages.unmap_pages(span_at(U8, stack, _STACK_SIZE))
        return 0
    return stack


@helper
def join_thread(stack: int) -> None:
    """Wait for the thread and free its `stack`. The kernel clears the thread ID at the stack's base on exit."""
    thread_id = span_at(I32, stack, 1)[0]
    while thread_id:
        libc.futex(stack, libc.FUTEX_WAIT, thread_id)
        thread_id = span_at(I32, stack, 1)[0]
    pages.unmap_pages(span_at(U8, stack, _STACK_SIZE))
