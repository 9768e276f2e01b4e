"""The C interface, called from C programs with no Python in the process."""

import hashlib
import json
import platform
import re
import subprocess

import pytest

import multidiff
from multidiff.core.compiler import products
from multidiff.runtime.core import WRONG_BASE
from tests.builders import ROOT
from tests.golden.updates.generate import CHAIN, build_releases

RUNTIME = ROOT / "multidiff/runtime"
GOLDEN = ROOT / "tests/golden"
DECLARED_FUNCTIONS = re.findall(r"(mdiff_\w+)\(", (RUNTIME / "multidiff.h").read_text())


@pytest.fixture(scope="module")
def compile_c(tool, tmp_path_factory):
    def compile_program(source, *flags):
        program = tmp_path_factory.mktemp("c") / source.stem
        link_flags = [f"-I{RUNTIME}", f"-L{RUNTIME}", f"-Wl,-rpath,{RUNTIME}", "-lmultidiff", "-pthread"]
        tool("gcc", "-std=c11", "-Wall", "-Werror", *flags, source, *link_flags, "-o", program)
        return program

    return compile_program


@pytest.fixture(scope="module")
def example(compile_c):
    return compile_c(ROOT / "docs/example/read_member.c", "-Wextra", "-pedantic")


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.mdiff")), ids=lambda path: path.stem)
def test_the_example_lists_and_reads_every_golden_archive(example, tool, path):
    digests = json.loads(path.with_suffix(".json").read_text())
    with multidiff.open(path) as archive:
        members = archive.members
    assert tool(str(example), path).splitlines() == [
        f"{member.name}\t{member.target or '-'}\t{member.size}" for member in members
    ]
    for member in (member for member in members if not member.link):
        result = subprocess.run([example, path, member.name], capture_output=True)
        if member.exact:
            assert (result.returncode, hashlib.sha256(result.stdout).hexdigest()) == (0, digests[member.name])
        else:
            assert (result.returncode, result.stdout) == (1, b"") and b"repacked" in result.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "tests/refused").glob("*.mdiff")), ids=lambda path: path.stem)
def test_example_rejects_invalid_and_unsupported_archives(example, path):
    result = subprocess.run([example, path, "a"], capture_output=True)
    assert result.returncode == 1 and not result.stdout
    assert (b"damaged" if path.name.startswith("bad-") else b"newer") in result.stderr


def test_concurrent_reads_and_invalid_arguments_under_asan(compile_c, tool):
    tool(str(compile_c(ROOT / "tests/c/threads_and_errors.c", "-fsanitize=address")), GOLDEN / "sample.mdiff")


@pytest.mark.parametrize("name", ["bad-block-checksum", "bad-block-digest"])
def test_last_error_matches_the_python_message(compile_c, name):
    path = ROOT / "tests/refused" / f"{name}.mdiff"
    result = subprocess.run([compile_c(ROOT / "tests/c/read_all.c"), path], capture_output=True, text=True)
    detail = re.search(r"block 0 fails its \w+", result.stderr)
    assert detail, result.stderr
    with pytest.raises(multidiff.DamagedArchiveError, match=detail[0]), multidiff.open(path) as archive:
        archive.read("a")


def test_an_update_is_read_with_its_bases_and_only_with_them(compile_c):
    program, name = compile_c(ROOT / "tests/c/read_update.c", "-fsanitize=address"), "amdgpu/kernels-gfx90a.hsaco"
    old, first, second = CHAIN

    def read_with_bases(*bases):
        result = subprocess.run([program, second, name, *bases], capture_output=True)
        return result.returncode, result.stdout

    assert read_with_bases(old, first) == read_with_bases(first, old) == (0, build_releases()[1][name])
    assert (
        read_with_bases() == read_with_bases(first) == read_with_bases(old, GOLDEN / "plain.mdiff") == (WRONG_BASE, b"")
    )


def test_the_library_needs_only_an_old_libc_and_exports_the_whole_header(tool):
    readelf_output = tool("readelf", "--wide", "--dynamic", "--dyn-syms", RUNTIME / "libmultidiff.so")
    assert re.findall(r"NEEDED.*\[(.*)\]", readelf_output) == ["libc.so.6"]
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", readelf_output)) <= 17
    assert set(re.findall(r" (mdiff_\w+)$", readelf_output, re.MULTILINE)) == set(DECLARED_FUNCTIONS)


def prepare_aarch64(directory):
    objects = products.compile_modules(products.find_reachable_modules("multidiff.core.api.c"), "aarch64")
    products.link_library(objects, DECLARED_FUNCTIONS, "aarch64", directory / "libmultidiff.so")
    return "aarch64-linux-gnu-gcc", directory, ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def prepare_baseline_x86_64(_):
    return "gcc", RUNTIME, ["qemu-x86_64", "-cpu", "qemu64"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates other processors on an x86-64 one")
@pytest.mark.parametrize("processor", [prepare_aarch64, prepare_baseline_x86_64])
def test_other_processors_read_the_same_bytes(tool, tmp_path, processor):
    compiler, libraries, emulator = processor(tmp_path)
    link_flags = [f"-I{RUNTIME}", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmultidiff", "-pthread"]
    tool(compiler, ROOT / "tests/c/read_all.c", *link_flags, "-o", tmp_path / "read_all")
    tool(emulator[0], "--version")
    paths = sorted(GOLDEN.glob("*.mdiff"))
    expected = [
        archive.read(member.name)
        for archive in map(multidiff.open, paths)
        for member in archive.members
        if member.exact and not member.link
    ]
    assert subprocess.check_output([*emulator, tmp_path / "read_all", *paths]) == b"".join(expected)
