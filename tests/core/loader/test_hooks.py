"""Deferred loading with the real runtimes on the test bed: when code is rebuilt, and that no kernel is lost."""

import functools
import os
import re
import shutil
import subprocess

import pytest

import multidiff
from scripts import gpu_check
from tests import bed
from tests.builders import ROOT, write_tree
from tests.core.loader.units import list_cache_entries, write_corrupt_copy
from tests.hosts import X86

REPRESENTATIVE_RUNTIMES = ["cuda11", "cuda13", "cuda13-static", "hip5", "hip6", "hip7"]
SHARED_RUNTIMES = ["cuda11", "cuda12", "cuda13", "hip5", "hip6", "hip7"]
LOAD = "library = ctypes.CDLL(sys.argv[1])\n"
RUN = "assert not library.run_kernels()\n"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def get_gpu(runtime):
    return "gfx90a" if runtime.startswith("hip") else "9.0"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    @functools.cache
    def pack_sample(runtime, variant="library"):
        return multidiff.pack(
            bed.sample(runtime, variant), directory=tmp_path_factory.mktemp(runtime), effort="fast"
        ).path

    return pack_sample


@functools.cache
def get_expected_launches(runtime, variant="library", gpu=None):
    expected = bed.run_kernels(bed.sample(runtime, variant), gpu or get_gpu(runtime))
    assert expected.launches and not expected.status
    return expected.launches


def list_rebuilds(run):
    """Return the GPUs of each rebuild in the debug output of `run`."""
    assert run.status == 0, run.stderr
    return re.findall(r" for ([\w ]+)\S*(?:, since.*)?: rebuilt", run.stderr)


@pytest.mark.parametrize(
    ("runtime", "variant"),
    [*((name, "library") for name in REPRESENTATIVE_RUNTIMES), ("cuda13", "relocatable managed library")],
)
def test_loading_rebuilds_nothing_and_starts_nothing(packed, cache, runtime, variant):
    check = "assert len(os.listdir('/proc/self/task')) == 1 and 'libcuda.so' not in open('/proc/self/maps').read()"
    variables = {"MULTIDIFF_DEBUG": 1, "MULTIDIFF_CACHE_DIR": cache}
    run = bed.run_python(LOAD + check, [packed(runtime, variant)], get_gpu(runtime), **variables)
    assert list_rebuilds(run) == [] and "containers that wait" in run.stderr and not cache.exists()


@pytest.mark.parametrize("runtime", bed.RUNTIMES)
def test_only_what_is_used_is_rebuilt_and_only_once(packed, cache, runtime):
    variables = {"MULTIDIFF_DEBUG": 1, "MULTIDIFF_CACHE_DIR": cache}
    cold, warm = (bed.run_kernels(packed(runtime), get_gpu(runtime), **variables) for _ in range(2))
    is_lazy, gpu = runtime.startswith(("cuda12", "cuda13")), get_gpu(runtime).replace("9.0", "sm_90")
    assert list_rebuilds(cold) == [gpu] * (2 if is_lazy else 1) and len(list_cache_entries(cache)) == len(
        list_rebuilds(cold)
    )
    assert list_rebuilds(warm) == [] and cold.launches == warm.launches == get_expected_launches(runtime)


@pytest.mark.parametrize("runtime", REPRESENTATIVE_RUNTIMES)
def test_a_warmed_cache_serves_a_process_with_no_variable_set(packed, cli, cache, runtime):
    arguments = ["cache", "--warm", packed(runtime).parent, "--arch", f"8.0,{get_gpu(runtime)}"]
    cli(*arguments, env={**os.environ, "MULTIDIFF_CACHE_DIR": cache})
    run = bed.run_kernels(packed(runtime), get_gpu(runtime), MULTIDIFF_DEBUG=1, MULTIDIFF_CACHE_DIR=cache)
    assert list_rebuilds(run) == [] and run.launches == get_expected_launches(runtime)


@pytest.mark.parametrize("initial_gpus", ["", "8.0 gfx906"])
@pytest.mark.parametrize("runtime", REPRESENTATIVE_RUNTIMES)
def test_the_driver_or_the_gpu_may_change_after_load(packed, runtime, initial_gpus):
    change = f"os.environ['BED_MACHINE'] = {bed.machine(get_gpu(runtime))!r}\n"
    run = bed.run_python(LOAD + change + RUN, [packed(runtime)], initial_gpus)
    assert (run.status, run.stderr, run.launches) == (0, "", get_expected_launches(runtime))


