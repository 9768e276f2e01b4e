"""Benchmarks host libraries that are larger than one block against xz: size and encoding time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts import corpora, peers
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, format_times, run_command

_LIBRARIES: dict[str, Callable[[], Path]] = {
    "libtorch_python": lambda: corpora.fetch_torch_packages() / "torch/lib/libtorch_python.so",
    "libproton": lambda: corpora.fetch_torch_packages() / "triton/_C/libproton.so",
}


def measure_host_library(name: str, scratch: Path) -> dict[str, Any]:
    library, archive = _LIBRARIES[name.removeprefix("host-code-")](), scratch / "host.mdiff"
    xz = peers.measure_solid(name, "xz -9", lambda: [library.read_bytes()])
    cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", library, "-o", archive)
    run_command(*MULTIDIFF_COMMAND, "extract", "-q", archive, "-C", scratch)
    run_command("cmp", library, scratch / library.name)
    return {"xz": xz, "size": archive.stat().st_size, "encode_s": cost.cpu_seconds}


BENCHMARKS = {f"host-code-{name}": measure_host_library for name in _LIBRARIES}


def format_tables(results: Results) -> dict[str, str]:
    def format_row(name: str, result: Results) -> list[object]:
        xz, size = result["xz"], result["size"]
        times = format_times(result["encode_s"], xz["encode_s"])
        return [name, xz["raw"], xz["size"], f"{size:,} ({xz['size'] / size:.2f}x)", times]

    header = ["Library", "File", "xz -9", "default (smaller by)", "CPU time to encode / xz"]
    return {"host-code": format_table(header, (format_row(name, results[f"host-code-{name}"]) for name in _LIBRARIES))}
