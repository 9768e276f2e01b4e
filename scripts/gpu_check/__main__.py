"""Check on this machine's GPU that thin and packed builds behave as their originals. The exit status is 1 if not.

By default, a sample is built with nvcc or hipcc. With --packages, copies of installed Python packages are checked.
"""

import argparse
import shutil
import sys
from pathlib import Path

from .package_check import DEFAULT_DISTRIBUTIONS, check_packages
from .sample import VARIANT_OPTIONS, VARIANTS, get_default_targets
from .sample_check import check_sample


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    sample = parser.add_argument_group("the sample")
    sample.add_argument("--compiler", default=shutil.which("nvcc") or "hipcc", help="the path of nvcc or hipcc")
    sample.add_argument("--targets", help='two or more, as in "80 90" or "gfx90a gfx942"; one must match this GPU')
    sample.add_argument("--variant", action="append", choices=VARIANTS, help="check only this build variant")
    packages = parser.add_argument_group("installed packages")
    packages.add_argument("--packages", type=Path, metavar="DIR", help="check packages, and write the results to DIR")
    packages.add_argument(
        "--distributions",
        nargs="+",
        default=DEFAULT_DISTRIBUTIONS,
        metavar="GLOB",
        help="the distributions to pack and thin, most important first (default: %(default)s)",
    )
    packages.add_argument(
        "--workloads",
        type=Path,
        default=Path(__file__).with_name("workloads.py"),
        metavar="FILE",
        help="a Python file that defines WORKLOADS (default: %(default)s)",
    )
    packages.add_argument(
        "--timeout", type=float, default=570, metavar="SECONDS", help="stop and report then (default: %(default)s)"
    )
    return parser


def main() -> int:
    parser = _make_parser()
    arguments = parser.parse_args()
    if arguments.packages:
        return not check_packages(arguments.distributions, arguments.workloads, arguments.packages, arguments.timeout)
    compiler = arguments.compiler
    compiler_name = Path(compiler).name
    if compiler_name not in VARIANT_OPTIONS or not shutil.which(compiler):
        parser.error(f"--compiler must name an installed nvcc or hipcc, got {compiler}")
    targets = arguments.targets.split() if arguments.targets else get_default_targets(compiler)
    # HIP's runtime is always shared.
    default_variants = [variant for variant in VARIANTS if compiler_name == "nvcc" or "shared-runtime" not in variant]
    return not check_sample(compiler, arguments.variant or default_variants, targets)


if __name__ == "__main__":
    sys.exit(main())
