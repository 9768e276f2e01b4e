"""Packed Windows libraries and programs, under Wine."""

import os
import re
import shutil
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import multidiff
from multidiff.runtime.formats import pe
from tests.builders import (
    LZ4,
    PTX,
    ROOT,
    ZSTD,
    build_compressed_bundle,
    build_fatbin,
    build_fatbin_entry,
    build_hip_bundle,
    read_cubin,
    read_hsaco,
)
from tests.golden.packed import UNITS as GOLDEN_UNITS
from tests.hosts import ALL_TARGETS, BUNDLE, FATBIN, START, extract_code, parse_printed_containers, select_code
from tests.rewritten import pack_beside
from tests.wheels import make_wheel
from tests.windows_hosts import KINDS, SUFFIXES

UNITS = [FATBIN] * 4 + [BUNDLE] * 2
PCI = r"HKLM\System\CurrentControlSet\Enum\PCI"


def read_original(path):
    with multidiff.open(path) as archive:
        return archive.read(archive.members[0].name)


@pytest.fixture(scope="module")
def original(windows_hosts, tmp_path_factory):
    return windows_hosts.build(tmp_path_factory.mktemp("original") / "host.dll", UNITS)


@pytest.fixture(scope="module")
def packed_library(original):
    return pack_beside(original)


@pytest.fixture
def profile(wine):
    """A directory on drive C, as its Linux and Windows paths. Under Wine, everyone may delete files in /tmp."""
    drive = wine.root / "prefix" / "drive_c"
    with tempfile.TemporaryDirectory(dir=drive, prefix="J\u00fcrgen ") as directory:
        yield Path(directory), f"C:\\{Path(directory).name}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_file_behaves_as_its_original(windows_hosts, tmp_path, kind):
    original = windows_hosts.build(tmp_path / f"host{SUFFIXES[kind]}", UNITS, kind)
    path = pack_beside(original)
    assert path.stat().st_size < original.stat().st_size / 2
    assert windows_hosts.read_interface(path) == windows_hosts.read_interface(original)
    assert windows_hosts.run(path, MULTIDIFF_ARCH="all").stdout == windows_hosts.run(original).stdout
    assert windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0,gfx1100") == select_code("sm_90 gfx1100", UNITS)
    assert read_original(path) == original.read_bytes()


@pytest.mark.parametrize("golden", sorted(ROOT.glob("tests/golden/packed-*.dll")), ids=lambda path: path.name)
def test_a_golden_packed_library_still_loads(windows_hosts, tmp_path, golden):
    path = Path(shutil.copy(golden, tmp_path))
    assert windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0,gfx90a") == select_code(
        "sm_90 gfx90a", GOLDEN_UNITS
    )


