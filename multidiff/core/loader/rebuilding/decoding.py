"""Decodes the archive into a cache entry. A payload is compressed as soon as it is complete, which bounds memory."""

from multidiff.core.archive import copies
from multidiff.core.archive.decoding import DecodeWorker, decode_next, finish_job
from multidiff.core.archive.opening import Archive
from multidiff.core.checks.md5 import compute_md5_prefix
from multidiff.core.language import I64, U8, Bytes, Ref, Struct, Words, callback, helper, kernel
from multidiff.core.language.primitives import address_of, atomic_add, attempt, copy, fail, local
from multidiff.core.loader.rebuilding.entry_layout import (
    EntryLayout,
    PayloadLayout,
    compact_entry,
    get_buffer_size,
    plan_copies,
)
from multidiff.core.support.arena import Arena, allocate_span, release_arena, reset_arena
from multidiff.core.support.failures import require_status
from multidiff.core.support.threads import run_on_threads
from multidiff.core.system import pages
from multidiff.core.vendor.parallel_compression import compress_in_parallel
from multidiff.runtime.core import NO_MEMORY
from multidiff.runtime.schema import NONE


class _RebuildJob(Struct):
    layout: Ref[EntryLayout]
    memory: Bytes
    delivery: copies.CopyBatch
    payload_indexes: Words
    """For each copy, the index of its payload."""


@kernel
def rebuild_entry(layout: EntryLayout, archive: Archive, thread_count: int, caches_blocks: bool) -> Bytes:
    """Return the cache entry in new pages. A block that fails affects only its containers, in `layout.failures`."""
    job, scratch = local(_RebuildJob), local(Arena)
    job.layout, job.memory = layout, pages.allocate_pages(layout.size)
    require_status(len(job.memory) > 0, NO_MEMORY, "out of memory")
    pages.advise_page_size(job.memory, not layout.compresses)
    failure = attempt(_decode_payloads, job, archive, thread_count, caches_blocks, scratch)
    release_arena(scratch)
    memory = pages.shrink_mapping(job.memory, 0 if failure else compact_entry(layout, job.memory))
    fail(failure)
    return memory


@helper
def _decode_payloads(
    job: _RebuildJob, archive: Archive, thread_count: int, caches_blocks: bool, scratch: Arena
) -> None:
    copy_plan, payloads = local(copies.CopyPlan), job.layout.payloads
    copy_plan.arena = scratch
    plan_copies(job.layout, job.memory, archive.index, copy_plan)
    job.payload_indexes, payload_index = allocate_span(scratch, I64, copy_plan.count), 0
    for index in range(copy_plan.count):
        while payload_index + 1 < len(payloads) and payloads[payload_index + 1].first_copy <= index:
            payload_index += 1
        job.payload_indexes[index] = payload_index
    decode_job = copies.start_copy_batch(job.delivery, copy_plan, archive, caches_blocks, thread_count)
    run_on_threads(address_of(_run_worker), address_of(job), decode_job.worker_count)
    finish_job(decode_job)
    for index, fragment in enumerate(job.delivery.copies):
        _record_failure(job, payloads[job.payload_indexes[index]], decode_job.block_failures[fragment.block])


@helper
def _record_failure(job: _RebuildJob, payload: PayloadLayout, failure: int) -> None:
    if failure:
        job.layout.failures[payload.container] = failure


@callback
def _run_worker(job: _RebuildJob) -> int:
    worker, scratch, delivery = local(DecodeWorker), local(Arena), job.delivery
    block = decode_next(delivery.job, worker)
    while block != NONE:
        index = delivery.first_copies[block]
        while index != NONE:
            fragment, payload = delivery.copies[index], job.layout.payloads[job.payload_indexes[index]]
            code = worker.data[fragment.offset : fragment.offset + fragment.size]
            failure = attempt(
                _write_fragment, job.memory, payload, fragment.position, code, worker.thread_count, scratch
            )
            _record_failure(job, payload, failure)
            reset_arena(scratch)
            index = delivery.next_copies[index]
        block = decode_next(delivery.job, worker)
    release_arena(scratch)
    return 0


@helper
def _write_fragment(
    memory: Bytes, payload: PayloadLayout, position: int, code: Bytes, thread_count: int, scratch: Arena
) -> None:
    if payload.predictor == NONE:
        copy(code, memory[position:])
        return
    buffer = memory[payload.position : payload.position + get_buffer_size(payload.size)]
    if len(code) == payload.size:
        payload.stored_size = compress_in_parallel(payload.predictor, code, buffer, thread_count, scratch)
        return
    copy(code, memory[position:])
    if atomic_add(payload.missing_size, 0, -len(code)) == len(code):
        plain, stored = buffer[: payload.size], allocate_span(scratch, U8, len(buffer))
        payload.digest = 0 if payload.entry else compute_md5_prefix(plain)
        payload.stored_size = compress_in_parallel(payload.predictor, plain, stored, thread_count, scratch)
        copy(stored[: payload.stored_size], buffer)
        pages.discard_pages(buffer[payload.stored_size :])
