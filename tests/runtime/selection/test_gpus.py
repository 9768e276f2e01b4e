"""Tests the GPU code that `--arch` keeps, the gaps that it reports, and the requests that it rejects."""

import msgpack
import pytest

import multidiff
from tests import builders
from tests.builders import (
    FIXTURES,
    LTO,
    PTX,
    ROOT,
    SAMPLE,
    build_fatbin,
    build_fatbin_entry,
    read_cubin,
    read_hsaco,
    read_tree,
    replace_elf_flags,
)

ANY, XNACK_OFF, XNACK_ON = 0x53F, 0x63F, 0x73F
pytestmark = pytest.mark.usefixtures("private_cache")
X86 = {level: (SAMPLE / f"cpu/x86-64-v{level}/libkernels.so").read_bytes() for level in (2, 3, 4)}


def test_each_family_gets_its_most_specific_code(encoded, extracted):
    code = read_hsaco("gfx90a")
    files = {
        "k/gfx90a/a.o": replace_elf_flags(code, ANY),
        "k/gfx90a/b.o": replace_elf_flags(code, ANY),
        "k/gfx90a:xnack-/a.o": replace_elf_flags(code, XNACK_OFF),
    }
    assert extracted(encoded(files), "gfx90a:sramecc+:xnack-") == ["k/gfx90a/b.o", "k/gfx90a:xnack-/a.o"]


def test_processor_without_features_keeps_all_feature_variants(encoded, extracted):
    code = read_hsaco("gfx90a")
    files = {
        "t/k_gfx90a-xnack+.hsaco": replace_elf_flags(code, XNACK_ON),
        "t/k_gfx90a-xnack-.hsaco": replace_elf_flags(code, XNACK_OFF),
    }
    files |= {"t/k_gfx942.dat": b"tuning", "t/notes": b"text"}
    archive = encoded(files)
    assert extracted(archive, "gfx90a") == sorted(files)
    with pytest.raises(multidiff.SelectionError, match=r"xnack\+.hsaco, t/k_gfx90a-xnack-.hsaco"):
        archive.read(arch="gfx90a")
    assert archive.read(arch="gfx90a:xnack+") == files["t/k_gfx90a-xnack+.hsaco"]


def test_inputs_with_different_targets_are_one_family(encoded, extracted):
    archive = encoded({"a.o": read_cubin(80), "b.o": read_cubin(86), "c.o": read_cubin(90)}, named=True)
    assert extracted(archive, "8.9") == ["b.o"]
    with pytest.raises(multidiff.SelectionError, match="sm_80, sm_86, sm_90"):
        extracted(archive, "sm_75")


def test_ptx_is_kept_when_no_cubin_is_compatible(sample_archive, extracted):
    with multidiff.open(sample_archive) as archive:
        assert extracted(archive, "11.0", names="sample/nvidia") == ["sample/nvidia/kernels-compute_90.ptx"]
        assert extracted(archive, "9.0", names="sample/nvidia") == ["sample/nvidia/kernels-sm_90.cubin"]


def test_a_device_library_for_any_gpu_is_kept_beside_the_kernels(encoded, extracted, tool, tmp_path):
    (tmp_path / "library.ll").write_text('target triple = "amdgcn-amd-amdhsa"')
    tool("llvm-as-22", tmp_path / "library.ll")
    files = {
        "library.bc": (tmp_path / "library.bc").read_bytes(),
        "a.o": read_hsaco("gfx90a"),
        "b.o": read_hsaco("gfx942"),
    }
    assert extracted(encoded(files, named=True), "gfx90a") == ["a.o", "library.bc"]


def test_two_inputs_with_the_same_target_are_both_kept(encoded, extracted):
    archive = encoded(
        {"a.o": read_hsaco("gfx90a"), "b.o": read_hsaco("gfx90a") + b"!", "c.o": read_hsaco("gfx942")}, named=True
    )
    assert extracted(archive, "gfx90a") == ["a.o", "b.o"]


def test_gpu_and_cpu_requests_filter_independently(sample_archive, extracted):
    with multidiff.open(sample_archive) as archive:
        all_names = extracted(archive, None)
        cpu_files = [name for name in all_names if "/cpu/" in name]
        gpu_files = ["sample/amdgpu/kernels-gfx90a.hsaco", "sample/bitcode/kernels-gfx90a.bc"]
        assert extracted(archive, "gfx90a") == gpu_files + cpu_files
        assert set(all_names) - set(extracted(archive, "haswell")) == {cpu_files[0], cpu_files[2]}
        assert extracted(archive, ["gfx90a", "x86-64-v2"]) == [*gpu_files, cpu_files[0]]
        with pytest.raises(multidiff.SelectionError, match=r"no code for gfx9O8.*gfx906, gfx90a"):
            extracted(archive, "gfx90a gfx9O8")
        with pytest.raises(multidiff.SelectionError, match="no code for hasswell"):
            extracted(archive, "hasswell")


