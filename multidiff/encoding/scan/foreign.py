"""Reads the sections of PE, COFF and Mach-O files.

LIEF parses only Mach-O, in a worker process. If it crashes or times out on a file, that file is stored as plain bytes.
"""

import contextlib
import json
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple, Self

from multidiff.runtime import limits
from multidiff.runtime.containers import universal
from multidiff.runtime.formats import coff, pe
from multidiff.runtime.formats.elf import SHF_EXECINSTR, SHT_PROGBITS, Section

WORKER_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("lief_worker.py")))
LIEF_TIMEOUT_SECONDS = 30
_MACHO_MAGICS = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe")
# LIEF holds several copies of the whole file in memory.
_MAX_MACHO_SIZE = 1024 * limits.MIB


class ForeignFile(NamedTuple):
    machine: str
    sections: list[Section]


def detect_machine(data: memoryview) -> str | None:
    """Return the machine of a PE, COFF or Mach-O file, or None for any other file."""
    if len(data) < 64:
        return None
    if data[:4] in _MACHO_MAGICS:
        return universal.MACHINES.get(int.from_bytes(data[4:8], "little"), "unknown")
    if image := pe.parse(data):
        return coff.MACHINES.get(image.machine, "unknown")
    object_file = coff.parse(data)
    return coff.MACHINES[object_file.machine] if object_file else None


class ForeignReader:
    """Starts the LIEF worker at the first Mach-O file, and restarts it after a failure."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_worker()

    def parse(self, data: memoryview) -> ForeignFile | None:
        if object_file := coff.parse(data):
            return ForeignFile(coff.MACHINES[object_file.machine], object_file.sections)
        if image := pe.parse(data):
            return ForeignFile(coff.MACHINES.get(image.machine, "unknown"), image.sections)
        machine = detect_machine(data)
        if not machine:
            return None
        with self._lock:
            rows = self._request_sections(data) if len(data) <= _MAX_MACHO_SIZE else []
        sections = [
            Section(name, SHT_PROGBITS, SHF_EXECINSTR * is_code, address, offset, size)
            for name, is_code, address, offset, size in rows
            if 0 <= offset <= offset + size <= len(data)
        ]
        return ForeignFile(machine, sections)

    def _request_sections(self, data: memoryview) -> list[tuple[str, bool, int, int, int]]:
        pipe = subprocess.PIPE
        worker = self._worker or subprocess.Popen(WORKER_COMMAND, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self._worker = worker
        assert worker.stdin and worker.stdout
        watchdog = threading.Timer(LIEF_TIMEOUT_SECONDS, worker.kill)
        watchdog.start()
        try:
            worker.stdin.write(struct.pack("<Q", len(data)))
            worker.stdin.write(data)
            worker.stdin.flush()
            return list(json.loads(worker.stdout.readline()))
        except (BrokenPipeError, ValueError):
            self._stop_worker()
            return []
        finally:
            watchdog.cancel()

    def _stop_worker(self) -> None:
        if self._worker:
            with contextlib.suppress(BrokenPipeError), self._worker:
                self._worker.kill()
        self._worker = None
