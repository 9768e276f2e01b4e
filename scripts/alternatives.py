"""Measures the size of a wheel under each alternative to packing it."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import zstandard

from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.runtime.containers.compression import decompress
from multidiff.runtime.containers.model import Compression, Container, ContainerKind, Slot
from scripts import peers
from scripts.measurement import MULTIDIFF_COMMAND, get_machine_directory, load_or_measure, run_command

_SIZE_MODE_LEVEL = 19
_MIN_PROBE_SIZE = 1 << 12


def measure_thin_size(wheel: Path, gpu: str, scratch: Path) -> int:
    run_command(
        *MULTIDIFF_COMMAND,
        "thin",
        "-q",
        wheel,
        "--arch",
        gpu,
        "--allow-missing",
        "-o",
        thin := scratch / "thin" / wheel.name,
    )
    return thin.stat().st_size


def measure_xz_size(wheel: Path) -> int:
    """Return the size of one xz stream over all files of `wheel`."""
    with zipfile.ZipFile(wheel) as files:
        return int(peers.measure_solid(wheel.name, "xz -9", lambda: map(files.read, files.infolist()))["size"])


def _recompress_slot(data: memoryview, container: Container, slot: Slot) -> bytes:
    stored = bytes(container.read_slot(slot, data))
    code = decompress(slot.compression, stored, slot.size) if slot.compression else stored
    return min(zstandard.compress(code, _SIZE_MODE_LEVEL), stored, key=len)


def _is_in_size_mode(data: memoryview, container: Container) -> bool:
    """The compression mode applies to a whole container, so one small entry determines it."""
    candidates = [slot for slot in container.slots if slot.byte_range.size >= _MIN_PROBE_SIZE]
    slot = min(candidates, key=lambda slot: slot.size, default=None)
    if not slot or slot.compression != Compression.ZSTD:
        return False
    return len(_recompress_slot(data, container, slot)) >= 0.99 * slot.byte_range.size


def _convert_to_size_mode(data: memoryview) -> Iterator[bytes | memoryview]:
    with ForeignReader() as foreign:
        fatbins = [container for container in find_containers(data, foreign) if container.kind == ContainerKind.FATBIN]
    position = 0
    for container in fatbins:
        if not _is_in_size_mode(data, container):
            for slot in container.slots:
                yield data[position : container.offset + slot.byte_range.start]
                yield _recompress_slot(data, container, slot)
                position = container.offset + slot.byte_range.end
    yield data[position:]


def measure_size_mode(wheel: Path) -> int:
    """Return the size of `wheel` with every fatbin entry recompressed as by `nvcc --compress-mode=size`."""

    def measure() -> dict[str, int]:
        size = wheel.stat().st_size
        with zipfile.ZipFile(wheel) as files:
            for library in (member for member in files.infolist() if ".so" in Path(member.filename).suffixes):
                if (
                    len(converted := b"".join(_convert_to_size_mode(memoryview(files.read(library)))))
                    < library.file_size
                ):
                    size -= max(0, library.compress_size - len(zlib.compress(converted)))
        return {"size": size}

    return int(load_or_measure(get_machine_directory(wheel.name) / "size-mode.json", measure)["size"])