@pytest.mark.parametrize("runtime", ["hip6", "hip7"])
def test_an_override_that_is_set_after_load_applies(packed, runtime):
    override = "os.environ['HSA_OVERRIDE_GFX_VERSION'] = '10.3.0'\n"
    run = bed.run_python(LOAD + override + RUN, [packed(runtime)], "gfx1031", MULTIDIFF_DEBUG=1)
    assert list_rebuilds(run) == ["gfx1030"] and run.launches == get_expected_launches(runtime, gpu="gfx1030")


CORRUPTIONS = {
    "removed": "import shutil; shutil.rmtree(cache)",
    "emptied": "[os.truncate(each.path, 0) for each in os.scandir(cache + '/code')]",
    "overwritten": "[open(each.path, 'r+b').write(bytes(50000)) for each in os.scandir(cache + '/code')]",
    "inaccessible": pytest.param("os.chmod(os.environ['BED_LOG'], 0o666); os.setuid(65534)", marks=needs_root),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS.values(), ids=CORRUPTIONS)
@pytest.mark.parametrize("runtime", ["cuda11", "cuda13", "hip6", "hip7"])
def test_cache_corruption_after_startup_loses_no_kernel(packed, tmp_path, runtime, corruption):
    variables = {"MULTIDIFF_CACHE_DIR": tmp_path / "with a space"}
    bed.run_kernels(packed(runtime), get_gpu(runtime), **variables)
    start = f"assert not library.{'hip' if 'hip' in runtime else 'cuda'}SetDevice(0)\n"
    code = f"{LOAD}{start}cache = os.environ['MULTIDIFF_CACHE_DIR']\n{corruption}\n{RUN}"
    run = bed.run_python(code, [packed(runtime)], get_gpu(runtime), **variables)
    assert (run.status, run.stderr, run.launches) == (0, "", get_expected_launches(runtime))


LOAD_AND_UNLOAD_SCRIPT = """
import _ctypes
first = ctypes.CDLL(sys.argv[1])
assert not first.run_kernels()
for path in sys.argv[2:] * 2:
    library = ctypes.CDLL(path)
    assert not library.run_kernels()
    _ctypes.dlclose(library._handle)
assert sys.argv[-1] not in open("/proc/self/maps").read()
assert not first.run_kernels()
"""


@pytest.mark.parametrize("is_first_packed", [False, True])
@pytest.mark.parametrize("runtime", SHARED_RUNTIMES)
def test_libraries_loaded_after_startup_get_only_their_gpus_code_and_can_be_unloaded(
    packed, tmp_path, runtime, is_first_packed
):
    copies = [shutil.copy(packed(runtime), tmp_path / f"lib{index}.so") for index in range(2)]
    first = packed(runtime) if is_first_packed else bed.sample(runtime)
    run = bed.run_python(
        LOAD_AND_UNLOAD_SCRIPT, [first, *copies], get_gpu(runtime), MULTIDIFF_DEBUG=1, MULTIDIFF_CACHE_SIZE=0
    )
    assert (
        set(list_rebuilds(run)) == {get_gpu(runtime).replace("9.0", "sm_90")}
        and run.launches == get_expected_launches(runtime) * 6
    )
    assert ("containers 0 to" not in run.stderr) == (runtime in ("cuda12", "cuda13"))


@pytest.mark.parametrize("runtime", ["cuda11", "cuda12", "cuda13"])
def test_a_library_that_is_loaded_while_cudart_starts(hosts, packed, runtime):
    variables = {
        "LD_PRELOAD": hosts.build_mock(X86, "dlsym_interposer.c", "dlsym_interposer.so"),
        "LOAD_AT_LOOK_UP": packed(runtime),
    }
    code = f"assert not ctypes.CDLL(sys.argv[2]).run_kernels()\n{LOAD}{RUN}"
    run = bed.run_python(code, [packed(runtime), bed.sample(runtime)], "9.0", **variables)
    assert (run.status, run.stderr, run.launches) == (0, "", get_expected_launches(runtime) * 2)


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [({}, "sm_90"), ({"GPU_NAME": "AMD Radeon [ZLUDA]"}, "every GPU"), ({"GPU_MAJOR": 19}, "every GPU")],
    ids=["unmodified", "zluda", "unknown"],
)
def test_the_driver_is_queried_through_a_shim_and_an_unknown_gpu_gets_all_code(hosts, packed, variables, gpus):
    shim = hosts.build_mock(X86, "dlsym_interposer.c", "dlsym_interposer.so")
    run = bed.run_kernels(packed("cuda13"), "9.0", LD_PRELOAD=shim, MULTIDIFF_DEBUG=1, **variables)
    assert list_rebuilds(run) == [gpus] * 2 and run.launches == get_expected_launches("cuda13")


