"""Tests `--arch native` against mock drivers."""

import json
import os
import re
import subprocess
import sys

import pytest

import multidiff
from multidiff.runtime.targets import host_cpu, host_gpus
from tests import builders
from tests.builders import SAMPLE, read_cubin, read_hsaco, read_tree, replace_elf_flags

requires_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the sample's libraries are for x86-64")
# One source mocks both libraries. GPUS lists the capabilities; NVML and CUDA are the initialization statuses.
DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int status(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
static int gpu(long n) { return atoi(getenv("GPUS") + 4 * n); }
static int first(void) { return status("CUDA_VISIBLE_DEVICES"); }
static int count(void) { return (strlen(getenv("GPUS")) + 1) / 4; }
__attribute__((constructor)) static void greet(void) { puts("7.5"); }
int nvmlInit_v2(void) { return puts("a notice"), status("NVML"); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *n) { *n = count(); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, long *device) { *device = n + (1L << 40); return 0; }
int nvmlDeviceGetCudaComputeCapability(long device, int *major, int *minor) {
  *major = gpu(device - (1L << 40)) / 10; *minor = gpu(device - (1L << 40)) % 10; return 0;
}
int cuInit(unsigned flags) { return getppid() == status("TESTER") ? abort(), 0 : status("CUDA"); }
int cuDeviceGetCount(int *n) { *n = count() - first(); return 0; }
int cuDeviceGet(int *device, int n) { *device = n + first(); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? gpu(device) / 10 : gpu(device) % 10; return 0;
}
"""


@pytest.fixture
def mock_host(tmp_path, monkeypatch):
    """Hide the host's GPUs: read the KFD topology and the vendors' tools from `tmp_path`."""
    monkeypatch.setattr(host_gpus, "KFD_NODES", str(tmp_path / "nodes"))
    monkeypatch.setattr(host_gpus, "_query_nvml", lambda: None)
    monkeypatch.setattr(host_gpus, "_query_cuda", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("HSA_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def nvidia_driver(tool, tmp_path_factory):
    directory = tmp_path_factory.mktemp("driver")
    (directory / "driver.c").write_text(DRIVER)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        tool("gcc", "-shared", "-fPIC", "driver.c", "-o", name, cwd=directory)
    return {"LD_LIBRARY_PATH": str(directory), "TESTER": str(os.getpid())}


@pytest.mark.parametrize(
    ("machine", "outcome"),
    [
        ({"GPUS": "089 090"}, [86, 90]),
        ({"GPUS": "052 090"}, [90]),
        ({"GPUS": "080 090", "CUDA_VISIBLE_DEVICES": "1"}, [90]),
        ({"GPUS": "080", "NVML": "9"}, [80]),
        ({"GPUS": "052"}, "no code for 5.2; the archive's targets are sm_80"),
        ({"GPUS": "090", "NVML": "18", "CUDA": "803"}, "driver does not work .*differ in version"),
        ({"GPUS": "", "CUDA": "100"}, "no GPU was found"),
    ],
)
def test_nvidia_gpus_come_from_the_driver(encoded, cli, tmp_path, nvidia_driver, machine, outcome):
    encoded({f"k_sm_{n}.cubin": read_cubin(n) for n in (80, 86, 90)}, effort="fast")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "0", **nvidia_driver, **machine}
    fails = isinstance(outcome, str)
    stderr = cli("extract", "archive0.mdiff", "--arch", "native", "-C", "out", status=fails, env=environment).stderr
    if fails:
        assert re.search(outcome, stderr)
    else:
        assert sorted(read_tree(tmp_path / "out")) == [f"k_sm_{n}.cubin" for n in outcome]


@pytest.mark.parametrize("nvml", ["0", "9"])
def test_driver_output_does_not_reach_stdout(encoded, cli, nvidia_driver, nvml):
    encoded({f"k_sm_{n}.cubin": read_cubin(n) for n in (80, 90)}, effort="fast")
    environment = {**os.environ, **nvidia_driver, "GPUS": "090", "NVML": nvml}
    assert cli("extract", "archive0.mdiff", "--arch", "native", "-c", env=environment).stdout == read_cubin(90)
    report = cli("inspect", "archive0.mdiff", "--require", "native", "--json", env=environment).stdout
    assert [gate["subject"] for gate in json.loads(report)["gates"]] == ["9.0"]


def write_kfd_nodes(tmp_path, *versions):
    nodes = {f"{n}/properties": b"simd_count %d\ngfx_target_version %d\n" % (v > 0, v) for n, v in enumerate(versions)}
    builders.write_tree(tmp_path / "nodes", nodes | {"20/name": b"hidden by a scheduler"})


def test_amd_gpus_come_from_kfd(encoded, extracted, tmp_path, monkeypatch, mock_host):
    files = {f"k_{gpu}.co": read_hsaco(gpu) for gpu in ("gfx1030", "gfx1100")}
    files |= {
        f"k_gfx90a-xnack{sign}.co": replace_elf_flags(read_hsaco("gfx90a"), flags)
        for sign, flags in [("+", 0x73F), ("-", 0x63F)]
    }
    archive = encoded(files, effort="fast")
    write_kfd_nodes(tmp_path, 0, 110000, 100306)
    assert extracted(archive, "native") == ["k_gfx1100.co"]
    assert archive.gaps("native") == multidiff.Gaps(unserved=("gfx1036",))
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION_2", "10.3.0")
    assert extracted(archive, "native") == ["k_gfx1030.co", "k_gfx1100.co"]
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION_2")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.10")
    assert extracted(archive, "native") == ["k_gfx90a-xnack+.co", "k_gfx90a-xnack-.co"]
    assert archive.read(arch="native") == files["k_gfx90a-xnack-.co"]


def test_a_vendor_whose_driver_fails_keeps_all_its_code(encoded, extracted, tmp_path, mock_host):
    tools = {"nvidia-smi": "echo mismatch; exit 18", "rocm_agent_enumerator": "echo gfx000 gfx942:xnack- gfx11"}
    for name, script in tools.items():
        builders.write_tree(tmp_path / "bin", {name: f"#!/bin/sh\n{script}\n".encode()})
        (tmp_path / "bin" / name).chmod(0o755)
    files = {"k_sm_80.cubin": read_cubin(80), "k_sm_90.cubin": read_cubin(90), "k_gfx942.co": read_hsaco("gfx942")}
    archive = encoded(files | {"k_gfx90a.co": read_hsaco("gfx90a")}, effort="fast")
    assert extracted(archive, "native") == sorted(files)
    assert archive.gaps("native").summary() == "nvidia-smi failed: mismatch"


@requires_x86
def test_without_a_gpu_only_cpu_builds_are_chosen(sample_archive, extracted, mock_host):
    with multidiff.open(sample_archive) as archive:
        assert len(extracted(archive, "native")) == len(read_tree(SAMPLE)) - 2
        assert archive.gaps("native").summary() == "no GPU was found"
        assert not archive.gaps("native", names="sample/cpu")


@requires_x86
@pytest.mark.parametrize("masked_flags", ["", "-AVX512F", "-AVX512VL,-BMI2", "-SSE4_2"])
def test_cpu_level_matches_glibc(masked_flags):
    environment = {**os.environ, "GLIBC_TUNABLES": f"glibc.cpu.hwcaps={masked_flags}"}
    help_text = subprocess.check_output(["/lib64/ld-linux-x86-64.so.2", "--help"], env=environment, text=True)
    level = max(re.findall(r"(x86-64-v\d) \(supported", help_text), default="x86_64")
    script = "from multidiff.runtime.targets import host_cpu; print(host_cpu.detect_cpu().name)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == level


V3 = "pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm avx avx2 bmi1 bmi2 f16c fma abm movbe"
ZEN4 = f"{V3} sse4a gfni avx512f avx512dq avx512cd avx512bw avx512vl avx512ifma avx512vbmi"
ZEN4 += " avx512_vbmi2 avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16"


@requires_x86
@pytest.mark.parametrize(("flags", "build"), [(V3, "haswell"), (ZEN4, "zen4"), (V3.replace("fma", ""), "sse42")])
def test_optional_cpu_flags_may_be_masked(encoded, monkeypatch, mock_host, flags, build):
    code = (SAMPLE / "cpu/x86-64-v2/libkernels.so").read_bytes()
    archive = encoded({f"{cpu}/k.so": code + cpu.encode() for cpu in ("sse42", "haswell", "skylakex", "zen4")})
    monkeypatch.setattr(host_cpu, "_read_glibc_flags", lambda: host_cpu.parse_cpuinfo(f"flags\t: fpu {flags}\n"))
    assert archive.read(arch="native") == code + build.encode()
