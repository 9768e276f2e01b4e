"""The process conditions under which the differential test runs each build: one row for each."""

import os
import resource
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tests import bed
from tests.builders import ROOT

from .kinds import BuildKind

_USE = "load start launch"
_UNLOAD = "wait_for_hip_callback unload"
_SYS_MEMFD_CREATE, _SYS_CLONE3 = 319, 435
_HOOKED_SYMBOLS = ["dlsym", "getenv", "dlopen", "__cxa_finalize", "hsa_iterate_agents"]
_MEMRAY = f"""
import ctypes, sys
sys.path.append({str(bed.ROOT / "memray")!r})
import memray
load = lambda: ctypes.CDLL("current/libkernels.so")
sys.argv[1] == "after" and load()
with memray.Tracker("profile.bin"):
    library = load()
    print(library.start_runtime(), library.launch_0())
print(library.launch_1())
"""


class Condition(NamedTuple):
    steps: str = _USE
    """The command line of sources/driver.c."""
    applies_to: Callable[[BuildKind], bool] = lambda kind: True
    """False for builds on which the condition has no effect, or whose original does not work under it."""
    variables: Mapping[str, object] = {}
    """A tuple value is the source file and the macros of a helper library, and stands for that library's path."""
    python_code: str = ""
    """A Python program that runs in place of the driver, with `steps` as its arguments."""
    compared_fields: tuple[str, ...] = bed.Run._fields
    is_racy: bool = False
    """Whether the original can crash too, so that only the crash rate over several runs is compared."""


def _is_library(kind):
    return kind.is_library


def _is_cuda(kind):
    return not kind.is_hip


def _is_hip(kind):
    return kind.is_hip


def _is_lazy(kind):
    """Return whether the runtime loads each container at its first use."""
    return not kind.is_hip and kind.runtime != "cuda11"


def _imports_runtime(kind):
    return kind.has_shared_runtime and kind.form != "stubbed runtime"


def _is_library_with_shared_runtime(kind):
    return kind.is_library and kind.has_shared_runtime


def _patch_all(mode):
    return " ".join(f"patch_and_{mode}={symbol}" for symbol in _HOOKED_SYMBOLS)


def _make_patcher_conditions():
    for mode in ("chain", "bypass"):
        for symbol in _HOOKED_SYMBOLS:
            applies_to = _is_hip if symbol.startswith("hsa") else Condition().applies_to
            steps = f"load_runtime load patch_and_{mode}={symbol} start launch {_UNLOAD}"
            yield f"got-{mode}-{symbol}", Condition(steps, applies_to)
        steps = f"load_runtime {_patch_all(mode)} {_USE}"
        yield f"got-{mode}-before-load", Condition(steps, _is_library_with_shared_runtime)
        yield f"got-{mode}-after-start", Condition(f"load start {_patch_all(mode)} launch")
    for name, step in {"restored": "restore_slots", "rewritten-without-mprotect": "rewrite_slots"}.items():
        steps = f"load_runtime {_patch_all('bypass')} load {step} start launch"
        yield f"got-{name}", Condition(steps, _is_library_with_shared_runtime)
    steps = f"load_runtime load {_patch_all('bypass')} start launch {_UNLOAD} {_USE}"
    yield "got-bypass-then-reload", Condition(steps, _is_library)


def _make_old_release_conditions():
    """The golden libraries register their mock device code with the HIP runtime in the global scope."""
    for release in (2, 3):
        load_old = f"load_other_library={ROOT}/tests/golden/packed-{release}.so"
        for order, steps in {"before": f"{load_old} load", "after": f"load {load_old}"}.items():
            steps = f"load_runtime={os.RTLD_LAZY | os.RTLD_GLOBAL} {steps} start launch"
            yield f"release-{release}-{order}", Condition(steps, _is_hip)


def _limit(resource_id, value):
    return f"limit_resource={resource_id},{value}"


_OUT_OF_MEMORY = f"load start {_limit(resource.RLIMIT_AS, 3 << 20)} call_quietly=launch_0 lift_limits"

