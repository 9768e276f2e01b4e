"""Loading the native core, and calling its kernels."""

import ctypes
import errno
import functools
import mmap
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from . import system
from .errors import Malformed

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), f"libmultidiff{system.LIBRARY_SUFFIX}")
ENTRY_PREFIX = "mdiff_private."

OK, DAMAGED, NOT_AN_ARCHIVE, NEWER, NO_MEMORY = range(5)
SYSTEM_ERROR, BAD_ARGUMENT, UNSUPPORTED, NOT_FOUND, WRONG_BASE = range(5, 10)
"""The status codes, numbered as in `multidiff.h`."""
DAMAGED_BASE = "a block in the base archive is damaged"
"""The only message that reports damage in another file: the update's base."""
STATUS_SHIFT, DETAIL_SHIFT = 59, 48
"""A failure is one word. From the top, its fields are a status, a detail and the address of a constant message."""
ERRNO_LIMIT = 256
"""A detail below this limit is an errno. Any other is the sequence number of the message's values."""
_MAX_MESSAGE_LENGTH = 512

Buffer: TypeAlias = "bytes | bytearray | memoryview | array[int] | mmap.mmap"

_SIMPLE_BUFFER, _READ_ONLY = 0, 0x100


class CoreError(Exception):
    """A failure of the core with a status other than DAMAGED. Like Malformed, it never reaches the public API."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Buffer(ctypes.Structure):
    """CPython's `Py_buffer`, which is the only way to get the address of a read-only buffer."""

    _fields_ = (
        ("address", ctypes.c_int64),
        ("owner", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("rest", ctypes.c_int64 * 8),
    )


def _format_message(failure: int, library: str) -> str:
    message = ctypes.string_at(failure & ((1 << DETAIL_SHIFT) - 1))
    if b"{}" in message:  # The values are stored in the library that raised the failure.
        buffer = bytearray(_MAX_MESSAGE_LENGTH)
        message = bytes(
            buffer[: call_entry(library, ENTRY_PREFIX + "format_failure", (failure, *get_span(buffer)), 1)[0]]
        )
    return message.decode()


def select_library(path: str) -> None:
    """Use the core at `path`. An sdist calls this before any kernel, since it has a core for each machine."""
    global LIBRARY
    LIBRARY = path


def make_exception(failure: int, library: str | None = None) -> Exception:
    status, detail = divmod(failure >> DETAIL_SHIFT, 1 << (STATUS_SHIFT - DETAIL_SHIFT))
    message = _format_message(failure, library or LIBRARY)
    if status == SYSTEM_ERROR:
        return system.create_os_error(detail) if 0 < detail < ERRNO_LIMIT else OSError(errno.EIO, message)
    return (
        Malformed(message)
        if status == DAMAGED
        else MemoryError()
        if status == NO_MEMORY
        else CoreError(status, message)
    )


@functools.cache
def _load_entry(library: str, symbol: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)((symbol, ctypes.CDLL(library)))


def call_entry(library: str, symbol: str, arguments: Sequence[int], result_count: int) -> Sequence[int]:
    """Call a kernel's entry point, which replaces an array of argument words with `result_count` result words."""
    words = array("q", [*arguments, *[0] * (max(result_count, 1) - len(arguments))])
    if failure := _load_entry(library, symbol)(words.buffer_info()[0]):
        raise make_exception(failure, library)
    return words


def call_kernel(name: str, arguments: Sequence[int], result_count: int) -> Sequence[int]:
    """Call a `runtime_kernel`. Only the generated `kernels` module, which has the signatures, uses this function."""
    return call_entry(LIBRARY, ENTRY_PREFIX + name, arguments, result_count)


def get_span(buffer: Buffer, element_size: int = 1) -> tuple[int, int]:
    """Return the address and element count of `buffer`, which are valid until the caller resizes or frees it."""
    view = _Buffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), ctypes.byref(view), _SIMPLE_BUFFER)
    address, size = view.address, view.size
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(view))
    if size % element_size:
        raise ValueError(f"a buffer of {size} bytes is not an array of {element_size}-byte elements")
    return address, size // element_size


def view_memory(address: int, size: int) -> memoryview:
    """Return a read-only view of the core's memory, which is invalid once that memory is freed."""
    return _create_memoryview(address, size, _READ_ONLY) if size else memoryview(b"")


def read_words(address: int, count: int) -> list[int]:
    return view_memory(address, 8 * count).cast("q").tolist() if count else []


def read_records(address: int, count: int, record_format: struct.Struct) -> Iterator[tuple[Any, ...]]:
    return record_format.iter_unpack(view_memory(address, count * record_format.size))


def allocate_bytes(size: int) -> bytes:
    """Return uninitialised bytes for the core to fill before they are shared, which avoids copying the result."""
    return _create_bytes(None, size)


_create_memoryview = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_create_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
