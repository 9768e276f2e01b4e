"""Fuzz one component of multidiff, guided by coverage where that helps. Other options go to libFuzzer.

Each distinct fault is printed once, with the `--case` that reproduces it. A crash ends the run.
"""

import argparse
import enum
import importlib
import math
import os
import sys
from pathlib import Path

from scripts.fuzzing import FUZZ_DIRECTORY, ROOT


class CoverageSource(enum.Enum):
    """The code whose coverage guides a target."""

    NONE = enum.auto()
    PYTHON = enum.auto()
    LOADER = enum.auto()
    C_INTERFACE = enum.auto()


TARGETS = {
    "archives": ("archives", "fuzz_archives", CoverageSource.C_INTERFACE),
    "codecs": ("codecs", "fuzz_codecs", CoverageSource.NONE),
    "plan": ("manifests", "fuzz_manifest", CoverageSource.LOADER),
    "loads": ("manifests", "fuzz_loading", CoverageSource.NONE),
    "items": ("caches", "fuzz_code_cache", CoverageSource.LOADER),
    "files": ("caches", "fuzz_file_cache", CoverageSource.PYTHON),
    **{name: ("rewriters", f"fuzz_{name}", CoverageSource.PYTHON) for name in ("elf", "pe", "packed")},
    "wheels": ("packages", "fuzz_wheels", CoverageSource.PYTHON),
}
"""The module, the function and the coverage source of each target."""
# A mutated input may request large allocations within the format's limits. Failing them exercises the error paths.
_SANITIZER_OPTIONS = "allocator_may_return_null=1:max_allocation_size_mb=64:quarantine_size_mb=16:malloc_context_size=0"


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("python -m scripts.fuzzing", description=__doc__, allow_abbrev=False)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this much CPU time")
    parser.add_argument("--timeout", type=int, default=300, help="the seconds after which a case counts as a hang")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--corpus", type=Path, help="default: build/fuzz/TARGET")
    parser.add_argument("--blind", action="store_true", help="random cases, with neither atheris nor a special build")
    parser.add_argument("--case", type=bytes.fromhex, help="run only this case")
    arguments, libfuzzer_options = parser.parse_known_args()
    # The sanitizer makes an oversized allocation fail, whereas libFuzzer's own limit would abort the run.
    libfuzzer_options = ["-malloc_limit_mb=1000000", *libfuzzer_options]
    arguments.corpus = arguments.corpus or FUZZ_DIRECTORY / arguments.target
    return arguments, libfuzzer_options


def _instrument_python() -> None:
    """Call before importing multidiff. Excludes kernels, whose bytecode is compiled, and codecs, fuzzed separately."""
    import atheris

    paths = (path for name in ("core", "encoding") for path in (ROOT / "multidiff" / name).rglob("*.py"))
    excluded = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths if "scan" not in path.parts]
    atheris.instrument_imports(include=["multidiff", "zipfile"], exclude=excluded).__enter__()


def _restart_under_sanitizer() -> None:
    import atheris

    from scripts.fuzzing.instrumenting import build_instrumented_loader

    build_instrumented_loader()
    variables = {
        "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so",
        "ASAN_OPTIONS": f"{_SANITIZER_OPTIONS}:detect_leaks=0",
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | variables)


def main() -> int:
    arguments, libfuzzer_options = _parse_arguments()
    module_name, function_name, coverage_source = TARGETS[arguments.target]
    coverage_source = (
        CoverageSource.NONE if arguments.blind and coverage_source != CoverageSource.C_INTERFACE else coverage_source
    )
    if coverage_source == CoverageSource.PYTHON and not arguments.case:
        _instrument_python()
    # Remove LD_PRELOAD, so that the compilers and programs that a target starts run without the sanitizer.
    if coverage_source == CoverageSource.LOADER and "asan_with_fuzzer" not in os.environ.pop("LD_PRELOAD", ""):
        _restart_under_sanitizer()

    from scripts.fuzzing import instrumenting, running, samples

    module = importlib.import_module(f"scripts.fuzzing.{module_name}")
    target = getattr(module, function_name)
    if coverage_source == CoverageSource.C_INTERFACE:
        options = [f"-runs={arguments.runs}", f"-seed={arguments.seed}", *libfuzzer_options]
        return target(arguments.corpus, options, _SANITIZER_OPTIONS)
    if arguments.target == "codecs":
        instrumenting.use_core(*instrumenting.build_checked_core())
    elif coverage_source == CoverageSource.LOADER:
        module.prepare()
        instrumenting.use_core(FUZZ_DIRECTORY / "loader.so", FUZZ_DIRECTORY / "loader.so")
    else:
        running.limit_memory()
    limits = running.Limits(arguments.runs, arguments.seconds, arguments.timeout)
    fuzzer = running.Fuzzer(target, samples.get_scratch_directory(), limits)
    if arguments.case:
        fuzzer.run(arguments.case)
        return fuzzer.finish()
    if coverage_source == CoverageSource.NONE:
        return fuzzer.run_blind(arguments.seed)
    return fuzzer.run_guided(arguments.seed, arguments.corpus, libfuzzer_options)


if __name__ == "__main__":
    sys.exit(main())
