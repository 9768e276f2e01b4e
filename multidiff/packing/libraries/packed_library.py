"""Opens a packed library that may have been copied away from its store, as the members of a wheel are."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from multidiff.runtime import packed, stores
from multidiff.runtime.archive import Archive
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.errors import Malformed, MultidiffError, escape_text
from multidiff.runtime.hosts.registry import parse_linked_file
from multidiff.runtime.parallel import Progress
from multidiff.runtime.reader import Reader
from multidiff.runtime.sources import ByteSource


def is_packed(path: Path) -> bool:
    """A store counts as a packed file."""
    with ByteSource(path) as file:
        return file.may_be_packed and packed.parse_packed_file(file.map_contents()) is not None


def is_signed(path: Path) -> bool:
    with ByteSource(path) as file:
        host = parse_linked_file(file.map_contents())
        return bool(host and host.is_signed)


def read_store_key(path: Path) -> str | None:
    """Return None unless `path` is a store."""
    with ByteSource(path) as file:
        return stores.find_store_key(file.map_contents()) if file.may_be_packed else None


def index_stores(paths: Iterable[Path]) -> dict[str, Path]:
    """Return the stores among `paths`, by key."""
    return {key: path for path in paths if (key := read_store_key(path))}


@contextmanager
def rename_in_errors(path: Path, name: str) -> Iterator[None]:
    """Make error messages say `name` instead of `path`, which may be a temporary file."""
    try:
        yield
    except MultidiffError as error:
        error.args = (str(error).replace(escape_text(path), escape_text(name)),)
        raise


class PackedLibrary:
    """A packed library or program. A member's store is taken from `stores_by_key`, or else searched for from `path`."""

    def __init__(self, path: Path, stores_by_key: dict[str, Path]) -> None:
        with ByteSource(path) as file:
            store_path = stores_by_key.get(stores.find_member_key(file.map_contents()) or "")
        self.path, self._store = path, str(store_path) if store_path else None
        with self.open_reader() as reader:
            catalog = Catalog(reader.index)
            self.original_size: int = reader.index.file_sizes[0]
            self.moved_containers = [catalog.get_container(index) for index in reader.index.get_rows("containers", 0)]
            self.first_container_index = reader.index.first_rows.get("containers", 0)
            """In the manifest, which a store shares among its members."""
            self.is_repacked = catalog.is_repacked(0)
            self.is_edited = _is_host_code_edited(reader)

    def open_reader(self) -> Reader:
        return Reader(self.path, cache_size=0, store=self._store)

    def open_archive(self) -> Archive:
        return Archive(self.path, store=self._store)

    def write_unpacked(
        self, output: Path, threads: int, progress: Progress | None = None, repack: bool = False
    ) -> None:
        """Write the original, or an equivalent library if `is_edited`, `is_repacked` or `repack` is set."""
        with self.open_archive() as archive:
            archive.extract_file(output, repack=repack or self.is_edited, threads=threads, progress=progress)


def _is_host_code_edited(reader: Reader) -> bool:
    try:
        deque(reader.read_host_parts(0), maxlen=0)
    except Malformed:
        return True
    return False
