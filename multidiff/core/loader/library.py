"""The state of a packed file in this process, and pointing its wrappers to its rebuilt containers."""

from typing import Annotated

from multidiff.core.cache.entry_layout import get_container_rows, get_row_offset
from multidiff.core.language import I64, U8, U32, Bytes, Ref, Span, Struct, Words, constant, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, local, size_of, span_at, struct_at
from multidiff.core.loader.gpus import GpuSet, add_gpu, get_gpu_name, select_every_gpu
from multidiff.core.loader.manifest.layout import (
    FATBIN,
    FOR_CUDA,
    FOR_HIP,
    GROUP_COUNT,
    ContainerRow,
    LibraryDescriptor,
    LibraryRow,
    WrapperSlot,
    get_manifest,
    get_rows,
)
from multidiff.core.loader.process.objects import LoadedObject, contains_address
from multidiff.core.loader.process.patching import write_word
from multidiff.core.loader.rebuilding.provider import (
    CodeProvider,
    CodeRequest,
    get_or_rebuild_code,
    initialize_provider,
    may_be_mapped,
    request_group,
)
from multidiff.core.loader.region import ReservedRegion, remap_into_region
from multidiff.core.loader.report import log_failure
from multidiff.core.support.arena import Arena, release_arena
from multidiff.core.support.failures import get_status, require, require_status
from multidiff.core.support.text import Chars, is_text_equal
from multidiff.core.support.threads import Lock, acquire_lock, get_default_thread_count, release_lock
from multidiff.core.system import pages
from multidiff.runtime.containers import fatbin
from multidiff.runtime.core import NO_MEMORY, SYSTEM_ERROR
from multidiff.runtime.schema import NONE

_POINTER_OFFSET = 8
_CUDA_WRAPPER_MAGIC, _VERSION_WITH_LIST = 0x466243B1, 2
_FATBIN_PLACEHOLDER = constant(fatbin.EMPTY)


class _Wrapper(Struct):
    magic: U32
    version: U32
    container: int
    """At `_POINTER_OFFSET`. Its address is a `WrapperSlot`."""
    linked_list: int
    """With -rdc, the address of a null-terminated array of the containers that were linked."""


class Subscription(Struct):
    """A group of a library's containers, as a node in the list of the hook that it waits for."""

    next: "Ref[Subscription]"
    hook: int
    """The address of the `Hook`, or 0."""
    load_code: int
    """A callback in the library's own stub, because the hook's stub may lack the decoders that its archive needs."""
    library: int
    group: int
    is_lazy: bool
    """The runtime asks for one container at a time."""
    is_loaded: bool


class LoadedLibrary(Struct):
    next: "Ref[LoadedLibrary]"
    descriptor: Ref[LibraryDescriptor]
    loaded: LoadedObject
    linker: "Ref[LoadedLibrary]"
    """The library whose wrappers list this library's relocatable containers. It is usually this library."""
    provider: CodeProvider
    requested_gpus: GpuSet
    """The GPUs that MULTIDIFF_ARCH names."""
    is_audited: bool
    lock: Lock
    subscriptions: Annotated[Span[Subscription], 2]
    """One for CUDA and one for HIP."""
    region: ReservedRegion
    has_reserved_ranges: bool
    """Each bundle has a fixed address range, because HIP copies a bundle's address at registration."""
    addresses: Words
    """For each container, the address of its rebuilt code or of its reserved range, or 0."""
    placeholders: Words
    """For each slot, the address of the empty container that it pointed to at load."""


@kernel
def get_state_size(container_count: int, slot_count: int) -> int:
    """Return the size of a `LoadedLibrary` with its `addresses` and `placeholders`."""
    return size_of(LoadedLibrary) + 8 * (container_count + slot_count)


@kernel
def create_library(descriptor: LibraryDescriptor, loaded: LoadedObject) -> LoadedLibrary:
    manifest, region = get_manifest(descriptor), local(ReservedRegion)
    row = get_rows(manifest, LibraryRow, manifest.libraries)[descriptor.library]
    count = row.groups[GROUP_COUNT] - row.groups[0]
    region.free = span_at(U8, address_of(descriptor) + descriptor.region.start, descriptor.region.count)
    memory = remap_into_region(region, pages.allocate_pages(get_state_size(count, row.slots.count)))
    require_status(len(memory) > 0, NO_MEMORY, "out of memory")
    library = struct_at(LoadedLibrary, address_of(memory))
    words = span_at(I64, address_of(memory) + size_of(LoadedLibrary), count + row.slots.count)
    library.descriptor, library.loaded, library.linker, library.region = descriptor, loaded, library, region
    library.addresses, library.placeholders = words[:count], words[count:]
    initialize_provider(library.provider, manifest, descriptor.library, get_default_thread_count())
    for index, slot in enumerate(_get_slots(library)):
        library.placeholders[index] = _read_word(loaded.bias + slot.address)
    return library


