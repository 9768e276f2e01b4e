"""The first pass of encoding: splits files into blobs, the byte strings that are stored, and fingerprints them."""

import hashlib
import mmap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from multidiff.encoding.plan import sketch
from multidiff.encoding.range_slicing import slice_ranges
from multidiff.encoding.scan.decompression import DecompressedPayload, DecompressedPayloads, locate_bundle_body
from multidiff.encoding.scan.file_scan import ScannedFile
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.scan.segmenter import find_segments, gather_segments
from multidiff.encoding.segments import CODE_KINDS, HOST_CODE_KINDS, Kind, Segment
from multidiff.runtime.containers.model import Container, ContainerKind, Entry
from multidiff.runtime.files.spool import Spool
from multidiff.runtime.ranges import Range, find_uncovered_ranges, split_into_chunks

OPAQUE = "opaque"
"""The format of container metadata and of code that stays vendor-compressed. Neither is segmented."""
RECIPE = "recipe"
"""Recipes are not segmented either. They have a separate format so that they share blocks only with each other."""


@dataclass(eq=False)
class Blob:
    backing: InputFile | Spool
    ranges: Sequence[Range]
    """The blob is the concatenation of these ranges of `backing`."""
    format: str
    target: str | None = None
    family: Hashable = None
    extent: Range | None = None
    """The range of the whole object file, if `ranges` cover only parts of it."""
    is_preferred: bool = False
    """Whether the blob is code for the preferred GPU, which must be the fastest to read."""
    segments: Sequence[Segment] = ()
    digest: bytes = b""
    sketch: "sketch.Sketch" = field(init=False)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.ranges)

    @property
    def is_text(self) -> bool:
        return self.format == "ptx"

    @property
    def is_host(self) -> bool:
        """Whether the blob has host code, or DWARF without any code, as a separate debug file does."""
        kinds = {segment.kind for segment in self.segments}
        return not kinds.isdisjoint(HOST_CODE_KINDS) or (Kind.DEBUG_INFO in kinds and kinds.isdisjoint(CODE_KINDS))

    def read(self, requested_range: Range) -> bytes:
        return b"".join(self.backing.read(part) for part in slice_ranges(self.ranges, requested_range))

    def map_bytes(self) -> memoryview:
        extent = self.extent or self.ranges[0]
        if isinstance(self.backing, InputFile):
            return self.backing.map()[extent.start : extent.end]
        return memoryview(mmap.mmap(self.backing.descriptor, extent.end, access=mmap.ACCESS_READ))[extent.start :]


@dataclass
class StoredEntry:
    entry: Entry
    blob: Blob
    opened: bool
    recipe: Blob | None = None
    """All entries of a compressed bundle share one recipe."""
    is_slow: bool = False


@dataclass
class StoredContainer:
    container: Container
    shell: Blob
    entries: list[StoredEntry]

    @property
    def vendor_compressed_size(self) -> int:
        """The size in bytes of the code that is stored as the vendor compressed it."""
        if self.container.kind == ContainerKind.COMPRESSED_BUNDLE:
            return 0 if any(stored_entry.opened for stored_entry in self.entries) else self.container.size
        slots = (slot for slot in self.container.slots if slot.compression)
        return sum(slot.byte_range.size for slot in slots if not self.entries[slot.entry_indexes.start].opened)


@dataclass
class StoredFile:
    scanned_file: ScannedFile
    host: Blob
    """The file's bytes outside its containers."""
    containers: list[StoredContainer]

    def iter_blobs(self) -> Iterator[Blob]:
        yield self.host
        for container in self.containers:
            yield container.shell
            yield from (stored_entry.blob for stored_entry in container.entries)
            yield from (stored_entry.recipe for stored_entry in container.entries if stored_entry.recipe)


def split_into_blobs(
    files: Sequence[ScannedFile], decompressed_payloads: DecompressedPayloads, spool: Spool
) -> list[StoredFile]:
    return [
        StoredFile(
            file,
            _create_host_blob(file),
            [_store_container(file.input, container, decompressed_payloads, spool) for container in file.containers],
        )
        for file in files
    ]


