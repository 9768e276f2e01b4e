"""The callbacks that intercept cudart's calls.

cudart looks up the driver's `cuGetProcAddress` with `dlsym`, and all other functions with that. A detour of `dlsym` can
therefore replace `cuInit`, after which CUDA 11 reads every container, and `cuLibraryLoadData`, to which CUDA 12 and 13
pass each wrapper when its kernels are first needed.

A shared cudart may have looked up the driver before it was hooked, or be doing so on another thread. That is checked at
load, and again when cudart calls `getenv`, which it does after `cuInit` and before it reads any container.
"""

# mypy: disable-error-code="empty-body"

from typing import Annotated

from multidiff.core.language import I32, I64, U32, Global, Struct, Words, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of, call_at, jump_to, local, span_at, struct_at
from multidiff.core.loader.gpus import GpuSet, select_every_gpu
from multidiff.core.loader.hooks import cuda_driver, cuda_tables
from multidiff.core.loader.hooks.memory_reserve import fill_reserve, release_reserve
from multidiff.core.loader.hooks.subscriptions import Hook, log_missing_stack, notify_subscribers, run_hook
from multidiff.core.loader.hooks.thunks import Thunk, get_next_function
from multidiff.core.loader.library import may_point_to_placeholder
from multidiff.core.loader.process.objects import LoadedObject, find_definition
from multidiff.core.loader.process.symbols import equals_string
from multidiff.core.support.failures import get_status
from multidiff.core.support.threads import acquire_lock, release_lock
from multidiff.runtime.core import NO_MEMORY

_INIT, _LOAD_LIBRARY, _GET_ADDRESS, _GET_ADDRESS_V2, _FUNCTION_COUNT = range(5)
"""The intercepted driver functions, as indexes into `CudaHook.originals`."""
_NOT_INTERCEPTED = -1
_FIRST_VERSION_WITH_V2 = 12000
_RTLD_DEFAULT, _RTLD_NEXT = 0, -1
_CUDA_ERROR_OUT_OF_MEMORY = 2


class CudaHook(Struct):
    hook: Hook
    originals: Annotated[Words, _FUNCTION_COUNT]
    """The driver's implementation of each intercepted function, once cudart has looked it up."""
    fallback_get_address: int
    """The `cuGetProcAddress` of the handle that was last passed to `dlsym`."""
    was_jit_forced: bool
    """Recorded in `cuInit`, where the driver reads its environment variables."""
    runtime: LoadedObject
    """The hooked cudart, if it is shared."""
    driver: LoadedObject
    """libcuda, if it was loaded before the hook was installed."""
    is_dlsym_interposed: bool
    """A tool may have given cudart pointers that do not lead into `driver`."""


class _LoadRequest(Struct):
    wrapper: int
    failure: int


CUDA_HOOK = Global(CudaHook)


@external("dlsym")
def _dlsym(handle: int, name: int) -> int: ...


@external("cuInit")
def _cu_init(flags: U32) -> I32: ...


@helper
def _find_interceptor(name: int, version: int) -> tuple[int, int]:
    """Return the index and the callback for the C string `name`. `version` is the argument of `cuGetProcAddress`."""
    for function_name, min_version, index, interceptor in (
        ("cuInit", 0, _INIT, address_of(_intercept_init)),
        ("cuLibraryLoadData", 0, _LOAD_LIBRARY, address_of(_intercept_load_library)),
        ("cuGetProcAddress_v2", 0, _GET_ADDRESS_V2, address_of(_intercept_get_address_v2)),
        ("cuGetProcAddress", _FIRST_VERSION_WITH_V2, _GET_ADDRESS_V2, address_of(_intercept_get_address_v2)),
        ("cuGetProcAddress", 0, _GET_ADDRESS, address_of(_intercept_get_address)),
    ):
        if name and version >= min_version and equals_string(name, function_name):
            return index, interceptor
    return _NOT_INTERCEPTED, 0


@kernel
def _substitute_function(name: int, version: int, function: int) -> int:
    """Record the driver's `function`, and return the address that cudart is to call instead."""
    index, interceptor = _find_interceptor(name, version)
    if not interceptor or function in (0, interceptor):
        return function
    CUDA_HOOK.originals[index] = function
    return interceptor


@callback
def intercept_dlsym(handle: int, name: int, thunk: Thunk) -> int:
    """Other lookups are forwarded by a jump, because the result of `dlsym` depends on its return address."""
    dlsym = get_next_function(thunk)
    if handle in (_RTLD_DEFAULT, _RTLD_NEXT) or not _find_interceptor(name, 0)[1]:
        jump_to(dlsym)
    # A library may call the driver itself, before its static cudart has looked up `cuGetProcAddress`.
    CUDA_HOOK.fallback_get_address = call_at(dlsym, _dlsym, handle, address_of("cuGetProcAddress"))
    return _substitute_function(name, 0, call_at(dlsym, _dlsym, handle, name))


