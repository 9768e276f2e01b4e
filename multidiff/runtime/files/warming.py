"""Fills the cache for packed files without loading them, by calling the loader's own kernels."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import core, kernels, packed
from ..arena import scoped_arena
from ..errors import InputError, Malformed, SelectionError, convert_os_errors, escape_text
from ..hosts.registry import parse_linked_file
from ..packed_sources import open_packed
from ..sources import ByteSource
from ..targets import amd
from ..targets.devices import list_known_devices
from ..targets.names import GPU_PLATFORMS
from ..targets.request import parse_request

EVERY_GPU = "all"


class WarmResult(NamedTuple):
    path: Path
    size: int
    is_cached: bool


class WarmRequest(NamedTuple):
    requests: Sequence[str]
    environment_arch: str
    """The value of MULTIDIFF_ARCH, which the loader will use verbatim, or empty."""
    threads: int


def list_gpu_requests(arch_values: Sequence[str]) -> list[str]:
    """Return one request per GPU, spelled as its runtime reports it, since entries are keyed by the set of GPUs."""
    if EVERY_GPU in map(str.lower, arch_values):
        return [EVERY_GPU]
    requests = []
    for term in parse_request(arch_values, ()).terms:
        device = term.device
        name = f"sm_{device.capability}" if device.capability else device.processor
        if name in amd.PROCESSORS:
            requests += [":".join([name, *setting]) for setting in amd.iter_feature_settings(device.features)]
        elif device.platform in GPU_PLATFORMS and name in list_known_devices():
            requests.append(name)
        elif "native" not in map(str.lower, arch_values):
            raise SelectionError(f"{escape_text(term.text)}: is not a known GPU; use a name such as 9.0 or gfx90a")
    if not requests:
        raise SelectionError(f"{escape_text(' '.join(arch_values))}: no GPU was found")
    return list(dict.fromkeys(requests))


def warm_path(path: Path, warm_request: WarmRequest) -> Iterator[WarmResult]:
    """Warm the packed file `path`, or each one under that directory. A store warms all its users."""
    warmed_libraries: set[tuple[str, int]] = set()
    if not path.is_dir():
        warmed = _warm_file(path, warm_request, warmed_libraries)
        if not warmed:
            raise InputError(f"{escape_text(path)}: is not a packed library or program")
        yield warmed
        return
    files = (Path(directory, name) for directory, _, names in os.walk(path) for name in sorted(names))
    results = filter(
        None, (_warm_file(file, warm_request, warmed_libraries) for file in files if not file.is_symlink())
    )
    if not (first_result := next(results, None)):
        raise InputError(f"{escape_text(path)}: holds no packed library or program")
    yield from itertools.chain([first_result], results)


def _warm_file(path: Path, warm_request: WarmRequest, warmed_libraries: set[tuple[str, int]]) -> WarmResult | None:
    """Warm one file. `warmed_libraries` holds the shared archive's key and the index of each library already warmed."""
    with convert_os_errors(InputError, path):
        if not path.is_file() and path.exists():
            return None
    try:
        with ByteSource(path) as input_file:
            source = open_packed(input_file) if input_file.may_be_packed else None
            if not source:
                return None
            with source.holder:
                data = source.holder.map_contents()
        library_indexes = set(range(len(source.records))) if source.file_index is None else {source.file_index}
        if source.store:
            library_indexes = {index for index in library_indexes if (source.store.key, index) not in warmed_libraries}
            warmed_libraries.update((source.store.key, index) for index in library_indexes)
        host = parse_linked_file(data)
        if not library_indexes or not host or not host.find_sections(packed.MANIFEST_SECTION):
            return None
        manifest, group_count = kernels.find_manifest(data, host.find_sections(packed.MANIFEST_SECTION)[0].offset)
        library_count = len(source.store.records) if source.store else 1
        groups = (group for group in range(group_count) if group * library_count // group_count in library_indexes)
        entries = {
            entry for group in groups for entry in _warm_group(kernels.ManifestPointer(manifest), group, warm_request)
        }
    except (Malformed, core.CoreError) as cause:
        raise InputError(f"{escape_text(path)}: cannot rebuild its code: {cause}") from cause
    return WarmResult(path, sum(size for _, size, _ in entries), all(is_cached for is_cached, _, _ in entries))


def _warm_group(
    manifest: kernels.ManifestPointer, group: int, warm_request: WarmRequest
) -> Iterator[tuple[bool, int, int]]:
    """Yield, for each entry, whether it is cached, its size and a value that identifies it."""
    is_fixed = bool(warm_request.environment_arch) and "native" not in warm_request.environment_arch.lower()
    for request in map(os.fsencode, [warm_request.environment_arch] if is_fixed else warm_request.requests):
        with scoped_arena() as arena:
            is_cached, size, entry_id = kernels.warm_group(
                manifest, group, request, is_fixed, warm_request.threads, arena
            )
        yield bool(is_cached), size, entry_id
