"""The hooks on mock runtimes, for cases that the test bed lacks: AArch64 and other builds of HIP."""

import re
import shutil

import pytest

import multidiff
from tests.hosts import BUNDLE, FATBIN, KINDS, MOCKS, extract_code, parse_printed_containers, select_code

CONTAINER_COUNT = 6


@pytest.fixture
def build(hosts, tmp_path):
    """Builds a library against a mock runtime, and returns it with its packed copy."""

    def build_library(kind, runtime, *options):
        machine, is_hip = KINDS[kind][0], "hip" in runtime

        def build_mock(source, soname, *extra_options):
            link_options = [
                f"-Wl,-soname,{soname}",
                f"-Wl,-rpath,{tmp_path}",
                *extra_options,
                *hosts.get_runtime_options(machine),
            ]
            return hosts.compile(
                machine, MOCKS / "deferred" / source, tmp_path / soname, "-shared", "-fPIC", *link_options
            )

        if is_hip:
            runtime_library = build_mock("hip.c", runtime, *options, build_mock("rocr.c", "libhsa-runtime64.so.1"))
        else:
            runtime_library = build_mock("cudart.c", runtime, f'-DDRIVER="{build_mock("cuda.c", "libcuda.so.1")}"')
        units, link_options = (
            [BUNDLE if is_hip else FATBIN] * CONTAINER_COUNT,
            [runtime_library, f"-Wl,-z,now,-rpath,{tmp_path}"],
        )
        original = hosts.build(tmp_path / "original.so", units, kind, *link_options)
        return original, multidiff.pack(original, tmp_path / "packed.so", effort="fast").path

    return build_library


@pytest.fixture
def run_library(hosts):
    """Runs a library. Returns its launches and the GPUs of its rebuilds, in order, and the registered code."""

    def run(*arguments):
        process = hosts.run(*arguments, runner="deferred/launch.c", MULTIDIFF_DEBUG=1, MULTIDIFF_CACHE_SIZE=0)
        events = re.findall(r"^launch$|(?<= for )(?:sm_\d+|gfx\w+|every GPU)", process.stderr.decode(), re.MULTILINE)
        return events, [extract_code(container) for container in parse_printed_containers(process.stdout)]

    return run


@pytest.mark.parametrize("kind", ["arm-ld", "arm-guarded-branches"])
@pytest.mark.parametrize(
    ("runtime", "container", "gpu", "rebuild_count"),
    [("libcudart.so.13", FATBIN, "sm_90", CONTAINER_COUNT), ("libamdhip64.so.7", BUNDLE, "gfx90a", 1)],
    ids=["cuda", "hip"],
)
def test_the_hooks_work_on_aarch64(build, run_library, tmp_path, kind, runtime, container, gpu, rebuild_count):
    original, packed = build(kind, runtime)
    second, expected = shutil.copy(packed, tmp_path / "second.so"), select_code(gpu, [container] * CONTAINER_COUNT)
    assert run_library(packed, second, "launch") == (["launch", *[gpu] * 2 * rebuild_count], expected * 2)
    events, registered_code = run_library(original, "launch", packed, "launch")
    assert [event for event in events if event != "launch"] == [gpu] * rebuild_count and registered_code[
        CONTAINER_COUNT:
    ] == expected


@pytest.mark.parametrize(
    ("runtime", "options", "is_deferred"),
    [("libamdhip64.so.7", [], True), ("libamdhip64.so.7", ["-DOPENS_ROCR"], False), ("libamdhip64.so.8", [], False)],
)
def test_deferral_requires_a_known_hip_that_imports_rocr(build, run_library, runtime, options, is_deferred):
    original, packed = build("ld", runtime, *options)
    load_time_result = ["every GPU", "launch"], run_library(original, "launch")[1]
    assert run_library(packed, "launch") == (
        (["launch", "gfx90a"], select_code("gfx90a", [BUNDLE] * CONTAINER_COUNT)) if is_deferred else load_time_result
    )
