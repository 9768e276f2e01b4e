"""Builds the core with checks for invalid memory accesses. AddressSanitizer needs clang-22 and libclang-rt-22-dev."""

import functools
import hashlib
import platform
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from multidiff.core import loader
from multidiff.core.compiler import products
from multidiff.core.language import functions
from multidiff.runtime import core
from multidiff.runtime.parallel import map_in_order, resolve_thread_count
from scripts.fuzzing import FUZZ_DIRECTORY, ROOT

_CLANG = ("clang-22", "-O1", "-w", "-fsanitize=address")
# Tracing comparisons helps libFuzzer guess field values. In the entropy decoders it is useless and doubles the time.
_FIELD_PARSING_MODULES = ("multidiff.core.archive.", "multidiff.core.storage.index_", "multidiff.core.storage.envelope")
_CHECKSUM_MODULE = "multidiff.core.checks.comparison"


def _instrument_module(job: tuple[bytes, bool]) -> Path:
    code, traces_comparisons = job
    path = FUZZ_DIRECTORY / "objects" / f"{hashlib.sha256(code).hexdigest()[:24]}-{traces_comparisons:d}.o"
    if not path.exists():
        processor, *features = code.partition(b"\n")[0].decode().replace(",", " ").split()[1:]
        target = [f"-march={processor}", *(f"-m{feature[1:]}" for feature in features)] * (processor != "generic")
        # Clang instruments only the functions that have the sanitize_address attribute.
        annotated_code = code.replace(b" uwtable }", b" uwtable sanitize_address }")
        coverage = ["-fsanitize=fuzzer-no-link", *["-fno-sanitize-coverage=trace-cmp"] * (not traces_comparisons)]
        command = [*_CLANG, *coverage, *target, "-c", "-x", "ir", "-", "-o", path]
        subprocess.run(command, input=annotated_code, check=True)
    return path


def link_instrumented(roots: Iterable[str], output: Path, *options: str | Path, absent: Sequence[str] = ()) -> Path:
    """Link `roots` and their dependencies with bounds checks, AddressSanitizer, coverage and no checksum checks."""
    (FUZZ_DIRECTORY / "objects").mkdir(parents=True, exist_ok=True)
    modules = sorted({name for root in roots for name in products.find_reachable_modules(root)} - {_CHECKSUM_MODULE})
    compiled = functools.partial(products.compile_modules, machine=platform.machine(), is_checked=True, as_text=True)
    # Compile all modules in parallel first. The calls below then read them from the object cache.
    compiled([name for name in modules if name not in absent])
    jobs = [
        (code, name.startswith(_FIELD_PARSING_MODULES))
        for name in modules
        for code in compiled([name], is_absent=name in absent)
    ]
    objects = map_in_order(_instrument_module, jobs, resolve_thread_count(None))
    subprocess.run([*_CLANG, *options, ROOT / "tests/c/bypass_checksums.c", *objects, "-o", output], check=True)
    return output


def build_instrumented_loader() -> Path:
    """The result loads only into a process that provides the symbols of the sanitizer and of libFuzzer."""
    lean = next(stub for stub in loader.STUBS if stub.variant == loader.LEAN)
    roots = ("multidiff.core.loader.offline", "multidiff.core.cache.api")
    return link_instrumented(
        roots, FUZZ_DIRECTORY / "loader.so", "-shared", "-fPIC", "-Wl,-Bsymbolic", absent=lean.absent
    )


def build_checked_core() -> list[Path]:
    """Build the runtime library and the encoder library with bounds checks."""
    return products.build_libraries(ROOT / "build" / "checked", platform.machine(), is_checked=True)


def use_core(runtime: Path, encoder: Path) -> None:
    core.LIBRARY, functions.ENCODER_LIBRARY = str(runtime), encoder
