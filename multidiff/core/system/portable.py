"""Portable access to error codes, memory, files and threads. A `file` is a descriptor, or a handle on Windows."""

from multidiff.core.language import I64, U8, U16, Bytes, Words, helper
from multidiff.core.language.primitives import address_of, fill, is_windows, local, local_span, span_at
from multidiff.core.support.words import count_set_bits
from multidiff.core.system import isolation, libc, windows

NO_FILE = -1
_HUGE_PAGE_SIZE = 1 << 21
_MAX_READ_SIZE = 1 << 30
_ALL_WAITERS = 0x7FFFFFFF
_PROCESSOR_SET_WORDS = 16


@helper
def get_last_error() -> int:
    """Return `errno`, or `GetLastError()` on Windows, reduced to one byte."""
    if is_windows():
        code = windows.get_last_error()
        return code if code <= 0xFF else windows.ERROR_GEN_FAILURE
    return libc.get_errno() & 0xFF


@helper
def set_last_error(error_code: int) -> None:
    if is_windows():
        windows.set_last_error(error_code)
    else:
        libc.set_errno(error_code)


@helper
def read_c_string(address: int) -> Bytes:
    """Return the NUL-terminated string at `address`, or an empty span if `address` is null."""
    length = 0
    while address and span_at(U8, address + length, 1)[0]:
        length += 1
    return span_at(U8, address, length)


@helper
def allocate_memory(size: int) -> int:
    """Return the address of `size` new bytes, or 0 if memory is exhausted."""
    if is_windows():
        return windows.heap_alloc(windows.get_process_heap(), 0, size)
    return isolation.allocate_memory(size) if isolation.is_active() else libc.malloc(size)


@helper
def free_memory(address: int) -> None:
    if is_windows():
        windows.heap_free(windows.get_process_heap(), 0, address)
    elif isolation.is_active():
        isolation.free_memory(address)
    else:
        libc.free(address)


@helper
def prefer_huge_pages(address: int, size: int) -> None:
    """Request huge pages for a range, because faults on small pages take a quarter of a large read's time.

    Windows gives huge pages only to privileged processes, so there it does nothing.
    """
    start, end = (address + _HUGE_PAGE_SIZE - 1) & -_HUGE_PAGE_SIZE, (address + size) & -_HUGE_PAGE_SIZE
    if start < end and not is_windows():
        libc.madvise(start, end - start, libc.MADV_HUGEPAGE)


@helper
def open_for_reading(path: int) -> int:
    """Open `path`, a C string that on Windows is UTF-8. Returns NO_FILE on failure."""
    if not is_windows():
        # Without O_NONBLOCK, opening a FIFO would block before the caller could reject it.
        return libc.open_file(path, libc.O_RDONLY | libc.O_CLOEXEC | libc.O_NONBLOCK, 0)
    wide_path = local_span(U16, windows.MAX_PATH_LENGTH)
    if not windows.multi_byte_to_wide_char(
        windows.UTF8, windows.MB_ERR_INVALID_CHARS, path, -1, wide_path, len(wide_path)
    ):
        return NO_FILE
    return windows.create_file(wide_path, windows.GENERIC_READ, windows.FILE_SHARE_ALL, 0, windows.OPEN_EXISTING, 0, 0)


@helper
def close_file(file: int) -> None:
    if is_windows():
        windows.close_handle(file)
    else:
        libc.close(file)


@helper
def get_file_size(file: int) -> int:
    """Return the size of `file`, or a negative value on error."""
    if not is_windows():
        return libc.lseek(file, 0, libc.SEEK_END)
    size = local_span(I64, 1)
    return size[0] if windows.get_file_size(file, size) else -1


@helper
def read_at(file: int, position: int, buffer: Bytes) -> int:
    """Fill `buffer` from `position` in `file`, and return the number of bytes read, or -1 on error.

    The read is short only at the end of the file. On Windows it moves the file pointer.
    """
    read_size, count = 0, 1
    while read_size < len(buffer) and count > 0:
        count = _read_chunk(file, position + read_size, buffer[read_size:])
        read_size += count
    return -1 if count < 0 else read_size


