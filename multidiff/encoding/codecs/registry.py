"""Maps each codec to its encoder."""

from collections.abc import Callable
from typing import NamedTuple

from multidiff.core.codecs.interface import Codec
from multidiff.encoding.codecs import generic, instructions, object_files, ptx
from multidiff.encoding.codecs.bitcode import encoder as bitcode
from multidiff.encoding.codecs.interface import CodecInput, CodecOutput


class Encoder(NamedTuple):
    encode: Callable[[CodecInput], CodecOutput]
    is_slow: bool = False
    """Whether the `fast` effort skips this codec."""
    has_advisory_state: bool = False
    """Whether the state only makes a child's streams resemble its parent's. If so, an update can recompute the state by
    encoding a base's block again.
    """


ENCODERS: dict[int, Encoder] = {
    Codec.BYTES: Encoder(generic.encode_segments),
    Codec.INSTRUCTIONS: Encoder(instructions.encode_segments),
    Codec.PTX: Encoder(ptx.encode_segments, has_advisory_state=True),
    Codec.BITCODE: Encoder(bitcode.encode_segments, has_advisory_state=True),
    Codec.ELF: Encoder(object_files.encode_elf),
    Codec.DWARF: Encoder(object_files.encode_dwarf, is_slow=True),
    Codec.CUBIN: Encoder(object_files.encode_cubin),
}
SLOW_CODECS = [codec for codec, encoder in ENCODERS.items() if encoder.is_slow]
