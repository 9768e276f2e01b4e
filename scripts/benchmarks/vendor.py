"""Benchmarks vendor-compressed code: exact archives, recipes, and the core's zstd decoder."""

import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lz4.block
import zstandard

import multidiff
from multidiff.encoding.scan.decompression import list_compressed_payloads
from multidiff.encoding.scan.file_scan import scan_files
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import list_inputs
from multidiff.encoding.scan.recipes import find_recipe
from multidiff.runtime.containers.compression import apply_recipe, decompress
from multidiff.runtime.containers.model import Compression, Predictor
from scripts import corpora
from scripts.measurement import (
    MULTIDIFF_COMMAND,
    format_table,
    get_machine_directory,
    load_or_measure,
    measure_ratio,
    run_command,
)

_SAMPLE_SIZE = 16_000_000
_READ_SIZES = (1_000, 30_000, 1_000_000, 5_000_000)


def _fetch_bitsandbytes() -> Path:
    def make(directory: Path) -> None:
        with zipfile.ZipFile(corpora.fetch_wheel("bitsandbytes==0.50.2")) as wheel:
            for name in (name for name in wheel.namelist() if name.endswith(".so")):
                (directory / Path(name).name).write_bytes(wheel.read(name))

    return corpora.get_or_create_directory(corpora.CACHE_DIRECTORY / "sets" / "bitsandbytes", make)


def _fetch_cufft() -> Path:
    def make(directory: Path) -> None:
        with zipfile.ZipFile(corpora.fetch_wheel("nvidia-cufft==12.0.0.61")) as wheel:
            (directory / "libcufft.so.12").write_bytes(wheel.read("nvidia/cu13/lib/libcufft.so.12"))

    return corpora.get_or_create_directory(corpora.CACHE_DIRECTORY / "sets" / "cufft", make)


def _make_zstd_compressor(level: int, **options: Any) -> Callable[[bytes], bytes]:
    parameters = zstandard.ZstdCompressionParameters(compression_level=level, **options)
    return zstandard.ZstdCompressor(compression_params=parameters).compress


def _compress_lz4(content: bytes) -> bytes:
    return bytes(lz4.block.compress(content, mode="high_compression", compression=2, store_size=False))


DIRECTORIES = {"bitsandbytes": _fetch_bitsandbytes, "cufft": _fetch_cufft}
# For each producer: a library that it compressed, and the installed compressor at the same level.
PRODUCERS: dict[str, tuple[Callable[[], Path], Callable[[bytes], bytes]]] = {
    "zstd 5": (corpora.LIBRARIES["libnvjpeg13"], _make_zstd_compressor(5)),
    "zstd 19": (corpora.LIBRARIES["libggml-cuda"], _make_zstd_compressor(19)),
    "zstd 3, distant, 1.5.7": (
        lambda: _fetch_bitsandbytes() / "libbitsandbytes_rocm715.so",
        _make_zstd_compressor(3, enable_ldm=True),
    ),
    "zstd 3, distant, 1.4.8": (
        lambda: _fetch_bitsandbytes() / "libbitsandbytes_rocm64.so",
        _make_zstd_compressor(3, enable_ldm=True),
    ),
    "LZ4-HC 2, 1.9": (lambda: _fetch_bitsandbytes() / "libbitsandbytes_cuda118.so", _compress_lz4),
    "LZ4-HC 2, 1.10": (corpora.LIBRARIES["libnvjpeg12"], _compress_lz4),
}


def measure_xz_size(name: str) -> int:
    """Return the size of one `xz -9` stream over the set `name`."""

    def measure() -> dict[str, Any]:
        return {
            "size": len(lzma.compress(b"".join(map(Path.read_bytes, sorted(DIRECTORIES[name]().iterdir()))), preset=9))
        }

    return int(load_or_measure(get_machine_directory(name) / "xz_-9.json", measure)["size"])


def measure_directory(name: str, scratch: Path) -> dict[str, Any]:
    """Measure encoding and extraction with the default settings, and check the round trip."""
    directory, archive = DIRECTORIES[name](), scratch / "exact.mdiff"
    files = sorted(directory.iterdir())
    encoding = run_command(*MULTIDIFF_COMMAND, "encode", "-q", directory, "-o", archive)
    extraction = run_command(*MULTIDIFF_COMMAND, "extract", "-q", archive, "-C", scratch)
    run_command("diff", "-r", directory, scratch / directory.name)
    return {
        "raw": sum(file.stat().st_size for file in files),
        "with_target": sum(usage.stored for usage in multidiff.inspect(directory).targets),
        "xz": measure_xz_size(name),
        "size": archive.stat().st_size,
        "encode_s": encoding.seconds,
        "extract_s": extraction.seconds,
    }


