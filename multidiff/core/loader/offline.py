"""Runs the loader's rebuilding on a file that is not loaded: for `pack`, `verify` and `cache --warm`."""

from multidiff.core.language import Bytes, Span, helper, kernel, runtime_kernel
from multidiff.core.language.primitives import address_of, attempt, fail, local, size_of, struct_at
from multidiff.core.loader.gpus import GpuSet, parse_arch_variable, select_every_gpu
from multidiff.core.loader.manifest.layout import (
    AT_LOAD,
    DESCRIPTOR_COPY_COUNT,
    GROUP_COUNT,
    MANIFEST_ID,
    ContainerRow,
    EntryRow,
    LibraryDescriptor,
    Manifest,
)
from multidiff.core.loader.manifest.selection import select_entries
from multidiff.core.loader.manifest.validation import check_manifest
from multidiff.core.loader.rebuilding.entry_layout import compute_layout, get_single_container_size
from multidiff.core.loader.rebuilding.provider import (
    REBUILT,
    CodeProvider,
    CodeRequest,
    get_first_failure,
    get_or_rebuild_code,
    initialize_provider,
    request_group,
)
from multidiff.core.support.arena import Arena, allocate_struct
from multidiff.core.support.failures import require_status
from multidiff.core.system import pages
from multidiff.runtime.core import UNSUPPORTED


@kernel
def compute_max_size(container: Span[ContainerRow], entries: Span[EntryRow], arena: Arena) -> int:
    """Return the worst-case size of `container` with all its `entries`. The contents of their headers are not read."""
    manifest, gpus = allocate_struct(arena, Manifest), local(GpuSet)
    manifest.containers.start, manifest.containers.count = address_of(container) - address_of(manifest), 1
    manifest.entries.start, manifest.entries.count = address_of(entries) - address_of(manifest), len(entries)
    select_every_gpu(gpus, "the worst case is measured")
    return get_single_container_size(compute_layout(select_entries(manifest, 0, 1, gpus, arena), arena))


@kernel
def rebuild_containers(
    manifest_address: int, first: int, count: int, arch: Bytes, thread_count: int, arena: Arena
) -> Bytes:
    """Return a cache entry with the code of `count` containers for `arch`. Free it with `free_cache_entry`."""
    provider, request, gpus = allocate_struct(arena, CodeProvider), local(CodeRequest), local(GpuSet)
    initialize_provider(provider, struct_at(Manifest, manifest_address), 0, thread_count)
    provider.cache.limit, request.group, request.first, request.count = 0, AT_LOAD, first, count
    parse_arch_variable(arch, gpus)
    _provide_code(provider, request, gpus, arena)
    return request.memory


@kernel
def free_cache_entry(entry: Bytes) -> None:
    pages.unmap_pages(entry)


@helper
def _provide_code(provider: CodeProvider, request: CodeRequest, gpus: GpuSet, arena: Arena) -> None:
    failure = attempt(get_or_rebuild_code, provider, request, gpus, arena) or get_first_failure(request)
    if failure:
        pages.unmap_pages(request.memory)
    fail(failure)


@runtime_kernel
def find_manifest(file: Bytes, descriptor: int) -> tuple[int, int]:
    """Validate the manifest after the descriptors at offset `descriptor`. Returns its address and its group count."""
    start = descriptor + DESCRIPTOR_COPY_COUNT * size_of(LibraryDescriptor)
    manifest, size_after = struct_at(Manifest, address_of(file) + start), len(file) - start
    is_same_build = descriptor >= 0 and size_after >= size_of(Manifest) and manifest.build_id == MANIFEST_ID
    require_status(is_same_build, UNSUPPORTED, "another release of multidiff packed it")
    check_manifest(manifest, start, size_after)
    return address_of(manifest), manifest.libraries.count * GROUP_COUNT


@runtime_kernel
def warm_group(
    manifest: Manifest, group: int, arch: Bytes, is_fixed: bool, thread_count: int, arena: Arena
) -> tuple[bool, int, int]:
    """Cache the code that the GPUs in `arch` need or, if `is_fixed`, that this value of MULTIDIFF_ARCH selects.

    Returns whether the entry is now in the cache, its size, and an ID that distinguishes it from other entries.
    """
    provider, request, gpus = allocate_struct(arena, CodeProvider), local(CodeRequest), local(GpuSet)
    initialize_provider(provider, manifest, group // GROUP_COUNT, thread_count)
    request_group(provider, group % GROUP_COUNT, request)
    # The caller reports an entry that exceeds the limit.
    provider.cache.is_limit_configured = False
    parse_arch_variable(arch if is_fixed or request.group != AT_LOAD else "all", gpus)
    if request.count:
        _provide_code(provider, request, gpus, arena)
    pages.unmap_pages(request.memory)
    return request.outcome != REBUILT, len(request.memory), request.entry_id
