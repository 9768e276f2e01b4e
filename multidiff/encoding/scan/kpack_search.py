"""Finds the kpack files that hold the device code of a library that ROCm has split."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator


def find_kpack_files(library_name: str, search_paths: Iterable[str], kpack_names: Collection[str]) -> Iterator[str]:
    """Yield the `kpack_names` that match one of the library's `search_paths`, for any GPU."""
    for path in search_paths:
        pattern = re.escape(posixpath.normpath(posixpath.join(posixpath.dirname(library_name), path)))
        yield from filter(re.compile(pattern.replace("@GFXARCH@", "[^/]+")).fullmatch, kpack_names)
