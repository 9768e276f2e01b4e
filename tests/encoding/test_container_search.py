"""Tests for containers outside the named sections, and in kpack files, COFF objects and Mach-O universal files."""

import ctypes
import random
import re
import struct

import msgpack as reference
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import multidiff
import multidiff.runtime.containers.fatbin
from multidiff.runtime.errors import Malformed
from multidiff.runtime.formats import msgpack
from tests import builders
from tests.builders import (
    FIXTURES,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    parse_bundle,
    parse_fatbin,
    read_cubin,
    read_hsaco,
)
from tests.rewritten import read_thinned

NOISE = random.Random(0).randbytes(1001)
FATBIN = build_fatbin(build_fatbin_entry(80, read_cubin(80)), build_fatbin_entry(90, read_cubin(90)))
BUNDLE = builders.build_hip_bundle({gpu: read_hsaco(gpu) for gpu in ("gfx90a", "gfx942")})
PROGBITS, WRITE_AND_ALLOC, ALLOC_AND_EXECUTE = 1, 3, 6


def build_host(contents, name=".ldata", flags=WRITE_AND_ALLOC):
    return builders.build_elf([(name, PROGBITS, flags, contents)])


def list_targets(archive):
    return [member.target for member in archive.members if member.container]


@pytest.mark.parametrize("name", [".ldata", ".cask_resource", ".rodata", ".nv_fatbin"])
def test_containers_are_found_among_other_data(encoded, name):
    data = build_host(NOISE + FATBIN + NOISE + BUNDLE + b"!" + builders.build_compressed_bundle(BUNDLE) + FATBIN, name)
    archive = encoded({"k.o": data})
    assert list_targets(archive) == ["sm_80", "sm_90", *["gfx90a", "gfx942"] * 2, "sm_80", "sm_90"]
    assert archive.read("k.o") == data


# The payloads are text, because cubins in an invalid fatbin would still be detected as bare code.
TEXT_FATBIN = build_fatbin(build_fatbin_entry(80, b"some code"), build_fatbin_entry(90, b"more code"))


@pytest.mark.parametrize(
    "data",
    [
        build_host(FATBIN, ".text", ALLOC_AND_EXECUTE),
        build_host(TEXT_FATBIN[:-1]),
        build_host(TEXT_FATBIN[:8] + struct.pack("<Q", len(TEXT_FATBIN) - 8) + TEXT_FATBIN[16:] + NOISE),
        build_host(build_fatbin() + NOISE),
        build_host(b"__CLANG_OFFLOAD_BUNDLE__\0CCOB\0\x50\xed\x55\xba\x10\xff\x10\xad" + NOISE),
        build_host(builders.build_compressed_bundle(BUNDLE)[:-9] + NOISE),
        build_host(builders.build_hip_bundle({"gfx90a": b"a", "gfx942": b"b"})[:-2] + b"?b"),
    ],
    ids=["code", "truncated", "wrong size", "empty", "bare magics", "bad frame", "data between entries"],
)
def test_false_signature_match_is_plain_data(encoded, data):
    archive = encoded({"k.o": data}, effort="fast")
    assert list_targets(archive) == [] and archive.read() == data


def test_a_container_inside_an_entry_is_not_found_twice(encoded):
    assert list_targets(encoded({"k.o": build_host(build_fatbin(build_fatbin_entry(75, FATBIN)))})) == ["sm_75"]


def test_false_signature_matches_are_bounded(encoded, monkeypatch):
    module = multidiff.runtime.containers.fatbin
    parse, attempts = module.parse, []
    monkeypatch.setattr(module, "parse", lambda *arguments: attempts.append(1) or parse(*arguments))
    encoded({"k.o": build_host((FATBIN[:8] + struct.pack("<Q", 1000)) * 10_000)}, effort="fast")
    assert 0 < len(attempts) < 100


