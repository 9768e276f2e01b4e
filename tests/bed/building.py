"""Compiles CUDA and HIP code for each runtime. The output locates its runtime through an RPATH."""

import shlex
import subprocess

from scripts import gpu_check

from .installation import (
    CLANG,
    HIP7_LIBRARIES,
    PACKAGE_DIRECTORY,
    ROOT,
    get_cached_directory,
    read_c_sources,
    require_hip7,
    write_cached_files,
)

RUNTIMES = ["cuda11", "cuda12", "cuda12-static", "cuda13", "cuda13-static", "cuda135", "cuda135-static"]
RUNTIMES += ["hip5", "hip6", "hip7"]
_DEFAULT_TARGETS = {"nvcc": ["sm_80", "sm_86", "90"], "hipcc": ["gfx906", "gfx90a", "gfx1030"]}
_RUNTIME_PATHS = {
    "cuda11": "cuda11/nvidia/cuda_runtime/lib/libcudart.so.11.0",
    "cuda12": "cuda12/lib/libcudart.so.12",
    "cuda13": "cuda13/lib/libcudart.so.13",
    "cuda135": "cuda135/nvidia/cu13/lib/libcudart.so.13",
    "hip5": "hip5/usr/lib/x86_64-linux-gnu/libamdhip64.so.5",
    "hip6": "hip6/lib/libamdhip64.so.6",
    "hip7": HIP7_LIBRARIES / "libamdhip64.so.7",
}
_TOOLKIT_DIRECTORIES = {"cuda12": "cuda12", "cuda13": "cuda13", "cuda135": "cuda135/nvidia/cu13"}


def get_static_runtime(runtime):
    """Return the name of the static runtime of the toolkit that compiles for the CUDA `runtime`."""
    # No registry has CUDA 11's nvcc, but the output of CUDA 12's needs nothing newer from the runtime.
    return f"{runtime.removesuffix('-static').replace('cuda11', 'cuda12')}-static"


def get_toolkit_directory(runtime):
    return ROOT / _TOOLKIT_DIRECTORIES[get_static_runtime(runtime).removesuffix("-static")]


def get_runtime_path(runtime):
    return ROOT / _RUNTIME_PATHS[runtime]


def get_rpath_options(runtime):
    # Unlike a RUNPATH, an RPATH also applies to the runtime's own dependencies.
    options = ["-rpath", str(get_runtime_path(runtime).parent), "--disable-new-dtags", "--allow-shlib-undefined"]
    return [word for option in options for word in ("-Xlinker", option)]


def compiler(runtime):
    """Return the path of an `nvcc` or `hipcc` script that links to `runtime`."""
    if runtime == "hip7":
        require_hip7()
    name, make_script = ("hipcc", _make_hipcc_script) if runtime.startswith("hip") else ("nvcc", _make_nvcc_script)
    return write_cached_files({name: f"#!/bin/sh\n{make_script(runtime)}\n"}) / name


def _make_nvcc_script(runtime):
    nvcc = shlex.quote(str(get_toolkit_directory(runtime) / "bin/nvcc"))
    command = f'exec {nvcc} -Wno-deprecated-gpu-targets "$@"'
    if runtime.endswith("static"):
        return command
    library_directory = write_cached_files({"libcudart.so": f'INPUT("{get_runtime_path(runtime)}")\n'})
    return f"{command} -cudart shared {shlex.join([f'-L{library_directory}', *get_rpath_options(runtime)])}"


def _make_hipcc_script(runtime):
    include_directory = shlex.quote(str(write_cached_files(read_c_sources(PACKAGE_DIRECTORY / "include"))))
    link_options = shlex.join(["-Xlinker", str(get_runtime_path(runtime)), *get_rpath_options(runtime)])
    # HIP 7 gets the formats of its own compiler. The others get the newest code object version that HIP 5 reads, and
    # the newest compressed bundle version that HIP 6 reads.
    bundle_version, object_version = (3, 6) if runtime == "hip7" else (2, 4)
    clang = f"COMPRESSED_BUNDLE_FORMAT_VERSION={bundle_version} exec {CLANG} -mcode-object-version={object_version}"
    without_rocm = f"-nogpuinc -nogpulib -no-hip-rt -I{include_directory} -Wno-unused-command-line-argument"
    return f'{clang} -O2 {without_rocm} --hip-link -x hip "$@" {link_options}'


def build(runtime, sources, output, variant="library", targets=None, options=()):
    """Compile `sources`. `variant` is "library" or "program", optionally after "compressed" or "relocatable"."""
    compiler_path = compiler(runtime)
    variant_options = gpu_check.get_compile_options(
        compiler_path, variant, targets or _DEFAULT_TARGETS[compiler_path.name]
    )
    subprocess.run([compiler_path, *variant_options, *sources, *options, "-o", output], check=True)
    return output


def sample(runtime, variant="library", targets=None):
    """Return a shared build of scripts/gpu_check/sample.cu; do not modify it. `variant` may also say "managed"."""
    compiler_path, name = compiler(runtime), "program" if "program" in variant else "libkernels.so"
    targets = targets or _DEFAULT_TARGETS[compiler_path.name]
    units = gpu_check.generate_units(compiler_path, variant, targets)
    sources = [write_cached_files(units) / unit for unit in units]
    if compiler_path.name == "nvcc":
        sources = _compile_objects(runtime, sources, variant, targets)
    key = [compiler_path, sources, variant, targets]
    return (
        get_cached_directory(key, lambda directory: build(runtime, sources, directory / name, variant, targets)) / name
    )


def _compile_objects(runtime, sources, variant, targets):
    """nvcc is slow, so all builds of `sources` by one toolkit share their object files."""
    nvcc = compiler(get_static_runtime(runtime))
    command = [
        nvcc,
        *gpu_check.get_compile_options(nvcc, variant.replace("program", "library"), targets),
        "-c",
        *sources,
    ]
    return sorted(
        get_cached_directory(command, lambda directory: subprocess.run(command, cwd=directory, check=True)).glob("*.o")
    )
