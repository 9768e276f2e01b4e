"""Benchmarks `multidiff thin` for one GPU: on PyTorch, which needs the test bed, and on an image, which needs umoci."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts import corpora
from scripts.benchmarks.wheels import GPU, VERSIONS, get_total_size, install_wheel, run_workload
from scripts.measurement import MULTIDIFF_COMMAND, format_table, format_times, run_command

_IMAGE_PACKAGES = ("xgboost", "bitsandbytes")


def measure_environment(_: str, scratch: Path) -> dict[str, Any]:
    original, copy = corpora.fetch_torch_packages(), scratch / "packages"
    copy_cost = run_command("cp", "-RH", "--reflink=never", original, copy)
    thin_cost = run_command(*MULTIDIFF_COMMAND, "thin", "-q", copy, "--arch", GPU, "--in-place")
    _, launches = run_workload("torch", original, scratch / "cache", original)
    if run_workload("torch", copy, scratch / "cache", copy)[1] != launches:
        raise RuntimeError(f"the launches of the thin copy in {copy} differ from those of {original}")
    result = {"raw": get_total_size(original), "thin": get_total_size(copy), "launches": len(launches)}
    return result | {"thin_cpu_s": thin_cost.cpu_seconds, "copy_cpu_s": copy_cost.cpu_seconds}


def measure_image(_: str, scratch: Path) -> dict[str, Any]:
    original, thin = scratch / "original", scratch / "thin"
    run_command("umoci", "init", "--layout", original)
    run_command("umoci", "new", "--image", original)
    build_cpu_seconds = 0.0
    for name in _IMAGE_PACKAGES:
        install_wheel(corpora.fetch_wheel(f"{name}=={VERSIONS[name]}"), scratch / name)
        build_cpu_seconds += run_command(
            "umoci", "insert", "--rootless", "--image", original, scratch / name, "/opt/site"
        ).cpu_seconds
    cost = run_command(*MULTIDIFF_COMMAND, "thin", "-q", original, "--arch", GPU, "-o", thin)
    run_command("umoci", "unpack", "--rootless", "--image", thin, scratch / "bundle")
    run_command(*MULTIDIFF_COMMAND, "verify", "-q", scratch / "bundle/rootfs")
    result = {"raw": get_total_size(original), "thin": get_total_size(thin), "peak_mb": cost.peak_mb}
    return result | {"thin_cpu_s": cost.cpu_seconds, "build_cpu_s": build_cpu_seconds}


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    "thin-torch": measure_environment,
    "thin-image": measure_image,
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    result = results["thin-torch"]
    header = ("Input, GPU", "original", "thin", "CPU time / `cp -R`", "launches of a training step, all the same")
    row = [f"PyTorch, {GPU}", result["raw"], result["thin"], format_times(result["thin_cpu_s"], result["copy_cpu_s"])]
    image = results["thin-image"]
    image_header = ("Layers, GPU", "original", "thin", "CPU time / `umoci insert`", "peak memory, MB")
    image_row = [f"{' and '.join(_IMAGE_PACKAGES)}, {GPU}", image["raw"], image["thin"]]
    image_row += [format_times(image["thin_cpu_s"], image["build_cpu_s"]), image["peak_mb"]]
    return {
        "thin": format_table(header, [[*row, result["launches"]]]),
        "thin-image": format_table(image_header, [image_row]),
    }
