"""Packing what each of clang's drivers builds for HIP."""

import pytest

import multidiff
from tests.builders import ROOT
from tests.hosts import parse_printed_containers, select_code


def pack_and_check(original):
    result = multidiff.pack(original, directory=original.parent / "packed", effort="fast")
    assert [(outcome.reason, outcome.unmoved_size) for outcome in result.libraries] == [(None, 0)]
    with multidiff.open(result.path) as archive:
        assert archive.read(original.name) == original.read_bytes()
    return result.path


@pytest.mark.parametrize("options", ["", "-fgpu-rdc --hip-link", "--offload-new-driver"])
def test_the_hip_runtime_receives_the_original_code(hosts, tool, tmp_path, options):
    gpus = [f"--offload-arch={gpu}" for gpu in ("gfx906", "gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100")]
    compiler_options = [
        "-nogpuinc",
        "-nogpulib",
        "-no-hip-rt",
        "-O0",
        "-fPIC",
        "-shared",
        "-w",
        *gpus,
        *options.split(),
    ]
    original = tmp_path / "libkernels.so"
    tool(
        "clang++-22",
        *compiler_options,
        *hosts.get_runtime_options(),
        "-x",
        "hip",
        ROOT / "corpora/src/kernels.cu",
        "-o",
        original,
    )
    containers = list(parse_printed_containers(hosts.run(original).stdout))
    path = pack_and_check(original)
    assert containers and list(parse_printed_containers(hosts.run(path, MULTIDIFF_ARCH="all").stdout)) == containers
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="gfx942") == select_code("gfx942", containers)
