"""Completes the proof that a library's containers reach only a known runtime, and subscribes the library to it.

`pack` has proved where the registration calls go within the file. Where its imports lead is known only in the process.
"""

from multidiff.core.language import helper, kernel
from multidiff.core.loader.hooks.cuda import subscribe_to_shared_cudart, subscribe_to_static_cudart
from multidiff.core.loader.hooks.device_link import REGISTER_LINKED_PREFIX, REGISTER_PREFIX, subscribe_through_linker
from multidiff.core.loader.hooks.hip import subscribe_to_hip
from multidiff.core.loader.hooks.import_stubs import intercept_import_stub
from multidiff.core.loader.library import LoadedLibrary
from multidiff.core.loader.manifest.layout import FOR_CUDA, LAZY_IMPORT_STUB, SEPARATE_DEVICE_LINK, STATIC_CUDART
from multidiff.core.loader.process.imports import Namespace, find_exporter
from multidiff.core.loader.process.objects import is_same_object
from multidiff.core.support.text import Chars


@kernel
def defer_group(library: LoadedLibrary, group: int, namespace: Namespace, arguments: int) -> Chars:
    """Return an empty string if `group` now waits for its runtime, and otherwise the reason why it cannot."""
    return _defer_cuda(library, namespace, arguments) if group == FOR_CUDA else subscribe_to_hip(library, namespace)


@helper
def _defer_cuda(library: LoadedLibrary, namespace: Namespace, arguments: int) -> Chars:
    route_kind = library.provider.row.cuda_route.kind
    is_relocatable, linker = find_exporter(library.loaded, REGISTER_LINKED_PREFIX, "", namespace)
    if route_kind == SEPARATE_DEVICE_LINK and linker:
        return subscribe_through_linker(library, linker, namespace, arguments)
    if route_kind == SEPARATE_DEVICE_LINK or (is_relocatable and not is_same_object(linker, library.loaded)):
        return "another library may receive its relocatable code"
    if route_kind == STATIC_CUDART:
        return subscribe_to_static_cudart(library, namespace)
    if route_kind == LAZY_IMPORT_STUB:
        return intercept_import_stub(library)
    # Each registration function receives a handle that points to the wrapper, so none may be interposed.
    runtime = find_exporter(library.loaded, REGISTER_PREFIX, REGISTER_LINKED_PREFIX, namespace)[1]
    return subscribe_to_shared_cudart(library, runtime, namespace)
