"""Reads the metadata of the input wheels, and checks that they form one release."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from packaging.tags import Tag
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from multidiff.encoding.file_system import expand_wildcards
from multidiff.encoding.scan.inputs import InputFile, PathName, list_inputs, parse_input_path
from multidiff.packages.interface import InvalidPackageError, PackageFile
from multidiff.packages.wheel import Wheel
from multidiff.runtime.errors import InputError, Malformed, escape_text, require
from multidiff.runtime.limits import MIB
from multidiff.runtime.schema import FileType
from multidiff.runtime.sdist.manifest import ManifestEntry
from multidiff.runtime.wheels.stored_wheel import WHEEL_SUFFIX

_MAX_METADATA_SIZE = 32 * MIB
_RESOLVER_FILES = ("METADATA", "WHEEL", "entry_points.txt")


@dataclass(frozen=True)
class ReleaseWheel:
    file: InputFile
    project: str
    """Normalised, as `version` is."""
    version: Version
    tags: frozenset[Tag]
    entry: ManifestEntry
    metadata: Message
    license_files: Mapping[str, bytes]
    """Keyed by the values of `License-File`. Files that the wheel lacks are omitted."""


def read_release(sources: PathName | Iterable[PathName]) -> list[ReleaseWheel]:
    """Return the wheels, sorted by name. A directory stands for the wheels directly in it."""
    paths: dict[str, Path] = {}
    for path in _expand_sources(sources):
        if (other := paths.setdefault(path.name, path)).resolve() != path.resolve():
            raise InputError(f"{escape_text(other)} and {escape_text(path)}: two wheels have the same name")
    wheels = [_read_wheel(paths[name]) for name in sorted(paths)]
    for wheel in wheels:
        if (wheel.project, wheel.version) != (wheels[0].project, wheels[0].version):
            first, second = (f"{escape_text(w.file.path)} is {w.project} {w.version}" for w in (wheels[0], wheel))
            raise InputError(f"an sdist holds one version of one project, but {first} and {second}")
    return wheels


def _expand_sources(sources: PathName | Iterable[PathName]) -> Sequence[Path]:
    names, paths = [sources] if isinstance(sources, str | os.PathLike) else sources, []
    for path in (parse_input_path(match) for name in names for match in expand_wildcards(os.fspath(name))):
        matches = sorted(path.glob(f"*{WHEEL_SUFFIX}")) if os.path.isdir(path) else [path]
        if not matches:
            raise InputError(f"{escape_text(path)}: is a directory without wheels")
        paths += matches
    if not paths:
        raise InputError("there are no inputs")
    return paths


def _read_wheel(path: Path) -> ReleaseWheel:
    file = list_inputs(path)[0]
    try:
        project, version, _, tags = parse_wheel_filename(path.name)
    except (InvalidWheelFilename, InvalidVersion) as error:
        raise InputError(f"{escape_text(path)}: is not named like a wheel: {escape_text(str(error))}") from error
    with Wheel(path) as package:
        package.check_rewritable()
        try:
            entry, metadata, license_files = _read_dist_info(package)
            declared = canonicalize_name(metadata.get("Name", "")), Version(metadata.get("Version", ""))
            require(declared == (project, version), "its METADATA is for {} {}, unlike its name".format(*declared))
        except (Malformed, InvalidVersion) as cause:
            raise InvalidPackageError(path, package.format_name, str(cause)) from cause
    return ReleaseWheel(file, project, version, tags, entry, metadata, license_files)


def _read_dist_info(package: Wheel) -> tuple[ManifestEntry, Message, dict[str, bytes]]:
    files = {file.relative_path: file for file in package.files if file.type == FileType.REGULAR}
    directories = [posixpath.dirname(name) for name in files if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
    require(len(directories) == 1, f"it has {len(directories)} .dist-info/METADATA files, expected 1")
    dist_info = directories[0]
    require(f"{dist_info}/WHEEL" in files, f"it has no {dist_info}/WHEEL")
    texts = {
        name: _read_file(package, file).decode(errors="surrogateescape")
        for name in _RESOLVER_FILES
        if (file := files.get(f"{dist_info}/{name}"))
    }
    # Wheels that are built on Windows may have other line endings.
    metadata = HeaderParser().parsestr(texts["METADATA"].replace("\r\n", "\n"))
    license_files = {}
    for name in (value for field, value in metadata.raw_items() if field.lower() == "license-file"):
        # Before metadata version 2.4, backends put these files directly into the directory.
        locations = (f"{dist_info}/{location}" for location in (f"licenses/{name}", name, posixpath.basename(name)))
        if file := next(filter(None, map(files.get, locations)), None):
            license_files[name] = _read_file(package, file)
    installed_size = sum(file.size for file in files.values())
    return ManifestEntry(package.path.name, installed_size, dist_info, texts), metadata, license_files


def _read_file(package: Wheel, file: PackageFile) -> bytes:
    require(
        file.size <= _MAX_METADATA_SIZE,
        f"{file.relative_path} has {file.size} bytes, which exceeds the limit of {_MAX_METADATA_SIZE}",
    )
    with package.open_file(file) as stream:
        return stream.read(file.size)
