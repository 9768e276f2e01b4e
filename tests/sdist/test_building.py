"""`sdist`: its inputs, its metadata and its report."""

import shutil
import tarfile
import zipfile

import pytest
from packaging.metadata import Metadata

import multidiff
from multidiff.cli import sdist as sdist_command
from multidiff.cli.main import main
from tests.builders import FIXTURES
from tests.packages.samples import CONTAINERS
from tests.sdist.releases import (
    FUTURE_TAG,
    METADATA,
    NATIVE_TAG,
    call_hook,
    describe_members,
    extract_sdist,
    make_release_wheel,
)
from tests.wheels import read_wheel


def read_pkg_info(wheels, tmp_path):
    root = extract_sdist(multidiff.sdist(wheels, tmp_path / "upload").path, tmp_path / "source")
    metadata = Metadata.from_email((root / "PKG-INFO").read_bytes())
    assert all((root / name).read_bytes() == b"the licence" for name in metadata.license_files or ())
    return metadata


def test_the_sdist_follows_the_rules_of_pypi(release_sdist):
    assert release_sdist.name == "demo_kernels-1.0.tar.gz" and not zipfile.is_zipfile(release_sdist)
    with tarfile.open(release_sdist) as tar:
        members = tar.getmembers()
        metadata = Metadata.from_email(tar.extractfile("demo_kernels-1.0/PKG-INFO").read())
        assert tar.extractfile("demo_kernels-1.0/legal/LICENSE").read() == b"the licence"
    assert all(member.isreg() and member.name.startswith("demo_kernels-1.0/") for member in members)
    assert sum(member.size for member in members) < 50 * release_sdist.stat().st_size
    assert (metadata.name, metadata.summary, metadata.dynamic) == ("Demo.Kernels", "Noyaux de démonstration", None)
    assert metadata.description == "# Demo\n"


def test_the_same_wheels_give_the_same_sdist(release_sdist, release_wheels, tmp_path):
    path = multidiff.sdist([release_wheels[1], release_wheels[0].parent], tmp_path, threads=1).path
    assert path.read_bytes() == release_sdist.read_bytes()
    with pytest.raises(multidiff.OutputError, match="exists already"):
        multidiff.sdist(release_wheels, tmp_path)


def test_only_fields_that_differ_are_dynamic(tmp_path):
    fields = "Requires-Python: >=3.10\nClassifier: A\nClassifier: B\nRequires-Dist: numpy\n"
    other_fields = "Classifier: B\nClassifier: A\nRequires-Python: >=3.10\nRequires-Dist: numpy>=2\nAuthor: C\n"
    wheels = [
        make_release_wheel(tmp_path, NATIVE_TAG, {}, fields),
        make_release_wheel(
            tmp_path, FUTURE_TAG, {}, other_fields.replace("\n", "\r\n"), METADATA.replace("\n", "\r\n")
        ),
    ]
    metadata = read_pkg_info(wheels, tmp_path)
    assert (metadata.dynamic, metadata.requires_dist) == (["author", "requires-dist"], None)
    assert (metadata.classifiers, metadata.requires_python) == (["A", "B"], ">=3.10")


@pytest.mark.parametrize(
    ("fields", "version", "license_files", "dynamic"),
    [
        ("", "2.2", None, None),
        ("License-File: legal/LICENSE\n", "2.4", ["legal/LICENSE"], None),
        ("License-File: MISSING\n", "2.4", None, ["license-file"]),
    ],
)
def test_old_metadata_is_upgraded(tmp_path, fields, version, license_files, dynamic):
    template = "Metadata-Version: 2.1\nName: Demo-Kernels\nVersion: 1.0-RC1\nRequires-Dist: numpy\n{}"
    metadata = read_pkg_info(
        make_release_wheel(tmp_path, NATIVE_TAG, {}, fields, template, "Demo.Kernels-1.0RC1"), tmp_path
    )
    assert (tmp_path / "upload/demo_kernels-1.0rc1.tar.gz").exists()
    assert (metadata.metadata_version, metadata.license_files, metadata.dynamic) == (version, license_files, dynamic)
    assert list(map(str, metadata.requires_dist)) == ["numpy"]


def test_invalid_inputs_are_refused(release_wheels, tmp_path):
    def make_other(name, version, stem=None, **options):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        return make_release_wheel(tmp_path, metadata=metadata, stem=stem or f"{name}-{version}", **options)

    wheel, data = release_wheels[0], release_wheels[0].read_bytes()
    (damaged := tmp_path / wheel.name).write_bytes(data[:5000] + bytes(9) + data[5009:])
    (tmp_path / "empty").mkdir()
    cases = {
        "is demo-kernels 1.0 and .* is other 1.0": [wheel, make_other("other", "1.0")],
        "is demo-kernels 1.0 and .* is demo-kernels 1.1": [wheel, make_other("demo_kernels", "1.1")],
        "its METADATA is for other 2, unlike its name": make_other("other", "2", "renamed-2"),
        "two wheels have the same name": [wheel, damaged],
        "is not a valid wheel": damaged,
        "the name ../escape is not safe": make_other("unsafe", "1", files={"../escape": b""}),
        "no wheel is for those": make_other("mac", "1", tag="py3-none-macosx_11_0_arm64"),
        "is not named like a wheel": shutil.copy(wheel, tmp_path / "demo.zip"),
        "is a directory without wheels": tmp_path / "empty",
        "No such file": tmp_path / "missing-1-py3-none-any.whl",
    }
    for message, inputs in cases.items():
        with pytest.raises(multidiff.InputError, match=message):
            multidiff.sdist(inputs, tmp_path / "upload")
    assert list(tmp_path.glob("upload/*")) == []


def test_the_report_has_the_cost_and_the_advice(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sdist_command, "_MIN_REPORTED_CPU_SECONDS", 1e-9)
    slow_code = {"demo/size.fatbin": (FIXTURES / "containers/size.fatbin").read_bytes()}
    uninstallable = ["cp39-cp39-manylinux1_x86_64", "cp311-cp311-musllinux_1_2_x86_64", "py3-none-macosx_11_0_x86_64"]
    wheels = [make_release_wheel(tmp_path / "in", tag, {}) for tag in uninstallable]
    for files, has_advice in (({}, False), (slow_code, True)):
        native_wheel = make_release_wheel(tmp_path / "in", NATIVE_TAG, files)
        assert main(["sdist", str(tmp_path / "in"), "-C", str(tmp_path / "upload"), "-f"]) == 0
        report = capsys.readouterr().err
        assert "4 wheels" in report and "expected install cost" in report and "on Linux x86-64;" in report
        assert ("pack the wheels first" in report) == has_advice
        assert [wheel for wheel in [native_wheel, *wheels] if f"{wheel.name}: cannot be installed" in report] == wheels


def test_a_packed_wheel_passes_through(hosts, tmp_path):
    library = hosts.build(tmp_path / "libhost.so", CONTAINERS)
    wheel = make_release_wheel(tmp_path / "in", NATIVE_TAG, {"demo/libhost.so": library.read_bytes()})
    packed = multidiff.pack(wheel, directory=tmp_path / "packed").path
    assert read_wheel(packed) != read_wheel(wheel)
    summary = multidiff.sdist(packed, tmp_path / "upload")
    assert summary.wheels[0].is_exact
    call_hook(extract_sdist(summary.path, tmp_path / "source"), "build_wheel", tmp_path / "built")
    assert describe_members(tmp_path / "built" / wheel.name) == describe_members(packed)
