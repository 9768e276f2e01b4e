"""Compiles each kind of build and the helper programs. The test bed's build cache keeps the results."""

import functools
import random
import shutil
import subprocess
from pathlib import Path

from tests import bed
from tests.bed.building import get_rpath_options, get_runtime_path, get_static_runtime, get_toolkit_directory
from tests.bed.installation import CLANG, get_cached_directory, write_cached_files

_SOURCES = Path(__file__).with_name("sources")
_DRIVER_SOURCES = ["driver.c", "got_patcher.c", "process_state.c"]
_CUDA_TARGETS = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90"]
_EXPORTS = "{ global: get_version; start_runtime; launch_*; local: *; };\n"
_LIBRARY = "libkernels.so"


def _run_command(directory, *command):
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, f"{command}: {process.stderr}"
    return process.stdout


def _run_cached(*command):
    """Return a directory in which `command` has run. Its inputs must be in the build cache, which names by content."""
    return get_cached_directory(command, lambda directory: _run_command(directory, *command))


@functools.cache
def _get_c_sources():
    return write_cached_files({path.name: path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))})


def _compile_c(names, *options):
    sources = [_get_c_sources() / name for name in names]
    return sorted(_run_cached("gcc", "-O2", "-fPIC", "-c", *options, *sources).glob("*.o"))


def build_driver():
    return _run_cached("gcc", *_compile_c(_DRIVER_SOURCES), "-o", "driver") / "driver"


def build_helper_library(source_name, *macros):
    objects = _compile_c([source_name], *(f"-D{macro}" for macro in macros))
    return _run_cached("gcc", "-shared", *objects, "-o", "helper.so") / "helper.so"


@functools.cache
def _get_units(table_length, version):
    rng = random.Random(0)
    table = ",".join(str(rng.getrandbits(32)) for _ in range(table_length))
    source = (_SOURCES / "kernels.cu").read_text()
    units = {f"unit{index}.cu": f"#define UNIT {index}\n#define VERSION {version}\n{source}" for index in range(2)}
    directory = write_cached_files({"table.h": table, **units})
    return [directory / name for name in units]


def _get_compiler_command(kind):
    if kind.uses_clang:
        toolkit = f"--cuda-path={get_toolkit_directory(kind.runtime)}"
        options = [toolkit, "-nocudainc", "-nocudalib", "-Wno-unknown-cuda-version", "--offload-arch=sm_80,sm_90"]
        # For a toolkit newer than it knows, clang would generate calls of a launch function that no longer exists.
        options += ["-Xclang", "-target-sdk-version=12.8"]
        return [CLANG, "-O2", "-fPIC", *options, *kind.compile_options.split()]
    if kind.is_hip:
        return [bed.compiler(kind.runtime), "-fPIC", "--offload-arch=gfx906,gfx90a", *kind.compile_options.split()]
    return [bed.compiler(kind.runtime), "-Xcompiler", "-fPIC,-O2", *_CUDA_TARGETS, *kind.compile_options.split()]


def _get_kernel_inputs(kind, version):
    """Return the sources for clang, or for the much slower nvcc the objects, which every link variant shares."""
    units = _get_units(kind.table_length, version)
    if kind.is_hip or kind.uses_clang:
        return units
    command = _get_compiler_command(kind._replace(runtime=get_static_runtime(kind.runtime)))
    return sorted(_run_cached(*command, "-c", *units).glob("*.o"))


def _link(kind, directory, inputs, *options, objects=(), output=_LIBRARY):
    options = [*options, *kind.link_options.split()]
    if kind.uses_clang:
        options += [get_runtime_path(kind.runtime), *get_rpath_options(kind.runtime)]
    elif not kind.is_hip and "-rdc" not in kind.compile_options:
        options.append("--no-device-link")
    # hipcc would take any further input for source code.
    options += [word for path in objects for word in ("-Xlinker", path)]
    _run_command(directory, *_get_compiler_command(kind), *inputs, *options, "-o", output)


def _link_library(kind, directory, inputs):
    _link(kind, directory, inputs, "-shared")


def _link_store_member(kind, directory, inputs):
    _link_library(kind, directory, inputs)
    shutil.copy(directory / _LIBRARY, directory / "libsibling.so")


def _link_program(kind, directory, inputs):
    objects = _compile_c(_DRIVER_SOURCES, "-DLINKED")
    _link(kind, directory, inputs, "-Xlinker", "--export-dynamic", objects=objects, output="program")


def _link_wrapped_registration(kind, directory, inputs):
    function = "__hipRegisterFatBinary" if kind.is_hip else "__cudaRegisterFatBinary"
    objects = _compile_c(["linker_wrap.c"], f"-DREGISTER={function}")
    _link(kind, directory, inputs, "-shared", "-Xlinker", f"--wrap={function}", objects=objects)


def _link_stubs(directory, inputs, *options):
    undefined_symbols = set(_run_command(directory, "nm", "--undefined-only", "--just-symbols", *inputs).split())
    stubs = "".join(f"STUB({name})\n" for name in sorted(undefined_symbols) if name.lstrip("_").startswith("cuda"))
    objects = _compile_c(["runtime_stubs.c"], f"-I{write_cached_files({'functions.h': stubs})}", *options)
    _run_command(directory, "g++", "-shared", *inputs, *objects, "-Wl,--as-needed", "-o", _LIBRARY)


def _link_stubbed_runtime(kind, directory, inputs):
    _link_stubs(directory, inputs, f'-DRUNTIME_PATH="{get_runtime_path(kind.runtime)}"')


def _link_without_runtime(kind, directory, inputs):
    _link_stubs(directory, inputs)


def _link_device_code_separately(kind, directory, inputs):
    """The objects are in libobjects.so, and their device link is in libkernels.so, which depends on it."""
    command = _get_compiler_command(kind)
    device_link = _run_cached(*command, "-dlink", *inputs, "-o", "device_link.o") / "device_link.o"
    _link(kind, directory, inputs, "-shared", "--no-device-link", output="libobjects.so")
    dependency = ["-Xlinker", "--no-as-needed", "-L.", "-lobjects"]
    runtime = [get_runtime_path(kind.runtime), "-Wl,-rpath,$ORIGIN", *get_rpath_options(kind.runtime)]
    _run_command(directory, "g++", "-shared", device_link, *dependency, *runtime, "-o", _LIBRARY)


_LINK_STEPS = {
    "library": _link_library,
    "store member": _link_store_member,
    "program": _link_program,
    "wrapped registration": _link_wrapped_registration,
    "stubbed runtime": _link_stubbed_runtime,
    "no runtime": _link_without_runtime,
    "separate device link": _link_device_code_separately,
}


@functools.cache
def build_kind(kind, version=1):
    """Return a directory that holds the build: libkernels.so and its dependencies, or `program`."""
    inputs = _get_kernel_inputs(kind, version)

    def link(directory):
        output_directory = directory / "build"
        output_directory.mkdir()
        (output_directory / "exports.map").write_text(_EXPORTS)
        _LINK_STEPS[kind.form](kind, output_directory, inputs)

    key = [kind, inputs, _get_compiler_command(kind), _get_c_sources(), Path(__file__).read_text()]
    return get_cached_directory(key, link) / "build"
