"""Hands containers to this machine's GPU drivers, through child processes so that a crash can be reported."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from multidiff.runtime import system
from multidiff.runtime.containers.model import ContainerKind
from multidiff.runtime.formats import elf
from multidiff.runtime.formats.dynamic import ORIGIN, parse_linkage
from multidiff.runtime.ranges import Bytes
from multidiff.verification import driver_probe
from multidiff.verification.driver_probe import CUDA, HIP

Kernels: TypeAlias = dict[str, list[int]]
"""The attributes of each kernel that loaded, under the key "NAME on GPU"."""
VENDORS = {ContainerKind.FATBIN: CUDA, ContainerKind.BUNDLE: HIP, ContainerKind.COMPRESSED_BUNDLE: HIP}

_HIP_SONAMES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so")
_LINUX_LIBRARIES = {CUDA: ("libcuda.so.1",), HIP: (*_HIP_SONAMES, "/opt/rocm/lib/libamdhip64.so")}
_WINDOWS_LIBRARIES = {CUDA: ("nvcuda.dll",), HIP: ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")}
_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$%.]+)")
# The driver may have to compile a large container from PTX.
_TIMEOUT_SECONDS = 1800


class DriverFailure(Exception):
    """The driver is absent, reported an error that concerns no particular container, crashed or timed out."""


def find_kernel_names(entries: Iterable[Bytes]) -> list[str]:
    """Return candidate names from cubins, code objects and PTX. The driver determines which of them are kernels."""
    names: set[bytes] = set()
    for code in entries:
        if image := elf.parse(memoryview(code)):
            names.update(_read_function_names(image))
        else:
            names.update(_PTX_KERNEL.findall(code))
    return sorted(name.decode("latin-1") for name in names if name)


def _read_function_names(image: elf.Elf) -> Iterator[bytes]:
    for table in image.sections if image.is_elf64_le else ():
        if table.type in (elf.SHT_SYMTAB, elf.SHT_DYNSYM) and table.link < len(image.sections):
            strings = bytes(image.read_section(image.sections[table.link]))
            functions = (
                symbol for symbol in image.read_symbols(table) if symbol.type == elf.STT_FUNC and symbol.section
            )
            yield from (strings[symbol.name : strings.find(b"\0", symbol.name)] for symbol in functions)


class DriverLocation(NamedTuple):
    vendor: str
    library_names: tuple[str, ...]
    """The candidates for the driver's library, in order."""
    directories: tuple[str, ...] = ()
    """The directories to search for that library and its dependencies, after those of LD_LIBRARY_PATH."""


def locate_driver(vendor: str, path: Path, data: memoryview) -> DriverLocation:
    """If the library `data` at `path` links a HIP runtime, prefer that one, from the library's own search path."""
    linkage, defaults = parse_linkage(data), (_WINDOWS_LIBRARIES if system.IS_WINDOWS else _LINUX_LIBRARIES)[vendor]
    sonames = [name for name in linkage.needed if vendor == HIP and name.startswith("libamdhip64")]
    directories = (str(path.absolute().parent).join(ORIGIN.split(entry)) for entry in linkage.search_paths)
    return DriverLocation(vendor, (*sonames, *defaults), tuple(filter(os.path.isdir, directories)) if sonames else ())


class DriverProcess:
    """A running `driver_probe.py`, which is restarted after a crash. Raises DriverFailure."""

    def __init__(self, location: DriverLocation, scratch_directory: Path) -> None:
        vendor, library_names, directories = location
        self._command = [sys.executable, "-I", "-S", driver_probe.__file__, vendor, *library_names]
        search_path = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *directories]))
        self._environment = os.environ | {"LD_LIBRARY_PATH": search_path} if directories else None
        self._vendor, self._container_path = vendor, scratch_directory / "container"
        self._process: subprocess.Popen[bytes] | None = None
        self.gpus: list[str] = self._start_process()
        if not self.gpus:
            self.close()
            raise DriverFailure(f"{vendor} reports no GPU")

    def load_kernels(self, container: Bytes, names: Sequence[str]) -> Kernels:
        """Return those of the kernels `names` that the driver loads from `container`."""
        if not self._process:
            self._start_process()
        assert self._process and self._process.stdin
        self._container_path.write_bytes(container)
        # If the process has died, reading its response reports that.
        with suppress(OSError):
            self._process.stdin.write(json.dumps({"path": str(self._container_path), "names": names}).encode() + b"\n")
            self._process.stdin.flush()
        kernels: Kernels = self._read_response("kernels")
        return kernels

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError):
                process.communicate()

    def _start_process(self) -> list[str]:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=self._environment
        )
        gpus: list[str] = self._read_response("gpus")
        return gpus

    def _read_response(self, field: str) -> Any:
        process = self._process
        assert process and process.stdout
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        watchdog = threading.Timer(_TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            line = process.stdout.readline()
        finally:
            watchdog.cancel()
        response = json.loads(line) if line.endswith(b"\n") else {}
        if field in response:
            return response[field]
        ending = f"timed out after {_TIMEOUT_SECONDS} s" if time.monotonic() >= deadline else "crashed"
        cause = response.get("error") or f"the {self._vendor} driver {ending} (exit status {process.wait()})"
        self.close()
        raise DriverFailure(cause)


class DriverPool:
    """Starts one process for each driver on first use."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self._processes: dict[DriverLocation, DriverProcess | None] = {}
        self.failures: dict[str, str] = {}
        """Why a vendor's driver could not be started."""

    def get_process(self, vendor: str, path: Path, data: memoryview) -> DriverProcess | None:
        """Return the driver for the library `data` at `path`, or None if this machine has no usable one."""
        location = locate_driver(vendor, path, data)
        if location not in self._processes:
            try:
                self._processes[location] = DriverProcess(location, self._scratch_directory)
            except DriverFailure as failure:
                self._processes[location], self.failures[vendor] = None, str(failure)
        return self._processes[location]

    def close(self) -> None:
        for process in filter(None, self._processes.values()):
            process.close()