@helper
def _forward_get_address(index: int, name: int, result: int, version: int, flags: int, status: int) -> int:
    function = span_at(I64, result, 1)
    error = call_at(CUDA_HOOK.originals[index], cuda_driver.get_proc_address, name, function, version, flags, status)
    if not error and result:
        function[0] = _substitute_function(name, version, function[0])
    return error


@callback
def _intercept_get_address(name: int, result: int, version: I32, flags: int) -> I32:
    return _forward_get_address(_GET_ADDRESS, name, result, version, flags, 0)


@callback
def _intercept_get_address_v2(name: int, result: int, version: I32, flags: int, status: int) -> I32:
    return _forward_get_address(_GET_ADDRESS_V2, name, result, version, flags, status)


@callback
def _intercept_init(flags: U32) -> I32:
    CUDA_HOOK.was_jit_forced |= cuda_driver.is_jit_forced()
    error = call_at(CUDA_HOOK.originals[_INIT], _cu_init, flags)
    if not error:
        _load_code(0)
    return error


@callback
def _intercept_load_library(
    library: int,
    wrapper: int,
    jit_options: int,
    jit_values: int,
    jit_option_count: int,
    library_options: int,
    library_values: int,
    library_option_count: int,
) -> I32:
    """Passing a placeholder on would make cudart fail the kernels of other containers too."""
    if wrapper and not _load_code(wrapper):
        return _CUDA_ERROR_OUT_OF_MEMORY
    jump_to(CUDA_HOOK.originals[_LOAD_LIBRARY])
    return 0


@kernel
def _load_code(wrapper: int) -> bool:
    """Notify the subscribers, and return False if a container is missing for lack of memory."""
    hook, request = CUDA_HOOK.hook, local(_LoadRequest)
    request.wrapper = wrapper
    release_reserve(hook.reserve)
    has_run = run_hook(hook, _load_code_in_isolation, address_of(request))
    if hook.first:
        fill_reserve(hook.reserve)
    if has_run:
        return get_status(request.failure) != NO_MEMORY
    if wrapper and not may_point_to_placeholder(wrapper):
        return True
    log_missing_stack(hook)
    return False


@callback
def _load_code_in_isolation(context: int) -> int:
    hook, request, queried_gpus = CUDA_HOOK.hook, struct_at(_LoadRequest, context), local(GpuSet)
    _query_driver_once(queried_gpus)
    acquire_lock(hook.guard.lock)
    request.failure = notify_subscribers(hook, hook.present_gpus if hook.has_started else queried_gpus, request.wrapper)
    release_lock(hook.guard.lock)
    return 0


@helper
def _query_driver_once(queried_gpus: GpuSet) -> None:
    """The lock is not held during the query, because a tool's callback in the driver may load a library."""
    hook, originals = CUDA_HOOK.hook, CUDA_HOOK.originals
    get_address = originals[_GET_ADDRESS_V2] or originals[_GET_ADDRESS] or CUDA_HOOK.fallback_get_address
    if not hook.has_started and cuda_driver.query_gpus(get_address, queried_gpus):
        if CUDA_HOOK.was_jit_forced:
            select_every_gpu(queried_gpus, cuda_driver.JIT_IS_FORCED)
        acquire_lock(hook.guard.lock)
        if not hook.has_started:
            hook.present_gpus, hook.has_started = queried_gpus, True
        release_lock(hook.guard.lock)


@callback
def intercept_getenv(name: int, unused: int, thunk: Thunk) -> int:
    _run_late_attachment()
    jump_to(get_next_function(thunk))
    return 0


@kernel
def _run_late_attachment() -> None:
    if not run_hook(CUDA_HOOK.hook, attach_to_started_runtime, 0):
        log_missing_stack(CUDA_HOOK.hook)


@callback
def attach_to_started_runtime(unused: int) -> int:
    """Replace a `cuLibraryLoadData` that cudart has saved already or, failing that, load all subscribers' code."""
    cuda, hook, originals = CUDA_HOOK, CUDA_HOOK.hook, CUDA_HOOK.originals
    if not cuda.is_dlsym_interposed and not cuda_tables.has_pointer_into(cuda.runtime, cuda.driver):
        return 0
    load_library = find_definition(cuda.driver, "cuLibraryLoadData")
    originals[_LOAD_LIBRARY] = originals[_LOAD_LIBRARY] or load_library
    originals[_GET_ADDRESS] = originals[_GET_ADDRESS] or find_definition(cuda.driver, "cuGetProcAddress")
    replaceable = load_library if originals[_LOAD_LIBRARY] == load_library else 0
    if not cuda_tables.replace_function(cuda.runtime, replaceable, address_of(_intercept_load_library)):
        _query_driver_once(local(GpuSet))
        acquire_lock(hook.guard.lock)
        if hook.has_started:
            hook.present_gpus.is_eager = True
            notify_subscribers(hook, hook.present_gpus, 0)
        release_lock(hook.guard.lock)
    return 0
