"""Decoding a set of blocks, each once and after its ancestors, on every thread that calls `decode_next`."""

from multidiff.core.archive.cache import (
    REBUILT,
    RESTORED,
    DecodedBlock,
    create_decoded_block,
    get_null_block,
    has_block,
    insert_block,
    look_up_block,
    release_block,
    remove_block,
)
from multidiff.core.archive.demand import may_be_read_again, record_piece_read
from multidiff.core.archive.opening import Archive, load_stored_block
from multidiff.core.checks.comparison import checksums_match
from multidiff.core.checks.crc32 import crc32
from multidiff.core.checks.sha256 import sha256
from multidiff.core.codecs.blocks import RestoredStreams, rebuild_block, restore_block
from multidiff.core.language import I64, U8, Bytes, Ref, Span, Struct, Words, helper, kernel
from multidiff.core.language.primitives import attempt, local, span_at, struct_at
from multidiff.core.support.arena import (
    PADDING,
    Arena,
    allocate_span,
    allocate_struct,
    allocate_zeros,
    release_arena,
    reset_arena,
)
from multidiff.core.support.failures import get_message_address, get_status, get_values, require, require_status
from multidiff.core.support.threads import Condition, Lock, acquire_lock, notify_all, release_lock, wait_for_condition
from multidiff.runtime.schema import NONE

_UNNEEDED, _WAITING, _RESTORING, _RESTORED = range(4)


class DecodeTask(Struct):
    stage: int
    is_requested: bool
    caches_rebuilt: bool
    caches_restored: bool
    rebuilt: Ref[DecodedBlock]
    """The block's bytes, if they were in the cache."""
    restored: Ref[DecodedBlock]
    reference_count: int
    """The number of tasks, including this one, that still need `restored`."""
    failure: int
    """The failure from restoring the block, which its children inherit."""
    first_value: int
    second_value: int
    """The values of the block's failure, which later failures may overwrite in the global ring buffer."""


class DecodeJob(Struct):
    archive: Ref[Archive]
    tasks: Span[DecodeTask]
    """Indexed by block."""
    block_failures: Words
    """The failure of each requested block, or 0. Indexed by block."""
    uses_cache: bool
    is_cancelled: bool
    thread_count: int
    worker_count: int
    """The number of threads that should call `decode_next`. The other threads help them with single blocks."""
    busy_count: int
    """The number of workers that hold a block."""
    total_size: int
    done_size: int
    first_waiting: int
    lock: Lock
    progress: Condition


class DecodeWorker(Struct):
    """The state that one thread keeps between blocks. A zeroed worker is ready for use."""

    scratch: Arena
    data: Bytes
    held_block: Ref[DecodedBlock]
    thread_count: int
    """The worker's share of the job's threads while it holds a block, and otherwise 0."""


@helper
def _request_block(job: DecodeJob, block: int) -> None:
    archive, task = job.archive, job.tasks[block]
    task.is_requested = True
    task.rebuilt = look_up_block(archive.cache, block, REBUILT) if job.uses_cache else get_null_block()
    task.reference_count += not task.rebuilt


@helper
def _plan_caching(job: DecodeJob, block: int) -> None:
    """Cache only the forms of `block` that a later job may use. Its children must have been planned."""
    archive, task = job.archive, job.tasks[block]
    is_expected, parent = may_be_read_again(archive.demand, archive.index, block), archive.index.blocks.parent[block]
    is_rebuilt = task.is_requested or has_block(archive.cache, block, REBUILT)
    task.caches_rebuilt = is_expected
    if parent != NONE and (task.caches_restored or (is_expected and not (archive.demand.pending_reads and is_rebuilt))):
        job.tasks[parent].caches_restored = True
    if not task.caches_rebuilt and has_block(archive.cache, block, REBUILT):
        remove_block(archive.cache, block, REBUILT)
    if not task.caches_restored and has_block(archive.cache, block, RESTORED):
        remove_block(archive.cache, block, RESTORED)


