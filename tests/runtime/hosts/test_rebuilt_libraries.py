"""Rebuilt libraries, checked by loading them and with the vendors' own tools."""

import pickle
import re
import shutil
import subprocess
import sys

import pytest

from tests import builders
from tests.builders import (
    FIXTURES,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    format_hip_id,
    parse_bundle,
    parse_fatbin,
    read_cubin,
    read_hsaco,
)

CAPABILITIES, GPUS = (80, 86, 90), ("gfx906", "gfx90a", "gfx1100")
VENDORS = {
    "nvidia": (".nv_fatbin", ".nvFatBinSegment", 0x466243B1, 8),
    "amd": (".hip_fatbin", ".hipFatBinSegment", 0x48495046, 4096),
}
# Reads memory as a driver would: from each wrapper's pointer, up to the end of the mapping.
READ_CONTAINERS_SCRIPT = """
import ctypes, pickle, sys
library = ctypes.CDLL(sys.argv[1])
assert library.answer() == 42
mappings = [[int(end, 16) for end in line.split()[0].split("-")] for line in open("/proc/self/maps")]
pointers = (ctypes.c_uint64 * 6).in_dll(library, "wrappers")[1::3]
found = [ctypes.string_at(p, next(end for start, end in mappings if start <= p < end) - p) for p in pointers]
sys.stdout.buffer.write(pickle.dumps(found))
"""


def build_container(vendor, level):
    """Entries compressed at level 19 are smaller than a fast level can recompress them."""
    if vendor == "nvidia":
        return build_fatbin(
            *(build_fatbin_entry(sm, read_cubin(sm), flags=ZSTD * bool(level), level=level) for sm in CAPABILITIES)
        )
    plain = builders.build_hip_bundle({gpu: read_hsaco(gpu) for gpu in GPUS})
    return builders.build_compressed_bundle(plain, level=level) if level else plain


@pytest.fixture
def build_host(tool, tmp_path):
    def build(vendor, level, *flags, name="libhost.so", units=2, exported=False):
        section, wrapper_section, magic, alignment = VENDORS[vendor]
        (tmp_path / "container.bin").write_bytes(build_container(vendor, level))
        lines = [f'.section {section},"a"', *([".globl unit0"] if exported else [])]
        lines += [f'.balign {alignment}; unit{unit}: .incbin "container.bin"' for unit in range(units)]
        lines += [f'.section {wrapper_section},"aw"', ".balign 8; .globl wrappers; wrappers:"]
        lines += [f".long {magic}, 1; .quad unit{unit % units}, 0" for unit in range(2)]
        lines += [".text; .globl answer; answer: mov $42, %eax; ret", '.section .note.GNU-stack,"",@progbits']
        (tmp_path / "host.s").write_text("\n".join(lines) + "\n")
        tool("clang-22", "host.s", *(flags or ["-shared"]), "-o", name, cwd=tmp_path)
        return (tmp_path / name).read_bytes()

    return build


def read_loaded_code(path, vendor):
    containers = pickle.loads(subprocess.check_output([sys.executable, "-c", READ_CONTAINERS_SCRIPT, path]))
    if vendor == "nvidia":
        return [{sm: code for sm, _, code in parse_fatbin(data)} for data in containers]
    return [{name: code for name, code in parse_bundle(data).items() if code} for data in containers]


def get_expected_code(vendor, count):
    if vendor == "nvidia":
        return [{sm: read_cubin(sm) for sm in CAPABILITIES[:count]}] * 2
    return [{format_hip_id(gpu): read_hsaco(gpu) for gpu in GPUS[:count]}] * 2


def list_targets(tool, path, vendor):
    if vendor == "nvidia":
        return re.findall(r"\.(sm_\w+)\.cubin", tool("cuobjdump", "--list-elf", path))
    return re.findall(r"amdhsa--(\S+)", tool("llvm-objdump-22", "--offloading", path.name, cwd=path.parent))


