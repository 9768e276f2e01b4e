"""`verify` on libraries, wheels and directories, with and without an original."""

import shutil

import pytest

import multidiff
from multidiff.runtime.formats import elf
from tests.builders import ROOT, read_tree, write_tree
from tests.hosts import BUNDLE, FATBIN
from tests.rewritten import pack_beside
from tests.wheels import WHEEL_NAME, make_wheel, read_wheel

UNITS = [FATBIN] * 4 + [BUNDLE] * 2


def flip_byte(path, section_name, relative_offset):
    data = bytearray(path.read_bytes())
    section = elf.parse(memoryview(bytes(data))).find_sections(section_name)[0]
    data[section.offset + int(section.size * relative_offset)] ^= 1
    path.write_bytes(data)


def get_failures(source, **options):
    with pytest.raises(multidiff.VerificationError) as error:
        multidiff.verify(source, **options)
    return error.value.failures


@pytest.fixture(scope="module")
def original(hosts, tmp_path_factory):
    return hosts.build(tmp_path_factory.mktemp("original") / "libhost.so", UNITS)


@pytest.fixture(scope="module")
def packed_library(original):
    return pack_beside(original)


@pytest.fixture(scope="module")
def wheels(original, tmp_path_factory):
    """An original wheel, and its packed version with a store."""
    directory = tmp_path_factory.mktemp("wheels")
    files = {**dict.fromkeys(["demo/a.so", "demo/b.so", "demo/c.so"], original.read_bytes()), "demo/data.txt": b"text"}
    (directory / "wheelhouse").mkdir()
    wheel = make_wheel(directory / "wheelhouse" / WHEEL_NAME, files)
    result = multidiff.pack(wheel, directory=directory / "dist", effort="fast")
    assert result.added
    return wheel, result.path


@pytest.fixture
def sites(wheels, tmp_path):
    return [write_tree(tmp_path / name, read_wheel(path)) for name, path in zip(("plain", "site"), wheels, strict=True)]


def test_every_kind_of_input_passes(cli, packed_library, wheels, sites):
    inputs = [ROOT / "tests/golden/plain.mdiff", packed_library, wheels[1], sites[1], wheels[1].parent]
    assert cli("verify", *inputs).stderr.count(": OK\n") == len(inputs)
    assert [len(result.libraries) for result in multidiff.verify(inputs)] == [0, 1, 3, 3, 3]


def test_an_original_is_found_by_its_path_or_in_a_directory(cli, wheels, sites):
    (wheel, packed_wheel), (plain, site) = wheels, sites
    assert "OK; equal to the original" in cli("verify", packed_wheel, "--against", wheel.parent).stderr
    for source, against in [(packed_wheel.parent, wheel.parent), (site, plain), (plain, site), (packed_wheel, wheel)]:
        assert len(multidiff.verify(source, against=against).libraries) == 3
    assert "must be a directory" in cli("verify", site, plain, "--against", wheel, status=1).stderr


@pytest.mark.parametrize(
    ("section_name", "relative_offset"),
    [(".text", 0.5), (".multidiff", 0.5), (".multidiff.plan", 0.02), (".multidiff.text", 0.5), (".multidiff.undo", 0)],
)
def test_damage_to_any_part_of_a_packed_library_fails(packed_library, tmp_path, section_name, relative_offset):
    path = tmp_path / "damaged.so"
    shutil.copy(packed_library, path)
    flip_byte(path, section_name, relative_offset)
    (failure,) = get_failures(path)
    assert failure.startswith(str(path))


@pytest.mark.parametrize("source", ["packed_library", "original"])
@pytest.mark.parametrize(
    ("section_name", "message"),
    [(".text", "differs"), (".dynstr", "differ"), (".nv_fatbin", "device code differs from the original's for sm_")],
)
def test_a_difference_from_the_original_fails(request, original, tmp_path, source, section_name, message):
    other = tmp_path / "other.so"
    shutil.copy(original, other)
    flip_byte(other, section_name, 0.4)
    (failure,) = get_failures(request.getfixturevalue(source), against=other)
    assert message in failure


def test_every_differing_file_is_reported(cli, sites):
    plain, site = sites
    (site / "demo/data.txt").write_bytes(b"test")
    (site / "demo/extra.py").touch()
    (site / "demo/b.so").unlink()
    (site / "demo/c.so").chmod(0o755)
    messages = cli("verify", site, "--against", plain, status=1).stderr
    for expected in [
        "data.txt: its contents differ",
        "extra.py: the original has no",
        "b.so: it is missing",
        "c.so: its mode",
    ]:
        assert expected in messages
    assert any("data.txt" in failure and "RECORD" in failure for failure in get_failures(site))


def test_a_missing_store_or_a_truncated_library_fails(packed_library, wheels, tmp_path):
    files = {name: data for name, data in read_wheel(wheels[1]).items() if name.endswith(".so") and ".libs" not in name}
    failures = get_failures(make_wheel(tmp_path / WHEEL_NAME, files))
    assert len(failures) == 3 and "demo/a.so: its GPU code is in libmultidiff-" in failures[0]
    directory = write_tree(tmp_path / "lib", {"a.so": packed_library.read_bytes()[:-3000]})
    assert "a.so: it is truncated" in get_failures(directory)[0]
    assert "not a multidiff archive" in get_failures(directory / "a.so")[0]


@pytest.mark.parametrize("command", ["pack", "thin"])
def test_a_thinned_library_equals_its_original_only_with_arch(original, tmp_path, command):
    path = getattr(multidiff, command)(original, tmp_path / "out.so", arch="8.0,9.0,gfx90a").path
    assert "lacks the original's code for gfx1100, gfx906, gfx942, sm_120" in get_failures(path, against=original)[0]
    assert multidiff.verify(path, against=original, arch="8.0,9.0,gfx90a").libraries[0].is_packed == (command == "pack")


def test_an_edited_library_fails_with_a_verdict_on_its_device_code(tool, original, packed_library, tmp_path):
    path = shutil.copy(packed_library, tmp_path)
    tool("strip", path)
    expected = read_tree(tmp_path)
    assert "Its device code is intact" in get_failures(path, against=original)[0]
    assert read_tree(tmp_path) == expected
