"""The build backend that `pyproject.toml` names. `multidiff sdist` copies this file beside a copy of its runtime.

Every version of Python 3 can run it, so that one which is too old for the runtime gets a clear error.
"""

import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("error: this sdist needs Python 3.10 or later to rebuild its wheel, not " + sys.version.split()[0])

from multidiff_runtime.sdist.backend import *  # type: ignore[import-not-found]  # noqa: F403
