"""`verify`: the entry point. Checking an archive imports nothing beyond the runtime."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from multidiff.runtime.archive import Archive
from multidiff.runtime.bases import Bases
from multidiff.runtime.errors import InputError, MultidiffError, convert_os_errors, escape_text
from multidiff.runtime.options import format_option
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages
from multidiff.runtime.system import IS_WINDOWS
from multidiff.runtime.targets.request import Arch
from multidiff.verification.results import Verification, VerificationError, VerifySettings

PathName: TypeAlias = str | os.PathLike[str]
_ARCHIVE_MAGIC = b"\x89MDIFF"


def verify(
    source: PathName | Iterable[PathName],
    *,
    against: PathName | None = None,
    arch: Arch = None,
    on_gpu: bool = False,
    base: Bases = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification | Any:
    """Check an archive, library, wheel or directory, and return its result. A list of inputs gives a list of results.

    `against` is the original, or a directory with the original of each input. Host code, device entries and all other
    files must equal the original's, after that is thinned to `arch` if given. With `on_gpu`, this machine's driver
    must load the same kernels from both. `base` is for an archive that is an update.

    Raises VerificationError, after all inputs have been checked, if any check fails.
    """
    settings = VerifySettings(resolve_thread_count(threads), progress, arch, on_gpu)
    if isinstance(source, str | os.PathLike):
        return verify_inputs([source], against, base, settings)[0]
    return verify_inputs(source, against, base, settings)


def verify_inputs(
    names: Iterable[PathName], against: PathName | None, base: Bases, settings: VerifySettings
) -> list[Verification]:
    if settings.arch is not None and against is None:
        raise InputError(f"{format_option('arch')} thins the original, and so needs {format_option('against')}")
    if IS_WINDOWS:
        # Its shells leave wildcards to the program. The import would load the encoder's package on other systems too.
        from multidiff.encoding.file_system import expand_wildcards

        names = [path for name in names for path in expand_wildcards(os.fspath(name))]
    paths = list(map(Path, names))
    original_paths = _find_originals(paths, against)
    results = []
    stages = split_into_stages(settings.progress, *[1] * len(paths))
    for path, original_path, stage in zip(paths, original_paths, stages, strict=True):
        try:
            results.append(_verify_input(path, original_path, base, settings._replace(progress=stage)))
        except MultidiffError as error:
            results.append(Verification(path, failures=(str(error),)))
    if any(result.failures for result in results):
        raise VerificationError(results)
    return results


def _find_originals(paths: Sequence[Path], against: PathName | None) -> list[Path | None]:
    """Pair each input with its original. Raises InputError if either is missing."""
    original_paths: list[Path | None] = []
    for path in paths:
        original_path = None if against is None else Path(against)
        if original_path and original_path.is_dir():
            from multidiff.packages.formats import detect_format
            from multidiff.packages.sdist import Sdist

            named_path, package_format = original_path / Path(os.path.abspath(path)).name, detect_format(path)
            is_named = len(paths) > 1 or (not path.is_dir() and (named_path.exists() or not package_format))
            # The original of an sdist is the directory of its wheels.
            if is_named and package_format is not Sdist:
                original_path = named_path
        elif original_path and len(paths) > 1:
            option = format_option("against")
            raise InputError(f"{escape_text(original_path)}: {option} must be a directory for {len(paths)} inputs")
        for required in filter(None, (path, original_path)):
            with convert_os_errors(InputError, required):
                required.stat()
        original_paths.append(original_path)
    return original_paths


def _verify_input(path: Path, original_path: Path | None, base: Bases, settings: VerifySettings) -> Verification:
    if not base and not _is_archive(path):
        from multidiff.verification.package_checks import verify_package

        if result := verify_package(path, original_path, settings):
            return result
    with Archive(path, base=base) as archive:
        if original_path or settings.on_gpu:
            option = format_option("against") if original_path else format_option("on_gpu", True)
            raise InputError(f"{escape_text(path)}: {option} takes a library, wheel or directory, not this archive")
        archive.verify(threads=settings.threads, progress=settings.progress)
    return Verification(path)


def _is_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    with convert_os_errors(InputError, path), path.open("rb") as file:
        return file.read(len(_ARCHIVE_MAGIC)) == _ARCHIVE_MAGIC
