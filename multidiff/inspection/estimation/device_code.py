"""Reads the containers of packable libraries, and measures how much distinct code they hold.

The measure is the number of distinct 8-byte windows in each container that the preceding, most similar container
lacks. It costs about 3% of encoding, and the archive's size per window is nearly the same for a small sample as for
all the code. zstd's output size is a worse measure: small samples compress too well with it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from multidiff.encoding.plan import sketch
from multidiff.encoding.plan.clustering import cluster_items, find_similar_pairs
from multidiff.encoding.plan.sketch import Sketch
from multidiff.encoding.scan.inputs import InputFile
from multidiff.runtime.containers import compressed_bundle
from multidiff.runtime.containers.compression import extract_slot_code
from multidiff.runtime.containers.model import Container, ContainerKind, Entry, Slot
from multidiff.runtime.errors import Malformed
from multidiff.runtime.ranges import Bytes

_SKETCH_SAMPLE_COUNT = 32768
_MIN_SHARED_FRACTION = 0.15
"""Unrelated SASS shares about 10% of its bytes, so only containers that share more count as similar."""


class SourceContainer(NamedTuple):
    """A container in `file`, of which only the entries in `slots` are read."""

    file: InputFile
    container: Container
    slots: Sequence[Slot]

    @property
    def code_size(self) -> int:
        """The decompressed size of `slots`."""
        return sum(slot.size for slot in self.slots)

    def read_entries(self) -> Iterator[tuple[Entry, Bytes]]:
        """Yield each entry with its code. Code that fails to decompress is yielded as stored, as `pack` keeps it."""
        data = memoryview(self.file.read(self.container.byte_range))
        if self.container.kind == ContainerKind.COMPRESSED_BUNDLE:
            try:
                data = memoryview(compressed_bundle.decompress_inner_bundle(data))
            except Malformed:
                yield Entry(0, len(data), len(data), None, "bin"), data
                return
        for slot in self.slots:
            stored = data[slot.byte_range.start : slot.byte_range.end]
            try:
                codes = extract_slot_code(slot, stored)
            except Malformed:
                codes = [stored]
            yield from zip((self.container.entries[index] for index in slot.entry_indexes), codes, strict=False)


class SketchedContainer(NamedTuple):
    source: SourceContainer
    sketch: Sketch


def sketch_container(source: SourceContainer) -> SketchedContainer:
    threshold = sketch.compute_threshold(source.code_size, _SKETCH_SAMPLE_COUNT)
    parts = [
        sketch.compute_sketch(bytes(code), threshold, entry.suffix == "ptx") for entry, code in source.read_entries()
    ]
    return SketchedContainer(source, sketch.merge_sketches(parts))


def order_by_similarity(containers: Sequence[SketchedContainer]) -> list[SketchedContainer]:
    """Make similar `containers` adjacent, as the encoder does when it pools them into blocks."""
    pairs = find_similar_pairs([container.sketch for container in containers], _MIN_SHARED_FRACTION)
    return [containers[index] for group in cluster_items(len(containers), pairs, lambda *_: True) for index in group]


def count_distinct_windows(containers: Sequence[SketchedContainer]) -> float:
    """Sum the distinct windows of each of `containers` that are absent from its predecessor."""
    sketches = [container.sketch for container in containers]
    shared_counts = [0, *itertools.starmap(sketch.estimate_shared_bytes, itertools.pairwise(sketches))]
    return sum(
        max(current.distinct_bytes - shared, 0) for current, shared in zip(sketches, shared_counts, strict=False)
    )
