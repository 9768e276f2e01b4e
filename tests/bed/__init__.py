"""Runs the vendors' real GPU runtimes over mock kernel drivers. See docs/test-bed.md."""

from .building import RUNTIMES, build, compiler, sample
from .installation import ROOT, is_installed
from .running import Launch, Run, environment, launches_in, machine, run, run_kernels, run_python

__all__ = [
    "ROOT",
    "RUNTIMES",
    "Launch",
    "Run",
    "build",
    "compiler",
    "environment",
    "is_installed",
    "launches_in",
    "machine",
    "run",
    "run_kernels",
    "run_python",
    "sample",
]
