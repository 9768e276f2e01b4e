"""Reads the recipes in docs/releasing.md, and checks the libraries that they produce."""

import re
import subprocess

from tests import bed
from tests.builders import ROOT

RUNTIME = "cuda12"
GPUS = "8.6 9.0"


def read_recipes(heading):
    section = (ROOT / "docs/releasing.md").read_text().split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.DOTALL | re.MULTILINE)


def run_command(command, cwd, environment):
    """Return the combined stdout and stderr. A string `command` runs in a shell."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.run(command, shell=isinstance(command, str), cwd=cwd, env=environment, text=True, **streams)
    assert process.returncode == 0, process.stdout
    return process.stdout


def run_kernels(library, gpus=GPUS, **variables):
    """Packaging drops the RPATH by which the sample finds its runtime."""
    return bed.run_kernels(library, gpus, LD_LIBRARY_PATH=bed.ROOT / RUNTIME / "lib", **variables)


def assert_same_launches(library, gpus=GPUS):
    expected = run_kernels(bed.sample(RUNTIME), gpus)
    assert expected.launches
    assert run_kernels(library, gpus) == expected


def assert_packed(library):
    assert library.stat().st_size < bed.sample(RUNTIME).stat().st_size / 2
    assert_same_launches(library)
