"""Checks `--arch` against the vendors' runtimes, which must select the same code from a thin container as before."""

import random
import subprocess

import pytest

import multidiff
from tests import bed
from tests.bed.installation import CLANG, get_cached_directory
from tests.bed.machines import NVIDIA_CHIPS
from tests.builders import build_fatbin, build_hip_bundle

NVIDIA_TARGETS = [75, 80, 86, 87, 88, 89, 90, "90a"]
NVIDIA_TARGETS += [f"{capability}{suffix}" for capability in (100, 103, 110, 120, 121) for suffix in ("", "f", "a")]
NVIDIA_CODES = [f"{form}_{target}" for form in ("sm", "compute") for target in NVIDIA_TARGETS]
# In one bundle, all code for a processor names the same features.
AMD_FEATURES = [
    [""],
    [":xnack-", ":xnack+"],
    [":sramecc-", ":sramecc+"],
    [f":sramecc{sramecc}:xnack{xnack}" for sramecc in "-+" for xnack in "-+"],
]
WITH_FEATURES = ["gfx906", "gfx90a"]
WITHOUT_FEATURES = ["gfx908", "gfx1030", "gfx1031", "gfx9-generic", "gfx10-3-generic"]
AMD_CODES = [*(name + flags for name in WITH_FEATURES for group in AMD_FEATURES for flags in group), *WITHOUT_FEATURES]
# Each code object stores its index in a variable. The script prints the index selected from each container, or -1.
QUERY_SCRIPT = """
{start}
module, address, size, index = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_int()
for container in [os.path.exists(path) and open(path, "rb").read() for path in sys.argv[1:]]:
    index.value = -1
    if container and not load(ctypes.byref(module), container):
        assert not find(ctypes.byref(address), ctypes.byref(size), module, b"index")
        copy(ctypes.byref(index), address, size.value)
    print(index.value)
"""
START_CUDA = """
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
load, find, copy = cuda.cuModuleLoadData, cuda.cuModuleGetGlobal_v2, cuda.cuMemcpyDtoH_v2
"""
START_HIP = """
hip = ctypes.CDLL(sys.argv.pop(1))
load, find, copy = hip.hipModuleLoadData, hip.hipModuleGetGlobal, ctypes.memmove
"""
COMBINATION_COUNT = 80


def compile_cached(source, commands):
    """Return the contents of the file `code`, which `commands` create from the file `source`."""

    def make(directory):
        (directory / "source").write_text(source)
        for command in commands:
            subprocess.run(command, cwd=directory, check=True)

    return (get_cached_directory([source, commands], make) / "code").read_bytes()


def build_fatbin_entry(code):
    (form, target), tools = code.split("_"), bed.ROOT / "cuda13/bin"
    header = f".version 9.0\n.target sm_{target}\n.address_size 64\n"
    source = f"{header}.visible .global .u32 index = {NVIDIA_CODES.index(code)};\n.entry kernel() {{ ret; }}\n"
    image = (
        f"--image3=kind=elf,sm={target},file=cubin" if form == "sm" else f"--image3=kind=ptx,sm={target},file=source"
    )
    assemble = [tools / "ptxas", f"-arch=sm_{target}", "source", "-o", "cubin"]
    return compile_cached(source, [assemble, [tools / "fatbinary", "--create=code", "-64", image]])[
        len(build_fatbin()) :
    ]


def build_code_object(code):
    source = f"__attribute__((device)) int index = {AMD_CODES.index(code)}; __attribute__((global)) void kernel() {{}}"
    options = ["-nogpuinc", "-nogpulib", "--offload-device-only", "--no-gpu-bundle-output"]
    target = [f"--offload-arch={code}", f"-mcode-object-version={6 if 'generic' in code else 4}"]
    return compile_cached(source, [[CLANG, *options, *target, "-x", "hip", "source", "-o", "code"]])


