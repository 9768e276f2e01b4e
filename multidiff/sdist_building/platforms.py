"""Decides on which machines the backend can install each wheel, and finds the native cores for them."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.tags import Tag

from multidiff import checkout
from multidiff.runtime.sdist.manifest import CORE_NAMES

_OLDEST_MINOR_VERSION = 10
_PLATFORM = re.compile(r"(?:(?:linux|manylinux\d+|manylinux_2_\d+)_(?=x86_64|aarch64))?(x86_64|aarch64|win_amd64)")


def list_machines(tags: Iterable[Tag]) -> set[str]:
    """Return the keys of `CORE_NAMES` on which an interpreter that can run the backend supports one of `tags`."""
    machines: set[str] = set()
    for tag in filter(_supports_backend_python, tags):
        if tag.platform == "any":
            machines.update(CORE_NAMES)
        elif match := _PLATFORM.fullmatch(tag.platform):
            machines.add(match[1])
    return machines


def _supports_backend_python(tag: Tag) -> bool:
    if cpython := re.fullmatch(r"cp3(\d+)", tag.interpreter):
        return int(cpython[1]) >= _OLDEST_MINOR_VERSION or tag.abi == "abi3"
    return tag.interpreter.startswith("py3")


def find_core(machine: str) -> Path | None:
    """A multidiff that was built on AArch64 has no core for another machine."""
    path = Path(checkout.PACKAGE, checkout.SDIST_CORE_DIRECTORY, CORE_NAMES[machine])
    checkout.rebuild_sdist_core_if_stale(str(path), machine)
    return path if path.exists() else None
