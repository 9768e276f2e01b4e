"""Generates the golden updates: `python -m tests.golden.updates.generate`. An existing one is never rewritten.

`first` is an update of the format 1 archive `../sample.mdiff`, and `second` is an update of `first`.
"""

import json
import tempfile
from hashlib import sha256
from pathlib import Path

import multidiff
from tests.builders import SAMPLE, read_tree, write_tree

DIRECTORY = Path(__file__).parent
CHAIN = [DIRECTORY.parent / "sample.mdiff", DIRECTORY / "first.mdiff", DIRECTORY / "second.mdiff"]


def build_releases():
    """Return two releases that keep, change, add, remove and restore files, and change a file for each codec."""
    original = read_tree(SAMPLE)
    first = original | {"NEWS": b"First update.\n"}
    for name in ("amdgpu/kernels-gfx90a.hsaco", "nvidia/kernels-sm_86.cubin", "cpu/x86-64-v3/libkernels.so"):
        first[name] = flip_bit(original[name])
    first["nvidia/kernels-compute_90.ptx"] += b"// patched\n"
    first["bitcode/kernels-gfx90a.bc"] = original["bitcode/kernels-gfx90a.bc"].replace(b"amdhsa", b"amdpal")
    del first["amdgpu/kernels-gfx906.hsaco"]
    second = first | {"amdgpu/kernels-gfx906.hsaco": original["amdgpu/kernels-gfx906.hsaco"]}
    second["amdgpu/kernels-gfx90a.hsaco"] = flip_bit(first["amdgpu/kernels-gfx90a.hsaco"], 5)
    return first, second


def flip_bit(data, seed=0):
    position = len(data) // 2 + 64 * seed
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


if __name__ == "__main__":
    for index, files in enumerate(build_releases(), 1):
        if not CHAIN[index].exists():
            with tempfile.TemporaryDirectory() as directory:
                multidiff.encode(sorted(write_tree(Path(directory), files).iterdir()), CHAIN[index], base=CHAIN[:index])
            digests = {name: sha256(data).hexdigest() for name, data in files.items()}
            CHAIN[index].with_suffix(".json").write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n")
