"""The cubin codec's decoder."""

from multidiff.core.codecs.cubin.sections import code_cubin
from multidiff.core.codecs.cubin.state import RUNS, create_serializer
from multidiff.core.codecs.interface import Block, Codec
from multidiff.core.codecs.serializing.object_file import find_next_object_file
from multidiff.core.codecs.stream_set import finish_reading, read_varint, start_reading
from multidiff.core.language import Bytes, Span, kernel
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import require


@kernel
def rebuild_segments(block: Block, streams: Span[Bytes], scratch: Arena) -> None:
    serializer = create_serializer(block, scratch)
    start_reading(serializer, streams)
    serializer.run_length = read_varint(serializer, RUNS)
    first, end = find_next_object_file(block, Codec.CUBIN, 0)
    while first < end:
        code_cubin(serializer, block, block.segments[first:end])
        first, end = find_next_object_file(block, Codec.CUBIN, end)
    require(not serializer.run_length, "cubin: run has {} unused entries", serializer.run_length)
    finish_reading(serializer)