def test_compressed_and_prelinked_code_is_rebuilt_and_other_code_is_unmoved(windows_hosts, tmp_path):
    compressed = build_fatbin(
        *(build_fatbin_entry(sm, read_cubin(sm), flags=flags, level=5) for sm, flags in ((80, ZSTD), (90, LZ4)))
    )
    units = [FATBIN, compressed, FATBIN, FATBIN, FATBIN, FATBIN, build_compressed_bundle(BUNDLE)]
    source = """
        CONTAINER(unit0, "__nv_relfatbin", 16) CONTAINER(unit1, "__nv_relfatbin", 16) CONTAINER(unit2, ".nv_fatbin", 16)
        static const char *const prelinked[] = {unit0, unit1, 0};
        WRAPPER(unit2, ".nvFatBinSegment", 0x466243B1, 2, unit2, prelinked)
        FATBIN(unit3) FATBIN(unit4) FATBIN(unit5) BUNDLE(unit6)"""
    original = windows_hosts.build(tmp_path / "host.pyd", units, source=source + START % "print_container(unit4)")
    path, expected = pack_beside(original), windows_hosts.get_registered_code(original)
    assert windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="all") == expected
    lengths = [len(entries) for entries in windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0,gfx1100")]
    assert lengths[:6] + lengths[7:] == [1, 1, 1, 1, 3, 1, 3]
    assert read_original(path) == original.read_bytes()


def test_the_real_cuda_runtime_receives_the_code(windows_hosts, wine, tmp_path):
    """The handle that cudart returns points at the wrapper that it accepted."""
    shutil.copy(next((wine.root / "cuda").rglob("cudart64_12.dll")), tmp_path)
    functions = ["__cudaRegisterFatBinary", "__cudaRegisterFatBinaryEnd", "cudaGetDeviceCount"]
    source = """
        IMPORTED void **__cudaRegisterFatBinary(const struct wrapper *), __cudaRegisterFatBinaryEnd(void **);
        IMPORTED int cudaGetDeviceCount(int *);
        static void with_cudart(const struct wrapper *wrapper) {
            void **handle = __cudaRegisterFatBinary(wrapper);
            __cudaRegisterFatBinaryEnd(handle);
            print_container(((const struct wrapper *)*handle)->container);
        }
        #define __hipRegisterFatBinary with_cudart
        FATBIN(unit0) FATBIN(unit1) FATBIN(unit2) FATBIN(unit3)"""
    cudart = windows_hosts.import_library("cudart64_12.dll", functions, tmp_path)
    original = windows_hosts.build(tmp_path / "host.dll", [FATBIN] * 4, "dll", cudart, source=source)
    assert (
        list(parse_printed_containers(windows_hosts.run(pack_beside(original), MULTIDIFF_ARCH="all").stdout))
        == [FATBIN] * 4
    )


def test_the_registry_devices_select_the_code(windows_hosts, wine, packed_library, tmp_path):
    """All machines are in one test, since tests share the registry."""
    display, audio = "030000", "040300"
    ampere, hopper, radeon = ("10DE&DEV_20B0", display), ("10DE&DEV_2330", "030200"), ("1002&DEV_744C", display)
    nvidia, amd = "sm_80 sm_90 sm_120", "gfx906 gfx90a gfx942 gfx1100"
    machines = [
        ([("8086&DEV_A780", display)], {}, ALL_TARGETS),
        ([hopper, ("10DE&DEV_22BA", audio)], {}, f"sm_90 {amd}"),
        ([hopper, ampere, radeon, ("1002&DEV_1478", "060400")], {}, "sm_80 sm_90 gfx1100"),
        ([hopper, radeon], {"MULTIDIFF_ARCH": "native;12.0"}, "sm_90 sm_120 gfx1100"),
        ([hopper, ("10DE&DEV_7777", display), radeon, ("1002&DEV_7777", None)], {}, ALL_TARGETS),
        ([hopper, radeon, ("1414&DEV_008E", "030200")], {}, ALL_TARGETS),
        ([("10DE&DEV_2B85", display), ("1002&DEV_73A8", display)], {}, f"sm_120 {amd}"),
        ([("10DE&DEV_13BF", display), ("1002&DEV_73F0", display)], {}, f"{nvidia} gfx1100"),
        ([hopper, ("1002&DEV_73FF", display)], {}, "sm_90"),
    ]
    try:
        for devices, variables, targets in machines:
            lines = ["REGEDIT4", f"[-HKEY_LOCAL_MACHINE{PCI[4:]}]"]
            for device_id, class_code in devices:
                ids = f"PCI\\VEN_{device_id}\0PCI\\VEN_{device_id}&CC_{class_code}\0\0".encode()
                lines.append(f"[HKEY_LOCAL_MACHINE{PCI[4:]}\\VEN_{device_id}&SUBSYS_00000000&REV_A1\\4&1&0&0008]")
                lines += [f'"HardwareID"=hex(7):{ids.hex(",")}'] * bool(class_code)
            (tmp_path / "cards.reg").write_text("\r\n".join([*lines, ""]))
            assert not wine("reg", "import", "cards.reg", cwd=tmp_path).returncode
            assert windows_hosts.get_registered_code(packed_library, **variables) == select_code(targets, UNITS), (
                devices,
                variables,
            )
        assert b" for gfx1031, gfx1032: " in windows_hosts.run(packed_library, MULTIDIFF_DEBUG=1).stderr
    finally:
        wine("reg", "delete", PCI, "/f")
    assert windows_hosts.get_registered_code(packed_library) == select_code(ALL_TARGETS, UNITS)


def test_fallback_code_is_rebuilt_because_the_runtime_chooses_later(windows_hosts, tmp_path):
    """ZLUDA, a new GPU and CUDA_FORCE_PTX_JIT need PTX, and HSA_OVERRIDE_GFX_VERSION needs another GPU's code."""
    cubins = [build_fatbin_entry(sm, read_cubin(sm)) for sm in (80, 90)]
    fatbin = build_fatbin(*cubins, *(build_fatbin_entry(sm, b".target sm_%d\n" % sm, PTX) for sm in (52, 75, 120)))
    bundle = build_hip_bundle(
        {"gfx906": read_hsaco("gfx906"), "gfx90a": read_hsaco("gfx90a"), "gfx1100": read_hsaco("gfx1100")}
        | {"amdgcnspirv": b"\x03\x02\x23\x07 SPIR-V"}
    )
    units = [fatbin] * 6 + [bundle] * 2
    path = pack_beside(windows_hosts.build(tmp_path / "host.dll", units))
    expected = select_code("sm_90 sm_52 sm_75 sm_120 gfx906 gfx90a amdgcnspirv", units)
    assert [len(entries) for entries in expected[-3:]] == [4, 3, 3]
    assert windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="9.0,gfx90a") == expected


