"""Estimates the size of libraries packed individually and with a shared store, without packing them both ways.

zstd, which is many times faster than packing, measures how much code each library has and how much they share. A sample
of libraries that are packed individually calibrates the result.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import zstandard

from multidiff.encoding.range_slicing import slice_ranges
from multidiff.packing.libraries.packable import Packable
from multidiff.packing.libraries.preference import choose_gpus, select_entries
from multidiff.packing.settings import Settings
from multidiff.packing.stubs.selection import select_stub
from multidiff.runtime.containers import compressed_bundle
from multidiff.runtime.containers.compression import extract_slot_code
from multidiff.runtime.containers.model import ContainerKind
from multidiff.runtime.errors import Malformed
from multidiff.runtime.limits import MIB
from multidiff.runtime.ranges import Bytes, Range, find_uncovered_ranges
from multidiff.runtime.targets.names import Target

_WINDOW_LOG = 27
_PROBED_SIZE = 3 << (_WINDOW_LOG - 2)
_HOST_SAMPLE_SIZE, _HOST_SAMPLE_COUNT = MIB // 8, 64
_SAMPLED_FRACTION = 1 / 16
_COMPRESSED_MEMBER_OVERHEAD, _PLAIN_MEMBER_OVERHEAD = 400, 1000
"""The bytes that each member adds to itself and to its store, besides its code."""


class SizeEstimator:
    """Sizes are as shipped, so compressed in a wheel. Members are identified by their indices."""

    def __init__(self, members: Sequence[Packable], settings: Settings) -> None:
        self._members, compression = members, members[0].library.compression
        self._loader_size = compression.measure_file(select_stub(members[0].host.file, settings.effort).path)
        self._member_overhead = _COMPRESSED_MEMBER_OVERHEAD if compression.is_compressed else _PLAIN_MEMBER_OVERHEAD
        self._host_sizes = list(map(_estimate_host_size, members))
        gpus = choose_gpus(settings.prefer, (container for member in members for container in member.host.containers))
        probes = [_read_code_sample(member, gpus, _PROBED_SIZE // len(members) + 1) for member in members]
        individual_sizes = [_measure_compressed_size([probe]) for probe in probes]
        ratios = (size / (len(probe) or 1) for size, probe in zip(individual_sizes, probes, strict=True))
        self._zstd_sizes = [ratio * _get_code_size(member) for ratio, member in zip(ratios, members, strict=True)]
        """For each member, the size of all its code as zstd would compress it."""
        self._shared_ratio = min(_measure_compressed_size(probes) / sum(individual_sizes), 1)
        self._indices_by_vendor: dict[bool, list[int]] = {}
        """The members' indices by vendor. Each vendor's code packs differently, and so is calibrated separately."""
        for index in sorted(range(len(members)), key=self._zstd_sizes.__getitem__):
            is_cuda = members[index].host.containers[0].kind == ContainerKind.FATBIN
            self._indices_by_vendor.setdefault(is_cuda, []).append(index)
        self._archive_sizes = [0.0] * len(members)
        """For each member, the size of its archive if it is packed individually."""

    def choose_sample(self) -> list[int]:
        """Return the members to pack individually: for each vendor, a few of median size that may shrink."""
        return [index for indices in self._indices_by_vendor.values() for index in self._choose_vendor_sample(indices)]

    def _choose_vendor_sample(self, indices: Sequence[int]) -> Iterator[int]:
        candidates = [
            i for i in indices if self._host_sizes[i] + self._loader_size < self._members[i].library.stored_size
        ]
        budget = _SAMPLED_FRACTION * sum(self._zstd_sizes[index] for index in indices)
        while candidates and budget > 0:
            index = candidates.pop((len(candidates) - 1) // 2)
            budget -= self._zstd_sizes[index]
            yield index

    def calibrate(self, sizes: Mapping[int, int]) -> None:
        """Calibrate the estimate with the packed `sizes` of the sample, by member index."""
        for index, size in sizes.items():
            # Packing also removes padding from the host code.
            self._host_sizes[index] = min(self._host_sizes[index], size - self._loader_size)
            self._archive_sizes[index] = size - self._host_sizes[index] - self._loader_size
        for indices in self._indices_by_vendor.values():
            sampled = [index for index in indices if index in sizes]
            scale = sum(self._archive_sizes[i] for i in sampled) / (sum(self._zstd_sizes[i] for i in sampled) or 1)
            for index in {*indices} - {*sampled}:
                self._archive_sizes[index] = scale * self._zstd_sizes[index]

    @property
    def individual_size(self) -> float:
        parts = zip(self._host_sizes, self._archive_sizes, self._members, strict=True)
        return sum(min(host + self._loader_size + code, member.library.stored_size) for host, code, member in parts)

    @property
    def shared_size(self) -> float:
        code = max(self._shared_ratio * sum(self._archive_sizes), *self._archive_sizes)
        return sum(self._host_sizes) + self._member_overhead * len(self._host_sizes) + self._loader_size + code


def _get_code_size(member: Packable) -> int:
    return sum(entry.size for container in member.host.containers for entry in container.entries)


def _estimate_host_size(member: Packable) -> int:
    """Estimate the shipped size of the host code. For a large library, only evenly spaced samples are compressed."""
    data, size = member.host.file.data, member.file.size - member.host.device_size
    if not member.library.compression.is_compressed:
        return size
    host_ranges = find_uncovered_ranges(member.host.container_ranges, len(data))
    starts = range(0, size, max(_HOST_SAMPLE_SIZE, size // _HOST_SAMPLE_COUNT))
    parts = (part for start in starts for part in slice_ranges(host_ranges, Range(start, _HOST_SAMPLE_SIZE)))
    sample = b"".join(data[part.start : part.end] for part in parts)
    return member.library.compression.measure_data(sample) * size // len(sample)


def _read_code_sample(member: Packable, gpus: Sequence[Target], size: int) -> bytes:
    """Return the first `size` bytes of the member's code, for `gpus` if it has code for them."""
    probe = bytearray()
    for code in _read_preferred_entries(member, gpus):
        probe += code[: size - len(probe)]
        if len(probe) == size:
            break
    return bytes(probe)


def _read_preferred_entries(member: Packable, gpus: Sequence[Target]) -> Iterator[Bytes]:
    for container in (container for container in member.host.containers if container.entries):
        index = next(iter(select_entries(gpus, container)), len(container.entries) - 1)
        slot = next(slot for slot in container.slots if index in slot.entry_indexes)
        data = member.host.file.data[container.offset : container.byte_range.end]
        with suppress(Malformed):
            if container.kind == ContainerKind.COMPRESSED_BUNDLE:
                data = memoryview(compressed_bundle.decompress_inner_bundle(data))
            yield extract_slot_code(slot, data[slot.byte_range.start : slot.byte_range.end])[
                index - slot.entry_indexes.start
            ]


def _measure_compressed_size(parts: Iterable[bytes]) -> int:
    data = b"".join(parts)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        3, source_size=len(data) + 1, window_log=_WINDOW_LOG, enable_ldm=True
    )
    return len(zstandard.ZstdCompressor(compression_params=parameters).compress(data))
