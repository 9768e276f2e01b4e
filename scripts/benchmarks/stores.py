"""Benchmarks a shared store, on a wheel of variants of one library and on a wheel of many small modules."""

import random
import re
import subprocess
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import multidiff
from multidiff.runtime.formats import elf
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, format_table, format_times, run_command
from tests import bed
from tests.bed.installation import ROOT as BED
from tests.wheels import WHEEL_NAME, add_wheel_metadata

_MODULE_COUNT = 500
_CAPABILITIES = (80, 86, 90)
_TYPES = ("float", "double", "int", "long long")
_STATEMENTS = (
    "v = v * y[i] + {c}",
    "v = v > {c} ? v : y[i]",
    "v = v / (y[i] + {c})",
    "v += __shfl_xor_sync(~0u, v, {c} % 32)",
)
_KERNEL_TEMPLATE = """
extern "C" __global__ void kernel{index}(const {type} *x, const {type} *y, {type} *out, int n) {{
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {{
    {type} v = x[i]; {steps}; out[i] = v;
  }}
}}
"""
# Equivalent to the host code that nvcc generates, which takes a second per module to compile.
_HOST_TEMPLATE = r"""
struct wrapper { unsigned magic, version; const char *container; void *unused; };
struct dim3 { unsigned x, y, z; };
void **__cudaRegisterFatBinary(void *), __cudaRegisterFatBinaryEnd(void **), __cudaUnregisterFatBinary(void **);
void __cudaRegisterFunction(void **, void *, char *, char *, int, void *, void *, void *, void *, int *);
int cudaLaunchKernel(void *, struct dim3, struct dim3, void **, long, void *);
int PyArg_ParseTuple(void *, const char *, ...);
void *PyLong_FromLong(long), *PyModule_Create2(void *, int);
extern const char container[] __attribute__((visibility("hidden")));
__asm__(".pushsection .nv_fatbin,\"a\"; .balign 8; container: .incbin \"NUMBER.fatbin\"; .popsection");
static const struct wrapper wrapper __attribute__((section(".nvFatBinSegment"))) = {0x466243B1, 1, container};
static void **handle;
static void *launch(void *self, void *arguments) {
  long x, y, out; int n; void *values[] = {&x, &y, &out, &n};
  if (!PyArg_ParseTuple(arguments, "llli", &x, &y, &out, &n)) return 0;
  return PyLong_FromLong(cudaLaunchKernel(launch, (struct dim3){64, 1, 1}, (struct dim3){256, 1, 1}, values, 0, 0));
}
__attribute__((constructor)) static void start(void) {
  handle = __cudaRegisterFatBinary((void *)&wrapper);
  __cudaRegisterFunction(handle, launch, "kernelNUMBER", "kernelNUMBER", -1, 0, 0, 0, 0, 0);
  __cudaRegisterFatBinaryEnd(handle);
}
__attribute__((destructor)) static void end(void) { __cudaUnregisterFatBinary(handle); }
static void *methods[8] = {"launch", launch, (void *)1};
static void *definition[13] = {(void *)1, [5] = "moduleNUMBER", 0, (void *)-1, methods};
void *PyInit_moduleNUMBER(void) { return PyModule_Create2(definition, 1013); }
"""


def _generate_kernel(index: int) -> str:
    rng = random.Random(index)
    statements = "; ".join(rng.choice(_STATEMENTS).format(c=rng.randrange(1, 1000)) for _ in range(rng.randint(2, 4)))
    return _KERNEL_TEMPLATE.format(index=index, type=rng.choice(_TYPES), steps=statements)


def _build_modules(directory: Path) -> None:
    def run_tool(*command: str | Path) -> None:
        subprocess.run(command, cwd=directory, check=True)

    (directory / "all.cu").write_text("".join(map(_generate_kernel, range(_MODULE_COUNT))))
    run_tool(bed.compiler("cuda12"), "-ptx", "-arch=sm_80", "all.cu")
    header, *kernels = re.split(r"(?=\.visible \.entry)", (directory / "all.ptx").read_text())
    tools, runtime = BED / "cuda12/bin", BED / "cuda12/lib/libcudart.so.12"
    for index, kernel in enumerate(kernels):
        (directory / "one.ptx").write_text(header[: header.index("\t// .globl")] + kernel)
        for capability in _CAPABILITIES:
            run_tool(tools / "ptxas", f"-arch=sm_{capability}", "one.ptx", "-o", f"{capability}.cubin")
        images = (f"--image3=kind=elf,sm={capability},file={capability}.cubin" for capability in _CAPABILITIES)
        run_tool(tools / "fatbinary", "-64", f"--create={index}.fatbin", *images)
        (directory / "host.c").write_text(_HOST_TEMPLATE.replace("NUMBER", str(index)))
        run_tool("gcc", "-O2", "-shared", "-fPIC", "-s", "host.c", runtime, "-o", f"module{index}.so")


def _write_wheel(path: Path, files: dict[str, bytes]) -> Path:
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in add_wheel_metadata(files).items():
            wheel.writestr(name, data)
    return path


def _remove_device_code(data: bytes) -> bytes:
    image = elf.parse(memoryview(data))
    assert image
    (section,) = image.find_sections(".nv_fatbin")
    return data[: section.offset] + data[section.offset + section.size :]


def _measure_both_layouts(wheel: Path, scratch: Path) -> dict[str, Any]:
    result: dict[str, Any] = {"raw": wheel.stat().st_size}
    for name, options in (("shared", []), ("alone", ["--self-contained"])):
        cost = run_command(*MULTIDIFF_COMMAND, "pack", "-q", wheel, "-C", scratch / name, *options)
        result |= {name: (scratch / name / wheel.name).stat().st_size, f"{name}_cpu_s": cost.cpu_seconds}
    return result


def measure_variants(_: str, scratch: Path) -> dict[str, Any]:
    return _measure_both_layouts(corpora.fetch_wheel("bitsandbytes==0.50.2"), scratch)


def measure_modules(_: str, scratch: Path) -> dict[str, Any]:
    directory = corpora.get_or_create_directory(corpora.CACHE_DIRECTORY / "sets" / "small-modules", _build_modules)
    modules = {f"demo/{path.name}": path.read_bytes() for path in sorted(directory.glob("*.so"))}
    hosts = _write_wheel(
        scratch / "hosts" / WHEEL_NAME, {name: _remove_device_code(data) for name, data in modules.items()}
    )
    device = multidiff.encode(sorted(directory.glob("*.fatbin")), scratch / "device.mdiff").path
    result = {"hosts": hosts.stat().st_size, "encoded": device.stat().st_size}
    return result | _measure_both_layouts(_write_wheel(scratch / "original" / WHEEL_NAME, modules), scratch)


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    "store-bitsandbytes": measure_variants,
    "store-modules": measure_modules,
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    header = ("Wheel", "original", "self-contained", "one store", "host code + `encode`", "CPU time / self-contained")
    rows = []
    for name, benchmark_name in (
        ("bitsandbytes", "store-bitsandbytes"),
        (f"{_MODULE_COUNT} small modules", "store-modules"),
    ):
        result = results[benchmark_name]
        lower_bound = result.get("hosts", 0) + result.get("encoded", 0)
        bound = f"{lower_bound:,} ({result['shared'] / lower_bound:.2f})" if lower_bound else ""
        times = format_times(result["shared_cpu_s"], result["alone_cpu_s"])
        rows.append([name, result["raw"], result["alone"], result["shared"], bound, times])
    return {"shared-store": format_table(header, rows)}