class Containers:
    """One container file for each of `combinations`, and an archive of them all."""

    def __init__(self, directory, codes, combinations, contents):
        self.directory, self.codes, self.combinations = directory, codes, combinations
        self.names = [f"container{index}" for index in range(len(combinations))]
        for name, content in zip(self.names, contents, strict=True):
            (directory / name).write_bytes(content)
        self.archive = multidiff.encode(
            [directory / name for name in self.names], directory / "all.mdiff", effort="fast"
        ).path

    def get_selected_codes(self, directory, indices, start, gpu, *arguments, **variables):
        """Return the code that the runtime selects from each container in `indices`, or None."""
        paths = [directory / self.names[index] for index in indices]
        run = bed.run_python(QUERY_SCRIPT.format(start=start), [*arguments, *paths], gpu, **variables)
        assert run.status == 0, run.stderr
        return {index: [*self.codes, None][int(line)] for index, line in zip(indices, run.stdout.split(), strict=True)}

    def list_differences(self, original, thin):
        assert any(original.values())
        return [
            f"{original[index]} became {thin[index]} in {' '.join(self.combinations[index])}"
            for index in original
            if original[index] != thin[index]
        ]

    def extract_thin(self, directory, arch):
        with multidiff.open(self.archive) as archive:
            sizes = [file.path.stat().st_size for file in archive.extract(directory, arch, allow_missing=True)]
        assert sum(sizes) < sum((self.directory / name).stat().st_size for name in self.names) * 0.75
        return directory


@pytest.fixture(scope="module")
def fatbins(tmp_path_factory):
    rng, entries = random.Random(0), {code: build_fatbin_entry(code) for code in NVIDIA_CODES}
    combinations = [[code] for code in NVIDIA_CODES] + [
        rng.sample(NVIDIA_CODES, rng.randint(2, 20)) for _ in range(COMBINATION_COUNT)
    ]
    return Containers(
        tmp_path_factory.mktemp("fatbins"),
        NVIDIA_CODES,
        combinations,
        [build_fatbin(*map(entries.get, combination)) for combination in combinations],
    )


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    rng, objects = random.Random(0), {code: build_code_object(code) for code in AMD_CODES}
    combinations = [[code] for code in AMD_CODES]
    for _ in range(COMBINATION_COUNT):
        codes = [name + features for name in WITH_FEATURES for features in rng.choice(AMD_FEATURES)] + WITHOUT_FEATURES
        combinations.append(rng.sample(codes, rng.randint(2, len(codes))))
    contents = [build_hip_bundle({code: objects[code] for code in combination}) for combination in combinations]
    return Containers(tmp_path_factory.mktemp("bundles"), AMD_CODES, combinations, contents)


@pytest.mark.parametrize(
    "arch",
    [*NVIDIA_CHIPS, "8.9+PTX", "9.0+PTX", "12.1+PTX"],
)
def test_the_driver_selects_the_same_code_from_a_thin_fatbin(fatbins, tmp_path, arch):
    indices, gpu = range(len(fatbins.combinations)), arch.removesuffix("+PTX")
    original, thin = (
        fatbins.get_selected_codes(directory, indices, START_CUDA, gpu, CUDA_FORCE_PTX_JIT=int(arch != gpu))
        for directory in (fatbins.directory, fatbins.extract_thin(tmp_path, arch))
    )
    assert fatbins.list_differences(original, thin) == []


@pytest.mark.parametrize("arch", ["gfx906", "gfx90a:sramecc+:xnack-", "gfx90a:xnack+", "gfx1030"])
@pytest.mark.parametrize("runtimes", ["hip6 hip5", "hip7"])
def test_hip_selects_the_same_code_from_a_thin_bundle(bundles, tmp_path, runtimes, arch):
    indices, directories = range(len(bundles.combinations)), (bundles.directory, bundles.extract_thin(tmp_path, arch))
    for library in map(bed.sample, runtimes.split()):
        original, thin = (
            bundles.get_selected_codes(
                directory, indices, START_HIP, arch.partition(":")[0], library, HSA_XNACK=int("xnack+" in arch)
            )
            for directory in directories
        )
        assert bundles.list_differences(original, thin) == []
        indices = [index for index in indices if original[index]]  # HIP 5 aborts where it finds no code.