def test_wrappers_in_sections_whose_truncated_names_are_equal_are_all_found(windows_hosts, tool, tmp_path):
    source = """
        #define TILE(name) CONTAINER(name, ".nv_fatbin", 16) WRAPPER(name, ".nvFatBinSegmentAlt", 0x466243B1, 1, name)
        FATBIN(unit0) TILE(unit1) FATBIN(unit2) TILE(unit3)"""
    original = windows_hosts.build(tmp_path / "host.dll", [FATBIN] * 4, source=source)
    assert tool("llvm-objdump-22", "-h", original).count(" .nvFatBi ") == 2
    received = windows_hosts.get_registered_code(pack_beside(original), MULTIDIFF_ARCH="9.0")
    assert received == select_code("sm_90", [FATBIN] * 4)


def test_the_code_is_cached_checked_and_evicted(windows_hosts, packed_library, profile):
    directory, name = profile
    code = directory / "multidiff" / "code"

    def load_library(arch="9.0,gfx1100", **variables):
        environment = {
            "MULTIDIFF_CACHE_DIR": f"{name}\\multidiff",
            "MULTIDIFF_CACHE_SIZE": None,
            "MULTIDIFF_DEBUG": 1,
            **variables,
        }
        process = windows_hosts.run(packed_library, defines=["-DFOLLOW"], MULTIDIFF_ARCH=arch, **environment)
        received = list(map(extract_code, parse_printed_containers(process.stdout)))[: len(UNITS)]
        assert received == select_code(arch.replace("9.0", "sm_90").replace("8.0", "sm_80").replace(",", " "), UNITS)
        return re.findall(r": (found|rebuilt) .*(; cached|; not cached|no private cache)", process.stderr.decode())

    assert load_library() == [("rebuilt", "; cached")] * 2
    assert load_library() == load_library() == [("found", "; cached")] * 2
    cache_entries = [path for path in code.iterdir() if not path.suffix]
    for cache_entry in cache_entries:
        with cache_entry.open("r+b") as file:
            file.seek(-100, os.SEEK_END)
            file.write(b"rot")
    assert len(cache_entries) == 2 and load_library() == [("rebuilt", "; cached")] * 2
    assert load_library("8.0,gfx906,gfx90a,gfx942", MULTIDIFF_CACHE_SIZE="400kB") == [("rebuilt", "; cached")] * 2
    assert sum(path.stat().st_size for path in code.iterdir()) <= 400_000 and not all(map(Path.exists, cache_entries))
    assert load_library(MULTIDIFF_CACHE_DIR=f"{name}\\chosen\\..\\other\\") == [("rebuilt", "; cached")] * 2
    assert (directory / "other" / "code").is_dir()
    for shared in (code, directory):
        shared.chmod(0o777)
        assert load_library() == [("rebuilt", "no private cache")] * 2
        shared.chmod(0o700)
    for unusable in ("Q:\\nowhere", "\\\\server\\share"):
        assert load_library(MULTIDIFF_CACHE_DIR=unusable) == [("rebuilt", "no private cache")] * 2


