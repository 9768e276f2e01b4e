"""Hooks the HIP runtime, which calls ROCr's `hsa_iterate_agents` before it reads any bundle."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, U8, Global, Ref, Struct, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of, call_at, jump_to, local, local_span, span_at, struct_at
from multidiff.core.loader.gpus import GpuSet, add_gpu, select_every_gpu
from multidiff.core.loader.hooks.detours import find_detour, install_detour
from multidiff.core.loader.hooks.resident import create_resident_stub
from multidiff.core.loader.hooks.subscriptions import Hook, log_missing_stack, notify_subscribers, run_hook, subscribe
from multidiff.core.loader.hooks.thunks import Thunk, get_next_function
from multidiff.core.loader.library import LoadedLibrary, load_group, reserve_bundle_ranges
from multidiff.core.loader.manifest.layout import FOR_HIP
from multidiff.core.loader.process.imports import Namespace, find_exporter
from multidiff.core.loader.process.objects import LoadedObject, find_definition, get_major_version
from multidiff.core.support.text import Chars, find_substring
from multidiff.core.support.threads import acquire_lock, release_lock
from multidiff.core.system.portable import read_c_string
from multidiff.core.system.process import is_variable_enabled

MIN_VERSION, MAX_VERSION = 5, 7
"""The tested major versions of libamdhip64."""
_ITERATE_AGENTS = "hsa_iterate_agents"
_AGENT_INFO_DEVICE, _DEVICE_TYPE_GPU, _ISA_INFO_NAME_LENGTH, _ISA_INFO_NAME = 17, 1, 0, 1
_MAX_NAME_SIZE = 256


class _HipHook(Struct):
    """The integer fields are ROCr's functions."""

    hook: Hook
    iterate_agents: int
    get_agent_info: int
    iterate_isas: int
    get_isa_info: int


class _GpuQuery(Struct):
    hip: Ref[_HipHook]
    gpus: Ref[GpuSet]


_HIP_HOOK = Global(_HipHook)


@external("hsa_iterate_agents")
def _iterate_agents(visit: int, context: int) -> I32: ...


@external("hsa_agent_iterate_isas")
def _iterate_isas(agent: int, visit: int, context: int) -> I32: ...


@external("hsa_agent_get_info")
def _get_info(handle: int, attribute: I32, value: int) -> I32: ...


@callback
def _intercept_iterate_agents(visit: int, context: int, thunk: Thunk) -> I32:
    if not _HIP_HOOK.hook.has_started:
        _load_code()
    jump_to(get_next_function(thunk))
    return 0


@kernel
def _load_code() -> None:
    if not run_hook(_HIP_HOOK.hook, _load_code_in_isolation, 0):
        log_missing_stack(_HIP_HOOK.hook)


@callback
def _load_code_in_isolation(unused: int) -> int:
    hook, queried_gpus = _HIP_HOOK.hook, local(GpuSet)
    if _query_gpus(_HIP_HOOK, queried_gpus):
        acquire_lock(hook.guard.lock)
        if not hook.has_started:
            hook.present_gpus = queried_gpus
            notify_subscribers(hook, queried_gpus, 0)
            hook.has_started = True
        release_lock(hook.guard.lock)
    return 0


@kernel
def _query_gpus(hip: _HipHook, gpus: GpuSet) -> bool:
    """Return whether ROCr has a GPU. It returns an error before it is started, and may list none while it starts."""
    query = local(_GpuQuery)
    query.hip, query.gpus = hip, gpus
    error = call_at(hip.iterate_agents, _iterate_agents, address_of(_visit_agent), address_of(query))
    if error or not (gpus.count or gpus.fallback_reason):
        return False
    if is_variable_enabled("HIP_FORCE_SPIRV_CODEOBJECT"):
        select_every_gpu(gpus, "HIP_FORCE_SPIRV_CODEOBJECT is set")
    return True


