"""`thin --remove-files`: which files it removes, and what stays consistent with that."""

import os

import pytest

import multidiff
from tests.builders import read_cubin, read_hsaco, read_tree, replace_elf_flags, write_tree
from tests.hosts import FATBIN
from tests.wheels import WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel

KEPT = {"k/a.cubin": read_cubin(80), "k/a.hsaco": read_hsaco("gfx90a"), "k/index.txt": b"b.cubin"}
REMOVED = {"k/b.cubin": read_cubin(90), "k/no-suffix": read_cubin(120), "k/b.hsaco": read_hsaco("gfx906")}
ARCH = "8.6,gfx90a"


def thin_with_removal(source, output=None):
    return multidiff.thin(source, output, arch=ARCH, in_place=not output, remove_files=True, allow_missing=True)


def test_a_wheel_loses_the_files_that_thin_announced(cli, tmp_path):
    wheel = make_wheel(tmp_path / WHEEL_NAME, KEPT | REMOVED)
    assert "; --remove-files would save" in cli("thin", wheel, "--arch", ARCH, "-C", "kept").stderr
    assert read_wheel(tmp_path / "kept" / WHEEL_NAME) == read_wheel(wheel)
    assert ", 3 removed, " in cli("thin", wheel, "--arch", ARCH, "-C", "thin", "--remove-files").stderr
    thin = tmp_path / "thin" / WHEEL_NAME
    assert read_wheel(thin).keys() == add_wheel_metadata(KEPT).keys()
    assert_record_is_valid(read_wheel(thin))
    announced_size = sum(
        outcome.removable_size for outcome in multidiff.thin(wheel, tmp_path / "copy.whl", arch=ARCH).libraries
    )
    # The headers and RECORD rows of the removed files are saved too.
    assert 0 < wheel.stat().st_size - thin.stat().st_size - announced_size < 200 * len(REMOVED)
    assert "thin --remove-files" in cli("inspect", wheel).stdout.decode()


@pytest.mark.parametrize("in_place", [False, True])
def test_links_are_removed_with_their_file(tmp_path, in_place):
    site = write_tree(tmp_path / "site", add_wheel_metadata(KEPT | REMOVED))
    (site / "hard").hardlink_to(site / "k/b.cubin")
    for name, target in {
        "directory": "k",
        "first": "directory/b.cubin",
        "second": "first",
        "kept": "k/a.cubin",
    }.items():
        (site / name).symlink_to(target)
    result = thin_with_removal(site, None if in_place else tmp_path / "thin")
    assert sorted(os.listdir(result.path)) == ["demo-1.0.dist-info", "directory", "k", "kept"]
    assert {outcome.name for outcome in result.libraries if outcome.is_removed} == {"hard", *REMOVED}
    multidiff.verify(result.path, against=None if in_place else site, arch=None if in_place else ARCH)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (read_cubin(90) + read_cubin(80), "other data follows"),
        (read_cubin(90)[:-100], "it is damaged"),
        (replace_elf_flags(read_hsaco("gfx906").replace(b"gfx906", b"future"), 0xFE), "its target gfx0xfe is unknown"),
    ],
    ids=["concatenated", "truncated", "unknown"],
)
def test_a_doubtful_file_is_kept(tmp_path, contents, cause):
    (outcome,) = thin_with_removal(write_tree(tmp_path, {"k": contents})).libraries
    assert cause in outcome.reason and not outcome.removable_size and read_tree(tmp_path) == {"k": contents}


def test_a_file_is_kept_if_it_is_an_input_or_another_input_links_to_it(tmp_path):
    write_tree(tmp_path, {"single": read_cubin(90), "a/k": read_cubin(90), "b/text": b""})
    (tmp_path / "b/link").symlink_to("../a/k")
    files = read_tree(tmp_path)
    results = thin_with_removal([tmp_path / name for name in ("single", "a", "b")])
    assert read_tree(tmp_path) == files
    assert ["an input itself" in outcome.reason for result in results for outcome in result.libraries] == [True, True]


def test_nothing_is_removed_for_a_gpu_that_has_no_code(tmp_path):
    with pytest.raises(multidiff.SelectionError, match=r"no code for 7.0"):
        multidiff.thin(write_tree(tmp_path, REMOVED), arch="7.0", in_place=True, remove_files=True)
    assert read_tree(tmp_path) == REMOVED


def test_verify_accepts_only_the_removals_that_thin_makes(tmp_path):
    original = write_tree(tmp_path / "original", KEPT | REMOVED | {"k/c.fatbin": FATBIN})
    thin = thin_with_removal(original, tmp_path / "thin").path
    multidiff.verify(thin, against=original, arch=ARCH)
    for arch in (None, f"{ARCH},9.0"):
        with pytest.raises(multidiff.VerificationError, match=r"b.cubin: it is missing"):
            multidiff.verify(thin, against=original, arch=arch)
    (thin / "k/c.fatbin").unlink()
    with pytest.raises(multidiff.VerificationError, match=r"c.fatbin: it is missing"):
        multidiff.verify(thin, against=original, arch=ARCH)
