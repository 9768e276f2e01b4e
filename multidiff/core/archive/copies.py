"""Copy plans, which map byte ranges of blocks to positions in an output."""

from multidiff.core.archive.decoding import DecodeJob, DecodeWorker, create_job, decode_next, finish_job
from multidiff.core.archive.opening import Archive
from multidiff.core.language import I64, U8, Ref, Span, Struct, Words, callback, helper, kernel
from multidiff.core.language.primitives import address_of, copy, fail, fill, local, span_at
from multidiff.core.storage.index import ArchiveIndex, get_blob_size, get_row_range
from multidiff.core.support.arena import Arena, allocate_span
from multidiff.core.support.failures import require
from multidiff.core.support.sorting import count_below
from multidiff.core.support.threads import run_on_threads
from multidiff.runtime.schema import NONE

BLOB_SIZE_MISMATCH = "blob size {} does not match the expected size {}"


class BlockCopy(Struct):
    block: int
    offset: int
    size: int
    position: int
    """The offset in the output. `execute_plan` treats it as an address."""


class CopyPlan(Struct):
    """A growable list of copies. A zeroed plan is empty once `arena` is set."""

    arena: Ref[Arena]
    buffer: Span[BlockCopy]
    count: int


class CopyBatch(Struct):
    job: Ref[DecodeJob]
    copies: Span[BlockCopy]
    first_copies: Words
    """The index of each block's first copy. `next_copies` links the other copies of that block."""
    next_copies: Words


@helper
def _add_copy(plan: CopyPlan) -> BlockCopy:
    if plan.count == len(plan.buffer):
        grown_buffer = allocate_span(plan.arena, BlockCopy, 2 * plan.count + 8)
        copy(plan.buffer, grown_buffer)
        plan.buffer = grown_buffer
    plan.count += 1
    return plan.buffer[plan.count - 1]


@kernel
def plan_blob_range(plan: CopyPlan, index: ArchiveIndex, blob: int, start: int, size: int, position: int) -> None:
    """Add the copies that put `size` bytes of `blob`, from offset `start`, at `position`."""
    require(start + size <= get_blob_size(index, blob), "offset {} is past the end of blob {}", start + size, blob)
    first, last = get_row_range(index.pieces.blob, blob)
    piece = first + count_below(index.piece_starts[first:last], start + 1) - 1
    while size > 0:
        block_copy, skipped = _add_copy(plan), start - index.piece_starts[piece]
        block_copy.block, block_copy.offset = index.pieces.block[piece], index.pieces.offset[piece] + skipped
        block_copy.size, block_copy.position = min(size, index.pieces.size[piece] - skipped), position
        piece, start, size, position = (
            piece + 1,
            start + block_copy.size,
            size - block_copy.size,
            position + block_copy.size,
        )


@kernel
def plan_blob(plan: CopyPlan, index: ArchiveIndex, blob: int, size: int, position: int) -> None:
    """Add the copies that put all of `blob` at `position`. Fail unless the blob has `size` bytes."""
    require(size == get_blob_size(index, blob), BLOB_SIZE_MISMATCH, get_blob_size(index, blob), size)
    plan_blob_range(plan, index, blob, 0, size, position)


@callback
def _run_copy_worker(batch: CopyBatch) -> int:
    worker = local(DecodeWorker)
    block = decode_next(batch.job, worker)
    while block != NONE:
        copy_index = batch.first_copies[block]
        while copy_index != NONE:
            block_copy = batch.copies[copy_index]
            copy(
                worker.data[block_copy.offset : block_copy.offset + block_copy.size],
                span_at(U8, block_copy.position, block_copy.size),
            )
            copy_index = batch.next_copies[copy_index]
        block = decode_next(batch.job, worker)
    return 0


@kernel
def start_copy_batch(
    batch: CopyBatch, plan: CopyPlan, archive: Archive, uses_cache: bool, thread_count: int
) -> DecodeJob:
    """Group the copies of `plan` by block, and create the job that decodes those blocks."""
    requested_blocks = allocate_span(plan.arena, I64, plan.count)
    batch.copies, batch.next_copies = plan.buffer[: plan.count], allocate_span(plan.arena, I64, plan.count)
    batch.first_copies = allocate_span(plan.arena, I64, len(archive.index.blocks.size))
    fill(batch.first_copies, NONE)
    for copy_index, block_copy in enumerate(batch.copies):
        requested_blocks[copy_index] = block_copy.block
        batch.next_copies[copy_index], batch.first_copies[block_copy.block] = (
            batch.first_copies[block_copy.block],
            copy_index,
        )
    batch.job = create_job(archive, requested_blocks, uses_cache, thread_count, plan.arena)
    return batch.job


@kernel
def execute_plan(plan: CopyPlan, archive: Archive, thread_count: int, uses_cache: bool) -> None:
    """Decode and verify the blocks of `plan`, and perform its copies. After a failure, the output is incomplete."""
    batch = local(CopyBatch)
    job = start_copy_batch(batch, plan, archive, uses_cache, thread_count)
    run_on_threads(address_of(_run_copy_worker), address_of(batch), job.worker_count)
    finish_job(job)
    for failure in job.block_failures:
        fail(failure)
