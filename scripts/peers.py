"""Measures the tools that multidiff is compared with. Their encoding results are cached, but reads are timed anew."""

import lzma
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import zstandard

from scripts.measurement import get_machine_directory, load_or_measure, measure_seconds, run_command

SOLID_COMMANDS = {
    "solid zstd -3 --long": "zstd -q -c --single-thread -3 --long=31",
    "solid zstd -9 --long": "zstd -q -c --single-thread -9 --long=31",
    "solid zstd -19 --long": "zstd -q -c --single-thread -19 --long=31",
    "solid xz -9e": "xz -c -T1 --lzma2=preset=9e,dict=128MiB",
    "solid xz -9": "xz -c -T1 --lzma2=preset=9,dict=512MiB",
    "xz -9": "xz -c -T1 -9",
}
HDIFF_SCRIPT = (
    "import sys, pathlib, hdiffpatch; old, new = (pathlib.Path(p).read_bytes() for p in sys.argv[1:]);"
    "sys.stdout.buffer.write(hdiffpatch.diff(old, new, compression='zstd'))"
)


def get_solid_path(name: str, peer: str) -> Path:
    return get_machine_directory(name) / peer.replace(" ", "_")


def measure_solid(name: str, peer: str, contents: Callable[[], Iterable[bytes]]) -> dict[str, Any]:
    """Compress all of `contents` as one stream with `peer`, and return the size and the cost."""
    compressed = get_solid_path(name, peer)

    def measure() -> dict[str, Any]:
        concatenated = compressed.with_name("joined")
        with concatenated.open("wb") as file:
            file.writelines(contents())
        cost = run_command(*SOLID_COMMANDS[peer].split(), concatenated, output=compressed)
        raw_size = concatenated.stat().st_size
        concatenated.unlink()
        return {
            "raw": raw_size,
            "size": compressed.stat().st_size,
            "encode_s": cost.cpu_seconds,
            "peak_mb": cost.peak_mb,
        }

    return load_or_measure(Path(f"{compressed}.json"), measure)


def make_solid_reader(name: str, peer: str, raw_size: int) -> Callable[[], bytes]:
    """Return a function that decompresses the stream in this process, from memory to memory."""
    compressed = get_solid_path(name, peer).read_bytes()
    if "xz" in peer:
        return lambda: lzma.LZMADecompressor().decompress(compressed, raw_size)
    return lambda: zstandard.ZstdDecompressor(max_window_size=1 << 31).decompress(compressed)


def _find_base_file(file: Path, files: Sequence[Path]) -> Path:
    """Return the first of `files` that belongs to the same unit as `file`."""
    unit = file.name.partition("-")[0] if file.name[1:4].isdigit() else ""
    return next(other for other in files if other.name.startswith(unit))


def measure_per_file(
    name: str, peer: str, files: Sequence[Path], by_target: Sequence[Sequence[Path]]
) -> dict[str, Any]:
    """Compress each file alone, or as a patch against the first file of its unit, which is stored with zstd -19."""
    directory = get_machine_directory(name, peer.replace(" ", "_"))
    bases = {file: file if peer == "each zstd -3" else _find_base_file(file, files) for file in files}

    def make_command(file: Path) -> list[str | Path]:
        if bases[file] == file:
            return ["zstd", "-qc", "--single-thread", "-3" if peer == "each zstd -3" else "-19", file]
        if peer == "HDiffPatch":
            return [sys.executable, "-c", HDIFF_SCRIPT, bases[file], file]
        return ["zstd", "-qqc", "--single-thread", "-19", f"--patch-from={bases[file]}", file]

    def measure() -> dict[str, Any]:
        costs = [run_command(*make_command(file), output=directory / file.name) for file in files]
        size = sum((directory / file.name).stat().st_size for file in files)
        return {
            "size": size,
            "encode_s": sum(cost.cpu_seconds for cost in costs),
            "peak_mb": max(cost.peak_mb for cost in costs),
        }

    def read(file: Path) -> bytes:
        base = zstandard.decompress((directory / bases[file].name).read_bytes())
        if bases[file] == file:
            return base
        patch = (directory / file.name).read_bytes()
        if peer == "HDiffPatch":
            import hdiffpatch

            return bytes(hdiffpatch.apply(base, patch))
        prefix = zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        return zstandard.ZstdDecompressor(dict_data=prefix).decompress(patch)

    result = load_or_measure(directory / "result.json", measure)
    read_times = [measure_seconds(lambda target=target: [read(file) for file in target], 3) for target in by_target]
    return result | {"read_s": statistics.median(read_times)}
