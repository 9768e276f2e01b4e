"""Encodes the context-mixing stream coding."""

from multidiff.core.codecs.mixing.arithmetic import BitCoder, finish_bit_coder, start_bit_coder
from multidiff.core.language import U8, Bytes, vectorised
from multidiff.core.language.primitives import local
from multidiff.core.storage.mixed.model import code_stream
from multidiff.core.support.arena import Arena, allocate_span

IS_ENCODING = True


@vectorised
def encode_mixed(stream: Bytes, parent: Bytes, scratch: Arena) -> Bytes:
    """Return the coded `stream`, or an empty span if coding would not make it smaller."""
    coder = local(BitCoder)
    start_bit_coder(coder, allocate_span(scratch, U8, len(stream)))
    code_stream(coder, parent, stream, scratch)
    size = finish_bit_coder(coder)
    return coder.data[: size if size < len(stream) else 0]
