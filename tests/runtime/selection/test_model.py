"""Tests that a model of each vendor runtime loads the same code from the thinned files as from the originals.

The models are independent of multidiff. Where a runtime's behaviour is undocumented, each interpretation is tested.
"""

import itertools
import random
import re

import pytest

from tests import builders
from tests.builders import CUBIN, PTX, SAMPLE, read_tree

pytestmark = pytest.mark.usefixtures("private_cache")
FAMILIES = 60

TEGRA = {72, 87, 101, 110}
GPUS = [70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121]
SUFFIX_FLAGS = {"": 0, "a": 0x100000, "f": 0x200000}
CUDA_CODE = [
    (kind, gpu, suffix)
    for kind, gpu, suffix in itertools.product((CUBIN, PTX), GPUS, SUFFIX_FLAGS)
    if gpu >= {"": 0, "a": 90, "f": 100}[suffix]
]


def select_cuda_payload(fatbin, gpu, suffix_first, tegra_is_lenient, specific_ptx_first, is_linker):
    usable = []
    for _, _, payload in builders.parse_fatbin(fatbin):
        kind, capability, suffix = re.match(r"(\d) (\d+)([af]?)", payload.decode()).groups()
        is_ptx, capability = int(kind) == PTX, int(capability)
        in_family = capability // 10 == gpu // 10 and capability <= gpu and capability not in TEGRA
        in_family &= gpu not in TEGRA or (tegra_is_lenient and not is_ptx)
        if capability == gpu or (suffix != "a" and in_family) or (is_ptx and not suffix and capability < gpu):
            priority = (" fa".index(suffix or " "), capability)
            order = (capability * is_linker, not is_ptx, *(priority if suffix_first else priority[::-1]))
            usable.append((order, priority[0], payload))
    if specific_ptx_first:
        usable = [value for value in usable if value[1] == max(other[1] for other in usable)]
    return max(usable)[2] if usable else None


def test_cuda_model_loads_same_code_after_thinning(encoded):
    rng = random.Random(1)

    def entry(kind, gpu, suffix):
        return builders.build_fatbin_entry(gpu, f"{kind} {gpu}{suffix}".encode(), kind, SUFFIX_FLAGS[suffix])

    families = [rng.sample(CUDA_CODE, rng.randint(1, 14)) for _ in range(2 * FAMILIES)]
    original = {
        f"{n}.fatbin": builders.build_fatbin(*itertools.starmap(entry, codes)) for n, codes in enumerate(families)
    }
    archive = encoded(original, effort="fast")
    for gpus in [*([gpu] for gpu in GPUS), *(rng.sample(GPUS, 3) for _ in range(3))]:
        spellings = [rng.choice([f"sm_{gpu}", f"{gpu // 10}.{gpu % 10}"]) for gpu in gpus]
        thin = read_tree(archive.tree(spellings))
        assert sum(map(len, thin.values())) < 0.2 * (1 + len(gpus)) * sum(map(len, original.values()))
        for gpu, name, *interpretation in itertools.product(gpus, original, *[(False, True)] * 4):
            kept = thin.get(name, builders.build_fatbin())
            assert select_cuda_payload(kept, gpu, *interpretation) == select_cuda_payload(
                original[name], gpu, *interpretation
            ), (gpu, name, interpretation)


GENERICS = {"gfx906": "gfx9-generic", "gfx90a": None, "gfx942": "gfx9-4-generic", "gfx950": "gfx9-4-generic"}
SETTINGS = [ecc + xnack for ecc in ("", ":sramecc+", ":sramecc-") for xnack in ("", ":xnack+", ":xnack-")]
HIP_PROCESSORS = [*GENERICS, "gfx9-generic", "gfx9-4-generic"]


def select_hip_code(bundle, gpu, features, knows_generic):
    offered = [payload.decode().split(":") for payload in builders.parse_bundle(bundle).values() if payload]
    for processor in (gpu, knows_generic and GENERICS[gpu], "amdgcnspirv"):
        for code in offered:
            if code[0] == processor and set(code[1:]) <= set(features):
                return code
    return None


def test_hip_model_loads_same_code_after_thinning(encoded):
    rng = random.Random(2)

    def targets():
        """Yield targets as clang allows: entries for one processor differ only in the signs of the same features."""
        for processor in rng.sample(HIP_PROCESSORS, rng.randint(1, 4)):
            unsigned = re.sub("[+-]", "", rng.choice(SETTINGS))
            same_features = [processor + value for value in SETTINGS if re.sub("[+-]", "", value) == unsigned]
            yield from rng.sample(same_features, rng.randint(1, len(same_features)))
        yield from ["amdgcnspirv"] * rng.randint(0, 1)

    original = {
        f"{n}.co": builders.build_hip_bundle({value: value.encode() for value in targets()}, 1) for n in range(FAMILIES)
    }
    archive = encoded(original, effort="fast")
    for gpu, named in itertools.product(GENERICS, SETTINGS):
        thin = read_tree(archive.tree(gpu + named))
        assert sum(map(len, thin.values())) < 0.7 * sum(map(len, original.values()))
        for features in itertools.product(("sramecc+", "sramecc-"), ("xnack+", "xnack-")):
            for name in original if set(named.split(":")[1:]) <= set(features) else ():
                kept = thin.get(name, builders.build_hip_bundle({}))
                for interpretation in ((gpu, features, True), (gpu, features, False)):
                    assert select_hip_code(kept, *interpretation) == select_hip_code(original[name], *interpretation), (
                        interpretation,
                        named,
                        name,
                    )


LEVELS = {"core2": 1, "nehalem": 2, "ivybridge": 2, "haswell": 3, "znver3": 3, "skylake-avx512": 4, "znver4": 4}


def select_glibc_directory(names, library, level):
    directories = [*(f"glibc-hwcaps/x86-64-v{value}/" for value in range(level, 1, -1)), ""]
    return next((directory for directory in directories if f"lib/{directory}{library}" in names), None)


def test_glibc_model_loads_same_library_after_thinning(encoded, extracted):
    directories = ["", *(f"glibc-hwcaps/x86-64-v{level}/" for level in (2, 3, 4))]
    subsets = [subset for size in (1, 2, 3, 4) for subset in itertools.combinations(directories, size)]
    code = (SAMPLE / "cpu/x86-64-v2/libkernels.so").read_bytes()
    original = {f"lib/{directory}lib{n}.so": code for n, subset in enumerate(subsets) for directory in subset}
    archive = encoded(original, effort="fast")
    for cpu, level in LEVELS.items():
        thin = extracted(archive, cpu)
        assert len(thin) <= len(subsets)
        for library in (f"lib{n}.so" for n in range(len(subsets))):
            assert select_glibc_directory(thin, library, level) == select_glibc_directory(original, library, level), (
                cpu,
                library,
            )
