"""Publishes staged files by renaming them, and updates the file lists on disk under their locks."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from multidiff.encoding.file_system import copy_owner, flush_to_disk
from multidiff.packages.metadata.file_lists import FileLists, ListEdits, sort_inner_first
from multidiff.packages.metadata.journal import Journal, get_journal_path, lock_journal
from multidiff.packages.staging import open_staging_directory
from multidiff.runtime.errors import InputError, MultidiffError, OutputError, convert_os_errors, escape_text
from multidiff.runtime.files.publishing import check_path_available, publish_file


class Publication:
    """Files are staged beside their destinations until `publish_file`, so an earlier failure changes nothing."""

    def __init__(self, force: bool) -> None:
        """With `force`, existing files are replaced."""
        self._force, self._cleanup = force, ExitStack()
        self._staging_directories: dict[Path, Path] = {}
        self._directory_modes: dict[Path, int] = {}
        self._staged: dict[Path, Path] = {}
        """Keyed by destination, in the order of publication."""
        self._moved: dict[Path, Path] = {}
        """The staged path of each contents file, for its hard links."""
        self._expected_statuses: dict[Path, os.stat_result] = {}
        self._removals: list[Path] = []
        self._list_edits = ListEdits()
        self._list_paths: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> bool | None:
        return self._cleanup.__exit__(*exception)  # type: ignore[arg-type]

    def get_staging_directory(self, path: Path, label: Path) -> Path:
        """Return a private directory in the nearest existing ancestor of `path`. Errors in it name `label`."""
        known = self._staging_directories
        parent = next(parent for parent in path.absolute().parents if parent in known or parent.exists())
        if parent not in known:
            known[parent] = self._cleanup.enter_context(open_staging_directory(parent, label))
        return known[parent]

    def reserve_path(self, path: Path) -> Path:
        """Return the staged path at which the caller creates the file for `path`."""
        return self._staged.setdefault(path, self.get_staging_directory(path, path) / f"output{len(self._staged)}")

    def stage_directory(self, path: Path, mode: int) -> None:
        """An existing directory keeps its mode and its other files."""
        self._directory_modes[path] = mode

    def stage_file(self, path: Path, contents: Path) -> Path:
        """Move `contents` to its staged path, and return that. Staging it again makes a hard link."""
        staged = self.reserve_path(path)
        with convert_os_errors(OutputError, path):
            if contents in self._moved:
                staged.hardlink_to(self._moved[contents])
            else:
                self._moved[contents] = Path(shutil.move(contents, staged))
                flush_to_disk(staged)
        return staged

    def stage_new_file(self, path: Path, contents: Path) -> Path:
        check_path_available(path, self._force)
        return self.stage_file(path, contents)

    def stage_replacement(self, path: Path, contents: Path, expected_status: os.stat_result) -> Path:
        """The new file gets the old one's owner, mode and extended attributes, but a new modification time.

        `publish_file` fails unless the file at `path` still has `expected_status`.
        """
        self._expected_statuses[path] = expected_status
        self._check_unchanged(path)
        with convert_os_errors(OutputError, path):
            staged = self.stage_file(path, contents)
            with suppress(OSError):
                copy_owner(expected_status, staged)
            shutil.copystat(path, staged)
            os.utime(staged)
            inherit_mode(staged, expected_status)
        return staged

    def stage_removal(self, path: Path) -> None:
        """A directory is removed only if it is empty."""
        self._removals.append(path)

    def stage_list_edits(self, file_lists: FileLists, edits: ListEdits) -> None:
        """The lists are read again at publication, so concurrent edits of other rows are preserved."""
        self._list_paths.update(file_lists.find_affected_lists(edits))
        self._list_edits.merge(edits)

    def publish(self) -> None:
        with _lock_lists(self._list_paths) as journals:
            self.commit(journals)

    def commit(self, journals: Sequence[Journal]) -> None:
        """Publish while the caller holds the locks of `journals`, which include every affected list."""
        for path in self._expected_statuses:
            self._check_unchanged(path)
        list_paths = self._stage_lists()
        for journal in journals:
            journal.write_intent(self._list_edits)
        self._rename_files([path for path in self._staged if path not in list_paths])
        for path in self._removals:
            _remove_path(path)
        self._rename_files(list_paths)
        if journals:
            # The renames have to be durable before the journals are cleared.
            for directory in {path.parent for path in self._staged}:
                flush_to_disk(directory)
        for journal in journals:
            journal.clear_intent()

    def _stage_lists(self) -> list[Path]:
        if not self._list_paths:
            return []
        first_path = Path(min(self._list_paths))
        scratch_directory = self.get_staging_directory(first_path, first_path)
        outputs = FileLists.from_paths(self._list_paths).write_updated_lists(self._list_edits, scratch_directory)
        for path, contents in outputs.items():
            self._list_edits.changed[path] = self.stage_replacement(Path(path), contents, os.stat(path))
        return list(map(Path, outputs))

    def _rename_files(self, paths: Iterable[Path]) -> None:
        new_directories = [path for path in self._directory_modes if not path.is_dir()]
        for directory in new_directories:
            with convert_os_errors(OutputError, directory):
                directory.mkdir(stat.S_IRWXU, parents=True)
        for path in paths:
            with convert_os_errors(OutputError, path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
            if path in self._expected_statuses:
                self._check_unchanged(path, compare_ctime=False)
            publish_file(self._staged[path], path, self._force)
        for directory in reversed(new_directories):
            directory.chmod(self._directory_modes[directory])

    def _check_unchanged(self, path: Path, compare_ctime: bool = True) -> None:
        """Replacing one hard link changes the ctime of the others, so it is compared only before the first rename."""
        fields = ["st_dev", "st_ino", "st_size", "st_mtime_ns", *(["st_ctime_ns"] if compare_ctime else [])]
        with convert_os_errors(InputError, path):
            status, expected = path.stat(), self._expected_statuses[path]
        if any(getattr(status, name) != getattr(expected, name) for name in fields):
            raise InputError(f"{escape_text(path)}: changed while it was being rewritten, so it was not replaced")


def inherit_mode(path: Path, original: os.stat_result) -> None:
    """The setuid and setgid bits are dropped if the owner differs, since they would grant the new owner's rights."""
    status = path.stat()
    has_same_owner = (status.st_uid, status.st_gid) == (original.st_uid, original.st_gid)
    path.chmod(stat.S_IMODE(original.st_mode) & ~(0 if has_same_owner else stat.S_ISUID | stat.S_ISGID))


