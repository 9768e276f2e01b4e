"""Crosses build kinds with process conditions, and requires a packed build to behave as its original.

By default a seeded sample runs, which has every kind and every condition. MULTIDIFF_DIFFERENTIAL selects another
seed, or with "all" the whole product.
"""

import functools
import os
import random
import shutil
import sys

import pytest

import multidiff
from tests import bed
from tests.bed.building import get_runtime_path
from tests.bed.differential.builds import build_driver, build_helper_library, build_kind
from tests.bed.differential.conditions import CONDITIONS, Condition
from tests.bed.differential.kinds import KINDS, BuildKind

REGRESSIONS = [
    ("hip6", "audit-symbind"),
    ("cuda12", "got-bypass-dlsym"),
    ("cuda13-static", "got-bypass-dlsym"),
    ("cuda12", "memray-after-load"),
    ("cuda12", "replace-and-reload"),
    ("cuda12-stubs", "default"),
    ("cuda12-wrap", "default"),
    ("cuda135-tile", "default"),
    ("cuda13-static", "exit-during-first-launch"),
    ("cuda13-static", "memory-limit-other-container"),
]
RACY_RUN_COUNT = 8
MAX_RACY_FAILURES = 2


def select_combinations(selection):
    product = [(kind, name) for kind in KINDS for name in CONDITIONS if CONDITIONS[name].applies_to(KINDS[kind])]
    if selection == "all":
        return product
    random.Random(int(selection)).shuffle(product)
    sample = list(REGRESSIONS)
    # The first pass takes pairs that cover both a new kind and a new condition, which keeps the sample small.
    for is_useful in (all, any):
        for kind, name in product:
            kinds, names = zip(*sample, strict=True)
            if is_useful([kind not in kinds, name not in names]):
                sample.append((kind, name))
    return sorted(sample)


@pytest.fixture(scope="module")
def pack_kind(tmp_path_factory):
    @functools.cache
    def pack(kind, version=1):
        output = tmp_path_factory.mktemp("packed") / "build"
        is_store_member = kind.form == "store member"
        result = multidiff.pack(build_kind(kind, version), output, effort="fast", shared_store=is_store_member)
        packed_libraries = [library for library in result.libraries if library.reason is None]
        assert packed_libraries, [library.reason for library in result.libraries]
        assert all(bool(library.store) == is_store_member for library in packed_libraries)
        return output

    return pack


def run_condition(kind, condition, get_build, directory, cache):
    """Run a private copy of the build that `get_build` returns, because some conditions rename or delete it."""
    shutil.copytree(get_build(kind), directory / "current")
    if "replace_files" in condition.steps:
        shutil.copytree(get_build(kind, 2), directory / "next")
    if condition.python_code:
        program = [sys.executable, "-S", "-c", condition.python_code]
    else:
        program = [build_driver() if kind.is_library else directory / "current/program"]
    variables = {
        name: build_helper_library(*value) if isinstance(value, tuple) else value
        for name, value in condition.variables.items()
    }
    variables["RUNTIME_PATH"] = get_runtime_path(kind.runtime) if kind.has_shared_runtime else ""
    variables["LD_LIBRARY_PATH"] = os.path.dirname(variables["RUNTIME_PATH"])
    variables |= {"MULTIDIFF_CACHE_DIR": cache, "GCOV_PREFIX": directory, "GCOV_ERROR_FILE": os.devnull}
    gpu = "gfx90a" if kind.is_hip else "9.0"
    run = bed.run([*program, *condition.steps.split()], gpu, timeout=60, cwd=directory, **variables)
    shutil.rmtree(directory)
    return run._replace(launches=sorted(run.launches))


@pytest.mark.parametrize(
    ("kind_name", "condition_name"),
    [
        pytest.param(*names, id=":".join(names))
        for names in select_combinations(os.environ.get("MULTIDIFF_DIFFERENTIAL", "0"))
    ],
)
def test_packed_build_matches_original(pack_kind, tmp_path, kind_name, condition_name):
    kind, condition = KINDS[kind_name], CONDITIONS[condition_name]
    run = functools.partial(run_condition, kind, condition, directory=tmp_path / "run")
    expected = run(build_kind, cache=tmp_path / "cache")
    assert expected.status == 0 and expected.launches, f"the original does not work: {expected}"
    if condition.is_racy:
        runs = [run(pack_kind, cache=tmp_path / f"cache{index}") for index in range(RACY_RUN_COUNT)]
        failures = [actual for actual in runs if (actual.status, actual.stdout) != (0, expected.stdout)]
        assert len(failures) <= MAX_RACY_FAILURES, failures
        return
    for cache_state in ("cold", "warm"):
        actual = run(pack_kind, cache=tmp_path / "cache")
        for field in condition.compared_fields:
            assert getattr(actual, field) == getattr(expected, field), f"{field} with a {cache_state} cache: {actual}"


@pytest.mark.parametrize("kind_name", [name for name, kind in KINDS.items() if kind.is_deferred])
def test_loading_rebuilds_nothing(pack_kind, tmp_path, kind_name):
    condition = Condition("load", variables={"MULTIDIFF_DEBUG": 1})
    run = run_condition(KINDS[kind_name], condition, pack_kind, tmp_path / "run", tmp_path / "cache")
    assert run.status == 0 and "multidiff: " in run.stderr
    assert not (tmp_path / "cache").exists(), run.stderr


def test_musl_loader_does_not_crash(pack_kind, tmp_path, tool):
    """musl passes no arguments to constructors. The build needs only libc, so that musl can load it."""
    kind = BuildKind("cuda12", "-Xcompiler -fno-threadsafe-statics,-fno-exceptions", form="no runtime")
    (tmp_path / "load.c").write_text(
        "#include <dlfcn.h>\nint main(int count, char **paths) { return !dlopen(paths[1], 2); }"
    )
    tool("gcc", "load.c", "-o", "load", cwd=tmp_path)
    musl = bed.ROOT / "musl/lib/x86_64-linux-musl/libc.so"
    for get_build in (build_kind, pack_kind):
        run = bed.run(["env", "-u", "LD_PRELOAD", musl, tmp_path / "load", get_build(kind) / "libkernels.so"], "")
        assert run.status == 0, run.stderr
