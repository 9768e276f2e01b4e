"""Queries NVML or libcuda, and prints the compute capability of each GPU and any error code.

It runs as a subprocess, because the libraries may print to stdout, and a process that has initialized CUDA cannot
use it in a forked child.
"""

import ctypes
import os
import sys
from collections.abc import Iterator

NVML, CUDA = "NVML", "libcuda"
_NVML_FILE, _CUDA_FILE = ("nvml.dll", "nvcuda.dll") if os.name == "nt" else ("libnvidia-ml.so.1", "libcuda.so.1")
ABSENT, ERROR = "absent", "error"
_MAJOR, _MINOR = 75, 76
"""The CUdevice_attribute values of the compute capability."""


def query_nvml() -> Iterator[str]:
    """Query NVML. It is shut down afterwards, so this is also safe in the caller's process."""
    try:
        nvml = ctypes.CDLL(_NVML_FILE)
        initialize, shutdown, get_count = nvml.nvmlInit_v2, nvml.nvmlShutdown, nvml.nvmlDeviceGetCount_v2
        get_device, get_capability = nvml.nvmlDeviceGetHandleByIndex_v2, nvml.nvmlDeviceGetCudaComputeCapability
    except (OSError, AttributeError):
        yield ABSENT
        return
    if status := initialize():
        yield f"{ERROR} {status}"
        return
    count, device, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    if status := get_count(ctypes.byref(count)):
        yield f"{ERROR} {status}"
    for index in range(count.value):
        status = get_device(index, ctypes.byref(device))
        status = status or get_capability(device, ctypes.byref(major), ctypes.byref(minor))
        yield f"{ERROR} {status}" if status else f"{major.value}.{minor.value}"
    shutdown()


def _query_cuda() -> Iterator[str]:
    try:
        cuda = ctypes.CDLL(_CUDA_FILE)
    except OSError:
        yield ABSENT
        return
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        status = (
            status
            or cuda.cuDeviceGet(ctypes.byref(device), index)
            or cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        )
        yield f"{major.value}.{minor.value}"
    if status:
        yield f"{ERROR} {status}"


if __name__ == "__main__":
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        print(*(query_nvml() if sys.argv[1] == NVML else _query_cuda()), sep="\n", file=answers)
