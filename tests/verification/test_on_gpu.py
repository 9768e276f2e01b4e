"""`verify --on-gpu`, under the real drivers of the test bed and under a faulty mock."""

import os
import re
import sys
from pathlib import Path

import pytest

import multidiff
from tests import bed
from tests.builders import write_tree
from tests.hosts import FATBIN, X86
from tests.rewritten import pack_beside


def run_verify(gpus, *arguments):
    return bed.run([sys.executable, "-m", "multidiff", "verify", "--on-gpu", *map(str, arguments)], gpus)


@pytest.mark.parametrize(
    ("runtime", "variant", "gpus"),
    [
        ("cuda12", "library", "8.6 9.0"),
        ("cuda13-static", "relocatable library", "9.0"),
        ("hip5", "library", "gfx90a"),
        ("hip6", "compressed library", "gfx90a"),
    ],
)
def test_the_driver_loads_as_many_kernels_as_from_the_original(tmp_path, runtime, variant, gpus):
    original = bed.sample(runtime, variant)
    directory = write_tree(tmp_path, dict.fromkeys(["a.so", "b.so", "c.so", "d.so"], original.read_bytes()))
    result = multidiff.pack(directory, in_place=True, effort="fast", shared_store=True)
    assert all(outcome.store for outcome in result.libraries)
    runs = [run_verify(gpus, original), run_verify(gpus, directory / "b.so", "--against", original)]
    assert [run.status for run in runs] == [0, 0], runs
    expected, actual = (re.search(r"[1-9]\d* kernels loaded on [^;\n]*", run.stderr)[0] for run in runs)
    assert actual == expected and expected.count(",") == gpus.count(" ")


def test_a_machine_without_a_gpu_fails(tmp_path):
    run = run_verify("", multidiff.pack(bed.sample("cuda12"), directory=tmp_path, effort="fast").path)
    assert run.status == 1 and "nothing was loaded on a GPU: CUDA's Init returned error" in run.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MIN_SIZE": "0"}, "kernels loaded on sm_90"),
        ({"CRASH": "1"}, "the CUDA driver crashed (exit status -6) on the container at offset"),
        ({}, "do not load as the original's do"),
    ],
)
def test_a_driver_that_fails_on_rebuilt_code_is_reported(cli, hosts, tmp_path, variables, message):
    path = pack_beside(hosts.build(tmp_path / "host.so", [FATBIN] * 4))
    hosts.compile(X86, Path(__file__).with_name("faulty_driver.c"), tmp_path / "libcuda.so.1", "-shared", "-fPIC")
    # The original's containers have this size. The loader's have only one GPU's entry, and are smaller.
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "MIN_SIZE": str(len(FATBIN) - 16)} | variables
    status = int("MIN_SIZE" not in variables)
    assert message in cli("verify", path, "--on-gpu", env=environment, status=status).stderr
