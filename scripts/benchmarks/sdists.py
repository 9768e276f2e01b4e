"""Benchmarks `sdist` on whole releases: its size, and the CPU time of pip against that for the wheel."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scripts import corpora
from scripts.benchmarks.wheels import VERSIONS, format_megabytes
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, format_times, run_command

_PIP_INSTALL = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-cache-dir")
_TORCH = f"torch=={VERSIONS['torch']}"


def _fetch_packed_torch(scratch: Path) -> list[Path]:
    run_command(*MULTIDIFF_COMMAND, "pack", "-q", "--repack", corpora.fetch_wheel(_TORCH), "-C", scratch / "packed")
    return list((scratch / "packed").iterdir())


def _fetch_ctranslate2(_: Path) -> list[Path]:
    versions = ("3.11", "3.12", "3.13")
    return [corpora.fetch_wheel("ctranslate2==4.9.6", "manylinux_2_28_x86_64", version) for version in versions]


_RELEASES: dict[str, tuple[str, Callable[[Path], list[Path]]]] = {
    "sdist-flashinfer": ("flashinfer-cubin 0.6.13", lambda _: [corpora.fetch_wheel("flashinfer-cubin==0.6.13")]),
    "sdist-ctranslate2": ("ctranslate2 4.9.6, Python 3.11 to 3.13", _fetch_ctranslate2),
    "sdist-torch": (f"torch {VERSIONS['torch']}, packed first", _fetch_packed_torch),
}
"""The title of each release, and a function that returns its wheels. The first wheel is for Python 3.11."""


def measure_installation(sdist: Path, wheel: Path, scratch: Path) -> dict[str, Any]:
    """Install both, and check that the files are the same. Only pip's own records name the source."""
    costs = [
        run_command(*_PIP_INSTALL, "--no-compile", "--target", scratch / directory, path)
        for directory, path in (("from-sdist", sdist), ("from-wheel", wheel))
    ]
    run_command("diff", "-rq", "-x", "RECORD", "-x", "direct_url.json", scratch / "from-sdist", scratch / "from-wheel")
    return {"install_s": costs[0].cpu_seconds, "install_mb": costs[0].peak_mb, "wheel_install_s": costs[1].cpu_seconds}


def measure_release(name: str, scratch: Path) -> dict[str, Any]:
    wheels = _RELEASES[name][1](scratch)
    cost = run_command(*MULTIDIFF_COMMAND, "sdist", "-q", *wheels, "-C", scratch / "upload")
    (sdist,) = (scratch / "upload").iterdir()
    sizes = {"wheels": sum(wheel.stat().st_size for wheel in wheels), "size": sdist.stat().st_size}
    return {**sizes, "build_s": cost.cpu_seconds, **measure_installation(sdist, wheels[0], scratch)}


BENCHMARKS = dict.fromkeys(_RELEASES, measure_release)


def format_tables(results: Results) -> dict[str, str]:
    def format_row(title: str, result: Results) -> list[object]:
        sizes = (format_megabytes(result["wheels"]), f"**{result['size'] / 1e6:.3g}**")
        times = format_times(result["install_s"], result["wheel_install_s"])
        return [title, *sizes, times, result["install_mb"], f"{result['build_s'] / 60:.1f}"]

    header = [
        "Release",
        "wheels, MB",
        "sdist, MB",
        "pip's CPU time / the wheel's",
        "peak memory, MB",
        "to build, CPU min",
    ]
    return {
        "sdists": format_table(header, (format_row(title, results[name]) for name, (title, _) in _RELEASES.items()))
    }
