"""Packed and thin files survive the tools that packagers run, wherever their originals do."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest

import multidiff
from multidiff.runtime.formats import elf
from tests.builders import ROOT, build_fatbin, build_fatbin_entry, read_cubin
from tests.golden.packed import UNITS as GOLDEN_UNITS
from tests.hosts import BUNDLE, FATBIN, START, X86, select_code

UNITS = [FATBIN] * 4 + [BUNDLE] * 2
ARCH, KEPT = ["9.0", "gfx90a"], "sm_90 gfx90a"
NEW_PATCHELF = str(Path(sysconfig.get_path("scripts"), "patchelf"))
"""PyPI's patchelf. Debian's is older, and lays out files differently."""


def rewrite_file(command, path):
    output = path.with_name(f"{command}-{path.name}")
    options = {"arch": ARCH, "allow_missing": True} if command == "thin" else {"effort": "fast"}
    assert [outcome.reason for outcome in getattr(multidiff, command)(path, output, **options).libraries] == [None]
    return output


def get_registered_code(hosts, path):
    return hosts.get_registered_code(path, MULTIDIFF_ARCH=",".join(ARCH))


def lengthen_rpath(hosts, path, length):
    hosts.tool(NEW_PATCHELF, "--set-rpath", f"{hosts.directory / X86}:/{'x' * length}", path)


def parse_elf(path):
    return elf.parse(memoryview(path.read_bytes()))


@pytest.mark.parametrize("command", ["pack", "thin"])
@pytest.mark.parametrize("kind", ["ld", "lld", "gold", "ld-pie"])
def test_a_repaired_file_survives_another_patchelf_and_strip(hosts, tool, tmp_path, command, kind):
    original = hosts.build(tmp_path / "host", UNITS, kind)
    tool(NEW_PATCHELF, "--add-needed", "libm.so.6", original)
    lengthen_rpath(hosts, original, 10)
    path = rewrite_file(command, original)
    lengthen_rpath(hosts, path, 50)
    tool("strip", path)
    assert get_registered_code(hosts, path) == select_code(KEPT, UNITS)


@pytest.mark.parametrize("command", ["pack", "thin"])
def test_dwz_accepts_the_file_and_keeps_its_debug_information(hosts, tool, tmp_path, command):
    path = rewrite_file(command, hosts.build(tmp_path / "host", UNITS, "ld-relr-now", "-gdwarf-4"))
    before = path.read_bytes()
    tool("dwz", path)
    assert path.read_bytes() != before and "answer" in tool("readelf", "--debug-dump=info", path)
    assert get_registered_code(hosts, path) == select_code(KEPT, UNITS)


@pytest.mark.parametrize("command", ["pack", "thin"])
@pytest.mark.parametrize("kind", ["ld", "lld", "ld-huge-pages"])
def test_the_soname_is_where_the_ldconfig_of_glibc_2_17_looks(hosts, tool, tmp_path, command, kind):
    path = rewrite_file(command, hosts.build(tmp_path / "host", UNITS, kind, "-Wl,-soname,libhost.so.1"))
    for _ in ("as it is", "stripped"):
        values = {entry.tag: entry.value for entry in parse_elf(path).read_dynamic_entries()}
        assert path.read_bytes()[values[elf.DT_STRTAB] + values[14] :].startswith(b"libhost.so.1\0")
        tool("strip", path)


@pytest.mark.parametrize("kind", ["ld", "lld", "ld-no-init", "ld-program", "arm-ld"])
def test_an_edited_packed_file_gives_a_library_with_its_host_code(hosts, tmp_path, kind):
    source = "FATBIN(unit0) FATBIN(unit1) FATBIN(unit2) FATBIN(unit3) BUNDLE(unit4) BUNDLE(unit5)"
    original = hosts.build(tmp_path / "host", UNITS, kind, source=source + START % "print_container(unit1)")
    all_code = hosts.get_registered_code(original)
    expected = [code if index in (1, 6) else select_code(KEPT, UNITS)[index] for index, code in enumerate(all_code)]
    for edited in hosts.iter_edited_copies(rewrite_file("pack", original)):
        with multidiff.open(edited) as archive:
            thin = archive.extract_file(tmp_path / "thin", arch=ARCH, force=True).path
        assert hosts.get_registered_code(thin, MULTIDIFF_ARCH="8.0") == expected, edited.name
        assert hosts.read_interface(thin)["dynamic"] == hosts.read_interface(edited)["dynamic"]
        assert not [section for section in parse_elf(thin).sections if "multidiff" in section.name]
    with multidiff.open(edited.read_bytes()) as archive:
        full = archive.extract_file(tmp_path / "full", repack=True).path
    for variant in [full, *hosts.iter_edited_copies(full)]:
        assert hosts.get_registered_code(variant) == all_code, variant.name


@pytest.mark.parametrize("golden", sorted(ROOT.glob("tests/golden/packed-*.so")), ids=lambda path: path.name)
def test_an_edited_file_of_an_earlier_release_gives_a_library(cli, hosts, tool, tmp_path, golden):
    tool("llvm-strip-22", shutil.copy(golden, tmp_path / "stripped.so"))
    message = cli("extract", "stripped.so", "-o", "whole.so", status=1).stderr
    assert "--arch or --repack" in message and "damaged" not in message
    cli("extract", "stripped.so", "--arch", ",".join(ARCH), "-o", "thin.so")
    runtime = hosts.build_mock(X86, "runtime.c", "libruntime.so")
    assert hosts.get_registered_code(tmp_path / "thin.so", LD_PRELOAD=runtime) == select_code(KEPT, GOLDEN_UNITS)


@pytest.mark.parametrize("command", ["pack", "thin"])
def test_huge_page_alignment_adds_no_padding(hosts, tmp_path, command):
    regular, huge = (hosts.build(tmp_path / kind / "host", UNITS, kind) for kind in ("ld", "ld-huge-pages"))
    assert rewrite_file(command, huge).stat().st_size < rewrite_file(command, regular).stat().st_size + 80_000


@pytest.mark.parametrize("kind", ["ld", "gold", "ld-huge-pages", "arm-ld"])
def test_zeros_after_unmovable_containers_are_removed_but_readable(hosts, tool, tmp_path, kind):
    large = build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm)) for sm in (90, 80, 80, 120, 120, 120)))
    source = "".join(
        f'CONTAINER(unit{index}, ".resources", 8) __attribute__((constructor)) static void read{index}(void) {{'
        f"print_container(unit{index}); for (int at = {len(read_cubin(90)) + 4096}; at < {len(large)}; at++)"
        f"if (((const volatile char *)unit{index})[at]) __builtin_trap(); }}"
        for index in range(4)
    )
    functions = "".join(f"void function{index}(void) {{}}\n" for index in range(100))
    original = hosts.build(tmp_path / "host", [large] * 4, kind, source=source + functions)
    path = rewrite_file("thin", original)
    assert path.stat().st_size < 2 * len(large)
    loads = re.findall(r"LOAD +\w+ \w+ \w+ (\w+) (\w+) (...)", tool("readelf", "-lW", path))
    assert {flags for stored, loaded, flags in loads if stored != loaded} == {"R  ", "RW "}
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.get_registered_code(variant) == select_code(KEPT, [large] * 4), variant.name
