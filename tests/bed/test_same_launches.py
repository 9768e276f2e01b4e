"""Under every real runtime, a thin or packed build must have the same launches and output as its original."""

import functools
import os
from typing import NamedTuple

import pytest

import multidiff
from tests import bed

CUDA_RUNTIMES = [runtime for runtime in bed.RUNTIMES if runtime.startswith("cuda")]
# The test bed's libcuda is older than CUDA 13.5, and rejects its PTX version.
JIT_RUNTIMES = [runtime for runtime in CUDA_RUNTIMES if not runtime.startswith("cuda135")]
VARIANTS = ["library", "program", "compressed managed library", "relocatable managed library"]
LOAD = "library = ctypes.CDLL(sys.argv[1])\n"
FORK = """
def run_in_child(function):
    if not (child := os.fork()):
        os._exit(function())
    assert os.waitpid(child, 0)[1] == 0

run_in_child(library.run_kernels)
assert not library.run_kernels()
run_in_child(lambda: 0)
assert not library.run_kernels()
"""
THREADS = """
import threading
barrier = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (barrier.wait(), library.run_kernels())) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
"""
DLCLOSE = """
import _ctypes
if "libamdhip64.so.6" in open("/proc/self/maps").read():
    ctypes.CDLL("libamdhip64.so.6")  # It aborts if it is itself unloaded and started again.
for is_used in (False, True, True):
    assert not (is_used and library.run_kernels())
    _ctypes.dlclose(library._handle)
    library = ctypes.CDLL(sys.argv[1])
"""


class Builds(NamedTuple):
    original: os.PathLike
    thin: os.PathLike
    """Thinned for `gpus`, with PTX."""
    packed: os.PathLike
    gpus: list[str]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    @functools.cache
    def make_builds(runtime, variant="library"):
        original, directory = bed.sample(runtime, variant), tmp_path_factory.mktemp(runtime)
        gpus, arch = (
            (["9.0", "8.0"], "9.0+PTX,8.0") if runtime in CUDA_RUNTIMES else (["gfx90a", "gfx1030"], "gfx90a,gfx1030")
        )
        packed = multidiff.pack(original, directory=directory / "packed", effort="fast")
        assert [(library.reason, library.unmoved_size) for library in packed.libraries] == [(None, 0)]
        with multidiff.open(packed.path) as archive:
            (thin,) = archive.extract(directory / "thin", arch)
        assert thin.path.read_bytes() != original.read_bytes()
        return Builds(original, thin.path, packed.path, gpus)

    return make_builds


@pytest.fixture
def compare(tmp_path):
    """Returns a function that calls `run` on each build. The packed build runs with a cold and then a warm cache."""

    def compare_builds(builds, run, launch_count):
        cache = {"MULTIDIFF_CACHE_DIR": tmp_path / "cache"}
        expected = run(builds.original, **cache)
        assert (expected.status, expected.stderr, len(expected.launches)) == (0, "", launch_count)
        for path in (builds.thin, builds.packed, builds.packed):
            assert run(path, **cache) == expected, path
        return expected

    return compare_builds


@pytest.mark.parametrize(
    ("runtime", "variant"),
    [
        (runtime, variant)
        for runtime in bed.RUNTIMES
        for variant in VARIANTS
        if runtime != "hip5" or "compressed" not in variant
    ],
)
def test_each_variant_on_two_different_gpus(builds, compare, runtime, variant):
    build_set = builds(runtime, variant)
    run = compare(build_set, functools.partial(bed.run_kernels, gpus=" ".join(build_set.gpus)), 4)
    assert ("managed: 54321\n" in run.stdout) == ("managed" in variant)


@pytest.mark.parametrize("variant", ["library", "relocatable managed library"])
@pytest.mark.parametrize("runtime", bed.RUNTIMES)
def test_eager_loading(builds, compare, runtime, variant):
    build_set, eager = builds(runtime, variant), {"CUDA_MODULE_LOADING": "EAGER", "HIP_ENABLE_DEFERRED_LOADING": 0}
    compare(build_set, functools.partial(bed.run_kernels, gpus=build_set.gpus[0], **eager), 2)


@pytest.mark.parametrize("variant", ["library", "relocatable managed library"])
@pytest.mark.parametrize("runtime", JIT_RUNTIMES)
def test_forced_ptx(builds, compare, runtime, variant):
    compare(builds(runtime, variant), functools.partial(bed.run_kernels, gpus="9.0", CUDA_FORCE_PTX_JIT=1), 2)


@pytest.mark.parametrize("runtime", JIT_RUNTIMES)
def test_newer_gpu_falls_back_to_ptx(builds, compare, runtime):
    compare(builds(runtime), functools.partial(bed.run_kernels, gpus="12.0"), 2)


@pytest.mark.parametrize(
    ("code", "launch_count"), [(FORK, 6), (THREADS, 8), (DLCLOSE, 4)], ids=["fork", "threads", "dlclose"]
)
@pytest.mark.parametrize("runtime", bed.RUNTIMES)
def test_fork_threads_and_dlclose(builds, compare, runtime, code, launch_count):
    build_set = builds(runtime)

    def run(path, **variables):
        result = bed.run_python(LOAD + code, [path], build_set.gpus[0], **variables)
        return result._replace(stdout=sorted(result.stdout.splitlines()), launches=sorted(result.launches))

    compare(build_set, run, launch_count)
