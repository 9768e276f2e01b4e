import random
import re
import struct

import pytest

from tests import builders
from tests.builders import (
    FIXTURES,
    LZ4,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    format_hip_id,
    parse_bundle,
    parse_fatbin,
    read_cubin,
    read_hsaco,
)
from tests.rewritten import read_thinned

GPUS = {"gfx90a": b"for gfx90a " * 40, "gfx1100": b"for gfx1100 " * 50}


def read_device_code(archive):
    return [(member.target, archive.read(member.name)) for member in archive.members if member.container]


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize("path", sorted(FIXTURES.glob("containers/*")), ids=lambda path: path.name)
def test_real_containers_yield_uncompressed_code(encoded, path, repack):
    archive = encoded({path.name: path.read_bytes()}, repack=repack)
    is_compressed = path.stem in ("compressed-bundle", "size", "speed")
    assert archive.members[0].exact == (not repack or not is_compressed)
    assert archive.read(path.name) == path.read_bytes() or not archive.members[0].exact
    nvidia = path.suffix == ".fatbin"
    assert archive.targets == (("compute_80", "sm_80", "sm_90a", "sm_100") if nvidia else ("gfx90a:xnack-", "gfx1100"))
    for _, code in read_device_code(archive):
        assert code.startswith((b"\x7fELF", b"BC\xc0\xde")) or b".target sm_80" in code
    archive.verify()


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize("alignment", [1, 4096])
def test_consecutive_bundles_are_found_and_thinned(encoded, tmp_path, alignment, repack):
    units, expected = [], []
    for index in range(36):
        # Magic numbers inside a payload must not be parsed as the start of the next container.
        code = {
            gpu: b"CCOB\3\0\1\0__CLANG_OFFLOAD_BUNDLE__\x50\xed\x55\xba%d" % index + data for gpu, data in GPUS.items()
        }
        plain = builders.build_hip_bundle(code, alignment=8)
        compressed = builders.build_compressed_bundle(plain, index % 3 + 1, "zlib" if index % 5 == 0 else "zstd")
        units.append(builders.pad_bytes(compressed if index % 4 else plain, alignment))
        expected += code.items()
    data = builders.build_elf([(".hip_fatbin", 1, 2, b"".join(units))])
    archive = encoded({"host.o": data}, repack=repack)
    assert read_device_code(archive) == expected
    assert read_device_code(encoded({"again.o": archive.read("host.o")})) == expected
    assert repack or archive.read("host.o") == data
    assert read_device_code(encoded({"thin.o": read_thinned(archive, tmp_path, "gfx1100")})) == expected[1::2]


@pytest.mark.parametrize(("version", "method"), [(1, "zlib"), (1, "zstd"), (2, "zlib"), (2, "zstd"), (3, "zstd")])
@pytest.mark.parametrize("repack", [False, True])
def test_rebuilt_bundle_keeps_version_and_codec(encoded, tmp_path, version, method, repack):
    data = builders.build_compressed_bundle(builders.build_hip_bundle(GPUS), version, method)
    thin = read_thinned(encoded({"k.hipfb": data}, repack=repack), tmp_path, "gfx90a")
    assert thin[:8] == data[:8]
    assert parse_bundle(thin) == {builders.HOST_ID: b"", format_hip_id("gfx90a"): GPUS["gfx90a"]}


@pytest.mark.parametrize("repack", [False, True])
def test_rebuilt_fatbin_keeps_codec_of_each_entry(encoded, tmp_path, repack):
    entries = [(80, LZ4, read_cubin(80)), (86, 0, read_cubin(86)), (90, ZSTD, read_cubin(90))]
    archive = encoded(
        {"k.fatbin": build_fatbin(*(build_fatbin_entry(sm, code, flags=flags) for sm, flags, code in entries))},
        repack=repack,
    )
    assert parse_fatbin(archive.read("k.fatbin")) == entries
    assert parse_fatbin(read_thinned(archive, tmp_path, "8.0 9.0")) == [entries[0], entries[2]]


@pytest.mark.parametrize(
    "data",
    [
        builders.build_compressed_bundle(builders.build_hip_bundle(GPUS), claimed_size=5 << 30),
        builders.build_compressed_bundle(builders.build_hip_bundle(GPUS), claimed_size=10),
        builders.build_compressed_bundle(builders.build_hip_bundle(GPUS), version=9),
        builders.build_compressed_bundle(b"no bundle inside"),
        b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<QQQQ", 1 << 60, 0, 0, 0),
        b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<QQQQ", 1, 64, 5 << 30, 0) + bytes(64),
        struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 5 << 30) + bytes(100),
        struct.pack("<IHHQ", 0xBA55ED50, 7, 16, 0),
        b"\x10\xff\x10\xad" + struct.pack("<IQQQ", 9, 5 << 30, 32, 40) + bytes(64),
    ],
)
def test_invalid_container_is_stored_unchanged(encoded, data):
    archive = encoded({"odd": data}, repack=True)
    assert archive.targets == ()
    assert archive.read() == data


def test_containers_after_an_unreadable_bundle_are_still_found(encoded):
    data = builders.build_compressed_bundle(b"no bundle inside") + builders.build_hip_bundle(GPUS) + b"trailing filler"
    archive = encoded({"mixed": data})
    assert read_device_code(archive) == list(GPUS.items())
    assert archive.read("mixed") == data


