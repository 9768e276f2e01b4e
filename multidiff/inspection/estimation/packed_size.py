"""Predicts the size of a packed package and the CPU time to pack it, from the encoder's rates on a sample."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from multidiff.inspection.estimation.device_code import (
    SketchedContainer,
    SourceContainer,
    count_distinct_windows,
    order_by_similarity,
    sketch_container,
)
from multidiff.inspection.estimation.sampling import measure_encoder, measure_recompression, select_sample
from multidiff.inspection.model import Estimate, FileSource, InspectedFile
from multidiff.packing.settings import Settings
from multidiff.packing.stubs.selection import select_stub
from multidiff.runtime.files.publishing import create_staging_directory, get_temporary_directory
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.parallel import Progress, ProgressMeter, map_in_order, split_into_stages

_MIN_STORE_SAVING = 0.1
"""`pack` uses a store only if it saves this fraction."""
_STORE_MEMBER_OVERHEAD = 600
_ENCODING_OVERHEAD = 1.25
"""The time of `pack` for device code, relative to encoding alone. It also decompresses the code and checks it."""
_SECONDS_PER_ZIPPED_BYTE, _SECONDS_PER_PLAIN_BYTE = 8e-8, 5e-9
"""The CPU time to rewrite a library's other bytes, with and without deflate."""


class _EstimatedLibrary(NamedTuple):
    stored_size: int
    host_size: int
    """The stored size without the movable code."""
    source: FileSource
    containers: list[SketchedContainer]


def estimate_packing(
    files: Sequence[InspectedFile], package_size: int, threads: int, progress: Progress | None
) -> Estimate:
    """Estimate the result of `pack` for `files`, which are stored in `package_size` bytes and are still on disk."""
    sketching, encoding = split_into_stages(progress, 1, 3)
    groups = _sketch_libraries(files, threads, sketching)
    ordered_groups = [
        order_by_similarity([item for library in group for item in library.containers]) for group in groups
    ]
    sources = [item.source for containers in ordered_groups for item in containers]
    if not sources:
        return Estimate(package_size, package_size)
    with create_staging_directory(get_temporary_directory(), get_temporary_directory()) as scratch_directory:
        rates = measure_encoder(select_sample(sources), scratch_directory, Settings("default", threads, encoding))
    recompression = measure_recompression(sources)
    window_counts = list(map(count_distinct_windows, ordered_groups))
    bytes_per_window = rates.bytes_per_window + recompression.size / (sum(window_counts) or 1)
    saving = sum(
        sum(library.stored_size for library in group) - _estimate_group_size(group, window_count, bytes_per_window)
        for group, window_count in zip(groups, window_counts, strict=True)
    )
    # Encoding time depends on both measures: redundant code is quicker per byte, but not free.
    code_size = sum(source.code_size for source in sources)
    seconds = (
        _ENCODING_OVERHEAD * (rates.seconds_per_byte * code_size + rates.seconds_per_window * sum(window_counts)) / 2
    )
    seconds += sum(_estimate_rewrite_seconds(file) for file in files if file.movable_code)
    return Estimate(
        package_size, package_size - round(saving), round(seconds + recompression.seconds, 1), round(seconds, 1)
    )


def add_estimates(estimates: Iterable[Estimate | None]) -> Estimate | None:
    """Return the sum of the `estimates` that are not None, or None if all are."""
    rows = [dataclasses.astuple(estimate) for estimate in estimates if estimate]
    return Estimate(*(round(sum(column), 1) for column in zip(*rows, strict=True))) if rows else None


def measure_loader(source: FileSource) -> int:
    """Return the stored size of the loader that `pack` would add to the library `source`."""
    library = parse_linked_file(source.file.map())
    assert library
    return source.compression.measure_file(select_stub(library, "default").path)


def _sketch_libraries(
    files: Sequence[InspectedFile], threads: int, progress: Progress | None
) -> list[list[_EstimatedLibrary]]:
    """Return the packable libraries in `files`, grouped by the store that they could share."""
    meter = ProgressMeter(progress, sum(file.sizes.movable for file in files if file.movable_code and file.sizes))

    def sketch_and_report(source: SourceContainer) -> SketchedContainer:
        sketched = sketch_container(source)
        meter.advance(source.container.size)
        return sketched

    groups = defaultdict(list)
    for file in files:
        if code := file.movable_code:
            sources = [SourceContainer(code.source.file, item, item.slots) for item in code.containers if item.entries]
            containers = map_in_order(sketch_and_report, sources, threads)
            host_size = file.stored_size - file.stored_sizes.movable
            groups[code.store_key].append(_EstimatedLibrary(file.stored_size, host_size, code.source, containers))
    return list(groups.values())


def _estimate_group_size(libraries: Sequence[_EstimatedLibrary], window_count: float, bytes_per_window: float) -> float:
    """Return the stored size of `libraries` after `pack`: around one store if that pays, or else each by itself."""
    loader_size = measure_loader(libraries[0].source)
    separate_size = 0.0
    for library in libraries:
        archive_size = bytes_per_window * count_distinct_windows(order_by_similarity(library.containers))
        separate_size += min(library.host_size + loader_size + archive_size, library.stored_size)
    host_size = sum(library.host_size + _STORE_MEMBER_OVERHEAD for library in libraries)
    shared_size = host_size + loader_size + bytes_per_window * window_count
    return shared_size if shared_size <= (1 - _MIN_STORE_SAVING) * separate_size else separate_size


def _estimate_rewrite_seconds(file: InspectedFile) -> float:
    host_size = file.size - (file.sizes.movable if file.sizes else 0)
    return host_size * (_SECONDS_PER_ZIPPED_BYTE if file.is_compressed else _SECONDS_PER_PLAIN_BYTE)
