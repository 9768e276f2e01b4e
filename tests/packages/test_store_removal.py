"""A store is removed once no library needs it, and never before."""

import shutil
from pathlib import Path

import pytest

import multidiff
from tests.builders import read_tree, write_tree
from tests.packages.samples import STORE_MEMBER_PATHS as NAMES
from tests.wheels import RECORD, WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel


@pytest.fixture(scope="module")
def packed(store_libraries, tmp_path_factory):
    site = write_tree(tmp_path_factory.mktemp("packed"), add_wheel_metadata(store_libraries))
    result = multidiff.pack(site, in_place=True, effort="fast")
    assert len(result.added) == 1 and all(outcome.store for outcome in result.libraries)
    return result


@pytest.fixture
def site(packed, tmp_path):
    return Path(shutil.copytree(packed.path, tmp_path / "site"))


@pytest.fixture
def store(packed, site):
    return site / packed.added[0]


@pytest.mark.parametrize("in_place", [False, True])
def test_unpack_restores_a_directory_exactly(store_libraries, packed, site, tmp_path, in_place):
    result = multidiff.unpack(site, None if in_place else tmp_path / "out", in_place=in_place)
    assert read_tree(result.path) == add_wheel_metadata(store_libraries) and not any(
        result.path.rglob("multidiff.libs")
    )
    assert result.removed == packed.added
    assert result.size == pytest.approx(sum(map(len, add_wheel_metadata(store_libraries).values())), abs=200)


def test_unpack_restores_a_wheel_exactly(store_libraries, tmp_path):
    wheel = make_wheel(tmp_path / WHEEL_NAME, store_libraries)
    added = multidiff.pack(wheel, in_place=True, effort="fast").added
    assert added and multidiff.unpack(wheel, in_place=True).removed == added
    assert list(read_wheel(wheel).items()) == list(add_wheel_metadata(store_libraries).items())


def test_the_store_stays_until_its_last_library_is_rewritten(site, store):
    for name in ("demo/a", "demo/b/third.so"):
        assert store.exists()
        multidiff.thin(site / name, arch="9.0", in_place=True)
        assert_record_is_valid(read_tree(site))
    assert not store.parent.exists()


def test_repacking_rebuilt_libraries_removes_the_old_store_only_after_the_last(store_libraries, site, store):
    rebuilt = {name: data.replace(b"answer", b"ANSWER") for name, data in store_libraries.items()}
    write_tree(site, {name: rebuilt[name] for name in NAMES[:2]})
    assert not multidiff.pack(site, in_place=True, effort="fast").removed and store.exists()
    write_tree(site, rebuilt)
    result = multidiff.pack(site, in_place=True, effort="fast")
    assert [site / name for name in result.added] == list(site.rglob("libmultidiff-*")) != [store]
    assert_record_is_valid(read_tree(site))


def test_a_store_that_is_packed_again_under_the_same_name_stays(store_libraries, packed, site):
    write_tree(site, store_libraries)
    multidiff.pack(site, in_place=True, effort="fast")
    assert read_tree(site) == read_tree(packed.path)


def test_a_renamed_copy_of_a_library_outside_the_inputs_keeps_the_store(site, store):
    (site / "demo/c").mkdir()
    shutil.copy(site / NAMES[0], site / "demo/c/renamed")
    multidiff.unpack([site / "demo/a", site / "demo/b", store.parent], in_place=True)
    assert store.exists()


def test_a_store_that_is_shipped_without_its_libraries_stays(packed, site, store, tmp_path):
    assert (multidiff.unpack(store.parent, tmp_path / "out").path / store.name).exists()
    wheel = make_wheel(tmp_path / WHEEL_NAME, {packed.added[0]: store.read_bytes()})
    for name in NAMES:
        (site / name).unlink()
    assert [result.removed for result in multidiff.unpack([wheel, site], in_place=True)] == [(), ()]
    assert store.exists() and packed.added[0] in read_wheel(wheel)


def test_overwriting_an_earlier_output_removes_its_store(store_libraries, site, store, tmp_path):
    source = write_tree(tmp_path / "source", add_wheel_metadata(store_libraries))
    multidiff.thin(source, site, arch="9.0", force=True)
    assert not store.parent.exists()
    assert_record_is_valid(read_tree(site))


@pytest.mark.parametrize("mode", ["in place", "copy", "wheel"])
def test_a_version_that_renames_every_library_removes_the_old_store(store_libraries, packed, store, tmp_path, mode):
    files = {f"{name}.2": data.replace(b"answer", b"ANSWER") for name, data in store_libraries.items()}
    files = add_wheel_metadata(files | {packed.added[0]: store.read_bytes()})
    if mode == "wheel":
        source = make_wheel(tmp_path / WHEEL_NAME, {name: files[name] for name in files if name.startswith("demo/")})
    else:
        source = write_tree(tmp_path / "new", files)
    output = tmp_path / "out" if mode == "copy" else None
    result = multidiff.pack(source, output, in_place=not output, effort="fast")
    assert result.removed == packed.added != result.added
    assert_record_is_valid(read_wheel(result.path) if mode == "wheel" else read_tree(result.path))


@pytest.mark.parametrize("directory", ["demo/other", "demo/a"])
def test_an_unrelated_library_does_not_supersede_a_store(store_libraries, packed, store, tmp_path, directory):
    """It is either in a directory that had no member, or in another distribution."""
    library, files = {f"{directory}/new.so": store_libraries[NAMES[2]]}, {packed.added[0]: store.read_bytes()}
    site = write_tree(tmp_path / "new", library | add_wheel_metadata(files | (library if "other" in directory else {})))
    result = multidiff.pack(site, in_place=True, effort="fast")
    assert any(not outcome.reason for outcome in result.libraries) and not result.removed


@pytest.mark.parametrize("new_path", ["lib/python3.11/site-packages/other/moved.so", "bin/moved.so"])
def test_a_library_that_moved_within_the_environment_keeps_the_store(packed, tmp_path, new_path):
    environment = write_tree(tmp_path / "env", {"pyvenv.cfg": b"", new_path: b""})
    site = Path(shutil.copytree(packed.path, environment / "lib/python3.11/site-packages", dirs_exist_ok=True))
    (site / NAMES[0]).replace(environment / new_path)
    multidiff.unpack(site / "demo", in_place=True)
    assert (site / packed.added[0]).exists()
    multidiff.unpack(environment, in_place=True)
    assert not (site / packed.added[0]).exists()


def test_a_listed_library_outside_the_installation_keeps_the_store(site, store, tmp_path):
    (site / NAMES[0]).replace(tmp_path / "moved.so")
    (site / RECORD).write_bytes((site / RECORD).read_bytes().replace(NAMES[0].encode(), b"../moved.so"))
    multidiff.unpack(site, in_place=True)
    assert store.exists()
