"""The write-ahead journal that keeps a file list on disk consistent with its files.

The journal is a file beside the list. Its lock serializes updates of the list. It names the files that are about to be
replaced, added or removed, and is deleted after the list has been replaced. If a process dies in between, the next
one that takes the lock updates those rows from the files as they are then. Recovery needs no staged file.
"""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from multidiff.encoding import file_system
from multidiff.packages.metadata.file_lists import ListEdits
from multidiff.runtime import system
from multidiff.runtime.errors import OutputError, convert_os_errors
from multidiff.runtime.ranges import Range, read_at, write_at

_PREFIX, _SUFFIX = ".multidiff.", ".journal"


def get_journal_path(list_path: str) -> Path:
    return Path(list_path).with_name(_PREFIX + posixpath.basename(list_path) + _SUFFIX)


def is_journal_name(name: str) -> bool:
    return name.startswith(_PREFIX) and name.endswith(_SUFFIX)


class Journal:
    def __init__(self, list_path: str, descriptor: int) -> None:
        self.list_path, self._descriptor = list_path, descriptor

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_pending_edits(self) -> ListEdits:
        return _parse_journal(self.list_path, read_at(self._descriptor, Range(0, self.size)))

    def write_intent(self, edits: ListEdits) -> None:
        """Paths are relative to the list, so the journal stays valid if the environment is moved or copied."""

        def make_relative(paths: Iterable[str]) -> list[str]:
            return [posixpath.relpath(path, posixpath.dirname(self.list_path)) for path in paths]

        intent = {
            "changed": make_relative(edits.changed),
            "added": make_relative(edits.added.get(self.list_path, ())),
            "removed": make_relative(edits.removed),
        }
        with convert_os_errors(OutputError, self.list_path):
            write_at(self._descriptor, 0, json.dumps(intent).encode())
            os.fsync(self._descriptor)
            file_system.flush_to_disk(Path(self.list_path).parent)

    def clear_intent(self) -> None:
        os.ftruncate(self._descriptor, 0)


def read_pending_edits(list_path: str) -> ListEdits:
    """Return the edits of an interrupted run, without taking the lock."""
    try:
        return _parse_journal(list_path, get_journal_path(list_path).read_bytes())
    except FileNotFoundError:
        return ListEdits()


@contextmanager
def lock_journal(list_path: str) -> Iterator[Journal]:
    """Wait for the exclusive lock. An empty journal is deleted on exit."""
    path = get_journal_path(list_path)
    with convert_os_errors(OutputError, list_path):
        descriptor = _open_locked(path)
    journal = Journal(list_path, descriptor)
    try:
        yield journal
    finally:
        is_empty = not journal.size
        # Windows deletes only files that no process has open. Elsewhere, only the lock's holder may delete it.
        if is_empty and not system.IS_WINDOWS:
            path.unlink(missing_ok=True)
        os.close(descriptor)
        if is_empty and system.IS_WINDOWS:
            with suppress(OSError):
                path.unlink()


def _open_locked(path: Path) -> int:
    while True:
        descriptor = system.open_descriptor(path, os.O_RDWR | os.O_CREAT | system.NO_FOLLOW)
        try:
            file_system.lock_file(descriptor)
            # The previous holder may have deleted the file.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _parse_journal(list_path: str, contents: bytes) -> ListEdits:
    """Return the part of the journal's intent that has taken effect."""
    try:
        intent = json.loads(contents)
        changed, added, removed = (
            [posixpath.normpath(posixpath.join(posixpath.dirname(list_path), name)) for name in intent[operation]]
            for operation in ("changed", "added", "removed")
        )
    except (ValueError, TypeError, LookupError):
        # An incomplete journal means that no file was renamed.
        return ListEdits()
    return ListEdits(
        {path: Path(path) for path in changed if os.path.isfile(path)},
        {list_path: {path: Path(path) for path in added if os.path.isfile(path)}},
        {path for path in removed if not os.path.lexists(path)},
    )
