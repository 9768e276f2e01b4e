"""The hooks of an sdist, called directly."""

import os
import sys
import zipfile

import pytest
from packaging import tags

import multidiff
from multidiff.runtime.sdist.tags import Interpreter, detect_interpreter, iter_supported_tags, select_wheel
from multidiff.runtime.wheels.zip_headers import ZipMember, build_skeleton
from tests.builders import read_tree
from tests.sdist.releases import (
    FUTURE_TAG,
    call_hook,
    describe_members,
    extract_sdist,
    format_hook_script,
    make_release_wheel,
)
from tests.wheels import read_wheel
from tests.wine import to_windows_path


def assert_build_fails(root, message, setup=""):
    process = call_hook(root, "build_wheel", output_directory := root.parent / "built", setup)
    assert process.returncode == 1 and message in process.stderr, process.stderr
    assert list(output_directory.iterdir()) == []


def test_the_built_wheel_has_the_original_members_uncompressed(sdist_root, release_wheels, tmp_path):
    python = os.environ.get("MULTIDIFF_OLDEST_PYTHON", sys.executable)
    name = call_hook(sdist_root, "build_wheel", tmp_path / "built", python=python).stdout.strip()
    assert [path.name for path in (tmp_path / "built").iterdir()] == [name]
    assert describe_members(tmp_path / "built" / name) == describe_members(release_wheels[0].with_name(name))
    with zipfile.ZipFile(tmp_path / "built" / name) as wheel:
        assert {info.compress_type for info in wheel.infolist()} == {zipfile.ZIP_STORED}


def test_metadata_needs_neither_the_archive_nor_the_core(sdist_root, release_wheels, tmp_path):
    for path in [*sdist_root.glob("_multidiff/*.so"), sdist_root / "_multidiff/wheels.mdiff"]:
        path.unlink()
    dist_info = call_hook(sdist_root, "prepare_metadata_for_build_wheel", tmp_path / "metadata").stdout.strip()
    expected = {f"{dist_info}/{name}" for name in ("METADATA", "WHEEL", "entry_points.txt")}
    assert read_tree(tmp_path / "metadata") == {name: read_wheel(release_wheels[0])[name] for name in expected}


def test_no_matching_wheel_is_an_error(tmp_path):
    wheel = make_release_wheel(tmp_path, FUTURE_TAG, {})
    root = extract_sdist(multidiff.sdist(wheel, tmp_path / "upload").path, tmp_path / "source")
    assert_build_fails(root, f"no wheel in it matches {detect_interpreter()}. It has {wheel.name}")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("wheels.mdiff", lambda data: data[:2000] + bytes(len(data) - 4000) + data[-2000:], "the archive is damaged"),
        ("wheels.mdiff", lambda data: data[: len(data) // 2], "the archive is damaged"),
        ("manifest.json", lambda data: data[:99], "manifest.json: is damaged"),
        ("libmultidiff-x86_64.so", lambda data: b"", "cannot load libmultidiff-x86_64.so"),
    ],
)
def test_damage_is_an_error(sdist_root, name, damage, message):
    path = sdist_root / "_multidiff" / name
    path.write_bytes(damage(path.read_bytes()))
    assert_build_fails(sdist_root, message)


def test_a_full_disk_is_an_error(sdist_root):
    """The headers are smaller than 4000 bytes, so the disk becomes full while members are decoded."""
    setup = (
        "import os; write, full = os.pwrite, os.open('/dev/full', os.O_WRONLY)\n"
        "os.pwrite = lambda file, data, offset: write(full if len(data) > 4000 else file, data, offset)"
    )
    assert_build_fails(sdist_root, ".whl: No space left on device. The wheel needs 0.", setup)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("sys.version_info = (3, 9, 0)", "needs Python 3.10 or later"),
        ("import platform; platform.libc_ver = lambda: ('musl', '1.2')", "can be installed only by CPython"),
    ],
)
def test_an_unsupported_interpreter_is_an_error(sdist_root, setup, message):
    assert_build_fails(sdist_root, message, setup)


