"""`unpack`, and `thin` and `pack --arch` on packed input."""

import hashlib
import json
import shutil

import pytest

import multidiff
from multidiff.runtime.formats import elf
from tests.builders import ROOT, ZSTD, build_fatbin, build_fatbin_entry, read_cubin, read_tree, write_tree
from tests.hosts import ALL_TARGETS, BUNDLE, FATBIN, select_code
from tests.rewritten import pack_beside
from tests.wheels import WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel

UNITS = [FATBIN] * 4 + [BUNDLE] * 2
LIBRARY_NAMES = ["demo/a.so", "demo/inner/b.so", "demo/c.so"]


@pytest.fixture(scope="module")
def original(hosts, tmp_path_factory):
    return hosts.build(tmp_path_factory.mktemp("original") / "libhost.so", UNITS)


@pytest.fixture(scope="module")
def packed_library(original):
    return pack_beside(original)


@pytest.fixture(scope="module")
def files(original):
    return {**dict.fromkeys(LIBRARY_NAMES, original.read_bytes()), "demo/__init__.py": b"pass\n"}


@pytest.fixture(scope="module")
def packed_wheel(files, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    result = multidiff.pack(make_wheel(directory / WHEEL_NAME, files), directory=directory / "dist", effort="fast")
    assert len(result.added) == 1
    return result.path


@pytest.fixture
def site(packed_wheel, tmp_path):
    return write_tree(tmp_path / "site", read_wheel(packed_wheel))


def test_unpack_restores_a_library_and_copies_other_files(cli, original, packed_library, tmp_path):
    messages = cli("unpack", packed_library, original, "-C", "out").stderr
    assert "unpacked" in messages and "it is not packed" in messages
    assert set(read_tree(tmp_path / "out").values()) == {original.read_bytes()}
    assert (tmp_path / "out" / packed_library.name).stat().st_mode == original.stat().st_mode


def test_unpack_restores_a_wheel_with_its_record_and_without_its_store(files, packed_wheel, tmp_path):
    (result,) = multidiff.unpack([packed_wheel], directory=tmp_path)
    assert list(read_wheel(result.path).items()) == list(add_wheel_metadata(files).items())
    assert [(outcome.reason, outcome.difference) for outcome in result.libraries] == [(None, None)] * 3
    assert len(result.removed) == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_unpack_restores_an_installed_package(files, site, tmp_path, in_place):
    result = multidiff.unpack(site, None if in_place else tmp_path / "out", in_place=in_place)
    assert read_tree(result.path) == add_wheel_metadata(files)
    assert not list(result.path.rglob("multidiff.libs"))


def test_unpacking_one_member_keeps_the_store_for_the_others(hosts, original, site):
    multidiff.unpack(site / LIBRARY_NAMES[0], in_place=True)
    assert (site / LIBRARY_NAMES[0]).read_bytes() == original.read_bytes()
    assert hosts.get_registered_code(site / LIBRARY_NAMES[1], MULTIDIFF_ARCH="all") == select_code(ALL_TARGETS, UNITS)
    assert_record_is_valid(read_tree(site))


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_a_missing_or_corrupt_store_is_an_error_and_nothing_changes(cli, site, fault):
    (store,) = site.rglob("libmultidiff-*")
    data = store.read_bytes()
    offset = elf.parse(memoryview(data)).find_sections(".multidiff")[0].offset + 2000
    store.unlink()
    if fault == "corrupt":
        store.write_bytes(data[:offset] + bytes(64) + data[offset + 64 :])
    expected = read_tree(site)
    assert store.name in cli("unpack", site, "--in-place", status=1).stderr
    assert read_tree(site) == expected


def test_an_edited_library_unpacks_with_its_edits(hosts, packed_library, tmp_path):
    for edited in hosts.iter_edited_copies(packed_library):
        result = multidiff.unpack(edited, tmp_path / "out.so", force=True)
        assert "edits" in result.libraries[0].difference
        assert hosts.read_interface(result.path)["dynamic"] == hosts.read_interface(edited)["dynamic"]
        assert hosts.get_registered_code(result.path, MULTIDIFF_ARCH="9.0") == select_code(ALL_TARGETS, UNITS)


def test_stripped_members_unpack_without_their_store(hosts, tool, site):
    tool("strip", *(site / name for name in LIBRARY_NAMES))
    multidiff.unpack(site, in_place=True)
    assert not list(site.rglob("libmultidiff-*"))
    assert hosts.get_registered_code(site / LIBRARY_NAMES[1]) == select_code(ALL_TARGETS, UNITS)


def test_a_repacked_library_unpacks_to_an_equivalent_one(hosts, tmp_path):
    units = [build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm), flags=ZSTD, level=19) for sm in (80, 90)))] * 24
    original = hosts.build(tmp_path / "host.so", units)
    repacked = multidiff.pack(original, tmp_path / "packed.so", repack=True).path
    result = multidiff.unpack(repacked, tmp_path / "unpacked.so")
    assert "compressed differently" in result.libraries[0].difference
    assert hosts.get_registered_code(result.path) == hosts.get_registered_code(original)
    assert multidiff.verify(repacked, against=original).libraries[0].is_packed
    assert not multidiff.verify(result.path, against=original).libraries[0].is_packed


