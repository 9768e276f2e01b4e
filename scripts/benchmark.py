"""Measure multidiff against its peers: `python -m scripts.benchmark [NAME...]`.

Each benchmark updates its entry in `docs/results.json`; `python -m scripts.report` then rewrites the tables and charts.
"""

import argparse
import compileall
import fnmatch
import json
import tempfile
from pathlib import Path

import multidiff
from scripts.benchmarks import (
    costs,
    first_use,
    host_code,
    interfaces,
    libraries,
    packing,
    scaling,
    sdists,
    sets,
    startup,
    stores,
    thinning,
    updates,
    vendor,
    wheels,
    windows,
)
from scripts.measurement import ROOT, describe_processor

RESULTS_PATH = ROOT / "docs" / "results.json"
MODULES = (
    *(wheels, first_use, sdists, packing, stores, costs, thinning, windows),
    *(sets, libraries, host_code, vendor, updates, scaling, startup, interfaces),
)
BENCHMARKS = {name: measure for module in MODULES for name, measure in module.BENCHMARKS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; or a glob pattern")
    patterns = parser.parse_args().patterns or ["*"]
    # Compile the bytecode as an installer does, so that no measurement includes it.
    compileall.compile_dir(Path(multidiff.__file__).parent, quiet=1)
    for name in (name for pattern in patterns for name in fnmatch.filter(BENCHMARKS, pattern) or [pattern]):
        with tempfile.TemporaryDirectory() as scratch:
            result = BENCHMARKS[name](name, Path(scratch))
        rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(name, json.dumps(rounded), flush=True)
        results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
        RESULTS_PATH.write_text(
            json.dumps(results | {"machine": describe_processor(), name: rounded}, indent=1, sort_keys=True) + "\n"
        )


if __name__ == "__main__":
    main()
