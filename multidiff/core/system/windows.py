"""Declares the Windows 10 functions that several modules share. The core uses no C runtime on Windows."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, U16, U32, Bytes, Span, Struct, Words, exported, windows_api

INVALID_HANDLE, INFINITE = -1, 0xFFFFFFFF
GENERIC_READ, FILE_SHARE_ALL, OPEN_EXISTING = 0x80000000, 7, 3
ERROR_GEN_FAILURE, ERROR_HANDLE_EOF = 31, 38
UTF8, MB_ERR_INVALID_CHARS = 65001, 8
MAX_PATH_LENGTH = 32768


class Overlapped(Struct):
    status: int
    transferred: int
    position: int
    event: int


@exported("_DllMainCRTStartup")
def _enter_dll(library: int, reason: U32, reserved: int) -> I32:
    """The DLL's entry point, which the linker requires. There is nothing to initialize."""
    return True


@windows_api("GetLastError")
def get_last_error() -> U32: ...


@windows_api("SetLastError")
def set_last_error(code: U32) -> None: ...


@windows_api("GetProcessHeap")
def get_process_heap() -> int: ...


@windows_api("HeapAlloc")
def heap_alloc(heap: int, flags: U32, size: int) -> int: ...


@windows_api("HeapFree")
def heap_free(heap: int, flags: U32, address: int) -> I32: ...


@windows_api("MultiByteToWideChar")
def multi_byte_to_wide_char(
    code_page: U32, flags: U32, text: int, size: I32, wide: Span[U16], capacity: I32
) -> I32: ...


@windows_api("CreateFileW")
def create_file(
    path: Span[U16], access: U32, sharing: U32, security: int, creation: U32, flags: U32, template: int
) -> int: ...


@windows_api("GetFileSizeEx")
def get_file_size(file: int, size: Words) -> I32: ...


@windows_api("ReadFile")
def read_file(file: int, buffer: Bytes, size: U32, read_size: Words, overlapped: Overlapped) -> I32: ...


@windows_api("CloseHandle")
def close_handle(handle: int) -> I32: ...


@windows_api("GetCurrentProcess")
def get_current_process() -> int: ...


@windows_api("GetCurrentProcessId")
def get_current_process_id() -> U32: ...


@windows_api("GetProcessAffinityMask")
def get_process_affinity_mask(process: int, process_mask: Words, system_mask: Words) -> I32: ...


@windows_api("CreateThread")
def create_thread(security: int, stack_size: int, start: int, argument: int, flags: U32, thread_id: int) -> int: ...


@windows_api("WaitForSingleObject")
def wait_for_single_object(handle: int, milliseconds: U32) -> U32: ...


@windows_api("WaitOnAddress")
def wait_on_address(word: Words, compared_value: Words, size: int, milliseconds: U32) -> I32: ...


@windows_api("WakeByAddressAll")
def wake_by_address_all(word: Words) -> None: ...