@pytest.mark.parametrize("checksum_path", sorted(ROOT.glob("tests/golden/packed-*.sha256")), ids=lambda path: path.stem)
def test_files_of_earlier_releases_unpack_and_verify(checksum_path, tmp_path):
    path = checksum_path.with_suffix(".dll" if "windows" in checksum_path.name else ".so")
    unpacked = multidiff.unpack(path, directory=tmp_path).path
    assert hashlib.sha256(unpacked.read_bytes()).hexdigest() == checksum_path.read_text().strip()
    assert multidiff.verify(path, against=unpacked).libraries[0].is_packed


def test_a_store_of_an_earlier_release_unpacks(tmp_path):
    directory = shutil.copytree(ROOT / "tests/golden/store-3", tmp_path / "store")
    multidiff.unpack(directory, in_place=True)
    unpacked = read_tree(directory)
    expected = json.loads(unpacked.pop("originals.json"))
    assert {name: hashlib.sha256(data).hexdigest() for name, data in unpacked.items()} == expected


def test_thinning_a_packed_wheel_equals_thinning_its_original(files, packed_wheel, tmp_path):
    expected = multidiff.thin(make_wheel(tmp_path / WHEEL_NAME, files), in_place=True, arch="9.0")
    actual = multidiff.thin(packed_wheel, directory=tmp_path / "thin", arch="9.0")
    assert read_wheel(actual.path) == read_wheel(expected.path)
    assert all(outcome.dropped_size and not outcome.reason for outcome in actual.libraries)


def test_thin_unpacks_a_library_that_has_no_code_to_drop(original, packed_library, tmp_path):
    result = multidiff.thin(packed_library, tmp_path / "thin.so", arch=ALL_TARGETS.split())
    assert result.path.read_bytes() == original.read_bytes() and not result.libraries[0].reason


def test_thin_refuses_a_gpu_that_a_packed_library_lacks(site):
    expected = read_tree(site)
    with pytest.raises(multidiff.SelectionError, match=r"no code for 7\.0"):
        multidiff.thin(site, in_place=True, arch="7.0")
    assert read_tree(site) == expected


def test_pack_with_arch_replaces_the_store_only_if_code_is_dropped(hosts, site):
    unchanged, (old_store,) = read_tree(site), site.rglob("libmultidiff-*")
    multidiff.pack(site, in_place=True, arch=ALL_TARGETS.split(), effort="fast")
    assert read_tree(site) == unchanged
    result = multidiff.pack(site, in_place=True, arch="8.0,9.0,gfx90a", effort="fast")
    assert all(outcome.store for outcome in result.libraries) and not old_store.exists()
    assert hosts.get_registered_code(site / LIBRARY_NAMES[0], MULTIDIFF_ARCH="all") == select_code(
        "sm_80 sm_90 gfx90a", UNITS
    )
    assert_record_is_valid(read_tree(site))
