"""Locates the user's cache. Its contents are executed, so no other user may be able to modify them.

The checks are in `core/cache`, because packed libraries apply them too.
"""

import os
import warnings
from pathlib import Path

from .. import kernels, system
from ..errors import InputError, OutputError, escape_text
from ..limits import MAX_PATH_LENGTH
from ..units import parse_size
from .publishing import get_temporary_directory

CACHE_VARIABLE = "MULTIDIFF_CACHE_DIR"
SIZE_VARIABLE = "MULTIDIFF_CACHE_SIZE"
DEFAULT_SIZE_LIMIT = 4_000_000_000
FILES_DIRECTORY = "files"
"""The subdirectory for the files that `Archive.path` rebuilds."""
CODE_DIRECTORY = "code"
"""The subdirectory for the code that packed libraries rebuild."""
PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE, SHARED, UNAVAILABLE = range(3)
"""The states that the core reports for a cache directory."""


class _UntrustedCacheError(OutputError):
    """Another user could modify the cache."""


def encode_path(path: str | Path) -> bytes:
    """Return `path` as the core takes it: as bytes with a terminating NUL."""
    return os.fsencode(path) + b"\0"


def get_size_limit() -> int:
    """Return the bytes that each of the cache's two subdirectories may hold."""
    text = os.environ.get(SIZE_VARIABLE)
    limit = parse_size(text) if text else DEFAULT_SIZE_LIMIT
    if limit is None:
        raise InputError(f"{SIZE_VARIABLE}={escape_text(text or '')}: is not a size, such as 500MB or 8GiB")
    return limit


def get_cache_directory(always_warn: bool = False) -> Path:
    """Return a cache root that only this user can write, or raise OutputError.

    An untrusted root is replaced by one in the temporary directory. That causes a warning if MULTIDIFF_CACHE_DIR
    named the root, or with `always_warn`.
    """
    try:
        return prepare_default_directory(FILES_DIRECTORY).parent
    except _UntrustedCacheError as cause:
        if always_warn or _get_root()[1]:
            message = f"{cause}. Until then, packed libraries use no cache, and files go to the temporary directory"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    except OutputError:
        if _get_root()[1]:
            raise
    fallback = get_temporary_directory().resolve() / f"multidiff-{system.get_user_id()}"
    if fallback.is_symlink():
        raise _UntrustedCacheError(f"{escape_text(fallback)}: is not private (it is a symbolic link); remove it")
    return _prepare_subdirectory(fallback, FILES_DIRECTORY).parent


def prepare_default_directory(name: str) -> Path:
    """Prepare subdirectory `name` of the root that the environment selects, the only root that packed libraries use."""
    root = _get_root()[0]
    if not root:
        raise OutputError(f"there is no home directory for the cache; set {CACHE_VARIABLE}")
    return _prepare_subdirectory(root, name)


def is_private(path: Path) -> bool:
    """Return whether this user owns `path` and no other user can write it."""
    return kernels.is_private_path(encode_path(path))


def _get_root() -> tuple[str, bool]:
    """Return the cache root that the environment selects, and whether MULTIDIFF_CACHE_DIR names it."""
    buffer = bytearray(MAX_PATH_LENGTH)
    size, is_configured = kernels.get_cache_root(buffer)
    return os.fsdecode(bytes(buffer[:size])), is_configured


def _prepare_subdirectory(root: str | Path, name: str) -> Path:
    buffer = bytearray(MAX_PATH_LENGTH)
    state, size = kernels.prepare_cache_directory(encode_path(root), encode_path(name), buffer)
    directory = Path(os.fsdecode(bytes(buffer[:size])))
    if state == SHARED:
        size = kernels.describe_untrusted_directory(encode_path(directory), buffer)
        raise _UntrustedCacheError(f"{escape_text(directory)}: {buffer[:size].decode()}")
    if state == UNAVAILABLE:
        cause = "is not a directory" if size and os.path.lexists(directory) else "cannot be created"
        raise OutputError(f"{escape_text(root)}: cannot hold the cache, because {escape_text(directory)} {cause}")
    if not os.access(directory, os.W_OK | os.X_OK):
        fix = f"make it writable, or point {CACHE_VARIABLE} at another directory"
        raise OutputError(f"{escape_text(directory)}: the cache is not writable; {fix}")
    return directory
