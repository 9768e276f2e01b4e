"""`pack`: which files it accepts, what they preserve, and reading them back."""

import json
import random
import shutil

import pytest

import multidiff
from multidiff.packing.manifest import writer
from multidiff.runtime.formats import elf
from tests.builders import (
    LZ4,
    ROOT,
    ZSTD,
    build_compressed_bundle,
    build_fatbin,
    build_fatbin_entry,
    build_hip_bundle,
    read_cubin,
    read_hsaco,
    read_tree,
    write_tree,
)
from tests.golden.packed import UNITS as GOLDEN_UNITS
from tests.hosts import ALL_TARGETS, BUNDLE, FATBIN, KINDS, START, parse_printed_containers, select_code
from tests.rewritten import pack_beside

UNITS = [FATBIN] * 4 + [BUNDLE] * 2


@pytest.fixture(scope="module")
def original(hosts, tmp_path_factory):
    options = ["-Wl,-soname,libhost.so.1", "-Wl,-rpath,$ORIGIN/neighbours"]
    return hosts.build(tmp_path_factory.mktemp("original") / "libhost.so.1", UNITS, "ld", *options)


@pytest.fixture(scope="module")
def packed_library(original):
    return pack_beside(original)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_file_behaves_as_its_original(hosts, tmp_path, kind):
    original = hosts.build(tmp_path / "host", UNITS, kind)
    path = pack_beside(original)
    assert hosts.read_interface(path) == hosts.read_interface(original)
    assert hosts.run(path, MULTIDIFF_ARCH="all").stdout == hosts.run(original).stdout
    for variant in hosts.iter_edited_copies(path):
        assert hosts.get_registered_code(variant, MULTIDIFF_ARCH="9.0,gfx90a") == select_code("sm_90 gfx90a", UNITS), (
            variant.name
        )
    with multidiff.open(path) as archive:
        assert archive.read("host") == original.read_bytes()


@pytest.mark.parametrize("kind", ["ld-no-init", "lld-relr-no-init", "ld-program", "lld-pie"])
def test_the_smallest_host_fits_the_new_program_headers(hosts, tmp_path, kind):
    options = ["-fvisibility=hidden", "-Wl,--hash-style=gnu"]
    original = hosts.build(
        tmp_path / "host", [build_fatbin(*[build_fatbin_entry(80, read_cubin(80))] * 16)], kind, *options
    )
    path = pack_beside(original)
    assert hosts.read_interface(path) == hosts.read_interface(original)
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.run(variant, MULTIDIFF_ARCH="all").stdout == hosts.run(original).stdout, variant.name


def test_no_host_data_becomes_executable(tool, packed_library):
    mapping = tool("readelf", "-lW", packed_library)
    assert "RWE" not in mapping and mapping.count(" R E ") == 2
    assert any(line.split()[1:] == [".multidiff.text"] for line in mapping.splitlines())


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld-22"])
def test_a_packed_library_can_be_linked_against(hosts, packed_library, tmp_path, linker):
    shutil.copy(packed_library, tmp_path / "libhost.so.1")
    (tmp_path / "main.c").write_text("int answer(void); int main(void) { return answer() - 42; }")
    options = [f"-fuse-ld={linker}", "libhost.so.1", "-Wl,-rpath,$ORIGIN"]
    program = hosts.compile("x86_64", "main.c", tmp_path / "program", *options)
    assert hosts.get_registered_code(program, MULTIDIFF_ARCH="8.0") == select_code("sm_80", UNITS)


def test_a_library_that_patchelf_has_edited_is_packed(hosts, original):
    *_, edited = hosts.iter_edited_copies(original)
    path = pack_beside(edited)
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.get_registered_code(variant, MULTIDIFF_ARCH="all") == select_code(ALL_TARGETS, UNITS), variant.name


