"""Locates the directory that scripts/install_bed fills, and caches build outputs there."""

import fcntl
import hashlib
import os
import shutil
import unittest
from pathlib import Path

ROOT = Path(os.environ.get("MULTIDIFF_BED") or f"/var/tmp/multidiff-bed-{os.getuid()}").absolute()
PACKAGE_DIRECTORY = Path(__file__).parent
_BUILD_COMPONENTS = ["driver", "cuda11", "cuda12", "cuda13", "cuda135", "hip5", "hip6"]
"""The components whose versions are part of every key of the build cache."""
_COMPONENTS = [*_BUILD_COMPONENTS, "memray", "musl"]
HIP7_LIBRARIES = ROOT / "hip7/usr/lib/x86_64-linux-gnu"
"""An optional component, which includes its own glibc."""
CLANG = "clang++-22"


def is_installed():
    has_components = all((ROOT / component / "installed").exists() for component in _COMPONENTS)
    return has_components and ROOT.stat().st_uid == os.getuid() and bool(shutil.which(CLANG))


def _require_installation():
    """Skip the current test if the test bed is missing, or fail it if MULTIDIFF_REQUIRE_TOOLS is set."""
    if not is_installed():
        error = RuntimeError if os.environ.get("MULTIDIFF_REQUIRE_TOOLS") else unittest.SkipTest
        raise error(f"the test bed in {ROOT} is incomplete: install {CLANG}, and run scripts/install_bed")


def require_hip7():
    if not (ROOT / "hip7/installed").exists():
        raise unittest.SkipTest("HIP 7 is an optional component of the test bed: run scripts/install_bed hip7")


def get_cached_directory(inputs, make):
    """Return a directory that `make(directory)` has filled. All checkouts and processes share it, keyed by `inputs`."""
    _require_installation()
    versions = [(ROOT / component / "installed").read_text() for component in _BUILD_COMPONENTS]
    directory = ROOT / "made" / hashlib.sha256(repr([versions, inputs]).encode()).hexdigest()[:16]
    directory.parent.mkdir(exist_ok=True)
    with directory.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "done").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            make(directory)
            (directory / "done").touch()
    return directory


def write_cached_files(texts):
    """Return a cached directory with the files of `texts`, which maps relative paths to contents."""

    def write_files(directory):
        for path, text in texts.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text)
            (directory / path).chmod(0o755 if text.startswith("#!") else 0o644)

    return get_cached_directory(texts, write_files)


def read_c_sources(directory):
    """Return the text of each C source and header under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_text() for path in sorted(directory.rglob("*.[ch]"))}
