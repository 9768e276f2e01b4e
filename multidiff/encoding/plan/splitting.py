"""Splits large blobs into pieces, at offsets that correspond between similar blobs."""

import bisect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.bitcode.outlining import extract_skeleton, split_module
from multidiff.encoding.plan import sketch
from multidiff.encoding.plan.linked_sections import GroupLimits, LinkedGroup, find_linked_groups
from multidiff.encoding.scan.blobs import Blob
from multidiff.encoding.scan.segmenter import gather_segments
from multidiff.encoding.segments import HOST_CODE_KINDS, Kind, Segment
from multidiff.runtime.formats import elf
from multidiff.runtime.limits import MAX_BLOCK_SIZE, MIB
from multidiff.runtime.parallel import map_in_order
from multidiff.runtime.ranges import Range, split_into_chunks

PIECE_SIZE = 6 * MIB
"""The target size of a piece."""
_MAX_SIZE_FACTOR = 2
"""A blob of up to this many times `PIECE_SIZE` is not split."""
# The DWARF and cubin codecs use references between sections, so those sections justify a larger block.
_MAX_SIZE_FACTOR_WITH_CROSS_REFERENCES = 8
_MAX_SIZE_FACTOR_OF_GROUP = MAX_BLOCK_SIZE // PIECE_SIZE
_MIN_SHARED_FRACTION = 0.05
_ANCHORS_PER_PIECE = 2048
_MEDIAN_WINDOW = 9
_BYTES_PER_RECORD = 16
_ROW_SIZES = {
    Kind.SECTION_HEADERS: elf.SECTION_ROW.size,
    Kind.SYMBOLS: elf.SYMBOL_ROW.size,
    Kind.DYNAMIC_SYMBOLS: elf.SYMBOL_ROW.size,
    Kind.RELA: elf.RELA_ROW.size,
}
_INSTRUCTION_ALIGNMENT = 16


@dataclass(eq=False)
class Piece:
    blob: Blob
    byte_range: Range
    segments: Sequence[Segment]
    sketch: sketch.Sketch
    variant_key: Hashable
    """Equal for pieces that are known to be variants of each other. Within one blob, such pieces share a block."""


class _Anchors(NamedTuple):
    """The hashes that occur exactly once in a blob, sorted by position."""

    hashes: Array
    positions: Array


