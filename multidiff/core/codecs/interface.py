"""Defines the inputs of a codec.

A codec's decoder is a kernel `rebuild_segments(block, streams, scratch)`, which writes the segments that use that
codec. The streams are padded, and the decoder must consume all of them.
"""

from multidiff.core.language import Bytes, Span, Struct, Words
from multidiff.runtime.codec_table import CODECS, get_codec
from multidiff.runtime.codec_table import Codec as Codec
from multidiff.runtime.codec_table import Kind as Kind

STREAMS_PER_CODEC = 64
"""A block's streams form one span, indexed by `codec * STREAMS_PER_CODEC + stream`. An absent stream is empty."""


CODEC_OF_KIND = bytes(map(get_codec, Kind))
STREAM_COUNTS = bytes(CODECS[codec].stream_count for codec in Codec)
WRITES_FIELDS = bytes(CODECS[codec].uses_serializer for codec in Codec)
"""The columns of the codec table, in a form that kernels can index."""


class BlockSegment(Struct):
    """A range of a block with one kind of content."""

    start: int
    size: int
    kind: int
    image: int
    address: int
    codec: int


class Block(Struct):
    """The state that all codecs of one block share, when encoding and when decoding."""

    data: Bytes
    """The block's bytes and `PADDING` more. When decoding, it holds the output of earlier codecs, and zeros
    elsewhere.
    """
    segments: Span[BlockSegment]
    instruction_starts: Words
    """The ascending offsets of the instructions in `data`, which the instruction codec sets for later codecs."""
