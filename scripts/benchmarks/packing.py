"""Benchmarks the sizes and load times of packed libraries, with mocks for the vendors' runtimes."""

import re
import shutil
import subprocess
import zipfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import multidiff
from scripts import corpora, peers
from scripts.measurement import MULTIDIFF_COMMAND, ROOT, Cost, format_table, format_times, measure_ratio, run_command

# The libraries whose loading is timed, each with a GPU.
GPUS = {"librocsparse": "gfx1030", "libggml-cuda": "8.9"}
_LIBRARIES = (*GPUS, "libnvjpeg13")
_PEER = "solid zstd -9 --long"
_ROUND_COUNT, _WARM_ROUND_COUNT = 3, 21


def _measure_zipped_size(path: Path, scratch: Path) -> int:
    with zipfile.ZipFile(scratch / "zipped", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.write(path, path.name)
    return (scratch / "zipped").stat().st_size


def measure_library(name: str, scratch: Path) -> dict[str, Any]:
    library = corpora.LIBRARIES[name]()
    packed = scratch / "packed" / library.name
    cost = run_command(*MULTIDIFF_COMMAND, "pack", "-q", library, "-o", packed)
    result: dict[str, Any] = {"pack_s": cost.seconds, "pack_peak_mb": cost.peak_mb}
    for label, path in (("raw", library), ("packed", packed)):
        result |= {label: path.stat().st_size, f"{label}_zipped": _measure_zipped_size(path, scratch)}
    if name in GPUS:
        with multidiff.open(packed) as archive:
            result["thin"] = archive.extract(scratch / "thin", GPUS[name])[0].size
        result |= measure_loading(name, library, packed, scratch)
    return result


def measure_loading(name: str, library: Path, packed: Path, scratch: Path) -> dict[str, Any]:
    """Time whole processes that load the library and exit."""
    directories, cache = f"{_build_mock_runtimes(library, scratch / 'mocks')}:{library.parent}", scratch / "cache"
    run_command("cc", ROOT / "tests" / "mocks" / "load.c", "-o", scratch / "load")

    def load(path: Path) -> Cost:
        variables = [f"LD_LIBRARY_PATH={directories}", f"MULTIDIFF_CACHE_DIR={cache}", f"MULTIDIFF_ARCH={GPUS[name]}"]
        return run_command("env", *variables, scratch / "load", path)

    def load_cold() -> Cost:
        shutil.rmtree(cache, ignore_errors=True)
        return load(packed)

    def measure_extra_ms(call: Callable[[], object]) -> float:
        seconds, ratio = measure_ratio(call, lambda: load(library), _WARM_ROUND_COUNT)
        return 1000 * (seconds - seconds / ratio)

    peers.measure_solid(name, _PEER, lambda: (code for _, _, code in corpora.iterate_device_code(name)))
    unzstd = ("zstd", "-qdc", "--long=31", peers.get_solid_path(name, _PEER))
    load_costs, peer_costs = zip(*((load_cold(), run_command(*unzstd)) for _ in range(_ROUND_COUNT)), strict=True)
    return {
        "first_load_s": min(load_costs).seconds,
        "first_load_vs_zstd": min(load_costs).seconds / min(peer_costs).seconds,
        "first_load_peak_mb": max(cost.peak_mb for cost in load_costs),
        "later_load_extra_ms": measure_extra_ms(lambda: load(packed)),
    }


def _build_mock_runtimes(library: Path, directory: Path) -> Path:
    """Build a mock with no-op functions for each CUDA or HIP library that `library` depends on."""
    listing = subprocess.check_output(["readelf", "-dW", "--dyn-syms", library], text=True)
    by_version = defaultdict(list)
    for symbol, version in re.findall(r" UND ((?:__)?(?:cu|hip)\w+)(?:@(\S+))?", listing):
        by_version[version].append(symbol)
    directory.mkdir()
    functions = (f"long {symbol}(void) {{ return 0; }}\n" for symbols in by_version.values() for symbol in symbols)
    (directory / "functions.c").write_text("".join(functions))
    versions = (f"{version} {{ {'; '.join(symbols)}; }};\n" for version, symbols in by_version.items() if version)
    (directory / "versions").write_text("".join(versions))
    for needed in re.findall(r"\(NEEDED\).*\[(lib(?:cu|amdhip)\S+)\]", listing):
        options = ["-shared", "-fPIC", f"-Wl,--version-script={directory / 'versions'}"]
        run_command("cc", *options, directory / "functions.c", "-o", directory / needed)
    return directory


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    f"pack-{name}": lambda _, scratch, name=name: measure_library(name, scratch) for name in _LIBRARIES
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    libraries = {name: results[f"pack-{name}"] for name in _LIBRARIES}
    sizes = [
        [name, *(result[key] for key in ("raw", "packed", "raw_zipped", "packed_zipped")), f"{result['pack_s']:.0f} s"]
        for name, result in libraries.items()
    ]
    loads = [
        [
            f"{name}, {GPUS[name]}",
            format_times(result["first_load_s"], result["first_load_s"] / result["first_load_vs_zstd"]),
            f"{result['first_load_peak_mb']} MB",
            f"{result['later_load_extra_ms']:+.1f} ms",
            result["thin"],
        ]
        for name, result in libraries.items()
        if name in GPUS
    ]
    load_heading = ("Library, GPU", "first load / `zstd -d`", "its peak", "later loads", "thin file")
    return {
        "pack-sizes": format_table(
            ("Input", "original", "packed", "zipped", "packed and zipped", "time to pack"), sizes
        ),
        "pack-loading": format_table(load_heading, loads),
    }
