"""Conda's prefix replacement has the same effect on a packed library as on its original."""

import random
import re

import pytest

import multidiff
from multidiff.packing.libraries.conda_prefix import HOLDS_PREFIX
from tests.builders import ZSTD, build_fatbin, build_fatbin_entry, read_cubin, write_tree
from tests.hosts import FATBIN

PADDED_PREFIX = (b"/build/_h_env" + b"_placehold" * 30)[:255]
UNPADDED_PREFIX = b"/tmp/q7Zk2/host-environment"


def replace_prefix(path, prefix):
    """Edit the file as conda edits a binary: each C string with the prefix is rewritten and padded with zeros."""
    pattern = re.escape(prefix) + rb"[^\0]*\0"
    data = re.sub(
        pattern, lambda match: match[0].replace(prefix, b"/opt/env").ljust(len(match[0]), b"\0"), path.read_bytes()
    )
    path.write_bytes(data)


def create_incompressible_code(prefix, offset=30_000):
    """The archive would store this verbatim."""
    rng = random.Random(0)
    return rng.randbytes(offset) + prefix + b"/include/kernel.h\0" + rng.randbytes(30_000)


@pytest.mark.parametrize("shared_store", [False, True])
@pytest.mark.parametrize("prefix", [PADDED_PREFIX, UNPADDED_PREFIX], ids=["padded", "environment"])
def test_code_with_the_prefix_changes_as_in_the_original(hosts, tmp_path, monkeypatch, prefix, shared_store):
    if prefix == UNPADDED_PREFIX:
        monkeypatch.setenv("CONDA_BUILD", "1")
        monkeypatch.setenv("PREFIX", prefix.decode())
    with_prefix = build_fatbin(build_fatbin_entry(90, create_incompressible_code(prefix)))
    original = hosts.build(tmp_path / "host.so", [FATBIN] * 4 + [with_prefix], "ld", f"-Wl,-rpath,{prefix.decode()}")
    directory = write_tree(tmp_path / "lib", dict.fromkeys(["a.so", "b.so"], original.read_bytes()))
    result = multidiff.pack(directory, in_place=True, effort="fast", shared_store=shared_store)
    assert len(result.added) == shared_store and not result.libraries[0].reason
    assert result.libraries[0].staying == (multidiff.Staying(len(with_prefix), HOLDS_PREFIX),)
    for path in [original, *directory.rglob("*.so")]:
        replace_prefix(path, prefix)
    expected = hosts.get_registered_code(original)
    assert b"/opt/env/include/kernel.h" in expected[-1][0][1]
    assert hosts.get_registered_code(directory / "a.so", MULTIDIFF_ARCH="all") == expected
    multidiff.unpack(directory, in_place=True)
    assert hosts.get_registered_code(directory / "a.so") == expected


@pytest.mark.parametrize("shared_store", [False, True])
def test_the_archive_never_exposes_a_prefix_that_the_vendor_compressed(hosts, tmp_path, monkeypatch, shared_store):
    monkeypatch.setenv("CONDA_BUILD", "1")
    monkeypatch.setenv("PREFIX", UNPADDED_PREFIX.decode())
    # A block header of the vendor's zstd frame splits the prefix. The archive stores the decompressed code verbatim.
    code = create_incompressible_code(UNPADDED_PREFIX, offset=(128 << 10) - 10)
    compressed = build_fatbin(build_fatbin_entry(90, code, flags=ZSTD, level=1))
    assert UNPADDED_PREFIX not in compressed
    original = hosts.build(tmp_path / "host.so", [FATBIN] * 4 + [compressed])
    directory = write_tree(tmp_path / "lib", dict.fromkeys(["a.so", "b.so"], original.read_bytes()))
    result = multidiff.pack(directory, in_place=True, effort="fast", repack=True, shared_store=shared_store)
    assert [outcome.staying for outcome in result.libraries] == [
        (multidiff.Staying(len(compressed), HOLDS_PREFIX),)
    ] * 2
    assert not any(UNPADDED_PREFIX in path.read_bytes() for path in directory.rglob("*.so"))
    assert hosts.get_registered_code(directory / "a.so", MULTIDIFF_ARCH="all") == hosts.get_registered_code(original)


def test_a_library_whose_containers_all_have_the_prefix_is_left_unchanged(hosts, tmp_path):
    original = hosts.build(
        tmp_path / "host.so", [build_fatbin(build_fatbin_entry(90, read_cubin(90) + PADDED_PREFIX + bytes(9)))] * 8
    )
    result = multidiff.pack(original, tmp_path / "packed.so", effort="fast")
    assert result.libraries[0].reason == HOLDS_PREFIX and result.path.read_bytes() == original.read_bytes()
