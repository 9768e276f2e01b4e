"""The operations that the runtime performs differently on Linux and on Windows.

Both modules define the same names. `posix` documents each one, and `windows` documents only the differences.
"""

import sys

if sys.platform == "win32":
    from .windows import *  # noqa: F403
else:
    from .posix import *  # noqa: F403
