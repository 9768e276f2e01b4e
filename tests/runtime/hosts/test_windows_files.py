"""Thin Windows libraries and programs lose the dropped code, and nothing else."""

import random
import re

import pytest

import multidiff
from multidiff.runtime.formats import pe
from tests.builders import ZSTD, build_fatbin, build_fatbin_entry, read_cubin
from tests.hosts import ALL_TARGETS, BUNDLE, FATBIN, START, select_code
from tests.windows_hosts import KINDS, SUFFIXES

UNITS = [FATBIN] * 3 + [BUNDLE] * 2
ARCH, KEPT = ["8.0", "gfx906"], "sm_80 gfx906"


def thin_beside(path, **options):
    result = multidiff.thin(path, path.with_stem("thin"), arch=ARCH, allow_missing=True, force=True, **options)
    return result.path, result.libraries[0].reason


@pytest.mark.parametrize("kind", KINDS)
def test_a_thin_file_shrinks_and_keeps_its_interface(windows_hosts, encoded, tmp_path, kind):
    original = windows_hosts.build(tmp_path / f"host{SUFFIXES[kind]}", UNITS, kind)
    path, reason = thin_beside(original)
    assert not reason and path.stat().st_size < original.stat().st_size / 2
    assert windows_hosts.read_interface(path) == windows_hosts.read_interface(original)
    assert windows_hosts.get_registered_code(path) == select_code(KEPT, UNITS)
    extracted = encoded({"host": original.read_bytes()}, effort="fast").extract_file(tmp_path / "again", arch=ARCH)
    assert extracted.path.read_bytes() == path.read_bytes()


OTHER_REFERENCES = {
    "code": START % "print_container(unit1)",
    "data": "static const char *volatile pointer = unit1;\n" + START % "print_container(pointer)",
    "distance from the base": "extern const char __ImageBase[];\n"
    + START % 'const char *at; __asm__("lea unit1@IMGREL(%1), %0" : "=r"(at) : "r"(__ImageBase)); print_container(at)',
}


@pytest.mark.parametrize("kind", ["dll-with-symbols", "fixed-program"])
@pytest.mark.parametrize("reference", OTHER_REFERENCES)
def test_a_container_with_other_references_keeps_its_address(windows_hosts, tmp_path, kind, reference):
    source = "FATBIN(unit0) FATBIN(unit1) FATBIN(unit2) FATBIN(unit3)\n" + OTHER_REFERENCES[reference]
    original = windows_hosts.build(tmp_path / f"host{SUFFIXES[kind]}", [FATBIN] * 4, kind, source=source)
    path, _ = thin_beside(original)
    assert path.stat().st_size < original.stat().st_size / 2
    assert windows_hosts.read_interface(path) == windows_hosts.read_interface(original)
    assert windows_hosts.get_registered_code(path) == select_code(KEPT, [FATBIN] * 5)


def test_exports_pin_an_address_and_interior_pointers_pin_the_contents(windows_hosts, tool, tmp_path):
    source = 'FATBIN(unit0) FATBIN(unit1) CONTAINER(unit2, ".rdata", 8) __asm__(".globl unit1");'
    source += "const char *volatile inside = unit2 + 999;" + START % "print_container(inside - 999)"
    path, _ = thin_beside(
        windows_hosts.build(tmp_path / "host.dll", [FATBIN] * 3, "dll", "/export:unit1", source=source)
    )
    assert windows_hosts.get_registered_code(path) == [
        *select_code(KEPT, [FATBIN] * 2),
        *select_code(ALL_TARGETS, [FATBIN]),
    ]
    exported = int(re.search(r"(0x\w+) +unit1", tool("llvm-objdump-22", "-p", path))[1], 16)
    assert pe.parse(memoryview(path.read_bytes())).read_bytes(exported, 8) == FATBIN[:8]


def test_code_that_exceeds_its_range_moves_to_a_new_section(windows_hosts, encoded, tmp_path):
    units = [build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm), flags=ZSTD, level=19) for sm in (80, 90)))] * 2
    original = windows_hosts.build(tmp_path / "host.dll", units).read_bytes()
    full = encoded({"host.dll": original}, repack=True).extract_file(tmp_path / "full.dll")
    assert len(original) < full.size < 1.5 * len(original)
    assert windows_hosts.get_registered_code(full.path) == select_code(ALL_TARGETS, units)


def test_a_signed_file_is_thinned_only_on_request_and_can_be_signed_again(windows_hosts, tmp_path):
    signed = windows_hosts.signed(windows_hosts.build(tmp_path / "host.dll", UNITS))
    path, reason = thin_beside(signed)
    assert "signed" in reason and path.read_bytes() == signed.read_bytes()
    path, reason = thin_beside(signed, drop_signatures=True)
    assert not reason and not any(pe.parse(memoryview(path.read_bytes())).directories[pe.CERTIFICATES])
    assert windows_hosts.get_registered_code(windows_hosts.signed(path)) == select_code(KEPT, UNITS)


def test_appended_data_keeps_its_offset(windows_hosts, tmp_path):
    original = windows_hosts.build(tmp_path / "host.dll", UNITS)
    original.write_bytes(original.read_bytes() + b"an installer's payload")
    path, _ = thin_beside(original)
    assert path.read_bytes().endswith(b"payload") and path.stat().st_size == original.stat().st_size
    assert windows_hosts.get_registered_code(path) == select_code(KEPT, UNITS)


def test_damaged_headers_give_a_reason_or_a_checked_result(windows_hosts, tmp_path):
    data, rng = (
        windows_hosts.build(tmp_path / "host.dll", UNITS[2:4], "dll-with-symbols").read_bytes(),
        random.Random(0),
    )
    image = pe.parse(memoryview(data))
    byte_ranges = [
        range(60, image.section_table + 40 * len(image.sections)),
        range(image.symbols.start, image.symbols.end),
    ]
    byte_ranges += [
        range(section.offset, section.offset + section.size)
        for section in image.sections
        if section.size < 1000 and section.size
    ]
    reasons = set()
    for _ in range(150):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 8)):
            damaged[rng.choice(rng.choice(byte_ranges))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        (tmp_path / "input.dll").write_bytes(damaged)
        path, reason = thin_beside(tmp_path / "input.dll")
        assert (path.read_bytes() == damaged) == bool(reason)
        reasons.add(reason)
    assert None in reasons and len(reasons) > 1
