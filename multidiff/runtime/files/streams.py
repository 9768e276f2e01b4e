"""Outputs that are written in place instead of replaced: pipes, devices and files that are already open."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .. import system
from ..errors import OutputError, convert_os_errors, escape_text
from ..limits import MAX_SYMLINK_HOPS
from ..options import format_option
from ..ranges import CHUNK_SIZE, split_at_holes


def is_stream(path: Path) -> bool:
    """Return whether `path` resolves to a pipe, a device, a socket or a process's file descriptor."""
    try:
        file_type = stat.S_IFMT(path.stat().st_mode)
    except OSError:
        file_type = None
    return file_type != stat.S_IFDIR and (
        file_type not in (None, stat.S_IFREG) or _find_descriptor_link(path) is not None
    )


def _find_descriptor_link(path: Path) -> Path | None:
    """Return the `/proc/PID/fd/N` link that `path` resolves through, as `/dev/stdout` does, or None."""
    for _ in range(MAX_SYMLINK_HOPS):
        path = Path(os.path.realpath(path.parent), path.name)
        if path.is_relative_to("/proc") and path.parent.name == "fd" and path.name.isdecimal():
            return path
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    return None


@contextmanager
def open_stream(path: Path, force: bool) -> Iterator[BinaryIO]:
    with convert_os_errors(OutputError, path):
        if path.is_block_device() and not force:
            raise OutputError(
                f"{escape_text(path)}: is a block device; use {format_option('force', True)} to overwrite it"
            )
        link = _find_descriptor_link(path)
        if link and link.is_relative_to(os.path.realpath("/proc/self")):
            # A reopened file would not share its offset with the process that writes to it next.
            descriptor = os.dup(int(link.name))
        else:
            descriptor = system.open_descriptor(path, os.O_WRONLY | (os.O_APPEND if link else 0))
        with open(descriptor, "wb") as stream:
            if stream.isatty() and not force:
                option = format_option("force", True)
                raise OutputError(f"{escape_text(path)}: is a terminal; use {option} to write binary data to it")
            yield stream


def copy_to_stream(source: BinaryIO, stream: BinaryIO) -> None:
    can_create_holes = _is_at_end_of_file(stream)
    while chunk := source.read(CHUNK_SIZE):
        if not can_create_holes:
            stream.write(chunk)
            continue
        start = stream.tell()
        for position, part in [*split_at_holes(chunk, start), (start + len(chunk), memoryview(b""))]:
            # A seek has no effect on writes to a file opened with O_APPEND, so the file is extended too.
            stream.truncate(position)
            stream.seek(position)
            stream.write(part)


def _is_at_end_of_file(stream: BinaryIO) -> bool:
    if not isinstance(stream, io.BufferedWriter) or not isinstance(stream.raw, io.FileIO):
        return False
    stream.flush()
    status = os.fstat(stream.fileno())
    return stat.S_ISREG(status.st_mode) and stream.tell() == status.st_size