@pytest.fixture
def library(tool, tmp_path):
    """Return a builder of a library whose symbol `blob` is a container followed by other data."""

    def build(container, *more_lines):
        (tmp_path / "blob").write_bytes(container + NOISE)
        lines = ['.section .ldata,"aw"', '.globl blob; blob: start: .incbin "blob"', *more_lines]
        (tmp_path / "host.s").write_text("\n".join([*lines, '.section .note.GNU-stack,"",@progbits', ""]))
        tool("clang-22", "host.s", "-shared", "-o", "libhost.so", cwd=tmp_path)
        return (tmp_path / "libhost.so").read_bytes()

    return build


def load_blob(path, size):
    return bytes((ctypes.c_char * size).in_dll(ctypes.CDLL(str(path)), "blob"))


@pytest.mark.parametrize("repack", [False, True])
@pytest.mark.parametrize("arch", ["8.0", "9.0", "8.0,9.0"])
def test_pinned_container_is_thinned_in_place(encoded, library, tmp_path, arch, repack):
    # A fast level cannot recompress these entries to the same size, and dropping the first one frees almost no space.
    code = {75: b"tiny", 80: read_cubin(80), 90: read_cubin(90)}
    container = build_fatbin(*(build_fatbin_entry(sm, data, flags=ZSTD, level=19) for sm, data in code.items()))
    archive = encoded({"libhost.so": library(container)}, repack=repack)
    blob = load_blob(archive.extract_file(tmp_path / "thin.so", arch=arch).path, len(container + NOISE))
    assert {sm: data for sm, _, data in parse_fatbin(blob)} == {
        sm: data for sm, data in code.items() if f"{sm / 10}" in arch
    }
    assert blob.endswith(NOISE)


def test_relinking_reclaims_space_freed_in_pinned_container(encoded, library, tmp_path):
    container = build_fatbin(build_fatbin_entry(80, b"kept"), build_fatbin_entry(90, b"dropped!" * 50_000))
    (tmp_path / "wrapped").write_bytes(container)
    wrapped = ['.section .nv_fatbin,"a"; .balign 8; code: .incbin "wrapped"']
    data = library(container, *wrapped, '.section .nvFatBinSegment,"aw"; .long 0x466243B1, 1; .quad code, 0')
    thin = encoded({"libhost.so": data}, effort="fast").extract_file(tmp_path / "thin.so", arch="8.0")
    assert thin.size < len(container) / 2
    blob = load_blob(thin.path, len(container + NOISE))
    assert [sm for sm, _, _ in parse_fatbin(blob)] == [80] and blob.endswith(NOISE)


@pytest.mark.parametrize("reference", [".data; .quad start + 80", ".globl inside; inside = start + 80"])
def test_container_with_interior_reference_is_not_thinned(encoded, library, tmp_path, reference):
    data = library(FATBIN, reference)
    archive = encoded({"libhost.so": data})
    assert read_thinned(archive, tmp_path, "9.0") == data
    assert archive.read(arch="9.0") == read_cubin(90)


def test_loaded_offload_binaries_are_not_thinned(encoded, tmp_path):
    data = (FIXTURES / "containers/offload-binary.o").read_bytes()
    binaries = data[data.index(b"\x10\xff\x10\xad") :]
    for name in (".llvm.offloading", ".data"):
        archive = encoded({"k.o": build_host(binaries, name)})
        assert len(list_targets(archive)) == 2 and read_thinned(archive, tmp_path, "gfx1100") == build_host(
            binaries, name
        )


KERNELS = {
    ("lib/libfoo.so#0", "gfx90a"): read_hsaco("gfx90a"),
    ("lib/libfoo.so#0", "gfx942"): read_hsaco("gfx942"),
    ("lib/libfoo.so#1", "gfx90a"): read_hsaco("gfx90a") + b"second",
    ("lib/libfoo.so#1", "gfx9-4-generic"): read_hsaco("gfx942") + b"generic",
}


