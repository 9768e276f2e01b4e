"""The code that a packed library registers at load time: its targets, its format, and the effect of damage."""

import random
import re

import pytest

import multidiff
from multidiff.runtime.formats import elf
from tests.builders import (
    FIXTURES,
    LZ4,
    ZSTD,
    build_compressed_bundle,
    build_fatbin,
    build_fatbin_entry,
    build_hip_bundle,
    parse_fatbin,
    read_cubin,
    write_tree,
)
from tests.core.loader.units import ALL, BUNDLE, FEATURES, UNITS, list_cache_entries, write_corrupt_copy
from tests.hosts import X86, extract_code, parse_printed_containers, select_code


@pytest.mark.parametrize(
    ("arch", "targets"),
    [
        ("9.0", "sm_90"),
        ("SM_90a", "sm_90"),
        ("8.6", "sm_80"),
        ("10.0", "sm_75"),
        ("7.0", ""),
        (" 8.0; 12.1,gfx906\r", "sm_80 sm_120 gfx906"),
        ("gfx90a", " ".join(FEATURES)),
        ("gfx90a:sramecc+:xnack-", "gfx90a:xnack-"),
        ("gfx906:xnack-", "gfx906"),
        ("gfx1100,gfx1031", "gfx1100 gfx1030"),
        ("all", ALL),
        ("9.0,19.9", ALL),
        ("gfx9999", ALL),
        ("x" * 5000, ALL),
    ],
    ids=lambda value: value[:24],
)
def test_multidiff_arch_selects_the_targets(load, arch, targets):
    load(targets, arch)


@pytest.mark.parametrize("arch", [None, "", "native", "native,9.0"])
def test_an_unknown_runtime_gets_all_code_at_load(load, arch):
    load(ALL, arch)


def test_gpus_listed_by_nvml_or_kfd_do_not_restrict_the_code(hosts, load, tmp_path):
    driver = hosts.build_mock(X86, "driver.c", "driver.so").read_bytes()
    node = b"simd_count 4\ngfx_target_version 90006\n"
    write_tree(tmp_path, {"libnvidia-ml.so.1": driver, "libcuda.so.1": driver, "kfd/1/properties": node})
    amd_variables = {
        "FAKE_KFD": tmp_path / "kfd",
        "LD_PRELOAD": hosts.build_mock(X86, "kfd_redirector.c", "kfd_redirector.so"),
    }
    load(ALL, None, FAKE_GPUS="9.0", LD_LIBRARY_PATH=tmp_path, **amd_variables)


def test_debug_output_reports_the_selection_and_its_reason(hosts, library, cache):
    cold, warm = (hosts.run(library, MULTIDIFF_DEBUG=1, MULTIDIFF_CACHE_DIR=cache).stderr.decode() for _ in range(2))
    selection = "packed.so: containers 0 to 3 for every GPU, since its code is not registered with a known CUDA runtime"
    assert re.search(
        rf"{selection}: rebuilt 16 of 16 entries, (\d+) of \1 bytes, in \d+\.\d ms; cached in {cache}", cold
    )
    assert f"{selection}: found 16 of 16" in warm and "rebuilt" not in warm
    explicit_arch_log = hosts.run(library, MULTIDIFF_DEBUG=1, MULTIDIFF_ARCH="9.0", MULTIDIFF_CACHE_SIZE=0).stderr
    assert b"for sm_90: rebuilt 4 of 16 entries" in explicit_arch_log


