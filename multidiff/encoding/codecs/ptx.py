"""The encoder of the PTX codec."""

import numpy as np

from multidiff.core.codecs.ptx import tokens
from multidiff.core.codecs.ptx.encoder import write_tokens
from multidiff.core.codecs.ptx.scanner import LineField, mark_last_uses, scan_lines
from multidiff.core.language import get_dtype
from multidiff.core.support.arena import PADDING
from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput, UnsupportedSegmentsError
from multidiff.encoding.write.columns import encode_varint

_MAX_TOKEN_SIZE = 5


def encode_segments(job: CodecInput) -> CodecOutput:
    inherited_hashes: Array = np.zeros(0, np.int64) if job.state is None else job.state
    text, fields, hashes = _scan_segments(job)
    # Templates are indexed in the order of their first occurrence, in the ancestors and then in this block.
    unique_hashes, first_indexes, unique_indexes = np.unique(
        np.concatenate([inherited_hashes, hashes]), return_index=True, return_inverse=True
    )
    if len(unique_hashes) > tokens.MAX_TEMPLATES:
        raise UnsupportedSegmentsError(job.segment_indexes)
    order = np.argsort(first_indexes)
    templates = np.argsort(order)[unique_indexes[len(inherited_hashes) :]]
    lines, used_text = np.empty(_MAX_TOKEN_SIZE * len(fields), np.uint8), np.empty_like(text)
    first_fields, previous_values = np.full(len(unique_hashes), -1, np.int64), np.zeros(len(fields), np.int32)
    name_classes = np.zeros(tokens.NAME_CLASSES, get_dtype(tokens.NameClass))
    size, text_size = write_tokens(
        text, fields, templates, first_fields, previous_values, name_classes, lines, used_text
    )
    return CodecOutput(
        [encode_varint(len(unique_hashes)) + lines[:size].tobytes(), used_text[:text_size].tobytes()],
        unique_hashes[order],
    )


def _scan_segments(job: CodecInput) -> tuple[Array, Array, Array]:
    size = int(job.segments["size"].sum())
    # The buffers are sized for the worst case. Only the pages that are written use memory.
    text, fields = np.empty(3 * size + PADDING, np.uint8), np.empty(2 * size, get_dtype(LineField))
    hashes = np.empty(size, np.int64)
    text_size, field_count, line_count = scan_lines(job.data, job.segments, text, fields, hashes)
    mark_last_uses(fields[:field_count], np.zeros(tokens.NAME_CLASSES * tokens.NUMBER_LIMIT, np.int32))
    return text[:text_size], fields[:field_count], hashes[:line_count]
