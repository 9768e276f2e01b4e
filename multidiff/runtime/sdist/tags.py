"""Selects a wheel by its compatibility tags, as installers do. The backend cannot depend on `packaging`."""

import itertools
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
"""Keyed by the minor version of glibc."""
_OLDEST_GLIBC_MINOR_VERSIONS = {"x86_64": 5, "aarch64": 17}


class Interpreter(NamedTuple):
    implementation: str
    minor_version: int
    abi_flags: str
    """`t` for a free-threaded build, and then `d` for a debug build."""
    platform: str
    """Such as `linux_x86_64` or `win_amd64`."""
    glibc_minor_version: int | None

    @property
    def machine(self) -> str | None:
        """The key of the native core that this interpreter can load, or None."""
        if self.implementation != "cpython":
            return None
        return self.platform.removeprefix("linux_") if self.glibc_minor_version else self.platform

    def __str__(self) -> str:
        libc = f" with glibc 2.{self.glibc_minor_version}" if self.glibc_minor_version else ""
        return f"{self.implementation} 3.{self.minor_version}{self.abi_flags} on {self.platform}{libc}"


def detect_interpreter() -> Interpreter:
    abi_flags = "t" * bool(sysconfig.get_config_var("Py_GIL_DISABLED")) + "d" * hasattr(sys, "gettotalrefcount")
    platform_tag = re.sub(r"[-. ]", "_", sysconfig.get_platform())
    if sys.maxsize < 1 << 32:
        # A 32-bit interpreter on a 64-bit kernel reports the kernel's machine.
        platform_tag = {"linux_x86_64": "linux_i686", "linux_aarch64": "linux_armv8l"}.get(platform_tag, platform_tag)
    glibc = re.match(r"glibc 2\.(\d+)", " ".join(platform.libc_ver())) if sys.platform == "linux" else None
    glibc_minor_version = int(glibc[1]) if glibc else None
    return Interpreter(sys.implementation.name, sys.version_info.minor, abi_flags, platform_tag, glibc_minor_version)


def _list_platforms(interpreter: Interpreter) -> list[str]:
    platforms, machine = [], interpreter.platform.removeprefix("linux_")
    if interpreter.glibc_minor_version and machine in _OLDEST_GLIBC_MINOR_VERSIONS:
        for minor_version in range(interpreter.glibc_minor_version, _OLDEST_GLIBC_MINOR_VERSIONS[machine] - 1, -1):
            platforms.append(f"manylinux_2_{minor_version}_{machine}")
            if minor_version in _LEGACY_MANYLINUX:
                platforms.append(f"{_LEGACY_MANYLINUX[minor_version]}_{machine}")
    return [*platforms, interpreter.platform]


def iter_supported_tags(interpreter: Interpreter) -> Iterator[str]:
    """Yield the tags that `interpreter` supports, from the most to the least preferred."""
    version, older_versions = interpreter.minor_version, range(interpreter.minor_version - 1, -1, -1)
    generic = [f"py3{version}-none", "py3-none", *(f"py3{older}-none" for older in older_versions)]
    specific, specific_for_any = [], []
    if interpreter.implementation == "cpython":
        name, stable_abi = f"cp3{version}", "abi3t" if "t" in interpreter.abi_flags else "abi3"
        # A debug build also loads the extensions of the corresponding release build.
        abis = dict.fromkeys([name + interpreter.abi_flags, name + interpreter.abi_flags.rstrip("d")])
        specific = [f"{name}-{abi}" for abi in (*abis, stable_abi, "none")]
        specific += [f"cp3{older}-{stable_abi}" for older in older_versions if older >= 2]
        specific_for_any = [f"{name}-none"]
    yield from map("-".join, itertools.product([*specific, *generic], _list_platforms(interpreter)))
    yield from (f"{prefix}-any" for prefix in (*specific_for_any, *generic))


def select_wheel(names: Iterable[str], interpreter: Interpreter) -> str | None:
    """Return the name with the most preferred tag, and among those the highest build tag."""
    priorities = {tag: -index for index, tag in enumerate(iter_supported_tags(interpreter))}
    candidates = []
    for name in names:
        parts = name.removesuffix(".whl").split("-")
        build = re.fullmatch(r"(\d+)(.*)", parts[2]) if len(parts) == 6 else None
        build_tag = (int(build[1]), build[2]) if build else (-1, "")
        tags = map("-".join, itertools.product(*(part.lower().split(".") for part in parts[-3:])))
        candidates += [(priorities[tag], build_tag, name) for tag in tags if tag in priorities]
    return max(candidates)[-1] if candidates else None
