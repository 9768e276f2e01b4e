"""Detects damage to a descriptor, a manifest or the stub before it is used.

`crc32` may call libc, which requires the manifest's bindings. So everything that is read before binding has an
Adler-32, which needs no library, global or table.
"""

from multidiff.core.checks.adler32 import adler32
from multidiff.core.checks.comparison import checksums_match
from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import U8, helper
from multidiff.core.language.primitives import address_of, size_of, span_at, struct_at
from multidiff.core.loader.manifest.layout import DESCRIPTOR_COPY_COUNT, LibraryDescriptor, Manifest, get_bytes
from multidiff.core.support.failures import require

CHECKSUM_MISMATCH = "its loader fails its checksum"
_CHECKSUM_SIZE = 8


@helper
def find_valid_descriptor(first: LibraryDescriptor) -> LibraryDescriptor:
    """Return the first copy that has a valid checksum, or null."""
    for descriptor in span_at(LibraryDescriptor, address_of(first), DESCRIPTOR_COPY_COUNT):
        if checksums_match(
            adler32(span_at(U8, address_of(descriptor), size_of(LibraryDescriptor) - _CHECKSUM_SIZE)),
            descriptor.checksum,
        ):
            return descriptor
    return struct_at(LibraryDescriptor, 0)


@helper
def has_valid_header(manifest: Manifest) -> bool:
    return checksums_match(
        adler32(span_at(U8, address_of(manifest), size_of(Manifest) - _CHECKSUM_SIZE)), manifest.checksum
    )


@helper
def has_valid_bindings(manifest: Manifest) -> bool:
    return has_valid_header(manifest) and checksums_match(
        adler32(get_bytes(manifest, manifest.early)), manifest.early_checksum
    )


@helper
def has_valid_tables(manifest: Manifest) -> bool:
    """The manifest's header must be valid."""
    return checksums_match(crc32(get_bytes(manifest, manifest.tables)), manifest.tables_checksum)


@helper
def check_stub(manifest: Manifest) -> None:
    is_valid = has_valid_header(manifest) and has_valid_tables(manifest)
    require(
        is_valid and checksums_match(crc32(get_bytes(manifest, manifest.code)), manifest.code_checksum),
        CHECKSUM_MISMATCH,
    )
