"""Reading a member: a file assembled from its blobs, or an entry without the vendor's compression."""

from multidiff.core.archive.copies import BLOB_SIZE_MISMATCH, CopyPlan, execute_plan, plan_blob
from multidiff.core.archive.layout import plan_file
from multidiff.core.archive.opening import Archive
from multidiff.core.archive.recompression import recompress_containers
from multidiff.core.language import U8, U16, Bytes, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, copy, fail, load, local
from multidiff.core.storage.index import ArchiveIndex, get_blob_size, get_row_range, get_slot_range, sum_entry_sizes
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.failures import get_status, replace_status, require, require_status
from multidiff.core.vendor.decompressing import check_expansion, decompress_payload
from multidiff.runtime.containers.model import Compression, ContainerKind
from multidiff.runtime.core import DAMAGED, UNSUPPORTED
from multidiff.runtime.schema import NONE

# The offsets of two fields in a compressed bundle's header, and the header's size for each version.
_VERSION_OFFSET, _METHOD_OFFSET, _HEADER_SIZES = 4, 6, (0, 20, 24, 32)


@helper
def is_repacked(index: ArchiveIndex, file: int) -> bool:
    first, last = get_row_range(index.containers.file, file)
    for entry in range(
        get_row_range(index.entries.container, first)[0], get_row_range(index.entries.container, last)[0]
    ):
        if index.entries.opened[entry] and index.entries.recipe[entry] == NONE:
            return True
    return False


@helper
def _is_in_opaque_bundle(index: ArchiveIndex, entry: int) -> bool:
    """Return whether `entry` is in a compressed bundle that was stored without decompression."""
    kind = index.containers.kind[index.entries.container[entry]]
    return kind == ContainerKind.COMPRESSED_BUNDLE and not index.entries.opened[entry]


@kernel
def is_stored_uncompressed(index: ArchiveIndex, entry: int) -> bool:
    return bool(index.entries.opened[entry]) or not (
        index.entries.compression[entry] != 0 or _is_in_opaque_bundle(index, entry)
    )


@helper
def _decompress_entry(index: ArchiveIndex, entry: int, blob: Bytes, output: Bytes, scratch: Arena) -> None:
    entries = index.entries
    if not _is_in_opaque_bundle(index, entry):
        first, last = get_slot_range(index, entry)
        if last - first == 1:
            decompress_payload(entries.compression[entry], blob, output, scratch)
            return
        slot_content: Bytes = allocate_span(scratch, U8, sum_entry_sizes(index, first, last))
        decompress_payload(entries.compression[entry], blob, slot_content, scratch)
        copy(slot_content[sum_entry_sizes(index, first, entry) :][: len(output)], output)
        return
    require(
        len(blob) >= _HEADER_SIZES[3] and 0 < load(U16, blob, _VERSION_OFFSET) <= 3,
        "the compressed bundle's header is truncated or has an unknown version",
    )
    require(len(output) == entries.stored_size[entry], BLOB_SIZE_MISMATCH, entries.stored_size[entry], len(output))
    bundle: Bytes = allocate_span(scratch, U8, index.containers.inner_size[entries.container[entry]])
    compression = Compression.ZSTD if load(U16, blob, _METHOD_OFFSET) else Compression.ZLIB
    decompress_payload(compression, blob[_HEADER_SIZES[load(U16, blob, _VERSION_OFFSET)] :], bundle, scratch)
    copy(bundle[entries.position[entry] :][: len(output)], output)


@helper
def _reclassify_as_unsupported(failure: int) -> int:
    """Turn DAMAGED into UNSUPPORTED: a vendor's frame that was stored verbatim is invalid in the input, not the
    archive.
    """
    return replace_status(failure, UNSUPPORTED) if get_status(failure) == DAMAGED else failure


@kernel
def check_entry_size(index: ArchiveIndex, entry: int) -> None:
    """Validate the declared size of `entry`. Call this before allocating memory for its code."""
    entries = index.entries
    if not is_stored_uncompressed(index, entry):
        first, last = get_slot_range(index, entry)
        size = sum_entry_sizes(index, first, last)
        if _is_in_opaque_bundle(index, entry):
            size = index.containers.inner_size[entries.container[entry]]
        require(entries.size[entry] <= size, "entry size {} exceeds its slot's size {}", entries.size[entry], size)
        stored_size = get_blob_size(index, entries.blob[entry])
        fail(_reclassify_as_unsupported(attempt(check_expansion, entries.compression[entry], stored_size, size)))


@kernel
def decompress_entry(index: ArchiveIndex, entry: int, blob: Bytes, output: Bytes, scratch: Arena) -> None:
    """Decompress `blob`, which holds `entry` with the vendor's compression, into `output`."""
    check_entry_size(index, entry)
    fail(_reclassify_as_unsupported(attempt(_decompress_entry, index, entry, blob, output, scratch)))


@helper
def get_member_size(index: ArchiveIndex, file: int, entry: int) -> int:
    return index.file_sizes[file] if entry == NONE else index.entries.size[entry]


@kernel
def read_member(archive: Archive, file: int, entry: int, output: Bytes, thread_count: int, scratch: Arena) -> None:
    """Read `entry`, or all of `file` if `entry` is NONE. The length of `output` must equal `get_member_size`."""
    index, plan = archive.index, local(CopyPlan)
    plan.arena = scratch
    if entry == NONE:
        require_status(
            not is_repacked(index, file),
            UNSUPPORTED,
            "the file was stored with --repack, so only its members can be read",
        )
        plan_file(plan, index, file, output[:0], address_of(output))
        execute_plan(plan, archive, thread_count, True)
        first, last = get_row_range(index.containers.file, file)
        recompress_containers(archive, first, last, output, thread_count)
        return
    blob, is_uncompressed = index.entries.blob[entry], is_stored_uncompressed(index, entry)
    stored: Bytes = output if is_uncompressed else allocate_span(scratch, U8, get_blob_size(index, blob))
    plan_blob(plan, index, blob, len(stored), address_of(stored))
    execute_plan(plan, archive, thread_count, True)
    if not is_uncompressed:
        decompress_entry(index, entry, stored, output, scratch)
