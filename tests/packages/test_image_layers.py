"""The files in an image's layers. The reference is the same command on the file system that umoci unpacks."""

import posixpath
import random

import pytest

import multidiff
from tests.builders import build_fatbin, build_fatbin_entry, read_cubin, read_tree
from tests.container_images import (
    DIRECTORY,
    HardLink,
    LayoutBuilder,
    Symlink,
    assert_layout_is_valid,
    read_file_system,
    read_layer_digests,
    unpack_image,
    write_image,
)
from tests.hosts import BUNDLE, FATBIN, select_code
from tests.wheels import RECORD, add_wheel_metadata, assert_record_is_valid

OTHER_FATBIN = build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm)) for sm in (80, 90)))
THIN_FATBIN = build_fatbin(build_fatbin_entry(90, read_cubin(90)))
KEPT_CUBIN, REMOVED_CUBIN = read_cubin(90), read_cubin(80)
THIN_OPTIONS = {"arch": "9.0", "remove_files": True, "allow_missing": True}
LIBRARY_UNITS = {"demo/a/first.so": [FATBIN] * 2 + [BUNDLE], "demo/b/second.so": [FATBIN] * 4 + [BUNDLE]}
DISTRIBUTION = add_wheel_metadata({"demo/k.fatbin": FATBIN, "demo/k.cubin": REMOVED_CUBIN})


def select_entries(entries, *names, prefix=""):
    return {prefix + name: entries[name] for name in names or entries}


STACKS = {
    "whiteout": [{"a": FATBIN, "b": FATBIN}, {".wh.a": b""}],
    "opaque-after-its-files": [{"d/a": FATBIN}, {"d": DIRECTORY, "d/b": OTHER_FATBIN, "d/.wh..wh..opq": b""}],
    "replaced-by-text": [{"a": FATBIN}, {"a": b"text"}],
    "replaced-by-other-code": [{"a": FATBIN}, {"./a": OTHER_FATBIN}],
    "directory-replaced-by-file": [{"d/a": REMOVED_CUBIN}, {"d": FATBIN}],
    "hard-links": [{"a": FATBIN, "b": HardLink("a")}, {"c": HardLink("./b")}, {".wh.a": b"", "b": b"text"}],
    "removal-over-text": [{"a": b"must stay hidden"}, {"a": REMOVED_CUBIN, "b": KEPT_CUBIN}],
    "removal-over-directory": [{"a/b": b"must stay hidden"}, {"a": REMOVED_CUBIN}],
    "removal-with-links": [
        {"d/a": REMOVED_CUBIN, "b": b"must stay hidden", "e": Symlink("d")},
        {"b": HardLink("d/a"), "c": Symlink("e/a"), "f": Symlink("c")},
    ],
    "link-outlives-removed-file": [{"a": REMOVED_CUBIN, "b": Symlink("a")}, {"a": KEPT_CUBIN}],
    "record-above": [select_entries(DISTRIBUTION, *DISTRIBUTION.keys() - {RECORD}), {RECORD: DISTRIBUTION[RECORD]}],
    "record-below": [{RECORD: DISTRIBUTION[RECORD]}, select_entries(DISTRIBUTION, *DISTRIBUTION.keys() - {RECORD})],
    "owner-changed": [DISTRIBUTION, select_entries(DISTRIBUTION, "demo/k.fatbin", "demo/k.cubin")],
    "written-through-symlink": [
        {"usr/lib": DIRECTORY, "lib": Symlink("usr/lib"), f"usr/lib/{RECORD}": DISTRIBUTION[RECORD]},
        select_entries(DISTRIBUTION, *DISTRIBUTION.keys() - {RECORD}, prefix="lib/"),
    ],
    "symlink-replaced-by-opaque-directory": [
        {"d/a": FATBIN, "e": Symlink("d")},
        {"e": DIRECTORY, "e/.wh..wh..opq": b""},
    ],
}


def assert_thinned_like_its_file_system(tool, directory, layers):
    image = write_image(directory / "image", layers)
    result = multidiff.thin(image, directory / "thin", **THIN_OPTIONS)
    expected = multidiff.thin(unpack_image(tool, image), in_place=True, **THIN_OPTIONS).path
    assert read_file_system(unpack_image(tool, result.path)) == read_file_system(expected)
    assert_layout_is_valid(result.path)
    multidiff.verify(result.path, against=image, arch="9.0")
    return result


@pytest.mark.parametrize("name", STACKS)
def test_thinning_an_image_equals_thinning_its_file_system(tool, tmp_path, name):
    result = assert_thinned_like_its_file_system(tool, tmp_path, STACKS[name])
    assert result.size < result.original_size


def generate_layers(rng):
    """Return a valid stack over a few names, so that most entries replace, delete or link to earlier ones."""
    layers, regular_paths = [], set()
    for _ in range(rng.randint(2, 4)):
        layer = {}
        for directory in ("d", "e"):
            layer[directory] = DIRECTORY
            if rng.random() < 0.15:
                layer[f"{directory}/.wh..wh..opq"] = b""
                regular_paths = {path for path in regular_paths if posixpath.dirname(path) != directory}
        paths = [f"{directory}/{name}" for directory in "de" for name in "abc"]
        for path in rng.sample(paths, 4):
            regular_paths.discard(path)
            links = [HardLink(target) for target in sorted(regular_paths)[:2]]
            contents = [FATBIN, OTHER_FATBIN, KEPT_CUBIN, REMOVED_CUBIN, REMOVED_CUBIN, b"text"]
            value = rng.choice([*contents, *links, Symlink(f"../{rng.choice(paths)}"), "whiteout"])
            layer |= {path.replace("/", "/.wh."): b""} if value == "whiteout" else {path: value}
            if isinstance(value, bytes | HardLink):
                regular_paths.add(path)
        layers.append(layer)
    return layers


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(tool, tmp_path, seed):
    assert_thinned_like_its_file_system(tool, tmp_path, generate_layers(random.Random(seed)))


