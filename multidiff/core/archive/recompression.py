"""Recompressing a file's entries from their recipes, on several threads."""

from typing import Annotated

from multidiff.core.archive.copies import CopyPlan, execute_plan, plan_blob
from multidiff.core.archive.layout import plan_container_body
from multidiff.core.archive.opening import Archive
from multidiff.core.language import U8, Bytes, Span, Struct, Words, callback, helper, kernel
from multidiff.core.language.primitives import address_of, atomic_add, attempt, compare_and_swap, fail, local, span_at
from multidiff.core.storage.index import ArchiveIndex, get_blob_size, get_row_range, get_slot_range, sum_entry_sizes
from multidiff.core.support.arena import Arena, allocate_span, release_arena, reset_arena
from multidiff.core.support.failures import require
from multidiff.core.support.threads import run_on_threads
from multidiff.core.vendor.rebuilding import rebuild_compressed
from multidiff.runtime.containers.model import ContainerKind
from multidiff.runtime.limits import MAX_UNPACKED_SIZE, MIB
from multidiff.runtime.schema import NONE

# Decompressed content is many times larger than the file, so it is held in batches of limited size.
_BATCH_SIZE, _MAX_TASKS = 256 * MIB, 4096


class RecompressionTask(Struct):
    content: Bytes
    recipe: Bytes
    position: int
    """The file offset of the compressed output."""
    size: int


class _TaskBatch(Struct):
    tasks: Span[RecompressionTask]
    file: Bytes
    next_task: Annotated[Words, 1]
    failure: Annotated[Words, 1]


@helper
def _is_in_bundle(index: ArchiveIndex, entry: int) -> bool:
    return index.containers.kind[index.entries.container[entry]] == ContainerKind.COMPRESSED_BUNDLE


@helper
def _get_task_sizes(index: ArchiveIndex, entry: int) -> tuple[int, int]:
    """Return the sizes of the decompressed content and of the recipe."""
    entries = index.entries
    size = sum_entry_sizes(index, entry, get_slot_range(index, entry)[1])
    if _is_in_bundle(index, entry):
        size = index.containers.inner_size[entries.container[entry]]
    require(size <= MAX_UNPACKED_SIZE, "entry size {} exceeds the limit {}", size, MAX_UNPACKED_SIZE)
    return size, get_blob_size(index, entries.recipe[entry])


@kernel
def plan_task(plan: CopyPlan, index: ArchiveIndex, entry: int, position: int, task: RecompressionTask) -> None:
    """Plan the content at `position`, and the recipe after it. A bundle or a slot is represented by its first entry."""
    entries, container = index.entries, index.entries.container[entry]
    content_size, recipe_size = _get_task_sizes(index, entry)
    if _is_in_bundle(index, entry):
        start = plan_container_body(plan, index, container, position)
        task.size = index.containers.size[container] - start
    else:
        planned_size = 0
        for slot_entry in range(entry, get_slot_range(index, entry)[1]):
            plan_blob(plan, index, entries.blob[slot_entry], entries.size[slot_entry], position + planned_size)
            planned_size += entries.size[slot_entry]
        start, task.size = entries.position[entry], entries.stored_size[entry]
    plan_blob(plan, index, entries.recipe[entry], recipe_size, position + content_size)
    task.content, task.recipe = span_at(U8, position, content_size), span_at(U8, position + content_size, recipe_size)
    task.position = index.containers.offset[container] + start


@helper
def _apply_recipe(task: RecompressionTask, file: Bytes, scratch: Arena) -> None:
    output = file[task.position : task.position + task.size] if file else allocate_span(scratch, U8, task.size)
    rebuild_compressed(task.recipe, task.content, output, scratch)


@callback
def _run_worker(batch: _TaskBatch) -> int:
    scratch, task_index = local(Arena), atomic_add(batch.next_task, 0, 1)
    while task_index < len(batch.tasks) and not atomic_add(batch.failure, 0, 0):
        compare_and_swap(batch.failure, 0, 0, attempt(_apply_recipe, batch.tasks[task_index], batch.file, scratch))
        reset_arena(scratch)
        task_index = atomic_add(batch.next_task, 0, 1)
    release_arena(scratch)
    return 0


@helper
def _run_batches(archive: Archive, entry: int, end: int, file: Bytes, thread_count: int, arena: Arena) -> None:
    index, entry_containers = archive.index, archive.index.entries.container
    while entry < end:
        reset_arena(arena)
        plan, batch, tasks = (
            local(CopyPlan),
            local(_TaskBatch),
            allocate_span(arena, RecompressionTask, min(end - entry, _MAX_TASKS)),
        )
        plan.arena, count, batch_size = arena, 0, 0
        while entry < end and count < len(tasks) and batch_size < _BATCH_SIZE:
            is_covered = (
                _is_in_bundle(index, entry) and entry > 0 and entry_containers[entry - 1] == entry_containers[entry]
            )
            if index.entries.recipe[entry] != NONE and not is_covered and get_slot_range(index, entry)[0] == entry:
                content_size, recipe_size = _get_task_sizes(index, entry)
                plan_task(
                    plan, index, entry, address_of(allocate_span(arena, U8, content_size + recipe_size)), tasks[count]
                )
                count, batch_size = count + 1, batch_size + content_size + recipe_size
            entry += 1
        if count:
            execute_plan(plan, archive, thread_count, True)
            batch.tasks, batch.file = tasks[:count], file
            run_on_threads(address_of(_run_worker), address_of(batch), min(thread_count, count))
            fail(batch.failure[0])


@kernel
def recompress_containers(
    archive: Archive, first_container: int, end_container: int, file: Bytes, thread_count: int
) -> None:
    """Write the output of the recipes of the containers from `first_container` up to `end_container` into `file`.

    If `file` is empty, only verify the recipes.
    """
    entry_containers, arena = archive.index.entries.container, local(Arena)
    failure = attempt(
        _run_batches,
        archive,
        get_row_range(entry_containers, first_container)[0],
        get_row_range(entry_containers, end_container)[0],
        file,
        thread_count,
        arena,
    )
    release_arena(arena)
    fail(failure)
