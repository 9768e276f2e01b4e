"""Shows progress and log messages. tqdm and logging are imported lazily: each takes longer than a small extraction."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from multidiff.runtime.cli.console import Console, print_error
from multidiff.runtime.parallel import Progress

_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}"
_SECONDS_BEFORE_BAR = 1
SECONDS_BETWEEN_LINES: float = 30


def show_progress(label: str) -> AbstractContextManager[Progress]:
    return _show_progress_bar(label) if sys.stderr.isatty() else _show_progress_lines(label)


@contextmanager
def _show_progress_bar(label: str) -> Iterator[Progress]:
    start_deadline, bar = time.monotonic() + _SECONDS_BEFORE_BAR, None

    def update_bar(done: int, total: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.total = total
            bar.update(done - bar.n)
        elif time.monotonic() >= start_deadline:
            from tqdm import tqdm

            bar = cleanup.enter_context(
                tqdm(desc=label, initial=done, total=total, bar_format=_BAR_FORMAT, leave=False)
            )

    with ExitStack() as cleanup:
        yield update_bar


@contextmanager
def _show_progress_lines(label: str) -> Iterator[Progress]:
    """Print progress at a fixed interval, because a CI service may cancel a job whose log is silent."""
    start, fraction, finished = time.monotonic(), 0.0, threading.Event()

    def record_fraction(done: int, total: int) -> None:
        nonlocal fraction
        fraction = done / (total or 1)

    def print_lines() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            minutes, seconds = divmod(round(time.monotonic() - start), 60)
            print_error(f"{label}: {int(100 * fraction)}% after {minutes}:{seconds:02}")

    printer = threading.Thread(target=print_lines, daemon=True)
    printer.start()
    try:
        yield record_fraction
    finally:
        finished.set()
        printer.join()


def show_log(console: Console) -> None:
    """Send the encoder's log messages to stderr."""
    import logging

    is_interactive = sys.stderr.isatty() and not console.is_quiet
    logging.basicConfig(format="multidiff: %(message)s")
    level = logging.DEBUG if console.is_verbose else logging.INFO if is_interactive else logging.ERROR
    logging.getLogger("multidiff").setLevel(level)