def test_an_absolute_link_is_resolved_within_the_image(tool, tmp_path):
    kept = {"d": DIRECTORY, "e": Symlink("/d")}
    layers = [kept | {"d/a": REMOVED_CUBIN, "b": Symlink("/d/a"), "c": Symlink("../../d/a")}]
    result = multidiff.thin(write_image(tmp_path / "image", layers), in_place=True, **THIN_OPTIONS)
    assert read_file_system(unpack_image(tool, result.path)) == kept


def test_hidden_files_shrink_and_other_layers_keep_their_digests(tmp_path):
    image = write_image(tmp_path / "image", [{"text": b"base"}, {"a": FATBIN}, {".wh.a": b""}, {"b": THIN_FATBIN}])
    result = multidiff.thin(image, tmp_path / "thin", arch="9.0")
    assert [outcome.name for outcome in result.libraries if not outcome.reason] == ["[hidden by layer 3]/a"]
    is_kept = [old == new for old, new in zip(read_layer_digests(image), read_layer_digests(result.path), strict=True)]
    assert is_kept == [True, False, True, True]


def test_hostile_names_and_links_stay_inside_the_output(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    names = ["../../../outside/a", f"{outside}/b", "link/c", "C:\\d", "\x1b[2J\udcff"]
    image = write_image(tmp_path / "image", [{"link": Symlink(str(outside))}, dict.fromkeys(names, FATBIN)])
    result = multidiff.thin(image, tmp_path / "thin", arch="9.0")
    assert sum(not outcome.reason for outcome in result.libraries) == len(names)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image", "outside", "thin"] and not read_tree(outside)
    assert_layout_is_valid(result.path)


@pytest.fixture(scope="module")
def site_files(hosts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("libraries")
    return add_wheel_metadata(
        {name: hosts.build(directory / name, units).read_bytes() for name, units in LIBRARY_UNITS.items()}
    )


def assert_libraries_load(hosts, root):
    assert_record_is_valid(read_tree(root))
    for name, units in LIBRARY_UNITS.items():
        assert hosts.get_registered_code(root / name, MULTIDIFF_ARCH="9.0,gfx90a") == select_code("sm_90 gfx90a", units)


@pytest.mark.parametrize(
    "top_layer", [{"demo/.wh.multidiff.libs": b""}, {"demo/multidiff.libs/.wh..wh..opq": b""}, {"demo": DIRECTORY}]
)
def test_a_store_is_visible_to_libraries_in_several_layers(tool, hosts, site_files, tmp_path, top_layer):
    first, _ = LIBRARY_UNITS
    layers = [
        {"demo/multidiff.libs/old": b""} if "demo" not in top_layer else {"demo": DIRECTORY},
        select_entries(site_files, first),
        select_entries(site_files, *site_files.keys() - {first}),
        top_layer,
    ]
    image = write_image(tmp_path / "image", layers)
    packed = multidiff.pack(image, tmp_path / "packed", effort="fast")
    assert len(packed.added) == 1 and all(outcome.store for outcome in packed.libraries)
    assert_libraries_load(hosts, unpack_image(tool, packed.path))
    multidiff.verify(packed.path, against=image)
    unpacked = multidiff.unpack(packed.path, tmp_path / "unpacked")
    assert unpacked.removed == packed.added and read_tree(unpack_image(tool, unpacked.path)) == site_files


def test_images_that_share_a_layer_still_share_it(tool, hosts, site_files, tmp_path):
    builder = LayoutBuilder()
    # The second image repeats the libraries, as `chown -R` does, and the third deletes them.
    upper_layers = {"base": [], "chown": [select_entries(site_files, *LIBRARY_UNITS)], "empty": [{".wh..wh..opq": b""}]}
    images = {tag: builder.add_image([site_files, *layers]) for tag, layers in upper_layers.items()}
    layout = builder.write_layout(tmp_path / "layout", images)
    packed = multidiff.pack(layout, tmp_path / "packed", effort="fast").path
    assert len({read_layer_digests(packed, index)[0] for index in range(len(images))}) == 1
    assert_layout_is_valid(packed)
    for tag in ("base", "chown"):
        assert_libraries_load(hosts, unpack_image(tool, packed, tag))
    assert read_tree(unpack_image(tool, packed, "empty")) == {}
    multidiff.verify(packed, against=layout)


def test_a_hidden_library_finds_its_store_in_another_layer(tool, site_files, tmp_path):
    packed = multidiff.pack(write_image(tmp_path / "image", [site_files]), in_place=True, effort="fast")
    files, (first, _) = read_tree(unpack_image(tool, packed.path)), LIBRARY_UNITS
    layers = [select_entries(files, *files.keys() - set(packed.added)), select_entries(files, *packed.added)]
    image = write_image(tmp_path / "patched", [*layers, {first: site_files[first]}])
    result = multidiff.unpack(image, in_place=True)
    assert result.removed == packed.added and f"[hidden by layer 3]/{first}" in [
        outcome.name for outcome in result.libraries if not outcome.reason
    ]
    assert select_entries(read_tree(unpack_image(tool, image)), *LIBRARY_UNITS).items() <= site_files.items()
