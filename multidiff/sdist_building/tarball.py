"""Writes the sdist's tarball. The same files give the same bytes."""

import gzip
import io
import posixpath
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from multidiff import runtime
from multidiff.runtime.sdist.manifest import BACKEND_DIRECTORY, GZIP_NAME

_ENTRY_MODULE, _RUNTIME_PACKAGE = "multidiff_backend", "multidiff_runtime"
PYPROJECT = f"""# This sdist has no sources. Its backend rebuilds one of the project's wheels from an archive.
[build-system]
requires = []
build-backend = "{_ENTRY_MODULE}"
backend-path = ["{BACKEND_DIRECTORY}"]
"""
_RESERVED_NAMES = {"pkg-info", "pyproject.toml", "setup.py", "setup.cfg", BACKEND_DIRECTORY}
_UNUSED_RUNTIME_PACKAGES = {"cli", "selection"}
# 2000-01-01. Tools that convert a tarball to a zip file fail on dates before 1980.
_MODIFICATION_TIME = 946684800


def is_free_name(name: str) -> bool:
    """Return whether a file of the project can have the relative path `name` in the sdist."""
    is_plain = posixpath.normpath(name) == name and not set(name) & set("\\:")
    return is_plain and name.partition("/")[0].lower() not in ("", "..", *_RESERVED_NAMES)


def list_backend_files(cores: Iterable[Path]) -> dict[str, Path]:
    """Return the backend's code, keyed by its path in `BACKEND_DIRECTORY`."""
    root = Path(runtime.__file__).parent
    modules = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py"))
    return {
        f"{_ENTRY_MODULE}.py": Path(__file__).with_name("backend_entry.py"),
        **{
            f"{_RUNTIME_PACKAGE}/{module}": root / module
            for module in modules
            if module.partition("/")[0] not in _UNUSED_RUNTIME_PACKAGES
        },
        **{path.name: path for path in cores},
    }


def write_tarball(path: Path, root_name: str, files: Mapping[str, bytes | Path]) -> None:
    with (
        path.open("xb") as output,
        gzip.GzipFile(GZIP_NAME, "wb", fileobj=output, mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.PAX_FORMAT) as tar,
    ):
        for name, contents in files.items():
            info = tarfile.TarInfo(f"{root_name}/{name}")
            info.size = len(contents) if isinstance(contents, bytes) else contents.stat().st_size
            info.mtime, info.mode = _MODIFICATION_TIME, 0o755 if name.endswith((".so", ".dll")) else 0o644
            with io.BytesIO(contents) if isinstance(contents, bytes) else contents.open("rb") as source:
                tar.addfile(info, source)