@kernel
def create_job(
    archive: Archive, requested_blocks: Words, uses_cache: bool, thread_count: int, arena: Arena
) -> DecodeJob:
    """With `uses_cache`, the job reads and fills the archive's cache. The caller must call `finish_job`.

    `requested_blocks` lists a block once for each piece that is read from it.
    """
    job, blocks = allocate_struct(arena, DecodeJob), archive.index.blocks
    job.archive, job.uses_cache = archive, uses_cache and archive.cache.limit > 0
    job.tasks, job.block_failures = (
        allocate_zeros(arena, DecodeTask, len(blocks.size)),
        allocate_zeros(arena, I64, len(blocks.size)),
    )
    for block in requested_blocks:
        record_piece_read(archive.demand, archive.index, block)
        if not job.tasks[block].is_requested:
            _request_block(job, block)
    for block in range(len(job.tasks) - 1, -1, -1):
        task = job.tasks[block]
        if task.reference_count and job.uses_cache:
            task.restored = look_up_block(archive.cache, block, RESTORED)
        if job.uses_cache:
            _plan_caching(job, block)
        if task.reference_count and not task.restored and blocks.parent[block] != NONE:
            job.tasks[blocks.parent[block]].reference_count += 1
        if task.reference_count or task.is_requested:
            task.stage, job.first_waiting = _WAITING, block
            job.worker_count, job.total_size = job.worker_count + 1, job.total_size + blocks.size[block]
    job.thread_count, job.worker_count = max(thread_count, 1), max(min(job.worker_count, thread_count), 1)
    return job


@helper
def _get_required_parent(job: DecodeJob, block: int) -> int:
    task = job.tasks[block]
    return job.archive.index.blocks.parent[block] if task.reference_count and not task.restored else NONE


@helper
def _find_ready_block(job: DecodeJob, first: int) -> int:
    """Return the lowest waiting block from `first` on whose parent is restored, or NONE."""
    for block in range(first, len(job.tasks)):
        parent = _get_required_parent(job, block)
        if job.tasks[block].stage == _WAITING and (parent == NONE or job.tasks[parent].stage == _RESTORED):
            return block
    return NONE


