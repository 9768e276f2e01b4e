"""`unpack` for an sdist, whose output is the wheels that it was made from."""

from collections.abc import Sequence
from pathlib import Path

from multidiff.packages.interface import PackageFile
from multidiff.packages.publication import Publication
from multidiff.packages.sdist import Sdist
from multidiff.packages.staging import create_subdirectory
from multidiff.packing.outcomes import Outcome, Packed
from multidiff.packing.settings import Settings
from multidiff.packing.traversal.destinations import OutputOptions
from multidiff.runtime.errors import OutputError, escape_text
from multidiff.runtime.files.publishing import check_output_available, remap_error_path
from multidiff.runtime.options import format_option
from multidiff.runtime.parallel import split_into_stages
from multidiff.runtime.wheels.stored_wheel import WHEEL_SUFFIX

_INEXACT = "it has the original's files, but they are compressed differently"


def stage_sdist_wheels(path: Path, destination: OutputOptions, publication: Publication, settings: Settings) -> Packed:
    """Rebuild every wheel of the sdist at `path`, for `publication` to publish."""
    if destination.in_place:
        raise OutputError(f"{escape_text(path)}: an sdist unpacks to its wheels, so use {format_option('directory')}")
    target = Path(destination.output or destination.directory or "")
    with Sdist(path) as sdist:
        outputs = _get_output_paths(sdist.files, target, is_directory=destination.output is None)
        for output in outputs:
            check_output_available(output, destination.force)
        stages = split_into_stages(settings.progress, *(file.size for file in sdist.files))
        outcomes = []
        for file, output, stage in zip(sdist.files, outputs, stages, strict=True):
            staging_directory = publication.get_staging_directory(output, output)
            with remap_error_path(output, staging_directory):
                contents = create_subdirectory(staging_directory) / file.relative_path
                sdist.write_original(file.relative_path, contents, settings.threads, stage)
                size = publication.stage_new_file(output, contents).stat().st_size
            difference = None if sdist.wheels[file.relative_path].is_exact else _INEXACT
            outcomes.append(Outcome(file.relative_path, file.stored_size, size, difference=difference))
        return Packed(target, sdist.size, sum(outcome.size for outcome in outcomes), tuple(outcomes))


def _get_output_paths(wheels: Sequence[PackageFile], target: Path, is_directory: bool) -> list[Path]:
    """An output path is a directory too, unless it is named like a wheel."""
    if is_directory or target.suffix != WHEEL_SUFFIX:
        return [target / wheel.relative_path for wheel in wheels]
    if len(wheels) > 1:
        option = format_option("directory")
        raise OutputError(f"{escape_text(target)}: the sdist has {len(wheels)} wheels, so use {option}")
    return [target]
