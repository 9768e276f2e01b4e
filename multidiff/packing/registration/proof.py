"""Decides which containers the loader may defer, and gives the reason for each of the others."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from multidiff.core.loader.hooks import cuda, hip
from multidiff.core.loader.hooks.device_link import REGISTER_LINKED_PREFIX
from multidiff.core.loader.hooks.unloading import DT_FINI, DT_FINI_ARRAYSZ
from multidiff.core.loader.manifest.layout import IMPORTED_CUDART, LAZY_IMPORT_STUB, SEPARATE_DEVICE_LINK, STATIC_CUDART
from multidiff.packing.registration.callees import (
    Callee,
    ImportedFunction,
    LazyImportStub,
    StaticRegistration,
    find_undefined_symbols,
)
from multidiff.packing.registration.static_cudart import find_static_cudart_version
from multidiff.packing.registration.wrapper_uses import find_wrapper_callees
from multidiff.runtime.containers.model import Container, ContainerKind
from multidiff.runtime.formats import elf
from multidiff.runtime.formats.dynamic import parse_linkage
from multidiff.runtime.hosts.linked import WORD_SIZE, References
from multidiff.runtime.hosts.wrappers import RELOCATABLE_SECTION, START_OF_WRAPPER_WITH_ARRAY

OTHER_USE = "host code may use it other than by registering it with the runtime"
UNKNOWN_RUNTIME = "it is not registered with a runtime that the loader knows"
WRAPPED_REGISTRATION = "the file wraps the runtime's registration functions"
NO_DESTRUCTOR = "the library has no destructor, so the loader could not detect its unloading"
UNPROVEN_DEVICE_LINK = "it is relocatable code whose device link cannot be deferred"

_REGISTER_CUDA, _REGISTER_HIP = ImportedFunction("__cudaRegisterFatBinary"), ImportedFunction("__hipRegisterFatBinary")
_WRAPPING_SYMBOL = re.compile(rb"__wrap___(?:cuda|hip)Register")
_RUNTIME_SONAME = re.compile(r"(libcudart|libamdhip64)(?:-\w+)?\.so\.(\d+)")
_PLT_SECTIONS = (".plt", ".plt.got", ".plt.sec")


class CudaRouteRow(NamedTuple):
    """The fields of the manifest's `CudaRoute`."""

    kind: int = IMPORTED_CUDART
    major_version: int = 0
    plt: tuple[int, int] = (0, 0)
    stub_slot: int = 0
    stub_resolver: int = 0
    stub_index: int = 0


class RegistrationProof(NamedTuple):
    load_time_reasons: list[str | None]
    """For each container, why it must be rebuilt at load, or None if it can be deferred."""
    cuda_route: CudaRouteRow


def prove_registration(
    image: elf.Elf, containers: Sequence[Container], references: Mapping[int, References]
) -> RegistrationProof:
    """`references` has the pointers to each of `containers`, by its offset."""
    if reason := _find_file_obstacle(image):
        return RegistrationProof([reason] * len(containers), CudaRouteRow())
    # Only nvlink's generated code uses the wrappers of relocatable containers, and the loader knows how.
    wrappers = {
        index: [pointer.slot - WORD_SIZE for pointer in references[container.offset].pointers]
        for index, container in enumerate(containers)
        if not _is_relocatable(image, container)
    }
    callees = _merge_by_container(wrappers, find_wrapper_callees(image, set().union(*wrappers.values())))
    fatbins = {index: container for index, container in enumerate(containers) if container.kind == ContainerKind.FATBIN}
    cuda_callees = Counter(callee for index in fatbins for callee in callees.get(index) or ())
    cuda_callee = cuda_callees.most_common(1)[0][0] if cuda_callees else _REGISTER_CUDA
    route = _describe_route(image, cuda_callee, list(fatbins.values()))
    untested_runtimes, reasons = _find_untested_runtimes(image), dict.fromkeys(range(len(containers)), "")
    for index, container_callees in callees.items():
        expected, runtime = (cuda_callee, "libcudart") if index in fatbins else (_REGISTER_HIP, "libamdhip64")
        if container_callees is None:
            reasons[index] = OTHER_USE
        elif container_callees - {expected} or runtime in untested_runtimes or (index in fatbins and not route):
            reasons[index] = UNKNOWN_RUNTIME
    if len(wrappers) < len(containers):
        links = [index for index in wrappers if START_OF_WRAPPER_WITH_ARRAY in map(image.read_word, wrappers[index])]
        has_foreign_link = bool(find_undefined_symbols(image, REGISTER_LINKED_PREFIX.encode()))
        if has_foreign_link and not cuda_callees:
            route = CudaRouteRow(SEPARATE_DEVICE_LINK)
        elif has_foreign_link or not links or any(reasons[index] for index in links):
            reasons |= dict.fromkeys(reasons.keys() - wrappers.keys(), UNPROVEN_DEVICE_LINK)
    return RegistrationProof([reason or None for reason in reasons.values()], route or CudaRouteRow())