def test_a_label_overrides_the_header(tmp_path, extracted):
    builders.write_tree(
        tmp_path / "in", {"one/k.o": read_hsaco("gfx90a"), "two/k.o": read_hsaco("gfx942"), "README": b"text"}
    )
    inputs = [f"MI 200={tmp_path}/in/one", f"8.6={tmp_path}/in/two", tmp_path / "in/README"]
    with multidiff.open(multidiff.encode(inputs, tmp_path / "k.mdiff").path) as archive:
        assert archive.targets == ("8.6", "MI 200")
        assert extracted(archive, "mi 200") == ["README", "one/k.o"]
        assert archive.read(arch="8.6") == read_hsaco("gfx942")


def test_symlink_named_for_target_includes_its_destination(encoded, extracted):
    code = (SAMPLE / "bitcode/kernels-gfx906.bc").read_bytes()
    links = {f"clc/{name}-amdgcn--.bc": "gfx906-amdgcn--.bc" for name in ("gfx90a", "gfx1100", "fiji")}
    archive = encoded({"clc/gfx906-amdgcn--.bc": code, **links})
    assert extracted(archive, "gfx90a") == ["clc/gfx906-amdgcn--.bc", "clc/gfx90a-amdgcn--.bc"]
    assert archive.read(arch="gfx803") == code


def test_names_select_files_directories_and_path_suffixes(sample_archive, extracted):
    with multidiff.open(sample_archive) as archive:
        assert len(extracted(archive, None, names="./sample/cpu/")) == 3
        assert extracted(archive, "gfx906", names=["sample/amdgpu"]) == ["sample/amdgpu/kernels-gfx906.hsaco"]
        assert archive.read("libkernels.so", "x86-64-v4") == X86[4]
        with pytest.raises(multidiff.SelectionError, match="no member named absent"):
            archive.read("absent")
        with pytest.raises(multidiff.SelectionError, match=r"no code for gfx906; the named members have only gfx90a$"):
            archive.read("kernels-gfx90a.hsaco", "gfx906")


SOURCE = ROOT / "corpora/src/small.cu"
SUFFIX_A = 0x100000
OTHER_PTX = b".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry blur() { ret; }\n"


def build_host_file(*containers, section=".nv_fatbin"):
    return builders.build_elf([(".text", 1, 6, b"\xc3"), (section, 1, 2, b"".join(containers))])


def test_every_spelling_of_a_gpu_keeps_its_specific_code(encoded, tmp_path):
    entries = [
        build_fatbin_entry(80, b"80"),
        build_fatbin_entry(90, b"90"),
        build_fatbin_entry(90, b"90a", flags=SUFFIX_A),
    ]
    archive = encoded({"w.fatbin": build_fatbin(*entries, build_fatbin_entry(90, b"ptx", PTX))})
    for spelling in ("9.0", "sm_90", "90", "sm90a", "9.0a", "90-real", "'9.0'"):
        assert archive.path(arch=spelling).read_bytes() == build_fatbin(*entries[1:])
    assert [archive.read(arch=arch).rstrip(b"\0") for arch in ("9.0", "sm_90a", "sm_90")] == [b"90a", b"90a", b"90"]


def test_lists_are_read_as_build_systems_write_them(encoded):
    entries = [build_fatbin_entry(sm, b"%d" % sm) for sm in (75, 80, 86, 90)]
    archive = encoded({"w.fatbin": build_fatbin(*entries, build_fatbin_entry(90, b"ptx", PTX))})
    for arch_list in (
        "Ampere",
        "AMPERE+PTX",
        "['sm_80', 'sm_86']",
        "8.0\\;8.6",
        "\ufeff8.0\r\n8.6\r\n",
        "( 80-real 86 )",
    ):
        assert archive.path(arch=arch_list).read_bytes() == build_fatbin(*entries[1:3]), arch_list
    with pytest.raises(multidiff.SelectionError, match="942 is not the name"):
        archive.path(arch="942")


