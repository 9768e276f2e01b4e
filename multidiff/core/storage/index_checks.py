"""Computes the index's derived columns, and checks that its tables are consistent with each other."""

from multidiff.core.language import I64, Words, helper, kernel
from multidiff.core.storage.index import ArchiveIndex, get_blob_size, shares_slot
from multidiff.core.support.arena import Arena, allocate_span, allocate_zeros
from multidiff.core.support.failures import require
from multidiff.runtime import limits
from multidiff.runtime.schema import LINK, NONE, REGULAR


@helper
def _require_ascending(owners: Words) -> None:
    for row in range(1, len(owners)):
        require(owners[row - 1] <= owners[row], "index table is not sorted at row {}", row)


@helper
def _check_blocks(index: ArchiveIndex, arena: Arena) -> None:
    blocks = index.blocks
    index.block_offsets = allocate_zeros(arena, I64, len(blocks.parent) + 1)
    for block in range(len(blocks.parent)):
        require(blocks.parent[block] < block, "block {} has invalid parent {}", block, blocks.parent[block])
        size = blocks.stored_size[block]
        require(blocks.base[block] == NONE or not size, "borrowed block {} has stored size {}", block, size)
        ancestor = blocks.parent[block]
        for _ in range(limits.MAX_PARENT_DEPTH):
            ancestor = NONE if ancestor == NONE else blocks.parent[ancestor]
        require(ancestor == NONE, "block {} has more than {} ancestors", block, limits.MAX_PARENT_DEPTH)
        index.block_offsets[block + 1] = index.block_offsets[block] + size
        require(index.block_offsets[block + 1] < 1 << 62, "total stored size overflows at block {}", block)


@helper
def _check_pieces(index: ArchiveIndex, arena: Arena) -> None:
    pieces, count = index.pieces, len(index.pieces.blob)
    index.piece_starts = allocate_span(arena, I64, count)
    index.blob_sizes = allocate_zeros(arena, I64, pieces.blob[count - 1] + 1 if count else 0)
    for piece in range(count):
        end, block_size = pieces.offset[piece] + pieces.size[piece], index.blocks.size[pieces.block[piece]]
        require(end <= block_size, "piece end {} exceeds block size {}", end, block_size)
        index.piece_starts[piece] = index.blob_sizes[pieces.blob[piece]]
        index.blob_sizes[pieces.blob[piece]] += pieces.size[piece]


@helper
def _check_files(index: ArchiveIndex, arena: Arena) -> None:
    files, containers = index.files, index.containers
    member_count = len(files.name) + len(index.entries.container)
    require(member_count <= limits.MAX_MEMBERS, "member count {} exceeds limit {}", member_count, limits.MAX_MEMBERS)
    sizes = index.file_sizes = allocate_span(arena, I64, len(files.name))
    for file in range(len(sizes)):
        sizes[file] = get_blob_size(index, files.blob[file])
    for container, file in enumerate(containers.file):
        sizes[file] = min(sizes[file] + containers.size[container], limits.MAX_FILE_SIZE + 1)
    for file, link in enumerate(files.link):
        require(sizes[file] <= limits.MAX_FILE_SIZE, "size of file {} exceeds limit {}", file, limits.MAX_FILE_SIZE)
        file_type = files.type[file]
        require((file_type == LINK) == (link != NONE), "link target of file {} contradicts type {}", file, file_type)
        require(link == NONE or len(index.strings[link]) > 0, "file {} has an empty link target", file)
        require(file_type == REGULAR or not sizes[file], "link or directory {} has size {}", file, sizes[file])


@helper
def _check_containers(index: ArchiveIndex) -> None:
    containers, entries = index.containers, index.entries
    end = slot_entry_count = 0
    for container, file in enumerate(containers.file):
        start = containers.offset[container]
        is_disjoint = start >= end or containers.file[container - 1] != file
        require(is_disjoint, "container at offset {} overlaps one that ends at {}", start, end)
        end = start + containers.size[container]
        require(end <= index.file_sizes[file], "container end {} exceeds file size {}", end, index.file_sizes[file])
    for entry, container in enumerate(entries.container):
        end = entries.position[entry] + entries.stored_size[entry]
        inner_size = containers.inner_size[container]
        require(end <= inner_size, "entry end {} exceeds container size {}", end, inner_size)
        slot_entry_count = slot_entry_count + 1 if entry and shares_slot(index, entry) else 1
        limit = limits.MAX_ENTRIES_IN_SLOT
        require(slot_entry_count <= limit, "slot of entry {} has more than {} entries", entry, limit)


@kernel
def complete_index(index: ArchiveIndex, arena: Arena) -> None:
    for owners in (index.pieces.blob, index.usage.blob, index.containers.file, index.entries.container):
        _require_ascending(owners)
    _check_blocks(index, arena)
    _check_pieces(index, arena)
    _check_files(index, arena)
    _check_containers(index)
