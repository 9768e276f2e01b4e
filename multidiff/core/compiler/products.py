"""Building the core's shared libraries and the loader's stubs."""

import importlib
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from multidiff.checkout import SDIST_CORE_DIRECTORY
from multidiff.core import loader
from multidiff.core.compiler.diagnostics import CompileError
from multidiff.core.compiler.linking import OBJECT_CACHE, link_library
from multidiff.core.compiler.machines import MACHINES
from multidiff.core.compiler.sources import compute_cache_key, find_root_functions
from multidiff.core.language.functions import Function, Role
from multidiff.runtime import system
from multidiff.runtime.sdist.manifest import CORE_NAMES
from multidiff.runtime.stores import NAMES_PLACEHOLDER

COVERAGE_VARIABLE = "MULTIDIFF_COVERAGE_LOG"
"""If this variable is set during a build, each kernel line appends its location to that file when it first runs."""
_MAX_WORKERS = 8


class Product(NamedTuple):
    path: str
    """The library's path, relative to the package."""
    export: Callable[[Function], str | None]
    """Returns the symbol under which the library exports a kernel or a C function, or None."""


def _get_runtime_export(function: Function) -> str | None:
    is_public = function.role == Role.C_FUNCTION and function.symbol.startswith("mdiff_")
    return function.entry_symbol if function.is_for_runtime else function.symbol if is_public else None


def _get_encoder_export(function: Function) -> str | None:
    return function.entry_symbol if function.role == Role.KERNEL else None


PRODUCTS = (
    Product("runtime/libmultidiff.so", _get_runtime_export),
    Product("core/libmultidiff-encoder.so", _get_encoder_export),
)


def _get_platform_path(machine: str, path: str) -> str:
    return path.replace(".so", ".dll") if MACHINES[machine].is_windows else path


def _compile_into_cache(cached: Path, *job: object) -> None:
    from multidiff.core.compiler.objects import compile_module

    staged = cached.with_suffix(f".{os.getpid()}")
    staged.write_bytes(pickle.dumps(compile_module(*job)))  # type: ignore[arg-type]
    staged.replace(cached)


def compile_modules(
    modules: Sequence[str], machine: str, is_checked: bool = False, as_text: bool = False, is_absent: bool = False
) -> list[bytes]:
    """Return the object files of `modules`. Only those missing from the object cache are compiled, on all cores."""
    settings = (machine, is_checked, as_text, is_absent, os.environ.get(COVERAGE_VARIABLE, "") * (machine == "x86_64"))
    cached = {module: OBJECT_CACHE / compute_cache_key(module, *settings) for module in modules}
    OBJECT_CACHE.mkdir(parents=True, exist_ok=True)
    if stale := [module for module, path in cached.items() if not path.exists()]:
        workers = min(len(stale), system.count_processors(), _MAX_WORKERS)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            jobs = [pool.submit(_compile_into_cache, cached[module], module, *settings) for module in stale]
        if messages := [str(job.exception()) for job in jobs if isinstance(job.exception(), CompileError)]:
            raise CompileError("\n".join(dict.fromkeys(messages)))
        for job in jobs:
            job.result()
    return [object_file for path in cached.values() for object_file in pickle.loads(path.read_bytes())]


def build_libraries(package: Path, machine: str, is_checked: bool = False, is_stripped: bool = False) -> list[Path]:
    """Build every product under `package`, and return their paths."""
    modules = find_root_functions()
    objects, paths = compile_modules(list(modules), machine, is_checked), []
    for product in PRODUCTS:
        exports = [symbol for roots in modules.values() for root in roots if (symbol := product.export(root))]
        paths.append(package / _get_platform_path(machine, product.path))
        link_library(objects, exports, machine, paths[-1], *["-s"] * is_stripped)
    return [*paths, *filter(Path.exists, (path.with_suffix(".lib") for path in paths if path.suffix == ".dll"))]


def build_stubs(package: Path, machine: str) -> list[Path]:
    """Build the stubs that `multidiff pack` embeds for `machine`. Only the modules that they use are compiled."""
    paths = []
    for stub in (stub for stub in loader.STUBS if machine in stub.machines):
        modules = find_reachable_modules(stub.entry_module)
        objects = compile_modules([module for module in modules if module not in stub.absent], machine)
        objects += compile_modules([module for module in modules if module in stub.absent], machine, is_absent=True)
        paths.append(
            package / _get_platform_path(machine, loader.STUB_PATH.format(variant=stub.variant, machine=machine))
        )
        linux_options = ["-Wl,-z,norelro", f"-Wl,-soname,{NAMES_PLACEHOLDER}"]
        link_library(
            objects, stub.exports, machine, paths[-1], "-s", *linux_options * (not MACHINES[machine].is_windows)
        )
    return paths


def build_sdist_core(package: Path, machine: str) -> Path:
    """Build the runtime's core for `machine` without the C interface, for `multidiff sdist` to copy into an sdist."""
    roots = {
        module: kernels
        for module, functions in find_root_functions().items()
        if (kernels := [function for function in functions if function.is_for_runtime])
    }
    modules = sorted({reachable for module in roots for reachable in find_reachable_modules(module)})
    exports = [kernel.entry_symbol for kernels in roots.values() for kernel in kernels]
    path = package / SDIST_CORE_DIRECTORY / CORE_NAMES[machine]
    link_library(compile_modules(modules, machine), exports, machine, path, "-s")
    return path


def find_reachable_modules(name: str) -> list[str]:
    """Return the modules with kernels that are reachable from the module `name`."""
    used = _collect_dependencies(importlib.import_module(name), set())
    return [module for module in find_root_functions() if module in used]


def _collect_dependencies(module: ModuleType, visited: set[str]) -> set[str]:
    visited.add(module.__name__)
    for value in vars(module).values():
        origin = sys.modules[value.source.__module__] if isinstance(value, Function) else value
        is_core_module = isinstance(origin, ModuleType) and origin.__name__.startswith("multidiff.core.")
        if is_core_module and origin.__name__ not in visited and not hasattr(origin, "__path__"):
            _collect_dependencies(origin, visited)
    return visited
