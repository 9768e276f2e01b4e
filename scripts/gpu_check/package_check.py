"""Packs and thins copies of installed packages, and compares their results with the originals' bit for bit.

Packing takes most of the time, so thinning and the untimed runs overlap with it. The timed runs follow on an otherwise
idle machine. Every stage has a deadline, and the report covers whatever has finished by then.
"""

import json
import os
import runpy
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import worker
from .comparison import WorkloadRun, compare_runs
from .environments import Distribution, VirtualEnvironment, find_distributions, link_files, list_files
from .processes import MULTIDIFF_COMMAND, make_environment, run_until
from .sample_check import REBUILT_SIZE_PATTERN

DEFAULT_DISTRIBUTIONS = ["torch", "nvidia-cublas*", "nvidia-cudnn*", "nvidia-nccl*", "cupy*", "jax-cuda*"]
DEFAULT_DISTRIBUTIONS += ["nvidia-cusolver*", "nvidia-cufft*", "nvidia-curand*", "nvidia-*"]
_PACKING_SHARE = 0.58
"""The fraction of the timeout after which packing stops, which leaves the remainder for the timed runs."""
_WORKLOAD_SHARE = 0.19
"""The fraction of the timeout that one run of a workload may take, so that a hang cannot block the later runs."""
_CPUS_PER_PACK = 3
"""Packing has serial phases, so several distributions are packed concurrently."""
_ORIGINAL_RUNS = ("original-1", "original-2", "original-timed")
_COMPARED_RUNS = ("thin", "packed-cold", "packed-warm")
_MAX_REPORTED_MISMATCHES = 10


def _get_total_size(directory: Path) -> int:
    return sum((directory / path).stat().st_size for path in list_files(directory))


