"""Access to the current process's environment and clocks, and a way to run a callback on a large stack."""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import (
    I32,
    I64,
    U16,
    U32,
    Bytes,
    Global,
    Span,
    Struct,
    Words,
    callback,
    external,
    helper,
    kernel,
    windows_api,
)
from multidiff.core.language.primitives import address_of, assembly, call_at, compare_and_swap, local, local_span
from multidiff.core.support.text import PATH_MAX, Text
from multidiff.core.system.win32.text import convert_to_utf8, convert_to_utf16

_MAX_VARIABLE_COUNT, _MAX_NAME_LENGTH = 12, 64
_STANDARD_ERROR = -12
_STACK_SIZE, _KEEP_FLOATING_POINT = 1 << 19, 1
TICKS_PER_MICROSECOND, _TICKS_PER_MILLISECOND, _TICKS_PER_MINUTE = 10, 10_000, 600_000_000


class _VariableCache(Struct):
    """Each requested variable has a dedicated slot, because the caller holds only a span of its value."""

    names: Annotated[Words, _MAX_VARIABLE_COUNT]
    values: Annotated[Span[Text], _MAX_VARIABLE_COUNT]


class _FiberCall(Struct):
    function: int
    context: int
    caller_fiber: int


_VARIABLES = Global(_VariableCache)


@windows_api("GetEnvironmentVariableW")
def _get_environment_variable(name: Span[U16], buffer: Span[U16], capacity: U32) -> U32: ...


@windows_api("GetModuleFileNameW")
def _get_module_file_name(module: int, buffer: Span[U16], capacity: U32) -> U32: ...


@windows_api("GetStdHandle")
def _get_standard_handle(stream: I32) -> int: ...


@windows_api("GetSystemTimePreciseAsFileTime")
def _get_time(ticks: Words) -> None: ...


@windows_api("GetTickCount64")
def _get_uptime_milliseconds() -> int: ...


@windows_api("GetCurrentThreadStackLimits")
def _get_stack_limits(low: Words, high: Words) -> None: ...


@windows_api("IsThreadAFiber")
def _is_fiber() -> I32: ...


@windows_api("ConvertThreadToFiberEx")
def _convert_to_fiber(context: int, flags: U32) -> int: ...


@windows_api("ConvertFiberToThread")
def _convert_to_thread() -> I32: ...


@windows_api("CreateFiberEx")
def _create_fiber(committed: int, reserved: int, flags: U32, start: int, context: _FiberCall) -> int: ...


@windows_api("SwitchToFiber")
def _switch_to_fiber(fiber: int) -> None: ...


@windows_api("DeleteFiber")
def _delete_fiber(fiber: int) -> None: ...


@external("work")
def _callback_prototype(context: int) -> int: ...


@kernel
def get_variable(name: Bytes) -> Bytes:
    wide, key = local_span(U16, PATH_MAX), crc32(name) | 1
    size = _get_environment_variable(convert_to_utf16(name, local_span(U16, _MAX_NAME_LENGTH)), wide, len(wide))
    for slot in range(_MAX_VARIABLE_COUNT if 0 < size < len(wide) else 0):
        if compare_and_swap(_VARIABLES.names, slot, 0, key) in (0, key):
            return convert_to_utf8(wide[:size], _VARIABLES.values[slot])
    return name[:0]


@helper
def get_module_path(module: int, path: Text) -> Bytes:
    wide = local_span(U16, PATH_MAX)
    return convert_to_utf8(wide[: _get_module_file_name(module, wide, len(wide))], path)


@helper
def get_standard_error() -> int:
    return _get_standard_handle(_STANDARD_ERROR)


@helper
def get_time_ticks() -> int:
    """Return the system time in units of 100 nanoseconds."""
    now = local_span(I64, 1)
    _get_time(now)
    return now[0]


@helper
def get_boot_minute() -> int:
    """Return the boot time in minutes. Setting the clock changes it too, which only causes a revalidation."""
    return (get_time_ticks() - _get_uptime_milliseconds() * _TICKS_PER_MILLISECOND) // _TICKS_PER_MINUTE


@kernel
def run_on_large_stack(function: int, context: int) -> bool:
    """Call the callback `function`, in a new fiber if the current stack has too little free space."""
    fiber_call, limits = local(_FiberCall), local_span(I64, 2)
    _get_stack_limits(limits, limits[1:])
    if limits[0] + _STACK_SIZE < address_of(fiber_call) < limits[1]:
        call_at(function, _callback_prototype, context)
        return True
    was_fiber, fiber_call.function, fiber_call.context = _is_fiber(), function, context
    fiber_call.caller_fiber = _get_current_fiber() if was_fiber else _convert_to_fiber(0, _KEEP_FLOATING_POINT)
    fiber = (
        _create_fiber(0, 2 * _STACK_SIZE, _KEEP_FLOATING_POINT, address_of(_run_fiber), fiber_call)
        if fiber_call.caller_fiber
        else 0
    )
    if fiber:
        _switch_to_fiber(fiber)
        _delete_fiber(fiber)
    if fiber_call.caller_fiber and not was_fiber:
        _convert_to_thread()
    return fiber != 0


@helper
def _get_current_fiber() -> int:
    """Read the current fiber from the thread environment block, because GetCurrentFiber is a macro."""
    return assembly("x86_64", "movq %gs:0x20, $0", "=r", 1)[0]


@callback
def _run_fiber(fiber_call: _FiberCall) -> None:
    call_at(fiber_call.function, _callback_prototype, fiber_call.context)
    _switch_to_fiber(fiber_call.caller_fiber)
