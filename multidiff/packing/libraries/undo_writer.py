"""Writes the undo record, which restores the original's bytes outside its containers from the packed file."""

import hashlib
from collections.abc import Iterator, Sequence

from multidiff.runtime import packed
from multidiff.runtime.hosts.edits import get_contents_size
from multidiff.runtime.hosts.linked import Layout
from multidiff.runtime.ranges import Range, find_uncovered_ranges, is_zeros


def build_undo_record(original: memoryview, containers: Sequence[Range], layout: Layout) -> bytes:
    """`layout` must already have all its patches."""
    digest, rows, literals = hashlib.sha256(), [], []
    for byte_range, source in _list_sources(len(original), containers, layout):
        contents = original[byte_range.start : byte_range.end]
        digest.update(contents)
        if source is None and not is_zeros(contents):
            literals.append(contents)
            source = packed.FROM_RECORD
        rows.append(packed.UNDO_ROW.pack(byte_range.size, packed.FROM_ZEROS if source is None else source))
    return b"".join([packed.UNDO_HEADER.pack(digest.digest(), len(rows)), *rows, *literals])


def _list_sources(size: int, containers: Sequence[Range], layout: Layout) -> Iterator[tuple[Range, int | None]]:
    """Yield the ranges outside `containers` in order, each with its new offset, or None if it changed."""
    patched = [Range(position, get_contents_size(contents)) for position, contents in layout.patches]
    unpatched = find_uncovered_ranges([*patched, *containers], size)
    sources: dict[Range, int | None] = dict(part for copy in layout.copies for part in copy.intersect(unpatched))
    sources |= dict.fromkeys(find_uncovered_ranges([*sources, *containers], size))
    return iter(sorted(sources.items()))