def test_unrecognized_entries_are_always_kept(encoded):
    unknown = [
        build_fatbin_entry(120, b"tile", 128),
        build_fatbin_entry(75, b"relocatable", 64),
        build_fatbin_entry(86, b"new", 512),
    ]
    known = [build_fatbin_entry(80, b"80"), build_fatbin_entry(80, b"lto", LTO), build_fatbin_entry(90, b"90")]
    bundle = builders.build_bundle(
        {"sycl-spir64-unknown-unknown--pvc": b"intel", builders.format_hip_id("gfx90a"): b"amd"}
    )
    archive = encoded({"k.fatbin": build_fatbin(*known, *unknown), "k.bundle": bundle})
    thin = read_tree(archive.tree("8.6"))
    assert thin["k.fatbin"] == build_fatbin(*known[:2], *unknown)
    assert set(builders.parse_bundle(thin["k.bundle"]).values()) == {b"", b"intel"}
    assert read_tree(archive.tree("gfx90a")) == {"k.fatbin": build_fatbin(*unknown), "k.bundle": bundle}


def test_gaps_are_summarized_and_emptied_libraries_listed(encoded, cli, tmp_path):
    both = build_fatbin(build_fatbin_entry(80, b"80"), build_fatbin_entry(90, b"90"))
    hip = build_host_file(builders.build_hip_bundle({"gfx90a": b"a", "gfx942": b"b"}), section=".hip_fatbin")
    files = {
        "libcuda.so": build_host_file(both, *[build_fatbin(build_fatbin_entry(100, b"100"))] * 30),
        "libhip.so": hip,
    }
    archive = encoded(files | {"only_sm_100.cubin": (FIXTURES / "other/small-sm_100.cubin").read_bytes()})
    gaps = archive.gaps("9.0")
    assert (len(gaps.families), gaps.emptied, gaps.unserved) == (32, ("libhip.so",), ())
    assert multidiff.Gap("libcuda.so", 30, ("9.0",), ("sm_100",)) in gaps.families
    assert not archive.gaps("9.0 gfx942", names="libhip.so").families
    stderr = cli("extract", "archive0.mdiff", "--arch", "9.0", "-C", "a").stderr.splitlines()
    assert stderr[:-1] == [
        "31 containers and 1 family of files never had code for 9.0 (-v lists them)",
        "left with no device code: libhip.so",
    ]
    assert sorted(read_tree(tmp_path / "a")) == sorted(files)
    stderr = cli("extract", "archive0.mdiff", "--arch", "9.0", "-C", "b", "-v").stderr
    assert "container 0 of libhip.so: no code for 9.0; it has gfx90a, gfx942" in stderr
    assert cli("extract", "archive0.mdiff", "--arch", "9.0", "-qCc").stderr == "left with no device code: libhip.so\n"


def test_device_without_code_is_error_unless_allowed(encoded, extracted):
    stores = [("a", "gfx906"), ("a", "gfx90a"), ("b", "gfx906"), ("b", "gfx942")]
    archive = encoded({f"k/{kernel}_{gpu}.co": read_hsaco(gpu) for kernel, gpu in stores})
    assert extracted(archive, "gfx90a") == ["k/a_gfx90a.co"]
    with pytest.raises(multidiff.SelectionError, match=r"no code for gfx950; the archive's .*allow_missing=True"):
        extracted(archive, "gfx90a,gfx950")
    assert extracted(archive, "gfx90a,gfx950", allow_missing=True) == ["k/a_gfx90a.co"]
    assert extracted(archive, "gfx950", allow_missing=True) == []
    with pytest.raises(multidiff.SelectionError, match="mi300 is not the name of a known GPU or CPU"):
        extracted(archive, "mi300", allow_missing=True)


@pytest.mark.parametrize(("arch", "cause"), [("8.7", "a Tegra GPU needs"), ("haswell", "several builds for CPUs")])
def test_selection_error_explains_mismatch(encoded, arch, cause):
    with pytest.raises(multidiff.SelectionError, match=cause):
        encoded({"k.cubin": read_cubin(80)}).read(arch=arch)


def test_allow_missing_never_returns_unrelated_file(encoded):
    with pytest.raises(multidiff.SelectionError, match="nothing has code for gfx942"):
        encoded({"k.co": read_hsaco("gfx90a"), "README": b"text"}).path(arch="gfx942", allow_missing=True)


