"""Unpacks the packed libraries of a batch."""

from pathlib import Path

from multidiff.packing.batch import Batch, Library
from multidiff.packing.libraries.packed_library import (
    PackedLibrary,
    is_packed,
    read_store_key,
    rename_in_errors,
)
from multidiff.packing.outcomes import IS_STORE, NOT_PACKED, Outcome
from multidiff.packing.scheduler import schedule_tasks
from multidiff.packing.settings import Settings

UNPACKING_WEIGHT = 8
"""For progress reports: the time of unpacking relative to that of thinning."""
_EDITED = "it keeps the edits made after packing, such as those of strip, patchelf or conda"
_REPACKED = "its device code is equal to the original's, but compressed differently"


def unpack_libraries(batch: Batch, settings: Settings) -> list[Outcome]:
    return schedule_tasks(
        lambda library, job_settings: unpack_library(library, batch.stores_by_key, job_settings),
        batch.libraries,
        [library.size for library in batch.libraries],
        settings,
    )


def unpack_library(library: Library, stores_by_key: dict[str, Path], settings: Settings) -> Outcome:
    file = library.get_input_file()
    if not is_packed(library.source):
        return library.make_unchanged_outcome(NOT_PACKED)
    if read_store_key(library.source):
        return library.make_unchanged_outcome(IS_STORE)
    with rename_in_errors(library.source, library.relative_path):
        packed_library = PackedLibrary(library.source, stores_by_key)
        packed_library.write_unpacked(library.output, settings.threads, settings.progress)
    file.check_unchanged()
    difference = _EDITED if packed_library.is_edited else _REPACKED if packed_library.is_repacked else None
    return Outcome(library.relative_path, file.size, library.output.stat().st_size, difference=difference)