def test_one_sdist_has_a_core_for_each_machine(wine, tmp_path):
    wheels = [make_release_wheel(tmp_path, tag) for tag in ("py3-none-any", "cp311-cp311-win_amd64")]
    summary = multidiff.sdist(wheels, tmp_path / "upload")
    assert summary.machines == ("x86_64", "aarch64", "win_amd64")
    root = extract_sdist(summary.path, tmp_path / "source")
    # This is the ELF header's e_machine.
    assert (root / "_multidiff/libmultidiff-aarch64.so").read_bytes()[18] == 183
    (tmp_path / "built").mkdir()
    script = format_hook_script("build_wheel", to_windows_path(tmp_path / "built"))
    process = wine.python("-S", "-c", script, cwd=root, PYTHONPATH=None)
    assert process.stdout.strip() == wheels[1].name, process.stderr
    assert describe_members(tmp_path / "built" / wheels[1].name) == describe_members(wheels[1])


def test_the_supported_tags_are_those_of_packaging():
    """Releases of `packaging` disagree on the rank of a plain `linux` tag, which no index accepts."""
    actual, expected = list(iter_supported_tags(detect_interpreter())), list(map(str, tags.sys_tags()))
    assert set(actual) == set(expected)
    assert [tag for tag in actual if "-linux" not in tag] == [tag for tag in expected if "-linux" not in tag]


@pytest.mark.parametrize(
    ("interpreter", "expected"),
    [
        (Interpreter("cpython", 13, "", "linux_x86_64", 39), "10b-cp313-cp313-manylinux_2_28_x86_64"),
        (Interpreter("cpython", 13, "d", "linux_x86_64", 39), "10b-cp313-cp313-manylinux_2_28_x86_64"),
        (Interpreter("cpython", 13, "t", "linux_x86_64", 39), "cp313-cp313t-manylinux_2_28_x86_64"),
        (Interpreter("cpython", 13, "", "linux_x86_64", 27), "cp39-abi3-manylinux2014_x86_64"),
        (Interpreter("cpython", 14, "t", "linux_x86_64", 39), "py2.py3-none-any"),
        (Interpreter("cpython", 10, "", "linux_aarch64", 17), "py3-none-manylinux2014_aarch64"),
        (Interpreter("cpython", 13, "", "linux_x86_64", None), "py2.py3-none-any"),
        (Interpreter("cpython", 12, "", "win_amd64", None), "cp312-cp312-win_amd64"),
    ],
)
def test_the_most_specific_wheel_is_selected(interpreter, expected):
    suffixes = [f"{build}cp313-cp313-manylinux_2_28_x86_64" for build in ("", "9-", "10b-")]
    suffixes += ["cp313-cp313t-manylinux_2_28_x86_64", "cp39-abi3-manylinux2014_x86_64", "py2.py3-none-any"]
    suffixes += ["py3-none-manylinux2014_aarch64", "cp312-cp312-win_amd64"]
    assert select_wheel([f"demo-1.0-{suffix}.whl" for suffix in suffixes], interpreter) == f"demo-1.0-{expected}.whl"


def test_a_wheel_beyond_4_gib_has_zip64_headers(tmp_path):
    """The file is sparse, and only its small members are read."""
    sizes = {"first": 0, "large": 5 << 30, "last": 0}
    members = [ZipMember(name, size, *[0] * 11, "").normalize(level=0) for name, size in sizes.items()]
    with (tmp_path / "large.whl").open("wb") as file:
        for position, part in build_skeleton(members, list(sizes.values())).parts:
            os.pwrite(file.fileno(), part, position)
    with zipfile.ZipFile(tmp_path / "large.whl") as wheel:
        assert {info.filename: info.file_size for info in wheel.infolist()} == sizes
        assert wheel.read("last") == b"" and wheel.open("large").read(3) == bytes(3)
