"""Opens existing archives as inputs, and decodes their blobs for an update or a merge."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from multidiff.runtime.bases import Source
from multidiff.runtime.block_writer import BlockFileWriter
from multidiff.runtime.catalog import Catalog
from multidiff.runtime.errors import InputError
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.ranges import Range
from multidiff.runtime.reader import Reader


@contextmanager
def open_archives(sources: Iterable[Source]) -> Iterator[list[Reader]]:
    """Open each distinct archive once, with every update after its bases. `sources` must include those bases."""
    with ExitStack() as exit_stack:
        opened_readers = [exit_stack.enter_context(Reader(source, cache_size=0)) for source in sources]
        readers: dict[str, Reader] = {}
        for reader in sorted(opened_readers, key=lambda reader: len(reader.bases)):
            if reader.packed:
                raise InputError(f"{reader.label}: is a packed library, not an archive; encode the original library")
            reader.attach_bases([readers[base.id] for base in reader.bases if base.id in readers])
            reader.require_bases()
            readers.setdefault(reader.id, reader)
        yield list(readers.values())


def find_latest_archives(readers: Sequence[Reader]) -> list[Reader]:
    """Return the readers that are not a base of any other reader."""
    superseded = {base.id for reader in readers for base in reader.bases}
    return [reader for reader in readers if reader.id not in superseded]


def schedule_blob_writes(
    block_writer: BlockFileWriter, reader: Reader, blobs: Iterable[int], spool: Spool
) -> dict[int, Range]:
    """Reserve a range of `spool` for each blob and schedule its write. Return the ranges by blob index."""
    blob_ranges = {blob: spool.reserve(reader.index.blob_sizes[blob]) for blob in dict.fromkeys(blobs)}
    for blob, byte_range in blob_ranges.items():
        block_writer.add_copies(spool, reader.plan_blob_copies(blob, byte_range.start))
    return blob_ranges


def write_all_blocks(block_writer: BlockFileWriter, reader: Reader, threads: int) -> None:
    """Run the scheduled writes. Raise if a block is damaged, so that no output is built from a damaged archive."""
    if block_errors := block_writer.write_blocks(threads, None):
        catalog = Catalog(reader.index)
        raise reader.create_damage_error(
            block_errors[min(block_errors)],
            [catalog.get_name(member) for member in catalog.find_dependent_members(block_errors)],
        )
