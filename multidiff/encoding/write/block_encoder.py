"""Encodes one block: runs the codecs, codes their streams, and verifies the result by decoding it."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from multidiff.core.codecs import segment_table
from multidiff.core.codecs.generic import SEGMENT_TABLE
from multidiff.core.codecs.interface import STREAMS_PER_CODEC, Block, Codec
from multidiff.encoding.arrays import Array
from multidiff.encoding.codecs.interface import CodecInput, UnsupportedSegmentsError
from multidiff.encoding.codecs.registry import ENCODERS
from multidiff.encoding.tuning import Tuning
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.coding_selection import encode_streams
from multidiff.encoding.write.columns import encode_table
from multidiff.encoding.write.stream_coding import join_streams
from multidiff.runtime.errors import Malformed, MultidiffError
from multidiff.runtime.limits import STREAM_BYTES_PER_BYTE, STREAM_SLACK


class ParentState(NamedTuple):
    """The decoded streams and encoder states of a block, which are needed to encode its children."""

    restored: RestoredBlock
    encoder_states: dict[int, Any]


def encode_block(
    data: Array,
    segments: Array,
    notes: Sequence[object],
    parent: ParentState | None,
    tuning: Tuning,
    is_host: bool = False,
) -> tuple[bytes, ParentState]:
    """Encode the padded `data`. Segments that their codec cannot reproduce are reassigned to `Codec.BYTES` in place.

    `is_host` states that the block holds part of a host file, which no program waits for at run time.
    """
    size = int(segments["size"].sum())
    if is_host and tuning.host_search:
        tuning = tuning._replace(search=tuning.host_search)
    while True:
        try:
            streams, states = _run_codecs(data, segments, notes, parent, tuning)
        except UnsupportedSegmentsError as declined:
            segments["codec"][declined.segment_indexes] = Codec.BYTES
            continue
        parent_streams = {key: parent.restored.get_stream(key) if parent else b"" for key in streams}
        stored = join_streams(encode_streams(streams, parent_streams, size, tuning, is_host))
        try:
            restored = RestoredBlock(stored, size, parent.restored if parent else None)
            rebuilt = restored.rebuild()
            if np.array_equal(rebuilt, data[:size]):
                return stored, ParentState(restored, states)
            is_suspect = np.logical_or.reduceat(rebuilt != data[:size], segments["start"])
        except Malformed:
            is_suspect = np.ones(len(segments), bool)
        demote_segments(segments, is_suspect)


def _run_codecs(
    data: Array, segments: Array, notes: Sequence[object], parent: ParentState | None, tuning: Tuning
) -> tuple[dict[int, bytes], dict[int, Any]]:
    block, states = Block(data=data, segments=segments), {}
    streams = {SEGMENT_TABLE: encode_table(segments, segment_table.COLUMNS, ["image"])}
    for codec in np.unique(segments["codec"]).tolist():
        job = CodecInput(block, codec, parent.encoder_states.get(codec) if parent else None, tuning, notes)
        rewrite = ENCODERS[codec].encode(job)
        streams |= {
            codec * STREAMS_PER_CODEC + stream_index: stream
            for stream_index, stream in enumerate(rewrite.streams)
            if stream
        }
        states[codec] = rewrite.state
        if codec != Codec.BYTES and sum(map(len, streams.values())) > STREAM_BYTES_PER_BYTE * len(data) + STREAM_SLACK:
            raise UnsupportedSegmentsError(job.segment_indexes)
    return streams, states


def demote_segments(segments: Array, is_suspect: Array) -> None:
    """Move segments that did not round-trip to the generic codec. This is a last resort, and an error in tests."""
    is_rewritten = segments["codec"] != Codec.BYTES
    if not is_rewritten.any():
        size = int(segments["size"].sum())
        raise MultidiffError(f"a block of {size} bytes did not decode to its input; this machine's RAM may be faulty")
    is_demoted = is_suspect if (is_suspect & is_rewritten).any() else is_rewritten
    size = int(segments["size"][is_demoted].sum())
    logging.getLogger("multidiff").info("a codec failed round-trip verification; %d bytes use the generic codec", size)
    segments["codec"][is_demoted] = Codec.BYTES
