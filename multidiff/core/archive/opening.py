"""Opening an archive and reading its stored blocks.

Once its bases are added, only its cache, its listing and its last failure change, so threads may share an archive.
"""

from typing import Annotated

from multidiff.core.archive.cache import FORM_COUNT, DecodedBlock, DecodedBlockCache, set_cache_limit
from multidiff.core.archive.demand import BlockDemand
from multidiff.core.checks.comparison import checksums_match
from multidiff.core.checks.crc32 import crc32
from multidiff.core.language import I64, U32, Bytes, Ref, Span, Struct, Words, helper, kernel
from multidiff.core.language.primitives import address_of, attempt, fail, local, struct_at
from multidiff.core.storage.envelope import HEADER_SIZE, Envelope, read_envelope
from multidiff.core.storage.index import ArchiveIndex
from multidiff.core.storage.index_checks import complete_index
from multidiff.core.storage.index_reader import decode_index
from multidiff.core.storage.source import ArchiveSource, read_range
from multidiff.core.support.arena import Arena, allocate_span, allocate_struct, allocate_zeros, release_arena
from multidiff.core.support.failures import get_status, require, require_status
from multidiff.runtime.core import DAMAGED, DAMAGED_BASE, WRONG_BASE
from multidiff.runtime.schema import NONE

_CacheSlot = Ref[DecodedBlock]
_TRUNCATED = "block {} at offset {} is truncated"


class Archive(Struct):
    source: ArchiveSource
    envelope: Envelope
    index: ArchiveIndex
    content_checksums: Span[U32]
    """The CRC-32 of each rebuilt block, which is checked instead of its digest. Only the loader has them."""
    bases: Words
    """The address of the archive for each row of the index's `bases` table, or 0 until that base is added."""
    cache: DecodedBlockCache
    demand: BlockDemand
    listing: Annotated[Words, 1]
    """The address of the `Listing`, whose first field is its arena, or 0 until the listing is first requested."""
    last_failure: int
    """The most recent failure of a C function on this archive, for `mdiff_last_error`."""
    arena: Arena


@helper
def _read_tables(archive: Archive, scratch: Arena) -> None:
    index, arena = archive.index, archive.arena
    read_envelope(archive.envelope, archive.source, arena)
    decode_index(index, archive.envelope.stored_index, archive.envelope.version, arena, scratch)
    complete_index(index, arena)
    archive.cache.slots = allocate_zeros(arena, _CacheSlot, FORM_COUNT * len(index.blocks.parent))
    archive.bases = allocate_zeros(arena, I64, len(index.bases.name))


@kernel
def open_archive(source: ArchiveSource, cache_size: int) -> Archive:
    """The caller keeps ownership of the memory or descriptor in `source`, which must outlive the archive."""
    arena, scratch = local(Arena), local(Arena)
    archive = allocate_struct(arena, Archive)
    archive.source, archive.arena, archive.cache.limit = source, arena, cache_size
    failure = attempt(_read_tables, archive, scratch)
    release_arena(scratch)
    if failure:
        release_arena(archive.arena)
    fail(failure)
    return archive


@kernel
def close_archive(archive: Archive) -> None:
    set_cache_limit(archive.cache, 0)
    if archive.listing[0]:
        release_arena(struct_at(Arena, archive.listing[0]))
    release_arena(archive.arena)


@kernel
def add_base(archive: Archive, base: Archive) -> None:
    """`base` must outlive every read of `archive`."""
    rows, blocks, base_envelope, row = archive.index.bases, archive.index.blocks, base.envelope, NONE
    for candidate_row in range(len(archive.bases)):
        if checksums_match(rows.digest_low[candidate_row], base_envelope.digest_low) and checksums_match(
            rows.digest_high[candidate_row], base_envelope.digest_high
        ):
            row = candidate_row
    require_status(row != NONE, WRONG_BASE, "that archive is not a base of this update")
    base_blocks = base.index.blocks
    for block, origin in enumerate(blocks.origin):
        if blocks.base[block] == row:
            require(
                origin < len(base_blocks.base) and base_blocks.base[origin] == NONE,
                "it borrows block {}, which its base lacks",
                origin,
            )
    archive.bases[row] = address_of(base)


@helper
def _read_local_block(archive: Archive, block: int, scratch: Arena) -> Bytes:
    blocks = archive.index.blocks
    position = HEADER_SIZE + len(archive.envelope.stored_index) + archive.index.block_offsets[block]
    require(position + blocks.stored_size[block] <= archive.source.size, _TRUNCATED, block, position)
    stored = read_range(archive.source, position, blocks.stored_size[block], scratch)
    require(len(stored) == blocks.stored_size[block], _TRUNCATED, block, position)
    require(checksums_match(crc32(stored), blocks.checksum[block]), "block {} fails its checksum", block)
    return stored


@helper
def _fetch_block(base: Archive, block: int, fetched: Span[Bytes], scratch: Arena) -> None:
    fetched[0] = _read_local_block(base, block, scratch)


@kernel
def load_stored_block(archive: Archive, block: int, scratch: Arena) -> Bytes:
    """Return the stored bytes of `block`, from this archive or its base, after verifying their checksum."""
    row = archive.index.blocks.base[block]
    if row == NONE:
        return _read_local_block(archive, block, scratch)
    require_status(archive.bases[row] != 0, WRONG_BASE, "block {} is in a base that was not added", block)
    base, fetched = struct_at(Archive, archive.bases[row]), allocate_span(scratch, Bytes, 1)
    failure = attempt(_fetch_block, base, archive.index.blocks.origin[block], fetched, scratch)
    require(get_status(failure) != DAMAGED, DAMAGED_BASE)
    fail(failure)
    return fetched[0]
