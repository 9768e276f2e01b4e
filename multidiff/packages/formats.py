"""The registry of package formats."""

import re
from pathlib import Path

from multidiff.encoding.scan import nested_archives
from multidiff.packages.conda import CondaPackage
from multidiff.packages.decompression import MAX_FIRST_BLOCK_SIZE, detect_compression
from multidiff.packages.directory import Directory
from multidiff.packages.image.package import ImagePackage, is_image
from multidiff.packages.interface import (
    DEFAULT_OPEN_CONTEXT,
    HEADER_SIZE,
    InvalidPackageError,
    OpenContext,
    Package,
    PackageFile,
)
from multidiff.packages.sdist import Sdist
from multidiff.packages.tar_package import TarPackage
from multidiff.packages.wheel import Wheel
from multidiff.packages.zip_package import ZipPackage
from multidiff.runtime.errors import InputError, convert_os_errors

_ARCHIVE_FORMATS: tuple[type[Package], ...] = (Sdist, Wheel, CondaPackage, ZipPackage, TarPackage)
"""The first match wins."""
_CONTENT_ADDRESS = re.compile(r"(?:^|/)[0-9a-f]{64}(?:/layer)?\.tar[^/]*$")
"""The name of an image layer, which a change would invalidate."""


def detect_archive_format(name: str, header: bytes) -> type[Package] | None:
    """Return the format of the regular file `name`, which starts with `header`."""
    return next((candidate for candidate in _ARCHIVE_FORMATS if candidate.has_format(name, header)), None)


def detect_format(path: Path) -> type[Package] | None:
    with convert_os_errors(InputError, path):
        if path.is_dir():
            return Directory
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            header = stream.read(HEADER_SIZE)
            if detect_compression(header).is_compressed:
                header += stream.read(MAX_FIRST_BLOCK_SIZE)
        return detect_archive_format(path.name, header)


def detect_nested_format(parent: Package, file: PackageFile, header: bytes) -> type[Package] | None:
    """Return the format of `file`, which starts with `header`, if it is to be opened as a part of `parent`.

    Its name must match too, since many other formats are zip or tar files with rules of their own. In an archive only
    formats without nested packages are opened, which bounds the depth.
    """
    name = file.relative_path.lower()
    if not parent.has_nested_packages or not any(name.endswith(candidate.suffixes) for candidate in _ARCHIVE_FORMATS):
        return None
    package_format = detect_archive_format(name, header)
    if not package_format or not name.endswith(package_format.suffixes) or _CONTENT_ADDRESS.search(name):
        return None
    if not package_format.has_nested_packages:
        return package_format
    return package_format if not parent.is_archive and nested_archives.detect_archive_kind(memoryview(header)) else None


def check_budget(parent: Package, file: PackageFile, error: InvalidPackageError) -> None:
    """Raise `error`, which occurred in the nested package `file`, for `parent` if it exhausted their common budget."""
    if parent.context.budget and parent.context.budget.is_exceeded:
        raise InvalidPackageError(parent.path, parent.format_name, f"{file.relative_path}: {error.cause}") from error


def wrap_package(outer: Package) -> Package:
    """Return the package that the files of `outer` make up, if they have a format of their own, or else `outer`."""
    return ImagePackage(outer) if is_image(outer) else outer


def open_package(
    path: Path, context: OpenContext = DEFAULT_OPEN_CONTEXT, package_format: type[Package] | None = None
) -> Package:
    """Without `package_format` it is detected. A file that has none opens as a `Directory` with only that file."""
    return wrap_package((package_format or detect_format(path) or Directory)(path, context))
