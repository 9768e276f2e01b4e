"""Rewriting in place: concurrent changes, interruptions, links and installers' metadata."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

import multidiff
from multidiff.packages import publication
from multidiff.packages.formats import open_package
from tests.builders import ROOT, read_tree, write_tree
from tests.hosts import FATBIN, select_code
from tests.packages.samples import (
    ADDED_PATH,
    CONTAINERS,
    LIBRARY_PATH,
    NEW_CONTENTS,
    TWO_FATBINS,
    create_replacer,
    for_each_command,
    replace_and_add_file,
    run_rewrite,
    thin_to_sm80,
)
from tests.wheels import RECORD, WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel

# The added file, two libraries and RECORD.
RENAME_COUNT = 4
KILLED_RUN = """
import os, signal, sys
from multidiff.packages import publication
from tests.packages.samples import replace_and_add_file, run_rewrite

remaining_count, publish = int(sys.argv[2]), publication.publish_file

def publish_or_exit(*arguments):
    global remaining_count
    publish(*arguments)
    remaining_count -= 1
    if not remaining_count:
        os.kill(os.getpid(), signal.SIGKILL)

publication.publish_file = publish_or_exit
run_rewrite(replace_and_add_file, sys.argv[1], in_place=True)
"""


@pytest.fixture
def site(tmp_path):
    return write_tree(tmp_path / "site", add_wheel_metadata(TWO_FATBINS))


def leave_unchanged(batch, settings):
    return [library.make_unchanged_outcome("unchanged") for library in batch.libraries]


@for_each_command
def test_only_changed_files_are_replaced_and_outside_hard_links_stay(cli, hosts, files, tmp_path, command):
    site = write_tree(tmp_path / "site", add_wheel_metadata(files))
    (tmp_path / "cached").hardlink_to(site / LIBRARY_PATH)
    (site / LIBRARY_PATH).chmod(0o555)
    inodes = {name: (site / name).stat().st_ino for name in add_wheel_metadata(files)}
    cli(*command, "site", "--in-place")
    assert [name for name, inode in inodes.items() if (site / name).stat().st_ino != inode] == [LIBRARY_PATH, RECORD]
    assert (tmp_path / "cached").read_bytes() == files[LIBRARY_PATH]
    assert (site / LIBRARY_PATH).stat().st_mode & 0o777 == 0o555
    assert hosts.get_registered_code(site / LIBRARY_PATH, MULTIDIFF_ARCH="8.0") == select_code("sm_80", CONTAINERS)
    assert_record_is_valid(first_result := read_tree(site))
    cli(*command, "site", "--in-place")
    assert read_tree(site) == first_result and sorted(os.listdir(site)) == ["demo", "demo-1.0.dist-info"]


@pytest.mark.parametrize("inputs", ["site/demo", "site/demo/a.so site/demo/b.so link.so", "lib64/demo site/demo/a.so"])
def test_the_record_above_the_inputs_is_updated(site, tmp_path, inputs):
    write_tree(tmp_path, {"link.so": "site/demo/a.so", "lib64": "site"})
    thin_to_sm80([tmp_path / name for name in inputs.split()], in_place=True)
    result = read_tree(site)
    assert result["demo/a.so"] == result["demo/b.so"] != FATBIN and (tmp_path / "link.so").is_symlink()
    assert_record_is_valid(result)


@pytest.mark.parametrize("inputs", ["site/demo", "link", "site data", "."])
def test_the_record_of_a_symlinked_package_directory_is_updated(site, tmp_path, monkeypatch, inputs):
    (site / "demo").rename(tmp_path / "data")
    write_tree(tmp_path, {"site/demo": "../data", "link": "site/demo"})
    working_directory = site / "demo" if inputs == "." else tmp_path
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("PWD", str(working_directory))
    run_rewrite(replace_and_add_file, inputs.split(), in_place=True)
    result = read_tree(shutil.copytree(site, tmp_path / "resolved"))
    assert result["demo/a.so"] == NEW_CONTENTS and ADDED_PATH in result
    assert_record_is_valid(result)


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX", "sys.path"])
def test_the_real_directory_of_a_linked_package_finds_the_active_environment(tmp_path, monkeypatch, variable):
    site = write_tree(tmp_path / "env/lib/python3.12/site-packages", add_wheel_metadata(TWO_FATBINS))
    (site / "demo").rename(tmp_path / "data")
    (site / "demo").symlink_to(tmp_path / "data")
    if variable == "sys.path":
        monkeypatch.syspath_prepend(site)
    else:
        monkeypatch.setenv(variable, str(tmp_path / "env"))
    run_rewrite(replace_and_add_file, tmp_path / "data", in_place=True)
    result = read_tree(shutil.copytree(site, tmp_path / "resolved"))
    assert result["demo/a.so"] == NEW_CONTENTS and ADDED_PATH in result
    assert_record_is_valid(result)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change a file's owner")
def test_the_owner_is_kept_and_another_users_record_is_ignored(site):
    os.chown(site / "demo/a.so", 1234, 5678)
    (site / "demo/a.so").chmod(0o2755)
    status = thin_to_sm80(site / "demo/a.so", in_place=True).path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (1234, 5678, 0o2755)
    assert status.st_size < len(FATBIN) and (site / RECORD).read_bytes() == add_wheel_metadata(TWO_FATBINS)[RECORD]


@pytest.mark.parametrize("name", ["demo/b.so", WHEEL_NAME])
@pytest.mark.parametrize("is_staged", [False, True], ids=["before staging", "after staging"])
def test_a_concurrent_update_is_not_overwritten(site, monkeypatch, name, is_staged):
    make_wheel(site / WHEEL_NAME, TWO_FATBINS)
    expected, publish = read_tree(site) | {name: b"updated"}, publication.Publication.publish

    def update_file():
        (site / name).write_bytes(b"updated")

    if is_staged:
        monkeypatch.setattr(publication.Publication, "publish", lambda self: (update_file(), publish(self)))
    with pytest.raises(multidiff.InputError, match=re.escape(f"{Path(name)}: changed")):
        run_rewrite(replace_and_add_file, site, (lambda: None) if is_staged else update_file, in_place=True)
    assert read_tree(site) == expected


def test_parallel_runs_keep_each_others_record_rows(tmp_path):
    names = [f"demo/{index}.so" for index in range(6)]
    site, barrier = write_tree(tmp_path, add_wheel_metadata(dict.fromkeys(names, FATBIN))), Barrier(len(names))

    def rewrite_library(name):
        run_rewrite(create_replacer(name.encode()), site / name, lambda: barrier.wait(timeout=60), in_place=True)

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(rewrite_library, names))
    assert_record_is_valid(result := read_tree(site))
    assert all(result[name] == name.encode() for name in names)


@pytest.mark.parametrize("rename_count", range(1, RENAME_COUNT + 1))
def test_the_next_run_completes_the_record_of_a_killed_run(site, tmp_path, rename_count):
    process = subprocess.run([sys.executable, "-c", KILLED_RUN, site, str(rename_count)], cwd=ROOT)
    assert process.returncode == -signal.SIGKILL and any(site.glob(".multidiff-*"))
    moved = site.rename(tmp_path / "moved")
    for destination in ({"output": tmp_path / "copy"}, {"in_place": True}):
        (result,) = run_rewrite(leave_unchanged, moved, **destination)
        assert [outcome.name for outcome in result.libraries] == list(TWO_FATBINS)
        assert_record_is_valid(read_tree(result.path))
        assert (result.path / ADDED_PATH).exists() and not any(result.path.rglob(".multidiff*"))


@pytest.mark.parametrize("rename_count", range(RENAME_COUNT))
def test_an_interrupted_run_updates_the_record_before_it_exits(site, monkeypatch, rename_count):
    calls, publish = iter(range(2 * RENAME_COUNT)), publication.publish_file

    def publish_or_interrupt(*arguments):
        if next(calls) == rename_count:
            raise KeyboardInterrupt
        publish(*arguments)

    monkeypatch.setattr(publication, "publish_file", publish_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_rewrite(replace_and_add_file, site, in_place=True)
    assert_record_is_valid(read_tree(site))


def test_the_staging_directory_of_a_running_command_is_left_alone(site):
    def run_again():
        (staging_directory,) = site.glob(".multidiff-*")
        (result,) = run_rewrite(leave_unchanged, [site, *staging_directory.rglob("0")], in_place=True)
        assert [outcome.name for outcome in result.libraries] == list(TWO_FATBINS)

    run_rewrite(replace_and_add_file, site, run_again, in_place=True)
    assert_record_is_valid(read_tree(site))


@pytest.mark.parametrize("link_mode", ["symlink", "hardlink"])
@pytest.mark.parametrize("inputs", [".", "site", "site/demo/a.so site/demo/b.so"])
def test_the_uv_cache_is_never_rewritten(tool, tmp_path, link_mode, inputs):
    wheel, site, cache = make_wheel(tmp_path / WHEEL_NAME, TWO_FATBINS), tmp_path / "site", tmp_path / "cache"
    options = ["--no-config", "--cache-dir", cache, "--link-mode", link_mode, "--python", sys.executable]
    tool("uv", "pip", "install", *options, wheel, "-t", site)
    cached = read_tree(cache)
    thin_to_sm80([tmp_path / name for name in inputs.split()], in_place=True)
    assert read_tree(cache) == cached
    assert all((site / name).stat().st_size < len(FATBIN) for name in TWO_FATBINS)
    with open_package(site) as package:
        assert package.check_metadata() == []
    (tmp_path / "unlisted.so").symlink_to(next(cache.glob("archive-v*/*/demo/a.so")))
    with pytest.raises(multidiff.OutputError, match="is in the shared package cache"):
        thin_to_sm80(tmp_path / "unlisted.so", in_place=True)


def test_the_package_cache_of_a_conda_installation_is_skipped(tmp_path):
    write_tree(tmp_path, {"conda-meta/history": b"", "pkgs/demo-1.0-0/lib/a.so": FATBIN, "lib/b.so": FATBIN})
    (tmp_path / "lib/a.so").hardlink_to(tmp_path / "pkgs/demo-1.0-0/lib/a.so")
    assert [outcome.name for outcome in thin_to_sm80(tmp_path, in_place=True).libraries] == ["lib/a.so", "lib/b.so"]
    assert (tmp_path / "pkgs/demo-1.0-0/lib/a.so").read_bytes() == FATBIN != (tmp_path / "lib/a.so").read_bytes()


def test_aliases_include_links_from_other_inputs(tmp_path):
    write_tree(tmp_path, {"opt/lib/a.so": FATBIN, "usr/lib/a.so": "../../opt/lib/a.so"})
    aliases = []

    def record_aliases(batch, settings):
        aliases.extend(library.aliases for library in batch.libraries)
        return leave_unchanged(batch, settings)

    run_rewrite(record_aliases, [tmp_path / "opt/lib", tmp_path / "usr/lib"], in_place=True)
    assert aliases == [("../../usr/lib/a.so",)]


def describe_conda_package(files):
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    paths = [
        {"_path": name, "path_type": "hardlink", "sha256": digest, "sha256_in_prefix": digest}
        | {"size_in_bytes": len(files[name])}
        for name, digest in digests.items()
    ]
    return {"files": list(files), "name": "demo", "paths_data": {"paths": paths, "paths_version": 1}}


@pytest.mark.parametrize("indent", [2, 4])
@pytest.mark.parametrize("input_name", [".", "lib/demo"])
def test_conda_meta_is_updated_together_with_the_record_that_it_lists(tmp_path, indent, input_name):
    files = {f"lib/{name}": data for name, data in add_wheel_metadata(TWO_FATBINS).items()}
    metadata = {"conda-meta/demo-1.0-0.json": json.dumps(describe_conda_package(files), indent=indent).encode()}
    write_tree(tmp_path, files | metadata | {"conda-meta/invalid.json": b"["})
    run_rewrite(replace_and_add_file, tmp_path / input_name, in_place=True)
    assert_record_is_valid(read_tree(tmp_path / "lib"))
    expected = describe_conda_package({name: (tmp_path / name).read_bytes() for name in [*files, f"lib/{ADDED_PATH}"]})
    assert (tmp_path / "conda-meta/demo-1.0-0.json").read_text() == json.dumps(expected, indent=indent)
