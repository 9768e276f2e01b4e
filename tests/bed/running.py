"""Runs a process on a mock machine, and reads its kernel launches."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from scripts.gpu_check.sample import get_run_command

from .installation import (
    HIP7_LIBRARIES,
    PACKAGE_DIRECTORY,
    ROOT,
    get_cached_directory,
    read_c_sources,
    write_cached_files,
)
from .machines import make_driver_files

_IGNORED_VARIABLE_PREFIXES = ("MULTIDIFF_", "CUDA_", "HIP_", "HSA_", "ROCR_", "GPU_", "BED_")
# Debian's ROCr 7 keeps its debugging checks, and prints this at the end of every process.
_ROCR_EXIT_WARNING = re.compile(r"Warning: Resource leak detected by SharedSignalPool.*\n")


class Launch(NamedTuple):
    gpu: int
    """The index among the machine's GPUs of that vendor."""
    code: str
    """A hash of the kernel's machine code."""
    name: str = ""
    """The kernel's symbol, on AMD's GPUs only."""


class Run(NamedTuple):
    status: int
    stdout: str
    stderr: str
    launches: list[Launch]


@functools.cache
def _build_mock_driver():
    sources = PACKAGE_DIRECTORY / "mock_driver"
    command = [
        "gcc",
        "-O2",
        "-g",
        "-Wall",
        "-Wextra",
        "-Wno-format-truncation",
        "-fPIC",
        "-shared",
        "-fvisibility=hidden",
    ]

    def compile_sources(directory):
        subprocess.run([*command, *sorted(sources.glob("*.c")), "-o", directory / "libbed.so"], check=True)

    return get_cached_directory([command, read_c_sources(sources)], compile_sources) / "libbed.so"


def machine(gpus):
    """Return BED_MACHINE for `gpus` such as "8.0 8.6" or "gfx90a". An empty string means no kernel driver."""
    return str(write_cached_files(make_driver_files(gpus.split())))


def environment(gpus, log=os.devnull, **variables):
    """Return the environment for a process on a machine with `gpus`, which appends its launches to `log`.

    A value of None removes a variable. LD_PRELOAD and LD_LIBRARY_PATH are prepended to the test bed's values.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLE_PREFIXES)}
    # The CUDA driver's JIT cache would hide missing PTX. Without comgr's cache, HIP 7 compiles kernels at every start.
    defaults = {"BED_MACHINE": machine(gpus), "BED_LOG": log, "CUDA_CACHE_DISABLE": 1}
    defaults |= {"AMD_COMGR_CACHE": 1, "AMD_COMGR_CACHE_DIR": ROOT / "made/comgr"}
    for name, bed_path in {"LD_PRELOAD": _build_mock_driver(), "LD_LIBRARY_PATH": ROOT / "driver/cuda-compat"}.items():
        variables[name] = f"{variables[name]}:{bed_path}" if variables.get(name) else bed_path
    return {name: str(value) for name, value in (inherited | defaults | variables).items() if value is not None}


def launches_in(log):
    return [Launch(int(gpu), *fields) for gpu, *fields in map(str.split, Path(log).read_text().splitlines())]


def _add_dynamic_loader(command):
    """Prefix `command` with HIP 7's dynamic loader if it names a file that was built for that runtime."""
    files = (Path(word) for word in command if isinstance(word, Path) and word.is_file())
    if not any(bytes(HIP7_LIBRARIES) in file.read_bytes() for file in files):
        return command
    return [HIP7_LIBRARIES / "ld-linux-x86-64.so.2", "--library-path", HIP7_LIBRARIES, *command]


def run(command, gpus, timeout=120, cwd=None, **variables):
    """Run `command` on a machine with `gpus`. The cache is empty unless `variables` has MULTIDIFF_CACHE_DIR."""
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "launches")
        log.touch()
        full_environment = environment(gpus, log, **{"MULTIDIFF_CACHE_DIR": Path(directory, "cache"), **variables})
        command = _add_dynamic_loader(command)
        process = subprocess.run(
            command, env=full_environment, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=timeout
        )
        return Run(process.returncode, process.stdout, _ROCR_EXIT_WARNING.sub("", process.stderr), launches_in(log))


def run_kernels(path, gpus, **variables):
    """Run a sample, or a thin or packed copy of one."""
    return run(get_run_command(path), gpus, **variables)


def run_python(code, arguments, gpus, **variables):
    """Run `code` in Python, with ctypes, os and sys imported."""
    return run([sys.executable, "-S", "-c", f"import ctypes, os, sys\n{code}", *arguments], gpus, **variables)
