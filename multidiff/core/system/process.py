"""Access to the current process's environment, clock and standard error."""

# mypy: disable-error-code="empty-body"

from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import I32, I64, U8, U32, Bytes, Words, external, helper
from multidiff.core.language.primitives import address_of, is_windows, local_span
from multidiff.core.support.text import Chars, is_text_equal
from multidiff.core.system.files import write_fully
from multidiff.core.system.portable import NO_FILE, close_file, open_for_reading, read_at, read_c_string
from multidiff.core.system.win32 import process as win32
from multidiff.core.system.win32.security import TRUSTED

STANDARD_ERROR = 2
_CLOCK_MONOTONIC = 1
_BOOT_ID_PATH, _BOOT_ID_SIZE = "/proc/sys/kernel/random/boot_id", 40


@external("secure_getenv")
def _secure_getenv(name: Chars) -> int: ...


@external("getenv")
def _getenv(name: Chars) -> int: ...


@external("clock_gettime")
def _clock_gettime(clock: I32, time: Words) -> I32: ...


@external("geteuid")
def _geteuid() -> U32: ...


@helper
def get_user_id() -> int:
    return TRUSTED if is_windows() else _geteuid()


@helper
def get_variable(name: Chars) -> Bytes:
    """Return the environment variable `name`. It is empty if unset, and in a set-user-ID or similar process."""
    return win32.get_variable(name) if is_windows() else read_c_string(_secure_getenv(name))


@helper
def is_true_value(value: Bytes) -> bool:
    return len(value) > 0 and not is_text_equal(value, "0")


@helper
def is_variable_enabled(name: Chars) -> bool:
    """Return whether the variable `name` is true, even in a privileged process: the GPU runtimes read it there."""
    return is_true_value(win32.get_variable(name) if is_windows() else read_c_string(_getenv(name)))


@helper
def get_time_microseconds() -> int:
    if is_windows():
        return win32.get_time_ticks() // win32.TICKS_PER_MICROSECOND
    time = local_span(I64, 2)
    _clock_gettime(_CLOCK_MONOTONIC, time)
    return time[0] * 1_000_000 + time[1] // 1000


@helper
def get_boot_id() -> int:
    """Return a value that changes when the machine reboots."""
    if is_windows():
        return win32.get_boot_minute()
    text, file = local_span(U8, _BOOT_ID_SIZE), open_for_reading(address_of(_BOOT_ID_PATH))
    if file != NO_FILE:
        read_at(file, 0, text)
        close_file(file)
    return crc32(text)


@helper
def write_to_standard_error(text: Chars) -> None:
    write_fully(win32.get_standard_error() if is_windows() else STANDARD_ERROR, text)
