"""Staging directories, in which outputs are built beside their destinations."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from multidiff.encoding import file_system
from multidiff.runtime import system
from multidiff.runtime.files.publishing import create_staging_directory

_LOCK_NAME = "lock"


@contextmanager
def open_staging_directory(parent: Path, label: Path) -> Iterator[Path]:
    """The directory has a locked file for as long as it is in use. Errors in it are reported under `label`."""
    with create_staging_directory(parent, label) as directory, (directory / _LOCK_NAME).open("xb", buffering=0) as lock:
        # Without lock support the file stays empty, and no other process removes the directory.
        with suppress(OSError):
            file_system.lock_file(lock.fileno())
            lock.write(b"\0")
        yield directory


def remove_if_abandoned(directory: Path) -> None:
    """Remove a staging directory whose process was killed."""
    with suppress(OSError):
        descriptor = system.open_descriptor(directory / _LOCK_NAME, os.O_RDWR | system.NO_FOLLOW)
        try:
            # The owner writes the file after locking it, so an empty one may be about to be locked.
            if not os.fstat(descriptor).st_size or not file_system.try_lock_file(descriptor):
                return
        finally:
            os.close(descriptor)
        shutil.rmtree(directory)


def create_subdirectory(parent: Path) -> Path:
    directory = tempfile.mkdtemp(dir=parent)
    system.inherit_access(directory)
    return Path(directory)
