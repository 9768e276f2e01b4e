"""Creates virtual environments that hold original, thin or packed copies of installed distributions."""

import fnmatch
import importlib.metadata
import os
import re
import shutil
import sys
import sysconfig
import venv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_LIBRARY_NAME = re.compile(r".*\.so(\.[\d.]+)?")


class Distribution(NamedTuple):
    name: str
    version: str
    site_directory: Path
    files: list[Path]
    """Relative to `site_directory`."""

    @property
    def libraries(self) -> list[Path]:
        return [path for path in self.files if _LIBRARY_NAME.fullmatch(path.name)]


def find_distributions(patterns: Sequence[str]) -> list[Distribution]:
    """Return the installed distributions whose normalized names match `patterns`, in the order of `patterns`."""
    installed: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        installed.setdefault(re.sub(r"[-_.]+", "-", distribution.name).lower(), distribution)
    matches = []
    for name in dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(sorted(installed), pattern)):
        site_directory = Path(installed[name].locate_file(""))
        files = [Path(path) for path in installed[name].files or () if ".." not in path.parts]
        existing_files = [path for path in files if (site_directory / path).is_file()]
        matches.append(Distribution(name, installed[name].version, site_directory, existing_files))
    return matches


def list_files(directory: Path) -> list[Path]:
    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]


def link_files(source: Path, destination: Path, relative_paths: Iterable[Path]) -> None:
    """Hard-link files of `source` into `destination`, replacing existing ones. Copy them across file systems."""
    for relative_path in relative_paths:
        target = destination / relative_path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            os.link((source / relative_path).resolve(), target)
        except OSError:
            shutil.copy2(source / relative_path, target)


class VirtualEnvironment:
    """Sees this interpreter's packages after its own.

    PYTHONPATH would not be enough, because CuPy looks for NVIDIA's libraries only in site-packages.
    """

    def __init__(self, root: Path) -> None:
        venv.create(root, symlinks=True)
        self.python = root / "bin/python"
        self.site_directory = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
        (self.site_directory / "parent.pth").write_text("".join(f"{path}\n" for path in sys.path[1:]))

    def install(self, directory: Path) -> None:
        """Add every file under `directory` to site-packages."""
        link_files(directory, self.site_directory, list_files(directory))
