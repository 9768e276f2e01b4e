"""The bytes codec: copies segments unchanged, with similar kinds sharing a stream."""

import numpy as np

from multidiff.core.codecs.interface import Block, Codec, Kind
from multidiff.core.codecs.stream_set import StreamSet, finish_reading, read_bytes, start_reading
from multidiff.core.language import Bytes, Span, helper
from multidiff.core.language.primitives import copy, local

SEGMENT_TABLE, DATA, NOTES, MERCURY, NAMES = range(5)
STREAM_OF_KIND = np.full(len(Kind), DATA, np.uint8)
STREAM_OF_KIND[[Kind.NOTES, Kind.MERCURY]] = NOTES, MERCURY
STREAM_OF_KIND[Kind.SECTION_NAMES : Kind.DEBUG_STR + 1] = NAMES


@helper
def rebuild_segments(block: Block, streams: Span[Bytes]) -> None:
    stream_set = local(StreamSet)
    start_reading(stream_set, streams)
    stream_set.positions[SEGMENT_TABLE] = len(streams[SEGMENT_TABLE])
    for segment in block.segments:
        if segment.codec == Codec.BYTES:
            copy(read_bytes(stream_set, STREAM_OF_KIND[segment.kind], segment.size), block.data[segment.start :])
    finish_reading(stream_set)
