"""Benchmarks what packing libtorch_cuda adds to PyTorch's first training step, and the stages of that time.

If MULTIDIFF_BASELINE names the `multidiff` command of another release, that release is measured in the same run.
"""

import math
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from multidiff.core.vendor.parallel_compression import MAX_CHUNK_SIZE
from scripts import corpora
from scripts.benchmarks.wheels import GPU, format_megabytes, get_total_size, run_workload, run_workload_process
from scripts.measurement import MULTIDIFF_COMMAND, ROOT, Results, format_table, run_command

LIBRARY = Path("torch/lib/libtorch_cuda.so")
OTHER_GPU = "8.6"
_ROUND_COUNT, _CORE_COUNT = 5, 8
_SAMPLES_PER_SECOND = 4000
_REBUILD_MESSAGE = re.compile(r"container (\d+) for \S+: rebuilt \d+ of \d+ entries, (\d+) of")
_PASSES = {"structure pass": "_decode_structure", "register pass": "_decode_registers", "value pass": "_decode_values"}
# Both use about one thread for each MAX_CHUNK_SIZE bytes of code.
_CHUNKED_STAGES = {"assembling": r"assembler\._write_chunk", "compression": r"vendor\.|zstd\.writing\."}
# A symbol belongs to the first stage whose pattern it matches. The passes share some functions.
_SHARED_BY_PASSES, _OTHER = "shared by the passes", "page faults, copies and the rest"
_STAGE_PATTERNS = {
    **_PASSES,
    **_CHUNKED_STAGES,
    _SHARED_BY_PASSES: r"codecs\.instructions\.(?!assembler|placement)",
    "other streams and codecs": r"codecs\.|storage\.|zstd\.",
    "checksums": r"checks\.",
}
# The stub has no symbols, so the same kernels replay its requests from the checkout's library, on one thread.
_REPLAY_SCRIPT = """
import sys, time
from multidiff.core.language.layout import StructLayout
from multidiff.core.language.structs import convert_from_words
from multidiff.core.loader import offline
from multidiff.core.loader.gpus import GpuSet, parse_arch_variable
from multidiff.core.loader.manifest.layout import FOR_CUDA, Manifest
from multidiff.core.loader.rebuilding import provider
from multidiff.core.support.arena import ScopedArena
from multidiff.packing.libraries.offline_loader import OfflineLoader
from multidiff.runtime.ranges import map_file

path, gpu, *containers = sys.argv[1:]
with open(path, "rb") as file:
    loader = OfflineLoader(map_file(file.fileno()), 1)
code_provider, gpus = provider.CodeProvider(), GpuSet()
manifest = convert_from_words(StructLayout(Manifest), iter([loader._manifest_address]))
provider.initialize_provider(code_provider, manifest, 0, 1)
code_provider.cache.limit = 0
parse_arch_variable(gpu.encode(), gpus)
start = time.process_time()
for container in containers:
    request = provider.CodeRequest(group=FOR_CUDA, first=int(container), count=1, is_deferred=True)
    with ScopedArena() as arena:
        provider.get_or_rebuild_code(code_provider, request, gpus, arena)
        assert not request.failure and not request.failures.any()
    offline.free_cache_entry(request.memory)
print(time.process_time() - start)
"""


def compare_builds(
    name: str, original: Path, builds: Mapping[str, Path], gpu: str, torch: Path, cache: Path, round_count: int
) -> dict[str, dict[str, float]]:
    """Return the median time that each of `builds` adds to the workload `name` with an empty cache."""
    timings: dict[Path, list[dict[str, float]]] = {packages: [] for packages in (original, *builds.values())}
    expected_launches = None
    for _ in range(round_count):
        for packages, runs in timings.items():
            shutil.rmtree(cache, ignore_errors=True)
            seconds, launches = run_workload(name, packages, cache, torch, gpu)
            expected_launches = expected_launches or launches
            if launches != expected_launches:
                raise RuntimeError(f"the launches of {name} in {packages} differ from those in {original}")
            runs.append(seconds | {"cache": get_total_size(cache)})

    def compute_increase(packages: Path, key: str) -> float:
        packed, unpacked = (statistics.median(run[key] for run in timings[path]) for path in (packages, original))
        return packed - unpacked

    keys = {"cpu_s": "work", "wall_s": "work_wall", "cache": "cache"}
    return {
        label: {result_key: compute_increase(packages, key) for result_key, key in keys.items()}
        for label, packages in builds.items()
    }


def _list_requests(packages: Path, torch: Path, cache: Path) -> dict[str, int]:
    """Return the code size of each container that the training step requests, in order."""
    shutil.rmtree(cache, ignore_errors=True)
    messages = run_workload_process("torch", packages, cache, torch, GPU, MULTIDIFF_DEBUG=1).stderr
    return {container: int(size) for container, size in _REBUILD_MESSAGE.findall(messages)}


