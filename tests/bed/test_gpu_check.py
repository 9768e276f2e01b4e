"""Runs scripts/gpu_check on the test bed, so that it works when it is first run on a real GPU."""

import shutil
import sys

import pytest

from scripts.gpu_check.comparison import Comparison, WorkloadRun, compare_runs
from scripts.gpu_check.processes import ProcessUsage
from scripts.gpu_check.sample import get_default_targets
from scripts.gpu_check.sample_check import describe_difference, run_sample
from tests import bed
from tests.builders import ROOT

WORKLOADS = """
import ctypes, os

def generate_cases():
    import demo
    library = ctypes.CDLL(os.path.join(demo.__path__[0], "libkernels.so"))
    yield "status", library.run_kernels
    yield "process ID", os.getpid
    yield "failure", lambda: 1 / 0
    yield from {extra_cases}

WORKLOADS = {{"demo": generate_cases}}
"""


@pytest.fixture
def run_check(tmp_path):
    """Runs a copy of the script next to a multidiff that cannot be imported, as in a checkout that cannot compile."""
    shutil.copytree(ROOT / "scripts/gpu_check", tmp_path / "scripts/gpu_check")
    (tmp_path / "multidiff.py").write_text("raise ImportError")

    def run(gpus, *options):
        command = [sys.executable, "-m", "scripts.gpu_check", *options]
        result = bed.run(command, gpus, timeout=900, cwd=tmp_path, PYTHONPATH=f"{ROOT}:{tmp_path / 'site'}")
        assert not result.stderr
        return result.status, result.stdout

    return run


@pytest.fixture
def check_demo_package(run_check, tmp_path):
    """Installs a distribution that holds the sample, and runs the package check on it."""
    metadata = tmp_path / "site/demo-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: demo\nVersion: 1.0\n")
    (metadata / "RECORD").write_text("demo/__init__.py,,\ndemo/libkernels.so,,\n")
    (tmp_path / "site/demo").mkdir()
    (tmp_path / "site/demo/__init__.py").touch()
    shutil.copy(bed.sample("cuda13"), tmp_path / "site/demo")

    def check(extra_cases):
        # PYTHONPATH precedes the copies, so the workload removes the installed distribution from its search path.
        prelude = f"import sys; sys.path = [path for path in sys.path if path != {str(tmp_path / 'site')!r}]"
        (tmp_path / "workloads.py").write_text(prelude + WORKLOADS.format(extra_cases=extra_cases))
        return run_check("9.0", "--packages", "results", "--distributions", "dem*", "--workloads", "workloads.py")

    return check


@pytest.mark.parametrize(
    ("runtime", "gpu", "options"),
    [
        ("cuda13-static", "9.0", ["--targets", "sm_80 90", "--variant", "shared-runtime library"]),
        ("hip6", "gfx90a", ["--variant", "program"]),
    ],
)
def test_sample_check_passes_on_a_mock_gpu(run_check, runtime, gpu, options):
    status, report = run_check(gpu, "--compiler", bed.compiler(runtime), *options, "--variant", "compressed library")
    assert (status, report.splitlines()[-1]) == (0, "2 passed, 0 failed, 0 skipped"), report


def test_sample_check_fails_if_every_variant_is_skipped(run_check):
    options = ["--compiler", bed.compiler("hip6"), "--targets", "gfx906 gfx90a", "--variant", "program"]
    status, report = run_check("", *options)
    assert (status, report.splitlines()[-1]) == (1, "0 passed, 0 failed, 1 skipped")
    assert "hipErrorNoDevice" in report


def test_different_launches_fail_despite_equal_output(monkeypatch):
    for name, value in bed.environment("8.6").items():
        monkeypatch.setenv(name, value)
    original = bed.sample("cuda13")
    expected = run_sample(original)
    monkeypatch.setenv("BED_MACHINE", bed.machine("8.0"))
    assert describe_difference(run_sample(original), expected).startswith("differs in launches:")


def test_default_targets_depend_on_the_nvcc_version():
    older, newer = (get_default_targets(str(bed.compiler(runtime))) for runtime in ("cuda12", "cuda13"))
    assert (older[0], newer[0], older[-1], newer[-1]) == ("50", "75", "120", "120")


def test_package_check_counts_each_outcome(check_demo_package, tmp_path):
    status, report = check_demo_package("()")
    assert status == 0, report
    for run_name in ("thin", "packed-cold", "packed-warm"):
        assert f"{run_name} demo: 2 equal, 0 different, 1 nondeterministic, 1 fail in the original" in report
    assert (tmp_path / "results/report.txt").read_text() == report
    assert "rebuilt" in (tmp_path / "results/packed-cold.demo.log").read_text()
    assert (tmp_path / "site/demo/libkernels.so").read_bytes() == bed.sample("cuda13").read_bytes()


def test_package_check_reports_a_different_result(check_demo_package):
    status, report = check_demo_package("[('file size', lambda: os.path.getsize(library._name))]")
    assert status == 1
    assert "FAILED: packed-cold demo, file size: expected" in report


def make_run(results, status=0, wall_seconds=1):
    return WorkloadRun(ProcessUsage(status, wall_seconds), results, 0)


@pytest.mark.parametrize(
    ("actual", "mismatch"),
    [
        (make_run({"stable": "a", "random": "error: RuntimeError"}), "random: expected x, got error"),
        (make_run({"random": "z"}), "stable: expected a, got no result"),
        (make_run({"stable": "a", "random": "z"}, status=-11), "exit status: expected {0}, got -11"),
        (make_run({}, status=None, wall_seconds=60), "still running after 60 s"),
    ],
)
def test_new_errors_crashes_and_hangs_are_mismatches(actual, mismatch):
    originals = [make_run({"stable": "a", "random": value}) for value in "xy"]
    (message,) = compare_runs(actual, originals).mismatches
    assert message.startswith(mismatch)


def test_cases_after_an_early_timeout_are_untested():
    originals = [make_run({"first": "a", "second": "b"})] * 2
    assert compare_runs(make_run({"first": "a"}, status=None), originals) == Comparison(equal_count=1, untested_count=1)
