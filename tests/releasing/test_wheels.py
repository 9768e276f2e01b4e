"""cibuildwheel parses the recipe and expands its placeholders. The commands then run without a container."""

import dataclasses
import sys
import zipfile
from pathlib import Path

import delvewheel
import pefile
import pytest
from cibuildwheel.options import CommandLineArguments, Options
from cibuildwheel.util.helpers import prepare_command

import multidiff
from multidiff import checkout
from tests import bed
from tests.hosts import FATBIN
from tests.releasing.recipes import RUNTIME, assert_packed, read_recipes, run_command
from tests.wheels import assert_record_is_valid, make_wheel, read_wheel
from tests.wine import to_windows_path


@pytest.fixture
def project(tmp_path):
    (recipe,) = read_recipes("Wheels")
    for name in ("project/tools", "repaired"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "project/pyproject.toml").write_text(recipe)
    return tmp_path / "project"


def get_commands(project, platform, identifier, /, **paths):
    arguments = dataclasses.replace(CommandLineArguments.defaults(), package_dir=project)
    options = Options(platform, arguments, env={}).build_options(identifier)
    return [prepare_command(command, **paths) for command in (options.before_all, options.repair_command)]


def extract_repaired_wheel(repaired, directory):
    (wheel,) = repaired.iterdir()
    assert_record_is_valid({name: data for name, data in read_wheel(wheel).items() if not name.endswith("/")})
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory)
    return wheel


def test_the_linux_recipe_packs_the_repaired_wheel(project, build_tool_wheel, offline_environment, tool, tmp_path):
    build_tool_wheel(project / "tools")
    (project / "tools/multidiff_archive-3.0.0-py3-none-manylinux_2_17_aarch64.whl").touch()
    # One library is in the wheel, and auditwheel adds its dependency.
    library, dependency = tmp_path / "libkernels.so", tmp_path / "libneeded.so"
    for path in (library, dependency):
        path.write_bytes(bed.sample(RUNTIME).read_bytes())
    tool("patchelf", "--add-needed", dependency.name, library)
    built_wheel = make_wheel(
        tmp_path / "demo-1.0-cp39-cp39-linux_x86_64.whl", {"demo/libkernels.so": library.read_bytes()}
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3.12").symlink_to(sys.executable)
    directories = [tmp_path / "bin", Path(tool.find("auditwheel")).parent, offline_environment["PATH"]]
    environment = offline_environment | {"PATH": ":".join(map(str, directories)), "LD_LIBRARY_PATH": str(tmp_path)}

    paths = {"project": project, "wheel": built_wheel, "dest_dir": tmp_path / "repaired"}
    for command in get_commands(project, "linux", "cp39-manylinux_x86_64", **paths):
        output = run_command(command.replace("/opt/multidiff", f"{tmp_path}/multidiff"), project, environment)

    wheel = extract_repaired_wheel(tmp_path / "repaired", tmp_path / "site")
    assert "manylinux" in wheel.name and "there is code for" in output
    assert wheel.stat().st_size < built_wheel.stat().st_size
    assert_packed(tmp_path / "site/demo/libkernels.so")
    assert_packed(*(tmp_path / "site/demo.libs").glob("libneeded-*.so"))


def test_the_windows_recipe_packs_the_repaired_wheel(project, build_tool_wheel, wine, windows_hosts, tmp_path):
    original = windows_hosts.build(tmp_path / "host/host.dll", [FATBIN] * 4)
    checkout.rebuild_for_windows_if_stale()
    # This compiles the stub.
    multidiff.pack(original, directory=tmp_path / "trial")
    build_tool_wheel(project / "tools", "win_amd64")
    built_wheel = make_wheel(tmp_path / "demo-1.0-cp39-cp39-win_amd64.whl", {"demo/host.pyd": original.read_bytes()})
    # cibuildwheel installs delvewheel, and puts it on the PATH.
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    for path in (Path(delvewheel.__file__).parent, Path(pefile.__file__), Path(pefile.ordlookup.__file__).parent):
        (scripts / path.name).symlink_to(path)
    (scripts / "delvewheel.bat").write_text("@python -m delvewheel %*\n")
    (tmp_path / "user name").mkdir()
    environment = {
        "WINEPATH": ";".join(map(to_windows_path, [wine.root / "python", scripts, windows_hosts.directory])),
        "PYTHONPATH": ";".join(map(to_windows_path, [wine.root / "python/Lib/site-packages", scripts])),
        "PIP_NO_INDEX": 1,
        "PIP_COMPILE": 0,
    }

    paths = {"wheel": to_windows_path(built_wheel), "dest_dir": to_windows_path(tmp_path / "repaired")}
    shell = (
        "import os, subprocess, sys; os.environ['TEMP'] = sys.argv[1]; subprocess.run(sys.argv[2], shell=1, check=1)"
    )
    for command in get_commands(project, "windows", "cp39-win_amd64", **paths):
        process = wine.python("-c", shell, to_windows_path(tmp_path / "user name"), command, cwd=project, **environment)
        assert process.returncode == 0, process.stdout + process.stderr

    extract_repaired_wheel(tmp_path / "repaired", tmp_path / "site")
    module, library_directory = tmp_path / "site/demo/host.pyd", to_windows_path(tmp_path / "site/demo.libs")
    assert module.stat().st_size < original.stat().st_size / 2
    assert windows_hosts.get_registered_code(module, WINEPATH=library_directory) == windows_hosts.get_registered_code(
        original
    )
