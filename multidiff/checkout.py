"""Rebuilding the core's libraries in a source checkout when their sources change."""

import os
import sys
from collections.abc import Iterable

PACKAGE = os.path.dirname(os.path.abspath(__file__))
SDIST_CORE_DIRECTORY = "sdist_building/cores"
"""Relative to `PACKAGE`."""
_SOURCE_LIST_PATH = os.path.join(PACKAGE, "core", "sources.txt")
_BUILDING_VARIABLE = "MULTIDIFF_BUILDING"


def record_sources(paths: Iterable[os.PathLike[str]]) -> None:
    """Save the files that the compiler read, so that the core's dependencies on the runtime need no manual list."""
    with open(_SOURCE_LIST_PATH, "w") as listing:
        listing.writelines(os.path.relpath(path, os.path.realpath(PACKAGE)) + "\n" for path in paths)


def _is_stale(library: str) -> bool:
    if not os.path.exists(library) or not os.path.exists(_SOURCE_LIST_PATH):
        return True
    with open(_SOURCE_LIST_PATH) as listing:
        sources = {os.path.join(PACKAGE, name) for name in listing.read().splitlines()}
    for directory, subdirectories, names in os.walk(os.path.join(PACKAGE, "core")):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        sources.update(os.path.join(directory, name) for name in names if name.endswith(".py"))
    build_time = os.stat(library).st_mtime
    return any(not os.path.exists(source) or os.stat(source).st_mtime > build_time for source in sources)


def rebuild_if_stale() -> None:
    _compile_if_stale(os.path.join(PACKAGE, "runtime", "libmultidiff.so"))


def rebuild_for_windows_if_stale() -> None:
    """Rebuild the Windows library, so that Python under Wine can import this checkout."""
    _compile_if_stale(os.path.join(PACKAGE, "runtime", "libmultidiff.dll"), "--machine", "win_amd64")


def rebuild_stub_if_stale(path: str, machine: str) -> None:
    """Rebuild the stubs for `machine` if `path` is stale. Stubs are built only on demand."""
    _compile_if_stale(path, "--stub", "--machine", machine)


def rebuild_sdist_core_if_stale(path: str, machine: str) -> None:
    """Rebuild the core that an sdist carries for `machine` if `path` is stale. It is built only on demand."""
    _compile_if_stale(path, "--sdist-core", "--machine", machine)


def _compile_if_stale(library: str, *options: str) -> None:
    """Run the compiler with `options` if `library` is stale. It runs only on Linux, and cross-compiles for Windows."""
    root = os.path.dirname(PACKAGE)
    is_compiler = _BUILDING_VARIABLE in os.environ or "multidiff.core.compiler" in sys.orig_argv
    if sys.platform != "linux":
        return
    if is_compiler or not os.path.exists(os.path.join(root, "hatch_build.py")) or not _is_stale(library):
        return
    import fcntl
    import subprocess

    with open(__file__, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [sys.executable, "-m", "multidiff.core.compiler", *options]
        if _is_stale(library) and subprocess.run(command, cwd=root, stdout=subprocess.DEVNULL, check=False).returncode:
            raise ImportError(f"cannot build {library}: the compiler failed")
