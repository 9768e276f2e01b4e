"""Hooks a static or a shared cudart, and subscribes a library to it.

Each function returns an empty string on success, and otherwise the reason why the library's code cannot be deferred.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import U8, Span, external, helper, kernel
from multidiff.core.language.primitives import address_of, call_at, local, span_at, struct_at
from multidiff.core.loader.gpus import GpuSet
from multidiff.core.loader.hooks import cuda_driver, cuda_tables
from multidiff.core.loader.hooks.cuda_calls import (
    CUDA_HOOK,
    CudaHook,
    attach_to_started_runtime,
    intercept_dlsym,
    intercept_getenv,
)
from multidiff.core.loader.hooks.detours import find_detour, install_detour
from multidiff.core.loader.hooks.resident import create_resident_stub
from multidiff.core.loader.hooks.subscriptions import subscribe
from multidiff.core.loader.library import LoadedLibrary
from multidiff.core.loader.manifest.layout import FOR_CUDA
from multidiff.core.loader.process import objects
from multidiff.core.loader.process.imports import Namespace, find_exporter
from multidiff.core.loader.process.objects import LoadedObject
from multidiff.core.loader.process.symbols import is_glibc
from multidiff.core.support.text import Chars, find_substring
from multidiff.runtime.formats import elf

MIN_VERSION, FIRST_LAZY_VERSION, MAX_VERSION = 11, 12, 13
"""The tested major versions of cudart. No check can prove that a later one will call the hook."""
UNKNOWN_RUNTIME = "its code is not registered with a known CUDA runtime"
_CANNOT_HOOK = "its CUDA runtime cannot be hooked"


@external("callback")
def _callback(context: int) -> int: ...


@kernel
def subscribe_to_static_cudart(library: LoadedLibrary, namespace: Namespace) -> Chars:
    """The hook stays in the library's own stub, because the runtime is unloaded with the library."""
    route = library.provider.row.cuda_route
    if objects.is_main_program(library.loaded) and _is_driver_initialized(namespace.objects):
        return "its CUDA runtime may have been called before its first constructor"
    plt = span_at(U8, library.loaded.bias + route.plt.start, route.plt.count)
    if not install_detour(library.loaded, "dlsym", address_of(intercept_dlsym), 0, plt, library.region):
        return _CANNOT_HOOK
    subscribe(CUDA_HOOK.hook, library, FOR_CUDA, route.major_version >= FIRST_LAZY_VERSION)
    return ""


@kernel
def subscribe_to_shared_cudart(library: LoadedLibrary, runtime: LoadedObject, namespace: Namespace) -> Chars:
    """`runtime` is the object that receives the library's registration calls, or null."""
    version = objects.get_major_version(runtime, "libcudart")
    is_lazy = version >= FIRST_LAZY_VERSION
    if not MIN_VERSION <= version <= MAX_VERSION:
        return UNKNOWN_RUNTIME
    if not find_detour(runtime, "dlsym"):
        # A shim that only has cudart's soname does not name the driver's functions.
        if not _has_constant(runtime, "cuLibraryLoadData" if is_lazy else "cuGetProcAddress"):
            return UNKNOWN_RUNTIME
        _hook_shared_cudart(library, runtime, namespace)
    thunk = find_detour(runtime, "dlsym")
    if not thunk:
        return _CANNOT_HOOK
    subscribe(struct_at(CudaHook, thunk.context).hook, library, FOR_CUDA, is_lazy)
    return ""


@helper
def _hook_shared_cudart(library: LoadedLibrary, runtime: LoadedObject, namespace: Namespace) -> None:
    """`dlsym` is hooked last, so that its detour marks a complete installation."""
    driver, no_plt = _find_driver(namespace.objects), span_at(U8, 0, 0)
    # The hook reads the driver's symbols later, so the driver must stay loaded.
    if _uses_other_driver(runtime, driver, namespace.objects) or (driver and not objects.pin_object(driver)):
        return
    resident = create_resident_stub(
        library.provider.manifest, runtime, "getenv" if driver else "dlsym", namespace.objects
    )
    if not resident:
        return
    displacement, region = resident.displacement, resident.thunk_region
    cuda = struct_at(CudaHook, address_of(CUDA_HOOK) + displacement)
    dlsym_owner = find_exporter(runtime, "dlsym", "", namespace)[1]
    cuda.runtime, cuda.is_dlsym_interposed = (
        runtime,
        not dlsym_owner or not is_glibc(dlsym_owner.bias, dlsym_owner.dynamic),
    )
    if driver:
        cuda.driver = driver
        if not install_detour(runtime, "getenv", address_of(intercept_getenv) + displacement, 0, no_plt, region):
            return
    if (
        install_detour(runtime, "dlsym", address_of(intercept_dlsym) + displacement, address_of(cuda), no_plt, region)
        and driver
    ):
        call_at(address_of(attach_to_started_runtime) + displacement, _callback, 0)


@helper
def _find_driver(loaded_objects: Span[LoadedObject]) -> LoadedObject:
    for loaded in loaded_objects:
        if objects.get_major_version(loaded, "libcuda") >= 0:
            return loaded
    return struct_at(LoadedObject, 0)


@helper
def _is_driver_initialized(loaded_objects: Span[LoadedObject]) -> bool:
    driver = _find_driver(loaded_objects)
    return bool(driver) and cuda_driver.query_gpus(objects.find_definition(driver, "cuGetProcAddress"), local(GpuSet))


@helper
def _uses_other_driver(runtime: LoadedObject, driver: LoadedObject, loaded_objects: Span[LoadedObject]) -> bool:
    """Return whether `runtime` has started on a driver with another soname, such as ZLUDA."""
    for loaded in loaded_objects:
        is_other_driver = objects.find_definition(loaded, "cuInit") != 0 and not objects.is_same_object(loaded, driver)
        if is_other_driver and cuda_tables.has_pointer_into(runtime, loaded):
            return True
    return False


@helper
def _has_constant(runtime: LoadedObject, text: Chars) -> bool:
    for segment in objects.get_segments(runtime):
        is_read_only = segment.type == elf.PT_LOAD and segment.flags & (elf.PF_R | elf.PF_W) == elf.PF_R
        if is_read_only and find_substring(objects.get_segment_memory(runtime, segment), text) >= 0:
            return True
    return False
