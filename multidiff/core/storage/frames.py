"""Decodes the archive's zstd frames, which omit the magic number, declare their size, and may use a prefix."""

from multidiff.core.language import Bytes, helper
from multidiff.core.support.arena import Arena, allocate_padded
from multidiff.core.support.failures import require
from multidiff.core.zstd.reader import decompress_frame, read_content_size


@helper
def decode_frame(frame: Bytes, prefix: Bytes, max_size: int, result_arena: Arena, scratch: Arena) -> Bytes:
    size = read_content_size(frame)
    require(0 < size <= max_size, "zstd frame size {} is outside 1 to {}", size, max_size)
    content = allocate_padded(result_arena, size)
    consumed = decompress_frame(frame, prefix, content, scratch)
    require(consumed == len(frame), "{} bytes are left over after a zstd frame", len(frame) - consumed)
    return content
