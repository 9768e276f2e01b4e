"""Benchmarks updates against the delta tools, and `merge` against encoding all the files at once."""

import shutil
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import multidiff
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, format_table, get_machine_directory, load_or_measure, run_command
from scripts.peers import HDIFF_SCRIPT

RELEASES = {
    "update-nvjpeg": ("nvidia-nvjpeg==13.2.3.58", "nvidia-nvjpeg==13.3.2.43"),
    "update-bitsandbytes": ("bitsandbytes==0.50.1", "bitsandbytes==0.50.2"),
}
MERGE_SETS = {"merge-nvjpeg": "nvjpeg", "merge-rocrand": "rocrand"}
"""Sets that are encoded one target at a time."""
_ZSTD = "zstd -19 --long --patch-from"
PEERS = (_ZSTD, "HDiffPatch")


def _extract_libraries(requirement: str, directory: Path) -> Path:
    directory.mkdir(parents=True)
    with zipfile.ZipFile(corpora.fetch_wheel(requirement)) as wheel:
        for name in (name for name in wheel.namelist() if ".so" in Path(name).suffixes):
            (directory / Path(name).name).write_bytes(wheel.read(name))
    return directory


def _measure_patch_size(peer: str, old: Path, new: Path, patch: Path) -> int:
    """Return the size of the patch from `old` to `new`. If `old` does not exist, `new` is compressed alone."""
    zstd = ("zstd", "-qqc", "--single-thread", "-19", "--long")
    if not old.exists():
        run_command(*zstd, new, output=patch)
    elif peer == _ZSTD:
        run_command(*zstd, f"--patch-from={old}", new, output=patch)
    else:
        run_command(sys.executable, "-c", HDIFF_SCRIPT, old, new, output=patch)
    return patch.stat().st_size


def _measure_merge(archives: list[Path], directory: Path, scratch: Path) -> dict[str, Any]:
    merged, whole = scratch / "merged.mdiff", scratch / "whole.mdiff"
    merge_cost = run_command(*MULTIDIFF_COMMAND, "merge", "-q", *archives, "-o", merged)
    encode_cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", directory, "-o", whole)
    return {
        "archives": len(archives),
        "merged": merged.stat().st_size,
        "whole": whole.stat().st_size,
        "merge_s": merge_cost.seconds,
        "whole_s": encode_cost.seconds,
    }


def measure_update(name: str, scratch: Path) -> dict[str, Any]:
    old, new = (_extract_libraries(requirement, scratch / requirement / "lib") for requirement in RELEASES[name])
    base, update = scratch / "base.mdiff", scratch / "update.mdiff"
    run_command(*MULTIDIFF_COMMAND, "encode", "-q", old, "-o", base)
    cost = run_command(*MULTIDIFF_COMMAND, "encode", "-q", new, "--base", base, "-o", update)
    run_command(*MULTIDIFF_COMMAND, "extract", "-q", update, "--base", base, "-C", scratch)
    assert all((scratch / "lib" / file.name).read_bytes() == file.read_bytes() for file in new.iterdir())

    def measure_peers() -> dict[str, Any]:
        files = list(new.iterdir())
        return {
            peer: sum(_measure_patch_size(peer, old / file.name, file, scratch / "patch") for file in files)
            for peer in PEERS
        }

    result = {"update": update.stat().st_size, "update_s": cost.seconds}
    peers = load_or_measure(get_machine_directory(name) / "peers.json", measure_peers)
    return result | peers | _measure_merge([base, update], new, scratch)


def measure_merge_by_target(name: str, scratch: Path) -> dict[str, Any]:
    directory, by_target = corpora.fetch_set(MERGE_SETS[name]), defaultdict(list)
    with multidiff.open(multidiff.encode(directory, scratch / "targets.mdiff", effort="fast").path) as archive:
        for member in archive.members:
            by_target[member.target].append(member.name)
    archives = []
    for index, names in enumerate(by_target.values()):
        (target_directory := scratch / str(index) / directory.name).mkdir(parents=True)
        for member_name in names:
            shutil.copy(directory.parent / member_name, target_directory)
        archives.append(multidiff.encode(target_directory, scratch / f"{index}.mdiff").path)
    return _measure_merge(archives, directory, scratch)


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    **dict.fromkeys(RELEASES, measure_update),
    **dict.fromkeys(MERGE_SETS, measure_merge_by_target),
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    def format_update_row(name: str) -> list[object]:
        row, (old, new) = results[name], RELEASES[name]
        peers = (f"{row[peer]:,} ({row[peer] / row['update']:.1f}x)" for peer in PEERS)
        title = f"{old.replace('==', ' ')} to {new.partition('==')[2]}"
        return [title, row["whole"], row["update"], *peers, f"{row['update_s']:.1f}", f"{row['whole_s']:.1f}"]

    def format_merge_row(name: str) -> list[object]:
        row = results[name]
        title = (
            f"{MERGE_SETS[name]}, by target" if name in MERGE_SETS else f"{name.removeprefix('update-')} and its update"
        )
        ratios = (f"{row['merged'] / row['whole']:.3f}", f"{row['merge_s'] / row['whole_s']:.2f}")
        return [title, row["archives"], row["merged"], *ratios]

    updates = ["Libraries of", "Whole archive", "Update", *PEERS, "Update, s", "Whole archive, s"]
    merges = ["Merged", "Archives", "Size", "Size over encoding", "Time over encoding"]
    return {
        "updates": format_table(updates, map(format_update_row, RELEASES)),
        "merging": format_table(merges, map(format_merge_row, BENCHMARKS)),
    }
