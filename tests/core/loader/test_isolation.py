"""The loader's isolation from its host process: it must not deadlock, crash or leak resources."""

import os
import shutil
import subprocess
import sys

import pytest

import multidiff
from tests.builders import build_hip_bundle, read_hsaco
from tests.core.loader.units import ALL, UNITS, list_cache_entries
from tests.hosts import START, X86, extract_code, parse_printed_containers, select_code


def test_no_allocator_or_tracer_runs_on_the_loaders_threads(hosts, load):
    interposer = hosts.build_mock(X86, "allocator_interposer.c", "allocator_interposer.so")
    for _ in range(5):
        load(ALL, "all", LD_PRELOAD=interposer, MULTIDIFF_CACHE_SIZE=0)


def test_loading_succeeds_if_thread_creation_fails(load):
    load(ALL, "all", fault="no-threads")


def test_success_is_monotonic_in_the_memory_limit_and_failure_never_crashes(hosts, library):
    command, outcomes = [hosts.build_mock(X86, "load.c", "load"), library], []
    for kilobytes in range(4000, 24000, 250):
        limited_command = ["prlimit", f"--as={kilobytes}000", *command]
        process = subprocess.run(limited_command, capture_output=True, env={"MULTIDIFF_ARCH": "all"}, timeout=60)
        registered_code = list(map(extract_code, parse_printed_containers(process.stdout)))
        assert process.returncode >= 0 and all(
            code in ([], extract_code(unit)) for code, unit in zip(registered_code, UNITS, strict=False)
        )
        outcomes.append(registered_code == select_code(ALL, UNITS))
        assert outcomes[-1] == (not process.stderr)
    assert outcomes == sorted(outcomes) and outcomes[-1] and not outcomes[0]


def test_large_code_is_remapped_on_older_kernels(hosts, tmp_path):
    units = [build_hip_bundle({"gfx90a": read_hsaco("gfx90a") + bytes(9 << 20)})]
    path = multidiff.pack(hosts.build(tmp_path / "original.so", units), tmp_path / "packed.so", effort="fast").path
    check_source = """import ctypes, _ctypes, sys
_ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)
anonymous = (line.split()[0].split("-") for line in open("/proc/self/maps") if len(line.split()) == 5)
sys.exit(max(int(end, 16) - int(start, 16) for start, end in anonymous) > 5 << 20)"""
    variables = {"LD_PRELOAD": hosts.build_mock(X86, "older_kernel.c", "older_kernel.so"), "MULTIDIFF_ARCH": "gfx90a"}
    subprocess.run(
        [sys.executable, "-S", "-c", check_source, path], env=variables, stdout=subprocess.DEVNULL, check=True
    )


def test_a_limit_on_file_sizes_does_not_kill_the_program(hosts, library, cache):
    command = f"ulimit -f 8; {hosts.build_mock(X86, 'load.c', 'load')} {library}"
    variables = {"MULTIDIFF_ARCH": "9.0", "MULTIDIFF_CACHE_DIR": cache}
    process = subprocess.run(command, shell=True, env=variables, capture_output=True, check=True)
    assert list(map(extract_code, parse_printed_containers(process.stdout))) == select_code("sm_90", UNITS)


def test_a_program_starts_with_errno_unset(hosts, cache, tmp_path):
    check_source = START % "extern int *__errno_location(void); if (*__errno_location()) __builtin_trap()"
    source = check_source + " ".join(f"FATBIN(unit{index})" for index in range(4))
    program = hosts.build(tmp_path / "program", UNITS, "ld-pie", source=source)
    path = multidiff.pack(program, tmp_path / "packed", effort="fast").path
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_DIR=cache) == select_code(
        "sm_90", UNITS[:4]
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_a_privileged_program_ignores_the_environment(hosts, cache, tmp_path):
    original = hosts.build(tmp_path / "program", UNITS, "ld-pie")
    program = multidiff.pack(original, tmp_path / "packed", effort="fast").path
    os.chown(program, -1, 1234)
    program.chmod(0o2755)
    if os.statvfs(program).f_flag & os.ST_NOSUID or "NoNewPrivs:\t1" in open("/proc/self/status").read():  # noqa: SIM115
        pytest.skip("set-group-ID has no effect here")
    assert hosts.get_registered_code(program, MULTIDIFF_ARCH="8.0", MULTIDIFF_CACHE_DIR=cache) == select_code(
        ALL, UNITS
    )
    assert not cache.exists()


def test_loading_on_small_stacks_leaks_nothing_and_mapped_code_is_never_evicted(hosts, library, cache, tmp_path):
    copies = [shutil.copy(library, tmp_path / f"copy{index}.so") for index in range(3)]
    evicting_command = (
        f"MULTIDIFF_ARCH=8.0 MULTIDIFF_CACHE_SIZE=300k {hosts.build_mock(X86, 'load.c', 'load')} {library} >/dev/null"
    )
    variables = {"MULTIDIFF_ARCH": "9.0", "UNWANTED": 1, "WHILE_LOADED": evicting_command}
    registered_code = hosts.get_registered_code(
        library, *copies, runner="leak_checker.c", MULTIDIFF_CACHE_DIR=cache, **variables
    )
    assert registered_code == select_code("sm_90", UNITS) * 4
    (entry,) = list_cache_entries(cache)
    assert select_code("sm_90", UNITS)[0][0][1] in entry.read_bytes()
