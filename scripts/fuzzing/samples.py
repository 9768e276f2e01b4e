"""Builds small libraries and programs with real linkers, and packs them, each on first use."""

import atexit
import functools
import os
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from multidiff.packing.batch import Library
from multidiff.packing.host import analyze_host
from multidiff.packing.libraries.archiving import WrittenArchive, archive_containers
from multidiff.packing.libraries.library import _check_packed_file, _write_packed_file
from multidiff.packing.libraries.packable import Packable
from multidiff.packing.libraries.store import write_store
from multidiff.packing.settings import Settings
from scripts.fuzzing.cases import MutableTable
from scripts.fuzzing.tables import find_tables
from tests import builders, hosts, windows_hosts
from tests.builders import LZ4, PTX, ZSTD, build_compressed_bundle, build_fatbin, build_fatbin_entry, build_hip_bundle
from tests.tools import Tools

SETTINGS = Settings("fast", 1, None)
ELF_KINDS, PE_KINDS = list(hosts.KINDS), list(windows_hosts.KINDS)
GPUS = ("9.0", "8.0,gfx90a", "gfx906", "all")
_MAX_CACHED_ARCHIVES = 64


def _generate_code(seed: int, size: int = 120) -> bytes:
    return random.Random(seed).randbytes(24) * (size // 24)


_BUNDLE = build_hip_bundle(
    {"gfx906": _generate_code(1), "gfx90a:xnack-": _generate_code(2), "gfx90a:xnack+": _generate_code(3)}, alignment=8
)
_FATBIN = build_fatbin(
    build_fatbin_entry(80, _generate_code(4), flags=LZ4), build_fatbin_entry(90, _generate_code(5), flags=ZSTD)
)
_PLAIN_FATBIN = build_fatbin(build_fatbin_entry(75, b"PTX\0", PTX), build_fatbin_entry(90, _generate_code(6)))
# Large enough that packing removes whole pages from the file.
_LONG_FATBIN = build_fatbin(
    build_fatbin_entry(70, _generate_code(7, 40_000)), build_fatbin_entry(90, _generate_code(8))
)
HOST_UNITS = (
    _FATBIN,
    _LONG_FATBIN,
    build_hip_bundle({"gfx906": _generate_code(9, 9000), "gfx90a": _generate_code(10)}),
)
ALL_CONTAINER_FORMATS = (
    *(_FATBIN, _PLAIN_FATBIN, _PLAIN_FATBIN, _BUNDLE, _BUNDLE),
    *(build_compressed_bundle(_BUNDLE, version) for version in (1, 2, 3)),
    build_compressed_bundle(_BUNDLE, method="zlib"),
)


class Sample(NamedTuple):
    data: bytes
    tables: list[MutableTable]

    @staticmethod
    def from_path(path: Path) -> "Sample":
        return Sample(data := path.read_bytes(), find_tables(data))


@functools.cache
def get_scratch_directory() -> Path:
    """Return a temporary directory, in memory if possible, because every case writes files."""
    directory = tempfile.mkdtemp(prefix="multidiff-fuzz-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    atexit.register(shutil.rmtree, directory)
    return Path(directory)


def create_directory() -> Path:
    return Path(tempfile.mkdtemp(dir=get_scratch_directory()))


@functools.cache
def get_linux_hosts() -> hosts.Hosts:
    return hosts.Hosts(Tools(), create_directory())


@functools.cache
def _get_windows_hosts() -> windows_hosts.WindowsHosts:
    return windows_hosts.WindowsHosts(Tools(), None, create_directory())


def build_original(kind: str, units: tuple[bytes, ...] = HOST_UNITS) -> Path:
    return _build_host(kind, units)


def build_with_unmovable_container(kind: str) -> Path:
    """Host code references the second container, so removing the first frees a range in the middle of a section."""
    source = "FATBIN(unit0) FATBIN(unit1)\n" + hosts.START % "print_container(unit1)"
    return _build_host(kind, (_LONG_FATBIN, _FATBIN), source)


@functools.cache
def _build_host(kind: str, units: tuple[bytes, ...], source: str | None = None) -> Path:
    return (get_linux_hosts() if kind in ELF_KINDS else _get_windows_hosts()).build(
        create_directory() / "library", units, kind, source=source
    )


def load_packable(path: Path, output: Path, relative_path: str = "library") -> Packable:
    """Raises Unpackable if the file at `path` cannot be packed."""
    library = Library(relative_path, path, output, path.stat().st_size)
    return Packable(library, library.get_input_file(), analyze_host(library.get_input_file().map()))


_archives: dict[object, tuple[WrittenArchive, bytes]] = {}


def write_archive(packable: Packable, path: Path) -> WrittenArchive:
    """Archives are cached, because encoding dominates the time of a case and most edits change no container."""
    _, file, host = packable
    key = (
        file.size,
        *(
            (container.offset, bytes(host.file.data[container.offset : container.byte_range.end]))
            for container in host.containers
        ),
    )
    if key in _archives:
        archive, content = _archives[key] = _archives.pop(key)
        path.write_bytes(content)
        return archive._replace(path=path)
    archive = archive_containers([(file, host.containers)], path, SETTINGS)
    _archives[key] = archive, path.read_bytes()
    if len(_archives) > _MAX_CACHED_ARCHIVES:
        del _archives[next(iter(_archives))]
    return archive


def force_pack(source: Path, directory: Path) -> Path:
    """Run the steps of `pack_library` even though the file grows. Raises Unpackable or Malformed."""
    packable = load_packable(source, directory / "packed")
    archive = write_archive(packable, directory / "archive")
    _check_packed_file(_write_packed_file(packable, archive, SETTINGS), packable.library, SETTINGS)
    return directory / "packed"


@functools.cache
def build_packed(kind: str, units: tuple[bytes, ...] = HOST_UNITS) -> Path:
    return force_pack(build_original(kind, units), create_directory())


@functools.cache
def build_store(units: tuple[bytes, ...] = HOST_UNITS) -> dict[str, Path]:
    """Return the files of a directory with a store, by relative path: the members, named by kind, then the store."""
    directory = create_directory()
    members = [load_packable(build_original(kind, units), directory / kind, kind) for kind in ("gold", "ld")]
    written = write_store(members, create_directory(), SETTINGS)
    files = {"gold": written.members[0], "ld": written.members[1], written.relative_path: written.path}
    builders.write_tree(directory, {relative_path: path.read_bytes() for relative_path, path in files.items()})
    return {relative_path: directory / relative_path for relative_path in files}