@pytest.mark.parametrize("repack", [False, True])
def test_vendor_compressed_code_is_registered_and_cached_compressed(hosts, tmp_path, cache, small_blocks, repack):
    small_blocks(1 << 16)
    noise = {size: random.Random(size).randbytes(size) for size in (1, 77, 200_000)}
    units = [
        *(
            build_fatbin(*(build_fatbin_entry(sm, read_cubin(sm), flags=codec) for sm in (80, 90)))
            for codec in (ZSTD, LZ4, 0)
        ),
        build_fatbin(
            build_fatbin_entry(90, noise[77], flags=ZSTD),
            build_fatbin_entry(90, noise[1]),
            build_fatbin_entry(90, noise[200_000], flags=LZ4),
        ),
        build_compressed_bundle(BUNDLE),
        *[BUNDLE] * 3,
    ]
    path = multidiff.pack(hosts.build(tmp_path / "original.so", units), tmp_path / "packed.so", repack=repack).path
    for arch, targets in (("all", ALL), ("9.0,gfx90a", " ".join(["sm_90", *FEATURES])), ("8.0,gfx906", "sm_80 gfx906")):
        for _ in range(2):
            registered_data = list(
                parse_printed_containers(hosts.run(path, MULTIDIFF_ARCH=arch, MULTIDIFF_CACHE_DIR=cache).stdout)
            )
            assert list(map(extract_code, registered_data)) == select_code(targets, units)
        assert [container[:4] for container in registered_data[4:]] == [container[:4] for container in units[4:]]
        assert [{flags for _, flags, _ in parse_fatbin(container)} for container in registered_data[:3]] == [
            {ZSTD},
            {LZ4},
            {0},
        ]
        assert len(registered_data[0]) < 1.5 * len(units[0]) and len(registered_data[4]) < 1.5 * len(units[4])


@pytest.mark.parametrize("version", [1, 2])
def test_older_compressed_bundles_keep_their_version(hosts, tmp_path, version):
    units = [build_compressed_bundle(BUNDLE, version), *[BUNDLE] * 3]
    path = multidiff.pack(hosts.build(tmp_path / "original.so", units), tmp_path / "packed.so").path
    cache = tmp_path / "cache"
    hosts.run(path, MULTIDIFF_ARCH="gfx906", MULTIDIFF_CACHE_DIR=cache)
    (entry,) = (entry_path.read_bytes() for entry_path in list_cache_entries(cache))
    registered_data = entry[entry.index(b"CCOB") :]
    assert registered_data[4] == version and [extract_code(registered_data)] == select_code("gfx906", units[:1])


@pytest.mark.parametrize(
    ("effort", "extra_fixture"),
    [
        ("default", None),
        ("default", "debug/clang-dwarf5.hsaco"),
        ("default", "bitcode/clang22-debug.bc"),
        ("best", None),
    ],
)
def test_a_library_includes_the_decoders_that_its_archive_needs(hosts, tmp_path, effort, extra_fixture):
    units = [
        *UNITS,
        *([build_hip_bundle({"gfx90a": (FIXTURES / extra_fixture).read_bytes()})] if extra_fixture else []),
    ]
    path = multidiff.pack(hosts.build(tmp_path / "original.so", units), tmp_path / "packed.so", effort=effort).path
    assert hosts.get_registered_code(path, MULTIDIFF_ARCH="all") == list(map(extract_code, units))
    (code,) = elf.parse(memoryview(path.read_bytes())).find_sections(".multidiff.text")
    assert (code.size < 350_000) == (effort == "default" and not extra_fixture)


@pytest.mark.parametrize(("section", "step"), [(".multidiff", 97), (".multidiff.plan", 1 << 30)])
def test_a_damaged_library_reports_once_and_registers_no_wrong_code(hosts, library, cache, tmp_path, section, step):
    process = hosts.run(
        write_corrupt_copy(library, section, tmp_path, step), MULTIDIFF_ARCH="all", MULTIDIFF_CACHE_DIR=cache
    )
    assert b"corrupt.so: is damaged, so its GPU code is missing" in process.stderr and process.stderr.count(b"\n") == 1
    assert list(map(extract_code, parse_printed_containers(process.stdout))) == [[]] * len(UNITS)
    assert not list_cache_entries(cache)


def test_a_damaged_block_affects_only_its_containers(hosts, tmp_path, cache):
    codes = [random.Random(seed).randbytes(50_000) for seed in range(2)]
    units = [build_fatbin(build_fatbin_entry(sm, code)) for sm, code in zip((80, 90), codes, strict=True)] + [
        BUNDLE
    ] * 3
    path = multidiff.pack(hosts.build(tmp_path / "original.so", units), tmp_path / "packed.so", effort="fast").path
    path.write_bytes(path.read_bytes().replace(codes[0][999:1099], bytes(100)))
    process = hosts.run(path, MULTIDIFF_ARCH="8.0,9.0", MULTIDIFF_CACHE_DIR=cache)
    assert list(map(extract_code, parse_printed_containers(process.stdout))) == select_code("sm_90", units)
    assert process.stderr.count(b"\n") == 1 and not list_cache_entries(cache)
