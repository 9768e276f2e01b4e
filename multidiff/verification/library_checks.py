"""Verifies one library: its integrity, its equality with an original, and its kernels under the real driver."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.packing.libraries import self_check
from multidiff.packing.libraries.device_code import (
    Fingerprint,
    compute_fingerprint,
    compute_rebuilt_fingerprint,
    get_code_size,
    read_entries,
)
from multidiff.packing.libraries.offline_loader import ALL_GPUS, OfflineLoader
from multidiff.packing.libraries.packed_library import PackedLibrary, is_packed
from multidiff.runtime import core
from multidiff.runtime.containers.model import Container
from multidiff.runtime.errors import Malformed, format_names, require
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.options import format_option
from multidiff.runtime.parallel import Progress, map_in_order, split_into_stages
from multidiff.runtime.ranges import Bytes
from multidiff.runtime.sources import ByteSource
from multidiff.verification import host_code
from multidiff.verification.drivers import VENDORS, DriverFailure, DriverPool, DriverProcess, find_kernel_names
from multidiff.verification.results import VerifiedLibrary

_OTHER_RELEASE = "another release packed it, so its code was rebuilt from its archive and not by its loader"
_MAX_LISTED_NAMES = 5


class MappedLibrary:
    """A file that is not packed, with its containers."""

    def __init__(self, path: Path, threads: int) -> None:
        self._threads = threads
        with ByteSource(path) as file, ForeignReader() as foreign_reader:
            self.data = file.map_contents()
            self.containers = find_containers(self.data, foreign_reader)

    @functools.cached_property
    def fingerprints(self) -> list[Fingerprint]:
        return map_in_order(lambda container: compute_fingerprint(container, self.data), self.containers, self._threads)

    def get_bytes(self, container: Container) -> memoryview:
        return self.data[container.offset : container.byte_range.end]


class CheckOptions(NamedTuple):
    threads: int
    scratch_directory: Path
    drivers: DriverPool | None
    """None unless the containers are to be loaded on the GPU."""
    progress: Progress | None = None


class LibraryCheck:
    """Checks the file at `path`. `original_path`, if given, is not packed."""

    def __init__(self, name: str, path: Path, original_path: Path | None, options: CheckOptions) -> None:
        self._name, self._path, self._options = name, path, options
        self._original = MappedLibrary(original_path, options.threads) if original_path else None
        self._gpus: set[str] = set()
        self._notes: dict[str, None] = {}
        self._kernel_count = 0

    def run(self, stores_by_key: dict[str, Path]) -> VerifiedLibrary | None:
        """Return None for a file with no device code. Raises Malformed or MultidiffError at the first failure."""
        if is_packed_file := is_packed(self._path):
            self._check_packed(PackedLibrary(self._path, stores_by_key))
        elif not self._check_ordinary():
            return None
        gpus = tuple(sorted(self._gpus))
        return VerifiedLibrary(self._name, is_packed_file, gpus, self._kernel_count, tuple(self._notes))

    def _check_ordinary(self) -> bool:
        """Return whether the file has device code."""
        actual, original = MappedLibrary(self._path, self._options.threads), self._original
        if original and not _has_equal_bytes(original.data, actual.data):
            _compare_fingerprints(original.fingerprints, actual.fingerprints)
            host_code.compare_ordinary_files(original.data, original.containers, actual.data)
        elif not original and (file := parse_linked_file(actual.data)):
            require(not file.is_truncated(), f"it is truncated: its sections end beyond its {len(actual.data)} bytes")
        self._load_ordinary(original or actual, actual)
        return bool(actual.containers)

    def _check_packed(self, library: PackedLibrary) -> None:
        decoding, rebuilding = split_into_stages(self._options.progress, 1, 1)
        with library.open_reader() as reader, ByteSource(self._path) as file:
            assert reader.packed
            data, holder_data, undo_record = (
                file.map_contents(),
                reader.packed.holder.map_contents(),
                reader.packed.records[0],
            )
        loader = self._open_loader(holder_data)
        host_code.check_entry_point(data)
        if not library.is_edited:
            with library.open_archive() as archive:
                archive.verify(threads=self._options.threads, progress=decoding)
        if self._original:
            moved = _find_moved_containers(library, self._original)
            original_file = parse_linked_file(self._original.data)
            assert original_file
        if loader:
            self._check_rebuilt_code(library, loader)
        else:
            actual = self._unpack(library, rebuilding)
            _compare_fingerprints((self._original or actual).fingerprints, actual.fingerprints)
            self._load_ordinary(self._original or actual, actual)
        # This comes last, because packagers edit host code on purpose and need the results for the device code.
        require(
            not library.is_edited,
            "its host code was modified after packing, such as by strip, patchelf or conda. "
            "Its device code is intact, and unpack gives a working library",
        )
        if self._original:
            assert original_file
            self_check.check_host(original_file, moved, data, undo_record)

    def _open_loader(self, holder_data: memoryview) -> OfflineLoader | None:
        try:
            loader = OfflineLoader(holder_data, self._options.threads)
        except core.CoreError as refusal:
            if refusal.status != core.UNSUPPORTED:
                raise
            self._notes[_OTHER_RELEASE] = None
            return None
        loader.check_checksums()
        return loader

    def _unpack(self, library: PackedLibrary, progress: Progress | None = None) -> MappedLibrary:
        output = self._options.scratch_directory / "unpacked"
        library.write_unpacked(output, self._options.threads, progress, repack=True)
        return MappedLibrary(output, self._options.threads)

    def _check_rebuilt_code(self, library: PackedLibrary, loader: OfflineLoader) -> None:
        code_sizes = list(map(get_code_size, library.moved_containers))

        def rebuild_batches(gpus: str) -> Iterator[list[memoryview]]:
            return loader.rebuild_batches(library.first_container_index, code_sizes, gpus)

        threads = self._options.threads
        batches = (map_in_order(compute_rebuilt_fingerprint, batch, threads) for batch in rebuild_batches(ALL_GPUS))
        fingerprints = [fingerprint for batch in batches for fingerprint in batch]
        if self._original:
            by_offset = dict(
                zip(
                    (container.offset for container in self._original.containers),
                    self._original.fingerprints,
                    strict=True,
                )
            )
            _compare_fingerprints([by_offset[container.offset] for container in library.moved_containers], fingerprints)
        if not self._options.drivers:
            return
        original = self._original or self._unpack(library)
        # The manifest orders containers differently from the file, so they are paired by content.
        by_fingerprint = dict(zip(original.fingerprints, original.containers, strict=True))
        require(by_fingerprint.keys() >= set(fingerprints), "its loader rebuilds other code than its archive holds")
        drivers = (self._get_driver(container, original) for container in original.containers)
        gpus = ",".join(sorted({gpu for driver in drivers if driver for gpu in driver.gpus}))
        selected = (container for batch in rebuild_batches(gpus) for container in batch) if gpus else ()
        for index, rebuilt in enumerate(selected):
            self._compare_kernels(original, by_fingerprint[fingerprints[index]], rebuilt)
        for fingerprint in (Counter(original.fingerprints) - Counter(fingerprints)).elements():
            self._compare_kernels(
                original, by_fingerprint[fingerprint], original.get_bytes(by_fingerprint[fingerprint])
            )

    def _load_ordinary(self, original: MappedLibrary, actual: MappedLibrary) -> None:
        if self._options.drivers:
            by_fingerprint = dict(zip(original.fingerprints, original.containers, strict=True))
            for container, fingerprint in zip(actual.containers, actual.fingerprints, strict=True):
                self._compare_kernels(original, by_fingerprint[fingerprint], actual.get_bytes(container))

    def _get_driver(self, container: Container, library: MappedLibrary) -> DriverProcess | None:
        pool, vendor = self._options.drivers, VENDORS.get(container.kind)
        if not pool or not vendor or not container.entries:
            return None
        driver = pool.get_process(vendor, self._path, library.data)
        if not driver:
            self._notes[f"its {vendor} code was not loaded: {pool.failures[vendor]}"] = None
        return driver

    def _compare_kernels(self, original: MappedLibrary, container: Container, actual: Bytes) -> None:
        """Load the `container` of the `original`, and then `actual`, which must give the same kernels."""
        driver = self._get_driver(container, original)
        if not driver:
            return
        self._gpus.update(driver.gpus)
        names, stored = find_kernel_names(read_entries(container, original.data)), original.get_bytes(container)
        label = f"the container at offset {container.offset}"
        try:
            expected = driver.load_kernels(stored, names)
        except DriverFailure as failure:
            # HIP 5 aborts on any bundle that lacks code for the GPU.
            self._notes[f"{failure} on a container of the original too"] = None
            return
        try:
            is_unchanged = _has_equal_bytes(stored, actual)
            kernels = expected if is_unchanged else driver.load_kernels(actual, names) if len(actual) else {}
        except DriverFailure as failure:
            raise Malformed(f"{failure} on {label}") from failure
        if different := [name for name, attributes in expected.items() if kernels.get(name) != attributes]:
            raise Malformed(
                f"kernels of {label} do not load as the original's do: {format_names(different, _MAX_LISTED_NAMES)}"
            )
        self._kernel_count += len(kernels)


def _has_equal_bytes(first: memoryview, second: Bytes) -> bool:
    return len(first) == len(second) and self_check.starts_with(first, second)


def _find_moved_containers(library: PackedLibrary, original: MappedLibrary) -> list[Container]:
    """Return the containers of `original` that correspond to those in the archive of `library`."""
    by_range = {container.byte_range: container for container in original.containers}
    moved = [
        by_range[container.byte_range] for container in library.moved_containers if container.byte_range in by_range
    ]
    if len(moved) == len(library.moved_containers) and library.original_size == len(original.data):
        require(parse_linked_file(original.data), "the original is not a linked library or program")
        return moved
    _check_targets(_list_targets(original.containers), _list_targets(library.moved_containers))
    raise Malformed(
        f"it was packed from another file, of {library.original_size} bytes; the original has {len(original.data)}"
    )


def _list_targets(containers: Iterable[Container]) -> set[str | None]:
    return {entry.target for container in containers for entry in container.entries}


def _check_targets(expected: set[str | None], actual: set[str | None]) -> None:
    if absent := sorted(filter(None, expected - actual)):
        raise Malformed(
            f"it lacks the original's code for {format_names(absent)}; if it was thinned, pass {format_option('arch')}"
        )


def _compare_fingerprints(expected: Sequence[Fingerprint], actual: Sequence[Fingerprint]) -> None:
    if Counter(expected) == Counter(actual):
        return
    expected_entries, actual_entries = (
        Counter(entry for container in side for entry in container) for side in (expected, actual)
    )
    _check_targets({target for target, _ in expected_entries}, {target for target, _ in actual_entries})
    different = (expected_entries - actual_entries) + (actual_entries - expected_entries)
    targets = format_names(sorted({target or "no target" for target, _ in different})) or "some containers"
    raise Malformed(f"its device code differs from the original's for {targets}")
