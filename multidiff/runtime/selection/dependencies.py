"""Resolves the stored files that a file depends on at load time."""

from collections.abc import Callable, Iterable, Iterator

from ..catalog import Catalog, MemberId
from ..errors import DamagedArchiveError, Malformed
from ..formats import dynamic
from ..lazy import lazy
from ..library_search import LibrarySearch
from ..ranges import Range
from ..schema import FileType
from ..targets.names import GPU_PLATFORMS, parse_target
from .lookup import MemberLookup


class DependencyResolver:
    """Reads dependencies from the index, or from the files themselves in format 1, whose index lacks them."""

    def __init__(self, catalog: Catalog, lookup: MemberLookup, read_blob: Callable[[int], bytes]) -> None:
        self._catalog, self._index, self._lookup, self._read_blob = catalog, catalog.index, lookup, read_blob
        self._dependency_cache: dict[int, list[int]] = {}

    def has_possible_dependency(self, files: Iterable[int]) -> bool:
        """Return False if all `files` are GPU code. No file can depend on those, so no other needs to be read."""
        targets = {self._catalog.get_target(MemberId(file)) for file in files}
        return any(target is None or parse_target(target).platform not in GPU_PLATFORMS for target in targets)

    def find_transitive_dependencies(self, files: set[int]) -> set[int]:
        visited, pending = set(files), list(files)
        while pending:
            dependencies = set(self._find_direct_dependencies(pending.pop())) - visited
            visited |= dependencies
            pending += dependencies
        return visited

    def _find_direct_dependencies(self, file: int) -> Iterable[int]:
        index = self._index
        if index.files.type[file] == FileType.LINK:
            return self._lookup.get_link_chain(file)
        if index.files.examined[file]:
            return (index.needs.needed[row] for row in index.get_rows("needs", file))
        if file not in self._dependency_cache:
            self._dependency_cache[file] = list(self._read_dependencies(file))
        return self._dependency_cache[file]

    def _read_dependencies(self, file: int) -> Iterator[int]:
        catalog, name = self._catalog, self._catalog.file_names[file]
        may_be_loaded = self._index.files.mode[file] & 0o111 or ".so" in name
        if not may_be_loaded or catalog.get_file_type(file) != FileType.REGULAR:
            return
        try:
            blob = self._read_blob(catalog.get_blob(MemberId(file)))
        except (Malformed, DamagedArchiveError):
            return  # Extraction reports the error, after writing the other files.
        linkage = dynamic.read_linkage(self._create_blob_reader(file, blob))
        yield from (
            catalog.file_indexes[dependencies] for dependencies in self._libraries.find_dependencies(name, linkage)
        )

    @lazy
    def _libraries(self) -> LibrarySearch:
        return LibrarySearch(self._catalog.file_names, self._catalog.links)

    def _create_blob_reader(self, file: int, blob: bytes) -> Callable[[Range], bytes]:
        """Return a function that reads `blob` by offsets in `file`. The blob omits the containers, so offsets shift."""
        container_ranges = [
            self._catalog.get_container(row).byte_range for row in self._index.get_rows("containers", file)
        ]

        def read(byte_range: Range) -> bytes:
            start = byte_range.start - sum(extent.size for extent in container_ranges if extent.end <= byte_range.start)
            return blob[start : start + byte_range.size]

        return read
