"""Maps a range within concatenated byte ranges back to the underlying offsets."""

from collections.abc import Iterable, Iterator

from multidiff.runtime.ranges import Range


def slice_ranges(ranges: Iterable[Range], requested: Range) -> Iterator[Range]:
    """Yield the parts of `ranges` that `requested` covers, where `requested` is relative to their concatenation."""
    skipped_size = 0
    for part in ranges:
        if skipped_size >= requested.end:
            return
        start, end = max(requested.start - skipped_size, 0), min(requested.end - skipped_size, part.size)
        if start < end:
            yield Range(part.start + start, end - start)
        skipped_size += part.size
