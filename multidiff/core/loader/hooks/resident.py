"""Copies the stub into anonymous memory, so that the hook of a shared runtime outlives the library that installed it.

Keeping that library loaded instead would make `dlopen` return its old code after the file was replaced.
"""

from multidiff.core.language import I64, U8, Ref, Span, Struct, helper, kernel
from multidiff.core.language.primitives import address_of, copy, span_at, struct_at
from multidiff.core.loader.hooks.annotations import find_annotation, set_annotation
from multidiff.core.loader.manifest.layout import BindingRow, Manifest, get_bytes, get_rows
from multidiff.core.loader.process.objects import LoadedObject, get_soname
from multidiff.core.loader.region import ReservedRegion
from multidiff.core.support.text import Chars, is_text_equal
from multidiff.core.system import pages
from multidiff.core.system.portable import read_c_string

_THUNK_PAGE_COUNT = 2
_LIST_ANNOTATION = "resident stubs"
"""The annotation of libc that points to the newest `ResidentStub`."""


class ResidentStub(Struct):
    """The first page of a copy. Every build reads the first four fields, so they must keep their offsets."""

    next: "Ref[ResidentStub]"
    size: int
    runtime_dynamic: int
    """The dynamic section of the hooked runtime."""
    annotation_name: int
    """A C string, in the copy, that names an annotation of that runtime."""
    displacement: int
    """The distance from a function or variable of the stub to its copy."""
    thunk_region: ReservedRegion


@kernel
def create_resident_stub(
    manifest: Manifest, runtime: LoadedObject, import_name: Chars, objects: Span[LoadedObject]
) -> ResidentStub:
    """Copy the stub of `manifest`, which will intercept the constant `import_name` of `runtime`. May return null."""
    constants, code = get_bytes(manifest, manifest.constants), get_bytes(manifest, manifest.code)
    data, header_size = get_bytes(manifest, manifest.data), (1 + _THUNK_PAGE_COUNT) * pages.get_page_size()
    start = address_of(constants) & -pages.get_page_size()
    libc = _find_libc(objects)
    older = _free_unused_stubs(libc, objects)
    memory = pages.allocate_pages(header_size + address_of(data) + len(data) + manifest.zero_fill_size - start)
    if not memory:
        return struct_at(ResidentStub, 0)
    resident, displacement = struct_at(ResidentStub, address_of(memory)), address_of(memory) + header_size - start
    for part in (constants, code, data):
        copy(part, span_at(U8, address_of(part) + displacement, len(part)))
    for binding in get_rows(manifest, BindingRow, manifest.bindings):
        slot = address_of(manifest) + binding.slot
        target = span_at(I64, slot, 1)[0]
        span_at(I64, slot + displacement, 1)[0] = target if binding.name.count else target + displacement
    if not pages.set_protection(address_of(code) + displacement, len(code), pages.READABLE | pages.EXECUTABLE):
        pages.unmap_pages(memory)
        return struct_at(ResidentStub, 0)
    resident.next, resident.size, resident.displacement = older, len(memory), displacement
    resident.runtime_dynamic, resident.annotation_name = runtime.dynamic, address_of(import_name) + displacement
    resident.thunk_region.free = memory[pages.get_page_size() : header_size]
    if libc:
        set_annotation(libc, _LIST_ANNOTATION, address_of(resident))
    return resident


@helper
def _find_libc(objects: Span[LoadedObject]) -> LoadedObject:
    for loaded in objects:
        if is_text_equal(get_soname(loaded), "libc.so.6"):
            return loaded
    return struct_at(LoadedObject, 0)


@helper
def _free_unused_stubs(libc: LoadedObject, objects: Span[LoadedObject]) -> ResidentStub:
    """Unmap the copies whose runtimes were unloaded, and return the list of the others.

    A copy cannot do this when its runtime is finalized: that also happens at exit, while other threads may be in it.
    """
    retained = struct_at(ResidentStub, 0)
    if not libc:
        return retained
    resident = struct_at(ResidentStub, find_annotation(libc, _LIST_ANNOTATION))
    while resident:
        next_resident = resident.next
        if _is_runtime_loaded(resident, objects):
            resident.next, retained = retained, resident
        else:
            pages.unmap_pages(span_at(U8, address_of(resident), resident.size))
        resident = next_resident
    set_annotation(libc, _LIST_ANNOTATION, address_of(retained))
    return retained


@helper
def _is_runtime_loaded(resident: ResidentStub, objects: Span[LoadedObject]) -> bool:
    """A runtime that was loaded again at the same address has no annotation."""
    for loaded in objects:
        if loaded.dynamic == resident.runtime_dynamic:
            return find_annotation(loaded, read_c_string(resident.annotation_name)) != 0
    return False
