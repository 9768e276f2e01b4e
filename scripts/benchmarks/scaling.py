"""Benchmarks that scale one parameter at a time, on synthetic inputs."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

import multidiff
from multidiff.runtime.limits import MIB
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, measure_seconds, run_command

_CHANGED_FRACTION = 0.01


def _generate_variants(size: int, count: int) -> list[bytes]:
    """Return random data, and copies in which 1% is replaced, in 256-byte runs, by random runs of other lengths."""
    rng = np.random.default_rng(size)
    base = rng.bytes(size)
    variants = [base]
    for _ in range(count - 1):
        edit_offsets = np.sort(rng.integers(0, size, int(size * _CHANGED_FRACTION / 256))).tolist()
        unchanged_chunks = (
            base[start + 256 : end] for start, end in zip([-256, *edit_offsets], [*edit_offsets, size], strict=True)
        )
        variants.append(
            b"".join(benchmark_name + rng.bytes(rng.integers(192, 321)) for benchmark_name in unchanged_chunks)
        )
    return variants


def measure_member_size(_: str, scratch: Path) -> dict[str, Any]:
    result = {}
    for megabytes in (1, 8, 64, 256):
        size, paths = megabytes * MIB, [scratch / name for name in "abc"]
        for path, variant in zip(paths, _generate_variants(size, len(paths)), strict=True):
            path.write_bytes(variant)
        archive = scratch / "sizes.mdiff"
        cost = run_command(
            *MULTIDIFF_COMMAND, "encode", "-qf", *(f"{path.name}={path}" for path in paths), "-o", archive
        )
        extraction = run_command(
            *MULTIDIFF_COMMAND, "extract", "-qf", archive, "--arch", "c", "-o", scratch / "extracted"
        )
        run_command("cmp", paths[-1], scratch / "extracted")
        # These are the settings of `--offload-compress`: level 3, long matches, and a window of at most 128 MiB.
        run_command("sh", "-c", 'cat "$@" | zstd -q -3 --long=27', "-", *paths, output=scratch / "solid")
        sizes = {"multidiff": archive.stat().st_size, "zstd": (scratch / "solid").stat().st_size}
        result[str(megabytes)] = {
            **{tool: (total - size) / (len(paths) - 1) / size for tool, total in sizes.items()},
            "encode_s": cost.seconds,
            "peak_mb": cost.peak_mb,
            "extract_s": extraction.seconds,
            "extract_peak_mb": extraction.peak_mb,
        }
    return result


def measure_many_files(_: str, scratch: Path) -> dict[str, Any]:
    """Measure a kernel store: copies of the sample's AMDGPU objects for three targets, each with 64 changed bytes."""
    sample = corpora.CACHE_DIRECTORY.parent / "sample" / "amdgpu"
    result = {}
    for count in (1500, 15_000):
        store, archive = scratch / "store", scratch / f"{count}.mdiff"
        store.mkdir()
        for gpu in ("gfx90a", "gfx942", "gfx1100"):
            code, rng = (sample / f"kernels-{gpu}.hsaco").read_bytes(), np.random.default_rng(0)
            for kernel in range(count // 3):
                offset = len(code) // 2 + 4 * int(rng.integers(1000))
                (store / f"k{kernel}_{gpu}.hsaco").write_bytes(code[:offset] + rng.bytes(64) + code[offset + 64 :])
        cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", store, "-o", archive)
        extraction = run_command(*MULTIDIFF_COMMAND, "extract", "-q", archive, "-C", scratch / "extracted")
        run_command("diff", "-r", store, scratch / "extracted" / "store")
        with multidiff.open(archive, cache_size=0) as reader:
            read_seconds = measure_seconds(lambda reader=reader: reader.read("store/k77_gfx942.hsaco"))
        result[str(count)] = {
            "size": archive.stat().st_size,
            "encode_s": cost.seconds,
            "peak_mb": cost.peak_mb,
            "extract_s": extraction.seconds,
            "extract_peak_mb": extraction.peak_mb,
            "open_s": measure_seconds(lambda archive=archive: multidiff.open(archive).close()),
            "read_s": read_seconds,
        }
        shutil.rmtree(store)
        shutil.rmtree(scratch / "extracted")
    return result


def measure_past_4_gib(_: str, scratch: Path) -> dict[str, Any]:
    """Measure a bundle whose first member is 4.25 GiB of zeros and sparse random data, followed by a second member."""
    path, archive, size, rng = scratch / "huge.hipfb", scratch / "huge.mdiff", 4352 * MIB, np.random.default_rng(0)
    rows = [(4096, size, b"hipv4-amdgcn-amd-amdhsa--gfx90a"), (4096 + size, MIB, b"hipv4-amdgcn-amd-amdhsa--gfx942")]
    with path.open("wb") as file:
        file.write(b"__CLANG_OFFLOAD_BUNDLE__" + np.array(len(rows), "<u8").tobytes())
        file.writelines(np.array([start, length, len(name)], "<u8").tobytes() + name for start, length, name in rows)
        for position in range(4096, 4096 + size + 1, 64 * MIB):
            file.seek(position)
            file.write(last_chunk := rng.bytes(MIB))
    cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", "--fast", path, "-o", archive)
    extraction = run_command(*MULTIDIFF_COMMAND, "extract", "-q", archive, "-o", scratch / "extracted")
    run_command("cmp", path, scratch / "extracted")
    with multidiff.open(archive) as reader:
        assert reader.read(arch="gfx942") == last_chunk
    return {
        "raw": path.stat().st_size,
        "encode_s": cost.seconds,
        "peak_mb": cost.peak_mb,
        "extract_s": extraction.seconds,
        "extract_peak_mb": extraction.peak_mb,
    }


BENCHMARKS = {"member-size": measure_member_size, "many-files": measure_many_files, "past-4-gib": measure_past_4_gib}


def sort_by_key(benchmark_name: Results) -> list[tuple[int, Results]]:
    return sorted((int(key), row) for key, row in benchmark_name.items())


def _format_costs(row: Results) -> list[str]:
    return [f"{row['encode_s']:.1f} s, {row['peak_mb']} MB", f"{row['extract_s']:.1f} s, {row['extract_peak_mb']} MB"]


def format_tables(results: Results) -> dict[str, str]:
    by_size = (
        [size, f"{row['multidiff']:.2%}", f"{row['zstd']:.2%}", *_format_costs(row)]
        for size, row in sort_by_key(results["member-size"])
    )
    by_count = (
        [count, *_format_costs(row), f"{row['open_s'] * 1000:.1f}", f"{row['read_s'] * 1000:.1f}"]
        for count, row in sort_by_key(results["many-files"])
    )
    huge = results["past-4-gib"]
    return {
        "member-size": format_table(
            ["Member, MiB", "An extra target costs", "with zstd", "Encode", "Extract one"], by_size
        ),
        "many-files": format_table(["Files", "Encode", "Extract", "Open, ms", "Read one, ms"], by_count),
        "past-4-gib": format_table(["File", "`--fast` encode", "Extract"], [[huge["raw"], *_format_costs(huge)]]),
    }