def test_compressed_input_containers_are_grouped_by_kernels(encoded):
    def code(gpu, payload, kind=builders.CUBIN):
        return build_fatbin(build_fatbin_entry(gpu, payload, kind, builders.ZSTD))

    archive = encoded(
        {"a": code(80, read_cubin(80)), "b": code(86, read_cubin(86)), "c": code(75, OTHER_PTX, PTX)}, named=True
    )
    assert sorted(read_tree(archive.tree("8.9"))) == ["b", "c"]


def test_read_never_returns_emptied_library(encoded):
    archive = encoded(
        {"lib.so": build_host_file(build_fatbin(build_fatbin_entry(80, b"80"))), "k.co": read_hsaco("gfx90a")}
    )
    with pytest.raises(multidiff.SelectionError, match="no code for gfx90a; the named members have only sm_80"):
        archive.read("lib.so", "gfx90a")


def test_link_stub_does_not_count_as_code(encoded):
    stub, no_functions = "sm_75", builders.build_elf([(".nv.info", 0x70000000, 0, bytes(8))], machine=190)
    kernels = build_fatbin(build_fatbin_entry(80, read_cubin(80)), build_fatbin_entry(90, read_cubin(90)))
    archive = encoded(
        {"libk.so": build_host_file(build_fatbin(build_fatbin_entry(75, no_functions)), kernels)}, effort="fast"
    )
    assert [usage.target for usage in multidiff.inspect(archive.path(arch="9.0")).targets] == ["sm_90"]
    with pytest.raises(multidiff.SelectionError, match="holds no functions"):
        archive.path(arch=stub)
    assert archive.gaps(stub).emptied == ("libk.so",)


@pytest.mark.parametrize("form", ["-O2", "-fgpu-rdc", "--offload-compress"])
def test_host_objects_for_one_gpu_each_are_alternatives(encoded, tool, tmp_path, form):
    files = {}
    for name, gpu in {"a.o": "gfx90a", "b.o": "gfx942", "c.o": "gfx9-4-generic"}.items():
        options = ("-x", "hip", "-nogpuinc", "-nogpulib", "-w", form, f"--offload-arch={gpu}")
        tool("clang++-22", *options, "-c", SOURCE, "-o", tmp_path / name)
        files[name] = (tmp_path / name).read_bytes()
    archive = encoded(files, named=True, effort="fast")
    for arch, name in {"gfx90a": "a.o", "gfx942": "b.o", "gfx950": "c.o"}.items():
        assert read_tree(archive.tree(arch)) == {name: files[name]}
        assert archive.path(arch=arch).name == name and not archive.gaps(arch)
    assert not archive.gaps("gfx90a gfx942")
    # A host object with other functions is linked beside them, whatever its GPU.
    other = build_host_file(builders.build_hip_bundle({"gfx1100": read_hsaco("gfx1100")}), section=".hip_fatbin")
    archive = encoded(files | {"d.o": other}, named=True, effort="fast")
    assert sorted(read_tree(archive.tree("gfx90a"))) == ["a.o", "d.o"]


def test_single_gpu_container_files_are_dropped_entirely(encoded):
    def code(gpu):
        return builders.build_compressed_bundle(builders.build_hip_bundle({gpu: read_hsaco(gpu)}))

    files = {"gemm_gfx90a.co": code("gfx90a"), "gemm_gfx942.co": code("gfx942"), "fp8_gfx942.co": code("gfx942")}
    files |= {
        f"k_sm{n}.fatbin": build_fatbin(build_fatbin_entry(n, read_cubin(n)), build_fatbin_entry(n, b"ptx", PTX))
        for n in (80, 86)
    }
    archive = encoded(files | {"fp8.co": "fp8_gfx942.co"}, effort="fast")
    assert read_tree(archive.tree("gfx90a")) == {"gemm_gfx90a.co": files["gemm_gfx90a.co"]}
    assert [list(read_tree(archive.tree(arch))) for arch in ("8.0", "8.9", "9.0")] == [
        ["k_sm80.fatbin"],
        ["k_sm86.fatbin"],
        ["k_sm86.fatbin"],
    ]


@pytest.mark.parametrize("names", [("gemm.cubin", "blur.ptx"), ("k_sm_90.cubin", "k_compute_80.ptx")])
def test_other_kernels_are_not_alternatives(encoded, extracted, names):
    archive = encoded(dict(zip(names, [read_cubin(90), OTHER_PTX], strict=True)), named=True)
    assert extracted(archive, "sm_90") == sorted(names)


