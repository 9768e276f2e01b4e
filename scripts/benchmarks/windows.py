"""Benchmarks the sizes of packed Windows files, and their load times under Wine."""

import functools
import re
import resource
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, format_table, run_command
from tests.hosts import extract_code, parse_printed_containers
from tests.tools import Tools
from tests.windows_hosts import WindowsHosts
from tests.wine import Wine, to_windows_path


class _Wheel(NamedTuple):
    version: str
    library_pattern: str
    pack_options: tuple[str, ...] = ()


_WHEELS = {
    "bitsandbytes": _Wheel("0.51.0", "libbitsandbytes_[cr][uo]*.dll"),
    "ctranslate2": _Wheel("4.9.6", "ctranslate2.dll"),
    "xgboost": _Wheel("3.5.1", "xgboost.dll", ("--repack",)),
}
_PLATFORM, _PYTHON_VERSION, _SCIPY = "win_amd64", "3.12", "scipy==1.17.1"
_WINE_PYTHON_VERSION = "3.11"
_TRAINING_SCRIPT = """import numpy, xgboost
features = numpy.random.default_rng(0).random((2000, 8))
data = xgboost.DMatrix(features, features[:, 0] * features[:, 1])
print(xgboost.train({"device": "cpu", "nthread": 2}, data, 10).predict(data).tobytes().hex())"""
_GPUS = "8.9,gfx1100"
_VENDOR_LIBRARY_PATTERN = re.compile(r"(lib)?(cu|hip|amdhip|roc)\w+\.dll")


def _build_mock_imports(hosts: WindowsHosts, library: Path) -> None:
    """Build a mock with no-op functions next to `library` for each CUDA or HIP DLL that it imports."""
    source = library.with_name("no_op.c")
    source.write_text("long long return_zero(void) { return 0; }")
    for block in hosts.tool("llvm-readobj-22", "--coff-imports", library).split("Import {")[1:]:
        name, *functions = re.findall(r"(?:Name|Symbol): (\S+)", block)
        if _VENDOR_LIBRARY_PATTERN.fullmatch(name):
            hosts.link(
                source,
                library.with_name(name),
                "/dll",
                "/noentry",
                *(f"/export:{function}=return_zero" for function in functions),
            )


def _measure_child_cpu_seconds(call: Callable[[], object]) -> float:
    """Return the CPU seconds of the processes that `call` starts. The loader is single-threaded on Windows."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    call()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _measure_loading(original: Path, packed: Path, scratch: Path) -> dict[str, float]:
    """Time loading `original` and `packed`, which share a directory. `packed` must register all that `thin` keeps."""
    hosts = WindowsHosts(Tools(), Wine(), Path(tempfile.mkdtemp(dir=scratch)))
    thin = original.with_name("thin.dll")
    _build_mock_imports(hosts, original)
    run_command(*MULTIDIFF_COMMAND, "thin", "-qf", original, "--arch", _GPUS, "--allow-missing", "-o", thin)
    with tempfile.TemporaryDirectory(dir=hosts.wine.root / "prefix" / "drive_c") as cache:
        variables = {
            "MULTIDIFF_ARCH": _GPUS,
            "MULTIDIFF_CACHE_SIZE": None,
            "MULTIDIFF_CACHE_DIR": f"C:\\{Path(cache).name}",
        }
        hosts.run(original)
        loads = (
            _measure_child_cpu_seconds(functools.partial(hosts.run, path, **variables))
            for path in (original, packed, packed)
        )
        plain, first, later = loads
        outputs = (hosts.run(path, defines=["-DFOLLOW"], **variables).stdout for path in (thin, packed))
        expected, actual = (list(map(extract_code, parse_printed_containers(output))) for output in outputs)
    if not any(expected) or not all(set(old) <= set(new) for old, new in zip(expected, actual, strict=True)):
        raise RuntimeError(f"{packed} does not register all the code that {thin} does")
    return {"original_load_s": plain, "first_load_s": first, "later_load_s": later}


def _measure_zipped_size(path: Path) -> int:
    with zipfile.ZipFile(path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.write(path, path.name)
    return path.with_suffix(".zip").stat().st_size


def measure_library(_: str, scratch: Path) -> dict[str, Any]:
    original = corpora.fetch_windows_ggml()
    for name in (original.name, "ggml-base.dll"):
        shutil.copy(original.with_name(name), scratch)
    original, packed = scratch / original.name, scratch / "packed.dll"
    run_command(*MULTIDIFF_COMMAND, "pack", "-q", original, "-o", packed)
    return {
        "raw": _measure_zipped_size(original),
        "packed": _measure_zipped_size(packed),
        **_measure_loading(original, packed, scratch),
    }


def _check_training(original_site: Path, packed_site: Path, scratch: Path) -> None:
    """Check that the packed xgboost trains the same model on the CPU as the original."""
    shutil.unpack_archive(corpora.fetch_wheel(_SCIPY, _PLATFORM, _WINE_PYTHON_VERSION), scratch / "scipy", "zip")
    expected, actual = (
        Wine().python(
            "-c",
            _TRAINING_SCRIPT,
            PYTHONPATH=";".join(map(to_windows_path, (site, scratch / "scipy"))),
            MULTIDIFF_ARCH=_GPUS,
            MULTIDIFF_CACHE_SIZE=0,
        )
        for site in (original_site, packed_site)
    )
    if expected.returncode or (actual.stdout, actual.stderr) != (expected.stdout, expected.stderr):
        raise RuntimeError(f"training failed or differs in {packed_site}: {expected.stderr}{actual.stderr}")


def measure_wheel(benchmark_name: str, scratch: Path) -> dict[str, Any]:
    """Load every GPU library of the wheel, and report the slowest."""
    project = benchmark_name.removeprefix("windows-")
    version, library_pattern, pack_options = _WHEELS[project]
    wheel, loads = corpora.fetch_wheel(f"{project}=={version}", _PLATFORM, _PYTHON_VERSION), []
    run_command(*MULTIDIFF_COMMAND, "pack", "-q", *pack_options, wheel, "-C", scratch)
    original_site, packed_site = scratch / "original", scratch / "packed"
    shutil.unpack_archive(wheel, original_site, "zip")
    shutil.unpack_archive(scratch / wheel.name, packed_site, "zip")
    if project == "xgboost":
        _check_training(original_site, packed_site, scratch)
    for original in sorted(original_site.rglob(library_pattern)):
        packed = shutil.copy(packed_site / original.relative_to(original_site), original.with_name("packed.dll"))
        loads.append(_measure_loading(original, packed, scratch))
    slowest = max(loads, key=lambda load: load["first_load_s"])
    return {"raw": wheel.stat().st_size, "packed": (scratch / wheel.name).stat().st_size, **slowest}


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    "windows-ggml-cuda": measure_library,
    **{f"windows-{project}": measure_wheel for project in _WHEELS},
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    inputs = {
        "`ggml-cuda.dll`": results["windows-ggml-cuda"],
        **{f"the {project} wheel": results[f"windows-{project}"] for project in _WHEELS},
    }
    times = ("original_load_s", "first_load_s", "later_load_s")
    rows = [
        [name, result["raw"], result["packed"], *(f"{result[key]:.2f} s" for key in times)]
        for name, result in inputs.items()
    ]
    return {
        "windows": format_table(
            ("Input", "zipped", "packed and zipped", "original's load", "first load", "later loads"), rows
        )
    }
