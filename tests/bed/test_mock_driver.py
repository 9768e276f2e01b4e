"""Tests the test bed itself: different code must get different hashes, and the same code the same hash."""

import pytest

from tests import bed
from tests.bed.machines import NVIDIA_CHIPS

LOAD_THEN_SWITCH_MACHINE = """
library = ctypes.CDLL(sys.argv[1])
os.environ["BED_MACHINE"] = sys.argv[2]
sys.exit(library.run_kernels())
"""
GPU_PAIRS = [
    ("cuda11", "8.0", "9.0"),
    ("cuda13", "8.6", "9.0"),
    ("hip5", "gfx906", "gfx1030"),
    ("hip6", "gfx90a", "gfx906"),
    ("hip7", "gfx1030", "gfx90a"),
]


@pytest.mark.parametrize(("runtime", "first", "second"), GPU_PAIRS)
def test_each_gpu_launches_its_own_code_and_holds_the_variables(runtime, first, second):
    run = bed.run_kernels(bed.sample(runtime), f"{first} {second}")
    assert (run.status, run.stderr) == (0, "")
    assert sorted(launch.gpu for launch in run.launches) == [0, 0, 1, 1]
    assert len({launch.code for launch in run.launches}) == 4
    assert run.stdout.count("unit 0 constant: 12345\n") == run.stdout.count("unit 1 constant: 12346\n") == 2


@pytest.mark.parametrize(("runtime", "first", "second"), GPU_PAIRS)
def test_the_machine_can_change_until_the_runtime_starts(runtime, first, second):
    library = bed.sample(runtime)
    expected = bed.run_kernels(library, second)
    assert expected.launches
    for initial_gpu in ("", first):
        assert bed.run_python(LOAD_THEN_SWITCH_MACHINE, [library, bed.machine(second)], initial_gpu) == expected
    without_driver = bed.run_python(LOAD_THEN_SWITCH_MACHINE, [library, bed.machine("")], first)
    assert (without_driver.status, without_driver.launches) == (1, [])
    assert without_driver.stderr.endswith("ErrorNoDevice\n")


@pytest.mark.parametrize("capability", NVIDIA_CHIPS)
def test_driver_reports_each_chips_capability(capability):
    code = """
driver, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert not driver.cuInit(0) and not driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
print(major.value, minor.value, sep=".", end="")
"""
    assert bed.run_python(code, [], capability)[:3] == (0, capability, "")


@pytest.mark.parametrize("gpu", ["8.0", "9.0", "12.0"])
def test_addresses_that_the_driver_writes_into_code_do_not_change_its_hash(gpu):
    runs = [bed.run_kernels(bed.sample("cuda13", "relocatable managed library"), gpu) for _ in range(3)]
    assert runs[0].launches and runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize(
    ("runtime", "gpu", "error"),
    [("cuda12", "7.5", "cudaErrorNoKernelImageForDevice"), ("hip6", "gfx1100", "hipErrorInvalidDeviceFunction")],
)
def test_missing_code_returns_the_vendors_error(runtime, gpu, error):
    run = bed.run_kernels(bed.sample(runtime), gpu)
    assert (run.status, run.stderr, run.launches) == (1, f"{error}\n", [])
