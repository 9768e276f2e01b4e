"""Benchmarks every command and library call against xz, on a small and a large library of CuPy."""

import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import multidiff
from scripts import corpora
from scripts.measurement import MULTIDIFF_COMMAND, Results, format_table, run_command

_WHEEL, _PREVIOUS_WHEEL = "cupy-cuda13x==14.3.0", "cupy-cuda13x==14.2.0"
_LIBRARIES = {"small": "cupy/random/_generator_api.", "large": "cupy/cuda/thrust."}
_GPU = "9.0"
_WRITE_PEER, _READ_PEER = "xz", "xz -d"


class Operation(NamedTuple):
    title: str
    peer: str
    command: tuple[str | Path, ...] | None
    call: Callable[[], object] | None


def _extract_library(requirement: str, prefix: str, directory: Path) -> Path:
    with zipfile.ZipFile(corpora.fetch_wheel(requirement)) as wheel:
        (name,) = (name for name in wheel.namelist() if name.startswith(prefix) and name.endswith(".so"))
        return Path(wheel.extract(name, directory))


def _list_write_operations(library: Path, base: Path, output_directory: Path) -> Iterator[Operation]:
    """Yield the operations in dependency order, since later ones read the outputs of earlier ones."""
    packed, archive, update, merged = (output_directory / name for name in ("packed.so", "whole", "update", "merged"))
    yield Operation("`inspect`", _WRITE_PEER, ("inspect", library), lambda: multidiff.inspect(library))
    thin = ("thin", "-qf", library, "--arch", _GPU, "-o", output_directory / "thin")
    yield Operation(
        "`thin`", _WRITE_PEER, thin, lambda: multidiff.thin(library, output_directory / "thin", arch=_GPU, force=True)
    )
    yield Operation(
        "`pack`",
        _WRITE_PEER,
        ("pack", "-qf", library, "-o", packed),
        lambda: multidiff.pack(library, packed, force=True),
    )
    encode = ("encode", "-qf", library, "-o", archive)
    yield Operation("`encode`", _WRITE_PEER, encode, lambda: multidiff.encode(library, archive, force=True))
    encode = ("encode", "-qf", library, "--base", base, "-o", update)
    yield Operation(
        "`encode --base`", _WRITE_PEER, encode, lambda: multidiff.encode(library, update, base=base, force=True)
    )
    merge = ("merge", "-qf", base, update, "-o", merged)
    yield Operation("`merge`", _WRITE_PEER, merge, lambda: multidiff.merge([base, update], merged, force=True))


def _list_read_operations(name: str, output_directory: Path) -> Iterator[Operation]:
    def bind_archive(function: Callable[[Any], object]) -> Callable[[], None]:
        def call() -> None:
            with multidiff.open(output_directory / "whole") as archive:
                function(archive)

        return call

    extract = ("extract", "-qf", output_directory / "whole", "-C", output_directory)
    rows: dict[str, tuple[Any, Any]] = {
        "`list`, `members`": (("list", output_directory / "whole"), lambda archive: archive.members),
        "`verify`": (("verify", "-q", output_directory / "whole"), lambda archive: archive.verify()),
        "`extract`": (extract, lambda archive: archive.extract(output_directory, force=True)),
        "`extract --arch`": (
            (*extract, "--arch", _GPU),
            lambda archive: archive.extract(output_directory, _GPU, force=True),
        ),
        "`read`, one GPU's code": (None, lambda archive: archive.read(name, arch="sm_90")),
        "`path`, the first time": (None, lambda archive: archive.path(name, arch=_GPU)),
        "`path`, later": (None, lambda archive: archive.path(name, arch=_GPU)),
        "`tree`, the first time": (None, lambda archive: archive.tree("8.0")),
        "`cache --warm`": (("cache", "-q", "--warm", output_directory / "packed.so", "--arch", _GPU), None),
        "`cache`": (("cache",), None),
    }
    return (
        Operation(title, _READ_PEER, command, function and bind_archive(function))
        for title, (command, function) in rows.items()
    )


def _measure_cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def measure_interfaces(benchmark_name: str, scratch: Path) -> dict[str, Any]:
    prefix = _LIBRARIES[benchmark_name.removeprefix("interfaces-")]
    library, previous = (
        _extract_library(_WHEEL, prefix, scratch / "new"),
        _extract_library(_PREVIOUS_WHEEL, prefix, scratch / "old"),
    )
    base = multidiff.encode(previous, scratch / "base.mdiff").path
    shutil.rmtree(output_directory := scratch / "out", ignore_errors=True)
    output_directory.mkdir()
    peers = {_WRITE_PEER: run_command("xz", "-c", "-T1", library, output=scratch / "xz").cpu_seconds}
    peers[_READ_PEER] = run_command("xz", "-dc", scratch / "xz").cpu_seconds
    rows = []
    with mock.patch.dict(os.environ, MULTIDIFF_CACHE_DIR=str(scratch / "cache")):
        for operation in (
            *_list_write_operations(library, base, output_directory),
            *_list_read_operations(library.name, output_directory),
        ):
            command = operation.command and run_command(*MULTIDIFF_COMMAND, *operation.command).cpu_seconds
            rows.append(
                [operation.title, operation.peer, command, operation.call and _measure_cpu_seconds(operation.call)]
            )
    code_size = sum(usage.unpacked for usage in multidiff.inspect(library).targets)
    return {"size": library.stat().st_size, "code": code_size, "peers": peers, "rows": rows}


BENCHMARKS = {f"interfaces-{size}": measure_interfaces for size in _LIBRARIES}


def format_tables(results: Results) -> dict[str, str]:
    sizes = [results[benchmark_name] for benchmark_name in BENCHMARKS]

    def format_cells(result: Results, index: int) -> list[str]:
        _, peer, *times = result["rows"][index]
        return ["" if time is None else f"{time:.3f} ({time / result['peers'][peer]:.2f})" for time in times]

    rows = [
        [title, f"`{peer}`", *(cell for result in sizes for cell in format_cells(result, index))]
        for index, (title, peer, *_) in enumerate(sizes[0]["rows"])
    ]
    labels = [f"{result['size'] / 1e6:.0f} MB with {result['code'] / 1e6:.0f} MB of code" for result in sizes]
    header = ["Work", "Peer", *(title for label in labels for title in (f"{label}: command", "call"))]
    return {"interfaces": format_table(header, rows)}
