"""Decodes the context-mixing stream coding."""

from multidiff.core.codecs.mixing.arithmetic import BitCoder, finish_bit_coder, start_bit_coder
from multidiff.core.language import Bytes, vectorised
from multidiff.core.language.primitives import local
from multidiff.core.storage.mixed.model import code_stream
from multidiff.core.support.arena import Arena


@vectorised
def decode_mixed(stored: Bytes, parent: Bytes, stream: Bytes, scratch: Arena) -> None:
    """Decode `stored` into `stream`, whose length must be the decoded size."""
    coder = local(BitCoder)
    start_bit_coder(coder, stored)
    code_stream(coder, parent, stream, scratch)
    finish_bit_coder(coder)
