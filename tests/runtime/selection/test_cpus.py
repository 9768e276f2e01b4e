"""Tests which files form a family of CPU builds, and which of them `--arch` keeps."""

import subprocess

import pytest

import multidiff
from tests.builders import FIXTURES, SAMPLE, read_tree

pytestmark = pytest.mark.usefixtures("private_cache")
X86 = {level: (SAMPLE / f"cpu/x86-64-v{level}/libkernels.so").read_bytes() for level in (2, 3, 4)}
OTHER_X86 = (FIXTURES / "containers/bundle.o").read_bytes()[:64] + bytes(64)


@pytest.fixture(scope="session")
def library(tool, tmp_path_factory):
    """Return a function that builds a shared library exporting `functions`, and returns its bytes."""
    directory = tmp_path_factory.mktemp("libraries")

    def build(*functions, machine="x86_64", text=""):
        source = "".join(f"int {name}(void) {{ return 0; }}" for name in functions) + f'char text[] = "{text}";'
        (directory / "k.c").write_text(source)
        options = ("-target", f"{machine}-linux-gnu", "-fPIC", "-shared", "-nostdlib", "-fuse-ld=lld")
        tool("clang-22", *options, "k.c", "-o", "k.so", cwd=directory)
        return (directory / "k.so").read_bytes()

    return build


def test_cpu_name_of_other_machine_type_is_not_a_target(encoded, extracted):
    files = {"d/model-m1.so": X86[2], "d/model-m2.so": X86[3], "d/k-sse42.so": X86[2], "d/k-avx2.so": X86[3]}
    assert extracted(encoded(files), "haswell") == ["d/k-avx2.so", "d/model-m1.so", "d/model-m2.so"]


def test_only_cpu_code_with_siblings_has_a_target(encoded, extracted):
    variants = {
        "x64/libggml-cpu-sse42.so": X86[2],
        "x64/libggml-cpu-haswell.so": X86[3],
        "x64/libggml-cpu-skylakex.so": X86[4],
    }
    others = {
        f"x64/{name}": OTHER_X86
        for name in ("libggml-base.so", "libggml-cpu-common.so", "libggml.v0.5.so", "libllama.v0.5.so")
    }
    archive = encoded(variants | others)
    assert archive.targets == ("haswell", "skylakex", "sse42")
    assert extracted(archive, "haswell") == sorted(["x64/libggml-cpu-haswell.so", *others])


def test_cpu_siblings_by_machine_type(encoded, extracted):
    archive = encoded({"a.o": (FIXTURES / "other/aarch64.o").read_bytes(), "b.o": X86[2]}, named=True)
    assert archive.targets == ("aarch64", "x86_64")
    assert extracted(archive, "arm64") == ["a.o"]


def test_guessed_targets_filter_only_when_requested(encoded, extracted):
    files = {"p/plugin-quick.so": X86[3], "p/plugin-very-safe.so": X86[2], "p/avx2/k.so": X86[3], "p/sse2/k.so": X86[2]}
    archive = encoded(files)
    assert extracted(archive, "very-safe") == ["p/avx2/k.so", "p/plugin-very-safe.so", "p/sse2/k.so"]
    assert extracted(archive, "avx2") == ["p/avx2/k.so", "p/plugin-quick.so", "p/plugin-very-safe.so"]


def test_soname_links_follow_their_variant(encoded, extracted):
    files = {f"{level}/libk.so.1": X86[number] for level, number in [("sse42", 2), ("avx2", 3)]}
    files |= {"sse42/libk.so": "libk.so.1", "avx2/libk.so": "libk.so.1"}
    assert extracted(encoded(files), "avx2") == ["avx2/libk.so", "avx2/libk.so.1"]


