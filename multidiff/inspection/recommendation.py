"""Selects the command that would shrink the inputs most while keeping every GPU."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from multidiff.inspection.model import Estimate, InspectedFile, InspectedPackage
from multidiff.runtime.system import IS_WINDOWS
from multidiff.runtime.targets.compatibility import parse_code
from multidiff.runtime.targets.names import GPU_PLATFORMS

_TYPICAL_SAVING = 0.75
"""The fraction of the stored device code that archiving saves on typical wheels. It only ranks the commands."""
_MIN_SAVING = 0.01
_MAX_STRIPPED_FILES = 3


@dataclass(frozen=True)
class Recommendation:
    action: str
    """`pack`, `strip` or `encode`."""
    command: str
    """A POSIX shell command. For `strip` and `encode`, files in a wheel have their paths within it."""
    saving: int
    """The bytes that it would save on disk: an estimate, or else an upper bound."""
    is_upper_bound: bool


def recommend_command(packages: Sequence[InspectedPackage], estimate: Estimate | None) -> Recommendation | None:
    """Return None unless some command would save at least 1% of the inputs' size."""
    files = [file for package in packages for file in package.files]
    candidates = [*_recommend_pack(packages, estimate), *_recommend_strip(packages), *_recommend_encode(packages)]
    best = max(candidates, key=_get_expected_saving, default=None)
    return best if best and best.saving >= max(_MIN_SAVING * sum(file.stored_size for file in files), 1) else None


def _get_expected_saving(recommendation: Recommendation) -> float:
    return recommendation.saving * (_TYPICAL_SAVING if recommendation.is_upper_bound else 1)


def _recommend_pack(packages: Sequence[InspectedPackage], estimate: Estimate | None) -> Iterator[Recommendation]:
    packable = [package for package in packages if package.paths and any(file.movable_code for file in package.files)]
    if packable:
        limit = sum(file.stored_sizes.movable for package in packable for file in package.files if file.movable_code)
        paths = (_quote_path(str(path)) for package in packable for path in package.paths)
        saving = estimate.original - estimate.packed if estimate else limit
        yield Recommendation("pack", f"multidiff pack {' '.join(paths)} -C packed", saving, not estimate)


def _recommend_strip(packages: Sequence[InspectedPackage]) -> Iterator[Recommendation]:
    """Name only the files that gain most. A stripped packed file could no longer be unpacked byte for byte."""
    savings = [
        (file.stored_sizes.symbols + file.stored_sizes.debug, path)
        for package in packages
        for file, path in _list_shell_paths(package)
        if not file.is_packed and (file.stored_sizes.symbols or file.stored_sizes.debug)
    ]
    largest = sorted(savings, reverse=True)[:_MAX_STRIPPED_FILES]
    if largest:
        paths = " ".join(dict.fromkeys(_quote_path(path) for _, path in largest))
        yield Recommendation("strip", f"strip --strip-unneeded {paths}", sum(saving for saving, _ in largest), False)


def _recommend_encode(packages: Sequence[InspectedPackage]) -> Iterator[Recommendation]:
    """`pack` cannot shrink standalone GPU code objects, but a package can ship them as an archive."""
    for package in (package for package in packages if not package.is_sdist):
        files = [pair for pair in _list_shell_paths(package) if _is_standalone_gpu_code(pair[0])]
        if len(files) > 1:
            parents = [os.path.dirname(path) for _, path in files]
            with suppress(ValueError):  # The paths may be on different drives, or both absolute and relative.
                command = f"multidiff encode {_quote_path(os.path.commonpath(parents) or '.')} -o kernels.mdiff"
                yield Recommendation("encode", command, sum(file.stored_size for file, _ in files), True)


def _is_standalone_gpu_code(file: InspectedFile) -> bool:
    if file.zipped_size is None:
        return False  # It is in an archive already.
    return any(code.container_index is None and parse_code(code.code).platform in GPU_PLATFORMS for code in file.codes)


def _list_shell_paths(package: InspectedPackage) -> Iterator[tuple[InspectedFile, str]]:
    """Yield each file with its path on disk, or else its path within the wheel."""
    prefixes = [f"{name}/" for name in reversed(package.name_prefixes)]
    for file in package.files:
        prefix = next(filter(file.name.startswith, prefixes), "")
        yield file, str(file.path or file.name.removeprefix(prefix))


def _quote_path(path: str) -> str:
    argument = f"./{path}" if path.startswith("-") else path
    return subprocess.list2cmdline([argument]) if IS_WINDOWS else shlex.quote(argument)
