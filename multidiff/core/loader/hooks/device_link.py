"""Defers the relocatable code (`nvcc -rdc`) of a library whose device link is in another packed library.

That other library, the linker library, copies the containers' addresses into its wrapper and registers the wrapper with
its own cudart. So this library starts the other's loader early, and subscribes to the same hook.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, U8, U32, Ref, Struct, external, helper, kernel
from multidiff.core.language.primitives import call_at, is_machine, load, local, size_of, span_at, struct_at
from multidiff.core.loader.hooks.cuda import UNKNOWN_RUNTIME
from multidiff.core.loader.hooks.subscriptions import Hook, load_for_subscriber, subscribe
from multidiff.core.loader.hooks.thunks import HOOK_BUILD_ID
from multidiff.core.loader.library import LoadedLibrary, get_subscription
from multidiff.core.loader.manifest.integrity import find_valid_descriptor
from multidiff.core.loader.manifest.layout import (
    AT_LOAD,
    DESCRIPTOR_COPY_COUNT,
    FOR_CUDA,
    MANIFEST_ID,
    LibraryDescriptor,
    get_manifest,
)
from multidiff.core.loader.process.imports import Namespace, find_exporter, find_import_name
from multidiff.core.loader.process.objects import LoadedObject, contains_address, find_definition, get_major_version
from multidiff.core.loader.process.symbols import get_tag_value
from multidiff.core.loader.rebuilding.provider import get_group_size
from multidiff.core.support.aarch64 import decode_adr_target, decode_immediate
from multidiff.core.support.text import Chars
from multidiff.runtime.formats import elf

REGISTER_PREFIX = "__cudaRegister"
REGISTER_LINKED_PREFIX = "__cudaRegisterLinkedBinary"
"""nvlink generates one such function for each relocatable object. It passes the object's container to the link."""
EARLY_START = -1
"""Passed to a loader's entry point in place of `argc`, with an `EarlyStart` in place of the environment."""
_TRAMPOLINE_PREFIX_SIZE = 12


class EarlyStart(Struct):
    hook_build_id: int
    library: Ref[LoadedLibrary]
    """The result: the started library, if it has the same `hook_build_id` and can subscribe."""


@external("entry point")
def _entry_point(count: I32, arguments: int, request: EarlyStart) -> None: ...


@kernel
def _start_early(linker: LoadedObject, arguments: int) -> LoadedLibrary:
    """Start the loader of `linker` unless it has started, and return its state. That is null for another build."""
    entry_point, request = linker.bias + get_tag_value(linker.dynamic, elf.DT_INIT), local(EarlyStart)
    request.hook_build_id = HOOK_BUILD_ID
    if _is_trampoline_of_this_build(linker, entry_point):
        call_at(entry_point, _entry_point, EARLY_START, arguments, request)
    return request.library


@kernel
def start_linker_libraries(library: LoadedLibrary, namespace: Namespace, arguments: int) -> None:
    """The constructors of `library` make its linker library register a wrapper before that library's own have run."""
    name = find_import_name(library.loaded, REGISTER_LINKED_PREFIX)
    if name and not find_definition(library.loaded, name):
        for candidate in namespace.objects:
            if find_definition(candidate, name):
                _start_early(candidate, arguments)


@kernel
def subscribe_through_linker(
    library: LoadedLibrary, linker: LoadedObject, namespace: Namespace, arguments: int
) -> Chars:
    """Return an empty string on success, and otherwise the reason why the library's code cannot be deferred."""
    linker_library = _start_early(linker, arguments)
    if not linker_library:
        return "the library with its device link is not packed by the same release"
    subscription = get_subscription(linker_library, FOR_CUDA)
    if not subscription.hook or get_group_size(linker_library.provider, AT_LOAD):
        return "the library with its device link is rebuilt at load"
    has_imports, runtime = find_exporter(library.loaded, REGISTER_PREFIX, REGISTER_LINKED_PREFIX, namespace)
    if has_imports and get_major_version(runtime, "libcudart") < 0:
        # This library registers its kernels with a handle that points to the linker library's wrapper.
        load_for_subscriber(subscription, UNKNOWN_RUNTIME)
        return UNKNOWN_RUNTIME
    library.linker = linker_library
    subscribe(struct_at(Hook, subscription.hook), library, FOR_CUDA, subscription.is_lazy)
    return ""


@helper
def _is_trampoline_of_this_build(linker: LoadedObject, entry_point: int) -> bool:
    """Decode the address that the second instruction of a trampoline loads, and check for a valid descriptor there."""
    if not contains_address(linker, entry_point) or not contains_address(linker, entry_point + _TRAMPOLINE_PREFIX_SIZE):
        return False
    code = span_at(U8, entry_point, _TRAMPOLINE_PREFIX_SIZE)
    if is_machine("x86_64"):
        address = entry_point + 11 + load(I32, code, 7)
    else:
        address = decode_adr_target(load(U32, code, 4), entry_point + 4) + decode_immediate(load(U32, code, 8))
    last_address = address + DESCRIPTOR_COPY_COUNT * size_of(LibraryDescriptor) - 1
    if not contains_address(linker, address) or not contains_address(linker, last_address):
        return False
    descriptor = find_valid_descriptor(struct_at(LibraryDescriptor, address))
    return bool(descriptor) and get_manifest(descriptor).build_id == MANIFEST_ID
