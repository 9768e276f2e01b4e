"""Selects a sample of containers, and measures the encoder on it."""

import bisect
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan.decompression import locate_bundle_body
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.scan.recipes import find_recipe
from multidiff.inspection.estimation.device_code import SourceContainer, count_distinct_windows, sketch_container
from multidiff.packing.libraries.archiving import archive_containers
from multidiff.packing.settings import Settings
from multidiff.runtime.containers.compression import decompress
from multidiff.runtime.containers.model import Compression, Container, ContainerKind, Entry
from multidiff.runtime.errors import Malformed
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Range

_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE = 0.07, 6 * MIB
_RUN_COUNT = 4
# At zstd's level 19, recompression is several times slower than encoding, so its sample is smaller.
_RECOMPRESSION_FRACTION, _MIN_RECOMPRESSION_SIZE = 0.003, MIB // 4


class EncoderRates(NamedTuple):
    """The archive's bytes and the CPU time, per distinct window and per byte of decompressed code."""

    bytes_per_window: float
    seconds_per_window: float
    seconds_per_byte: float


class RecompressionCost(NamedTuple):
    """The cost of reproducing the vendor's compressed bytes exactly, which `--repack` avoids."""

    size: float
    seconds: float


class _SampledPayload(NamedTuple):
    """A vendor-compressed slot or bundle. `size` is its decompressed size."""

    file: InputFile
    byte_range: Range
    compression: Compression
    size: int


def select_sample(sources: Sequence[SourceContainer]) -> list[SourceContainer]:
    """Return evenly spaced runs of adjacent `sources`, which preserve the redundancy between similar containers."""
    total_size = sum(source.code_size for source in sources)
    budget = max(int(_SAMPLE_FRACTION * total_size), _MIN_SAMPLE_SIZE)
    if total_size <= budget:
        return list(sources)
    candidates = [source for source in sources if source.code_size <= budget // 2]
    if sum(source.code_size for source in candidates) < 2 * budget:
        candidates = [_truncate_container(source, budget) for source in sources]
    ends = list(itertools.accumulate(source.code_size for source in candidates))
    selected: set[int] = set()
    sample_size = 0
    for run in range(_RUN_COUNT):
        first = bisect.bisect(ends, ends[-1] * (2 * run + 1) // (2 * _RUN_COUNT))
        for index in range(first, len(candidates)):
            if sample_size >= budget * (run + 1) // _RUN_COUNT:
                break
            if index not in selected and (not selected or sample_size + candidates[index].code_size <= budget):
                selected.add(index)
                sample_size += candidates[index].code_size
    return [candidates[index] for index in sorted(selected)]


def _truncate_container(source: SourceContainer, max_size: int) -> SourceContainer:
    """Keep the leading slots of `source` that fit in `max_size`, and at least one."""
    ends = list(itertools.accumulate(slot.size for slot in source.slots))
    return source._replace(slots=source.slots[: max(bisect.bisect(ends, max_size), 1)])


def measure_encoder(sample: Sequence[SourceContainer], scratch_directory: Path, settings: Settings) -> EncoderRates:
    """Archive `sample` as `pack` would, from a decompressed copy in `scratch_directory`."""
    code_path, archive_path = scratch_directory / "sample", scratch_directory / "sample.mdiff"
    start_time, containers = time.process_time(), []
    with code_path.open("xb") as output:
        for source in sample:
            offset, entries = output.tell(), []
            for entry, code in source.read_entries():
                entries.append(Entry(output.tell() - offset, len(code), len(code), entry.target, entry.suffix))
                output.write(code)
            size = output.tell() - offset
            containers.append(Container(ContainerKind.BUNDLE, offset, size, size, entries))
    file = InputFile(code_path.name, code_path, code_path.stat(), None, "")
    archive_containers([(file, containers)], archive_path, settings)
    seconds = time.process_time() - start_time
    window_count = count_distinct_windows(list(map(sketch_container, sample))) or 1
    return EncoderRates(archive_path.stat().st_size / window_count, seconds / window_count, seconds / (file.size or 1))


def measure_recompression(sources: Sequence[SourceContainer]) -> RecompressionCost:
    """Extrapolate from a few payloads of each compression format, since the formats' costs differ widely."""
    strata = defaultdict(list)
    for source in sources:
        for payload in _list_payloads(source):
            strata[source.container.kind, payload.compression].append(payload)
    size = seconds = 0.0
    for payloads in strata.values():
        sample, start_time = _select_payloads(payloads), time.process_time()
        added_size = sum(map(_measure_recompression_data, sample))
        seconds += (time.process_time() - start_time) * _sum_sizes(payloads) / _sum_sizes(sample)
        size += added_size * _sum_stored_sizes(payloads) / _sum_stored_sizes(sample)
    return RecompressionCost(size, seconds)


def _list_payloads(source: SourceContainer) -> Iterator[_SampledPayload]:
    file, container, slots = source
    if container.kind == ContainerKind.COMPRESSED_BUNDLE:
        yield _SampledPayload(file, *locate_bundle_body(file, container), container.inner_size)
    for slot in slots:
        if slot.compression and slot.size and slot.byte_range.size:
            byte_range = Range(container.offset + slot.byte_range.start, slot.byte_range.size)
            yield _SampledPayload(file, byte_range, slot.compression, slot.size)


def _select_payloads(payloads: Sequence[_SampledPayload]) -> list[_SampledPayload]:
    """Return the largest payloads that fit the budget, or else the smallest: fixed costs dominate tiny ones."""
    budget = max(_RECOMPRESSION_FRACTION * _sum_sizes(payloads), _MIN_RECOMPRESSION_SIZE)
    descending, sample, remaining = sorted(payloads, key=lambda payload: -payload.size), [], budget
    for payload in descending:
        if payload.size <= min(remaining, budget / 2) and remaining > budget / 8:
            sample.append(payload)
            remaining -= payload.size
    if remaining > budget / 2:
        sample += [payload for payload in descending if payload.size > budget / 2][-1:]
    return sample


def _measure_recompression_data(payload: _SampledPayload) -> int:
    """Return the bytes that the archive needs to reproduce `payload`: all of them if no predictor matches."""
    stored = payload.file.read(payload.byte_range)
    try:
        code = decompress(payload.compression, stored, payload.size)
    except Malformed:
        return 0  # The window count already includes it as stored.
    return len(find_recipe(payload.compression, stored, code, True, lambda _: None) or stored)


def _sum_sizes(payloads: Sequence[_SampledPayload]) -> int:
    return sum(payload.size for payload in payloads)


def _sum_stored_sizes(payloads: Sequence[_SampledPayload]) -> int:
    return sum(payload.byte_range.size for payload in payloads)
