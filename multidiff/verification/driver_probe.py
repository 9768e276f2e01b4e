"""Loads containers with the GPU driver, as a child process of `verify`. It imports only the standard library.

usage: driver_probe.py VENDOR LIBRARY...

The first line of output is a JSON object with "gpus" or "error". Each line of input is a JSON object with the "path"
of a container and candidate kernel "names". It is answered with the kernels that load, and their attributes.
"""

import ctypes
import json
import os
import re
import sys
from typing import Any, TextIO

CUDA, HIP = "CUDA", "HIP"
_CAPABILITY_ATTRIBUTES = (75, 76)
# The thread limit, the sizes of shared, constant and local memory, and the register count. Both vendors number them so.
_KERNEL_ATTRIBUTES = range(5)
_MAX_PROPERTIES_SIZE = 1 << 14
# HIP reads a bundle's whole first page, however short the bundle is.
_PADDING_SIZE = 1 << 12


class DriverError(Exception):
    pass


class Driver:
    """The module API, which CUDA and HIP offer under different prefixes."""

    def __init__(self, vendor: str, library: ctypes.CDLL) -> None:
        self._vendor, self._library = vendor, library
        self._contexts: dict[int, ctypes.c_void_p] = {}
        self._check_call("Init", 0)
        count = ctypes.c_int()
        self._check_call("DeviceGetCount" if vendor == CUDA else "GetDeviceCount", ctypes.byref(count))
        self.gpus = {self._read_gpu_name(index): index for index in reversed(range(count.value))}
        """The index of the first device of each architecture."""

    def load_kernels(self, container: bytes, names: list[str]) -> dict[str, list[int]]:
        """Return the attributes of each of `names` that loads, under the key "NAME on GPU"."""
        kernels, image = {}, ctypes.create_string_buffer(container, len(container) + _PADDING_SIZE)
        for gpu, device_index in self.gpus.items():
            self._select_device(device_index)
            module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
            if self._call_function("ModuleLoadData", ctypes.byref(module), image):
                continue
            for name in names:
                if not self._call_function("ModuleGetFunction", ctypes.byref(kernel), module, name.encode("latin-1")):
                    kernels[f"{name} on {gpu}"] = [self._read_attribute(kernel, code) for code in _KERNEL_ATTRIBUTES]
            self._call_function("ModuleUnload", module)
        return kernels

    def _call_function(self, name: str, *arguments: Any) -> int:
        status: int = getattr(self._library, ("cu" if self._vendor == CUDA else "hip") + name)(*arguments)
        return status

    def _check_call(self, name: str, *arguments: Any) -> None:
        if status := self._call_function(name, *arguments):
            raise DriverError(f"{self._vendor}'s {name} returned error {status}")

    def _read_gpu_name(self, device_index: int) -> str:
        if self._vendor == HIP:
            properties = ctypes.create_string_buffer(_MAX_PROPERTIES_SIZE)
            self._check_call("GetDeviceProperties", properties, device_index)
            # The name's offset in the struct depends on HIP's version.
            return b"".join(re.findall(rb"gfx[\w:+-]+(?=\0)", properties.raw)[:1]).decode()
        name, digit = "sm_", ctypes.c_int()
        for attribute in _CAPABILITY_ATTRIBUTES:
            self._check_call("DeviceGetAttribute", ctypes.byref(digit), attribute, device_index)
            name += str(digit.value)
        return name

    def _select_device(self, device_index: int) -> None:
        if self._vendor == HIP:
            self._check_call("SetDevice", device_index)
            return
        if device_index not in self._contexts:
            self._contexts[device_index] = context = ctypes.c_void_p()
            self._check_call("DevicePrimaryCtxRetain", ctypes.byref(context), device_index)
        self._check_call("CtxSetCurrent", self._contexts[device_index])

    def _read_attribute(self, kernel: ctypes.c_void_p, attribute: int) -> int:
        value = ctypes.c_int()
        return -1 if self._call_function("FuncGetAttribute", ctypes.byref(value), attribute, kernel) else value.value


def _open_library(candidates: list[str]) -> ctypes.CDLL:
    errors = []
    for candidate in candidates:
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            errors.append(str(error))
    raise DriverError(f"the driver's library cannot be loaded ({errors[0]})")


def _serve_requests(vendor: str, candidates: list[str], responses: TextIO) -> None:
    try:
        driver = Driver(vendor, _open_library(candidates))
        print(json.dumps({"gpus": sorted(driver.gpus)}), file=responses, flush=True)
        for request in map(json.loads, sys.stdin):
            with open(request["path"], "rb") as file:
                kernels = driver.load_kernels(file.read(), request["names"])
            print(json.dumps({"kernels": kernels}), file=responses, flush=True)
    except DriverError as error:
        print(json.dumps({"error": str(error)}), file=responses, flush=True)


if __name__ == "__main__":
    # A driver may print to standard output, so the responses get a descriptor of their own.
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)
        _serve_requests(sys.argv[1], sys.argv[2:], output)
