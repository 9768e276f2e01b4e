"""Real installers, offline. An sdist must install the same files as its wheel."""

import os
import subprocess
import sys
import venv

import pytest

from tests.builders import read_tree
from tests.sdist.releases import NATIVE_TAG
from tests.wheels import read_wheel

INSTALLER_FILES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json", "uv_build.json")


def assert_installed(site_packages, wheel):
    installed = {
        name: data for name, data in read_tree(site_packages).items() if not name.startswith(("bin/", ".lock"))
    }
    expected = {name: data for name, data in read_wheel(wheel).items() if not name.endswith("/")}
    for files in (installed, expected):
        for name in [name for name in files if name.endswith(INSTALLER_FILES)]:
            del files[name]
    assert installed == expected
    assert os.access(site_packages / "demo/libkernels.so", os.X_OK)
    assert not os.access(site_packages / "demo/kernels.cubin", os.X_OK)


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path):
    for name in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def test_pip_installs_the_wheel(release_sdist, release_wheels, tmp_path):
    options = ["--no-index", "--no-cache-dir", "--no-compile", "--find-links", release_sdist.parent]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "--target", tmp_path / "site", "demo-kernels"], check=True
    )
    assert_installed(tmp_path / "site", release_wheels[0])


def test_uv_installs_the_wheel(release_sdist, release_wheels, tool, tmp_path):
    options = [
        "--no-config",
        "--offline",
        "--no-index",
        "--python",
        sys.executable,
        "--find-links",
        release_sdist.parent,
    ]
    tool("uv", "pip", "install", *options, "--target", tmp_path / "site", "demo-kernels")
    assert_installed(tmp_path / "site", release_wheels[0])


def test_poetry_installs_the_wheel(release_sdist, release_wheels, tool, tmp_path):
    venv.create(tmp_path / ".venv")
    (tmp_path / "pyproject.toml").write_text(f"""
        [project]
        name = "application"
        version = "1"
        requires-python = ">=3.10"
        dependencies = ["demo-kernels @ {release_sdist.as_uri()}"]""")
    tool("poetry", "install", "--no-root", cwd=tmp_path)
    assert_installed(*tmp_path.glob(".venv/lib/python*/site-packages"), release_wheels[0])
    assert subprocess.check_output(tmp_path / ".venv/bin/demo", text=True).strip() == NATIVE_TAG


def test_twine_accepts_the_sdist(release_sdist, tool):
    assert "PASSED" in tool("twine", "check", "--strict", release_sdist)