def read_kpack_kernels(data):
    table = reference.unpackb(data[struct.unpack_from("<Q", data, 8)[0] :])
    objects = [data[blob["offset"] :][: blob["size"]] for blob in table.get("blobs", [])]
    if table["compression_scheme"] != "none":
        frames = data[table["zstd_offset"] :][: table["zstd_size"]]
        count, frames = int.from_bytes(frames[:4], "little"), frames[4:]
        for _ in range(count):
            end = 4 + int.from_bytes(frames[:4], "little")
            objects, frames = [*objects, zstandard.decompress(frames[4:end])], frames[end:]
        assert not frames
    rows = {(binary, gpu): row for binary, by_gpu in table["toc"].items() for gpu, row in by_gpu.items()}
    assert sorted(table["gfx_arches"]) == sorted({gpu for _, gpu in rows})
    assert all(row["metadata"] == builders.KPACK_METADATA for row in rows.values()) and len(rows) == len(objects)
    return {key: objects[row["ordinal"]] for key, row in rows.items()}


@pytest.mark.parametrize(("compressed", "repack"), [(False, False), (True, False), (True, True)])
def test_kpack_files_round_trip_and_thin(encoded, tmp_path, compressed, repack):
    data = builders.build_kpack(KERNELS, compressed)
    archive = encoded({"foo.kpack": data}, repack=repack)
    assert [archive.read(member.name) for member in archive.members[1:]] == list(KERNELS.values())
    assert read_kpack_kernels(archive.read("foo.kpack")) == KERNELS
    assert repack or archive.read("foo.kpack") == data
    expected = {key: code for key, code in KERNELS.items() if key[1] != "gfx90a"}
    assert read_kpack_kernels(read_thinned(archive, tmp_path, "gfx942")) == expected


def test_kpack_files_of_one_processor_are_all_selected(encoded, tmp_path):
    gpus = ("gfx90a", "gfx90a:xnack-", "gfx942")
    files = {
        f"foo_{gpu}.kpack": builders.build_kpack({(f"lib#{n}", gpu): read_hsaco(gpu[:6])}) for n, gpu in enumerate(gpus)
    }
    encoded(files).extract(tmp_path / "out", "gfx90a:xnack-")
    assert builders.read_tree(tmp_path / "out") == {name: data for name, data in files.items() if "gfx90a" in name}


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
    | st.builds(reference.ExtType, st.integers(0, 127), st.binary())
    | st.sampled_from(["x" * 300, b"x" * 70_000, list(range(300)), dict.fromkeys(range(20))]),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)  # fmt: skip


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_messagepack_round_trip_matches_reference(value):
    data = reference.packb(value)
    assert msgpack.pack(msgpack.unpack(data)) == data
    with pytest.raises(Malformed):
        msgpack.unpack(data[:-1])


def read_windows_object(name):
    return (FIXTURES / f"windows/{name}.obj").read_bytes()


def test_a_coff_object_thins_and_links(encoded, tool, tmp_path):
    (tmp_path / "k.obj").write_bytes(data := read_windows_object("bundle"))
    tool("llvm-lib-22", "/out:k.lib", "k.obj", cwd=tmp_path)
    for name, contents in {"k.obj": data, "k.lib": (tmp_path / "k.lib").read_bytes()}.items():
        archive = encoded({name: contents})
        assert sorted(list_targets(archive)) == ["gfx1100", "gfx90a:xnack-"] and archive.read(name) == contents
        thin = archive.extract_file(tmp_path / f"thin-{name}", arch="gfx90a").path.name
        link = ["/dll", "/noentry", "/nodefaultlib", "/force:unresolved", "/wholearchive", "/out:k.dll"]
        tool("lld-link-22", *link, thin, cwd=tmp_path)
        linked = (tmp_path / "k.dll").read_bytes()
        code = parse_bundle(linked[linked.index(b"__CLANG_OFFLOAD_BUNDLE__") :]).values()
        assert list(filter(None, code)) == [archive.read(arch="gfx90a")]


