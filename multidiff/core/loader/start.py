"""The loader's entry point on Linux. It runs before the packed file's own constructors."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, Global, Ref, Struct, callback, exported, external, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, call_at, is_machine, local, struct_at
from multidiff.core.loader import ENTRY_SYMBOL
from multidiff.core.loader.gpus import ARCH_VARIABLE, GpuSet, parse_arch_variable
from multidiff.core.loader.hooks.device_link import EARLY_START, EarlyStart, start_linker_libraries
from multidiff.core.loader.hooks.registration import defer_group
from multidiff.core.loader.hooks.thunks import HOOK_BUILD_ID
from multidiff.core.loader.hooks.unloading import find_tracked_library, track_library
from multidiff.core.loader.library import (
    LoadedLibrary,
    create_library,
    get_subscription,
    load_for_every_gpu,
    load_group,
)
from multidiff.core.loader.manifest.integrity import (
    CHECKSUM_MISMATCH,
    check_stub,
    find_valid_descriptor,
    has_valid_bindings,
)
from multidiff.core.loader.manifest.layout import (
    AT_LOAD,
    FOR_CUDA,
    GROUP_COUNT,
    LibraryDescriptor,
    Manifest,
    get_bytes,
    get_manifest,
)
from multidiff.core.loader.process import objects
from multidiff.core.loader.process.auditing import may_have_audit_module
from multidiff.core.loader.process.binding import bind_to_glibc, log_without_bindings
from multidiff.core.loader.process.imports import Namespace
from multidiff.core.loader.process.startup import find_auxiliary_vector
from multidiff.core.loader.rebuilding.provider import get_group_size
from multidiff.core.loader.report import (
    NO_STACK_MESSAGE,
    REINSTALL_REMEDY,
    UNPACK_REMEDY,
    Reporter,
    begin_line,
    is_debugging_enabled,
    log_failure,
    log_message,
)
from multidiff.core.support.arena import Arena, release_arena
from multidiff.core.support.failures import require_status
from multidiff.core.support.text import Chars, Text, append_number, append_text
from multidiff.core.system import isolation, pages
from multidiff.core.system.portable import read_c_string
from multidiff.core.system.process import get_variable, write_to_standard_error
from multidiff.runtime.core import UNSUPPORTED

_DAMAGED_MESSAGE = f": is damaged, so its GPU code is missing: {CHECKSUM_MISMATCH}{REINSTALL_REMEDY}\n"
_NO_GLIBC_MESSAGE = f": its GPU code is missing: the process does not use glibc{UNPACK_REMEDY}\n"


class _StubState(Struct):
    """Reading it needs no binding."""

    auxiliary_vector: int
    """Set once the stub is bound and checked, so that the later libraries of a store skip both steps."""


class _StartContext(Struct):
    descriptor: Ref[LibraryDescriptor]
    arguments: int
    auxiliary_vector: int
    early_start: Ref[EarlyStart]


_STUB = Global(_StubState)


@external("constructor")
def _constructor(count: I32, arguments: int, environment: int) -> None: ...


@exported(ENTRY_SYMBOL)
def start_loader(count: I32, arguments: int, environment: int, descriptors: LibraryDescriptor) -> None:
    """After any failure the wrappers still point to placeholders, so the runtime never receives wrong code."""
    descriptor, vector = find_valid_descriptor(descriptors), _STUB.auxiliary_vector
    manifest = get_manifest(descriptor) if descriptor else struct_at(Manifest, 0)
    is_valid = bool(descriptor) and (vector != 0 or has_valid_bindings(manifest))
    system_call_routine = address_of(manifest) + manifest.system_call if is_valid else 0
    vector = vector or find_auxiliary_vector(arguments, system_call_routine)
    # Without glibc, `count` is arbitrary.
    is_early = vector != 0 and count == EARLY_START
    if is_valid and (_STUB.auxiliary_vector or bind_to_glibc(manifest, vector)):
        _start_in_isolation(descriptor, arguments, vector, struct_at(EarlyStart, environment * is_early))
    elif not is_early:
        message = _NO_GLIBC_MESSAGE if is_valid else _DAMAGED_MESSAGE
        log_without_bindings(message, address_of(descriptors), vector, system_call_routine)
    if descriptor and descriptor.first_constructor and not is_early:
        call_at(address_of(descriptor) + descriptor.first_constructor, _constructor, count, arguments, environment)


@kernel
def _start_in_isolation(descriptor: LibraryDescriptor, arguments: int, vector: int, early_start: EarlyStart) -> None:
    """This is a kernel, so that the compiler cannot move its calls of libc before the binding."""
    if is_machine("aarch64"):
        # In a library with branch protection these pages are guarded, and the stub has no landing pads.
        code = get_bytes(get_manifest(descriptor), get_manifest(descriptor).code)
        pages.set_protection(address_of(code), len(code), pages.READABLE | pages.EXECUTABLE)
    context = local(_StartContext)
    context.descriptor, context.arguments = descriptor, arguments
    context.auxiliary_vector, context.early_start = vector, early_start
    if not isolation.run_isolated(_start_and_report, address_of(context)):
        write_to_standard_error(NO_STACK_MESSAGE)


@callback
def _start_and_report(address: int) -> int:
    context, reporter, scratch = struct_at(_StartContext, address), local(Reporter), local(Arena)
    if not find_tracked_library(context.descriptor):
        failure = attempt(_start_library, context, reporter, scratch)
        # After an early start that fails, the constructor tries again.
        log_failure(reporter, 0 if context.early_start else failure)
        release_arena(scratch)
    if context.early_start and context.early_start.hook_build_id == HOOK_BUILD_ID:
        context.early_start.library = find_tracked_library(context.descriptor)
    return 0


@helper
def _start_library(context: _StartContext, reporter: Reporter, scratch: Arena) -> None:
    manifest, namespace = get_manifest(context.descriptor), local(Namespace)
    namespace.objects = objects.list_objects(scratch)
    loaded = objects.find_object_at(namespace.objects, address_of(context.descriptor))
    require_status(bool(loaded), UNSUPPORTED, "the dynamic loader does not list the file")
    reporter.name, reporter.is_debugging = read_c_string(loaded.path), is_debugging_enabled()
    if not _STUB.auxiliary_vector:
        check_stub(manifest)
        # Before glibc 2.34, `dlopen` stays unbound until some library has loaded libdl.
        _STUB.auxiliary_vector = context.auxiliary_vector * objects.can_pin()
    library = create_library(context.descriptor, loaded)
    reporter.name = reporter.name if reporter.name else get_bytes(manifest, library.provider.row.name)
    library.provider.reporter = reporter
    library.is_audited = namespace.is_audited = may_have_audit_module(context.auxiliary_vector)
    uses_present_gpus = parse_arch_variable(get_variable(ARCH_VARIABLE), library.requested_gpus)
    # Tracking also records an early start, so that the constructor does not repeat it.
    is_tracked = (uses_present_gpus or bool(context.early_start)) and track_library(library)
    if context.early_start and not is_tracked:
        return
    if not context.early_start:
        start_linker_libraries(library, namespace, context.arguments)
    for group in range(GROUP_COUNT):
        if not uses_present_gpus:
            load_group(library, group, local(GpuSet), True)
        elif get_group_size(library.provider, group):
            reason = _try_to_defer(library, group, is_tracked, namespace, context.arguments)
            if reason:
                load_for_every_gpu(library, group, reason)
            elif reporter.is_debugging:
                _log_deferral(library, group)


@helper
def _try_to_defer(library: LoadedLibrary, group: int, is_tracked: bool, namespace: Namespace, arguments: int) -> Chars:
    if group == AT_LOAD:
        return "`pack` could not prove that only a runtime reads the code"
    if not is_tracked:
        return "the library's destructor cannot be hooked"
    return defer_group(library, group, namespace, arguments)


@helper
def _log_deferral(library: LoadedLibrary, group: int) -> None:
    line = local(Text)
    begin_line(library.provider.reporter, line)
    append_text(line, "containers that wait for CUDA" if group == FOR_CUDA else "containers that wait for HIP")
    append_text(line, " to load each: " if get_subscription(library, group).is_lazy else " to start: ")
    append_number(line, get_group_size(library.provider, group))
    log_message(line)
