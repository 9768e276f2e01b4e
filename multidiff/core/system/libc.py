"""Declares the C library functions that several modules share. The core uses only what glibc 2.17 provides."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, Bytes, Words, external, helper
from multidiff.core.language.primitives import is_machine, span_at

EINTR, EWOULDBLOCK, EACCES, EFAULT, EROFS = 4, 11, 13, 14, 30
O_RDONLY, O_NONBLOCK, O_CLOEXEC = 0, 0x800, 0x80000
MAP_PRIVATE, MAP_ANONYMOUS, MAP_FAILED = 2, 0x20, -1
MADV_HUGEPAGE = 14
SEEK_END = 2
SIG_BLOCK, SIG_SETMASK, SIGNAL_SET_WORDS = 0, 2, 16
AT_PAGESZ, AT_HWCAP = 6, 16
FUTEX_WAIT, FUTEX_WAKE, FUTEX_PRIVATE = 0, 1, 0x80
_FUTEX_WAKE_OP, _FUTEX_OP_ADD_ZERO = 5, 1 << 28
SYS_FUTEX, SYS_GETTID, SYS_WRITE = (202, 98), (186, 178), (1, 64)
"""Each system call's number on x86-64 and on AArch64."""


@external("__errno_location")
def _errno_location() -> int: ...


@helper
def get_errno() -> int:
    return span_at(I32, _errno_location(), 1)[0]


@helper
def set_errno(error_code: int) -> None:
    span_at(I32, _errno_location(), 1)[0] = error_code


@external("malloc")
def malloc(size: int) -> int: ...


@external("free")
def free(address: int) -> None: ...


@external("mmap")
def mmap(address: int, size: int, protection: I32, flags: I32, descriptor: I32, offset: int) -> int: ...


@external("munmap")
def munmap(address: int, size: int) -> I32: ...


@external("madvise")
def madvise(address: int, size: int, advice: I32) -> I32: ...


@external("open")
def open_file(path: int, flags: I32, mode: I32) -> I32: ...


@external("close")
def close(descriptor: I32) -> I32: ...


@external("lseek")
def lseek(descriptor: I32, offset: int, origin: I32) -> int: ...


@external("pread")
def pread(descriptor: I32, buffer: Bytes, size: int, offset: int) -> int: ...


@external("getpid")
def getpid() -> I32: ...


@external("syscall")
def _syscall(number: int, first: int, second: int, third: int, fourth: int, fifth: int, sixth: int) -> int: ...


@helper
def make_system_call(
    numbers: tuple[int, int], first: int, second: int, third: int = 0, fourth: int = 0, fifth: int = 0, sixth: int = 0
) -> int:
    """Make a system call. `numbers` holds its number on x86-64 and on AArch64."""
    return _syscall(numbers[0] if is_machine("x86_64") else numbers[1], first, second, third, fourth, fifth, sixth)


@helper
def futex(address: int, operation: int, value: int, timeout_address: int = 0) -> None:
    make_system_call(SYS_FUTEX, address, operation, value, timeout_address)


@helper
def is_writable(address: int) -> bool:
    """Make the kernel add 0 to the word at `address`, which fails without a signal if the page is read-only."""
    return make_system_call(SYS_FUTEX, address, _FUTEX_WAKE_OP | FUTEX_PRIVATE, 0, 0, address, _FUTEX_OP_ADD_ZERO) >= 0


@external("sched_getaffinity")
def sched_getaffinity(process: I32, size: int, mask: Words) -> I32: ...


@external("sigprocmask")
def sigprocmask(how: I32, mask: Words, previous: int) -> I32: ...


@external("getauxval")
def getauxval(kind: int) -> int: ...


# Before glibc 2.34 these are in libpthread. If the program has not loaded it, the core uses one thread.
@external("pthread_create", is_weak=True)
def pthread_create(thread: Words, attributes: int, start: int, argument: int) -> I32: ...


@external("pthread_join", is_weak=True)
def pthread_join(thread: int, result: int) -> I32: ...
