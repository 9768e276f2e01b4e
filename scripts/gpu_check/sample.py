"""Builds sample.cu in several variants, with nvcc or hipcc."""

import random
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .processes import capture_output

SOURCE = Path(__file__).with_suffix(".cu")
VARIANTS = [
    "library",
    "compressed library",
    "managed library",
    "relocatable library",
    "shared-runtime library",
    "program",
]
VARIANT_OPTIONS = {
    "nvcc": {
        "library": "-shared -Xcompiler -fPIC",
        "compressed": "-Xfatbin -compress-all",
        "relocatable": "-rdc=true -DRELOCATABLE",
        "managed": "-DMANAGED",
        "shared-runtime": "-cudart shared",
    },
    "hipcc": {
        "library": "-shared -fPIC",
        "compressed": "--offload-compress",
        "relocatable": "-fgpu-rdc -DRELOCATABLE",
        "managed": "-DMANAGED",
    },
}
_UNIT_COUNT = 3
_REDUNDANT_SIZE = 600_000
"""The bytes that packing can save in a build. This must exceed the loader's size."""
_LOAD_AND_RUN = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).run_kernels())"


def get_default_targets(compiler: str) -> list[str]:
    """Return several targets of `compiler`, such that every GPU that it supports can run one of them."""
    if Path(compiler).name == "hipcc":
        # An old hipcc does not accept "native", but it ships rocm_agent_enumerator, which lists the CPU as gfx000.
        enumerator = shutil.which("rocm_agent_enumerator")
        local_targets = capture_output(enumerator).split() if enumerator else ["native"]
        return sorted({"gfx906", "gfx908", "gfx1030", *local_targets} - {"gfx000"})
    supported = capture_output(compiler, "--list-gpu-code").split()
    candidates = ("50", "60", "70", "75", "80", "86", "90", "100", "120")
    return [capability for capability in candidates if f"sm_{capability}" in supported]


def get_compile_options(compiler: str | Path, variant: str, targets: Sequence[str]) -> list[str]:
    """Return the compiler options for `variant`, which combines words of `VARIANTS`.

    A target without a prefix, such as "90", selects both the cubin and the PTX.
    """
    compiler_name = Path(compiler).name
    options = ["-std=c++17"]
    for word in variant.split():
        options += VARIANT_OPTIONS[compiler_name].get(word, "").split()
    if compiler_name == "hipcc":
        return [*options, *(f"--offload-arch={target}" for target in targets)]
    for target in targets:
        capability = target.rpartition("_")[2]
        code = f"[sm_{capability},compute_{capability}]" if target == capability else target
        options.append(f"-gencode=arch=compute_{capability},code={code}")
    if "shared-runtime" in variant:
        toolkit = Path(shutil.which(compiler) or compiler).resolve().parents[1]
        options += ["-Xlinker", f"-rpath={toolkit / 'lib64'}:{toolkit / 'lib'}"]
    return options


def generate_units(compiler: str | Path, variant: str, targets: Sequence[str]) -> dict[str, str]:
    """Return the source text of each translation unit, by file name."""
    # A compressed HIP bundle already deduplicates the random table across its targets.
    is_deduplicated = Path(compiler).name == "hipcc" and "compressed" in variant
    copy_count = _UNIT_COUNT * (1 if is_deduplicated else len(targets))
    random_bytes = random.Random(0).randbytes(_REDUNDANT_SIZE // (copy_count - 1) // 4 * 4)
    random_words = ",".join(map(str, memoryview(random_bytes).cast("I")))
    return {
        f"unit{index}.cu": f"#define UNIT {index}\n#define RANDOM_WORDS {random_words}\n{SOURCE.read_text()}"
        for index in range(_UNIT_COUNT)
    }


def build_sample(compiler: str | Path, variant: str, targets: Sequence[str], output: Path) -> Path:
    units = {output.with_name(name): text for name, text in generate_units(compiler, variant, targets).items()}
    for path, text in units.items():
        path.write_text(text)
    capture_output(compiler, *get_compile_options(compiler, variant, targets), *units, "-o", output)
    return output


def get_run_command(path: Path) -> list[str | Path]:
    """Return the command that launches the kernels of the sample at `path`."""
    return [path] if path.name == "program" else [sys.executable, "-S", "-c", _LOAD_AND_RUN, path]
