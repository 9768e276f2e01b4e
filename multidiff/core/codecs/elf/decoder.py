"""The ELF codec's decoder."""

from multidiff.core.codecs.elf.tables import code_object_file, create_serializer
from multidiff.core.codecs.interface import Block, Codec
from multidiff.core.codecs.serializing.object_file import find_next_object_file
from multidiff.core.codecs.stream_set import finish_reading, start_reading
from multidiff.core.language import Bytes, Span, kernel
from multidiff.core.support.arena import Arena


@kernel
def rebuild_segments(block: Block, streams: Span[Bytes], scratch: Arena) -> None:
    serializer = create_serializer(block, scratch)
    start_reading(serializer, streams)
    first, end = find_next_object_file(block, Codec.ELF, 0)
    while first < end:
        code_object_file(serializer, block, block.segments[first:end])
        first, end = find_next_object_file(block, Codec.ELF, end)
    finish_reading(serializer)
