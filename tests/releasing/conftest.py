import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

import multidiff
from scripts import gpu_check
from tests import bed
from tests.bed.installation import get_cached_directory, write_cached_files
from tests.builders import ROOT
from tests.releasing.recipes import RUNTIME

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture(scope="session")
def packed_sample(tmp_path_factory):
    return multidiff.pack(bed.sample(RUNTIME), directory=tmp_path_factory.mktemp("packed")).path


@pytest.fixture(scope="session")
def build_tool_wheel(packed_sample):
    """Builds multidiff's wheel from the checkout's compiled libraries, since the build hook compiles for every machine.

    The `packed_sample` fixture has compiled the stub.
    """

    def build_wheel(directory, platform="manylinux_2_17_x86_64"):
        target = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"] | {"hooks": {}, "artifacts": ["*.so", "*.dll"]}
        hatch = PROJECT["tool"]["hatch"] | {"build": {"targets": {"wheel": target}}}
        (wheel_path,) = WheelBuilder(str(ROOT), config=PROJECT | {"tool": {"hatch": hatch}}).build(
            directory=str(directory)
        )
        return Path(wheel_path).rename(wheel_path.replace("-any.whl", f"-{platform}.whl"))

    return build_wheel


@pytest.fixture
def offline_environment(tmp_path):
    """An environment in which multidiff's dependencies are installed, so that pip needs no index."""
    directory = tmp_path / "dependencies"
    directory.mkdir()
    for requirement in [*PROJECT["project"]["dependencies"], "pip"]:
        installed = importlib.metadata.distribution(Requirement(requirement).name)
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            (directory / name).symlink_to(installed.locate_file(name))
    return os.environ | {"PYTHONPATH": str(directory), "PIP_NO_INDEX": "1", "PIP_COMPILE": "0"}


@pytest.fixture
def tool_environment(tmp_path):
    """An environment with this checkout's command on the PATH, and a private HOME for the build tools."""
    command = tmp_path / "the tools/multidiff"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m multidiff "$@"\n')
    command.chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return inherited | {"PATH": f"{command.parent}:{os.environ['PATH']}", "HOME": str(tmp_path / "home")}


@pytest.fixture
def cmake_project(tool, tmp_path):
    """Writes a project that links the sample as each of `libraries`. The objects are compiled once, as nvcc is slow."""
    tool("cmake", "--version")
    compiler, targets = bed.compiler(f"{RUNTIME}-static"), ["sm_80", "sm_86", "90"]
    units = gpu_check.generate_units(compiler, "library", targets)
    sources = [write_cached_files(units) / unit for unit in units]
    command = [compiler, *gpu_check.get_compile_options(compiler, "library", targets), "-c", *sources]
    objects = get_cached_directory(command, lambda directory: subprocess.run(command, cwd=directory, check=True))

    def write_project(libraries, extra_commands):
        source = shutil.copytree(objects, tmp_path / "source")
        (source / "CMakeLists.txt").write_text(f"""
            cmake_minimum_required(VERSION 3.19)
            project(sample VERSION 1.2.3 LANGUAGES C)
            file(GLOB objects *.o)
            foreach(name {libraries})
              add_library(${{name}} SHARED ${{objects}})
              set_target_properties(${{name}} PROPERTIES LINKER_LANGUAGE C VERSION 1.2.3 SOVERSION 1)
              target_link_libraries(${{name}} "{bed.ROOT / RUNTIME}/lib/libcudart.so.12" stdc++)
            endforeach()
            {extra_commands}""")
        return source

    return write_project
