"""Benchmarks the costs of packing: its CPU time, the archive's size, and the time to read the archive."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from multidiff.encoding.pipeline import write_archive
from multidiff.encoding.scan.inputs import list_inputs
from multidiff.encoding.tuning import ARCHIVE_TUNINGS
from multidiff.packing.host import analyze_host
from multidiff.runtime import packed
from multidiff.runtime.parallel import resolve_thread_count
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, ROOT, Results, format_table, run_command

_ROUND_COUNT = 5
_SAMPLE, _SAMPLE_STEP, _SAMPLE_GPU = "libtorch_cuda-sample", 24, "9.0"
_UNIT_ASSEMBLY = """.section .nv_fatbin,"a"; .balign 8; unit{0}: .incbin "unit{0}"
.section .nvFatBinSegment,"aw"; .balign 8; .long 0x466243B1, 1; .quad unit{0}, 0
"""
# Prints the CPU seconds to read all entries of a target together, and the mean seconds to read one entry.
_READ_SCRIPT = """
import sys, tempfile, time, multidiff
with multidiff.open(sys.argv[1], cache_size=0) as archive, tempfile.TemporaryDirectory() as directory:
    names, start = [entry.name for entry in archive.members if entry.target == sys.argv[2]], time.process_time()
    archive.extract(directory, names=names, members=True, threads=1)
    middle = time.process_time()
    for name in names:
        archive.read(name)
    print(middle - start, (time.process_time() - middle) / len(names))
"""


def _fetch_bitsandbytes_library(name: str) -> Path:
    wheel = corpora.fetch_wheel("bitsandbytes==0.50.2")
    directory = corpora.get_or_create_directory(
        corpora.CACHE_DIRECTORY / "packages" / "bitsandbytes", zipfile.ZipFile(wheel).extractall
    )
    return directory / "bitsandbytes" / name


def _build_torch_sample() -> Path:
    """Build a library from a subset of libtorch_cuda's containers, which is much quicker to pack than all of them."""

    def make(directory: Path) -> None:
        (file,) = list_inputs((corpora.fetch_torch_packages() / "torch" / "lib" / "libtorch_cuda.so").resolve())
        containers = analyze_host(file.map()).containers[::_SAMPLE_STEP]
        for index, container in enumerate(containers):
            (directory / f"unit{index}").write_bytes(file.read(container.byte_range))
        (directory / "units.s").write_text("".join(_UNIT_ASSEMBLY.format(index) for index in range(len(containers))))
        run_command("cc", "-shared", "-Wl,-z,noexecstack", "units.s", "-o", "libsample.so", cwd=directory)

    return corpora.get_or_create_directory(corpora.CACHE_DIRECTORY / "packages" / _SAMPLE, make) / "libsample.so"


# For each library: a function that returns its path, the target that `pack` prefers by default, and another target.
_LIBRARIES: dict[str, tuple[Callable[[], Path], tuple[str, str]]] = {
    _SAMPLE: (_build_torch_sample, ("sm_90", "sm_86")),
    "libtorch_cuda_linalg": (
        lambda: corpora.fetch_torch_packages() / "torch" / "lib" / "libtorch_cuda_linalg.so",
        ("sm_90", "sm_86"),
    ),
    "libnvjpeg13": (corpora.LIBRARIES["libnvjpeg13"], ("sm_90", "sm_86")),
    "libbitsandbytes_cuda130": (lambda: _fetch_bitsandbytes_library("libbitsandbytes_cuda130.so"), ("sm_90", "sm_86")),
    "librocrand": (corpora.LIBRARIES["librocrand"], ("gfx90a:xnack-", "gfx1030")),
}


def _get_archive_size(library: Path) -> int:
    packed_file = packed.parse_packed_file(memoryview(library.read_bytes()))
    assert packed_file, f"{library} was not packed"
    return packed_file.archive.size


def _measure_thorough_size(library: Path, archive: Path) -> int:
    """Return the archive size of the same containers without recipes, with the block size and search of `encode`."""
    (file,) = list_inputs(library)
    only = {file.name: analyze_host(file.map()).containers}
    write_archive([file], archive, ARCHIVE_TUNINGS["default"], True, resolve_thread_count(None), None, only=only)
    return archive.stat().st_size


def _measure_reads(packed_library: Path, target: str) -> dict[str, Any]:
    command = [sys.executable, "-c", _READ_SCRIPT, packed_library, target]
    rounds = [map(float, subprocess.check_output(command).split()) for _ in range(_ROUND_COUNT)]
    all_seconds, entry_seconds = map(min, zip(*rounds, strict=True))
    return {"target": target, "all_s": all_seconds, "one_s": entry_seconds}


def _measure_first_load(packed_library: Path, scratch: Path) -> float:
    """Return the minimum CPU seconds of a process that loads `packed_library` with an empty cache."""
    run_command("cc", ROOT / "tests" / "mocks" / "load.c", "-o", scratch / "load")

    def measure_load() -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as cache:
            variables = f"MULTIDIFF_CACHE_DIR={cache}", f"MULTIDIFF_ARCH={_SAMPLE_GPU}"
            cost = run_command("env", *variables, scratch / "load", packed_library)
            if not any(path.is_file() and path.stat().st_size for path in Path(cache).rglob("*")):
                raise RuntimeError(f"loading {packed_library} wrote no code to the cache {cache}")
        return cost.cpu_seconds

    return min(measure_load() for _ in range(_ROUND_COUNT))


def measure_library(benchmark_name: str, scratch: Path) -> dict[str, Any]:
    find_library, targets = _LIBRARIES[benchmark_name.removeprefix("costs-")]
    library = find_library().resolve()
    result: dict[str, Any] = {}
    for label, options in {"default": [], "repack": ["--repack"]}.items():
        cost = run_command(*MULTIDIFF_COMMAND, "pack", *options, "-q", library, "-o", scratch / label)
        result |= {f"{label}_cpu_s": cost.cpu_seconds, f"{label}_archive": _get_archive_size(scratch / label)}
    result["thorough_archive"] = _measure_thorough_size(library, scratch / "thorough")
    for label, target in zip(("preferred", "other"), targets, strict=True):
        result[label] = _measure_reads(scratch / "default", target)
    if benchmark_name.endswith(_SAMPLE):
        result["first_load_s"] = _measure_first_load(scratch / "default", scratch)
    return result


BENCHMARKS = {f"costs-{name}": measure_library for name in _LIBRARIES}


def format_tables(results: Results) -> dict[str, str]:
    rows = {name: results[f"costs-{name}"] for name in _LIBRARIES}
    packing = (
        [
            name,
            *(f"{row[f'{label}_cpu_s']:.1f}" for label in ("default", "repack")),
            row["default_archive"],
            f"{row['repack_archive'] / row['thorough_archive']:.3f}",
        ]
        for name, row in rows.items()
    )
    reading = (
        [
            f"{name}, {row[label]['target']}" + " (preferred)" * (label == "preferred"),
            *(f"{1000 * row[label][key]:.1f}" for key in ("all_s", "one_s")),
        ]
        for name, row in rows.items()
        for label in ("preferred", "other")
    )
    first_load = [f"{_SAMPLE}, {_SAMPLE_GPU}", f"{rows[_SAMPLE]['first_load_s']:.2f}"]
    return {
        "costs-packing": format_table(
            ("Library", "CPU s", "with `--repack`", "archive", "archive / thorough"), packing
        ),
        "costs-loading": format_table(("Library, GPU", "first load, CPU s"), [first_load]),
        "costs-reading": format_table(("Library, target", "all its code, CPU ms", "one entry, CPU ms"), reading),
    }
