"""Conda packages keep their hashes and prefix records, and micromamba installs them."""

import hashlib
import json
import random
import subprocess
import sys

import pytest

import multidiff
from multidiff.packing.libraries.conda_prefix import HOLDS_PREFIX
from tests.builders import ZSTD, build_fatbin, build_fatbin_entry, read_cubin, read_tree, write_tree
from tests.hosts import FATBIN
from tests.packages.archives import (
    build_conda,
    build_tar,
    create_conda_info,
    create_members,
    read_conda_components,
    read_conda_files,
    write_conda,
)
from tests.packages.samples import TWO_FATBINS, thin_to_sm80
from tests.packing.test_prefix_replacement import PADDED_PREFIX, create_incompressible_code
from tests.releasing.recipes import read_recipes, run_command
from tests.wheels import add_wheel_metadata, assert_record_is_valid

SITE = "lib/python3.11/site-packages/"
LIBRARY, LINKS = "lib/libk.so.1", {"lib/libk.so": "libk.so.1"}
# Nothing but the package's records tells that this is a prefix.
UNMARKED_PREFIX = b"/build/" + b"0123456789" * 20

for_each_format = pytest.mark.parametrize("suffix", [".conda", ".tar.bz2"])


def create_variants(count, first_index=0):
    """Return containers of similar code. Each is compressed, so only packing can exploit the similarity."""
    code = random.Random(0).randbytes(50_000).hex().encode()
    variants = (code[777 * index :] + code[: 777 * index] for index in range(first_index, first_index + count))
    return [build_fatbin(build_fatbin_entry(90, read_cubin(90) + variant, flags=ZSTD)) for variant in variants]


@pytest.fixture
def install_package(tool, tmp_path):
    def run(package, name="env"):
        specification = tmp_path / "explicit.txt"
        specification.write_text(f"@EXPLICIT\n{package.as_uri()}#{hashlib.md5(package.read_bytes()).hexdigest()}\n")
        options = ["--yes", "--offline", "--no-rc", "--safety-checks=enabled", "--extra-safety-checks"]
        paths = ["--root-prefix", tmp_path / f"{name}-root", "--prefix", tmp_path / name, "--file", specification]
        environment = {"HOME": str(tmp_path), "CONDA_PKGS_DIRS": str(tmp_path / f"{name}-root/pkgs")}
        command = [tool.find("micromamba"), "create", *options, *paths]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert not process.returncode and "invalid" not in process.stderr.lower(), process.stderr
        return tmp_path / name

    return run


def assert_info_is_valid(files, links=None, placeholders=None):
    payload = {name: data for name, data in files.items() if not name.startswith("info/")}
    expected = create_conda_info(payload, links, placeholders)
    entries = sorted(json.loads(files["info/paths.json"])["paths"], key=lambda entry: entry["_path"])
    assert entries == json.loads(expected["info/paths.json"])["paths"]
    assert sorted(files["info/files"].splitlines()) == expected["info/files"].splitlines()
    assert files["info/has_prefix"] == expected["info/has_prefix"]


@pytest.mark.parametrize(("suffix", "prefix"), [(".conda", PADDED_PREFIX), (".tar.bz2", UNMARKED_PREFIX)], ids=len)
def test_micromamba_replaces_the_prefix_in_a_packed_library(hosts, install_package, tmp_path, suffix, prefix):
    with_prefix = build_fatbin(build_fatbin_entry(90, create_incompressible_code(prefix)))
    original = hosts.build(tmp_path / "k", [*create_variants(8), with_prefix], "ld", f"-Wl,-rpath,{prefix.decode()}")
    placeholders = {LIBRARY: prefix.decode()}
    source = write_conda(tmp_path, suffix, {LIBRARY: original.read_bytes()}, LINKS, placeholders)
    packed = multidiff.pack(source, directory=tmp_path / "packed", effort="fast")
    [outcome] = packed.libraries
    assert not outcome.reason and outcome.staying == (multidiff.Staying(len(with_prefix), HOLDS_PREFIX),)
    assert_info_is_valid(read_conda_files(packed.path), LINKS, placeholders)
    multidiff.verify(packed.path, against=source)

    environment = install_package(source)
    expected = hosts.get_registered_code(environment / "lib/libk.so")
    environment.rename(tmp_path / "original")
    (tmp_path / "env-root").rename(tmp_path / "original-root")
    library = install_package(packed.path) / "lib/libk.so"
    assert library.stat().st_size == outcome.size and prefix not in library.read_bytes()
    assert bytes(environment / "include/kernel.h") in expected[-1][0][1]
    assert hosts.get_registered_code(library, MULTIDIFF_ARCH="all") == expected
    assert read_conda_components(multidiff.unpack(packed.path, in_place=True).path) == read_conda_components(source)