@pytest.mark.parametrize("form", ["bundle-sections", "offload-binary"])
def test_vendor_tools_read_thinned_coff_object(encoded, tool, tmp_path, form):
    read_thinned(encoded({"k.obj": read_windows_object(form)}), tmp_path, "gfx90a")
    if form == "bundle-sections":
        listing = tool("clang-offload-bundler-22", "-list", "-type=o", f"-input={tmp_path / 'thin'}")
    else:
        listing = tool("llvm-objdump-22", "--offloading", "thin", cwd=tmp_path)
    assert re.findall(r"gfx\w+", listing) == ["gfx90a"]


def test_bigobj_coff_containers_are_found(encoded):
    data = read_windows_object("bundle")
    machine, count, timestamp, symbols, symbol_count = struct.unpack_from("<HHIII", data)
    rows = bytearray(data[20 : 20 + 40 * count])
    for field in range(20, len(rows), 40):
        offset = struct.unpack_from("<I", rows, field)[0]
        struct.pack_into("<I", rows, field, offset and offset + 36)
    class_id = bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")
    header = struct.pack("<4HI16s16x3I", 0, 0xFFFF, 2, machine, timestamp, class_id, count, symbols + 36, 0)
    big = header + rows + data[20 + len(rows) : symbols] + data[symbols + 18 * symbol_count :]
    assert sorted(list_targets(encoded({"k.obj": big}))) == ["gfx1100", "gfx90a:xnack-"]


@pytest.mark.parametrize("width", [[], ["-fat64"]])
def test_thinned_universal_file_matches_lipo(encoded, tool, tmp_path, width):
    (tmp_path / "k.c").write_text("int answer(void) { return 42; }")
    for machine in ("x86_64", "arm64"):
        tool("clang-22", "-target", f"{machine}-apple-macos", "-c", "k.c", "-o", machine, cwd=tmp_path)
    tool("llvm-lipo-22", "-create", *width, "x86_64", "arm64", "-output", "both", cwd=tmp_path)
    data = (tmp_path / "both").read_bytes()
    archive = encoded({"libk.dylib": data})
    assert sorted(archive.targets) == ["aarch64", "x86_64"] and archive.read() == data
    for machine in ("x86_64", "arm64"):
        tool("llvm-lipo-22", "-create", *width, machine, "-output", "one", cwd=tmp_path)
        assert read_thinned(archive, tmp_path, machine) == (tmp_path / "one").read_bytes()
        assert archive.read(arch=machine) == (tmp_path / machine).read_bytes()


def test_a_universal_file_is_never_emptied(encoded, tmp_path):
    universal = builders.build_universal({0x01000007: b"intel", 0x0100000C: b"arm"})
    archive = encoded({"libk.dylib": universal, "k.hipfb": BUNDLE})
    archive.extract(tmp_path / "gpu", "gfx90a")
    archive.extract(tmp_path / "cpu", "gfx90a,riscv64", allow_missing=True)
    assert builders.read_tree(tmp_path / "gpu")["libk.dylib"] == universal
    assert builders.read_tree(tmp_path / "cpu").get("libk.dylib", universal) == universal


def test_java_class_is_not_parsed_as_universal_file(encoded):
    assert encoded({"K.class": b"\xca\xfe\xba\xbe\0\0\0\x34" + NOISE * 2}).targets == ()


def test_fatbin_is_found_in_mach_o_file(tool, tmp_path):
    (tmp_path / "k.fatbin").write_bytes(FATBIN)
    (tmp_path / "k.s").write_text('.section __NV_CUDA,__nv_fatbin\n.incbin "k.fatbin"\n')
    tool("clang-22", "-target", "x86_64-apple-macos", "-c", "k.s", "-o", "k.o", cwd=tmp_path)
    assert [usage.target for usage in multidiff.inspect(tmp_path / "k.o").targets][:2] == ["sm_80", "sm_90"]