@helper
def get_subscription(library: LoadedLibrary, group: int) -> Subscription:
    return library.subscriptions[group - FOR_CUDA]


@helper
def _read_word(address: int) -> int:
    return span_at(I64, address, 1)[0]


@helper
def _get_slots(library: LoadedLibrary) -> Span[WrapperSlot]:
    return get_rows(library.provider.manifest, WrapperSlot, library.provider.row.slots)


@helper
def _get_address_cell(library: LoadedLibrary, container: int) -> Words:
    return library.addresses[container - library.provider.row.groups[0] :]


@kernel
def reserve_bundle_ranges(library: LoadedLibrary) -> bool:
    """Point each HIP wrapper to a range of zeros, which HIP skips. An empty bundle would make HIP 5 abort."""
    manifest, request, size = library.provider.manifest, local(CodeRequest), 0
    request_group(library.provider, FOR_HIP, request)
    bundles = get_rows(manifest, ContainerRow, manifest.containers)[request.first : request.first + request.count]
    for container in bundles:
        size += pages.round_up_to_pages(container.max_size)
    range_start = address_of(remap_into_region(library.region, pages.map_anonymous(size, pages.READABLE)))
    if not range_start:
        return False
    library.has_reserved_ranges = True
    for index, container in enumerate(bundles):
        _get_address_cell(library, request.first + index)[0] = range_start
        range_start += pages.round_up_to_pages(container.max_size)
    return not attempt(_update_wrappers, library, request)


@kernel
def load_group(library: LoadedLibrary, group: int, present_gpus: GpuSet, is_at_load: bool) -> None:
    request = local(CodeRequest)
    request_group(library.provider, group, request)
    request.is_deferred = not is_at_load
    if request.count:
        acquire_lock(library.lock)
        _load_containers(library, request, present_gpus)
        for slot in _get_slots(library.linker):
            wrapper = library.linker.loaded.bias + slot.address - _POINTER_OFFSET
            _update_linked_list(library, wrapper, struct_at(GpuSet, 0))
        release_lock(library.lock)


@kernel
def load_for_every_gpu(library: LoadedLibrary, group: int, reason: Chars) -> None:
    """Load `group` now, because it cannot be deferred for the constant `reason`."""
    gpus = local(GpuSet)
    select_every_gpu(gpus, reason)
    load_group(library, group, gpus, True)


@kernel
def load_wrapper(library: LoadedLibrary, wrapper: int, present_gpus: GpuSet) -> int:
    """Load the containers of `library` that `wrapper` refers to, if any. Returns a failure, or 0."""
    if not contains_address(library.linker.loaded, wrapper):
        return 0
    acquire_lock(library.lock)
    failure = _load_fatbin(library, _find_container(library, wrapper), present_gpus)
    failure = failure or _update_linked_list(library, wrapper, present_gpus)
    release_lock(library.lock)
    return failure


@kernel
def may_point_to_placeholder(address: int) -> bool:
    """`address` is any image that the CUDA driver accepts."""
    wrapper = struct_at(_Wrapper, address)
    if wrapper.magic != _CUDA_WRAPPER_MAGIC or not wrapper.container:
        return False
    header = span_at(U8, wrapper.container, len(_FATBIN_PLACEHOLDER))
    return wrapper.version == _VERSION_WITH_LIST or is_text_equal(header, _FATBIN_PLACEHOLDER)


@helper
def _find_container(library: LoadedLibrary, wrapper: int) -> int:
    for slot in _get_slots(library):
        if library.loaded.bias + slot.address == wrapper + _POINTER_OFFSET:
            return slot.container
    return NONE


@helper
def _load_fatbin(library: LoadedLibrary, container: int, present_gpus: GpuSet) -> int:
    groups, request = library.provider.row.groups, local(CodeRequest)
    if not groups[FOR_CUDA] <= container < groups[FOR_CUDA + 1] or _get_address_cell(library, container)[0]:
        return 0
    request.group, request.first, request.count, request.is_deferred = FOR_CUDA, container, 1, True
    return _load_containers(library, request, present_gpus)