def assert_survives_tools(tool, path, vendor, count):
    targets = [f"sm_{sm}" for sm in CAPABILITIES] if vendor == "nvidia" else list(GPUS)
    for edit in ([], ["strip"], ["llvm-strip-22"], ["patchelf", "--set-rpath", "$ORIGIN/a/long/path/to/force/growth"]):
        edited = path.with_name(f"edited{len(''.join(edit))}.so")
        shutil.copy(path, edited)
        if edit:
            tool(*edit, edited)
        assert read_loaded_code(edited, vendor) == get_expected_code(vendor, count), edit
    assert list_targets(tool, path, vendor) == targets[:count] * 2


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(("level", "repack"), [(0, False), (19, False), (19, True)])
def test_a_thin_library_shrinks_and_survives_tools(build_host, encoded, tool, tmp_path, vendor, level, repack):
    library = build_host(vendor, level)
    (thin,) = encoded({"libhost.so": library}, repack=repack).extract(
        tmp_path / "thin", "sm_80" if vendor == "nvidia" else "gfx906"
    )
    assert thin.size < 0.7 * len(library)
    assert_survives_tools(tool, thin.path, vendor, 1)


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(
    "flags",
    [
        "-shared -Wl,--build-id",
        "-shared -fuse-ld=lld-22 -Wl,--build-id",
        "-shared -Wl,--build-id,-z,pack-relative-relocs",
        "-shared -nostdlib -fuse-ld=lld-22 -Wl,--build-id=none",
    ],
)
def test_code_that_exceeds_its_range_moves_to_a_new_segment(build_host, encoded, tool, tmp_path, vendor, flags):
    library = build_host(vendor, 19, *flags.split(), exported=True)
    (full,) = encoded({"libhost.so": library}, repack=True).extract(tmp_path / "full")
    assert full.size > len(library)
    assert_survives_tools(tool, full.path, vendor, 3)


@pytest.mark.parametrize("flags", [["-no-pie"], ["-pie"]])
def test_an_executable_still_runs_and_finds_its_moved_code(build_host, encoded, tool, tmp_path, flags):
    (tmp_path / "main.c").write_text(
        "#include <stdio.h>\nextern struct { long head; long *code; long rest; } wrappers[];\n"
        'int main(void) { fwrite(wrappers[1].code, 1, 16 + wrappers[1].code[1], fopen("code", "w")); }\n'
    )
    (full,) = encoded({"program": build_host("nvidia", 19, "main.c", *flags, name="program")}, repack=True).extract(
        tmp_path / "full"
    )
    full.path.chmod(0o755)
    subprocess.run([full.path], cwd=tmp_path, check=True)
    assert [code for _, _, code in parse_fatbin((tmp_path / "code").read_bytes())] == [
        read_cubin(sm) for sm in CAPABILITIES
    ]


@pytest.mark.parametrize(("arch", "count"), [(None, 3), ("sm_80", 1)])
def test_a_static_library_links_after_its_objects_changed(build_host, encoded, tool, tmp_path, arch, count):
    build_host("nvidia", 19, "-c", name="a-name-too-long-for-the-header.o", units=1)
    (tmp_path / "last.c").write_text("int last = 1;\n")
    tool("clang-22", "-c", "last.c", cwd=tmp_path)
    tool("ar", "rcs", "libhost.a", "a-name-too-long-for-the-header.o", "last.o", cwd=tmp_path)
    archive = encoded({"libhost.a": (tmp_path / "libhost.a").read_bytes()}, repack=True)
    assert not archive.members[0].exact
    (rebuilt,) = archive.extract(tmp_path / "out", arch)
    tool("clang-22", "-shared", "-Wl,-u,answer,--require-defined=last", rebuilt.path, "-o", tmp_path / "linked.so")
    assert read_loaded_code(tmp_path / "linked.so", "nvidia") == get_expected_code("nvidia", count)


def test_code_is_not_decompressed_if_no_segment_can_be_added(build_host, encoded):
    library = build_host("nvidia", 19, "-shared", "-nostdlib", "-Wl,--build-id=none")
    assert encoded({"libhost.so": library}, repack=True).read("libhost.so") == library


def test_unreferenced_code_is_not_decompressed(build_host, encoded):
    library = build_host("nvidia", 19, units=3)
    archive = encoded({"libhost.so": library}, repack=True)
    assert ["instructions" in member.codecs for member in archive.members[1:]] == [True] * 6 + [False] * 3


@pytest.mark.parametrize("name", ["bundle.o", "compressed-bundle.o", "offload-binary.o", "bundle-sections.o"])
def test_llvm_lists_only_the_kept_code_of_real_objects(encoded, tool, tmp_path, name):
    (thin,) = encoded({name: (FIXTURES / "containers" / name).read_bytes()}).extract(tmp_path / "thin", "gfx1100")
    if name == "bundle-sections.o":
        listing = tool("clang-offload-bundler-22", "--list", "--type=o", f"--input={thin.path}")
    else:
        listing = tool("llvm-objdump-22", "--offloading", name, cwd=thin.path.parent)
    assert set(re.findall(r"gfx\w+", listing)) == {"gfx1100"}
    tool("ld", "-r", thin.path, "-o", tmp_path / "linked.o")


def test_the_bundler_unbundles_a_thin_bundle(encoded, tool, tmp_path):
    (thin,) = encoded({"k.hipfb": build_container("amd", 3)}).extract(tmp_path / "thin", "gfx90a")
    options = [f"--input={thin.path}", f"--targets={format_hip_id('gfx90a')}", f"--output={tmp_path / 'code'}"]
    tool("clang-offload-bundler-22", "--unbundle", "--type=o", *options)
    assert (tmp_path / "code").read_bytes() == read_hsaco("gfx90a")
