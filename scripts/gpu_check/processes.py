"""Helpers for the subprocesses that both checks start."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# -P keeps the current directory out of sys.path: a checkout's multidiff would have to compile its core first.
MULTIDIFF_COMMAND = (sys.executable, "-P", "-m", "multidiff")


def capture_output(*command: str | Path) -> str:
    """Run `command` and return its standard output. Raise CalledProcessError if it fails."""
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def make_environment(**variables: str) -> dict[str, str]:
    """Return this process's environment plus `variables`, without inherited settings of the loader."""
    return {name: value for name, value in os.environ.items() if not name.startswith("MULTIDIFF_")} | variables


class ProcessUsage(NamedTuple):
    status: int | None
    """The exit status, or None if the deadline passed first."""
    wall_seconds: float = 0
    cpu_seconds: float = 0
    peak_rss_bytes: int = 0


def run_until(
    deadline: float, command: Sequence[str | Path], log_path: Path, environment: dict[str, str]
) -> ProcessUsage:
    """Run `command` with its output in `log_path`, and kill it when `time.monotonic()` reaches `deadline`."""
    start = time.monotonic()
    with log_path.open("w") as log:
        if start >= deadline:
            return ProcessUsage(None)
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)
    timer = threading.Timer(deadline - start, os.killpg, (process.pid, signal.SIGKILL))
    timer.start()
    # Popen.wait does not return the resource usage.
    _, wait_status, usage = os.wait4(process.pid, 0)
    timer.cancel()
    end = time.monotonic()
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    status = None if end >= deadline and process.returncode == -signal.SIGKILL else process.returncode
    return ProcessUsage(status, end - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
