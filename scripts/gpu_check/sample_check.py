"""Compares thin and packed builds of the sample with the original.

A variant passes if every build behaves as the original does, and the packed one rebuilds a subset of its code, once.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .processes import MULTIDIFF_COMMAND, capture_output, make_environment
from .sample import build_sample, get_run_command

REBUILT_SIZE_PATTERN = re.compile(r": rebuilt \d+ of \d+ entries, (\d+) of \d+ bytes")


class SampleResult(NamedTuple):
    status: int
    stdout: str
    stderr: str
    launches: str
    """The test bed's launch log. No kernel executes on the test bed, so the log is compared instead of the results."""


def run_sample(path: Path, **variables: str) -> SampleResult:
    with tempfile.NamedTemporaryFile("r") as log:
        environment = make_environment(BED_LOG=log.name, CUDA_CACHE_DISABLE="1", **variables)
        process = subprocess.run(
            get_run_command(path), env=environment, capture_output=True, text=True, errors="replace"
        )
        return SampleResult(process.returncode, process.stdout, process.stderr, log.read())


def describe_difference(actual: SampleResult, expected: SampleResult) -> str:
    """Return the names of the fields that differ, or an empty string."""
    fields = [name for name in SampleResult._fields if getattr(actual, name) != getattr(expected, name)]
    return f"differs in {', '.join(fields)}: {actual.stderr.strip()}" if fields else ""


def _run_checks(original: Path, expected: SampleResult) -> Iterator[tuple[str, str]]:
    """Yield the name of each check and its error message, which is empty if the check passed."""
    directory = original.parent
    archive = directory / "archive.mdiff"
    capture_output(*MULTIDIFF_COMMAND, "encode", original, "-o", archive)
    capture_output(*MULTIDIFF_COMMAND, "extract", archive, "--arch", "native", "-C", directory / "thin")
    thin, packed = directory / "thin" / original.name, directory / "packed" / original.name
    is_unchanged = thin.read_bytes() == original.read_bytes()
    yield "thin", "no device code was removed" if is_unchanged else describe_difference(run_sample(thin), expected)

    report = capture_output(*MULTIDIFF_COMMAND, "pack", original, "-C", packed.parent)
    if packed.read_bytes() == original.read_bytes():
        yield "packed", f"pack copied {original.name} unchanged: {report.strip()}"
        return
    cache, rebuilt_sizes = str(directory / "cache"), []
    for name, variables in {
        "cold cache": {"MULTIDIFF_CACHE_DIR": cache},
        "warm cache": {"MULTIDIFF_CACHE_DIR": cache},
        "all targets": {"MULTIDIFF_CACHE_DIR": os.devnull, "MULTIDIFF_ARCH": "all"},
    }.items():
        actual = run_sample(packed, MULTIDIFF_DEBUG="1", **variables)
        rebuilt_sizes.append(sum(map(int, REBUILT_SIZE_PATTERN.findall(actual.stderr))))
        yield f"packed, {name}", describe_difference(actual, expected._replace(stderr=actual.stderr))
    cold_size, warm_size, total_size = rebuilt_sizes
    subset_error = "" if 0 < cold_size < total_size else "expected a non-empty proper subset"
    yield f"packed, rebuilt {cold_size:,} of {total_size:,} bytes", subset_error
    yield "packed, rebuilt only once", f"{warm_size:,} bytes were rebuilt with a warm cache" if warm_size else ""
    yield "packed, no cache", describe_difference(run_sample(packed, MULTIDIFF_CACHE_DIR=os.devnull), expected)
    for name, variables in {
        "eager loading": {"CUDA_MODULE_LOADING": "EAGER", "HIP_ENABLE_DEFERRED_LOADING": "0"},
        "forced PTX JIT": {"CUDA_FORCE_PTX_JIT": "1"},
    }.items():
        actual = run_sample(packed, MULTIDIFF_CACHE_DIR=cache, **variables)
        yield f"packed, {name}", describe_difference(actual, run_sample(original, **variables))


def _get_skip_reason(original: SampleResult) -> str:
    if original.status:
        return original.stderr.strip() or f"exit status {original.status}"
    has_no_effect = "results: 0\n" in original.stdout and not original.launches
    return "its kernels produced neither results nor logged launches" if has_no_effect else ""


def check_variant(compiler: str, variant: str, targets: Sequence[str], directory: Path) -> bool | None:
    """Print each check, and return whether all passed. Return None if the original cannot be built or run here."""
    try:
        output = directory / ("program" if variant == "program" else "libkernels.so")
        original = build_sample(compiler, variant, targets, output)
        expected = run_sample(original)
        skip_reason = _get_skip_reason(expected)
    except subprocess.CalledProcessError as error:
        skip_reason = error.stderr.strip()
    if skip_reason:
        print(f"{variant}: SKIPPED, because the original does not work here: {skip_reason}")
        return None
    has_passed = True
    try:
        for name, message in _run_checks(original, expected):
            print(f"{variant}, {name}: {f'FAILED, {message}' if message else 'ok'}", flush=True)
            has_passed &= not message
    except subprocess.CalledProcessError as error:
        print(f"{variant}: FAILED, {error.stderr.strip()}")
        return False
    return has_passed


def check_sample(compiler: str, variants: Sequence[str], targets: Sequence[str]) -> bool:
    """Return True if no variant failed and at least one passed."""
    results = []
    for variant in variants:
        with tempfile.TemporaryDirectory() as directory:
            results.append(check_variant(compiler, variant, targets, Path(directory)))
    print(f"{results.count(True)} passed, {results.count(False)} failed, {results.count(None)} skipped")
    return True in results and False not in results