CONDITIONS = {
    "default": Condition(),
    **dict(_make_patcher_conditions()),
    "memray-before-load": Condition("before", _is_library, python_code=_MEMRAY),
    "memray-after-load": Condition("after", _is_library, python_code=_MEMRAY),
    # Audit modules and preloaded shims.
    "audit-symbind": Condition(variables={"LD_AUDIT": ("audit_module.c",)}),
    "audit-pltenter": Condition(variables={"LD_AUDIT": ("audit_module.c", "PLT_ENTER")}),
    "shim-registration": Condition(_USE, _imports_runtime, {"LD_PRELOAD": ("shims.c", "REGISTRATION")}),
    "shim-function-registration": Condition(
        _USE,
        lambda kind: _is_cuda(kind) and _imports_runtime(kind),
        {"LD_PRELOAD": ("shims.c", "FUNCTION_REGISTRATION")},
    ),
    "shim-dlsym": Condition(variables={"LD_PRELOAD": ("shims.c", "DLSYM")}),
    "shim-hsa_iterate_agents": Condition(_USE, _is_hip, {"LD_PRELOAD": ("shims.c", "AGENT_ITERATION")}),
    "shim-malloc": Condition(variables={"LD_PRELOAD": ("shims.c", "ALLOCATOR")}),
    # Ways to load and bind.
    "loaded-at-startup": Condition(_USE, _is_library, {"LD_PRELOAD": "current/libkernels.so"}),
    "rtld-now-global": Condition(f"load={os.RTLD_NOW | os.RTLD_GLOBAL} start launch", _is_library),
    "rtld-deepbind": Condition(f"load_runtime load={os.RTLD_LAZY | os.RTLD_DEEPBIND} start launch", _is_library),
    "dlmopen": Condition("load_in_namespace start launch", _is_library),
    "ld-bind-now": Condition(variables={"LD_BIND_NOW": 1}),
    "ld-bind-not": Condition(variables={"LD_BIND_NOT": 1}),
    # The test bed's driver cannot load tile code, which makes an eager start fail.
    "eager-loading-set-late": Condition(
        "load set_variable=CUDA_MODULE_LOADING=EAGER start launch",
        lambda kind: _is_cuda(kind) and "-enable-tile" not in kind.compile_options,
    ),
    **dict(_make_old_release_conditions()),
    # Unloading. The runtime is loaded first because HIP 6 aborts if it is itself unloaded and restarted.
    "reload": Condition(f"load_runtime load unload {_USE} {_UNLOAD} {_USE}", _is_library),
    "replace-and-reload": Condition(f"load_runtime {_USE} {_UNLOAD} replace_files {_USE}", _is_library),
    "replace-while-loaded": Condition("load replace_files start launch", _is_library),
    # HIP 6 reopens the original's file by name.
    "delete-while-loaded": Condition("load delete_files start launch", _is_cuda),
    "load-cycles": Condition(f"load_runtime cycle_library=40 {_USE}", _is_library),
    # Threads, fork and exit.
    "threads": Condition("load start launch_in_threads"),
    "small-thread-stack": Condition(f"run_in_thread={128 << 10}"),
    "coroutine": Condition(f"run_in_coroutine={256 << 10}"),
    "fork-before-start": Condition("load launch_in_child start launch"),
    "fork-during-first-launch": Condition("load start wait_for_rebuild fork_idle_child launch", _is_lazy, is_racy=True),
    "exit-during-first-launch": Condition("load start wait_for_rebuild", _is_lazy, is_racy=True),
    "first-launch-at-exit": Condition("load start launch_at_exit", _is_cuda),
    # Limits. Under the memory limit the first launch may fail with a message, so only the later results count.
    "memory-limit-other-container": Condition(
        f"{_OUT_OF_MEMORY} call_and_report=launch_1", _is_lazy, compared_fields=("status", "stdout")
    ),
    "memory-limit-retry": Condition(f"{_OUT_OF_MEMORY} launch", _is_lazy, compared_fields=("status", "stdout")),
    "process-limit": Condition(f"load start drop_privileges {_limit(resource.RLIMIT_NPROC, 1)} launch", _is_cuda),
    "file-size-limit": Condition(f"{_limit(resource.RLIMIT_FSIZE, 4096)} {_USE}", _is_cuda),
    "one-cpu": Condition(f"pin_to_one_cpu {_USE}"),
    "seccomp": Condition(f"deny_system_call={_SYS_MEMFD_CREATE} deny_system_call={_SYS_CLONE3} {_USE}"),
    # HIP 5 requests an executable stack.
    "deny-write-execute": Condition(f"deny_write_execute {_USE}", lambda kind: kind.runtime != "hip5"),
    # Other process state.
    "closed-standard-streams": Condition(
        f"close_descriptors {_USE}",
        _is_library,
        {"MULTIDIFF_DEBUG": 1},
        compared_fields=("status", "stdout", "launches"),
    ),
    "inheritable-descriptors": Condition(f"{_USE} report_descriptors", _is_cuda),
    "profiling-timer": Condition(f"start_timer=500 {_USE}"),
    "blocked-signals": Condition(f"block_signals {_USE} report_signals"),
    "cleared-environment": Condition(f"clear_environment {_USE}"),
    "cache-deleted": Condition("load start call_and_report=launch_0 delete_cache launch"),
}
