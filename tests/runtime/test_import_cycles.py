"""The runtime's modules import each other without cycles, including imports for type checking."""

import ast
import graphlib

from tests.builders import ROOT

RUNTIME = ROOT / "multidiff/runtime"


def find_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            origin = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = (origin / f"{alias.name}.py", origin / alias.name / "__init__.py", origin / "__init__.py")
                yield next((module for module in candidates if module.exists()), origin.with_suffix(".py"))


def test_runtime_has_no_import_cycle():
    graph = {path: set(find_imported_modules(path)) for path in RUNTIME.rglob("*.py")}
    assert RUNTIME / "errors.py" in graph[RUNTIME / "reader.py"]
    graphlib.TopologicalSorter(graph).prepare()