@for_each_format
def test_a_store_is_listed_installed_and_removed(hosts, install_package, tmp_path, suffix):
    libraries = {
        name: hosts.build(tmp_path / name, create_variants(5, 5 * index)).read_bytes()
        for index, name in enumerate(TWO_FATBINS)
    }
    source = write_conda(tmp_path, suffix, {SITE + name: data for name, data in add_wheel_metadata(libraries).items()})
    packed = multidiff.pack(source, directory=tmp_path / "packed", effort="fast")
    assert len(packed.added) == 1
    assert_info_is_valid(read_conda_files(packed.path))
    environment = install_package(packed.path)
    assert_record_is_valid(read_tree(environment / SITE))
    assert hosts.get_registered_code(
        environment / SITE / "demo/b.so", MULTIDIFF_ARCH="all"
    ) == hosts.get_registered_code(tmp_path / "demo/b.so")
    assert read_conda_components(multidiff.unpack(packed.path, in_place=True).path) == read_conda_components(source)


def test_the_recipe_for_a_built_package(hosts, install_package, tmp_path):
    original = hosts.build(tmp_path / "build/k", create_variants(8))
    (tmp_path / "output/linux-64").mkdir(parents=True)
    source = write_conda(tmp_path / "output/linux-64", ".conda", {LIBRARY: original.read_bytes()})
    [script] = read_recipes("A conda package that is already built")
    run_command("set -e\n" + script.replace("multidiff", f"{sys.executable} -m multidiff"), tmp_path, None)
    packed = tmp_path / "channel/linux-64" / source.name
    assert packed.stat().st_size < source.stat().st_size
    library = install_package(packed) / LIBRARY
    assert hosts.get_registered_code(library, MULTIDIFF_ARCH="all") == hosts.get_registered_code(original)


def test_the_records_that_micromamba_wrote_stay_valid_on_disk_and_in_a_tar_file(install_package, tool, tmp_path):
    environment = install_package(write_conda(tmp_path, ".conda", {LIBRARY: FATBIN}, LINKS))
    tool("tar", "-cf", tmp_path / "env.tar", "-C", environment, ".")
    cache = read_tree(tmp_path / "env-root/pkgs")
    for path in (tmp_path / "env.tar", environment / "lib"):
        thin_to_sm80(path, in_place=True)
    multidiff.verify(environment)
    [record] = environment.glob("conda-meta/*.json")
    entries = {entry["_path"]: entry for entry in json.loads(record.read_bytes())["paths_data"]["paths"]}
    assert entries[LIBRARY]["size_in_bytes"] == (environment / LIBRARY).stat().st_size < len(FATBIN)
    assert tool("tar", "-xOf", tmp_path / "env.tar", f"./conda-meta/{record.name}") == record.read_text()
    assert read_tree(tmp_path / "env-root/pkgs") == cache


@for_each_format
def test_a_removed_file_leaves_every_record(tmp_path, suffix):
    files, placeholders = {f"lib/k {sm}.cubin": read_cubin(sm) for sm in (80, 90)}, {"lib/k 80.cubin": "/placeholder"}
    source = write_conda(tmp_path, suffix, files, {"lib/k": "k 90.cubin"}, placeholders | {"lib/k 90.cubin": "/a"})
    output = read_conda_files(thin_to_sm80(source, tmp_path / f"out{suffix}", remove_files=True).path)
    assert "lib/k 90.cubin" not in output
    assert_info_is_valid(output, None, placeholders)


def test_verify_checks_the_hashes_of_a_package_under_any_name(tmp_path):
    info = build_tar(create_members(create_conda_info({"a": b"old"})))
    path = (
        write_tree(tmp_path, {"no suffix": build_conda(info, build_tar(create_members({"a": b"new"})))}) / "no suffix"
    )
    with pytest.raises(multidiff.VerificationError, match=r"a: sha256 differs from info/paths\.json"):
        multidiff.verify(path)


@for_each_format
def test_a_package_in_an_indexed_channel_stays(tmp_path, suffix):
    channel = write_tree(tmp_path / "linux-64", {"repodata.json": b"{}"})
    data = (package := write_conda(channel, suffix, TWO_FATBINS)).read_bytes()
    assert "repodata.json" in thin_to_sm80(channel, in_place=True).libraries[0].reason and package.read_bytes() == data
    assert thin_to_sm80(package, in_place=True).size < len(data)


def test_a_damaged_package_is_refused(tmp_path):
    tar = build_tar(create_members(TWO_FATBINS))
    cases = {
        "not a zip file": build_conda(tar, tar)[:-50],
        r"it has 0 pkg-\*\.tar\.zst members": build_conda(tar, tar).replace(b"pkg-", b"xxx-"),
        "metadata.json": build_conda(tar, tar).replace(b'version": 2', b'version": 3'),
        "truncated in demo/a.so": build_conda(tar, tar[:1000]),
    }
    for cause, data in cases.items():
        with pytest.raises(multidiff.InputError, match=rf"a\.conda: is not a valid conda package: .*{cause}"):
            thin_to_sm80(write_tree(tmp_path, {"a.conda": data}) / "a.conda", in_place=True)
