"""`unpack`: restores the original libraries of packed files, wheels and directories."""

import dataclasses
from collections import Counter
from typing import Any

from multidiff.encoding.scan.inputs import PathName
from multidiff.packages.formats import detect_format
from multidiff.packages.publication import Publication
from multidiff.packages.sdist import Sdist
from multidiff.packing.outcomes import NOT_PACKED, Packed
from multidiff.packing.settings import Settings
from multidiff.packing.sources import Sources, select_results
from multidiff.packing.traversal.destinations import OutputOptions, list_sources
from multidiff.packing.traversal.rewriting import rewrite_inputs
from multidiff.packing.unpack_file import UNPACKING_WEIGHT, unpack_libraries
from multidiff.packing.unpack_sdist import stage_sdist_wheels
from multidiff.runtime.errors import OutputError, escape_text
from multidiff.runtime.parallel import Progress, resolve_thread_count, split_into_stages


def unpack(
    source: Sources,
    output: PathName | None = None,
    *,
    directory: PathName | None = None,
    in_place: bool = False,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Packed | Any:
    """Reverse `pack`: restore the original libraries and RECORD, and remove the stores. An sdist gives its wheels.

    The result goes to `output`, into `directory` under the input's name, or `in_place`. Where the original's exact
    bytes are not recoverable, an equivalent library is written and its outcome has a `difference`. A list of inputs
    gives a list of results.
    """
    settings = Settings("fast", resolve_thread_count(threads), progress)
    return select_results(source, unpack_all(source, OutputOptions(output, directory, in_place, force), settings))


def unpack_all(sources: Sources, destination: OutputOptions, settings: Settings) -> list[Packed]:
    paths = list_sources(sources, destination)
    sdists = [path for path in paths if detect_format(path) is Sdist]
    others = [path for path in paths if path not in sdists]
    other_stage, *sdist_stages = split_into_stages(settings.progress, len(others), *[1] * len(sdists))
    results = {}
    with Publication(destination.force) as publication:
        for path, stage in zip(sdists, sdist_stages, strict=True):
            results[path] = stage_sdist_wheels(path, destination, publication, settings._replace(progress=stage))
        names = [
            *(outcome.name for result in results.values() for outcome in result.libraries),
            *(path.name for path in others),
        ]
        if sdists and (duplicates := [name for name, count in Counter(names).items() if count > 1]):
            raise OutputError(f"two inputs would both be written as {escape_text(duplicates[0])}")
        settings = settings._replace(progress=other_stage)
        rewritten = (
            rewrite_inputs(others, destination, unpack_libraries, settings, weight=UNPACKING_WEIGHT) if others else []
        )
        publication.publish()
    unpacked = list(map(_omit_ordinary_files, rewritten))
    for index, path in enumerate(paths):
        if path in results:
            unpacked.insert(index, results[path])
    return unpacked


def _omit_ordinary_files(result: Packed) -> Packed:
    outcomes = tuple(outcome for outcome in result.libraries if result.is_one_file or outcome.reason != NOT_PACKED)
    return dataclasses.replace(result, libraries=outcomes)
