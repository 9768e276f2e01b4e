"""Benchmarks public wheels: their packed size against the alternatives, and their run time on the test bed."""

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts import alternatives, corpora
from scripts.measurement import MULTIDIFF_COMMAND, ROOT, Results, format_table, run_command
from tests import bed

VERSIONS = {
    "torch": "2.14.1",
    "vllm": "0.36.0",
    "xgboost": "3.2.0",
    "onnxruntime-gpu": "1.32.0",
    "bitsandbytes": "0.51.0",
}
GPU = "9.0"
_ROUND_COUNT = 5


def run_workload(
    name: str, packages: Path, cache: Path, torch: Path | None = None, gpu: str = GPU
) -> tuple[dict[str, float], list[bed.Launch]]:
    """Return the times and the launches of workload `name`. NVIDIA's libraries are in the directory `torch`."""
    process = run_workload_process(name, packages, cache, torch, gpu)
    if process.status or process.stderr or not process.launches:
        raise RuntimeError(f"the workload of {name} failed: {process.stderr}")
    return json.loads(process.stdout), process.launches


def run_workload_process(
    name: str, packages: Path, cache: Path, torch: Path | None, gpu: str, **extra_variables: object
) -> bed.Run:
    torch = torch or corpora.fetch_torch_packages()
    directories = (packages, torch, corpora.fetch_workload_packages())
    variables = {
        "PYTHONPATH": ":".join(map(str, directories)),
        "LD_LIBRARY_PATH": ":".join(map(str, torch.glob("nvidia/*/lib"))),
        "MULTIDIFF_CACHE_DIR": cache,
    }
    return bed.run([sys.executable, "-S", ROOT / "scripts" / "workloads.py", name], gpu, **variables | extra_variables)


def get_total_size(directory: Path) -> int:
    return sum(path.lstat().st_size for path in directory.rglob("*") if not path.is_dir())


def install_wheel(wheel: Path, directory: Path) -> int:
    """Install `wheel` and return its size without bytecode, which is the same for the original and the packed wheel."""
    run_command(
        sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", directory, wheel
    )
    return get_total_size(directory)


def measure_use(name: str, wheel: Path, packed: Path, scratch: Path) -> dict[str, Any]:
    original, installed, cache = scratch / "original", scratch / "installed", scratch / "cache"
    result: dict[str, Any] = {"installed": [install_wheel(packed, installed), install_wheel(wheel, original)]}
    _, launches = run_workload(name, original, cache)

    def time_workload(packages: Path, is_cold: bool = False) -> dict[str, float]:
        if is_cold:
            shutil.rmtree(cache, ignore_errors=True)
        seconds, launched = run_workload(name, packages, cache)
        if launched != launches:
            raise RuntimeError(f"the launches of {name} in {packages} differ from those of the original wheel")
        return seconds

    time_workload(installed)
    rounds = [
        (time_workload(installed, is_cold=True), time_workload(installed), time_workload(original))
        for _ in range(_ROUND_COUNT)
    ]
    for stage in ("start", "work"):
        result[f"{stage}_cpu_s"] = [
            statistics.median(timing[stage] for timing in runs) for runs in zip(*rounds, strict=True)
        ]
    result |= {"launches": len(launches), "cache_after_use": get_total_size(cache)}
    shutil.rmtree(cache)
    run_command(
        "env", f"MULTIDIFF_CACHE_DIR={cache}", *MULTIDIFF_COMMAND, "cache", "-q", "--warm", installed, "--arch", GPU
    )
    return result | {"cache_for_gpu": get_total_size(cache)}


def measure_alternatives(wheel: Path, scratch: Path) -> dict[str, Any]:
    targets = json.loads(subprocess.check_output([*MULTIDIFF_COMMAND, "inspect", "--json", wheel]))["targets"]
    return {
        "original": wheel.stat().st_size,
        "device": sum(usage["stored"] for usage in targets),
        "one_gpu": alternatives.measure_thin_size(wheel, GPU, scratch),
        "size_mode": alternatives.measure_size_mode(wheel),
        "xz": alternatives.measure_xz_size(wheel),
    }


def measure_packing(wheel: Path, packed: Path) -> dict[str, Any]:
    cost = run_command(*MULTIDIFF_COMMAND, "pack", "-q", "--repack", wheel, "-o", packed)
    return {"packed": packed.stat().st_size, "pack_cpu_s": cost.cpu_seconds, "pack_peak_mb": cost.peak_mb}


def measure_wheel(benchmark_name: str, scratch: Path) -> dict[str, Any]:
    name = benchmark_name.removeprefix("wheel-")
    wheel = corpora.fetch_wheel(f"{name}=={VERSIONS[name]}")
    result = measure_packing(wheel, packed := scratch / wheel.name)
    return result | measure_use(name, wheel, packed, scratch) | measure_alternatives(wheel, scratch)


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {f"wheel-{name}": measure_wheel for name in VERSIONS}


def format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f}" if size >= 20e6 else f"{size / 1e6:.1f}"


def format_tables(results: Results) -> dict[str, str]:
    wheels = {f"{name} {version}": results[f"wheel-{name}"] for name, version in VERSIONS.items()}
    downloads = [
        [name, format_megabytes(result["original"]), f"**{format_megabytes(result['packed'])}**"]
        + [format_megabytes(result[key]) for key in ("size_mode", "xz", "one_gpu")]
        for name, result in wheels.items()
    ]
    costs = [
        [
            name,
            " → ".join(map(format_megabytes, reversed(result["installed"]))),
            format_megabytes(result["cache_after_use"]),
            *(f"{seconds - result['work_cpu_s'][-1]:+z.2f}" for seconds in result["work_cpu_s"][:-1]),
            f"{result['pack_cpu_s'] / 60:.1f}",
        ]
        for name, result in wheels.items()
    ]
    details = [
        [
            name,
            *(format_megabytes(result[key]) for key in ("device", "cache_for_gpu")),
            *(" / ".join(f"{seconds:.2f}" for seconds in result[key]) for key in ("start_cpu_s", "work_cpu_s")),
            *(result[key] for key in ("launches", "pack_peak_mb")),
        ]
        for name, result in wheels.items()
    ]
    size_columns = ("as published", "packed, every GPU", "`--compress-mode=size`", "`xz -9`", "all but H100 dropped")
    cost_columns = ("installed, MB", "cache after use, MB", "first use, CPU s", "later uses, CPU s", "to pack, CPU min")
    detail_columns = ("device code, MB", "cache with all the GPU's code, MB", "start, CPU s", "work, CPU s", "launches")
    return {
        "wheel-downloads": format_table(("Download, MB", *size_columns), downloads),
        "wheel-costs": format_table(("Packed", *cost_columns), costs),
        "wheel-details": format_table(("Wheel", *detail_columns, "peak memory to pack, MB"), details),
    }