def _create_host_blob(file: ScannedFile) -> Blob:
    ranges = find_uncovered_ranges((container.byte_range for container in file.containers), file.input.size)
    candidate = file.family_candidate
    return Blob(
        file.input, ranges, candidate.identity.suffix, candidate.target, candidate.family, Range(0, file.input.size)
    )


def _shift_ranges(ranges: Sequence[Range], offset: int) -> list[Range]:
    return [Range(offset + part.start, part.size) for part in ranges]


def _store_container(
    file: InputFile, container: Container, decompressed_payloads: DecompressedPayloads, spool: Spool
) -> StoredContainer:
    def create_entry_blob(backing: InputFile | Spool, byte_range: Range, entry: Entry, format: str) -> Blob:
        return Blob(backing, [byte_range], format, entry.target, (file.name, container.get_family_key(entry)))

    def create_recipe_blob(decompressed: DecompressedPayload) -> tuple[Blob | None, bool]:
        return decompressed.recipe and Blob(spool, [decompressed.recipe], RECIPE), decompressed.is_slow

    if container.kind == ContainerKind.COMPRESSED_BUNDLE:
        body = locate_bundle_body(file, container)[0]
        if not (decompressed := decompressed_payloads.get((file.name, body.start))):
            opaque_blob = Blob(file, [container.byte_range], OPAQUE)
            return StoredContainer(
                container, opaque_blob, [StoredEntry(e, opaque_blob, False) for e in container.entries]
            )
        inner_offset, recipe = decompressed.content.start, create_recipe_blob(decompressed)
        header = spool.append(file.read(Range(container.offset, body.start - container.offset)))
        entries = [
            StoredEntry(
                entry,
                create_entry_blob(spool, _shift_ranges([entry.byte_range], inner_offset)[0], entry, entry.suffix),
                True,
                *recipe,
            )
            for entry in container.entries
        ]
        metadata = Blob(spool, [*_shift_ranges(container.metadata_ranges, inner_offset), header], OPAQUE)
        return StoredContainer(container, metadata, entries)
    entries = []
    contents = (slot_content for slot in container.slots for slot_content in slot.code_ranges)
    for entry, content in zip(container.entries, contents, strict=True):
        byte_range = Range(container.offset + entry.position, entry.stored_size)
        if decompressed := decompressed_payloads.get((file.name, byte_range.start)):
            blob = create_entry_blob(
                spool, _shift_ranges([content], decompressed.content.start)[0], entry, entry.suffix
            )
            entries.append(StoredEntry(entry, blob, True, *create_recipe_blob(decompressed)))
        else:
            format = OPAQUE if entry.compression else entry.suffix
            entries.append(StoredEntry(entry, create_entry_blob(file, byte_range, entry, format), False))
    return StoredContainer(
        container, Blob(file, _shift_ranges(container.metadata_ranges, container.offset), OPAQUE), entries
    )


def fingerprint_blob(blob: Blob, foreign_reader: ForeignReader, find_kinds: bool = True) -> None:
    """Set `segments`, `digest` and `sketch` of `blob`, which must not be empty."""
    if blob.format in (OPAQUE, RECIPE) or not find_kinds:
        blob.segments = [Segment(0, blob.size, Kind.DATA)]
    else:
        blob.segments = find_segments(blob.map_bytes(), foreign_reader)
        if blob.extent:
            blob.segments = gather_segments(blob.segments, blob.ranges)
    digest, sketches = hashlib.sha256(), []
    for chunk in split_into_chunks(Range(0, blob.size)):
        data = blob.read(chunk)
        digest.update(data)
        sketches.append(sketch.compute_sketch(data, sketch.compute_threshold(blob.size), blob.is_text))
    blob.digest, blob.sketch = digest.digest(), sketch.merge_sketches(sketches)