def test_the_default_cache_is_in_the_local_profile(windows_hosts, packed_library):
    messages = windows_hosts.run(
        packed_library, MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_SIZE="1MB", MULTIDIFF_DEBUG=1
    ).stderr
    assert re.search(rb"cached in C:/users/.*/AppData/Local/multidiff/code", messages)


def test_it_loads_with_little_stack_left_and_again_after_unloading(windows_hosts, packed_library):
    received = windows_hosts.get_registered_code(
        packed_library, packed_library, defines=["-DDEEP=60000"], MULTIDIFF_ARCH="9.0"
    )
    assert received == select_code("sm_90", UNITS * 2)
    assert windows_hosts.run(packed_library, defines=["-DFOLLOW"], MULTIDIFF_ARCH="all").stdout.count(FATBIN) == 8


def test_a_damaged_file_logs_an_error_and_registers_no_code(windows_hosts, packed_library, tmp_path):
    data = bytearray(packed_library.read_bytes())
    (archive,) = (section for section in pe.parse(memoryview(data)).sections if section.name == ".mdiff")
    data[archive.offset : archive.offset + archive.size] = bytes(archive.size)
    (tmp_path / "damaged.dll").write_bytes(data)
    process = windows_hosts.run(tmp_path / "damaged.dll", MULTIDIFF_ARCH="all")
    assert re.fullmatch(r"multidiff: .*damaged.dll: .*GPU code is missing.*\n", process.stderr.decode())
    assert not any(map(extract_code, list(parse_printed_containers(process.stdout))[:4]))


def test_signatures_are_dropped_only_on_request_and_a_packed_file_can_be_signed(windows_hosts, original, tmp_path):
    signed = windows_hosts.signed(Path(shutil.copy(original, tmp_path)))
    assert "signed" in multidiff.pack(signed, tmp_path / "same.dll").libraries[0].reason
    resigned = windows_hosts.signed(pack_beside(signed, drop_signatures=True))
    assert windows_hosts.get_registered_code(resigned, MULTIDIFF_ARCH="all") == select_code(ALL_TARGETS, UNITS)
    assert read_original(resigned) == signed.read_bytes()
    assert "signed" in multidiff.thin(resigned, tmp_path / "thin.dll", arch="9.0").libraries[0].reason
    assert multidiff.unpack(resigned, tmp_path / "unpacked.dll").path.read_bytes() == signed.read_bytes()


def test_an_unsafe_file_is_left_unchanged_with_the_reason(windows_hosts, original, tmp_path):
    data = original.read_bytes()
    signature = pe.parse(memoryview(data)).signature
    files = {
        "no table of call targets": windows_hosts.build(
            tmp_path / "guarded.dll", UNITS, "dll", "/guard:cf"
        ).read_bytes(),
        "only with a signature": windows_hosts.build(tmp_path / "i.dll", UNITS, "dll", "/integritycheck").read_bytes(),
        "appended": data + b"a payload",
        "another machine": data[: signature + 4] + b"\x64\xaa" + data[signature + 6 :],
        "no entry point": data[: signature + pe.ENTRY_AT] + bytes(4) + data[signature + pe.ENTRY_AT + 4 :],
    }
    for reason, contents in files.items():
        (tmp_path / "input.dll").write_bytes(contents)
        result = multidiff.pack(tmp_path / "input.dll", tmp_path / "output.dll", force=True)
        assert reason in result.libraries[0].reason and result.path.read_bytes() == contents