def _profile_replay(library: Path, containers: Sequence[str], profile: Path) -> dict[str, float]:
    """Return the CPU seconds of each stage."""
    replay = [sys.executable, "-c", _REPLAY_SCRIPT, library, GPU, *containers]
    record = ["perf", "record", "-q", "-e", "cpu-clock", "-F", str(_SAMPLES_PER_SECOND), "-o", profile]
    total_seconds = float(subprocess.check_output([*record, *replay], cwd=ROOT))
    samples = subprocess.check_output(["perf", "script", "-i", profile, "-F", "ip,sym,dso"], text=True).splitlines()
    counts = Counter(
        next((stage for stage, pattern in _STAGE_PATTERNS.items() if re.search(pattern, sample)), _OTHER)
        for sample in samples
        if "libmultidiff-encoder" in sample
    )
    seconds = {stage: counts[stage] / _SAMPLES_PER_SECOND for stage in _STAGE_PATTERNS}
    seconds[_OTHER] = total_seconds - sum(seconds.values())
    pass_scale = 1 + seconds.pop(_SHARED_BY_PASSES) / sum(seconds[stage] for stage in _PASSES)
    return {stage: time * (pass_scale if stage in _PASSES else 1) for stage, time in seconds.items()}


def measure_stages(packages: Path, torch: Path, scratch: Path) -> list[tuple[str, float, float]]:
    """Return each stage's CPU seconds, and its computed seconds on the critical path of `_CORE_COUNT` cores."""
    requests = _list_requests(packages, torch, scratch / "cache")
    seconds = _profile_replay(packages / LIBRARY, list(requests), scratch / "profile")
    chunk_counts = [(size, math.ceil(size / MAX_CHUNK_SIZE)) for size in requests.values()]
    serial_size = sum(size / count * math.ceil(count / _CORE_COUNT) for size, count in chunk_counts)
    slowest_pass = max(_PASSES, key=seconds.__getitem__)
    serial_fractions = {stage: float(stage == slowest_pass) for stage in _PASSES}
    serial_fractions |= dict.fromkeys(_CHUNKED_STAGES, serial_size / sum(requests.values()))
    return [(stage, time, time * serial_fractions.get(stage, 1)) for stage, time in seconds.items()]


def measure_builds(builds: Mapping[str, Path], torch: Path, scratch: Path, round_count: int) -> dict[str, Any]:
    """`builds` are directories for PYTHONPATH with a packed `LIBRARY`. The first one is this checkout's."""
    return {
        "sizes": {label: (packages / LIBRARY).stat().st_size for label, packages in builds.items()},
        "stages": measure_stages(next(iter(builds.values())), torch, scratch),
        "gpus": {
            gpu: compare_builds("torch", torch, builds, gpu, torch, scratch / "cache", round_count)
            for gpu in (GPU, OTHER_GPU)
        },
    }


def measure_first_use(_: str, scratch: Path) -> dict[str, Any]:
    torch, commands = corpora.fetch_torch_packages(), {"this release": MULTIDIFF_COMMAND}
    if baseline := os.environ.get("MULTIDIFF_BASELINE"):
        commands[subprocess.check_output([baseline, "--version"], text=True).split()[-1]] = (baseline,)
    builds = {label: scratch / str(index) for index, label in enumerate(commands)}
    for label, packages in builds.items():
        shutil.copytree(torch / "torch", packages / "torch", ignore=shutil.ignore_patterns(LIBRARY.name))
        run_command(*commands[label], "pack", "-q", "--repack", torch / LIBRARY, "-o", packages / LIBRARY)
    return measure_builds(builds, torch, scratch, _ROUND_COUNT)


BENCHMARKS = {"first-use": measure_first_use}


def format_tables(results: Results) -> dict[str, str]:
    result = results["first-use"]
    builds = [
        [
            f"{label}, {gpu}",
            f"{result['sizes'][label] / 1e6:.1f}",
            *(f"{added[key]:+.2f}" for key in ("cpu_s", "wall_s")),
            format_megabytes(added["cache"]),
        ]
        for gpu, by_label in result["gpus"].items()
        for label, added in by_label.items()
    ]
    _, *columns = zip(*result["stages"], strict=True)
    stages = [
        [stage, *(f"{1000 * seconds:.0f}" for seconds in times)]
        for stage, *times in [*result["stages"], ("total", *map(sum, columns))]
    ]
    return {
        "first-use": format_table(("Packed by, GPU", "library, MB", "CPU s", "wall s", "cache, MB"), builds),
        "first-use-stages": format_table(("Stage", "CPU ms", f"critical path on {_CORE_COUNT} cores, ms"), stages),
    }
