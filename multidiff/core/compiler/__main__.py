"""Build the core's libraries: `python -m multidiff.core.compiler`."""

import argparse
import platform
import sys
from pathlib import Path

from multidiff import checkout
from multidiff.core.compiler import products
from multidiff.core.compiler.diagnostics import CompileError
from multidiff.core.compiler.machines import MACHINES
from multidiff.core.compiler.sources import CORE, list_imported_files

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--machine", choices=MACHINES, default=platform.machine())
parser.add_argument("--checked", action="store_true", help="abort at any index or slice that is out of range")
parser.add_argument("--into", type=Path, default=CORE.parent, metavar="DIR", help="default: the package itself")
parser.add_argument("--stub", action="store_true", help="build only the stubs that packed libraries carry")
parser.add_argument("--sdist-core", action="store_true", help="build only the core that an sdist carries")
arguments = parser.parse_args()
try:
    if arguments.stub:
        products.build_stubs(arguments.into, arguments.machine)
    elif arguments.sdist_core:
        products.build_sdist_core(arguments.into, arguments.machine)
    else:
        products.build_libraries(arguments.into, arguments.machine, arguments.checked)
        checkout.record_sources(list_imported_files())
except CompileError as error:
    sys.exit(str(error))