@helper
def _read_chunk(file: int, position: int, buffer: Bytes) -> int:
    size = min(len(buffer), _MAX_READ_SIZE)
    if is_windows():
        overlapped, read_size = local(windows.Overlapped), local_span(I64, 1)
        overlapped.position = position
        has_read = windows.read_file(file, buffer, size, read_size, overlapped)
        return read_size[0] if has_read or windows.get_last_error() == windows.ERROR_HANDLE_EOF else -1
    count = libc.pread(file, buffer, size, position)
    while count < 0 and libc.get_errno() == libc.EINTR:
        count = libc.pread(file, buffer, size, position)
    return count


@helper
def get_process_id() -> int:
    return windows.get_current_process_id() if is_windows() else libc.getpid()


@helper
def count_processors() -> int:
    """Return the number of processors that this process may use, or 0 if it is unknown."""
    affinity_mask, count = local_span(I64, _PROCESSOR_SET_WORDS), 0
    if is_windows():
        windows.get_process_affinity_mask(windows.get_current_process(), affinity_mask, local_span(I64, 1))
    else:
        libc.sched_getaffinity(0, 8 * len(affinity_mask), affinity_mask)
    for word in affinity_mask:
        count += count_set_bits(word)
    return count


@helper
def wait_while_equal(word: Words, value: int, milliseconds: int = windows.INFINITE) -> None:
    """Block until `wake_waiters` is called, if the low 32 bits of `word` equal `value`. It may return spuriously."""
    if is_windows():
        compared_value = local_span(I64, 1)
        compared_value[0] = value
        windows.wait_on_address(word, compared_value, 4, milliseconds)
        return
    timeout = local_span(I64, 2)
    timeout[0], timeout[1] = milliseconds // 1000, milliseconds % 1000 * 1_000_000
    timeout_address = 0 if milliseconds == windows.INFINITE else address_of(timeout)
    libc.futex(address_of(word), libc.FUTEX_WAIT | libc.FUTEX_PRIVATE, value, timeout_address)


@helper
def sleep(milliseconds: int) -> None:
    wait_while_equal(local_span(I64, 1), 0, milliseconds)


@helper
def wake_waiters(word: Words, wakes_all: bool) -> None:
    """Wake at least one of the threads that wait on `word`, or all of them if `wakes_all`."""
    if is_windows():
        windows.wake_by_address_all(word)
    else:
        libc.futex(address_of(word), libc.FUTEX_WAKE | libc.FUTEX_PRIVATE, _ALL_WAITERS if wakes_all else 1)


@helper
def start_threads(function: int, context: int, threads: Words) -> int:
    """Start up to `len(threads)` threads with all signals blocked, store their handles, and return their count."""
    started_count = 0
    if is_windows():
        for _ in threads:
            threads[started_count] = windows.create_thread(0, 0, function, context, 0, 0)
            started_count += threads[started_count] != 0
    elif threads:
        blocked, previous = local_span(I64, libc.SIGNAL_SET_WORDS), local_span(I64, libc.SIGNAL_SET_WORDS)
        fill(blocked, 0xFF)
        libc.sigprocmask(libc.SIG_SETMASK, blocked, address_of(previous))
        while started_count < len(threads) and _start_thread(function, context, threads[started_count:]):
            started_count += 1
        libc.sigprocmask(libc.SIG_SETMASK, previous, 0)
    return started_count


@helper
def _start_thread(function: int, context: int, thread: Words) -> bool:
    if isolation.is_active():
        thread[0] = isolation.start_thread(function, context)
        return thread[0] != 0
    has_threads = address_of(libc.pthread_create) != 0 and address_of(libc.pthread_join) != 0
    return has_threads and not libc.pthread_create(thread, 0, function, context)


@helper
def join_thread(thread: int) -> None:
    if is_windows():
        windows.wait_for_single_object(thread, windows.INFINITE)
        windows.close_handle(thread)
    elif isolation.is_active():
        isolation.join_thread(thread)
    else:
        libc.pthread_join(thread, 0)
