"""Benchmarks sets of files: size, encoding time and the time to read one target, by default and with `--best`."""

import statistics
from pathlib import Path
from typing import Any

import multidiff
from scripts import corpora, peers
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, measure_ratio, measure_seconds, run_command

XZ = "solid xz -9e"
SOLID_PEERS = (XZ, "solid zstd -19 --long", "solid zstd -3 --long")
PER_FILE_PEERS = ("HDiffPatch", "zstd --patch-from", "each zstd -3")
# The patch tools need files that are variants of a base file, which these sets lack.
_SETS_WITHOUT_VARIANTS = ("flashinfer", "host-libraries", "text")
_MAX_TIMED_TARGETS = 7


def read_members(archive: Path, names: list[str]) -> list[bytes]:
    """Open `archive` and read `names`. Opening it anew ensures that nothing is cached."""
    with multidiff.open(archive) as reader:
        return [reader.read(name) for name in names]


def _group_names_by_target(archive: Path) -> list[list[str]]:
    by_target: dict[str | None, list[str]] = {}
    with multidiff.open(archive) as reader:
        for member in reader.members:
            by_target.setdefault(member.target, []).append(member.name)
    groups = list(by_target.values())
    return groups[:: -(-len(groups) // _MAX_TIMED_TARGETS)]


def _measure_solid_peer(name: str, peer: str) -> dict[str, Any]:
    return peers.measure_solid(name, peer, lambda: map(Path.read_bytes, sorted(corpora.fetch_set(name).iterdir())))


def _measure_multidiff(name: str, archive: Path, round_count: int, *flags: str) -> dict[str, Any]:
    directory = corpora.fetch_set(name)
    cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", *flags, directory, "-o", archive)
    read_xz, reads = peers.make_solid_reader(name, XZ, _measure_solid_peer(name, XZ)["raw"]), []
    for names in _group_names_by_target(archive):
        reads.append(measure_ratio(lambda names=names: read_members(archive, names), read_xz, round_count))
    run_command(*MULTIDIFF_COMMAND, "extract", "-q", archive, "-C", archive.parent)
    run_command("diff", "-r", directory, archive.parent / directory.name)
    return {
        "size": archive.stat().st_size,
        "encode_s": cost.seconds,
        "peak_mb": cost.peak_mb,
        "read_s": statistics.median(seconds for seconds, _ in reads),
        "read_vs_xz": statistics.median(ratio for _, ratio in reads),
    }


def measure_set(name: str, scratch: Path) -> dict[str, Any]:
    directory, archive = corpora.fetch_set(name), scratch / "set.mdiff"
    files, rows = sorted(directory.iterdir()), {peer: _measure_solid_peer(name, peer) for peer in SOLID_PEERS}
    for peer in SOLID_PEERS:
        rows[peer]["read_s"] = measure_seconds(peers.make_solid_reader(name, peer, rows[peer]["raw"]), 3)
    rows["multidiff"] = _measure_multidiff(name, archive, 3)
    groups = _group_names_by_target(archive)
    for peer in PER_FILE_PEERS if name not in _SETS_WITHOUT_VARIANTS else ():
        rows[peer] = peers.measure_per_file(
            name, peer, files, [[directory.parent / member_name for member_name in names] for names in groups]
        )
    return {"raw": rows[XZ]["raw"], "files": len(files), "tools": rows}


def measure_best(name: str, scratch: Path) -> dict[str, Any]:
    return _measure_multidiff(name.removeprefix("best-"), scratch / "set.mdiff", 1, "--best")


BENCHMARKS = dict.fromkeys(corpora.SETS, measure_set) | {f"best-{name}": measure_best for name in corpora.SETS}


def format_tables(results: Results) -> dict[str, str]:
    tools = {name: results[name]["tools"] | {"`--best`": results[f"best-{name}"]} for name in corpora.SETS}

    def format_by_tool(columns: tuple[str, ...], format_cell: Any) -> str:
        rows = (
            [name, *(format_cell(row[tool]) if tool in row else "" for tool in columns)] for name, row in tools.items()
        )
        return format_table(["Set", *columns], rows)

    def summarize_set(name: str, row: dict[str, Any]) -> list[object]:
        gains = (f"{row[XZ]['size'] / row[tool]['size']:.2f}x" for tool in ("multidiff", "`--best`"))
        reads = (f"{row[tool]['read_vs_xz']:.2f}" for tool in ("multidiff", "`--best`"))
        return [name, results[name]["files"], results[name]["raw"], *gains, *reads]

    header = [
        "Set",
        "Files",
        "Raw",
        "Smaller than xz",
        "with `--best`",
        "Read / xz",
        "with `--best`",
    ]
    multidiff_columns = ("multidiff", "`--best`")
    return {
        "summary": format_table(header, (summarize_set(*item) for item in tools.items())),
        "sizes": format_by_tool((*multidiff_columns, *SOLID_PEERS, *PER_FILE_PEERS), lambda row: row["size"]),
        "reads": format_by_tool(
            (*multidiff_columns, *SOLID_PEERS, *PER_FILE_PEERS), lambda row: f"{row['read_s'] * 1000:.1f}"
        ),
        "encodes": format_by_tool(
            (*multidiff_columns, *SOLID_PEERS[:2]), lambda row: f"{row['encode_s']:.1f} s, {row['peak_mb']} MB"
        ),
    }
