"""The DWARF codec's decoder."""

from multidiff.core.codecs.dwarf.sections import code_object_file, create_serializer
from multidiff.core.codecs.dwarf.state import FLAGS, IN_SERIES, STAGED
from multidiff.core.codecs.interface import Block, Codec
from multidiff.core.codecs.serializing.object_file import find_next_object_file
from multidiff.core.codecs.stream_set import finish_reading, read_varint, start_reading
from multidiff.core.language import Bytes, Span, vectorised
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import require


@vectorised
def rebuild_segments(block: Block, streams: Span[Bytes], scratch: Arena) -> None:
    serializer = create_serializer(block, scratch)
    start_reading(serializer, streams)
    first, end = find_next_object_file(block, Codec.DWARF, 0)
    while first < end:
        serializer.flags = read_varint(serializer, FLAGS) if streams[FLAGS] else 0
        require(0 <= serializer.flags <= IN_SERIES | STAGED, "DWARF: unknown flags {}", serializer.flags)
        code_object_file(serializer, block, block.segments[first:end])
        first, end = find_next_object_file(block, Codec.DWARF, end)
    finish_reading(serializer)