@callback
def _visit_agent(agent: int, query: _GpuQuery) -> I32:
    device_type, hip = local_span(I32, 1), query.hip
    error = call_at(hip.get_agent_info, _get_info, agent, _AGENT_INFO_DEVICE, address_of(device_type))
    if not error and device_type[0] == _DEVICE_TYPE_GPU:
        error = call_at(hip.iterate_isas, _iterate_isas, agent, address_of(_visit_isa), address_of(query))
    if error:
        select_every_gpu(query.gpus, "ROCr does not describe a GPU")
    return 0


@callback
def _visit_isa(isa: int, query: _GpuQuery) -> I32:
    """Parse a name such as `amdgcn-amd-amdhsa--gfx90a:xnack-`. A GPU's selection includes its generic target."""
    length, buffer = local_span(I32, 1), local_span(U8, _MAX_NAME_SIZE)
    error = call_at(query.hip.get_isa_info, _get_info, isa, _ISA_INFO_NAME_LENGTH, address_of(length))
    if not error and 0 < length[0] < len(buffer):
        call_at(query.hip.get_isa_info, _get_info, isa, _ISA_INFO_NAME, address_of(buffer))
    name = read_c_string(address_of(buffer))
    if find_substring(name, "-generic") < 0:
        add_gpu(query.gpus, name[max(find_substring(name, "gfx"), 0) :])
    return 0


@kernel
def subscribe_to_hip(library: LoadedLibrary, namespace: Namespace) -> Chars:
    """Return an empty string on success, and otherwise the reason why the library's code cannot be deferred."""
    runtime = find_exporter(library.loaded, "__hipRegister", "", namespace)[1]
    if not MIN_VERSION <= get_major_version(runtime, "libamdhip64") <= MAX_VERSION:
        return "its code is not registered with a known HIP runtime"
    if not find_detour(runtime, _ITERATE_AGENTS):
        _hook_runtime(library, runtime, namespace)
    thunk = find_detour(runtime, _ITERATE_AGENTS)
    if not thunk or not reserve_bundle_ranges(library):
        return "its HIP runtime cannot be hooked"
    hip, present_gpus = struct_at(_HipHook, thunk.context), local(GpuSet)
    subscribe(hip.hook, library, FOR_HIP, False)
    # HIP may have started before it was hooked. If it is still starting, the hook will load the code again.
    if not hip.hook.has_started and _query_gpus(hip, present_gpus):
        acquire_lock(hip.hook.guard.lock)
        if not hip.hook.has_started:
            load_group(library, FOR_HIP, present_gpus, False)
        release_lock(hip.hook.guard.lock)
    return ""


@helper
def _hook_runtime(library: LoadedLibrary, runtime: LoadedObject, namespace: Namespace) -> None:
    """A tool that interposes ROCr's descriptions of the GPUs could make HIP choose other code, so it prevents this."""
    rocr = find_exporter(runtime, "hsa_agent_get_info", "", namespace)[1]
    if get_major_version(rocr, "libhsa-runtime64") < 0:
        return
    resident = create_resident_stub(library.provider.manifest, runtime, _ITERATE_AGENTS, namespace.objects)
    if not resident:
        return
    hip = struct_at(_HipHook, address_of(_HIP_HOOK) + resident.displacement)
    hip.iterate_agents = find_definition(rocr, _ITERATE_AGENTS)
    hip.get_agent_info = find_definition(rocr, "hsa_agent_get_info")
    hip.iterate_isas = find_definition(rocr, "hsa_agent_iterate_isas")
    hip.get_isa_info = find_definition(rocr, "hsa_isa_get_info_alt")
    if hip.iterate_agents and hip.get_agent_info and hip.iterate_isas and hip.get_isa_info:
        interceptor = address_of(_intercept_iterate_agents) + resident.displacement
        install_detour(runtime, _ITERATE_AGENTS, interceptor, address_of(hip), span_at(U8, 0, 0), resident.thunk_region)
