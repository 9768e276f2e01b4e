"""Times commands and calls, caches slow measurements for this machine, and formats tables."""

import hashlib
import json
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scripts.corpora import CACHE_DIRECTORY

ROOT = Path(__file__).resolve().parent.parent
MULTIDIFF_COMMAND = (sys.executable, "-m", "multidiff")
Results = dict[str, Any]


class Cost(NamedTuple):
    seconds: float
    peak_mb: int
    cpu_seconds: float


def run_command(*command: str | Path, output: Path | None = None, cwd: Path | None = None) -> Cost:
    """Run `command` under GNU time: a direct child would inherit this large process's peak memory."""
    with tempfile.NamedTemporaryFile("r") as report, open(output or "/dev/null", "wb") as stdout:
        start = time.perf_counter()
        subprocess.run(
            ["/usr/bin/time", "-f", "%M %U %S", "-o", report.name, *command], stdout=stdout, cwd=cwd, check=True
        )
        seconds, (peak_kb, *cpu_seconds) = time.perf_counter() - start, map(float, report.read().split())
        return Cost(seconds, round(peak_kb * 1024 / 1e6), sum(cpu_seconds))


def measure_seconds(call: Callable[[], object], repeats: int = 5) -> float:
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    return min(timings)


def measure_ratio(call: Callable[[], object], peer: Callable[[], object], repeats: int = 5) -> tuple[float, float]:
    """Return the minimum time of `call`, and its ratio to that of `peer`. They alternate, so noise affects both."""
    timings, peer_timings = zip(
        *((measure_seconds(call, 1), measure_seconds(peer, 1)) for _ in range(repeats)), strict=True
    )
    return min(timings), min(timings) / min(peer_timings)


def describe_processor() -> str:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return f"{models[0].partition(':')[2].strip() if models else platform.machine()}, {len(models)} cores"


def get_machine_directory(*names: str) -> Path:
    machine = hashlib.sha256(f"{platform.node()} {describe_processor()}".encode()).hexdigest()[:12]
    directory = CACHE_DIRECTORY.joinpath("machines", machine, *names)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def load_or_measure(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return dict(json.loads(path.read_text()))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    lines += [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_times(seconds: float, peer_seconds: float | None = None) -> str:
    """Format a time, followed by the peer's time and the ratio if there is a peer."""
    scale, unit = (1000, "ms") if max(seconds, peer_seconds or 0) < 0.5 else (1, "s")
    comparison = f" / {scale * peer_seconds:.3g} {unit} = {seconds / peer_seconds:.2f}" if peer_seconds else ""
    return f"{scale * seconds:.3g} {unit}{comparison}"
