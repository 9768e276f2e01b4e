"""The entry point and first TLS callback of a packed Windows file, which rebuild its code at load time.

TLS callbacks and a DLL's entry point run under the loader lock, where a new thread would never start and no library
may be loaded. Windows calls the callbacks before the entry point, both at load time and at unload time.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, U8, U16, U32, Global, Ref, Struct, callback, exported, external, helper
from multidiff.core.language.primitives import address_of, attempt, call_at, load, local, span_at, struct_at
from multidiff.core.loader import TLS_CALLBACK_SYMBOL, WINDOWS_ENTRY_SYMBOL
from multidiff.core.loader.gpus import ARCH_VARIABLE, GpuSet, parse_arch_variable
from multidiff.core.loader.library import LoadedLibrary, create_library, load_group
from multidiff.core.loader.manifest.integrity import CHECKSUM_MISMATCH, check_stub, find_valid_descriptor
from multidiff.core.loader.manifest.layout import FOR_CUDA, FOR_HIP, LibraryDescriptor, get_manifest
from multidiff.core.loader.process.objects import LoadedObject
from multidiff.core.loader.rebuilding.provider import get_group_size
from multidiff.core.loader.report import NO_STACK_MESSAGE, Reporter, is_debugging_enabled, log_failure
from multidiff.core.loader.windows.gpu_detection import AMD, NVIDIA, add_installed_gpus
from multidiff.core.support.failures import require
from multidiff.core.support.sorting import sort_words
from multidiff.core.support.text import Text
from multidiff.core.system import pages, windows
from multidiff.core.system.process import get_variable, write_to_standard_error
from multidiff.core.system.win32 import pages as windows_pages
from multidiff.core.system.win32.process import get_module_path, run_on_large_stack

_PROCESS_DETACH = 0
_SIGNATURE_OFFSET, _FLAGS_OFFSET, _IS_LIBRARY = 60, 22, 0x2000


class TlsCallbackRecord(Struct):
    """Precedes the trampoline of the TLS callback. Each field is an offset from this record."""

    original_callback: int
    """This field is part of the file format."""
    descriptors: int


class _WindowsLoaderState(Struct):
    loaded: LoadedObject
    path: Text
    library: Ref[LoadedLibrary]
    is_initialized: bool


_STATE = Global(_WindowsLoaderState)


@external("entry point")
def _entry_point_prototype(module: int, reason: U32, reserved: int) -> I32: ...


@external("TLS callback")
def _tls_callback_prototype(module: int, reason: U32, reserved: int) -> None: ...


@exported(WINDOWS_ENTRY_SYMBOL)
def start_loader(module: int, reason: U32, reserved: int, copies: LibraryDescriptor) -> I32:
    """Run the loader and the original entry point. After any failure, the wrappers still point at placeholders."""
    _initialize_once(copies)
    descriptor, headers = find_valid_descriptor(copies), span_at(U8, _STATE.loaded.bias, windows_pages.PAGE_SIZE)
    is_library = load(U16, headers, load(U32, headers, _SIGNATURE_OFFSET) + _FLAGS_OFFSET) & _IS_LIBRARY != 0
    if not descriptor:
        # The original entry point is unknown, so a library fails to load and a program exits with an error.
        return not is_library
    result = call_at(
        address_of(descriptor) + descriptor.first_constructor, _entry_point_prototype, module, reason, reserved
    )
    # The destructors have unregistered the code. At process exit, other destructors may still launch it.
    if is_library and reason == _PROCESS_DETACH and not reserved and _STATE.library:
        _free_library(_STATE.library)
    return result


@exported(TLS_CALLBACK_SYMBOL)
def run_tls_callback(module: int, reason: U32, reserved: int, record: TlsCallbackRecord) -> None:
    """Run the loader and the file's first TLS callback. Windows then calls the file's other callbacks."""
    _initialize_once(struct_at(LibraryDescriptor, address_of(record) + record.descriptors))
    call_at(address_of(record) + record.original_callback, _tls_callback_prototype, module, reason, reserved)


@helper
def _initialize_once(copies: LibraryDescriptor) -> None:
    """The first call is for process attach, during which Windows runs no other thread's callbacks."""
    if _STATE.is_initialized:
        return
    error = windows.get_last_error()
    _STATE.is_initialized, _STATE.loaded.bias = True, windows_pages.get_allocation_base(address_of(copies))
    if not run_on_large_stack(address_of(_initialize_and_report), address_of(find_valid_descriptor(copies))):
        write_to_standard_error(NO_STACK_MESSAGE)
    windows.set_last_error(error)


@callback
def _initialize_and_report(descriptor: int) -> int:
    reporter = local(Reporter)
    reporter.name, reporter.is_debugging = get_module_path(_STATE.loaded.bias, _STATE.path), is_debugging_enabled()
    log_failure(reporter, attempt(_load_library, struct_at(LibraryDescriptor, descriptor), reporter))
    return 0


@helper
def _load_library(descriptor: LibraryDescriptor, reporter: Reporter) -> None:
    require(bool(descriptor), CHECKSUM_MISMATCH)
    check_stub(get_manifest(descriptor))
    library = _STATE.library = create_library(descriptor, _STATE.loaded)
    library.provider.reporter, library.provider.thread_count = reporter, 1
    uses_present_gpus = parse_arch_variable(get_variable(ARCH_VARIABLE), library.requested_gpus)
    for group in (FOR_CUDA, FOR_HIP):
        _load_vendor_group(library, group, uses_present_gpus)


@helper
def _load_vendor_group(library: LoadedLibrary, group: int, uses_present_gpus: bool) -> None:
    present_gpus = local(GpuSet)
    if uses_present_gpus and get_group_size(library.provider, group):
        add_installed_gpus(NVIDIA if group == FOR_CUDA else AMD, present_gpus)
    load_group(library, group, present_gpus, True)


@helper
def _free_library(library: LoadedLibrary) -> None:
    """Free each allocation of `library` once. All are looked up first, as another thread may reuse a freed range."""
    allocations, last_freed = library.addresses, 0
    for index, address in enumerate(allocations):
        allocations[index] = windows_pages.get_allocation_base(address) if address else 0
    sort_words(allocations)
    for allocation in allocations:
        if allocation != last_freed:
            pages.unmap_pages(span_at(U8, allocation, 1))
            last_freed = allocation
    _STATE.library = struct_at(LoadedLibrary, 0)
    pages.unmap_pages(span_at(U8, address_of(library), 1))