def recover_lists(list_paths: Iterable[str]) -> None:
    """Complete the updates that an interrupted run left in the lists' journals."""
    with _lock_lists(path for path in list_paths if get_journal_path(path).exists()):
        pass


def remove_listed_files(
    candidates: Iterable[Path], file_lists: FileLists, select_paths: Callable[[], Iterable[Path]]
) -> None:
    """Remove files and their rows. `select_paths` chooses among `candidates` while their lists are locked."""
    list_paths = file_lists.find_affected_lists(ListEdits(removed={path.as_posix() for path in candidates}))
    with _lock_lists(list_paths) as journals, Publication(force=True) as publication:
        paths = list(select_paths())
        for path in paths:
            publication.stage_removal(path)
        publication.stage_list_edits(file_lists, ListEdits(removed={path.as_posix() for path in paths}))
        publication.commit(journals)


@contextmanager
def _lock_lists(list_paths: Iterable[str]) -> Iterator[list[Journal]]:
    """Every process locks in the same order, which prevents deadlock. Journals are replayed on entry and on failure."""
    with ExitStack() as locks:
        journals = [locks.enter_context(lock_journal(path)) for path in sort_inner_first(list_paths)]
        _replay_journals(journals)
        try:
            yield journals
        except BaseException:
            # If this fails too, the journals remain for the next run.
            with suppress(OSError, MultidiffError):
                _replay_journals(journals)
            raise


def _replay_journals(journals: Iterable[Journal]) -> None:
    for journal in (journal for journal in journals if journal.size):
        path, edits = Path(journal.list_path), journal.read_pending_edits()
        with Publication(force=True) as publication:
            scratch_directory = publication.get_staging_directory(path, path)
            outputs = FileLists.from_paths([journal.list_path]).write_updated_lists(edits, scratch_directory)
            for contents in outputs.values():
                publication.stage_replacement(path, contents, path.stat())
            publication.publish()
        journal.clear_intent()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError):
            path.rmdir()
    else:
        with convert_os_errors(OutputError, path):
            path.unlink(missing_ok=True)
