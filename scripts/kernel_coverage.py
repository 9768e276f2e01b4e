"""List the lines of kernels that the tests never run: `python -m scripts.kernel_coverage [PYTEST ARGUMENT...]`.

It builds and tests a copy of the checkout in `build/coverage/`, on x86-64. Code for other machines counts as not run.
"""

import ast
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from multidiff.core.compiler.products import COVERAGE_VARIABLE

ROOT = Path(__file__).resolve().parent.parent
CHECKOUT_COPY, COVERAGE_LOG = ROOT / "build" / "coverage" / "checkout", ROOT / "build" / "coverage" / "lines"
_DECLARATION_DECORATORS = ("external", "windows_api", "primitive")


def _list_statements(path: Path) -> Iterator[tuple[str, range]]:
    """Yield the function name and the line range of each simple statement in the kernels at `path`."""
    for function in ast.parse(path.read_text()).body:
        if isinstance(function, ast.FunctionDef) and function.decorator_list:
            decorator = ast.unparse(function.decorator_list[0])
            if decorator.startswith(_DECLARATION_DECORATORS) or "." in decorator.partition("(")[0]:
                continue
            for node in (node for statement in function.body for node in ast.walk(statement)):
                # Python compiles `break` and `continue` into the jump of the test before them.
                is_executable = isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return)
                if is_executable or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
                    yield function.name, range(node.lineno, node.end_lineno + 1)


def _run_tests(arguments: list[str]) -> int:
    shutil.rmtree(CHECKOUT_COPY.parent, ignore_errors=True)
    tracked_files = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), tracked_files.split("\0")):
        (CHECKOUT_COPY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, CHECKOUT_COPY / name)
    (CHECKOUT_COPY / "build").mkdir()
    (CHECKOUT_COPY / "build" / "objects").symlink_to(ROOT / "build" / "objects")
    # Some tests drop their privileges.
    COVERAGE_LOG.touch()
    COVERAGE_LOG.chmod(0o666)
    variables = os.environ | {COVERAGE_VARIABLE: str(COVERAGE_LOG), "PYTHONPATH": str(CHECKOUT_COPY)}
    return subprocess.call([sys.executable, "-m", "pytest", "--quiet", *arguments], cwd=CHECKOUT_COPY, env=variables)


def main() -> int:
    status = _run_tests(sys.argv[1:])
    visited, statement_count, missed_count = set(COVERAGE_LOG.read_text().split()), 0, 0
    for path in sorted((CHECKOUT_COPY / "multidiff" / "core").rglob("*.py")):
        name = path.relative_to(CHECKOUT_COPY).as_posix()
        for function, lines in _list_statements(path) if path.parent.name not in ("compiler", "language") else ():
            statement_count += 1
            if visited.isdisjoint(f"{name}:{line}" for line in lines):
                missed_count += 1
                print(f"{name}:{lines.start}: in {function}")
    coverage = 1 - missed_count / statement_count
    print(f"{statement_count - missed_count} of {statement_count} statements ran ({coverage:.1%})")
    return status


if __name__ == "__main__":
    sys.exit(main())