def test_an_edited_packed_file_gives_a_library_with_its_host_code(windows_hosts, tool, tmp_path):
    path = pack_beside(windows_hosts.build(tmp_path / "host.dll", UNITS, "dll-with-symbols"))
    tool("llvm-strip-22", path)
    assert windows_hosts.get_registered_code(path, MULTIDIFF_ARCH="8.0,gfx1100") == select_code("sm_80 gfx1100", UNITS)
    with multidiff.open(path) as archive:
        thin = archive.extract_file(tmp_path / "thin.dll", arch=["9.0", "gfx90a"]).path
    assert windows_hosts.get_registered_code(thin, MULTIDIFF_ARCH="8.0") == select_code("sm_90 gfx90a", UNITS)
    unpacked = multidiff.unpack(path, tmp_path / "unpacked.dll").path
    assert windows_hosts.get_registered_code(unpacked, MULTIDIFF_ARCH="8.0") == select_code(ALL_TARGETS, UNITS)
    repacked = multidiff.pack(unpacked, tmp_path / "repacked.dll").path
    assert windows_hosts.get_registered_code(repacked, MULTIDIFF_ARCH="8.0") == select_code("sm_80", UNITS)


def test_the_libraries_of_a_wheel_are_packed(windows_hosts, tmp_path):
    library = windows_hosts.build(tmp_path / "host.dll", UNITS * 3).read_bytes()
    wheel = make_wheel(tmp_path / "demo-1.0-py3-none-win_amd64.whl", {"demo/a.pyd": library, "demo/b.dll": library})
    result = multidiff.pack(wheel, directory=tmp_path / "dist", effort="fast")
    assert [outcome.reason for outcome in result.libraries] == [None] * 2 and not result.added
    with zipfile.ZipFile(result.path) as unpacked:
        unpacked.extractall(tmp_path / "site")
    assert windows_hosts.get_registered_code(tmp_path / "site/demo/a.pyd", MULTIDIFF_ARCH="all") == select_code(
        ALL_TARGETS, UNITS * 3
    )


def test_concurrent_processes_share_one_cache_entry(windows_hosts, packed_library, profile):
    variables = {"MULTIDIFF_ARCH": "9.0", "MULTIDIFF_CACHE_DIR": profile[1], "MULTIDIFF_CACHE_SIZE": None}
    windows_hosts.run(packed_library)
    with ThreadPoolExecutor(4) as pool:
        received = list(pool.map(lambda _: windows_hosts.get_registered_code(packed_library, **variables), range(4)))
    assert received == [select_code("sm_90", UNITS)] * 4
    assert {path.suffix for path in (profile[0] / "code").iterdir()} == {"", ".receipt"}


def test_pack_thin_and_extract_run_on_windows(windows_hosts, wine, original, tmp_path):
    shutil.copy(original, tmp_path)
    commands = [
        "pack host.dll --fast -o packed.dll",
        "thin host.dll --arch 9.0,gfx90a -o thin.dll",
        "extract packed.dll -o again.dll",
    ]
    for command in commands:
        process = wine.python("-m", "multidiff", *command.split(), cwd=tmp_path)
        assert not process.returncode, process.stderr
    assert (tmp_path / "again.dll").read_bytes() == original.read_bytes()
    assert windows_hosts.get_registered_code(tmp_path / "thin.dll") == select_code("sm_90 gfx90a", UNITS)
    assert windows_hosts.get_registered_code(tmp_path / "packed.dll", MULTIDIFF_ARCH="9.0") == select_code(
        "sm_90", UNITS
    )
