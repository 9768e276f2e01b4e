"""The structs that `pack` writes for the loader.

A manifest and its loader always come from one build, so only `LibraryDescriptor.first_constructor` is part of the file
format. An address is a link-time address unless its field is described as an offset.
"""

from typing import Annotated, Any

from multidiff.core.language import I64, U8, Bytes, Span, Struct, Words, helper, inlined
from multidiff.core.language.primitives import address_of, span_at, struct_at
from multidiff.core.loader.build_id import compute_build_id

FATBIN, BUNDLE, COMPRESSED_BUNDLE, OPAQUE = range(4)
"""The formats of a container. An opaque container is stored as a single entry."""
AT_LOAD, FOR_CUDA, FOR_HIP, GROUP_COUNT = range(4)
"""The groups of a library's containers: those that are rebuilt at load, and those that only one runtime reads."""
IMPORTED_CUDART, STATIC_CUDART, LAZY_IMPORT_STUB, SEPARATE_DEVICE_LINK = range(4)
"""The routes by which a library's registration calls reach cudart."""
GPU_NAME_SIZE = 32
DIGEST_SIZE = 32
DESCRIPTOR_COPY_COUNT = 2
"""The copies are adjacent. Without a valid one, the file's own constructor could not be called."""


class TableRange(Struct):
    """Unless a field states otherwise, `start` is an offset from the manifest, which therefore needs no relocations."""

    start: int
    count: int


class LibraryDescriptor(Struct):
    """The record that a packed file passes to its loader, which is in that file or in a store."""

    library: int
    """The index of the file's `LibraryRow`."""
    manifest: int
    """An offset from this descriptor or, for a store, from the loader's entry point."""
    entry_slot: int
    """The offset from this descriptor of the GOT slot with the store's entry point, or 0."""
    region: TableRange
    """The library's reserved region, as an offset from this descriptor and a size."""
    first_constructor: int
    """The offset from this descriptor of the constructor that the loader replaces, or 0."""
    checksum: int
    """The Adler-32 of the preceding fields."""


class BindingRow(Struct):
    """A dynamic relocation of the stub, which the loader applies to itself."""

    slot: int
    name: TableRange
    """The name of a libc function, or empty if the slot points to `target` in the stub."""
    target: int
    is_optional: int


class CudaRoute(Struct):
    """What `pack` proved about the function that registers the library's FOR_CUDA containers."""

    kind: int
    major_version: int
    """For STATIC_CUDART, the version of cudart."""
    plt: TableRange
    """For STATIC_CUDART, the address and size of the library's PLT sections."""
    stub_slot: int
    """For LAZY_IMPORT_STUB, the word through which the stub jumps. `stub_resolver(stub_index)` fills it."""
    stub_resolver: int
    stub_index: int


class LibraryRow(Struct):
    name: TableRange
    groups: Annotated[Words, GROUP_COUNT + 1]
    """The index of the first container of each group, followed by the end of the last group."""
    slots: TableRange
    cuda_route: CudaRoute


class ContainerRow(Struct):
    form: int
    alignment: int
    header: TableRange
    """The header of a compressed bundle."""
    first_entry: int
    entry_count: int
    family: int
    """The offset of a table that has, for each device, a byte-aligned bit set of the entries that it selects."""
    max_size: int


class EntryRow(Struct):
    header: TableRange
    """The header of a fatbin entry, or the ID of a bundle entry."""
    blob: int
    size: int
    padded_size: int
    predictor: int
    """The predictor that recompresses the blob with the vendor's codec, or NONE to pass the blob on unchanged."""


class DeviceRow(Struct):
    name: Annotated[Span[U8], GPU_NAME_SIZE]
    """Spelled as in `gpus.py`, and padded with zeros."""


class WrapperSlot(Struct):
    """The field of a wrapper that points to its container."""

    address: int
    container: int


class Manifest(Struct):
    build_id: int
    tables: TableRange
    """All bytes between this header and `early`."""
    tables_checksum: int
    early: TableRange
    """The bytes that the loader uses before it can call libc: the bindings and, in a packed file, its constants."""
    early_checksum: int
    code: TableRange
    code_checksum: int
    constants: TableRange
    data: TableRange
    """The stub's writable data. It is followed by `zero_fill_size` bytes that start as zeros."""
    zero_fill_size: int
    system_call: int
    """On AArch64, the offset of a routine in `code` that makes a system call."""
    identity: Annotated[Span[U8], DIGEST_SIZE]
    """A digest of everything that the rebuilt code depends on."""
    archive: TableRange
    block_checksums: TableRange
    """The CRC-32 of each rebuilt block of the archive, which is several times faster to check than its SHA-256."""
    bindings: TableRange
    libraries: TableRange
    containers: TableRange
    entries: TableRange
    devices: TableRange
    checksum: int
    """The checksum of the preceding fields. `integrity.py` has the algorithm of each checksum."""


MANIFEST_ID = compute_build_id(
    Manifest, LibraryDescriptor, BindingRow, LibraryRow, ContainerRow, EntryRow, DeviceRow, WrapperSlot
)


@helper
def get_manifest(descriptor: LibraryDescriptor) -> Manifest:
    base = address_of(descriptor)
    if descriptor.entry_slot:
        base = span_at(I64, base + descriptor.entry_slot, 1)[0]
    return struct_at(Manifest, base + descriptor.manifest)


@inlined
def get_rows(manifest: Manifest, row_type: Any, table: TableRange) -> Any:
    return span_at(row_type, address_of(manifest) + table.start, table.count)


@helper
def get_bytes(manifest: Manifest, table: TableRange) -> Bytes:
    return span_at(U8, address_of(manifest) + table.start, table.count)


@helper
def get_entries(manifest: Manifest, container: ContainerRow) -> Span[EntryRow]:
    return get_rows(manifest, EntryRow, manifest.entries)[container.first_entry :][: container.entry_count]
