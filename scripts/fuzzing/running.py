"""Runs a target's cases, at random or guided by libFuzzer, and reports each distinct fault once."""

import atexit
import collections
import faulthandler
import os
import random
import resource
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from scripts.fuzzing.cases import MAX_CASE_SIZE, Case, generate_case

_MAX_FILE_SIZE, _MAX_MEMORY = 64 << 20, 2 << 30


class Limits(NamedTuple):
    runs: int
    seconds: float
    """The CPU time of the whole run."""
    case_timeout: int
    """The seconds allowed for one case. The first case may have to build a stub."""


class CaseTimeout(BaseException):
    """Derives from BaseException, so that no `except` clause in multidiff catches it."""


def _raise_timeout(*_: object) -> None:
    raise CaseTimeout


class Fuzzer:
    """Calls `target` with each case and an empty directory. `target` returns an outcome label, or raises on a fault."""

    def __init__(self, target: Callable[[Case, Path], str], scratch: Path, limits: Limits) -> None:
        self._target, self._directory, self._limits = target, scratch / "case", limits
        self._outcomes: collections.Counter[str] = collections.Counter()
        self._faults: set[object] = set()
        self._latest_case_file = (scratch / "latest").open("wb", buffering=0)
        os.environ["MULTIDIFF_CACHE_DIR"] = str(self._directory / "cache")
        resource.setrlimit(resource.RLIMIT_FSIZE, (_MAX_FILE_SIZE, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    @property
    def is_finished(self) -> bool:
        return self._outcomes.total() >= self._limits.runs or time.process_time() > self._limits.seconds

    def run(self, data: bytes) -> None:
        os.pwrite(self._latest_case_file.fileno(), data.hex().encode().ljust(2 * MAX_CASE_SIZE), 0)
        self._directory.mkdir(0o700)
        signal.signal(signal.SIGALRM, _raise_timeout)
        signal.alarm(self._limits.case_timeout)
        # Python's signal handlers cannot interrupt native code.
        faulthandler.dump_traceback_later(2 * self._limits.case_timeout, exit=True)
        try:
            self._outcomes[self._target(Case(data), self._directory)] += 1
        except (Exception, CaseTimeout) as error:
            self._report_fault(error, data)
        signal.alarm(0)
        shutil.rmtree(self._directory)

    def _report_fault(self, error: BaseException, data: bytes) -> None:
        self._outcomes["FAULT"] += 1
        frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
        signature = (type(error), *(frame[:2] for frame in frames[-2:]))
        if signature not in self._faults:
            self._faults.add(signature)
            print(f"--case {data.hex()}", traceback.format_exc(-5), sep="\n", flush=True)

    def finish(self) -> int:
        for outcome, count in sorted(self._outcomes.items()):
            print(f"{count:9} {outcome}")
        print(f"{self._outcomes.total():9} in total, in {time.process_time():.0f} CPU-seconds", flush=True)
        return 1 if self._faults else 0

    def run_blind(self, seed: int) -> int:
        print(f"after a crash, the case is in {self._latest_case_file.name}", file=sys.stderr)
        faulthandler.enable()
        rng = random.Random(seed)
        while not self.is_finished:
            self.run(generate_case(rng))
        return self.finish()

    def run_guided(self, seed: int, corpus: Path, options: Sequence[str]) -> None:
        """Never returns. A libFuzzer that is preloaded with a sanitizer ignores the custom mutator."""
        import atheris

        def run(data: bytes) -> None:
            self.run(data)
            if self.is_finished:
                status = self.finish()
                atexit._run_exitfuncs()
                os._exit(status)

        def mutate(data: bytes, _: int, seed: int) -> bytes:
            return Case(data).mutate(random.Random(seed))

        corpus.mkdir(parents=True, exist_ok=True)
        default_options = [
            f"-seed={seed}",
            f"-max_len={MAX_CASE_SIZE}",
            "-len_control=0",
            "-mutate_depth=1",
            "-timeout=0",
        ]
        default_options += [f"-artifact_prefix={corpus}-", "-detect_leaks=0"]
        atheris.Setup([sys.argv[0], *default_options, *options, str(corpus)], run, custom_mutator=mutate)
        atheris.Fuzz()


def limit_memory() -> None:
    """Do not call this under AddressSanitizer, which reserves terabytes and enforces its own limit."""
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
