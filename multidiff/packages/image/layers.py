"""Opens a layer and checks its digests, and writes its new version."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from multidiff.packages.compression import MAX_EFFORT, read_chunks
from multidiff.packages.image.blobs import BlobReader, check_digest, parse_blob_path, prefix_errors
from multidiff.packages.interface import OpenContext, WriteContext
from multidiff.packages.tar_archive import TarArchive, TarEdits
from multidiff.runtime.parallel import ProgressMeter


class Layer:
    """One blob, which several images may share. Raises Malformed."""

    def __init__(self, blobs: BlobReader, path: str, context: OpenContext) -> None:
        file = blobs.get_file(path)
        self.path, self._stored_size = path, file.size
        if digest := parse_blob_path(path):
            with blobs.outer.open_file(file) as stream:
                check_digest(path, digest, read_chunks(stream))
        with blobs.outer.open_file(file) as stream, prefix_errors(path):
            self.archive = TarArchive(stream, context, file.size)
        self._checked_diff_ids = set() if self.archive.compression.is_compressed else {digest}

    def check_diff_id(self, diff_id: str) -> None:
        """`diff_id` is the digest that an image's config gives for the uncompressed layer."""
        if diff_id not in self._checked_diff_ids:
            check_digest(f"the tar archive in {self.path}", diff_id, self.archive.generate_chunks())
            self._checked_diff_ids.add(diff_id)

    def write(self, edits: TarEdits, output: Path, context: WriteContext, meter: ProgressMeter) -> str:
        """Write the layer with its old compression method, and return its diff ID. `meter` advances by its old size."""
        diff_id, size = self._compress(self.archive.generate_chunks(edits, meter), output, context)
        if size < self.archive.size and output.stat().st_size > self._stored_size:
            # The original has a higher compression level.
            self._compress(self.archive.generate_chunks(edits), output, context._replace(compression_effort=MAX_EFFORT))
        return diff_id

    def _compress(self, chunks: Iterable[bytes], output: Path, context: WriteContext) -> tuple[str, int]:
        """Return the digest and the size of the uncompressed `chunks`."""
        hasher, size = hashlib.sha256(), 0

        def hash_chunks() -> Iterator[bytes]:
            nonlocal size
            for chunk in chunks:
                hasher.update(chunk)
                size += len(chunk)
                yield chunk

        with output.open("wb") as stream:
            stream.writelines(
                self.archive.compression.compress_chunks(hash_chunks(), context.compression_effort, context.threads)
            )
        return f"sha256:{hasher.hexdigest()}", size