def split_blobs(blobs: Sequence[Blob], threads: int) -> list[Piece]:
    """Return the pieces of all `blobs`, in blob order."""
    references = _choose_references(blobs)
    reference_blobs = list(dict.fromkeys(references.values()))
    anchors = dict(zip(reference_blobs, map_in_order(_find_anchors, reference_blobs, threads), strict=True))

    def split_blob(blob: Blob) -> list[Piece]:
        if blob not in references:
            full_range = Range(0, blob.size)
            return [
                Piece(
                    blob,
                    full_range,
                    blob.segments,
                    _sketch_piece(blob, full_range, blob.segments),
                    blob.family or blob.digest,
                )
            ]
        reference = references[blob]
        piece_count = -(-reference.size // PIECE_SIZE)
        split_offsets = [reference.size * piece_index // piece_count for piece_index in range(1, piece_count)]
        if blob is not reference:
            split_offsets = _map_split_offsets(
                split_offsets, anchors[reference], _find_anchors(blob), blob.size / reference.size
            )
        return _build_pieces(blob, split_offsets, reference.digest, _find_linked_groups(blob, reference))

    return [piece for pieces in map_in_order(split_blob, blobs, threads) for piece in pieces]


def split_by_sizes(blob: Blob, sizes: Sequence[int]) -> list[Piece]:
    """Recreate the pieces of a blob that an earlier archive split into `sizes`."""
    ends = list(itertools.accumulate(sizes))
    segments = _align_split_offsets(blob, ends[:-1])[0]
    byte_ranges = (Range(end - size, size) for end, size in zip(ends, sizes, strict=True))
    return [_create_piece(blob, segments, byte_range, (blob.digest, byte_range)) for byte_range in byte_ranges]


def split_like_reference(blob: Blob, reference_pieces: Sequence[Piece]) -> list[Piece]:
    """Split `blob` at the offsets that correspond to the boundaries of `reference_pieces`."""
    if len(reference_pieces) == 1:
        return split_blobs([blob], 1)
    reference, split_offsets = reference_pieces[0].blob, [piece.byte_range.start for piece in reference_pieces[1:]]
    mapped_offsets = _map_split_offsets(
        split_offsets, _find_anchors(reference), _find_anchors(blob), blob.size / reference.size
    )
    # A piece has one predecessor, so a range that the base has split must be split again.
    groups = [
        [linked for linked in group if not any(_is_deep_inside(offset, linked) for offset in mapped_offsets)]
        for group in _find_linked_groups(blob, blob)
    ]
    return _build_pieces(blob, mapped_offsets, reference.digest, groups)


def _is_deep_inside(offset: int, byte_range: Range) -> bool:
    """Return whether `offset` is farther inside `byte_range` than an imprecisely mapped boundary would be."""
    margin = max(byte_range.size // 4, _get_min_piece_size())
    return byte_range.start + margin < offset < byte_range.end - margin


def _sketch_piece(blob: Blob, byte_range: Range, segments: Sequence[Segment]) -> sketch.Sketch:
    byte_sketch = blob.sketch if byte_range.size == blob.size else _sketch_bytes(blob.read(byte_range), blob.is_text)
    modules = [segment for segment in segments if segment.kind == Kind.BITCODE]
    if blob.format != "bc" or not modules:
        return byte_sketch
    # The skeleton's sketch finds distant variants, and the sketch of the bytes ranks the close ones.
    records = b"".join(
        extract_skeleton(blob.read(Range(byte_range.start + module.start, module.size)), module.codec_context)
        for module in modules
    )
    return sketch.merge_sketches(
        [_sketch_bytes(records, False), sketch.downsample_sketch(byte_sketch, _BYTES_PER_RECORD)]
    )


def _sketch_bytes(data: bytes, is_text: bool) -> sketch.Sketch:
    return sketch.compute_sketch(data, sketch.compute_threshold(len(data)), is_text)


def _get_max_unsplit_size(blob: Blob) -> int:
    has_cross_references = blob.format == "cubin" or any(segment.kind == Kind.DEBUG_INFO for segment in blob.segments)
    return PIECE_SIZE * (_MAX_SIZE_FACTOR_WITH_CROSS_REFERENCES if has_cross_references else _MAX_SIZE_FACTOR)


def _can_use_reference(blob: Blob, candidate: Blob) -> bool:
    """Return False for a small cubin of another family: even unrelated SASS shares 10% of its content."""
    return (
        blob.format != "cubin" or blob.size > _get_max_unsplit_size(blob) or (blob.family or blob) == candidate.family
    )


def _choose_references(blobs: Sequence[Blob]) -> dict[Blob, Blob]:
    """Map each blob that must be split to the largest similar blob, whose split offsets it follows."""
    references: dict[Blob, Blob] = {}
    reference_blobs: list[Blob] = []
    for blob in sorted(
        (large_blob for large_blob in blobs if large_blob.size > PIECE_SIZE),
        key=lambda large_blob: (-large_blob.size, large_blob.digest),
    ):
        shared_sizes = [
            sketch.estimate_shared_bytes(blob.sketch, candidate.sketch) * _can_use_reference(blob, candidate)
            for candidate in reference_blobs
        ]
        if shared_sizes and max(shared_sizes) > _MIN_SHARED_FRACTION * blob.sketch.distinct_bytes:
            references[blob] = reference_blobs[shared_sizes.index(max(shared_sizes))]
        elif blob.size > _get_max_unsplit_size(blob):
            references[blob] = blob
            reference_blobs.append(blob)
    return references


def _find_anchors(blob: Blob) -> _Anchors:
    threshold = sketch.compute_threshold(PIECE_SIZE, _ANCHORS_PER_PIECE)
    all_hashes, all_positions = [], []
    for chunk in split_into_chunks(Range(0, blob.size)):
        hashes, positions = sketch.sample_hashes(blob.read(chunk), threshold, blob.is_text)
        _, first, counts = np.unique(hashes, return_index=True, return_counts=True)
        all_hashes.append(hashes[first[counts == 1]])
        all_positions.append(positions[first[counts == 1]] + chunk.start)
    hashes, first, counts = np.unique(np.concatenate(all_hashes), return_index=True, return_counts=True)
    positions = np.concatenate(all_positions)[first[counts == 1]]
    order = np.argsort(positions)
    return _Anchors(hashes[counts == 1][order], positions[order])


def _map_split_offsets(
    split_offsets: list[int], reference: _Anchors, blob_anchors: _Anchors, scale: float
) -> list[int]:
    """Shift each offset in `split_offsets` by the median shift of the nearby anchors, or by `scale` if none is near."""
    _, in_reference, in_blob = np.intersect1d(reference.hashes, blob_anchors.hashes, True, return_indices=True)
    order = np.argsort(in_reference)
    reference_positions, blob_positions = (
        reference.positions[in_reference[order]],
        blob_anchors.positions[in_blob[order]],
    )
    mapped_offsets = []
    for split_offset in split_offsets:
        middle = int(reference_positions.searchsorted(split_offset))
        window = slice(max(middle - _MEDIAN_WINDOW // 2, 0), middle + _MEDIAN_WINDOW // 2 + 1)
        shifts = (blob_positions[window] - reference_positions[window])[
            np.abs(reference_positions[window] - split_offset) < PIECE_SIZE
        ]
        mapped_offsets.append(split_offset + int(np.median(shifts)) if len(shifts) else int(split_offset * scale))
    return mapped_offsets


def _find_linked_groups(blob: Blob, reference: Blob) -> list[LinkedGroup]:
    """Return the groups of `blob`. The code size of `reference` decides whether they include the code."""
    code_size = sum(segment.size for segment in reference.segments if segment.kind in HOST_CODE_KINDS)
    limits = GroupLimits(
        _MAX_SIZE_FACTOR_OF_GROUP * PIECE_SIZE,
        _MAX_SIZE_FACTOR_WITH_CROSS_REFERENCES * PIECE_SIZE,
        _get_min_piece_size(),
    )
    return find_linked_groups(blob, code_size <= _MAX_SIZE_FACTOR * PIECE_SIZE, limits)


def _build_pieces(
    blob: Blob, requested_offsets: list[int], reference: bytes, groups: Sequence[LinkedGroup]
) -> list[Piece]:
    """Split `blob` near `requested_offsets`, except that each range of `groups` becomes exactly one piece."""
    group_index_by_range = {linked: group_index for group_index, group in enumerate(groups) for linked in group}
    margin, balanced_offsets = _get_min_piece_size(), _balance_split_offsets(requested_offsets, blob.size)
    dropped_offsets = [
        split_offset
        for split_offset in balanced_offsets
        if any(linked.start - margin < split_offset < linked.end + margin for linked in group_index_by_range)
    ]
    segments, split_offsets = _align_split_offsets(blob, sorted({*balanced_offsets} - {*dropped_offsets}))
    all_offsets = sorted([*split_offsets, *dropped_offsets])
    # If piece indexes do not correspond between blobs, the planner must rely on the sketches.
    indexes_correspond = len(all_offsets) == len(requested_offsets) and requested_offsets == sorted(requested_offsets)
    linked_boundaries = (boundary for linked in group_index_by_range for boundary in (linked.start, linked.end))
    pieces = []
    for start, end in itertools.pairwise(sorted({0, *split_offsets, *linked_boundaries, blob.size})):
        byte_range = Range(start, end - start)
        if byte_range in group_index_by_range:
            variant_key: Hashable = (reference, "linked", group_index_by_range[byte_range])
        elif indexes_correspond:
            variant_key = (reference, bisect.bisect(all_offsets, (start + end) // 2))
        else:
            variant_key = (blob.digest, byte_range)
        pieces.append(_create_piece(blob, segments, byte_range, variant_key))
    return pieces


def _create_piece(blob: Blob, blob_segments: Sequence[Segment], byte_range: Range, variant_key: Hashable) -> Piece:
    segments = gather_segments(blob_segments, [byte_range])
    return Piece(blob, byte_range, segments, _sketch_piece(blob, byte_range, segments), variant_key)


def _get_min_piece_size() -> int:
    return PIECE_SIZE // 16


def _balance_split_offsets(split_offsets: list[int], size: int) -> list[int]:
    """Drop the offsets that would create a very small piece, and add offsets where a piece would be too large."""
    offsets = [0]
    for split_offset in [
        *sorted(split_offset for split_offset in split_offsets if 0 < split_offset < size - _get_min_piece_size()),
        size,
    ]:
        start, parts = offsets[-1], max((split_offset - offsets[-1]) // PIECE_SIZE, 1)
        if split_offset - start >= _get_min_piece_size():
            offsets += [start + (split_offset - start) * (part + 1) // parts for part in range(parts)]
    return offsets[1:-1]


def _align_split_offsets(blob: Blob, requested_offsets: list[int]) -> tuple[list[Segment], list[int]]:
    """Move each split offset to a boundary at which the segment's codec can restart."""
    segments, split_offsets = [], set()
    for segment in blob.segments:
        relative_offsets = [
            split_offset - segment.start
            for split_offset in requested_offsets
            if segment.start <= split_offset < segment.end
        ]
        parts = (
            _split_bitcode(blob, segment, relative_offsets)
            if relative_offsets and segment.kind == Kind.BITCODE
            else None
        )
        if parts:
            segments += parts
            split_offsets |= {part.start for part in parts[1:]} | (
                {segment.end} if len(parts) <= len(relative_offsets) else set()
            )
        else:
            segments.append(
                segment._replace(kind=Kind.DATA) if relative_offsets and segment.kind == Kind.BITCODE else segment
            )
            alignment = _ROW_SIZES.get(segment.kind, _INSTRUCTION_ALIGNMENT)
            split_offsets |= {
                segment.start + split_offset // alignment * alignment for split_offset in relative_offsets
            }
    return segments, sorted(split_offsets - {0, blob.size})


def _split_bitcode(blob: Blob, segment: Segment, split_offsets: list[int]) -> list[Segment]:
    def read_range(byte_range: Range) -> bytes:
        return blob.read(Range(segment.start + byte_range.start, byte_range.size))

    parts = split_module(read_range, segment.size, split_offsets, MAX_BLOCK_SIZE // 2)
    return [
        segment._replace(start=segment.start + part.start, size=part.size, codec_context=context)
        for part, context in parts
    ]
