"""Runs Windows programs, and Python for Windows, under the Wine that `scripts/install_wine` sets up.

`python -m tests.wine ARGUMENT...` runs that Python on this checkout.
"""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from multidiff import checkout

ROOT = Path(__file__).resolve().parent.parent
_TIMEOUT_SECONDS, _IDLE_SECONDS = 1200, 120
# With address randomization, about one start in 600 fails because the heap covers an address that Wine requires.
_WINE = ("setarch", "--addr-no-randomize", "wine")


def to_windows_path(path):
    return "Z:" + os.path.abspath(path).replace("/", "\\")


class Wine:
    def __init__(self):
        self.root = Path(os.environ.get("MULTIDIFF_WINE", f"/var/tmp/multidiff-wine-{os.getuid()}"))
        if not (self.root / "installed").exists():
            (pytest.fail if os.environ.get("MULTIDIFF_REQUIRE_TOOLS") else pytest.skip)("run scripts/install_wine")
        # NumPy needs Microsoft's C runtime, not Wine's. A crash must end the program, not open a debugger.
        overrides = "ucrtbase=n,b;winedbg.exe=;mscoree=;mshtml="
        self._settings = {"WINEPREFIX": str(self.root / "prefix"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides}
        self._settings |= {"LC_ALL": "C.UTF-8", "DISPLAY": None}
        self._last_start_time = -math.inf

    def _start_services(self):
        """Start Wine's services, which exit when idle. Otherwise they inherit the first program's pipes and keep them
        open.
        """
        if time.monotonic() - self._last_start_time < _IDLE_SECONDS / 2:
            return
        self._last_start_time = time.monotonic()
        null_streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["wineserver", f"--persistent={_IDLE_SECONDS}"], env=self._build_environment({}), **null_streams)
        subprocess.run([*_WINE, "cmd", "/c", "exit"], env=self._build_environment({}), **null_streams)

    def _build_environment(self, variables):
        merged = {**os.environ, **self._settings, **variables}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def __call__(self, *command, cwd=None, text=True, **variables):
        """Run `command` and return the completed process with its output. A variable set to None is removed."""
        self._start_services()
        options = {"encoding": "utf-8", "errors": "replace"} if text else {}
        options |= {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": _TIMEOUT_SECONDS}
        return subprocess.run([*_WINE, *map(str, command)], cwd=cwd, env=self._build_environment(variables), **options)

    def python(self, *arguments, **options):
        """Run Python for Windows with this checkout on its path, unless PYTHONPATH is passed."""
        if "PYTHONPATH" not in options:
            checkout.rebuild_for_windows_if_stale()
        return self(self.root / "python/python.exe", *arguments, **{"PYTHONPATH": to_windows_path(ROOT), **options})


if __name__ == "__main__":
    process = Wine().python(*sys.argv[1:])
    print(process.stdout, end="")
    print(process.stderr, end="", file=sys.stderr)
    sys.exit(process.returncode)
