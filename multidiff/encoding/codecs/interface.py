"""The interface of a codec's encoder, which is a function `encode_segments(job: CodecInput) -> CodecOutput`."""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from multidiff.core.codecs.interface import STREAM_COUNTS, Block, BlockSegment
from multidiff.core.codecs.stream_set import StreamSet
from multidiff.core.language import get_dtype
from multidiff.encoding.arrays import Array
from multidiff.encoding.tuning import ARCHIVE_TUNINGS, Tuning

SEGMENT_ROW = get_dtype(BlockSegment)


@dataclass
class CodecInput:
    block: Block
    codec: int
    state: Any
    """The parent block's `CodecOutput.state`, or None."""
    tuning: Tuning = ARCHIVE_TUNINGS["default"]
    codec_contexts: Sequence[object] = ()
    """The `Segment.codec_context` of each segment in the block."""

    @property
    def data(self) -> Array:
        """The block's bytes, followed by `PADDING` bytes."""
        return np.asarray(self.block.data)

    @property
    def segment_indexes(self) -> Array:
        """The indexes of the block's segments that use this codec."""
        return np.flatnonzero(np.asarray(self.block.segments)["codec"] == self.codec)

    @property
    def segments(self) -> Array:
        return np.asarray(self.block.segments)[self.segment_indexes]

    def get_segment_bytes(self, segment: Any) -> Array:
        return self.data[segment["start"] : segment["start"] + segment["size"]]


@dataclass
class CodecOutput:
    streams: Sequence[bytes]
    state: Any = None
    """The state that the encoder of a child block inherits."""


def get_written_streams(stream_set: StreamSet, codec: int) -> list[bytes]:
    addresses, sizes = np.asarray(stream_set.streams)[:, 0].tolist(), np.asarray(stream_set.positions).tolist()
    return [ctypes.string_at(addresses[stream], sizes[stream]) for stream in range(STREAM_COUNTS[codec])]


class UnsupportedSegmentsError(Exception):
    """Raised when an encoder cannot encode the segments at `segment_indexes`. They fall back to the bytes codec."""

    def __init__(self, segment_indexes: Collection[int]) -> None:
        self.segment_indexes = list(segment_indexes)
