"""The PEP 517 hooks of an sdist. They rebuild the wheel for the running interpreter, and compile nothing."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import core
from ..errors import InputError, MultidiffError, OutputError, SelectionError, convert_os_errors, format_names
from ..files.publishing import create_staging_directory, publish_file
from ..parallel import resolve_thread_count
from ..reader import Reader
from ..wheels.index_view import WheelIndex
from ..wheels.rebuilding import WheelRebuilder
from .manifest import ARCHIVE_NAME, BACKEND_DIRECTORY, CORE_NAMES, MANIFEST_NAME, ManifestEntry, parse_manifest
from .tags import Interpreter, detect_interpreter, select_wheel

__all__ = ["UnsupportedOperation", "build_sdist", "build_wheel", "prepare_metadata_for_build_wheel"]

# A frontend calls each hook in the root of the unpacked sdist.
_DIRECTORY = Path(BACKEND_DIRECTORY)
SUPPORTED_PLATFORMS = "CPython 3.10 or later on Linux with glibc (x86-64 or AArch64) or on Windows (x86-64)"


class UnsupportedOperation(Exception):
    """PEP 517 specifies this name."""


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("this directory has no sources; `multidiff sdist` makes the sdist from the wheels")


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: object = None) -> str:
    with _exit_on_error():
        entry = _select_entry(detect_interpreter())
        directory = Path(metadata_directory, entry.dist_info)
        with convert_os_errors(OutputError, directory):
            directory.mkdir(parents=True, exist_ok=True)
            for name, text in entry.metadata_files.items():
                (directory / name).write_bytes(text.encode(errors="surrogateescape"))
    return entry.dist_info


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: str | None = None) -> str:
    with _exit_on_error():
        interpreter = detect_interpreter()
        entry = _select_entry(interpreter)
        _load_core(interpreter, entry)
        try:
            rebuild_wheel(_DIRECTORY / ARCHIVE_NAME, entry.name, Path(wheel_directory), resolve_thread_count(None))
        except OutputError as error:
            size = f"{entry.installed_size / 1e6:,.1f} MB"
            raise OutputError(f"{error}. The wheel needs {size} there, and as much again to be installed") from error
    return entry.name


def rebuild_wheel(archive_path: Path, name: str, directory: Path, threads: int) -> Path:
    """Write the wheel `name` into `directory`, uncompressed. The file appears only after its data has been checked."""
    path = directory / name
    with Reader(archive_path, cache_size=0) as reader, create_staging_directory(directory, path) as staging_directory:
        wheels = {wheel.name: wheel for wheel in WheelIndex(reader.index).wheels.values()}
        if name not in wheels:
            raise reader.create_damage_error("a wheel of the manifest is missing", [name])
        with reader.report_damage(name):
            WheelRebuilder(reader, wheels[name], threads).write_uncompressed(staging_directory / "wheel")
        publish_file(staging_directory / "wheel", path, force=True)
    return path


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Installers show the backend's output, in which a traceback would bury the cause."""
    try:
        yield
    except (MultidiffError, MemoryError) as error:
        raise SystemExit(f"error: cannot rebuild a wheel from this sdist: {str(error) or 'out of memory'}") from None


def _select_entry(interpreter: Interpreter) -> ManifestEntry:
    path = _DIRECTORY / MANIFEST_NAME
    try:
        with convert_os_errors(InputError, path):
            entries = {entry.name: entry for entry in parse_manifest(path.read_bytes())}
    except ValueError as error:
        raise InputError(f"{path}: is damaged ({error})") from error
    if name := select_wheel(entries, interpreter):
        return entries[name]
    limit = "" if interpreter.machine in CORE_NAMES else f" It can be installed only by {SUPPORTED_PLATFORMS}."
    raise SelectionError(f"no wheel in it matches {interpreter}.{limit} It has {format_names(list(entries))}")


def _load_core(interpreter: Interpreter, entry: ManifestEntry) -> None:
    if interpreter.machine not in CORE_NAMES:
        raise SelectionError(
            f"it can be installed only by {SUPPORTED_PLATFORMS}, not by {interpreter}. "
            f"`multidiff unpack` on one of those platforms extracts {entry.name}"
        )
    path = (_DIRECTORY / CORE_NAMES[interpreter.machine]).absolute()
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise InputError(
            f"cannot load {path.name}: {error}. If that file system is mounted noexec, set TMPDIR for pip, "
            "or UV_CACHE_DIR for uv, to a directory on another"
        ) from error
    core.select_library(str(path))