def _sample_entries(library: Path) -> Iterator[tuple[Compression, bytes, bytes]]:
    """Yield the compression, stored bytes and decompressed bytes of evenly spaced entries of `library`."""
    with ForeignReader() as mach_o_reader:
        compressed = list_compressed_payloads(scan_files(list_inputs(library), mach_o_reader, 1), False)
    for entry in compressed[:: max(sum(entry.size for entry in compressed) // _SAMPLE_SIZE, 1)]:
        stored = entry.file.read(entry.byte_range)
        yield entry.compression, stored, decompress(entry.compression, stored, entry.size)


def _measure_producer(library: Path, compress: Callable[[bytes], bytes]) -> dict[str, Any]:
    compressions, frames, contents = zip(*_sample_entries(library), strict=True)
    recipes = [
        find_recipe(*entry, True, lambda _: None) or b"" for entry in zip(compressions, frames, contents, strict=True)
    ]

    def follow_recipes() -> None:
        assert tuple(map(apply_recipe, recipes, contents, map(len, frames))) == frames

    round_count = 1 if recipes[0][0] == Predictor.ZSTD_19 else 5
    seconds, ratio = measure_ratio(follow_recipes, lambda: list(map(compress, contents)), round_count)
    return {
        "entries": len(frames),
        "recipe_share": len(lzma.compress(b"".join(recipes))) / sum(map(len, frames)),
        "mb_per_s": sum(map(len, contents)) / seconds / 1e6,
        "vs_library": ratio,
    }


def measure_recipes(_: str, __: Path) -> dict[str, Any]:
    return {name: _measure_producer(library(), compress) for name, (library, compress) in PRODUCERS.items()}


def measure_reader(_: str, __: Path) -> dict[str, Any]:
    """Time level 19 frames of cubins. The call overhead is measured on empty frames and subtracted from both times."""
    code = b"".join(map(Path.read_bytes, sorted(corpora.fetch_set("nvjpeg").iterdir())))[: max(_READ_SIZES)]
    ratios = {}
    for size in _READ_SIZES:
        frames = [
            zstandard.compress(code[start : start + size], 19)
            for start in range(0, max(size, 1_000_000) - size + 1, size)
        ]
        (seconds, peer_seconds), call_overheads = (
            _measure_decompression(frames, size),
            _measure_decompression([zstandard.compress(b"")] * len(frames), 0),
        )
        ratios[str(size)] = (seconds - call_overheads[0]) / (peer_seconds - call_overheads[1])
    return ratios


def _measure_decompression(frames: list[bytes], size: int) -> tuple[float, float]:
    libzstd = zstandard.ZstdDecompressor().decompress
    seconds, ratio = measure_ratio(
        lambda: [decompress(Compression.ZSTD, frame, size) for frame in frames],
        lambda: list(map(libzstd, frames)),
        21,
    )
    return seconds, seconds / ratio


BENCHMARKS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    **dict.fromkeys(DIRECTORIES, measure_directory),
    "recipes": measure_recipes,
    "zstd-reader": measure_reader,
}


def format_tables(results: dict[str, Any]) -> dict[str, str]:
    directories = (
        [name, row["raw"], row["with_target"], row["xz"], f"{row['size']:,} ({row['size'] / row['xz']:.2f})"]
        + [f"{row[key]:.0f} s" for key in ("encode_s", "extract_s")]
        for name, row in ((name, results[name]) for name in DIRECTORIES)
    )
    producers = (
        [name, row["entries"], f"{row['recipe_share']:.2%}", f"{row['mb_per_s']:.3g}", f"{row['vs_library']:.2f}"]
        for name, row in ((name, results["recipes"][name]) for name in PRODUCERS)
    )
    reads = ([size, f"{results['zstd-reader'][str(size)]:.2f}"] for size in _READ_SIZES)
    return {
        "exact": format_table(
            ["Set", "Raw", "With a target", "solid xz -9", "multidiff (of xz)", "Encode", "Extract"], directories
        ),
        "recipes": format_table(["Producer", "Entries", "Recipes / frames", "MB/s", "Time / the library's"], producers),
        "zstd-reader": format_table(["Bytes in a frame", "Time / zstandard's"], reads),
    }