def test_undecompressible_entries_are_stored_unchanged(encoded):
    data = build_fatbin(
        build_fatbin_entry(80, b"", flags=ZSTD, stored=b"not a frame", claimed_size=100),
        build_fatbin_entry(86, b"", flags=LZ4, stored=b"\xff" * 9, claimed_size=5 << 30),
        build_fatbin_entry(
            90, b"", kind=builders.LTO, flags=ZSTD | builders.SCRAMBLED, stored=b"secret", claimed_size=9
        ),
    )
    archive = encoded({"k.fatbin": data}, repack=True)
    assert archive.read("k.fatbin") == data
    assert archive.targets == ("lto_90", "sm_80", "sm_86")


def test_offload_ids_map_to_targets(encoded, tmp_path):
    ids = {
        "hipv4-amdgcn-amd-amdhsa--gfx10-3-generic": "gfx10-3-generic",
        "hip-amdgcn-amd-amdhsa-gfx906": "gfx906",
        "openmp-amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-": "gfx90a:sramecc+:xnack-",
        "hip-amdgpu9.0a-amd-amdhsa--gfx9999": "gfx9999",
        "hip-spirv64-amd-amdhsa-unknown-amdgcnspirv": "amdgcnspirv",
        "hip-quantum-acme-none--qpu7": "qpu7",
        "openmp-x86_64-unknown-linux-gnu-": None,
    }
    archive = encoded({"k.hipfb": builders.build_bundle({name: name.encode() for name in ids})})
    assert read_device_code(archive) == [(target, name.encode()) for name, target in ids.items()]
    for arch, kept_indexes in [("gfx1032", [0, 4]), ("gfx9999", [3]), ("gfx942", [4])]:
        # Code for an unrecognised device is always kept.
        expected = {
            builders.HOST_ID,
            *(list(ids)[index] for index in kept_indexes),
            "hip-quantum-acme-none--qpu7",
            "openmp-x86_64-unknown-linux-gnu-",
        }
        assert parse_bundle(read_thinned(archive, tmp_path, arch)).keys() == expected


def test_entries_sharing_a_payload_round_trip(encoded, tmp_path):
    data = bytearray(builders.build_hip_bundle({"gfx900": b"code" * 9, "gfx906": b"code" * 9, "gfx908": b"other"}))
    first, second = (data.index(format_hip_id(gpu).encode()) - 24 for gpu in ("gfx900", "gfx906"))
    data[second : second + 8] = data[first : first + 8]
    archive = encoded({"k.hipfb": bytes(data)})
    assert archive.read("k.hipfb") == data
    assert set(parse_bundle(read_thinned(archive, tmp_path, "gfx900,gfx906")).values()) == {b"", b"code" * 9}


def test_suffixes_come_from_the_fatbin_and_repeated_targets_are_all_kept(encoded, tmp_path):
    code = (FIXTURES / "other/small-sm_100.cubin").read_bytes()
    entries = [
        build_fatbin_entry(100, code),
        build_fatbin_entry(100, code, flags=builders.SUFFIX_F),
        build_fatbin_entry(100, code + bytes(8)),
    ]
    archive = encoded({"k.fatbin": build_fatbin(*entries)})
    assert [target for target, _ in read_device_code(archive)] == ["sm_100", "sm_100f", "sm_100"]
    assert read_thinned(archive, tmp_path, "sm_100") == build_fatbin(*entries)


def test_loose_cubins_with_equal_headers_get_distinct_targets(encoded):
    files = {f"{index}.cubin": path.read_bytes() for index, path in enumerate(sorted(FIXTURES.glob("other/small*")))}
    assert [member.target for member in encoded(files).members] == ["sm_100", "sm_100a", "sm_100f"]


def test_overlapping_sections_round_trip(encoded):
    data = builders.build_elf(
        [
            (".nv_fatbin", 1, 2, build_fatbin(build_fatbin_entry(80, read_cubin(80)))),
            ("__nv_relfatbin", 1, 2, 0),
            (".text", 1, 6, 0),
        ]
    )
    archive = encoded({"host.o": data})
    assert read_device_code(archive) == [("sm_80", read_cubin(80))]
    assert archive.read("host.o") == data


def test_member_names_are_distinct_and_valid_on_windows(encoded, tmp_path):
    targets = ["gfx90a:xnack+", "gfx90a:xnack-", "gfx90a_xnack-", "GFX90A:XNACK-", "gfx1/../<x>"]
    data = builders.build_hip_bundle(
        {target: read_hsaco("gfx90a") + bytes(index) for index, target in enumerate(targets)}
    )
    archive = encoded({"k:1.hipfb": data, "k_1.hipfb-0-gfx90a_xnack+.hsaco": b"in the way"})
    names = [file.path.name for file in archive.extract(tmp_path / "code", members=True)]
    assert len({name.lower() for name in names} - {"k_1.hipfb-0-gfx90a_xnack+.hsaco"}) == len(targets)
    assert not any(re.search(r'[<>:"/\\|?*]', name) for name in names)


def test_strongly_compressed_bundle_is_thinned_in_place(encoded, tmp_path):
    rng = random.Random(0)
    text = b" ".join(rng.choices([rng.randbytes(5) for _ in range(300)], k=30_000))
    compressed = builders.build_compressed_bundle(
        builders.build_hip_bundle({"gfx90a": text, "gfx908": text + b"!"}), level=18
    )
    data = builders.build_elf([(".hip_fatbin", 1, 2, compressed + builders.build_hip_bundle({"gfx90a": b"next"}))])
    thin = read_thinned(encoded({"host.o": data}), tmp_path, "gfx90a")
    assert read_device_code(encoded({"thin.o": thin})) == [("gfx90a", text), ("gfx90a", b"next")]
