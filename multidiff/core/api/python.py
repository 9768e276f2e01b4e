"""The kernels that `runtime/reader.py` calls. Python refers to an archive, a job or an arena by its address."""

from multidiff.core.archive import decoding, layout, members, recompression
from multidiff.core.archive.cache import set_cache_limit
from multidiff.core.archive.copies import BlockCopy, CopyPlan, execute_plan, plan_blob
from multidiff.core.archive.decoding import DecodeJob, DecodeWorker
from multidiff.core.archive.listing import get_listing
from multidiff.core.archive.opening import Archive, add_base, close_archive, load_stored_block, open_archive
from multidiff.core.language import U8, Bytes, Span, Words, helper, runtime_kernel
from multidiff.core.language.primitives import address_of, attempt, fail, local, span_at
from multidiff.core.storage.envelope import check_envelope
from multidiff.core.storage.index import get_blob_size
from multidiff.core.storage.index_reader import get_columns
from multidiff.core.storage.source import ArchiveSource
from multidiff.core.support.arena import Arena, allocate_struct, release_arena


@runtime_kernel
def open_source(memory: Bytes, descriptor: int, start: int, size: int, cache_size: int) -> tuple[Archive, int, int]:
    """Return the archive and the two words of its digest. `descriptor` is negative for an archive in `memory`."""
    source = local(ArchiveSource)
    source.memory, source.is_file, source.descriptor = memory, descriptor >= 0, descriptor
    source.start, source.size = start, size
    archive = open_archive(source, cache_size)
    return archive, archive.envelope.digest_low, archive.envelope.digest_high


@runtime_kernel
def attach_base(archive: Archive, base: Archive) -> None:
    add_base(archive, base)


@runtime_kernel
def detach_source(archive: Archive) -> None:
    """Drop the file descriptor, which the caller is about to close, and empty the cache. The index stays valid."""
    archive.source.descriptor = -1
    set_cache_limit(archive.cache, 0)


@runtime_kernel
def free_archive(archive: Archive) -> None:
    close_archive(archive)


@runtime_kernel
def get_index_column(archive: Archive, column: int) -> Words:
    return get_columns(archive.index)[column]


@runtime_kernel
def get_index_strings(archive: Archive) -> Bytes:
    return archive.index.text


@runtime_kernel
def get_blob_sizes(archive: Archive) -> Words:
    return archive.index.blob_sizes


@runtime_kernel
def get_file_sizes(archive: Archive) -> Words:
    return archive.index.file_sizes


@runtime_kernel
def get_entry_names(archive: Archive) -> Bytes:
    return get_listing(archive).entry_names


@runtime_kernel
def check_archive_envelope(archive: Archive, scratch: Arena) -> None:
    offsets = archive.index.block_offsets
    check_envelope(archive.envelope, archive.source, offsets[len(offsets) - 1], scratch)


@runtime_kernel
def read_stored_block(archive: Archive, block: int, scratch: Arena) -> Bytes:
    return load_stored_block(archive, block, scratch)


@runtime_kernel
def read_whole_member(archive: Archive, file: int, entry: int, output: Bytes) -> None:
    scratch = local(Arena)
    failure = attempt(members.read_member, archive, file, entry, output, 1, scratch)
    release_arena(scratch)
    fail(failure)


@runtime_kernel
def is_entry_uncompressed(archive: Archive, entry: int) -> bool:
    return members.is_stored_uncompressed(archive.index, entry)


@runtime_kernel
def get_checked_entry_size(archive: Archive, entry: int) -> int:
    members.check_entry_size(archive.index, entry)
    return archive.index.entries.size[entry]


@runtime_kernel
def decompress_stored_entry(archive: Archive, entry: int, blob: Bytes, output: Bytes, scratch: Arena) -> None:
    members.decompress_entry(archive.index, entry, blob, output, scratch)


@helper
def _create_plan(arena: Arena) -> CopyPlan:
    plan = allocate_struct(arena, CopyPlan)
    plan.arena = arena
    return plan


@runtime_kernel
def read_whole_blob(archive: Archive, blob: int, output: Bytes, scratch: Arena) -> None:
    plan = _create_plan(scratch)
    plan_blob(plan, archive.index, blob, len(output), address_of(output))
    execute_plan(plan, archive, 1, True)


@runtime_kernel
def plan_file_copies(archive: Archive, file: int, is_omitted: Bytes, arena: Arena) -> Span[BlockCopy]:
    """`is_omitted` is empty, or has one flag for each container of `file`."""
    plan = _create_plan(arena)
    layout.plan_file(plan, archive.index, file, is_omitted, 0)
    return plan.buffer[: plan.count]


@runtime_kernel
def plan_blob_copies(archive: Archive, blob: int, position: int, arena: Arena) -> Span[BlockCopy]:
    plan = _create_plan(arena)
    plan_blob(plan, archive.index, blob, get_blob_size(archive.index, blob), position)
    return plan.buffer[: plan.count]


@runtime_kernel
def plan_recompression(archive: Archive, entry: int, position: int, arena: Arena) -> tuple[Span[BlockCopy], int, int]:
    """Return the copies that put the content and its recipe at `position`, and the output's file offset and size."""
    plan, task = _create_plan(arena), local(recompression.RecompressionTask)
    recompression.plan_task(plan, archive.index, entry, position, task)
    return plan.buffer[: plan.count], task.position, task.size


@runtime_kernel
def check_recipes(archive: Archive, first_container: int, end_container: int, thread_count: int) -> None:
    recompression.recompress_containers(archive, first_container, end_container, span_at(U8, 0, 0), thread_count)


@runtime_kernel
def start_job(archive: Archive, requested_blocks: Words, thread_count: int, arena: Arena) -> tuple[DecodeJob, int, int]:
    """Return the job, the number of workers to run, and the total size of the blocks that it will decode."""
    job = decoding.create_job(archive, requested_blocks, False, thread_count, arena)
    return job, job.worker_count, job.total_size


@runtime_kernel
def create_worker(arena: Arena) -> DecodeWorker:
    return allocate_struct(arena, DecodeWorker)


@runtime_kernel
def decode_next_block(job: DecodeJob, worker: DecodeWorker) -> tuple[int, Bytes, int]:
    """Return a block's index or NONE, its bytes, and the total size that `job` has decoded."""
    return decoding.decode_next(job, worker), worker.data, job.done_size


@runtime_kernel
def stop_job(job: DecodeJob) -> None:
    decoding.cancel_job(job)


@runtime_kernel
def end_job(job: DecodeJob) -> Words:
    """Return the failure of each block, or 0 for a block that did not fail."""
    decoding.finish_job(job)
    return job.block_failures
