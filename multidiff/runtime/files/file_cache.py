"""Builds the entries of the cache's `files/` directory, using the core's locks, validation stamps and accounting.

An entry is a directory. It holds the files under `contents`, which appears by one rename, and a validation stamp with
their SHA-256.
"""

import hashlib
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import kernels, system
from ..errors import OutputError, convert_os_errors, escape_text
from ..ranges import CHUNK_SIZE
from . import eviction, leases, unexpected_files
from .publishing import STAGING_PREFIX, create_staging_directory
from .user_cache import (
    FILES_DIRECTORY,
    PRIVATE_DIRECTORY_MODE,
    encode_path,
    get_cache_directory,
    get_size_limit,
    is_private,
)

_GROUP_AND_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def get_or_build_entry(identity: bytes, names: Sequence[str], build: Callable[[Path], object]) -> Path:
    """Return the verified directory for `identity`. `build(directory)` writes `names` if any is missing or modified."""
    limit, entry = get_size_limit(), get_cache_directory() / FILES_DIRECTORY / hashlib.sha256(identity).hexdigest()[:32]
    contents, stamp = entry / "contents", entry / "receipt"
    with convert_os_errors(OutputError, entry):
        leases.acquire_lease(entry)
        if _is_intact(contents, stamp, names):
            return contents
        unexpected_files.remove_unexpected_file(entry, stat.S_ISDIR)
        entry.mkdir(PRIVATE_DIRECTORY_MODE, exist_ok=True)
        with leases.hold_build_lock(entry):
            if not _is_intact(contents, stamp, names):
                _rebuild_entry(contents, stamp, names, build)
        eviction.account_for_entry(entry.parent, limit, sum((contents / name).lstat().st_size for name in names))
    return contents


def _rebuild_entry(contents: Path, stamp: Path, names: Sequence[str], build: Callable[[Path], object]) -> None:
    entry = contents.parent
    system.take_ownership(entry)
    entry.chmod(PRIVATE_DIRECTORY_MODE)
    for stale_path in [stamp, contents, *entry.glob(f"{STAGING_PREFIX}*")]:
        unexpected_files.remove_path(stale_path)
    with create_staging_directory(entry, entry) as staging:
        staged = staging / contents.name
        staged.mkdir(PRIVATE_DIRECTORY_MODE)
        build(staged)
        for path in (staged / name for name in names):
            if not path.is_symlink():
                path.chmod((path.stat().st_mode & ~_GROUP_AND_OTHERS_WRITE) | stat.S_IRUSR)
        if not kernels.write_entry_stamp(encode_path(stamp), _compute_digest(staged, names)):
            raise OutputError(f"{escape_text(stamp)}: cannot write the cache entry's validation stamp")
        system.replace(staged, contents)


def _is_intact(contents: Path, stamp: Path, names: Sequence[str]) -> bool:
    directories = {contents / os.path.dirname(name) for name in names}
    try:
        files = [path for name in names if not (path := contents / name).is_symlink()]
        is_trusted = all(map(is_private, (contents.parent, contents, *directories, *files)))
        return is_trusted and kernels.check_entry_stamp(encode_path(stamp), _compute_digest(contents, names))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return False


def _compute_digest(contents: Path, names: Sequence[str]) -> bytes:
    """Hash only `names`, because other files may appear: Python adds `__pycache__` to a package that it imports."""
    digest = hashlib.sha256()
    for path in (contents / name for name in names):
        status = path.lstat()
        digest.update(b"%d\0" % stat.S_IFMT(status.st_mode))
        if stat.S_ISLNK(status.st_mode):
            digest.update(os.fsencode(os.readlink(path)) + b"\0")
        elif stat.S_ISREG(status.st_mode):
            digest.update(b"%d\0" % status.st_size)
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_SIZE):
                    digest.update(chunk)
    return digest.digest()
