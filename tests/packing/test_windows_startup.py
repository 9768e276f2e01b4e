"""Packed Windows files with TLS callbacks or Control Flow Guard."""

import re

import pytest

import multidiff
from multidiff.runtime.formats import pe
from multidiff.runtime.hosts.pe.file import LinkedPe
from tests.hosts import ALL_TARGETS, FATBIN, extract_code, parse_printed_containers, select_code
from tests.rewritten import pack_beside
from tests.windows_hosts import KINDS, SOURCES, SUFFIXES

UNITS = [FATBIN] * 4
UNIT_SOURCE = "FATBIN(unit0) FATBIN(unit1) FATBIN(unit2) FATBIN(unit3)"
# Process attach, thread attach, thread detach and process detach, for each of the two callbacks.
EVENTS = b"a1 b1 a2 b2 a3 b3 a0 b0 "
GUARD_TABLES = {
    "linker's table": "LOAD_CONFIG(__guard_fids_table, __guard_fids_count, __guard_flags)",
    # MSVC appends a byte of flags to each row, and lld does not.
    "table with flags": r"""LOAD_CONFIG(targets, 2, 0x10000500)
        __asm__(".section .rdata; targets: .rva answer; .byte 2; .rva start_library; .byte 0; .text");""",
}


def run_and_extract_code(windows_hosts, path, **options):
    process = windows_hosts.run(path, **options)
    return process.stderr, list(map(extract_code, parse_printed_containers(process.stdout)))


def build_guarded_library(windows_hosts, path, table):
    source = UNIT_SOURCE + "\n" + GUARD_TABLES[table]
    options = ["-DTLS", "-Xclang", "-cfguard-no-checks"]
    return windows_hosts.build(path, UNITS, "dll-with-symbols", "/guard:cf", source=source, compiler_options=options)


@pytest.fixture(scope="module")
def guarded_original(windows_hosts, tmp_path_factory):
    return build_guarded_library(windows_hosts, tmp_path_factory.mktemp("guarded") / "host.dll", "linker's table")


@pytest.fixture(scope="module")
def guarded_packed(guarded_original):
    return pack_beside(guarded_original)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "dll-with-symbols"])
def test_every_tls_callback_runs_once_per_event_and_sees_the_code(windows_hosts, tmp_path, kind):
    original = windows_hosts.build(tmp_path / f"host{SUFFIXES[kind]}", UNITS, kind, compiler_options=["-DTLS"])
    path, expected = pack_beside(original), windows_hosts.run(original)
    actual = windows_hosts.run(path, MULTIDIFF_ARCH="all")
    assert expected.stderr.startswith(EVENTS[:18]) and expected.stdout.count(FATBIN) >= 6 + len(UNITS)
    assert (actual.stderr, actual.stdout) == (expected.stderr, expected.stdout)
    assert windows_hosts.run(path, MULTIDIFF_ARCH="9.0", MULTIDIFF_DEBUG=1).stderr.count(b": rebuilt ") == 1
    assert multidiff.unpack(path, tmp_path / "unpacked").path.read_bytes() == original.read_bytes()


def test_a_library_with_tls_callbacks_frees_its_code_and_loads_again(windows_hosts, guarded_packed):
    process = windows_hosts.run(guarded_packed, guarded_packed, defines=["-DFOLLOW"], MULTIDIFF_ARCH="all")
    assert process.stderr == EVENTS * 2 and process.stdout.count(FATBIN) == 2 * (8 + 2 * len(UNITS))


def test_the_loader_runs_on_a_fiber_in_a_tls_callback(windows_hosts, guarded_packed):
    actual = run_and_extract_code(windows_hosts, guarded_packed, defines=["-DDEEP=60000"], MULTIDIFF_ARCH="9.0")
    assert actual == (EVENTS, select_code("sm_90", [FATBIN] * 12))


def test_a_library_with_the_mingw_runtime_is_packed(windows_hosts, tool, tmp_path):
    """MinGW's runtime has TLS callbacks, and its entry point runs the constructors."""
    (tmp_path / "unit").write_bytes(FATBIN)
    units = (
        f"""extern const char unit{index}[];
        __asm__(".section .nv_fatb,\\"dr\\"; .balign 16; unit{index}: .incbin \\"unit\\"; .text");
        WRAPPER(unit{index}, ".nvFatBi", 0x466243B1, 1, unit{index})"""
        for index in range(len(UNITS))
    )
    (tmp_path / "host.c").write_text("\n".join(['#include "host.h"', *units]))
    options = ["-shared", "-s", "-Dstart_library=DllMain", f"-I{SOURCES}", windows_hosts.directory / "runtime.dll"]
    tool("x86_64-w64-mingw32-gcc", "host.c", *options, "-o", "host.dll", cwd=tmp_path)
    assert LinkedPe(pe.parse(memoryview((tmp_path / "host.dll").read_bytes()))).find_first_tls_callback()
    received = windows_hosts.get_registered_code(pack_beside(tmp_path / "host.dll"), MULTIDIFF_ARCH="9.0")
    assert received == select_code("sm_90", UNITS)


