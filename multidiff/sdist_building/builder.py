"""Implements `sdist`: archives the wheels, rebuilds one as a check, and writes the tarball."""

import time
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from multidiff.encoding.encoder import OPENED_WHEEL_WEIGHT, check_effort, stage_archive
from multidiff.encoding.pipeline import write_archive
from multidiff.encoding.scan.inputs import InputFile, PathName
from multidiff.encoding.scan.wheels import open_wheel
from multidiff.encoding.tuning import ARCHIVE_TUNINGS, Effort
from multidiff.packages import zip_members
from multidiff.packages.interface import InvalidPackageError
from multidiff.packages.wheel import Wheel
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.errors import InputError, Malformed, OutputError, convert_os_errors, escape_text, format_names
from multidiff.runtime.parallel import Progress, ProgressMeter, resolve_thread_count, split_into_stages
from multidiff.runtime.reader import Reader
from multidiff.runtime.sdist.backend import SUPPORTED_PLATFORMS, rebuild_wheel
from multidiff.runtime.sdist.manifest import ARCHIVE_NAME, BACKEND_DIRECTORY, CORE_NAMES, MANIFEST_NAME, format_manifest
from multidiff.runtime.wheels.index_view import WheelIndex
from multidiff.sdist_building import tarball
from multidiff.sdist_building.pkg_info import build_pkg_info
from multidiff.sdist_building.platforms import find_core, list_machines
from multidiff.sdist_building.release import ReleaseWheel, read_release
from multidiff.sdist_building.results import SdistSummary, SdistWheel

# Typical bytes per CPU second, from docs/benchmarks.md.
_LEVEL_19_SPEED, _DECODING_SPEED = 4e6, 30e6


def sdist(
    wheels: PathName | Iterable[PathName],
    directory: PathName,
    *,
    effort: Effort = "default",
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> SdistSummary:
    """Turn all the `wheels` of one release into one sdist in `directory`. A directory stands for the wheels in it.

    Installing the sdist rebuilds the wheel that suits the interpreter, and installs exactly that wheel's files.
    """
    check_effort(effort)
    threads, release = resolve_thread_count(threads), read_release(wheels)
    cores = _find_cores(release)
    root_name = f"{release[0].project.replace('-', '_')}-{release[0].version}"
    path = Path(directory, f"{root_name}.tar.gz")
    with convert_os_errors(OutputError, directory):
        path.parent.mkdir(parents=True, exist_ok=True)
    opening, encoding, finishing = split_into_stages(progress, 1, OPENED_WHEEL_WEIGHT, 1)
    with stage_archive(path, force, [wheel.file.status for wheel in release]) as staged_path:
        archive_path = staged_path.with_name(ARCHIVE_NAME)
        files = _open_wheels(release, staged_path.parent, threads, opening)
        write_archive(files, archive_path, ARCHIVE_TUNINGS[effort], False, threads, encoding)
        meter = ProgressMeter(finishing, 1)
        results = _describe_wheels(release, archive_path)
        slowest = max((wheel for wheel in results if wheel.is_installable), key=_estimate_rebuild_seconds)
        cpu_seconds = _time_rebuild(archive_path, slowest.name, threads)
        license_files = {name: data for name, data in release[0].license_files.items() if tarball.is_free_name(name)}
        pkg_info, dynamic_fields = build_pkg_info([wheel.metadata for wheel in release], license_files)
        backend_files: dict[str, bytes | Path] = {
            MANIFEST_NAME: format_manifest([wheel.entry for wheel in release]),
            ARCHIVE_NAME: archive_path,
            **tarball.list_backend_files(cores.values()),
        }
        contents = {"PKG-INFO": pkg_info, "pyproject.toml": tarball.PYPROJECT.encode(), **license_files}
        tarball.write_tarball(
            staged_path,
            root_name,
            contents | {f"{BACKEND_DIRECTORY}/{name}": file for name, file in backend_files.items()},
        )
        size = staged_path.stat().st_size
        meter.advance(1)
    return SdistSummary(path, size, tuple(results), tuple(cores), tuple(dynamic_fields), slowest, cpu_seconds)


def _find_cores(release: Sequence[ReleaseWheel]) -> dict[str, Path]:
    """Return the native core for each machine that one of the wheels is for."""
    needing_wheels = {machine: wheel for wheel in release for machine in list_machines(wheel.tags)}
    if not needing_wheels:
        names = format_names([wheel.file.name for wheel in release])
        raise InputError(f"{names}: an sdist can be installed only by {SUPPORTED_PLATFORMS}, and no wheel is for those")
    cores = {}
    for machine in (machine for machine in CORE_NAMES if machine in needing_wheels):
        if not (core := find_core(machine)):
            raise InputError(
                f"{escape_text(needing_wheels[machine].file.path)}: this build of multidiff has no core for {machine}; "
                "use one that was built on x86-64"
            )
        cores[machine] = core
    return cores


def _open_wheels(
    release: Sequence[ReleaseWheel], scratch_directory: Path, threads: int, progress: Progress | None
) -> list[InputFile]:
    files = []
    stages = split_into_stages(progress, *(wheel.file.size for wheel in release))
    for index, (wheel, stage) in enumerate(zip(release, stages, strict=True)):
        try:
            files += open_wheel(
                wheel.file, scratch_directory / str(index), True, threads, stage, zip_members.open_member
            )
        except Malformed as cause:
            raise InvalidPackageError(wheel.file.path, Wheel.format_name, str(cause)) from cause
    return sorted(files, key=lambda file: file.name)


def _describe_wheels(release: Sequence[ReleaseWheel], archive_path: Path) -> list[SdistWheel]:
    with Reader(archive_path) as reader:
        catalog, entries = Catalog(reader.index), reader.index.entries
        stored_wheels = {wheel.name: wheel for wheel in WheelIndex(reader.index).wheels.values()}
        results = []
        for wheel in release:
            stored = stored_wheels[wheel.file.name]
            rows = (entry for file in stored.files.values() for entry in catalog.get_entries(file))
            seconds = sum(entries.size[entry] for entry in rows if entries.slow[entry]) / _LEVEL_19_SPEED
            sizes, is_installable = (stored.size, wheel.entry.installed_size), bool(list_machines(wheel.tags))
            results.append(SdistWheel(stored.name, *sizes, stored.is_exact, is_installable, seconds))
    return results


def _estimate_rebuild_seconds(wheel: SdistWheel) -> float:
    return wheel.installed_size / _DECODING_SPEED + wheel.recompression_cpu_seconds


def _time_rebuild(archive_path: Path, name: str, threads: int) -> float:
    """Rebuild the wheel `name` as the backend does, check it as an installer does, and return the CPU seconds."""
    start_time = time.process_time()
    path = rebuild_wheel(archive_path, name, archive_path.parent, threads)
    cpu_seconds = time.process_time() - start_time
    with zipfile.ZipFile(path) as wheel:
        if member := wheel.testzip():
            raise OutputError(f"{escape_text(name)}: {escape_text(member)} was rebuilt with a wrong CRC-32")
    path.unlink()
    return cpu_seconds