@pytest.mark.parametrize(
    "names",
    [
        ("lib/libk.so.1", "lib/glibc-hwcaps/x86-64-v3/libk.so.1", "lib/glibc-hwcaps/x86-64-v4/libk.so.1"),
        ("libk.so", "libk_avx2.so", "libk_avx512.so"),
        ("zen/libk.so", "zen/haswell/libk.so", "zen/skx/libk.so"),
        ("libk-noavx.so", "libk-AVX2.so", "libk-avx512.so"),
        ("x86_64/k.so", "x86_64/avx2-k.so", "x86_64/avx512-k.so"),
        ("lib/basic/libk.so", "lib/avx2/libk.so", "lib/avx512/libk.so"),
        ("x64/libk_plain-c.so.1", "x64/libk_haswell.so.1", "x64/libk_skylakex.so.1"),
        ("cpu-fallback/k.so", "cpu-x86-64-v3/k.so", "cpu-x86-64-v4/k.so"),
    ],
)
def test_build_without_cpu_name_is_the_baseline(encoded, extracted, names):
    archive = encoded(dict(zip(names, X86.values(), strict=True)), effort="fast")
    assert [extracted(archive, cpu) for cpu in ("nehalem", "zen3", "icelake")] == [[name] for name in names]


def test_ambiguous_baseline_is_never_dropped(encoded, extracted, library):
    builds = {"avx/k.so": X86[3], "avx512/k.so": X86[4]}
    two_baselines = encoded({**builds, "basic/k.so": X86[2], "vulkan/k.so": X86[2]}, effort="fast")
    assert extracted(two_baselines, "nehalem") == ["basic/k.so", "vulkan/k.so"]
    assert extracted(two_baselines, "zen3") == ["avx/k.so", "basic/k.so", "vulkan/k.so"]
    with_baseline = encoded({**builds, "k.so": X86[2], "debug/k.so": X86[2]}, effort="fast")
    assert extracted(with_baseline, "zen3") == ["avx/k.so", "debug/k.so"]
    modules = {f"_k_{word}.so": library(f"PyInit__k_{word}") for word in ("avx2", "avx512", "utils")}
    assert extracted(encoded(modules, effort="fast"), "zen3") == ["_k_avx2.so", "_k_utils.so"]
    other = encoded({**builds, "tools/k.so": library("unrelated")}, effort="fast")
    assert extracted(other, "zen3") == ["avx/k.so", "tools/k.so"]
    with pytest.raises(multidiff.SelectionError, match="no code for nehalem"):
        extracted(other, "nehalem")


def test_python_extensions_differ_in_their_entry_points(encoded, extracted, library):
    names = {"_k": "_k.cpython-311-x86_64-linux-gnu.so", "_k_avx2": "_k_avx2.cpython-311-x86_64-linux-gnu.so"}
    archive = encoded({name: library(f"PyInit_{module}") for module, name in names.items()}, effort="fast")
    assert [extracted(archive, cpu) for cpu in ("x86-64-v2", "x86-64-v3")] == [[name] for name in names.values()]
    detector = {"_k.so": library("PyInit__k"), "_k_avx2.so": library("PyInit__k_avx2", text="code" * 2000)}
    assert extracted(encoded(detector, effort="fast"), "x86-64-v3") == sorted(detector)


def test_dispatcher_or_superset_library_is_kept(encoded, extracted, library):
    variant = library("f")
    files = {f"lib{stem}_{cpu}.so": variant for stem in ("loader", "wide") for cpu in ("avx2", "avx512")}
    files |= {"libloader.so": library("f", text="libloader_%s.so"), "libwide.so": library("f", "g")}
    files |= dict.fromkeys(["tool", "tool.avx2", "tool.sse41"], OTHER_X86)
    archive = encoded(files, effort="fast")
    plain = ["libloader.so", "libwide.so", "tool"]
    assert extracted(archive, "haswell") == sorted([*plain, "libloader_avx2.so", "libwide_avx2.so", "tool.avx2"])
    assert extracted(archive, "x86-64") == plain