def test_huge_page_padding_is_removed(hosts, tmp_path):
    original = hosts.build(tmp_path / "host", [FATBIN] * 16, "ld", "-Wl,-z,noseparate-code,-z,max-page-size=0x200000")
    path = pack_beside(original)
    assert path.stat().st_size < original.stat().st_size - (2 << 20) + 16384
    assert hosts.read_interface(path) == hosts.read_interface(original)
    for variant in [path, *hosts.iter_edited_copies(path)]:
        assert hosts.get_registered_code(variant, MULTIDIFF_ARCH="9.0") == select_code("sm_90", [FATBIN] * 16), (
            variant.name
        )


def test_compressed_code_is_registered_and_extracted_unchanged(hosts, tmp_path):
    entries = [
        build_fatbin_entry(sm, read_cubin(sm), flags=flags, level=5) for sm, flags in ((80, ZSTD), (90, LZ4), (120, 0))
    ]
    inner = build_hip_bundle({gpu: read_hsaco(gpu) for gpu in ("gfx906", "gfx90a")})
    units = [build_fatbin(*entries)] * 6 + [
        build_compressed_bundle(inner),
        build_compressed_bundle(inner, method="zlib"),
    ]
    original = hosts.build(tmp_path / "host", units)
    path = pack_beside(original)
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="all") == select_code(ALL_TARGETS, units)
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="8.0")[:6] == select_code("sm_80", units[:6])
    with multidiff.open(path) as archive:
        assert archive.read("host") == original.read_bytes()


def test_the_array_of_prelinked_fatbins_is_updated(hosts, tmp_path):
    source = """
        CONTAINER(unit0, "__nv_relfatbin", 8) CONTAINER(unit1, "__nv_relfatbin", 8) CONTAINER(unit2, ".nv_fatbin", 8)
        FATBIN(unit3) static const char *const prelinked[] = {unit0, unit1, 0};
        WRAPPER(unit2, ".nvFatBinSegment", 0x466243B1, 2, unit2, prelinked)"""
    path = pack_beside(hosts.build(tmp_path / "host", [FATBIN] * 4, source=source))
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0") == select_code("sm_90", [FATBIN] * 4)


def test_code_referenced_without_a_wrapper_is_not_moved(hosts, tmp_path):
    source = " ".join(f"FATBIN(unit{index})" for index in range(6)) + 'CONTAINER(unit6, ".rodata", 8)'
    original = hosts.build(
        tmp_path / "host", [FATBIN] * 7, source=source + START % "print_container(unit2); print_container(unit6)"
    )
    result = multidiff.pack(original, tmp_path / "packed", effort="fast")
    assert result.libraries[0].unmoved_size == 2 * len(FATBIN)
    for variant in [result.path, *hosts.iter_edited_copies(result.path)]:
        received = list(parse_printed_containers(hosts.run(variant, MULTIDIFF_ARCH="9.0").stdout))
        assert [container == FATBIN for container in received] == [False, False, True, False, False, False, True, True]
    with multidiff.open(result.path) as archive:
        assert archive.read("host") == original.read_bytes()


