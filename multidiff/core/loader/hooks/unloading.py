"""Unsubscribes a library when it is unloaded, by wrapping the last destructor that the dynamic loader calls."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I64, Global, Ref, Struct, callback, external, helper, kernel
from multidiff.core.language.primitives import address_of, call_at, span_at, struct_at
from multidiff.core.loader.hooks.exit_guard import unregister_exit_handler
from multidiff.core.loader.hooks.subscriptions import Hook, unsubscribe
from multidiff.core.loader.hooks.thunks import Thunk, create_thunk
from multidiff.core.loader.library import LoadedLibrary
from multidiff.core.loader.manifest.layout import LibraryDescriptor
from multidiff.core.loader.process.objects import is_main_program
from multidiff.core.loader.process.patching import write_word
from multidiff.core.loader.process.symbols import find_tag, get_tag_value
from multidiff.core.loader.rebuilding.block_cache import clear_block_cache
from multidiff.core.support.chains import remove_node
from multidiff.core.system import isolation

DT_FINI, DT_FINI_ARRAY, DT_FINI_ARRAYSZ = 13, 26, 28


class _TrackedLibraries(Struct):
    """The libraries that use this stub. The dynamic loader serializes their constructors and destructors."""

    first: Ref[LoadedLibrary]


_TRACKED = Global(_TrackedLibraries)


@external("destructor")
def _destructor() -> None: ...


@kernel
def track_library(library: LoadedLibrary) -> bool:
    """Return whether `library` may subscribe to a hook: it will be unsubscribed in time, or is never unloaded."""
    if not is_main_program(library.loaded) and not _wrap_last_destructor(library):
        return False
    library.next, _TRACKED.first = _TRACKED.first, library
    return True


@kernel
def find_tracked_library(descriptor: LibraryDescriptor) -> LoadedLibrary:
    library = _TRACKED.first
    while library and address_of(library.descriptor) != address_of(descriptor):
        library = library.next
    return library


@helper
def _wrap_last_destructor(library: LoadedLibrary) -> bool:
    """That is DT_FINI, which is relative to the load bias, or else the first element of DT_FINI_ARRAY."""
    loaded = library.loaded
    slot, bias = find_tag(loaded.dynamic, DT_FINI), loaded.bias
    if not slot and get_tag_value(loaded.dynamic, DT_FINI_ARRAYSZ):
        slot, bias = loaded.bias + get_tag_value(loaded.dynamic, DT_FINI_ARRAY), 0
    if not slot:
        return False
    destructor = bias + span_at(I64, slot, 1)[0]
    thunk = create_thunk(library.region, address_of(_finalize_library), address_of(library), 0, destructor)
    return bool(thunk) and write_word(loaded, slot, address_of(thunk) - bias)


@callback
def _finalize_library(unused_first: int, unused_second: int, thunk: Thunk) -> None:
    """The library's own destructor runs first, because it may still launch kernels."""
    call_at(thunk.previous, _destructor)
    library = struct_at(LoadedLibrary, thunk.context)
    cuda_hook, hip_hook = library.subscriptions[0].hook, library.subscriptions[1].hook
    if not isolation.run_isolated(_untrack_in_isolation, thunk.context):
        _untrack_library(library)
    for hook in (cuda_hook, hip_hook):
        if hook:
            unregister_exit_handler(struct_at(Hook, hook).guard)


@callback
def _untrack_in_isolation(library: int) -> int:
    _untrack_library(struct_at(LoadedLibrary, library))
    return 0


@kernel
def _untrack_library(library: LoadedLibrary) -> None:
    for subscription in library.subscriptions:
        unsubscribe(subscription)
    clear_block_cache()
    _TRACKED.first = remove_node(_TRACKED.first, library)