def _find_file_obstacle(image: elf.Elf) -> str | None:
    """Return a reason that applies to all containers of the file."""
    if not image.is_program and not any(
        entry.tag in (DT_FINI, DT_FINI_ARRAYSZ) for entry in image.read_dynamic_entries()
    ):
        return NO_DESTRUCTOR
    # Each registration function receives a handle that points to the wrapper.
    string_tables = (image.read_section(section) for section in image.sections if section.type == elf.SHT_STRTAB)
    return WRAPPED_REGISTRATION if any(map(_WRAPPING_SYMBOL.search, string_tables)) else None


def _is_relocatable(image: elf.Elf, container: Container) -> bool:
    return any(
        0 <= container.offset - section.offset < section.size for section in image.find_sections(RELOCATABLE_SECTION)
    )


def _merge_by_container(
    wrappers: Mapping[int, Sequence[int]], callees: Mapping[int, set[Callee] | None]
) -> dict[int, set[Callee] | None]:
    """A wrapper that no code mentions is unused, unless code may reach it by an offset from another wrapper."""
    has_other_uses = None in callees.values()
    merged: dict[int, set[Callee] | None] = {}
    for index, addresses in wrappers.items():
        is_proven = not has_other_uses or all(callees[address] for address in addresses)
        merged[index] = {callee for address in addresses for callee in callees[address] or ()} if is_proven else None
    return merged


def _describe_route(image: elf.Elf, callee: Callee, fatbins: Sequence[Container]) -> CudaRouteRow | None:
    """Return None unless `callee` can be the registration function of a tested cudart."""
    if isinstance(callee, LazyImportStub):
        return CudaRouteRow(LAZY_IMPORT_STUB, 0, (0, 0), *callee)
    if not isinstance(callee, StaticRegistration):
        return CudaRouteRow() if callee == _REGISTER_CUDA else None
    version, sections = find_static_cudart_version(image, fatbins), image.find_sections(*_PLT_SECTIONS)
    if not sections or not cuda.MIN_VERSION <= version <= cuda.MAX_VERSION:
        return None
    start, end = (
        min(section.address for section in sections),
        max(section.address + section.size for section in sections),
    )
    return CudaRouteRow(STATIC_CUDART, version, (start, end - start))


def _find_untested_runtimes(image: elf.Elf) -> set[str]:
    """Return the stems of the runtimes that the file depends on in a version that the loader will not hook."""
    limits = {"libcudart": (cuda.MIN_VERSION, cuda.MAX_VERSION), "libamdhip64": (hip.MIN_VERSION, hip.MAX_VERSION)}
    matches = filter(None, map(_RUNTIME_SONAME.match, parse_linkage(image.data).needed))
    return {match[1] for match in matches if not limits[match[1]][0] <= int(match[2]) <= limits[match[1]][1]}
