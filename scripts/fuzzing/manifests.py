"""Fuzz targets for the loader's manifest."""

import functools
import os
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from multidiff.core.language import get_dtype
from multidiff.core.loader.manifest.layout import BindingRow, ContainerRow, DeviceRow, EntryRow, LibraryRow, Manifest
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE
from multidiff.runtime import core, kernels, packed
from multidiff.runtime.arena import scoped_arena
from multidiff.runtime.errors import Malformed
from multidiff.runtime.hosts.registry import parse_linked_file
from scripts.fuzzing import samples
from scripts.fuzzing.cases import Case, MutableTable
from scripts.fuzzing.samples import ALL_CONTAINER_FORMATS, Sample
from tests.hosts import X86, extract_code, parse_printed_containers

_ROW_TYPES = {
    "libraries": LibraryRow,
    "containers": ContainerRow,
    "entries": EntryRow,
    "devices": DeviceRow,
    "bindings": BindingRow,
}


def get_manifest_header(data: Any, descriptor_offset: int) -> Any:
    return np.frombuffer(data, get_dtype(Manifest), 1, descriptor_offset + DESCRIPTORS_SIZE)[0]


def _iter_tables(data: bytes, descriptor_offset: int, *names: str) -> Iterator[MutableTable]:
    start, header = descriptor_offset + DESCRIPTORS_SIZE, get_manifest_header(data, descriptor_offset)
    yield MutableTable(start, header.itemsize)
    yield MutableTable(start + header.itemsize, int(header["containers"]["start"]) - header.itemsize)
    for name in names:
        (offset, count), row_size = header[name].item(), get_dtype(_ROW_TYPES[name]).itemsize
        yield MutableTable(start + offset, count * row_size, row_size)


def find_section(data: bytes, name: str = packed.MANIFEST_SECTION) -> Any:
    return parse_linked_file(memoryview(data)).find_sections(name)[0]


@functools.cache
def _extract_sample(path: Path) -> tuple[Sample, int]:
    """Return only the archive and the manifest, so that the sanitizer detects overruns, and the descriptor's offset."""
    data = path.read_bytes()
    archive, manifest = find_section(data, packed.ARCHIVE_SECTION), find_section(data)
    end = manifest.offset + DESCRIPTORS_SIZE + sum(get_manifest_header(data, manifest.offset)["tables"].item())
    data, descriptor_offset = data[archive.offset : end], manifest.offset - archive.offset
    rows = ("libraries", *("containers", "entries") * 3, "devices")
    return Sample(
        data, [MutableTable(0, archive.size), *_iter_tables(data, descriptor_offset, *rows)]
    ), descriptor_offset


def repair_checksums(data: Any, descriptor_offset: int) -> None:
    start = descriptor_offset + DESCRIPTORS_SIZE
    if len(data) >= start + get_dtype(Manifest).itemsize:
        header = get_manifest_header(data, descriptor_offset)
        offset, size = header["tables"].item()
        header["tables_checksum"] = zlib.crc32(data[start + offset : start + offset + size])
        header["checksum"] = zlib.adler32(header.tobytes()[: -header["checksum"].itemsize])


def prepare() -> list[tuple[Sample, int]]:
    return [
        _extract_sample(path)
        for path in (
            samples.build_packed("ld", ALL_CONTAINER_FORMATS),
            [*samples.build_store(ALL_CONTAINER_FORMATS).values()][-1],
        )
    ]


def fuzz_manifest(case: Case, directory: Path) -> str:
    """Run the kernels of `multidiff cache --warm` on a mutated manifest whose checksums are repaired."""
    sample, descriptor_offset = case.rng.choice(prepare())
    data, gpus = np.frombuffer(case.apply_edits(*sample), np.uint8).copy(), case.rng.choice(samples.GPUS).encode()
    os.environ["MULTIDIFF_CACHE_SIZE"] = "1MB" if case.rng.random() < 0.1 else "0"
    repair_checksums(data, descriptor_offset)
    outcome = "refused"
    try:
        address, group_count = kernels.find_manifest(data, descriptor_offset)
        outcome = "failed later"
        for group in range(group_count):
            with scoped_arena() as arena:
                kernels.warm_group(kernels.ManifestPointer(address), group, gpus, True, 1, arena)
    except (Malformed, core.CoreError, MemoryError):
        return outcome
    return "rebuilt"


def _load_library(path: Path) -> subprocess.CompletedProcess[bytes]:
    command = [samples.get_linux_hosts().build_mock(X86, "load.c", "load"), path]
    return subprocess.run(command, env={"MULTIDIFF_ARCH": "all"}, capture_output=True, check=True)


@functools.cache
def _get_expected_output(path: Path) -> bytes:
    return _load_library(path).stdout


def fuzz_loading(case: Case, directory: Path) -> str:
    """Load a mutated library without repairing its checksums. It must work, or report that its code is missing."""
    path = samples.build_packed(case.rng.choice(("ld", "ld-no-init", "lld")), ALL_CONTAINER_FORMATS)
    data = path.read_bytes()
    section = find_section(data)
    tables = [
        MutableTable(section.offset, DESCRIPTORS_SIZE),
        MutableTable(section.offset, section.size, 64),
        *_iter_tables(data, section.offset, *_ROW_TYPES),
    ]
    damaged = case.apply_edits(data, tables)
    if len(damaged) < len(data):
        return "truncated, which the dynamic loader must detect"
    (directory / "library").write_bytes(damaged)
    process = _load_library(directory / "library")
    if process.stderr:
        assert not any(map(extract_code, parse_printed_containers(process.stdout))), (
            "code was registered although the loader reported an error"
        )
    else:
        assert process.stdout == _get_expected_output(path), "the registered code differs from the undamaged library's"
    return "reported" if process.stderr else "worked"