@helper
def _compute_thread_share(job: DecodeJob, block: int) -> int:
    """Divide the job's threads among the blocks that can be worked on now, of which `block` was just claimed."""
    block_count = job.busy_count
    while block_count < job.thread_count and block != NONE:
        block = _find_ready_block(job, block + 1)
        block_count += block != NONE
    return max(job.thread_count // block_count, 1)


@helper
def _claim_block(job: DecodeJob, worker: DecodeWorker) -> int:
    """Claim the lowest waiting block whose parent is restored, or return NONE if no block is left.

    The blocks of a tree have consecutive indexes, so this order keeps only a few trees in memory.
    """
    acquire_lock(job.lock)
    claimed, job.busy_count, worker.thread_count = NONE, job.busy_count - (worker.thread_count > 0), 0
    while claimed == NONE and not job.is_cancelled:
        while job.first_waiting < len(job.tasks) and job.tasks[job.first_waiting].stage != _WAITING:
            job.first_waiting += 1
        if job.first_waiting == len(job.tasks):
            break
        claimed = _find_ready_block(job, job.first_waiting)
        if claimed == NONE:
            wait_for_condition(job.progress, job.lock)
    if claimed != NONE:
        job.tasks[claimed].stage, job.busy_count = _RESTORING, job.busy_count + 1
        worker.thread_count = _compute_thread_share(job, claimed)
    release_lock(job.lock)
    return claimed


@helper
def _release_restored(job: DecodeJob, block: int) -> None:
    task, unused = job.tasks[block], get_null_block()
    acquire_lock(job.lock)
    task.reference_count -= 1
    if not task.reference_count:
        unused, task.restored = task.restored, unused
    release_lock(job.lock)
    release_block(unused)


@helper
def _restore_streams(job: DecodeJob, block: int, parent: int, worker: DecodeWorker) -> None:
    archive, scratch, decoded = job.archive, worker.scratch, create_decoded_block()
    job.tasks[block].restored = decoded
    parent_restored = struct_at(RestoredStreams, 0) if parent == NONE else job.tasks[parent].restored.restored
    restore_block(
        decoded.restored,
        load_stored_block(archive, block, scratch),
        archive.index.blocks.size[block],
        parent_restored,
        scratch,
        worker.thread_count,
    )
    if job.tasks[block].caches_restored:
        insert_block(archive.cache, block, RESTORED, decoded)


@helper
def _has_expected_content(archive: Archive, block: int, data: Bytes) -> bool:
    if block < len(archive.content_checksums):
        return checksums_match(crc32(data), archive.content_checksums[block])
    blocks, (low, high, _, _) = archive.index.blocks, sha256(data)
    return checksums_match(low, blocks.digest_low[block]) and checksums_match(high, blocks.digest_high[block])


@helper
def _rebuild_and_verify(job: DecodeJob, block: int, worker: DecodeWorker) -> None:
    blocks, task, arena = job.archive.index.blocks, job.tasks[block], worker.scratch
    if task.caches_rebuilt:
        worker.held_block = create_decoded_block()
        arena = worker.held_block.arena
    data: Bytes = allocate_span(arena, U8, blocks.size[block] + PADDING)
    rebuild_block(task.restored.restored, data, worker.scratch, worker.thread_count)
    worker.data = data[: blocks.size[block]]
    require(_has_expected_content(job.archive, block, worker.data), "block {} fails its digest", block)
    if task.caches_rebuilt:
        worker.held_block.data = worker.data
        insert_block(job.archive.cache, block, REBUILT, worker.held_block)


@helper
def _save_values(task: DecodeTask, failure: int) -> int:
    if failure:
        _, task.first_value, task.second_value = get_values(failure)
    return failure


@helper
def _fail_with_saved_values(task: DecodeTask, failure: int) -> None:
    message = span_at(U8, get_message_address(failure), 0)
    require_status(False, get_status(failure), message, task.first_value, task.second_value)


@helper
def _run_task(job: DecodeJob, block: int, worker: DecodeWorker) -> None:
    """Decode `block`. A failure to restore it also fails its children, but a failure to rebuild it does not."""
    task, parent = job.tasks[block], _get_required_parent(job, block)
    if task.reference_count and not task.restored:
        if parent != NONE and job.tasks[parent].failure:
            task.failure = job.tasks[parent].failure
            task.first_value, task.second_value = job.tasks[parent].first_value, job.tasks[parent].second_value
        else:
            task.failure = _save_values(task, attempt(_restore_streams, job, block, parent, worker))
        reset_arena(worker.scratch)
    acquire_lock(job.lock)
    task.stage = _RESTORED
    job.done_size += job.archive.index.blocks.size[block]
    notify_all(job.progress)
    release_lock(job.lock)
    if parent != NONE:
        _release_restored(job, parent)
    if task.rebuilt:
        worker.held_block, worker.data, task.rebuilt = task.rebuilt, task.rebuilt.data, get_null_block()
    elif task.is_requested:
        job.block_failures[block] = task.failure or _save_values(task, attempt(_rebuild_and_verify, job, block, worker))
        _release_restored(job, block)


@helper
def _drop_block(worker: DecodeWorker) -> None:
    release_block(worker.held_block)
    worker.held_block = get_null_block()
    reset_arena(worker.scratch)


@kernel
def decode_next(job: DecodeJob, worker: DecodeWorker) -> int:
    """Return the index of a requested block, whose verified bytes are in `worker.data` until the next call.

    When no block is left, free the memory of `worker` and return NONE.
    """
    while True:
        _drop_block(worker)
        block = _claim_block(job, worker)
        if block == NONE:
            release_arena(worker.scratch)
            worker.scratch = local(Arena)
            return NONE
        _run_task(job, block, worker)
        if job.tasks[block].is_requested and not job.block_failures[block]:
            return block


@kernel
def cancel_job(job: DecodeJob) -> None:
    acquire_lock(job.lock)
    job.is_cancelled = True
    notify_all(job.progress)
    release_lock(job.lock)


@kernel
def finish_job(job: DecodeJob) -> None:
    """Release the job's blocks. No thread may still be working on `job`."""
    # Callers report the lowest failed block, so its values are put back into the ring buffer last.
    for block in range(len(job.tasks) - 1, -1, -1):
        task = job.tasks[block]
        if job.block_failures[block] and task.first_value | task.second_value:
            job.block_failures[block] = attempt(_fail_with_saved_values, task, job.block_failures[block])
        release_block(task.restored)
        release_block(task.rebuilt)