def test_a_debugger_unwinds_through_the_hooks(packed, tool):
    tool("gdb", "--version")
    variables = bed.environment("9.0")
    settings = [f"set environment {name}={variables.pop(name)}" for name in ("LD_PRELOAD", "LD_LIBRARY_PATH")]
    steps = [*settings, "set startup-with-shell off", "set breakpoint pending on", "break cuInit", "run", "backtrace"]
    command = ["gdb", "-batch", *(f"-ex={step}" for step in steps), packed("cuda13-static", "program")]
    trace = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100).stdout
    assert re.search(r"#0 .* cuInit .*\n#1 .* \?\? (.*\n)+.* run_kernels ", trace), trace


def test_another_major_cudart_does_not_confuse_a_library_that_is_bound_lazily(packed):
    lazy_load_script = """
libc = ctypes.CDLL(None)
libc.dlopen.restype = ctypes.c_void_p
ctypes.CDLL(sys.argv[2])
library = ctypes.CDLL("", handle=libc.dlopen(sys.argv[1].encode(), os.RTLD_LAZY))
"""
    run = bed.run_python(lazy_load_script + RUN, [packed("cuda13"), bed.sample("cuda12")], "9.0", MULTIDIFF_DEBUG=1)
    assert list_rebuilds(run) == ["sm_90"] * 2 and run.launches == get_expected_launches("cuda13")


def test_a_rebuild_beyond_the_memory_reserve_is_reported_with_the_remedy(packed):
    limit_memory_script = """
import resource
assert not ctypes.CDLL(sys.argv[2]).run_kernels()
assert not library.cudaMalloc(ctypes.byref(ctypes.c_void_p()), 1024)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size - (256 << 20), resource.RLIM_INFINITY))
library.run_kernels()
"""
    run = bed.run_python(LOAD + limit_memory_script, [packed("cuda13"), bed.sample("cuda13")], "9.0")
    assert run.status == 0 and run.stderr.count("out of memory, so its GPU code is missing; raise") == 1


@pytest.mark.parametrize("runtime", ["cuda13", "hip6"])
def test_a_shim_that_intercepts_registration_gets_all_code_at_load(hosts, packed, runtime):
    shim = hosts.build_mock(X86, "runtime.c", "libruntime.so")
    run = bed.run_python(LOAD + "os._exit(0)", [packed(runtime)], get_gpu(runtime), LD_PRELOAD=shim, MULTIDIFF_DEBUG=1)
    assert list_rebuilds(run) == ["every GPU"]


SMALL_STACK_SCRIPT = f"""
import threading
def work():
    {LOAD}    {RUN}
threading.stack_size(int(sys.argv[2]))
threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("runtime", ["cuda13", "hip6"])
def test_the_smallest_stack_that_the_original_needs_is_enough(packed, runtime):
    def runs_correctly(path, size):
        return bed.run_python(
            SMALL_STACK_SCRIPT, [path, str(size)], get_gpu(runtime)
        ).launches == get_expected_launches(runtime)

    assert runs_correctly(
        packed(runtime),
        next(size for size in range(1 << 15, 1 << 20, 1 << 14) if runs_correctly(bed.sample(runtime), size)),
    )


# HIP 7.2 crashes when it launches a kernel that has no code, even in an unpacked library.
@pytest.mark.parametrize("runtime", [name for name in REPRESENTATIVE_RUNTIMES if name != "hip7"])
def test_a_damaged_library_gives_the_vendors_error_and_affects_no_other(packed, tmp_path, runtime):
    corrupt_library = write_corrupt_copy(packed(runtime), ".multidiff", tmp_path, 31)
    code = f"corrupt_library = ctypes.CDLL(sys.argv[2])\n{LOAD}{RUN}assert corrupt_library.run_kernels()"
    run = bed.run_python(code, [packed(runtime), corrupt_library], get_gpu(runtime), MULTIDIFF_CACHE_SIZE=0)
    loader_message, error = run.stderr.splitlines()
    assert "corrupt.so: is damaged, so its GPU code is missing" in loader_message and re.match("(cuda|hip)Error", error)
    assert (run.status, run.launches) == (0, get_expected_launches(runtime)), run.stderr


def test_a_library_that_an_older_release_packed_shares_the_process_and_the_cache(hosts, packed, cache):
    older_library = ROOT / "tests/golden/packed-2.so"
    code = f"""{LOAD}{RUN}
