"""Detects the host's GPUs by querying the driver, or the vendor's tools if the driver is unavailable."""

import os
import re
import sys
from typing import NamedTuple

from .. import system
from ..errors import escape_text
from ..lazy import import_lock
from . import hip_probe, nvidia_probe
from .amd import PROCESSOR_PATTERN

KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
_SRAM_ECC_BIT = 26
_TIMEOUT_SECONDS = 30
_CUDA_STUB, _CUDA_NO_DEVICE = 34, 100
_CUDA_ERRORS = {
    802: "the system is not ready",
    803: "the library and the kernel module differ in version",
    804: "this GPU does not support forward compatibility",
}
_NVML_ERRORS = {
    4: "permission is denied",
    9: "the kernel module is not loaded",
    15: "a GPU is lost",
    18: _CUDA_ERRORS[803],
}


class Gpu(NamedTuple):
    name: str
    target: str
    default_features: frozenset[str] = frozenset()


class ProbeResult(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    failure: str = ""
    """The error that may have left `gpus` incomplete; empty on success."""


def detect_nvidia_gpus() -> ProbeResult:
    nvml_result = _query_nvml()
    # Only libcuda applies CUDA_VISIBLE_DEVICES; NVML ignores it.
    is_filtered = "CUDA_VISIBLE_DEVICES" in os.environ
    if (
        nvml_result
        and nvml_result.gpus
        and not nvml_result.failure
        and not (is_filtered and len(set(nvml_result.gpus)) > 1)
    ):
        return nvml_result
    cuda_result = _query_cuda()
    if cuda_result and cuda_result.gpus:
        return cuda_result
    return nvml_result or cuda_result or _query_nvidia_smi() or ProbeResult()


def _parse_nvidia_gpus(text: str) -> tuple[Gpu, ...]:
    matches = re.findall(r"^(\d{1,2})\.(\d)\s*$", text, re.MULTILINE)
    return tuple(Gpu(f"{major}.{minor}", f"sm_{major}{minor}") for major, minor in matches)


def _query_nvml() -> ProbeResult | None:
    """Return None if NVML is not installed."""
    if not _can_run_probe():
        return _parse_probe_output(nvidia_probe.NVML, "\n".join(nvidia_probe.query_nvml()))
    return _run_probe(nvidia_probe.NVML)


def _query_cuda() -> ProbeResult | None:
    return _run_probe(nvidia_probe.CUDA) if _can_run_probe() else None


def _can_run_probe() -> bool:
    """Return False in a frozen program or an embedded interpreter, where `sys.executable` cannot run a script."""
    is_python = os.path.basename(sys.executable or "").startswith(("python", "pypy"))
    return is_python and not getattr(sys, "frozen", False) and os.path.isfile(nvidia_probe.__file__)


def _run_probe(library: str) -> ProbeResult | None:
    output, failure = _run_command(sys.executable, "-I", "-S", nvidia_probe.__file__, library)
    if failure:
        return ProbeResult(failure=f"the NVIDIA driver does not work (the query of {library} {failure})")
    return _parse_probe_output(library, output)


def _parse_probe_output(library: str, output: str) -> ProbeResult | None:
    if output.startswith(nvidia_probe.ABSENT):
        return None
    error = re.search(rf"^{nvidia_probe.ERROR} (-?\d+)", output, re.MULTILINE)
    if not error:
        return ProbeResult(_parse_nvidia_gpus(output))
    status, is_cuda = int(error[1]), library == nvidia_probe.CUDA
    if is_cuda and status in (_CUDA_STUB, _CUDA_NO_DEVICE):
        return ProbeResult()
    descriptions = _CUDA_ERRORS if is_cuda else _NVML_ERRORS
    description = f"{descriptions[status]}; " if status in descriptions else ""
    failure = f"the NVIDIA driver does not work ({description}error {status} from {library})"
    return ProbeResult(() if is_cuda else _parse_nvidia_gpus(output), failure)


def _query_nvidia_smi() -> ProbeResult | None:
    if not (tool := _find_tool("nvidia-smi")):
        return None
    output, failure = _run_command(tool, "--query-gpu=compute_cap", "--format=csv,noheader")
    return ProbeResult(failure=f"nvidia-smi {failure}") if failure else ProbeResult(_parse_nvidia_gpus(output))


def detect_amd_gpus() -> ProbeResult:
    return (_ask_hip() if system.IS_WINDOWS else _query_kfd()) or _query_rocm_tools() or ProbeResult()


def _ask_hip() -> ProbeResult | None:
    if not _can_run_probe():
        return None
    output, failure = _run_command(sys.executable, "-I", "-S", hip_probe.__file__)
    if failure:
        return ProbeResult(failure=f"the AMD driver does not work (the query of HIP {failure})")
    return ProbeResult(gpus) if (gpus := _parse_amd_gpus(output)) else None


def _parse_amd_gpus(text: str) -> tuple[Gpu, ...]:
    matches = re.findall(rf"({PROCESSOR_PATTERN})((?::\w+[+-])*)", text)
    return tuple(
        Gpu(gpu, gpu, frozenset(features.split(":")[1:])) for gpu, features in matches if _is_physical_gpu(gpu)
    )


def _query_kfd() -> ProbeResult | None:
    try:
        nodes = sorted(filter(str.isdecimal, os.listdir(KFD_NODES)), key=int)
    except OSError:
        return None
    gpus = []
    for node in nodes:
        try:
            with open(os.path.join(KFD_NODES, node, "properties"), errors="replace") as file:
                properties = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", file.read())}
        except OSError:
            continue  # A job scheduler denies access to the GPUs of other jobs.
        if properties.get("gfx_target_version"):
            gpus.append(_parse_kfd_node(node, properties))
        elif properties.get("simd_count"):
            return _query_rocm_tools() or ProbeResult(
                failure=f"the AMD driver reports no gfx_target_version for node {node}"
            )
    return ProbeResult(tuple(gpus))


def _parse_kfd_node(node: str, properties: dict[str, int]) -> Gpu:
    version = properties["gfx_target_version"]
    major, minor, stepping = version // 10000, version // 100 % 100, version % 100
    override = os.environ.get(f"HSA_OVERRIDE_GFX_VERSION_{node}") or os.environ.get("HSA_OVERRIDE_GFX_VERSION", "")
    if version_match := re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", override.strip()):
        major, minor, stepping = map(int, version_match.groups())
    name = f"gfx{major}{minor:x}{stepping:x}"
    # xnack is set per process and ECC can be toggled, so the code for every setting is kept.
    sramecc = "sramecc+" if properties.get("capability", 0) >> _SRAM_ECC_BIT & 1 else "sramecc-"
    return Gpu(name, name, frozenset({sramecc, "xnack+" if os.environ.get("HSA_XNACK") == "1" else "xnack-"}))


def _query_rocm_tools() -> ProbeResult | None:
    """Query ROCm's command-line tools, for systems without KFD, such as WSL."""
    result = None
    for name, *arguments in (("rocm_agent_enumerator", "-name"), ("amdgpu-arch",)):
        if tool := _find_tool(name):
            output, failure = _run_command(tool, *arguments)
            if gpus := _parse_amd_gpus("" if failure else output):
                return ProbeResult(gpus)
            result = result or ProbeResult(failure=failure and f"{name} {failure}")
    return result


def _is_physical_gpu(name: str) -> bool:
    """Return False for gfx000 (the CPU) and for generic targets, which some versions truncate to `gfx11`."""
    return name != "gfx000" and "generic" not in name and len(name) >= len("gfx900")


def _find_tool(name: str) -> str | None:
    directories = [*os.get_exec_path(), os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")]
    name += ".exe" * system.IS_WINDOWS
    paths = (os.path.join(directory, name) for directory in directories)
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def _run_command(*command: str) -> tuple[str, str]:
    """Run `command`, and return its stdout and an error description, which is empty on success."""
    with import_lock:
        import subprocess

    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return "", f"timed out after {_TIMEOUT_SECONDS} seconds"
    except OSError as error:
        return "", f"could not start: {error.strerror}"
    last_line = (process.stderr.strip() or process.stdout.strip()).rpartition("\n")[2]
    return (
        process.stdout,
        f"failed: {escape_text(last_line or f'status {process.returncode}')}" if process.returncode else "",
    )
