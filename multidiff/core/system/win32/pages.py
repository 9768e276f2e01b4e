"""Allocates and maps whole pages. A returned address is 0 after a failure."""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U32, Bytes, Struct, Words, helper, windows_api
from multidiff.core.language.primitives import address_of, local, local_span, size_of, span_at
from multidiff.core.system.windows import close_handle

PAGE_SIZE = 4096
_COMMIT, _RESERVE, _DECOMMIT, _RELEASE, _MAPPED, _RESET = 0x1000, 0x2000, 0x4000, 0x8000, 0x40000, 0x80000
_READ_ONLY, _READ_WRITE, _EXECUTE_READ_WRITE, _ANY_EXECUTE = 2, 4, 0x40, 0xF0
_FILE_MAP_READ = 4


class _MemoryInformation(Struct):
    start: int
    allocation_base: int
    allocation_protection: int
    size: int
    state: U32
    protection: U32
    kind: U32
    padding: U32


@windows_api("VirtualAlloc")
def _virtual_alloc(address: int, size: int, flags: U32, protection: U32) -> int: ...


@windows_api("VirtualFree")
def _virtual_free(address: int, size: int, flags: U32) -> I32: ...


@windows_api("VirtualQuery")
def _virtual_query(address: int, region: _MemoryInformation, size: int) -> int: ...


@windows_api("VirtualProtect")
def _virtual_protect(address: int, size: int, protection: U32, previous: Words) -> I32: ...


@windows_api("CreateFileMappingW")
def _create_mapping(file: int, security: int, protection: U32, high: U32, low: U32, name: int) -> int: ...


@windows_api("MapViewOfFile")
def _map_view(mapping: int, access: U32, high: U32, low: U32, size: int) -> int: ...


@windows_api("UnmapViewOfFile")
def _unmap_view(address: int) -> I32: ...


@helper
def allocate_pages(size: int) -> int:
    return _virtual_alloc(0, size, _COMMIT | _RESERVE, _READ_WRITE)


@helper
def map_file(file: int, size: int) -> int:
    mapping = _create_mapping(file, 0, _READ_ONLY, 0, 0, 0)
    address = _map_view(mapping, _FILE_MAP_READ, 0, 0, size) if mapping else 0
    if mapping:
        close_handle(mapping)
    return address


@helper
def get_allocation_base(address: int) -> int:
    """Return the base address of the allocation or file view that contains `address`."""
    region = local(_MemoryInformation)
    _virtual_query(address, region, size_of(_MemoryInformation))
    return region.allocation_base


@helper
def unmap_pages(memory: Bytes) -> None:
    """Release `memory`, which extends to the end of its allocation or view.

    The address range is freed only if `memory` starts at the base. Otherwise its pages are only decommitted.
    """
    region, address = local(_MemoryInformation), address_of(memory)
    if _virtual_query(address, region, size_of(_MemoryInformation)) and region.allocation_base == address:
        if region.kind == _MAPPED:
            _unmap_view(address)
        else:
            _virtual_free(address, 0, _RELEASE)
    elif region.kind != _MAPPED:
        _virtual_free(address, len(memory), _DECOMMIT)


@helper
def discard_pages(address: int, size: int) -> None:
    _virtual_alloc(address, size, _RESET, _READ_WRITE)


@helper
def write_protected_word(address: int, word: int) -> bool:
    """Store `word` at `address` in a loaded image, and then restore the page's protection."""
    region, previous = local(_MemoryInformation), local_span(I64, 1)
    _virtual_query(address, region, size_of(_MemoryInformation))
    if not _virtual_protect(
        address, 8, _EXECUTE_READ_WRITE if region.protection & _ANY_EXECUTE else _READ_WRITE, previous
    ):
        return False
    span_at(I64, address, 1)[0] = word
    _virtual_protect(address, 8, previous[0], previous)
    return True
