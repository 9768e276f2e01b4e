import os
import subprocess
import tarfile

import pytest

import multidiff
from tests.releasing.recipes import assert_packed, read_recipes, run_command

LIBRARY_NAME = "libkernels.so.1.2.3"


@pytest.fixture
def cmake(cmake_project, tool_environment, tmp_path):
    """Builds the recipe, and returns a function that runs a command in the project's parent directory."""
    (recipe,) = read_recipes("CMake's install step")
    cmake_project("kernels", f"set_target_properties(kernels PROPERTIES INSTALL_RPATH $ORIGIN)\n{recipe}include(CPack)")

    def run_in_project(command):
        return run_command(command, tmp_path, tool_environment)

    run_in_project("cmake -S source -B build -DCMAKE_INSTALL_PREFIX=/opt/sample && cmake --build build")
    return run_in_project


def test_the_installed_library_is_packed_and_keeps_its_links(cmake, tmp_path):
    built_contents = (tmp_path / "build" / LIBRARY_NAME).read_bytes()
    directory = tmp_path / "staged here/opt/sample/lib"
    for _ in range(2):
        cmake('DESTDIR="$PWD/staged here" cmake --install build --strip')
        assert_packed(directory / "libkernels.so")
    assert [os.readlink(directory / name) for name in ("libkernels.so", "libkernels.so.1")] == [
        "libkernels.so.1",
        LIBRARY_NAME,
    ]
    assert (tmp_path / "build" / LIBRARY_NAME).read_bytes() == built_contents


def test_the_library_is_not_edited_after_packing(cmake, tool, tmp_path):
    cmake("cmake --install build --strip --prefix relative")
    with multidiff.open(tmp_path / "relative/lib" / LIBRARY_NAME) as archive:
        archive.extract(tmp_path / "original")
    listing = tool("readelf", "--dynamic", "--sections", tmp_path / "original" / LIBRARY_NAME)
    assert "[$ORIGIN]" in listing and ".symtab" not in listing


def test_components_install_separately_and_cpack_takes_the_packed_library(cmake, tmp_path):
    cmake("cmake --install build --prefix links --component development")
    assert os.listdir(tmp_path / "links/lib") == ["libkernels.so"]
    cmake("cd build && cpack -G TGZ -D CPACK_ARCHIVE_COMPONENT_INSTALL=ON -D CPACK_STRIP_LIBRARY_NAMES=ON")
    with tarfile.open(tmp_path / "build/sample-1.2.3-Linux-runtime.tar.gz") as package:
        (tmp_path / LIBRARY_NAME).write_bytes(package.extractfile(f"lib/{LIBRARY_NAME}").read())
    assert_packed(tmp_path / LIBRARY_NAME)


def test_the_installation_fails_if_packing_does(cmake, tmp_path):
    (tmp_path / "the tools/multidiff").write_text("#!/bin/sh\necho disk full >&2\nexit 1\n")
    process = subprocess.run(["cmake", "--install", "build", "--prefix", "out"], cwd=tmp_path, capture_output=True)
    assert process.returncode and b"disk full" in process.stderr
