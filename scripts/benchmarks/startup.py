"""Benchmarks small jobs, in which startup time dominates, reads from a kernel store, and the core's checksums."""

import functools
import hashlib
import os
import random
import statistics
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import multidiff
from multidiff.core.checks.crc32 import crc32
from multidiff.core.checks.sha256 import sha256
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, ROOT, Results, format_table, format_times, measure_ratio, run_command

_SAMPLE = ROOT / "corpora" / "sample"
_ROUND_COUNT = 15
_COLD_READ_SCRIPT = """
import multidiff, statistics, sys, time
def time_read(name):
    start = time.perf_counter()
    multidiff.open(sys.argv[1]).read(name)
    return time.perf_counter() - start
print(statistics.median(min(time_read(name), time_read(name)) for name in sys.argv[2:]))
"""


def _measure_with_peer(call: Any, peer: Any, round_count: int = _ROUND_COUNT) -> list[float]:
    seconds, ratio = measure_ratio(call, peer, round_count)
    return [seconds, seconds / ratio]


def _build_c_example(scratch: Path) -> Path:
    runtime = Path(multidiff.__file__).with_name("runtime")
    link_options = [f"-I{runtime}", f"-L{runtime}", f"-Wl,-rpath,{runtime}", "-lmultidiff", "-pthread"]
    run_command("cc", ROOT / "docs" / "example" / "read_member.c", *link_options, "-o", scratch / "read_member")
    return scratch / "read_member"


def measure_startup(_: str, scratch: Path) -> dict[str, Any]:
    archive = scratch / "sample.mdiff"
    encode = (*MULTIDIFF_COMMAND, "encode", "-qf", _SAMPLE, "-o", archive)
    encode_s = min(run_command(*encode).seconds for _ in range(3))
    python = functools.partial(run_command, sys.executable, "-c", "import argparse, ctypes, pathlib, tempfile")
    commands = {
        "`extract` everything": (*MULTIDIFF_COMMAND, "extract", "-qf", archive, "-C", scratch),
        "`extract --arch gfx90a`": (*MULTIDIFF_COMMAND, "extract", "-qf", archive, "-C", scratch, "--arch", "gfx90a"),
        "`list`": (*MULTIDIFF_COMMAND, "list", archive),
        "`verify`": (*MULTIDIFF_COMMAND, "verify", "-q", archive),
        "`inspect`": (*MULTIDIFF_COMMAND, "inspect", _SAMPLE),
        "one member, by the C example": (_build_c_example(scratch), archive, "sample/amdgpu/kernels-gfx90a.hsaco"),
    }
    rows = {
        f"{title} / starting Python": _measure_with_peer(functools.partial(run_command, *command), python)
        for title, command in commands.items()
    }
    return rows | {"`encode`": [encode_s]}


def measure_store(_: str, scratch: Path) -> dict[str, Any]:
    directory = corpora.fetch_kernel_store()
    archive = multidiff.encode(directory, scratch / "store.mdiff").path
    paths = sorted(directory.rglob("*.co"))
    names = [str(path.relative_to(directory.parent)) for path in random.Random(0).sample(paths, 100)]
    with zipfile.ZipFile(scratch / "store.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        for name in names:
            zipped.write(directory.parent / name, name)
    cold_seconds = float(subprocess.check_output([sys.executable, "-c", _COLD_READ_SCRIPT, archive, *names[:31]]))
    example = _build_c_example(scratch)
    c_seconds = statistics.median(
        min(run_command(example, archive, name).seconds for _ in range(2)) for name in names[:31]
    )
    with multidiff.open(archive) as store, zipfile.ZipFile(scratch / "store.zip") as zipped:
        assert [store.read(name) for name in names] == [zipped.read(name) for name in names]
        warm_times = _measure_with_peer(
            lambda: [store.read(name) for name in names], lambda: [zipped.read(name) for name in names]
        )
    return {
        "open it and read one kernel": [cold_seconds],
        "open it and read one kernel, as a whole C program": [c_seconds],
        "read 100 scattered kernels a second time / `zipfile`": warm_times,
    }


def measure_checksums(*_: object) -> dict[str, Any]:
    data = os.urandom(1 << 24)
    return {
        "SHA-256 of 16 MiB / `hashlib`": _measure_with_peer(
            lambda: sha256(data), lambda: hashlib.sha256(data).digest()
        ),
        "CRC-32 of 16 MiB / `zlib`": _measure_with_peer(lambda: crc32(data), lambda: zlib.crc32(data)),
    }


BENCHMARKS = {"startup": measure_startup, "store": measure_store, "checksums": measure_checksums}


def format_tables(results: Results) -> dict[str, str]:
    return {
        benchmark_name: format_table(
            ["Work / its peer", "Time"],
            ([title, format_times(*times)] for title, times in results[benchmark_name].items()),
        )
        for benchmark_name in BENCHMARKS
    }
