"""Runs tasks on thread pools, and aggregates their progress."""

import heapq
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TypeAlias, TypeVar

from . import system
from .lazy import import_lock
from .limits import MAX_DEFAULT_THREADS

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], None]
"""A callback that takes the completed work and the total work, in a unit that is roughly proportional to time."""

NO_PARENT = -1
_MIN_PROGRESS_STEPS = 1 << 20


def resolve_thread_count(threads: int | None) -> int:
    if threads is not None and threads < 0:
        raise ValueError(f"threads must not be negative; got {threads}")
    return threads or min(system.count_processors(), MAX_DEFAULT_THREADS)


def map_in_order(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Return `work(item)` for each of `items`, in order. Raise the error of the first item that fails.

    Threads pull from a shared queue, because a future per item would cost more than rebuilding a small container.
    """
    pending = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        while not errors:
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                # KeyboardInterrupt and SystemExit take precedence over the errors of `work`.
                errors[index if isinstance(error, Exception) else -1] = error

    workers = [threading.Thread(target=drain) for _ in range(min(threads, len(pending)) - 1)]
    with ExitStack() as started:
        try:
            for worker in workers:
                worker.start()
                started.callback(worker.join)
            drain()
        finally:
            pending.clear()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(results))]


def run_in_dependency_order(
    parents: Mapping[int, int],
    work: Callable[[int, Result | None], Result],
    threads: int,
    on_finished: Callable[[int], None],
) -> None:
    """Call `work(node, result of its parent)` for every node in `parents`, and then `on_finished(node)`.

    The lowest ready node runs first. If nodes are numbered tree by tree, only a few results are in memory at a time.
    """
    with import_lock:
        from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
    children = defaultdict(list)
    for node, parent in parents.items():
        children[parent].append(node)
    ready: list[tuple[int, Result | None]] = [(root, None) for root in sorted(children[NO_PARENT])]
    running: dict[Future[Result], int] = {}
    with ThreadPoolExecutor(threads) as pool:
        while ready or running:
            while ready and len(running) < threads:
                node = ready[0][0]
                running[pool.submit(work, *heapq.heappop(ready))] = node
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                node = running.pop(future)
                future.result()
                for child in children[node]:
                    heapq.heappush(ready, (child, future.result()))
                on_finished(node)


class ProgressMeter:
    """Accumulates completed work from any thread, and calls `progress` only on the thread that created it."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self._lock, self._thread = threading.Lock(), threading.get_ident()
        self.advance(0)

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._done += byte_count
        if self._progress and threading.get_ident() == self._thread:
            self._progress(self._done, self._total)


def split_into_stages(progress: Progress | None, *sizes: int) -> list[Progress | None]:
    """Return one callback per stage. Each has its own total, and maps to a part of `progress` weighted by `sizes`."""
    if not progress or sum(map(bool, sizes)) <= 1:
        return [progress if size or not any(sizes) else None for size in sizes]
    # With small weights, integer division would report the end of a stage but none of its steps.
    scale = max(_MIN_PROGRESS_STEPS // sum(sizes), 1)
    sizes = tuple(size * scale for size in sizes)

    def create_stage(offset: int, size: int) -> Progress:
        return lambda done, total: progress(offset + (size * done // total if total else size), sum(sizes))

    return [create_stage(sum(sizes[:index]), size) if size else None for index, size in enumerate(sizes)]