@helper
def _update_linked_list(library: LoadedLibrary, address: int, present_gpus: GpuSet) -> int:
    """Replace the placeholders that constructors have copied into the list of the -rdc wrapper at `address`.

    Unless `present_gpus` is null, their containers are loaded first. Returns a failure, or 0.
    """
    wrapper, linker = struct_at(_Wrapper, address), library.linker.loaded
    is_wrapper = contains_address(linker, address) and wrapper.magic == _CUDA_WRAPPER_MAGIC
    if not is_wrapper or wrapper.version != _VERSION_WITH_LIST:
        return 0
    element, failure = wrapper.linked_list, 0
    while contains_address(linker, element) and _read_word(element):
        for index, slot in enumerate(_get_slots(library)):
            if library.placeholders[index] == _read_word(element):
                if present_gpus:
                    failure = _load_fatbin(library, slot.container, present_gpus) or failure
                if _get_address_cell(library, slot.container)[0]:
                    write_word(linker, element, _get_address_cell(library, slot.container)[0])
        element += 8
    return failure


@kernel
def _load_containers(library: LoadedLibrary, request: CodeRequest, present_gpus: GpuSet) -> int:
    """A container that fails keeps its placeholder. Returns the failure of the last container, or 0.

    If memory runs out, the containers are retried one at a time.
    """
    gpus, scratch, container_failure = local(GpuSet), local(Arena), 0
    for gpu_set in (library.requested_gpus, present_gpus):
        select_every_gpu(gpus, gpu_set.fallback_reason)
        for index in range(gpu_set.count):
            add_gpu(gpus, get_gpu_name(gpu_set, index))
    failure = attempt(get_or_rebuild_code, library.provider, request, gpus, scratch) or request.failure
    if request.memory:
        failure = attempt(_install_code, library, request) or failure
    for index in range(request.count):
        container_failure = failure or (request.failures[index] if request.failures else 0)
        if get_status(container_failure) == NO_MEMORY and request.count > 1:
            _load_single_container(library, request.group, request.first + index, present_gpus)
        else:
            log_failure(library.provider.reporter, container_failure)
    release_arena(scratch)
    return container_failure


@kernel
def _load_single_container(library: LoadedLibrary, group: int, container: int, present_gpus: GpuSet) -> None:
    request = local(CodeRequest)
    request.group, request.first, request.count = group, container, 1
    _load_containers(library, request, present_gpus)


@helper
def _install_code(library: LoadedLibrary, request: CodeRequest) -> None:
    manifest, has_reserved_ranges = library.provider.manifest, library.has_reserved_ranges and request.group == FOR_HIP
    containers = get_rows(manifest, ContainerRow, manifest.containers)[request.first :]
    memory = request.memory if has_reserved_ranges else remap_into_region(library.region, request.memory)
    for index, row in enumerate(get_container_rows(memory, request.count)):
        code, cell = memory[row.start : row.start + row.size], _get_address_cell(library, request.first + index)
        if not code:
            continue
        if containers[index].form != FATBIN and may_be_mapped(request):
            # If a bundle's header is mapped from a file, HIP opens that file by name, and it may have been evicted.
            require_status(pages.detach_page(address_of(code)), NO_MEMORY, "out of memory")
        if has_reserved_ranges:
            max_size = containers[index].max_size
            require(len(code) <= max_size, "bundle size {} exceeds the reserved size {}", len(code), max_size)
            _move_to_reserved_range(code, cell[0])
        else:
            cell[0] = address_of(code)
    if has_reserved_ranges:
        pages.unmap_pages(memory[: pages.round_up_to_pages(get_row_offset(request.count))])
    _update_wrappers(library, request)


@helper
def _move_to_reserved_range(code: Bytes, range_start: int) -> None:
    """The header moves last, so that HIP never sees a header without its payloads."""
    header_size = min(len(code), pages.get_page_size())
    for part in (code[header_size:], code[:header_size]):
        is_moved = not part or len(pages.move_pages(part, range_start + address_of(part) - address_of(code))) > 0
        require_status(is_moved, NO_MEMORY, "out of memory")


@helper
def _update_wrappers(library: LoadedLibrary, request: CodeRequest) -> None:
    for slot in _get_slots(library):
        if 0 <= slot.container - request.first < request.count and _get_address_cell(library, slot.container)[0]:
            address = _get_address_cell(library, slot.container)[0]
            is_written = write_word(library.loaded, library.loaded.bias + slot.address, address)
            require_status(is_written, SYSTEM_ERROR, "the wrapper at address {} is not writable", slot.address)