class PackageCheck:
    def __init__(self, workloads_file: Path, work_directory: Path, output_directory: Path, timeout: float) -> None:
        self._workloads_file = workloads_file
        self._workload_names = list(runpy.run_path(str(workloads_file))["WORKLOADS"])
        self._work_directory = work_directory
        self._output_directory = output_directory
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._packing_deadline = self._start + timeout * _PACKING_SHARE
        self._workload_timeout = timeout * _WORKLOAD_SHARE
        self._cpu_count = len(os.sched_getaffinity(0))
        self._original = VirtualEnvironment(work_directory / "original")
        self._runs: dict[str, dict[str, WorkloadRun]] = {}
        self._errors: list[str] = []

    def run(self, distributions: Sequence[Distribution]) -> bool:
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._copy_distribution, distributions))
        names = [distribution.name for distribution in distributions if distribution.libraries]
        self._log(f"copied {', '.join(f'{entry.name} {entry.version}' for entry in distributions)}")
        with ThreadPoolExecutor(max(1, self._cpu_count // _CPUS_PER_PACK)) as pool:
            pack_results = pool.map(self._pack_distribution, names)
            self._run_workloads("original-1", self._original)
            with ThreadPoolExecutor(max(1, self._cpu_count // 4)) as thin_pool:
                thin_results = thin_pool.map(self._thin_distribution, names)
                self._run_workloads("original-2", self._original)
            self._run_workloads("thin", self._create_environment("thin", list(thin_results)))
        packed = self._create_environment("packed", list(pack_results))
        self._run_workloads("packed-cold", packed)
        self._run_workloads("packed-warm", packed)
        self._run_workloads("original-timed", self._original)
        return self._report_results()

    def _log(self, message: str) -> None:
        line = f"[{time.monotonic() - self._start:3.0f} s] {message}"
        print(line + "\n", end="", flush=True)
        with (self._output_directory / "report.txt").open("a") as report:
            report.write(line + "\n")

    def _copy_distribution(self, distribution: Distribution) -> None:
        link_files(distribution.site_directory, self._original.site_directory, distribution.files)
        # The inputs are real copies: a new hard link changes a file's ctime, and multidiff rejects inputs that change.
        for library in distribution.libraries:
            copy = self._work_directory / "inputs" / distribution.name / library
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(distribution.site_directory / library, copy)

    def _pack_distribution(self, name: str) -> Path | None:
        # NVIDIA's libraries hold gigabytes of device code, which the default effort cannot pack in time.
        effort = ["--fast"] if name.startswith("nvidia-") else []
        return self._rewrite_distribution(name, "pack", "--repack", *effort, "-T", str(max(1, self._cpu_count // 2)))

    def _thin_distribution(self, name: str) -> Path | None:
        return self._rewrite_distribution(name, "thin", "--arch", "native", "--allow-missing")

    def _rewrite_distribution(self, name: str, subcommand: str, *options: str) -> Path | None:
        """Return the directory with the rewritten libraries of distribution `name`, or None if there is none."""
        source, output = self._work_directory / "inputs" / name, self._work_directory / f"{subcommand}-{name}"
        log_path = self._output_directory / f"{subcommand}.{name}.log"
        command = ["nice", *MULTIDIFF_COMMAND, subcommand, source, "-o", output, *options]
        usage = run_until(self._packing_deadline, command, log_path, make_environment())
        if usage.status is None:
            self._log(f"{subcommand} {name}: timed out, so the original libraries are used")
        elif usage.status:
            self._errors.append(f"{subcommand} {name}: exit status {usage.status}, see {log_path.name}")
            self._log(self._errors[-1])
        else:
            sizes = f"{_get_total_size(source) / 1e6:.1f} -> {_get_total_size(output) / 1e6:.1f} MB"
            self._log(f"{subcommand} {name}: {sizes} in {usage.wall_seconds:.0f} s, {usage.cpu_seconds:.0f} CPU s")
            return output
        return None

    def _create_environment(self, name: str, library_directories: Sequence[Path | None]) -> VirtualEnvironment:
        """Clone the original environment, with the bytecode that its runs compiled, and replace its libraries."""
        environment = VirtualEnvironment(self._work_directory / name)
        for directory in (self._original.site_directory, *filter(None, library_directories)):
            environment.install(directory)
        return environment

    def _run_workloads(self, run_name: str, environment: VirtualEnvironment) -> None:
        with ThreadPoolExecutor(self._cpu_count) as pool:
            runs = list(pool.map(lambda name: self._run_workload(run_name, name, environment), self._workload_names))
        self._runs[run_name] = dict(zip(self._workload_names, runs, strict=True))
        self._log(f"{run_name}: {sum(len(run.results) for run in runs)} results")

    def _run_workload(self, run_name: str, name: str, environment: VirtualEnvironment) -> WorkloadRun:
        log_path, results_path = (self._output_directory / f"{run_name}.{name}.{suffix}" for suffix in ("log", "jsonl"))
        launch_log = self._work_directory / f"{run_name}.{name}.launches"
        results_path.write_text("")
        launch_log.touch()
        # Each workload has a cache of its own, so that every cold run is cold.
        cache = self._work_directory / "caches" / name
        variables = make_environment(MULTIDIFF_DEBUG="1", MULTIDIFF_CACHE_DIR=str(cache), BED_LOG=str(launch_log))
        command = [environment.python, "-P", worker.__file__, self._workloads_file, name, results_path]
        usage = run_until(min(self._deadline, time.monotonic() + self._workload_timeout), command, log_path, variables)
        rebuilt_size = sum(map(int, REBUILT_SIZE_PATTERN.findall(log_path.read_text(errors="replace"))))
        return WorkloadRun(usage, dict(map(json.loads, results_path.read_text().splitlines())), rebuilt_size)

    def _report_results(self) -> bool:
        """Log the comparisons and the costs. Return True if nothing failed and every kind of copy was tested."""
        for run_name in _COMPARED_RUNS:
            equal_count = 0
            for name, run in self._runs[run_name].items():
                comparison = compare_runs(run, [self._runs[original][name] for original in _ORIGINAL_RUNS])
                equal_count += comparison.equal_count
                self._log(
                    f"{run_name} {name}: {comparison.equal_count} equal, {len(comparison.mismatches)} different, "
                    f"{comparison.nondeterministic_count} nondeterministic, {comparison.error_count} fail in the "
                    f"original, {comparison.untested_count} untested"
                )
                self._errors += [
                    f"{run_name} {name}, {text}" for text in comparison.mismatches[:_MAX_REPORTED_MISMATCHES]
                ]
            if not equal_count:
                self._errors.append(f"{run_name}: no result was compared")
        if not any(run.rebuilt_size for run in self._runs["packed-cold"].values()):
            self._errors.append("packed-cold: no workload used packed device code")
        for name in self._workload_names:
            for run_name in ("original-timed", "packed-cold", "packed-warm"):
                usage, _, rebuilt_size = self._runs[run_name][name]
                self._log(
                    f"{name} {run_name}: {'timed out' if usage.status is None else f'exit status {usage.status}'}, "
                    f"{usage.wall_seconds:.1f} s, {usage.cpu_seconds:.1f} CPU s, "
                    f"peak RSS {usage.peak_rss_bytes / 1e6:.0f} MB, rebuilt {rebuilt_size / 1e6:.1f} MB"
                )
        for error in self._errors:
            self._log(f"FAILED: {error}")
        self._log("failed" if self._errors else "passed")
        return not self._errors


def check_packages(patterns: Sequence[str], workloads_file: Path, output_directory: Path, timeout: float) -> bool:
    """Check the distributions that match `patterns`, and write the report and all logs to `output_directory`."""
    distributions = find_distributions(patterns)
    if not distributions:
        raise SystemExit(f"no installed distribution matches --distributions {' '.join(patterns)}")
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "report.txt").write_text("")
    with tempfile.TemporaryDirectory() as work_directory:
        return PackageCheck(workloads_file, Path(work_directory), output_directory, timeout).run(distributions)
