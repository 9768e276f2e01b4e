"""Divides the threads and the progress callback among tasks that are multithreaded themselves."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from multidiff.packing.settings import Settings
from multidiff.runtime.limits import MIB
from multidiff.runtime.parallel import ProgressMeter, map_in_order

Task = TypeVar("Task")
Result = TypeVar("Result")

# Two archive blocks per thread: a smaller task cannot keep all the threads busy.
_MIN_LARGE_TASK_SIZE_PER_THREAD = 16 * MIB


def schedule_tasks(
    work: Callable[[Task, Settings], Result], tasks: Sequence[Task], sizes: Sequence[int], settings: Settings
) -> list[Result]:
    """Run large tasks one at a time with all threads, and the others concurrently. Results are in input order."""
    meter = ProgressMeter(settings.progress, sum(sizes))
    results: dict[int, Result] = {}

    def run(index: int, threads: int) -> None:
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal reported
            increment = max(sizes[index] * done // (total or 1) - reported, 0)
            reported += increment
            meter.advance(increment)

        results[index] = work(tasks[index], settings._replace(threads=threads, progress=settings.progress and report))
        report(1, 1)

    # The largest tasks start first, so that no thread finishes long after the others.
    pending = sorted(range(len(tasks)), key=lambda index: -sizes[index])
    while pending and sizes[pending[0]] >= _MIN_LARGE_TASK_SIZE_PER_THREAD * settings.threads:
        run(pending.pop(0), settings.threads)
    total = sum(sizes[index] for index in pending) or 1
    map_in_order(lambda n: run(n, -(-settings.threads * sizes[n] // total) or 1), pending, settings.threads)
    meter.advance(0)
    return [results[index] for index in range(len(tasks))]