ctypes.CDLL(sys.argv[3], ctypes.RTLD_GLOBAL)
os.environ["MULTIDIFF_ARCH"] = "9.0"
ctypes.CDLL(sys.argv[2])
{RUN}"""
    arguments = [packed("cuda13-static"), older_library, hosts.build_mock(X86, "runtime.c", "libruntime.so")]
    first = bed.run_python(code, arguments, "9.0", MULTIDIFF_CACHE_DIR=cache)
    inodes = [(entry, entry.stat().st_ino) for entry in list_cache_entries(cache)]
    assert first == bed.run_python(code, arguments, "9.0", MULTIDIFF_CACHE_DIR=cache)
    assert (first.status, first.stderr, first.launches) == (0, "", get_expected_launches("cuda13-static") * 2)
    assert len(inodes) == 3 and inodes == [(entry, entry.stat().st_ino) for entry in list_cache_entries(cache)]


MEMORY_GROWTH_SCRIPT = """
def get_size():
    return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")
first, *others = map(ctypes.CDLL, sys.argv[1:])
assert not first.run_kernels()
before = get_size()
assert not any(library.run_kernels() for library in others)
print(get_size() - before)
"""


def test_the_libraries_of_a_store_do_not_each_keep_decoded_blocks(tmp_path):
    files = {f"{index}.so": bed.sample("cuda13").read_bytes() for index in range(12)}
    result = multidiff.pack(
        write_tree(tmp_path / "original", files), tmp_path / "packed", effort="fast", shared_store=True
    )
    assert result.added

    def measure_growth(directory):
        run = bed.run_python(MEMORY_GROWTH_SCRIPT, [directory / name for name in files], "9.0", MULTIDIFF_CACHE_SIZE=0)
        assert run.launches == get_expected_launches("cuda13") * len(files), run.stderr
        return int(run.stdout.split()[-1])

    assert measure_growth(result.path) - measure_growth(tmp_path / "original") < 1 << 20


DIRECT_LOAD_SOURCE = """
#include <dlfcn.h>
extern "C" int load_by_hand() {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *module;
    const void **wrapper;
    asm("lea _ZL15__fatDeviceText(%%rip), %0" : "=r"(wrapper));
    ((int (*)(int))dlsym(driver, "cuInit"))(0);
    ((int (*)(void **, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
    return ((int (*)(void **, const void *))dlsym(driver, "cuModuleLoadFatBinary"))(&module, wrapper[1]);
}
"""


def test_a_container_with_another_use_is_rebuilt_at_load_and_the_others_only_for_the_gpu(tmp_path):
    """The library starts the driver itself, before its cudart has looked up any function there."""
    units = gpu_check.generate_units(bed.compiler("cuda13"), "library", ["sm_80", "90"])
    for index, (name, text) in enumerate(units.items()):
        (tmp_path / name).write_text(text + DIRECT_LOAD_SOURCE * (index == 2))
    original = bed.build(
        "cuda13-static", [tmp_path / name for name in units], tmp_path / "libkernels.so", targets=["sm_80", "90"]
    )
    path = multidiff.pack(original, tmp_path / "packed.so", effort="fast").path
    run = bed.run_python(f"{LOAD}assert not library.load_by_hand()\n{RUN}", [path], "9.0", MULTIDIFF_DEBUG=1)
    assert list_rebuilds(run) == ["every GPU", "sm_90", "sm_90"]
