"""Tests of the hooks that the differential test cannot express: what is deferred, and other loaders and C libraries."""

import re
import shutil
import subprocess

import pytest

import multidiff
from multidiff.core.language import Struct
from multidiff.core.loader.build_id import compute_build_id
from multidiff.core.loader.hooks.thunks import HOOK_BUILD_ID
from multidiff.packing.stubs import stub
from scripts import gpu_check
from tests import bed
from tests.hosts import FATBIN

RUN_ALL = "libraries = list(map(ctypes.CDLL, sys.argv[1:]))\nassert not any(each.run_kernels() for each in libraries)"


def pack_library(original, output):
    result = multidiff.pack(original, output, effort="fast")
    assert not result.libraries[0].reason
    return result.path


def list_rebuilt_gpus(run):
    assert run.status == 0, run.stderr
    return re.findall(r" for (sm_\d+|gfx\w+|every GPU)", run.stderr)


def test_the_build_id_depends_on_the_layout_of_the_structs():
    class Narrow(Struct):
        first: int

    class Wide(Struct):
        first: int
        second: int

    class Reordered(Struct):
        second: int
        first: int

    assert len({compute_build_id(struct) for struct in (Narrow, Wide, Reordered)}) == 3


@pytest.mark.parametrize(("runtime", "gpu"), [("cuda13", "9.0"), ("hip6", "gfx90a")])
def test_loaders_of_two_builds_each_hook_the_same_runtime(tmp_path, monkeypatch, runtime, gpu):
    first = pack_library(bed.sample(runtime), tmp_path / "first.so")
    load_stub, build_id = stub.load_stub, HOOK_BUILD_ID.to_bytes(8, "little")

    def load_other_build(*arguments):
        original = load_stub(*arguments)
        assert build_id in original.code.contents
        code = original.code._replace(contents=original.code.contents.replace(build_id, b"\1" * 8))
        return type(original)(**{**vars(original), "code": code})

    monkeypatch.setattr(stub, "load_stub", load_other_build)
    second = pack_library(bed.sample(runtime), tmp_path / "second.so")
    third = shutil.copy(first, tmp_path / "third.so")
    run = bed.run_python(RUN_ALL, [first, second, third], gpu, MULTIDIFF_DEBUG=1, MULTIDIFF_CACHE_SIZE=0)
    assert set(list_rebuilt_gpus(run)) == {gpu.replace("9.0", "sm_90")}
    assert run.launches == bed.run_kernels(bed.sample(runtime), gpu).launches * 3


# The stubs have the form that Implib.so generates, as in JAX.
IMPORT_STUBS = r"""
#include <dlfcn.h>
#include <stdlib.h>
__attribute__((visibility("hidden"))) void *table[64];
static const char *const names[] = {%(names)s};
__attribute__((used)) static void resolve(long index) {
    table[index] = dlsym(dlopen(getenv("RUNTIME"), RTLD_LAZY), names[index]);
}
__asm__(".text; save_and_resolve: push %%rdi; push %%rsi; push %%rdx; push %%rcx; push %%r8; push %%r9; push %%rax;"
        "mov 64(%%rsp), %%rdi; call resolve;"
        "pop %%rax; pop %%r9; pop %%r8; pop %%rcx; pop %%rdx; pop %%rsi; pop %%rdi; ret");
#define STUB(name, index) __asm__(".globl " #name "; .hidden " #name "; " #name ":" \
    "cmpq $0, table+8*" #index "(%%rip); je 2f; 1: jmp *table+8*" #index "(%%rip);" \
    "2: push $" #index "; call save_and_resolve; add $8, %%rsp; jmp 1b");
%(stubs)s
"""


@pytest.fixture(scope="module")
def library_with_import_stubs(tmp_path_factory):
    directory, compiler = tmp_path_factory.mktemp("import-stubs"), bed.compiler("cuda13")
    targets = ["sm_80", "sm_86", "90"]
    units = gpu_check.generate_units(compiler, "library", targets)
    for name, text in units.items():
        (directory / name).write_text(text)
    subprocess.run(
        [compiler, *gpu_check.get_compile_options(compiler, "library", targets), "-c", *units],
        cwd=directory,
        check=True,
    )
    objects = sorted(directory.glob("*.o"))
    names = sorted(set(re.findall(r"U (_*cuda\w+)", subprocess.check_output(["nm", "-u", *objects], text=True))))
    stubs = "\n".join(f"STUB({name}, {index})" for index, name in enumerate(names))
    (directory / "stubs.c").write_text(IMPORT_STUBS % {"names": ", ".join(f'"{n}"' for n in names), "stubs": stubs})
    link = ["gcc", "-shared", "-fPIC", "stubs.c", *objects, "-lstdc++", "-o", "original.so"]
    subprocess.run(link, cwd=directory, check=True)
    return directory / "original.so", pack_library(directory / "original.so", directory / "packed.so")


def test_code_behind_lazy_import_stubs_is_deferred(library_with_import_stubs):
    original, packed = library_with_import_stubs
    variables = {"RUNTIME": bed.ROOT / "cuda13/lib/libcudart.so.13", "MULTIDIFF_DEBUG": 1, "MULTIDIFF_CACHE_SIZE": 0}
    assert list_rebuilt_gpus(bed.run_python("ctypes.CDLL(sys.argv[1])", [packed], "9.0", **variables)) == []
    expected, actual = (bed.run_kernels(path, "9.0", **variables) for path in (original, packed))
    assert list_rebuilt_gpus(actual) == ["sm_90"] * 2 and actual.launches == expected.launches


def test_an_import_stub_that_resolves_to_a_shim_gets_all_code_before_registration(library_with_import_stubs, tmp_path):
    (tmp_path / "shim.c").write_text("""
        #include <stdio.h>
        void *__cudaRegisterFatBinary(long **wrapper) { return printf("%d ", wrapper[1][1] > 0), wrapper; }
        void __cudaRegisterFatBinaryEnd(void) {} void __cudaRegisterFunction(void) {}
        void __cudaRegisterVar(void) {} void __cudaUnregisterFatBinary(void) {}""")
    subprocess.run(["gcc", "-shared", "-fPIC", "shim.c", "-o", "shim.so"], cwd=tmp_path, check=True)
    expected, actual = (
        bed.run_python("ctypes.CDLL(sys.argv[1])", [path], "9.0", RUNTIME=tmp_path / "shim.so")
        for path in library_with_import_stubs
    )
    assert "1" in expected.stdout and actual == expected


def test_a_process_without_glibc_gets_a_message_with_the_remedy(hosts, tool, tmp_path):
    """musl passes constructors no arguments, so their registers hold arbitrary values."""
    mock_runtime = "void **__cudaRegisterFatBinary(const struct wrapper *wrapper) { return 0; }\n"
    source = mock_runtime + " ".join(f"FATBIN(unit{index})" for index in range(6))
    original = hosts.build(tmp_path / "original.so", [FATBIN] * 6, "ld", "-Wl,--as-needed", source=source)
    packed = pack_library(original, tmp_path / "packed.so")
    (tmp_path / "load.c").write_text(
        "#include <dlfcn.h>\nint main(int c, char **v) { return !dlopen(v[1], RTLD_NOW); }"
    )
    tool("musl-gcc", tmp_path / "load.c", "-o", tmp_path / "load")
    result = subprocess.run([tmp_path / "load", packed], capture_output=True, text=True, check=True)
    assert re.fullmatch(r"multidiff: .* does not use glibc; .*`multidiff unpack`\n", result.stderr)
