"""The files in an sdist's backend directory, and the manifest that lists its wheels."""

import json
from collections.abc import Sequence
from typing import NamedTuple

BACKEND_DIRECTORY = "_multidiff"
GZIP_NAME = "multidiff-sdist.tar"
"""The name in the gzip header, by which an sdist of this kind is recognised."""
MANIFEST_NAME, ARCHIVE_NAME = "manifest.json", "wheels.mdiff"
CORE_NAMES = {
    "x86_64": "libmultidiff-x86_64.so",
    "aarch64": "libmultidiff-aarch64.so",
    "win_amd64": "libmultidiff-win_amd64.dll",
}
"""The native core for each machine on which the backend runs."""


class ManifestEntry(NamedTuple):
    name: str
    """The wheel's file name, which is also its name in the archive."""
    installed_size: int
    dist_info: str
    metadata_files: dict[str, str]
    """The files of `dist_info` that resolvers read, decoded as UTF-8 with surrogate escapes."""


def format_manifest(entries: Sequence[ManifestEntry]) -> bytes:
    return json.dumps({"wheels": [entry._asdict() for entry in entries]}, indent=1).encode()


def parse_manifest(data: bytes) -> list[ManifestEntry]:
    """Raises ValueError."""
    try:
        return [ManifestEntry(**fields) for fields in json.loads(data)["wheels"]]
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"a field is missing or invalid: {error}") from error