def test_other_exports_are_not_alternatives(encoded, extracted, library):
    files = {f"libdsp_{cpu}.so": library(f"dsp_{cpu}") for cpu in ("generic", "sse2", "avx2", "avx512")}
    files |= {f"out-{word}.so": library("plugin_init") for word in ("generic", "pdf", "html")}
    files |= {f"qemu-{machine}": OTHER_X86 for machine in ("x86_64", "aarch64", "riscv64")}
    archive = encoded(files | {"sse2/k.so": X86[2], "avx2/k.so": X86[3]}, effort="fast")
    assert extracted(archive, "haswell") == sorted([*files, "avx2/k.so"])
    assert extracted(archive, "x86_64") == sorted([*files, "sse2/k.so"])


@pytest.mark.parametrize("search", ["-Wl,-rpath,$ORIGIN/../lib", "-Wl,-rpath,/opt/app/lib"])
def test_dependencies_of_kept_files_are_kept(encoded, extracted, library, tool, tmp_path, search):
    files = {f"lib/libk_{cpu}.so.1": library("f") for cpu in ("sse2", "avx", "avx2", "avx512")}
    files |= {"lib/libk_avx512.so": "libk_avx512.so.1"}
    for name in ("libk_sse2.so.1", "libk_avx512.so"):
        (tmp_path / name).write_bytes(library("f"))
    (tmp_path / "main.c").write_text("int f(void); int main() { return f(); }")
    tool("gcc", "main.c", "-L.", "-Wl,--no-as-needed", "-l:libk_sse2.so.1", "-lk_avx512", search, cwd=tmp_path)
    archive = encoded(files | {"bin/run": (tmp_path / "a.out").read_bytes()}, effort="fast")
    assert extracted(archive, "haswell") == sorted({"bin/run", *files} - {"lib/libk_avx.so.1"})
    program = archive.path("run")
    assert sorted(read_tree(program.parents[1])) == [
        "bin/run",
        "lib/libk_avx512.so",
        "lib/libk_avx512.so.1",
        "lib/libk_sse2.so.1",
    ]
    if "ORIGIN" in search:
        subprocess.run(["/lib64/ld-linux-x86-64.so.2", program], check=True)


def test_header_machine_type_always_applies(encoded, extracted, library):
    x86, arm = library("f"), library("f", machine="aarch64")
    files = {"x64/k_generic.so": x86, "x64/k_avx2.so": x86, "arm64/k_generic.so": arm, "arm64/k_sve.so": arm}
    archive = encoded(files | {"m-generic.so": arm, "m-avx2.so": x86}, effort="fast")
    assert extracted(archive, "nehalem") == ["x64/k_generic.so"]
    assert extracted(archive, "zen2") == ["m-avx2.so", "x64/k_avx2.so"]
    assert extracted(archive, "neoverse-n1") == ["arm64/k_generic.so", "m-generic.so"]
    assert extracted(archive, "a64fx") == ["arm64/k_sve.so", "m-generic.so"]


def test_unrelated_inputs_for_different_machines_are_both_kept(encoded, library):
    assert not encoded({"tool.so": library("f"), "firmware.so": library("g", machine="aarch64")}, named=True).targets


@pytest.mark.parametrize("named", [False, True], ids=["stored", "followed"])
def test_symlink_is_kept_where_its_destination_runs(encoded, extracted, named):
    files = {"d/libk_sse42.so": X86[2], "d/libk_avx2.so": X86[3], "d/libk.so": "libk_avx2.so"}
    archive, directory = encoded(files, named, effort="fast"), "" if named else "d/"
    assert extracted(archive, "nehalem") == [f"{directory}libk_sse42.so"]
    assert extracted(archive, "haswell") == [f"{directory}libk.so", f"{directory}libk_avx2.so"]
    with pytest.raises(multidiff.SelectionError, match="no code for nehalem"):
        archive.path("libk.so", "nehalem")
