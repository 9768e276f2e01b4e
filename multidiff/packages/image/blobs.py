"""Reads and replaces the blobs and JSON documents in the directory or tar archive that stores an image."""

import hashlib
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from multidiff.packages.interface import AddedFile, Changes, Package, PackageFile
from multidiff.packages.metadata.file_list import hash_file
from multidiff.packages.metadata.file_lists import InstalledDistribution
from multidiff.runtime.errors import Malformed, require
from multidiff.runtime.limits import MIB
from multidiff.runtime.links import resolve_links
from multidiff.runtime.schema import FileType

Field = TypeVar("Field")
Document = dict[str, Any]

MAX_DOCUMENT_SIZE = 16 * MIB
BLOB_DIRECTORY = "blobs/"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_DIGEST_IN_NAME = re.compile(r"[0-9a-f]{64}")
_LEGACY_LAYER_NAME = "layer.tar"
_JSON_TYPE_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}


class ImageBlob(NamedTuple):
    path: str
    """Relative to the root of the layout or archive."""
    digest: str
    size: int


def get_field(document: object, key: str, field_type: type[Field], default: Field | None = None) -> Field:
    """Return `document[key]`. If it is absent or null, return `default`, which makes it optional."""
    if not isinstance(document, dict):
        raise Malformed(f"expected an object with the field {key}")
    value = default if document.get(key) is None else document[key]
    if not isinstance(value, field_type):
        raise Malformed(f"the field {key} is not {_JSON_TYPE_NAMES[field_type]}")
    return value


def get_strings(document: object, key: str) -> list[str]:
    values = get_field(document, key, list, [])
    require(all(isinstance(value, str) for value in values), f"the field {key} is not an array of strings")
    return values


def _split_digest(digest: str) -> tuple[str, str]:
    """Return the algorithm and the hexadecimal value."""
    require(_DIGEST.fullmatch(digest), f"{digest[:140]} is not a sha256 or sha512 digest")
    algorithm, _, value = digest.partition(":")
    return algorithm, value


def get_blob_path(digest: str) -> str:
    return BLOB_DIRECTORY + "/".join(_split_digest(digest))


@contextmanager
def prefix_errors(path: str) -> Iterator[None]:
    """Add `path` to the message of a Malformed exception."""
    try:
        yield
    except Malformed as cause:
        raise Malformed(f"{path}: {cause}") from cause


class BlobReader:
    """Looks up the regular files of `outer`. Symbolic links are followed only within it."""

    def __init__(self, outer: Package) -> None:
        self.outer = outer
        self.files = {file.relative_path: file for file in outer.files}
        self._links = {path: file.link_target for path, file in self.files.items() if file.link_target}
        self.links_by_target: dict[str | None, list[str]] = defaultdict(list)
        for link in self._links:
            self.links_by_target[self.find_path(link)].append(link)

    def find_path(self, path: str) -> str | None:
        """Return the normalized path of the regular file that `path` leads to."""
        chain = resolve_links(path, self._links)
        file = self.files.get(chain[-1]) if chain else None
        return chain[-1] if file and file.type == FileType.REGULAR else None

    def resolve_path(self, path: str) -> str:
        """Like `find_path`, but raise Malformed if there is no such file."""
        if not (resolved_path := self.find_path(path)):
            raise Malformed(f"{path} is missing, or is a link that leads out of the image")
        return resolved_path

    def get_file(self, path: str) -> PackageFile:
        return self.files[self.resolve_path(path)]

    def read_bytes(self, path: str) -> bytes:
        file = self.get_file(path)
        require(file.size <= MAX_DOCUMENT_SIZE, f"{path} has {file.size} bytes; the limit is {MAX_DOCUMENT_SIZE}")
        with self.outer.open_file(file) as stream:
            data = stream.read(file.size)
        if digest := parse_blob_path(path):
            check_digest(path, digest, [data])
        return data

    def read_document(self, path: str) -> Any:
        try:
            return json.loads(self.read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise Malformed(f"{path} is not valid JSON: {error}") from error


def parse_blob_path(path: str) -> str | None:
    """Return the digest that the contents at `path` must have, if `path` is content-addressed."""
    digest = path.removeprefix(BLOB_DIRECTORY).replace("/", ":")
    return digest if path.startswith(BLOB_DIRECTORY) and _DIGEST.fullmatch(digest) else None


def compute_digest(chunks: Iterable[bytes], algorithm: str = "sha256") -> str:
    hasher = hashlib.new(algorithm)
    for chunk in chunks:
        hasher.update(chunk)
    return f"{algorithm}:{hasher.hexdigest()}"


def check_digest(subject: str, expected: str, chunks: Iterable[bytes]) -> None:
    actual = compute_digest(chunks, _split_digest(expected)[0])
    require(actual == expected, f"{subject} is damaged: its digest is {actual}, expected {expected}")


class BlobWriter:
    """Collects the `changes` to the directory or archive."""

    def __init__(self, reader: BlobReader, scratch_directory: Path) -> None:
        self._reader, self._scratch_directory = reader, scratch_directory
        self.changes = Changes()
        self._path_count = 0

    def create_scratch_path(self) -> Path:
        self._path_count += 1
        return self._scratch_directory / f"blob{self._path_count}"

    def add_blob(self, contents: Path, old_path: str) -> ImageBlob:
        """Store `contents` under a content-addressed name in the style of `old_path`."""
        value = hash_file(contents, "sha256").hex()
        if old_path.startswith(BLOB_DIRECTORY):
            path = get_blob_path(f"sha256:{value}")
        else:
            name, count = _DIGEST_IN_NAME.subn(value, posixpath.basename(old_path))
            path = name if count else value + "".join(Path(name).suffixes)
        self.write_file(path, contents)
        return ImageBlob(path, f"sha256:{value}", contents.stat().st_size)

    def add_document(self, document: object, old_path: str) -> ImageBlob:
        return self.add_blob(self._serialize(document), old_path)

    def write_document(self, path: str, document: object) -> None:
        self.write_file(path, self._serialize(document))

    def write_file(self, path: str, contents: Path) -> None:
        if resolved_path := self._reader.find_path(path):
            self.changes.replaced[self._reader.files[resolved_path]] = contents
        else:
            self.changes.added[path] = AddedFile(contents, InstalledDistribution())

    def remove_blob(self, path: str, successor: ImageBlob | None) -> None:
        """In an archive, Docker's legacy name for a layer, `<ID>/layer.tar`, becomes a link to the `successor`."""
        if not (file := self._reader.files.get(path)) or file in self.changes.replaced:
            return
        for name in (path, *self._reader.links_by_target[path]):
            if successor and self._reader.outer.is_archive and posixpath.basename(name) == _LEGACY_LAYER_NAME:
                target = posixpath.relpath(f"/{successor.path}", f"/{posixpath.dirname(name)}")
                self.changes.relinked[self._reader.files[name]] = target
            else:
                self.changes.removed.append(self._reader.files[name])

    def _serialize(self, document: object) -> Path:
        path = self.create_scratch_path()
        path.write_text(json.dumps(document, separators=(",", ":")), encoding="ascii")
        return path
