"""Benchmarks whole libraries against xz of the file, or for the largest against solid compression of the code."""

import random
import shutil
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import multidiff
from scripts import corpora, peers
from scripts.benchmarks.sets import read_members
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, format_times, measure_seconds, run_command

# The GPU to extract for each library.
LARGE_LIBRARIES = {"librocsparse": "gfx1030", "libggml-cuda": "8.9"}
_SMALL_LIBRARIES = [name for name in corpora.LIBRARIES if name not in LARGE_LIBRARIES]
_XZ, _ZSTD = "solid xz -9", "solid zstd -9 --long"
_SAMPLED_MEMBER_COUNT = 21
_ROUND_COUNT = 3


def measure_library(name: str, scratch: Path) -> dict[str, Any]:
    """Measure the archive sizes, and check the round trip of the whole file and of each member."""
    library = corpora.LIBRARIES[name]()
    xz = peers.measure_solid(name, "solid xz -9e", lambda: [library.read_bytes()])
    result = {"raw": library.stat().st_size, "xz": xz["size"]}
    code = sorted(data for _, _, data in corpora.iterate_device_code(name))
    for effort in ("default", "best"):
        summary = multidiff.encode(library, scratch / f"{effort}.mdiff", effort=effort)
        result[effort] = summary.archive_size
        with multidiff.open(summary.path, cache_size=1 << 30) as archive:
            assert archive.read(library.name) == library.read_bytes()
            assert sorted(archive.read(member.name) for member in archive.members[1:]) == code
    return result


def _measure_encode(name: str, archive: Path, *flags: str) -> dict[str, Any]:
    cost = run_command(*MULTIDIFF_COMMAND, "encode", "-qf", corpora.LIBRARIES[name](), "-o", archive, *flags)
    return {"size": archive.stat().st_size, "encode_s": cost.seconds, "peak_mb": cost.peak_mb}


def measure_large(name: str, scratch: Path) -> dict[str, Any]:
    library, archive, output = corpora.LIBRARIES[name](), scratch / "large.mdiff", scratch / "out"
    xz, zstd = (
        peers.measure_solid(name, peer, lambda: (code for _, _, code in corpora.iterate_device_code(name)))
        for peer in (_XZ, _ZSTD)
    )
    result: dict[str, Any] = {"raw": library.stat().st_size, "xz": xz, "zstd": zstd}
    result["fast"], result["default"] = _measure_encode(name, archive, "--fast"), _measure_encode(name, archive)
    extract = (*MULTIDIFF_COMMAND, "extract", "-q", archive, "-C", output)
    commands = {
        "extract_one": (*extract, "--arch", LARGE_LIBRARIES[name]),
        "extract_one_on_one_thread": (*extract, "--arch", LARGE_LIBRARIES[name], "-T1"),
        "zstd_d": ("zstd", "-qdc", "--long=31", peers.get_solid_path(name, _ZSTD)),
    }
    costs = defaultdict(list)
    final_commands = [("xz_d", ("xz", "-dc", peers.get_solid_path(name, _XZ))), ("extract_all", extract)]
    for mode, command in [*commands.items()] * _ROUND_COUNT + final_commands:
        shutil.rmtree(output, ignore_errors=True)
        costs[mode].append(run_command(*command))
    run_command("cmp", library, output / library.name)
    with multidiff.open(archive) as reader:
        sampled = random.Random(0).sample(
            [member.name for member in reader.members if member.container], _SAMPLED_MEMBER_COUNT
        )
    result["member_s"] = statistics.median(
        measure_seconds(lambda member_name=member_name: read_members(archive, [member_name]), 2)
        for member_name in sampled
    )
    return result | {mode: min(mode_costs)._asdict() for mode, mode_costs in costs.items()}


def measure_large_best(name: str, scratch: Path) -> dict[str, Any]:
    return _measure_encode(name.removeprefix("best-"), scratch / "best.mdiff", "--best")


BENCHMARKS = {
    **dict.fromkeys(_SMALL_LIBRARIES, measure_library),
    **dict.fromkeys(LARGE_LIBRARIES, measure_large),
    **{f"best-{name}": measure_large_best for name in LARGE_LIBRARIES},
}


def _make_large_column(large: Results, best: Results) -> dict[str, object]:
    extract_seconds, zstd_d, xz_d = (large[mode]["seconds"] for mode in ("extract_one", "zstd_d", "xz_d"))
    return {
        "file": large["raw"],
        "device code, solid xz -9": large["xz"]["size"],
        "device code, solid zstd -9 --long": large["zstd"]["size"],
        "**whole file, default**": large["default"]["size"],
        "whole file, `--best`": best["size"],
        "whole file, `--fast`": large["fast"]["size"],
        "default encode / xz": format_times(large["default"]["encode_s"], large["xz"]["encode_s"]),
        "peak memory to encode, MB": large["default"]["peak_mb"],
        "`--fast` encode / zstd": format_times(large["fast"]["encode_s"], large["zstd"]["encode_s"]),
        "extract one target / `zstd -d`": format_times(extract_seconds, zstd_d),
        "the same, one thread / two": format_times(large["extract_one_on_one_thread"]["seconds"], extract_seconds),
        "peak memory to extract it, MB": large["extract_one"]["peak_mb"],
        "extract the identical file / `xz -d`": format_times(large["extract_all"]["seconds"], xz_d),
        "read the median member / `zstd -d`": format_times(large["member_s"], zstd_d),
    }


def format_tables(results: Results) -> dict[str, str]:
    def format_row(name: str, sizes: Results) -> list[object]:
        cells = (f"{sizes[effort]:,} ({sizes['xz'] / sizes[effort]:.2f}x)" for effort in ("default", "best"))
        return [name, sizes["raw"], sizes["xz"], *cells]

    columns = [_make_large_column(results[name], results[f"best-{name}"]) for name in LARGE_LIBRARIES]
    header = ["Library", "File", "xz -9e of the file", "default (smaller by)", "`--best`"]
    return {
        "libraries": format_table(header, (format_row(name, results[name]) for name in _SMALL_LIBRARIES)),
        "large": format_table(
            ["", *LARGE_LIBRARIES], ([label, *(column[label] for column in columns)] for label in columns[0])
        ),
    }
