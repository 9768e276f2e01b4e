"""Runs external programs. A test is skipped if one is missing or lacks a required feature on this machine."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

_COMPILER = re.compile(r"(.*-)?(cc|gcc|g\+\+|clang|clang\+\+|nvcc)(-\d+)?")
# The options that need more than the compiler itself: a C library, a linker, a runtime or a bundler.
_FEATURE_OPTION = re.compile(
    r"(-target|-x) .*|(--target|-fuse-ld|-fsanitize|-arch)=.*|-(-offload-|-cuda-|nogpu|nocuda|Wl,-z,).*"
    r"|-(c|S|shared|static|fPIC|fgpu-rdc|m32|nostdlib)"
)
_WITHOUT_C_LIBRARY = re.compile(r"-nostdlib|-nogpu.*|-nocuda.*")


class Tools:
    """Finds and runs external programs. If MULTIDIFF_REQUIRE_TOOLS is set, a test fails instead of being skipped."""

    def __init__(self):
        nvidia = importlib.util.find_spec("nvidia")
        roots = nvidia.submodule_search_locations if nvidia else ()
        self._wheel_directories = [str(directory) for root in roots for directory in Path(root).glob("*/bin")]

    def __call__(self, name, *arguments, cwd=None):
        """Run the program `name`, and return its standard output."""
        arguments = list(map(str, arguments))
        process = subprocess.run(
            [self.find(name), *arguments], capture_output=True, text=True, errors="replace", cwd=cwd
        )
        if process.returncode and _COMPILER.fullmatch(name):
            self.require(name, *arguments)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def find(self, name):
        return shutil.which(
            name, path=os.pathsep.join([*self._wheel_directories, *os.get_exec_path()])
        ) or _skip_or_fail(f"{name} is not installed")

    def require(self, compiler, *arguments):
        """Skip the test unless `compiler` can build a trivial program with the feature options among `arguments`."""
        merged_arguments = re.sub(r"(^|\0)(-target|-x)\0", r"\1\2 ", "\0".join(arguments)).split("\0")
        options = tuple(
            word for option in merged_arguments if _FEATURE_OPTION.fullmatch(option) for word in option.split(" ")
        )
        if failure := _get_trivial_build_error(self.find(compiler), options):
            _skip_or_fail(f"{compiler} {' '.join(options)} does not work here: {failure}")


def _skip_or_fail(reason):
    (pytest.fail if os.environ.get("MULTIDIFF_REQUIRE_TOOLS") else pytest.skip)(reason)


@functools.cache
def _get_trivial_build_error(compiler, options):
    header = "" if any(map(_WITHOUT_C_LIBRARY.fullmatch, options)) else "#include <stdio.h>\n"
    entry = "LLVMFuzzerTestOneInput" if any("fuzzer" in option for option in options) else "main"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "trivial.c").write_text(f"{header}int {entry}() {{ return 0; }}\n")
        command = [compiler, *options, "trivial.c", "-o", "trivial"]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=directory)
    return (
        (process.stderr.strip().partition("\n")[0] or f"exit status {process.returncode}")
        if process.returncode
        else None
    )
