"""`unpack`, `verify` and `inspect` of an sdist."""

import shutil
import zipfile

import pytest

import multidiff
from multidiff.packages.formats import detect_format
from multidiff.packages.sdist import Sdist
from multidiff.packages.tar_package import TarPackage
from multidiff.sdist_building.tarball import write_tarball
from tests.builders import read_tree
from tests.sdist.releases import CODE_FILES, describe_members, make_release_wheel


def test_unpack_gives_every_wheel_back(release_sdist, release_wheels, cli, tmp_path):
    assert "3 files unpacked" in cli("unpack", release_sdist, "-C", "wheels").stderr
    assert read_tree(tmp_path / "wheels") == read_tree(release_wheels[0].parent)
    for options, message in [
        ({"directory": tmp_path / "wheels"}, "exists already"),
        ({"output": tmp_path / "one.whl"}, "has 3 wheels"),
        ({"in_place": True}, "unpacks to its wheels"),
    ]:
        with pytest.raises(multidiff.OutputError, match=message):
            multidiff.unpack(release_sdist, **options)
    with pytest.raises(multidiff.OutputError, match="would both be written"):
        multidiff.unpack([release_sdist, release_wheels[0]], directory=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_wheel_of_another_compressor_keeps_its_members(release_wheels, tmp_path):
    wheel = tmp_path / release_wheels[0].name
    with zipfile.ZipFile(release_wheels[0]) as source, zipfile.ZipFile(wheel, "w") as output:
        for info in source.infolist():
            output.writestr(info, source.read(info), zipfile.ZIP_BZIP2)
    summary = multidiff.sdist(wheel, tmp_path / "upload")
    assert not summary.wheels[0].is_exact
    other, result = multidiff.unpack([release_wheels[1], summary.path], directory=tmp_path / "out")
    assert other.path.name == release_wheels[1].name and "compressed differently" in result.libraries[0].difference
    assert describe_members(tmp_path / "out" / wheel.name) == describe_members(wheel)
    multidiff.verify(summary.path, against=wheel)


def test_verify_compares_with_the_wheels(release_sdist, release_wheels, tmp_path):
    wheelhouse = shutil.copytree(release_wheels[0].parent, tmp_path / "wheelhouse")
    sdist = shutil.copy(release_sdist, wheelhouse)
    assert multidiff.verify(sdist, against=wheelhouse).failures == ()
    make_release_wheel(wheelhouse, files=CODE_FILES | {"demo/empty é.txt": b"changed"})
    missing = make_release_wheel(wheelhouse, "py3-none-any", {})
    with pytest.raises(multidiff.VerificationError) as error:
        multidiff.verify(sdist, against=wheelhouse)
    assert [failure.removeprefix(f"{sdist}: ") for failure in error.value.failures] == [
        f"{release_wheels[0].name}/demo/empty é.txt: its contents differ from the original's",
        f"{missing.name}: it is missing",
    ]


def test_inspect_sees_the_code_and_gates_the_size(release_sdist, cli):
    size = release_sdist.stat().st_size
    report = cli("inspect", release_sdist, "--max-size", str(size), "--require", "10.0").stdout.decode()
    assert "sm_100" in report and "multidiff encode" not in report
    assert multidiff.inspect(release_sdist, max_size=size - 1).failures


def test_only_an_sdist_of_ours_has_that_format(release_sdist, sdist_root, tmp_path):
    assert detect_format(release_sdist) is Sdist
    assert (
        detect_format(tmp_path / shutil.make_archive(tmp_path / "plain", "gztar", sdist_root / "legal")) is TarPackage
    )
    assert multidiff.pack(release_sdist, directory=tmp_path / "out").path.read_bytes() == release_sdist.read_bytes()


def test_damage_is_reported_and_nothing_is_written(release_sdist, sdist_root, tmp_path):
    archive, manifest = (f"_multidiff/{name}" for name in ("wheels.mdiff", "manifest.json"))
    files = {name: (sdist_root / name).read_bytes() for name in (archive, manifest)}
    middle = len(files[archive]) // 2
    variants = {
        "wheels.mdiff: the archive is damaged": files
        | {archive: files[archive][:middle] + bytes(9) + files[archive][middle + 9 :]},
        "it lacks _multidiff/wheels.mdiff": {manifest: files[manifest]},
        "its manifest does not match": files | {manifest: b'{"wheels": []}'},
        "a field is missing": files | {manifest: b"[]"},
    }
    paths = {message: tmp_path / f"{index}.tar.gz" for index, message in enumerate([*variants, "it is truncated"])}
    for message, contents in variants.items():
        write_tarball(paths[message], "demo-1.0", contents)
    paths["it is truncated"].write_bytes(release_sdist.read_bytes()[:-4])
    for message, path in paths.items():
        with pytest.raises(multidiff.InputError, match=f"{path}: is not a valid sdist: {message}"):
            multidiff.unpack(path, directory=tmp_path / "out")
        with pytest.raises(multidiff.VerificationError, match=message):
            multidiff.verify(path)
    assert not (tmp_path / "out").exists()
