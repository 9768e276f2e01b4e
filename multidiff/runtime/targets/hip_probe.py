"""Prints the target of each AMD GPU on Windows, which has no equivalent of the KFD topology files.

It runs as a subprocess, so that HIP is not initialized in the caller's process.
"""

import ctypes
import re
import sys

_LIBRARIES = ("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll")
"""AMD's display driver installs one or more of these DLLs."""
_NO_DEVICE = 100
_MAX_PROPERTIES_SIZE = 1 << 14


def _print_targets(hip: ctypes.CDLL) -> int:
    count = ctypes.c_int()
    status: int = hip.hipGetDeviceCount(ctypes.byref(count))
    for index in range(count.value):
        properties = ctypes.create_string_buffer(_MAX_PROPERTIES_SIZE)
        status = status or hip.hipGetDeviceProperties(properties, index)
        # The offset of the name in the struct depends on the HIP version.
        print(*(name.decode() for name in re.findall(rb"gfx[\w:+-]+(?=\0)", properties.raw)[:1]))
    return 0 if status == _NO_DEVICE else status


if __name__ == "__main__":
    for name in _LIBRARIES:
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        failure = _print_targets(library)
        sys.exit(f"error {failure} from {name}" if failure else 0)
