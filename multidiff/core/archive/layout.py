"""Planning the copies that assemble a file from its blobs."""

from multidiff.core.archive.copies import CopyPlan, plan_blob, plan_blob_range
from multidiff.core.language import I64, Bytes, Words, helper, kernel
from multidiff.core.language.primitives import local
from multidiff.core.storage.index import ArchiveIndex, get_blob_size, get_row_range
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.failures import require
from multidiff.runtime.containers.model import ContainerKind
from multidiff.runtime.schema import NONE


@helper
def _sort_entries_by_position(index: ArchiveIndex, container: int, arena: Arena) -> Words:
    """Return the entries of `container` in order of position.

    They are nearly always sorted, so insertion sort is linear.
    """
    first, last = get_row_range(index.entries.container, container)
    order: Words = allocate_span(arena, I64, last - first)
    for count in range(len(order)):
        index_in_order = count
        while (
            index_in_order and index.entries.position[order[index_in_order - 1]] > index.entries.position[first + count]
        ):
            order[index_in_order], index_in_order = order[index_in_order - 1], index_in_order - 1
        order[index_in_order] = first + count
    return order


@kernel
def plan_container_body(plan: CopyPlan, index: ArchiveIndex, container: int, position: int) -> int:
    """Plan the data that holds the entries of `container`, except entries that their own recipe rebuilds.

    Return the size of the trailer of the container's metadata.
    """
    entries, metadata, size = index.entries, index.containers.shell[container], index.containers.inner_size[container]
    is_bundle = index.containers.kind[container] == ContainerKind.COMPRESSED_BUNDLE
    covered = metadata_used = 0
    for entry in _sort_entries_by_position(index, container, plan.arena):
        start, stored_size = entries.position[entry], entries.stored_size[entry]
        gap = max(start - covered, 0)
        plan_blob_range(plan, index, metadata, metadata_used, gap, position + covered)
        if is_bundle or entries.recipe[entry] == NONE:
            plan_blob(plan, index, entries.blob[entry], stored_size, position + start)
        covered, metadata_used = max(covered, start + stored_size), metadata_used + gap
    plan_blob_range(plan, index, metadata, metadata_used, size - covered, position + covered)
    trailer_size = get_blob_size(index, metadata) - (metadata_used + size - covered)
    require(
        0 <= trailer_size <= index.containers.size[container] * is_bundle,
        "container {} has the invalid trailer size {}",
        container,
        trailer_size,
    )
    return trailer_size


@helper
def _plan_container(plan: CopyPlan, index: ArchiveIndex, container: int, position: int) -> None:
    metadata, size = index.containers.shell[container], index.containers.size[container]
    first, last = get_row_range(index.entries.container, container)
    if index.containers.kind[container] != ContainerKind.COMPRESSED_BUNDLE:
        inner_size = index.containers.inner_size[container]
        require(inner_size == size, "container inner size {} differs from its size {}", inner_size, size)
        plan_container_body(plan, index, container, position)
    elif first < last and index.entries.recipe[first] != NONE:
        discarded_plan = local(CopyPlan)
        discarded_plan.arena = plan.arena
        header_size = plan_container_body(discarded_plan, index, container, 0)
        plan_blob_range(plan, index, metadata, get_blob_size(index, metadata) - header_size, header_size, position)
    else:
        plan_blob(plan, index, metadata, size, position)


@kernel
def plan_file(plan: CopyPlan, index: ArchiveIndex, file: int, is_omitted: Bytes, position: int) -> None:
    """Plan all of `file` except the output of recipes. `is_omitted` is empty, or has one flag for each container."""
    containers, blob = index.containers, index.files.blob[file]
    first, last = get_row_range(containers.file, file)
    covered = blob_used = 0
    for container in range(first, last):
        gap = containers.offset[container] - covered
        plan_blob_range(plan, index, blob, blob_used, gap, position + covered)
        if not (is_omitted and is_omitted[container - first]):
            _plan_container(plan, index, container, position + covered + gap)
        covered, blob_used = covered + gap + containers.size[container], blob_used + gap
    plan_blob_range(plan, index, blob, blob_used, index.file_sizes[file] - covered, position + covered)
