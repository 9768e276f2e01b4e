"""Defers the code of a library that calls cudart through lazy import stubs, as JAX and TensorFlow do.

Such a stub opens cudart on its first call, so its target is unknown at load. The loader points the stub's slot to a
thunk. The first registration call then resolves the slot as the stub would, and decides before it passes a wrapper on.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I64, Words, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, call_at, jump_to, local, span_at, struct_at
from multidiff.core.loader.hooks.cuda import subscribe_to_shared_cudart
from multidiff.core.loader.hooks.thunks import Thunk, create_thunk
from multidiff.core.loader.library import LoadedLibrary, load_for_every_gpu
from multidiff.core.loader.manifest.layout import FOR_CUDA
from multidiff.core.loader.process.imports import Namespace
from multidiff.core.loader.process.objects import find_object_at, list_objects
from multidiff.core.loader.report import NO_STACK_MESSAGE, log_failure
from multidiff.core.support.arena import Arena, release_arena
from multidiff.core.support.text import Chars
from multidiff.core.system import isolation
from multidiff.core.system.process import write_to_standard_error


@external("stub resolver")
def _stub_resolver(rdi: int, rsi: int, rdx: int, rcx: int, r8: int, r9: int, index: int) -> None:
    """The stub pushes `index`, which makes it the seventh argument."""


@helper
def _get_stub_slot(library: LoadedLibrary) -> Words:
    return span_at(I64, library.loaded.bias + library.provider.row.cuda_route.stub_slot, 1)


@kernel
def intercept_import_stub(library: LoadedLibrary) -> Chars:
    """Return an empty string on success, and otherwise the reason why the library's code cannot be deferred."""
    slot = _get_stub_slot(library)
    thunk = create_thunk(library.region, address_of(_intercept_registration), address_of(library), address_of(slot), 0)
    if not thunk or slot[0]:
        return "its import stub for cudart cannot be hooked"
    slot[0] = address_of(thunk)
    return ""


@callback
def _intercept_registration(wrapper: int, unused: int, thunk: Thunk) -> int:
    library = struct_at(LoadedLibrary, thunk.context)
    _resolve_stub(library)
    jump_to(_get_stub_slot(library)[0])
    return 0


@kernel
def _resolve_stub(library: LoadedLibrary) -> None:
    route = library.provider.row.cuda_route
    _get_stub_slot(library)[0] = 0
    call_at(library.loaded.bias + route.stub_resolver, _stub_resolver, 0, 0, 0, 0, 0, 0, route.stub_index)
    if not isolation.run_isolated(_subscribe_in_isolation, address_of(library)):
        write_to_standard_error(NO_STACK_MESSAGE)


@callback
def _subscribe_in_isolation(context: int) -> int:
    library, scratch = struct_at(LoadedLibrary, context), local(Arena)
    log_failure(library.provider.reporter, attempt(_subscribe_or_load, library, scratch))
    release_arena(scratch)
    return 0


@helper
def _subscribe_or_load(library: LoadedLibrary, scratch: Arena) -> None:
    namespace = local(Namespace)
    namespace.objects, namespace.is_audited = list_objects(scratch), library.is_audited
    runtime = find_object_at(namespace.objects, _get_stub_slot(library)[0])
    reason = subscribe_to_shared_cudart(library, runtime, namespace)
    if reason:
        load_for_every_gpu(library, FOR_CUDA, reason)