def test_thin_unpack_and_verify_take_a_packed_file(windows_hosts, tool, guarded_original, guarded_packed, tmp_path):
    multidiff.verify(guarded_packed, against=guarded_original)
    tool("llvm-strip-22", guarded_packed, "-o", tmp_path / "edited.dll")
    for path in (guarded_original, guarded_packed, tmp_path / "edited.dll"):
        thin = multidiff.thin(path, tmp_path / "thin.dll", arch="9.0", force=True).path
        actual = run_and_extract_code(windows_hosts, thin, MULTIDIFF_ARCH="8.0", MULTIDIFF_DEBUG=1)
        assert actual == (EVENTS, select_code("sm_90", [FATBIN] * 12))
    unpacked = multidiff.unpack(tmp_path / "edited.dll", tmp_path / "unpacked.dll").path
    actual = run_and_extract_code(windows_hosts, unpacked, MULTIDIFF_ARCH="8.0", MULTIDIFF_DEBUG=1)
    assert actual == (EVENTS, select_code(ALL_TARGETS, [FATBIN] * 12))


def test_verify_rejects_a_file_whose_loader_windows_would_skip_or_block(guarded_original, guarded_packed, tmp_path):
    data = guarded_packed.read_bytes()
    file, original = (LinkedPe(pe.parse(memoryview(contents))) for contents in (data, guarded_original.read_bytes()))
    slots = {
        "first TLS callback": file.find_first_tls_callback().slot,
        "Control Flow Guard table": file.image.directories[pe.LOAD_CONFIG].start + 136,
    }
    for message, slot in slots.items():
        offset = file.get_file_offset(slot)
        (tmp_path / "damaged.dll").write_bytes(data[:offset] + original.image.read_bytes(slot, 8) + data[offset + 8 :])
        with pytest.raises(multidiff.MultidiffError, match=message):
            multidiff.verify(tmp_path / "damaged.dll")


@pytest.mark.parametrize("table", GUARD_TABLES)
def test_llvm_finds_every_call_target_in_the_guard_table(windows_hosts, tool, tmp_path, table):
    """Wine does not enforce Control Flow Guard, so LLVM's tools check the rules that Microsoft documents."""
    original = build_guarded_library(windows_hosts, tmp_path / "host.dll", table)
    path = pack_beside(original)
    old_config, new_config = (tool("llvm-readobj-22", "--coff-load-config", file) for file in (original, path))
    old_rows, new_rows = (
        re.search(r"GuardFidTable \[\n(.*?)\n]", config, re.DOTALL)[1].splitlines()
        for config in (old_config, new_config)
    )
    assert len(old_rows) >= 2 and new_rows[: len(old_rows)] == old_rows
    assert re.search(r"GuardFlags.*", new_config)[0] == re.search(r"GuardFlags.*", old_config)[0]
    added = [int(row, 16) for row in new_rows[len(old_rows) :]]
    assert added == sorted(set(added)) and added[0] > int(old_rows[-1].split()[0], 16)

    headers = tool("llvm-readobj-22", "--file-headers", "--coff-tls-directory", path)
    base, entry, callbacks = (
        int(re.search(rf"{name}: (\w+)", headers)[1], 16)
        for name in ("ImageBase", "AddressOfEntryPoint", "AddressOfCallBacks")
    )
    assert "IMAGE_DLL_CHARACTERISTICS_GUARD_CF" in headers
    callback = pe.parse(memoryview(path.read_bytes())).read_integer(callbacks - base, 8)
    assert entry % 16 == callback % 16 == 0
    code = tool("llvm-objdump-22", "--disassemble", "--section=.mdtext", path)
    start = int(re.search(r"^(\w+) <", code, re.MULTILINE)[1], 16)
    computed = {int(address, 16) for address in re.findall(r"\tleaq\t.*\(%rip\).*# (0x\w+)", code)}
    functions = {address for address in computed if start <= address < base + entry}
    assert functions and set(added) == {base + entry, callback, *functions}