def test_a_link_never_yields_another_targets_code(encoded, extracted):
    files = {f"k_{gpu}.co": read_hsaco(gpu) for gpu in ("gfx90a", "gfx942")} | {
        f"k_sm_{n}.cubin": read_cubin(n) for n in (80, 86)
    }
    links = {"default.co": "k_gfx90a.co", "k_gfx908.co": "k_gfx90a.co", "k_sm_89.cubin": "k_sm_80.cubin"}
    archive = encoded({f"d/{name}": value for name, value in (files | links | {"old.cubin": "k_sm_80.cubin"}).items()})
    assert extracted(archive, "gfx942") == ["d/k_gfx942.co"]
    assert extracted(archive, "gfx90a") == ["d/default.co", "d/k_gfx908.co", "d/k_gfx90a.co"]
    assert extracted(archive, "8.9") == ["d/k_sm_80.cubin", "d/k_sm_89.cubin", "d/old.cubin"]
    assert archive.read("default.co", "gfx90a") == read_hsaco("gfx90a") and archive.read(arch="8.6") == read_cubin(86)
    for name, arch, cause in [
        ("default.co", "gfx942", "have only gfx90a"),
        (None, "gfx908", "links to code for another"),
    ]:
        with pytest.raises(multidiff.SelectionError, match=f"no code for {arch}.*{cause}"):
            archive.read(name, arch)


def test_format_1_families_are_validated(extracted):
    """1.0.0 wrote the archive with `encode --fast app gemm.cubin blur.ptx`, and put the last two in one family.

    `app/run` needs `libdsp_sse2.so` and `libdsp_avx512.so` from `$ORIGIN`. Beside them are `libdsp_avx.so`,
    `libdsp_zen4.so`, and `libk.so` with files of the same name in `x86-64-v2` and `x86-64-v3`.
    """
    with multidiff.open(ROOT / "tests/format1/alternatives.mdiff") as archive:
        needed = ["app/libdsp_avx512.so", "app/libdsp_sse2.so", "app/run"]
        kept = sorted([*needed, "app/libdsp_avx.so", "app/libk.so", "app/x86-64-v3/libk.so", "blur.ptx", "gemm.cubin"])
        assert extracted(archive, "haswell sm_90") == kept
        assert extracted(archive, "x86-64", names="libk.so") == ["app/libk.so"]
        assert archive.read("libk.so", "haswell") == archive.read("app/x86-64-v3/libk.so")
        assert sorted(read_tree(archive.path("run").parents[1])) == needed


def test_a_universal_file_is_never_emptied(encoded):
    universal = builders.build_universal({0x01000007: b"x" * 16, 0x0100000C: b"a" * 16})
    archive = encoded({"k.dylib": universal, "k.co": read_hsaco("gfx90a")})
    assert b"x" * 16 not in archive.path("k.dylib", "m1").read_bytes()
    for arch in ("gfx90a", "power9"):
        assert read_tree(archive.tree(arch, allow_missing=True))["k.dylib"] == universal


def test_kpack_files_are_filtered_individually_and_follow_their_library(encoded):
    gpus = ["gfx942", "gfx942:xnack-", "gfx942:xnack+", "gfx9-4-generic", "gfx1100"]
    files = {
        f".kpack/blas_{gpu}.kpack": builders.build_kpack({("lib/libblas.so#0", gpu): read_hsaco("gfx942")})
        for gpu in gpus
    }
    reference = msgpack.packb(
        {"kernel_name": "lib/libblas.so", "kpack_search_paths": ["../.kpack/blas_@GFXARCH@.kpack"]}
    )
    archive = encoded(files | {"lib/libblas.so": build_host_file(reference, section=".rocm_kpack_ref")}, effort="fast")
    kept = {*(f".kpack/blas_{gpu}.kpack" for gpu in ("gfx942", "gfx942:xnack-", "gfx9-4-generic")), "lib/libblas.so"}
    assert set(read_tree(archive.tree("gfx942:xnack-"))) == kept
    assert set(read_tree(archive.path("libblas.so", "gfx942:xnack-").parents[1])) == kept


def test_cuda_12_specific_cubins_are_detected_by_flag(encoded, extracted):
    specific = b"\x7fELF\x02\x01\x01\x41\x08" + builders.build_elf([], machine=190, flags=0x640C)[9:]
    archive = encoded({"k_sm_100.cubin": specific, "k_compute_80.ptx": OTHER_PTX})
    assert archive.targets == ("compute_80", "sm_100a") and extracted(archive, "10.3") == ["k_compute_80.ptx"]