def test_an_unpackable_file_is_copied_with_the_reason(hosts, original, packed_library, tmp_path):
    unwrapped = 'CONTAINER(unit0, ".nv_fatbin", 8)' + START % "print_container(unit0)"
    tiny = build_fatbin(build_fatbin_entry(80, read_cubin(80)[:4000]))
    contents = original.read_bytes()
    files = {
        "not a linked": b"text",
        "no CUDA or HIP code": hosts.build(tmp_path / "plain", []).read_bytes(),
        "packed already": packed_library.read_bytes(),
        "would not shrink": hosts.build(tmp_path / "tiny", [tiny]).read_bytes(),
        "other than through wrappers": hosts.build(tmp_path / "bare", [FATBIN], source=unwrapped).read_bytes(),
        "or damaged": contents[: len(contents) // 2],
        "appended": contents + b"a signature",
        "another machine": contents[:18] + b"\x15\0" + contents[20:],
        "another C library": contents.replace(b"libc.so.6\0", b"libc.so\0\0\0").replace(
            b"libruntime.so", b"libc.musl-x.s"
        ),
    }
    for reason, data in files.items():
        result = multidiff.pack(write_tree(tmp_path, {"input": data}) / "input", tmp_path / "output", force=True)
        assert reason in result.libraries[0].reason
        assert result.path.read_bytes() == data


def test_a_result_with_wrong_code_is_never_published(original, tmp_path, monkeypatch):
    def reverse_entries(*arguments):
        spec = build_container_spec(*arguments)
        return spec._replace(entries=spec.entries[::-1])

    build_container_spec = writer.build_container_spec
    monkeypatch.setattr(writer, "build_container_spec", reverse_entries)
    result = multidiff.pack(original, tmp_path / "output", effort="fast")
    assert "failed its check" in result.libraries[0].reason
    assert result.path.read_bytes() == original.read_bytes()


def test_the_reading_commands_take_a_packed_file(cli, hosts, original, packed_library, tmp_path):
    assert b"libhost.so.1-0-sm_90.cubin" in cli("list", packed_library).stdout
    cli("verify", packed_library)
    assert "gfx90a" in {row["target"] for row in json.loads(cli("inspect", packed_library, "--json").stdout)["targets"]}
    cli("extract", packed_library, "-C", "whole")
    assert read_tree(tmp_path / "whole") == {"libhost.so.1": original.read_bytes()}
    cli("extract", packed_library, "-C", "thin", "--arch", "8.0,gfx906")
    assert hosts.get_registered_code(tmp_path / "thin" / "libhost.so.1") == select_code("sm_80 gfx906", UNITS)
    with multidiff.open(packed_library.read_bytes()) as archive:
        assert archive.read("libhost.so.1") == original.read_bytes()


def test_an_edited_file_gives_its_code_but_no_wrong_original(hosts, original, packed_library, tmp_path):
    flipped = (
        write_tree(tmp_path, {"flipped": packed_library.read_bytes().replace(b"answer\0", b"answes\0")}) / "flipped"
    )
    for path in [flipped, *hosts.iter_edited_copies(packed_library)]:
        with multidiff.open(path) as archive:
            assert archive.read("libhost.so.1-0-sm_90.cubin").startswith(read_cubin(90))
            with pytest.raises(multidiff.DamagedArchiveError, match="host code was modified after packing"):
                archive.read("libhost.so.1")
            with pytest.raises(multidiff.DamagedArchiveError, match=r"host code was modified .* device code is intact"):
                archive.verify()


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/golden/packed-*.so")), ids=lambda path: path.name)
def test_a_golden_packed_library_still_loads(hosts, path):
    runtime = hosts.build_mock("x86_64", "runtime.c", "libruntime.so")
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0,gfx90a", LD_PRELOAD=runtime) == select_code(
        "sm_90 gfx90a", GOLDEN_UNITS
    )


def test_damaged_headers_give_a_reason_or_a_checked_result(original, tmp_path):
    data, rng = original.read_bytes(), random.Random(0)
    image = elf.parse(memoryview(data))
    byte_ranges = [range(16, 1024), range(image.section_table, len(data))]
    byte_ranges += [
        range(section.offset, section.offset + section.size)
        for section in image.find_sections(".dynamic", ".nvFatBinSegment")
    ]
    reasons = set()
    for _ in range(25):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 12)):
            damaged[rng.choice(rng.choice(byte_ranges))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        path = write_tree(tmp_path, {"input": bytes(damaged)}) / "input"
        result = multidiff.pack(path, tmp_path / "output", effort="fast", force=True)
        reasons.add(result.libraries[0].reason)
        if result.libraries[0].reason:
            assert result.path.read_bytes() == damaged
            continue
        with multidiff.open(result.path) as archive:
            assert archive.read("input") == damaged
            archive.extract_file(tmp_path / "thin", arch="8.0", allow_missing=True, force=True)
    assert None in reasons and len(reasons) > 2
