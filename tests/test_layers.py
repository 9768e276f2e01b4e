"""Imports between layers are acyclic, and the runtime depends only on the standard library."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.builders import ROOT, SAMPLE, read_tree

PACKAGE = ROOT / "multidiff"
GOLDEN = ROOT / "tests/golden/sample.mdiff"
# A layer may import only later layers. The core's sources take the format's tables and limits from the runtime.
LAYERS = ["cli", "inspection", "verification", "sdist_building", "packing", "packages", "encoding", "core", "runtime"]
ADDED_AFTER_PYTHON_3_10 = {"tomllib", "compression", "annotationlib"}


def list_imports(path):
    """Yield each module or name that `path` imports, and whether the import is relative."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            yield from ((tuple(alias.name.split(".")), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            module = (*start, *(node.module.split(".") if node.module else ()))
            yield from (((*module, alias.name), bool(node.level)) for alias in node.names)


def test_the_runtime_imports_only_itself_and_the_standard_library():
    standard = sys.stdlib_module_names - ADDED_AFTER_PYTHON_3_10
    violations = [
        f"{path.relative_to(PACKAGE)}: {'.'.join(name)}"
        for path in sorted((PACKAGE / "runtime").rglob("*.py"))
        for name, is_relative in list_imports(path)
        if not (name[:2] == ("multidiff", "runtime") if is_relative else name[0] in standard)
    ]
    assert violations == []


def test_no_layer_imports_a_higher_layer():
    violations = [
        f"{path.relative_to(PACKAGE)}: {'.'.join(name)}"
        for depth, layer in enumerate(LAYERS)
        for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
        for name, _ in list_imports(path)
        if name[0] == "multidiff" and depth and (len(name) == 1 or name[1] in LAYERS[:depth])
    ]
    assert violations == []


def test_a_copy_of_the_runtime_works_standalone_under_any_name(tmp_path):
    shutil.copytree(PACKAGE / "runtime", tmp_path / "vendored/reader")
    python = [os.environ.get("MULTIDIFF_OLDEST_PYTHON", sys.executable), "-E", "-S"]
    for arguments in (["extract", GOLDEN, "-C", "out"], ["verify", GOLDEN], ["list", GOLDEN]):
        subprocess.run([*python, "-m", "vendored.reader", *arguments], cwd=tmp_path, check=True)
    assert read_tree(tmp_path / "out/amdgpu") == read_tree(SAMPLE / "amdgpu")
    script = f"from vendored import reader; print(len(reader.open({str(GOLDEN)!r}).read('kernels-gfx90a.hsaco')))"
    size = subprocess.check_output([*python, "-c", script], cwd=tmp_path)
    assert int(size) == (SAMPLE / "amdgpu/kernels-gfx90a.hsaco").stat().st_size


SLOW_IMPORTS = {"dataclasses", "logging", "concurrent.futures", "json", "hashlib", "subprocess", "statistics"}
HEAVY_IMPORTS = {"numpy", "numba", "tqdm", "lief", "zstandard", "multidiff.encoding", "multidiff.core"}


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], HEAVY_IMPORTS),
        (["list", GOLDEN], HEAVY_IMPORTS),
        (["verify", GOLDEN], HEAVY_IMPORTS),
        (["extract", GOLDEN], HEAVY_IMPORTS | SLOW_IMPORTS),
    ],
    ids=["help", "list", "verify", "extract"],
)
def test_reading_commands_import_only_what_they_need(cli, arguments, forbidden_modules):
    report = cli(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "multidiff.runtime.cli.program" in imported
    assert imported & forbidden_modules == set()
