"""Runs each fuzz target briefly with a fixed seed, in a subprocess. Each must get past input validation."""

import re
import subprocess
import sys

import pytest

from tests.builders import ROOT

# For each target: the run count, and outcomes that must occur.
UNGUIDED_RUNS = {
    "codecs": (4000, ["streams: decoded", "streams: refused"]),
    "plan": (1000, ["rebuilt", "refused"]),
    "loads": (200, ["reported", "worked"]),
    "items": (150, ["correct"]),
    "files": (150, ["correct"]),
    "elf": (
        150,
        [
            "link_library: done",
            "link_library: refused",
            "join_store: done",
            "thin_library: done",
            "grow_containers: done",
        ],
    ),
    "pe": (120, ["link_library: done", "link_library: refused", "thin_library: done", "grow_containers: done"]),
    "packed": (120, ["extract_repacked: done", "extract_repacked: refused", "warm_cache: done"]),
    "wheels": (
        150,
        [
            f"{suffix} thin_package: {outcome}"
            for suffix in (".whl", ".zip", ".tar", ".conda")
            for outcome in ("done", "refused")
        ],
    ),
}


def run_fuzzer(*arguments):
    command = [sys.executable, "-m", "scripts.fuzzing", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout + process.stderr[-5000:]
    return process


@pytest.mark.parametrize("target", UNGUIDED_RUNS)
def test_random_cases_find_no_fault(tool, target):
    if target not in ("codecs", "files"):
        tool.require("clang-22", "--target=aarch64-linux-gnu", "-fuse-ld=lld-22")
        for name in ("ld.gold", "lld-link-22", "llvm-dlltool-22", "llvm-strip-22", "patchelf"):
            tool.find(name)
    run_count, outcomes = UNGUIDED_RUNS[target]
    report = run_fuzzer(target, "--blind", "--runs", run_count).stdout
    assert [outcome for outcome in outcomes if f" {outcome}\n" not in report] == []


def test_libfuzzer_finds_no_fault_behind_the_c_interface(tool, tmp_path):
    tool.require("clang-22", "-fsanitize=fuzzer,address")
    process = run_fuzzer("archives", "--runs", 30000, "--corpus", tmp_path)
    # A harness that stopped at the checksums would reach a few hundred edges.
    assert int(re.findall(r"DONE +cov: (\d+)", process.stderr)[0]) > 3000
