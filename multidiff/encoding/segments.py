"""Defines segments: byte ranges with one kind of content."""

from typing import NamedTuple

from multidiff.core.codecs.interface import Kind as Kind
from multidiff.runtime.codec_table import CODECS, Codec

HOST_CODE_KINDS = (Kind.X86_64, Kind.AARCH64)
CODE_KINDS = CODECS[Codec.INSTRUCTIONS].kinds


class Segment(NamedTuple):
    """A segment of one blob, as the encoder plans it."""

    start: int
    size: int
    kind: Kind
    image: int = 0
    """The index of the object file within the blob. Only segments of one image refer to each other."""
    address: int = 0
    codec_context: object = None
    """Extra input for the codec's encoder: the context of a piece of split bitcode, or the front end for SASS."""

    @property
    def end(self) -> int:
        return self.start + self.size
