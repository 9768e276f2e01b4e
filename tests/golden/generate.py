"""Generates the golden archives: `python -m tests.golden.generate`.

An existing archive is never rewritten, because it represents the archives that users already have. To cover a new codec
or container, add a case to `CASES`. A JSON file beside each archive holds the SHA-256 digests of its inputs.
"""

import hashlib
import json
import random
import struct
import tempfile
from pathlib import Path

import multidiff
from multidiff.encoding.plan import splitting
from tests import builders
from tests.builders import FIXTURES, SAMPLE
from tests.golden import recipes

DIRECTORY = Path(__file__).parent


def _read_files(root, *patterns):
    return {str(path.relative_to(root)): path.read_bytes() for pattern in patterns for path in root.glob(pattern)}


def _build_container_inputs():
    small = (FIXTURES / "other" / "small-sm_100.cubin").read_bytes()
    inner = builders.build_hip_bundle({"gfx90a": b"first" * 50, "gfx1100": b"second" * 50}, alignment=8)
    return _read_files(FIXTURES, "containers/*") | {
        "v1-zlib.hipfb": builders.build_compressed_bundle(inner, version=1, method="zlib"),
        "v2.hipfb": builders.build_compressed_bundle(inner, version=2),
        "family.fatbin": builders.build_fatbin(builders.build_fatbin_entry(100, small, flags=builders.SUFFIX_F)),
    }


def _build_shared_slot_inputs():
    code = {sm: builders.pad_bytes(builders.read_cubin(sm), 8) for sm in (80, 86, 90)}
    codings = {"zstd": (builders.ZSTD, 5), "slow": (builders.ZSTD, 19), "lz4": (builders.LZ4, 0)}
    separate_entry = builders.build_fatbin_entry(120, builders.read_cubin(120))
    return _read_files(FIXTURES, "other/concatenated.fatbin") | {
        f"{name}.fatbin": builders.build_fatbin(builders.build_concatenated_entry(code, *coding), separate_entry)
        for name, coding in codings.items()
    }


def _build_plain_inputs():
    noise = random.Random(1).randbytes(6000)
    edited = bytes(byte ^ (position % 29 == 0) for position, byte in enumerate(noise))
    return {"a/noise": noise, "b/noise": edited, "b/empty": b"", "b/link": "noise", "b/text": b"words " * 99}


def _build_coding_inputs():
    """Return text that the LZ coding codes against a parent, and a table for each column layout."""
    rng, text = random.Random(2), (FIXTURES / "other/clang.ptx").read_bytes().replace(b".", b"_")
    value_counts = [rng.randrange(1, 6) for _ in range(12)]
    tables = [
        bytes(
            rng.choice(range(column, 256, 60)[:value_count])
            for _ in range(3000)
            for column, value_count in enumerate(value_counts)
        ),
        b"".join(struct.pack("<QI", 1001 * row, 77 * row) for row in range(3000)),
        bytes(rng.getrandbits(8) & (0x81 if column % 3 else 0xFF) for _ in range(1500) for column in range(24)),
    ]
    return {"a/text": text, "b/text": text.replace(b"%r1", b"%q"), "a/tables": text[:9000].join(tables)}


def _build_mixed_inputs():
    """Return inputs whose parent is longer than the part of it that the model trains on."""
    text = (FIXTURES / "other/clang.ptx").read_bytes().replace(b".", b"_")
    long_text = b"".join(text.replace(b"%r", b"%%r%d" % copy) for copy in range(6))
    return _read_files(SAMPLE, "nvidia/*.ptx", "bitcode/*90*") | {
        "a/text": long_text,
        "b/text": long_text.replace(b"add", b"subtract"),
    }


def _build_machine_code_inputs():
    gpus = _read_files(SAMPLE, "nvidia/*sm_90.cubin", "nvidia/*sm_120.cubin", "amdgpu/*gfx1100*")
    return gpus | _read_files(SAMPLE, "cpu/*v3/*") | _read_files(FIXTURES, "other/aarch64.o")


def _compute_digests(files):
    return {name: data if isinstance(data, str) else hashlib.sha256(data).hexdigest() for name, data in files.items()}


CASES = {
    "sample": (lambda: _read_files(SAMPLE, "*/*.*", "*/*/*"), {}),
    "debug": (lambda: _read_files(FIXTURES, "debug/*"), {}),
    "bitcode": (lambda: _read_files(FIXTURES, "bitcode/*"), {}),
    "other": (lambda: _read_files(FIXTURES, "other/*"), {}),
    "containers": (_build_container_inputs, {}),
    "repacked": (_build_container_inputs, {"repack": True}),
    "shared-slots": (_build_shared_slot_inputs, {}),
    "shared-slots-closed": (_build_shared_slot_inputs, {"effort": "fast"}),
    "shared-slots-repacked": (_build_shared_slot_inputs, {"repack": True}),
    "recipes": (recipes.build_small_inputs, {}),
    "recipes-large": (recipes.build_large_inputs, {}),
    "plain": (_build_plain_inputs, {"labels": True}),
    "codings": (_build_coding_inputs, {"labels": True}),
    "mixed": (_build_mixed_inputs, {"labels": True, "effort": "best"}),
    "manners": (lambda: _read_files(FIXTURES, "debug/*dwarf5*"), {}),
    "machine-code": (_build_machine_code_inputs, {}),
    "three-passes": (_build_machine_code_inputs, {}),
    "machine-code-best": (_build_machine_code_inputs, {"effort": "best"}),
    "pieces": (lambda: _read_files(FIXTURES, "bitcode/clang1[46]-debug.bc"), {"piece_size": 8192}),
}


def generate_archive(name, files, labels=False, piece_size=splitting.PIECE_SIZE, **options):
    with tempfile.TemporaryDirectory() as directory:
        inputs = sorted(builders.write_tree(Path(directory), files).iterdir())
        splitting.PIECE_SIZE, default_piece_size = piece_size, splitting.PIECE_SIZE
        multidiff.encode(
            {input_path.name: input_path for input_path in inputs} if labels else inputs,
            DIRECTORY / f"{name}.mdiff",
            **options,
        )
        splitting.PIECE_SIZE = default_piece_size
        # Read the expected code in containers from a second archive that was encoded with different settings.
        multidiff.encode(inputs, fast_archive := Path(directory, "other.mdiff"), effort="fast")
        with multidiff.open(fast_archive) as archive:
            code = {member.name: archive.read(member.name) for member in archive.members if member.container}
    (DIRECTORY / f"{name}.json").write_text(json.dumps(_compute_digests(files | code), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    for name, (files, options) in CASES.items():
        if not (DIRECTORY / f"{name}.mdiff").exists():
            generate_archive(name, files(), **options)
