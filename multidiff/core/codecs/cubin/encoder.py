"""The cubin codec's encoder."""

from multidiff.core.codecs.cubin import state
from multidiff.core.codecs.cubin.sections import code_cubin
from multidiff.core.codecs.cubin.state import RUNS, CubinSerializer
from multidiff.core.codecs.interface import Block
from multidiff.core.codecs.stream_set import write_varint
from multidiff.core.language import kernel
from multidiff.core.support.arena import Arena

IS_ENCODING = True


@kernel
def create_encoder(block: Block, scratch: Arena) -> CubinSerializer:
    return state.create_serializer(block, scratch)


@kernel
def encode_object_file(serializer: CubinSerializer, block: Block, first: int, end: int) -> None:
    code_cubin(serializer, block, block.segments[first:end])


@kernel
def finish_encoding(serializer: CubinSerializer) -> None:
    write_varint(serializer, RUNS, serializer.run_length)
