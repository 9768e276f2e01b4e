"""Runs the loader's rebuilding code on a packed file that is mapped but not loaded."""

import itertools
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from multidiff.core.cache.entry_layout import CachedContainerRow, CacheEntryHeader
from multidiff.core.language import get_dtype
from multidiff.core.loader import offline
from multidiff.core.loader.manifest.layout import Manifest
from multidiff.core.support.arena import ScopedArena
from multidiff.packing.manifest.writer import DESCRIPTORS_SIZE
from multidiff.runtime import kernels, packed
from multidiff.runtime.errors import require
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.limits import MIB

ALL_GPUS = "all"
_BATCH_SIZE = 512 * MIB


class OfflineLoader:
    """The loader of the packed file or store `data`.

    Raises Malformed if the manifest is damaged, and core.Refused if another release wrote it.
    """

    def __init__(self, data: memoryview, threads: int) -> None:
        file = parse_linked_file(data)
        sections = file.find_sections(packed.MANIFEST_SECTION) if file else []
        require(sections, f"the section {packed.MANIFEST_SECTION} is missing")
        # The manifest's address is valid only while the mapping is referenced.
        assert file
        self._file, self._threads, self._section = file, threads, sections[0]
        self._manifest_address = kernels.find_manifest(data, self._section.offset)[0]

    def check_checksums(self) -> None:
        """Check the parts that only a real load reads: the loader's instructions, bindings and constants."""
        file, address = self._file, self._section.address + DESCRIPTORS_SIZE
        header = np.frombuffer(file.data, get_dtype(Manifest), 1, self._section.offset + DESCRIPTORS_SIZE)[0]
        for field, compute_checksum in (("code", zlib.crc32), ("early", zlib.adler32)):
            start, size = header[field].item()
            contents = file.data[file.get_file_offset(address + start) or 0 :][:size]
            is_valid = compute_checksum(contents) == header[f"{field}_checksum"]
            require(is_valid, f"the loader's {size} bytes at address {address + start:#x} fail their checksum")

    def rebuild_batches(
        self, first_index: int, code_sizes: Sequence[int], gpus: str = ALL_GPUS
    ) -> Iterator[list[memoryview]]:
        """Yield the containers from `first_index` on, in manifest order, with the entries that `gpus` select.

        `code_sizes` has the decompressed size of each container, which bounds the batches. A batch is valid until the
        next one is requested. A container with no code for `gpus` is empty.
        """
        ends = itertools.accumulate(code_sizes)
        for _, batch in itertools.groupby(end // _BATCH_SIZE for end in ends):
            count = len(list(batch))
            with ScopedArena() as arena:
                entry = np.asarray(
                    offline.rebuild_containers(
                        self._manifest_address, first_index, count, gpus.encode(), self._threads, arena
                    )
                )
            try:
                yield _split_containers(entry, count)
            finally:
                offline.free_cache_entry(entry)
            first_index += count


def _split_containers(cache_entry: np.ndarray, count: int) -> list[memoryview]:
    if not len(cache_entry):
        return [memoryview(b"")] * count
    rows = np.frombuffer(
        cache_entry, get_dtype(CachedContainerRow), count, get_dtype(CacheEntryHeader).itemsize
    ).tolist()
    return [cache_entry.data[start : start + size] for start, size, *_ in rows]
