"""Encodes bitcode segments, and tracks the labels that child blocks inherit."""

from typing import NamedTuple

import numpy as np

from multidiff.core.codecs.bitcode import items as layout
from multidiff.core.codecs.bitcode import outline, tokens
from multidiff.core.codecs.bitcode.analysis import MAX_ARGUMENTS, LocalValue, analyze_items
from multidiff.core.codecs.bitcode.encoder import (
    HEADER_SLOTS,
    SPACE_OF_KIND,
    UNLABELLED,
    HeaderTable,
    Tokenizer,
    write_tokens,
)
from multidiff.core.codecs.interface import Codec
from multidiff.core.language import get_dtype
from multidiff.core.support.arena import ScopedArena
from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.bitcode.outlining import Outline, OutlineBuilder, PieceContext
from multidiff.encoding.codecs.bitcode.parsing import NO_PROLOGUE, read_items
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput, UnsupportedSegmentsError, get_written_streams
from multidiff.encoding.write.columns import encode_varint
from multidiff.runtime.errors import Malformed


class _LabelTable(NamedTuple):
    """Maps each content hash seen so far to its label. `hashes` is sorted."""

    hashes: Array
    labels: Array
    counts: Array

    def find_labels(self, hashes: Array) -> Array:
        indexes = np.searchsorted(self.hashes[:-1], hashes)
        return np.where(self.hashes[indexes] == hashes, self.labels[indexes], UNLABELLED)

    def add_labels(self, hashes: Array, labels: Array, counts: Array) -> "_LabelTable":
        is_labelled = labels != UNLABELLED
        merged_hashes, first_indexes = np.unique(np.concatenate([self.hashes, hashes[is_labelled]]), return_index=True)
        return _LabelTable(
            merged_hashes, np.concatenate([self.labels, labels[is_labelled]])[first_indexes], counts.copy()
        )


class _EncoderState(NamedTuple):
    labels: _LabelTable
    headers: HeaderTable


# The last hash is a sentinel, so that every binary search returns a valid index.
_EMPTY_LABEL_TABLE = _LabelTable(
    np.array([np.iinfo(np.int64).max]), np.array([UNLABELLED]), np.zeros(tokens.SPACE_COUNT, np.int64)
)


def encode_segments(job: CodecInput) -> CodecOutput:
    inherited: _EncoderState = job.state or _EncoderState(_EMPTY_LABEL_TABLE, HeaderTable())
    labels, headers = inherited.labels, HeaderTable(counts=inherited.headers.counts, slots=inherited.headers.slots)
    headers_defined = np.zeros(HEADER_SLOTS, np.bool_)
    segment_streams, unsupported_indexes = [], []
    for segment_index, segment in zip(job.segment_indexes, job.segments, strict=True):
        context = job.codec_contexts[segment_index]
        data = job.get_segment_bytes(segment).data
        result = _encode_segment(
            data, context if isinstance(context, PieceContext) else None, labels, headers, headers_defined
        )
        if result:
            segment_streams.append(result[0])
            labels = result[1]
        else:
            unsupported_indexes.append(segment_index)
    if unsupported_indexes:
        raise UnsupportedSegmentsError(unsupported_indexes)
    return CodecOutput(
        [b"".join(stream) for stream in zip(*segment_streams, strict=True)], _EncoderState(labels, headers)
    )


def _encode_segment(
    data: memoryview,
    context: PieceContext | None,
    label_table: _LabelTable,
    headers: HeaderTable,
    headers_defined: Array,
) -> tuple[list[bytes], _LabelTable] | None:
    parsed = read_items(data, context.prologue if context else NO_PROLOGUE)
    if not parsed.is_valid:
        return None
    if not context:
        builder = OutlineBuilder()
        context = builder.next_context
        builder.add_piece(parsed)
        builder.finish_outline()
    hashes = _compute_content_hashes(context.outline)
    all_hashes, word_count = np.concatenate(hashes), len(parsed.items)
    labels = label_table.find_labels(all_hashes)
    # If two hashes collide, only the first occurrence keeps the label.
    _, first_indexes = np.unique(all_hashes, return_index=True)
    labels[np.setdiff1d(np.arange(len(labels)), first_indexes, assume_unique=True)] = UNLABELLED
    tokenizer = Tokenizer(
        state=tokens.TokenState(live=np.empty(word_count, np.int64)),
        headers=headers,
        headers_defined=headers_defined,
        labels=labels,
        labels_defined=np.zeros(len(labels), np.bool_),
        label_counts=label_table.counts,
        kind_starts=np.cumsum([0, *map(len, hashes)]),
        constant_slots=np.empty(word_count, np.int64),
    )
    with ScopedArena() as tokenizer.arena:
        try:
            write_tokens(
                tokenizer,
                parsed.items,
                _compute_operand_roles(parsed.items, context),
                context.values_before,
                context.metadata_before,
            )
        except Malformed:
            return None
        streams = get_written_streams(tokenizer, Codec.BITCODE)
    label_counts = np.asarray(tokenizer.label_counts)
    label_count = int(label_counts.max())
    if label_count > tokens.MAX_LABELS:
        return None
    streams[tokens.SIZES] = b"".join(map(encode_varint, (word_count, len(context.prologue), label_count)))
    streams[tokens.BLOBS] = parsed.blobs.tobytes()
    return streams, label_table.add_labels(all_hashes, labels, label_counts)


def _compute_operand_roles(items: Array, context: PieceContext) -> Array:
    lists, roles = context.outline.entities, np.zeros(len(items), np.uint8)
    values = np.empty(len(items) // layout.OPERANDS + MAX_ARGUMENTS + 1, get_dtype(LocalValue))
    bodies = lists[outline.BODIES][context.bodies_before :]
    analyze_items(items, len(context.prologue), lists[outline.TYPES], bodies, len(lists[outline.VALUES]), values, roles)
    return roles


def _compute_content_hashes(module: Outline) -> list[Array]:
    """Return, for each entity kind, one hash per entity that can have a label. The top bits hold the kind."""
    kinds = [module.entities[kind]["digest"] for kind in range(len(SPACE_OF_KIND))]
    kinds[outline.METADATA] = np.add.outer(2 * kinds[outline.METADATA], [0, 1]).ravel()
    return [(hashes & ((1 << 59) - 1)) | (kind << 59) for kind, hashes in enumerate(kinds)]
