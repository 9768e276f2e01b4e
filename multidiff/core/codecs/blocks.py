"""Decodes one block in two steps: restoring its streams, and rebuilding its bytes. An ancestor needs only the first."""

from multidiff.core.codecs import generic
from multidiff.core.codecs.bitcode import decoder as bitcode
from multidiff.core.codecs.cubin import decoder as cubin
from multidiff.core.codecs.dwarf import decoder as dwarf
from multidiff.core.codecs.elf import decoder as elf
from multidiff.core.codecs.instructions import decoder as instructions
from multidiff.core.codecs.instructions.assembler import assemble_block
from multidiff.core.codecs.instructions.records import CodeState
from multidiff.core.codecs.interface import STREAM_COUNTS, STREAMS_PER_CODEC, WRITES_FIELDS, Block, BlockSegment, Codec
from multidiff.core.codecs.ptx import decoder as ptx
from multidiff.core.codecs.segment_table import decode_segments
from multidiff.core.language import Bytes, Ref, Span, Struct, helper, kernel
from multidiff.core.language.primitives import fill, local
from multidiff.core.storage.streams import decode_streams
from multidiff.core.support.arena import Arena
from multidiff.core.support.failures import require
from multidiff.runtime.limits import STREAM_BYTES_PER_BYTE, STREAM_SLACK


class RestoredStreams(Struct):
    """The decoded streams from which a block's bytes and its children are decoded. All its memory is in `arena`."""

    arena: Arena
    size: int
    streams: Span[Bytes]
    segments: Span[BlockSegment]
    codecs: int
    """A bit mask of the codecs that have segments."""
    code: Ref[CodeState]


@helper
def _uses_codec(restored: RestoredStreams, codec: int) -> bool:
    return bool((restored.codecs >> codec) & 1)


@helper
def _get_codec_streams(restored: RestoredStreams, codec: int) -> Span[Bytes]:
    return restored.streams[codec * STREAMS_PER_CODEC :][:STREAMS_PER_CODEC]


@helper
def _reject_unused_streams(restored: RestoredStreams) -> None:
    for codec in range(len(STREAM_COUNTS)):
        count = STREAM_COUNTS[codec] if codec == Codec.BYTES or _uses_codec(restored, codec) else 0
        for stream in _get_codec_streams(restored, codec)[count:]:
            require(not stream, "codec {}: unexpected stream of {} bytes", codec, len(stream))


@kernel
def restore_block(
    restored: RestoredStreams,
    stored: Bytes,
    size: int,
    parent: Ref[RestoredStreams],
    scratch: Arena,
    thread_count: int = 1,
) -> None:
    """Decode the streams of `stored` into `restored`, which must be zeroed. `parent` is not modified.

    The caller releases `restored.arena`, also after a failure. `thread_count` includes the calling thread.
    """
    budget, inherited = STREAM_BYTES_PER_BYTE * size + STREAM_SLACK, parent if parent else local(RestoredStreams)
    restored.size = size
    restored.streams = decode_streams(stored, inherited.streams, budget, restored.arena, scratch)
    restored.segments = decode_segments(restored.streams[generic.SEGMENT_TABLE], size, restored.arena, scratch)
    for segment in restored.segments:
        restored.codecs |= 1 << segment.codec
    _reject_unused_streams(restored)
    if _uses_codec(restored, Codec.INSTRUCTIONS):
        streams = _get_codec_streams(restored, Codec.INSTRUCTIONS)
        restored.code = instructions.decode_records(
            streams, inherited.code, size, restored.arena, scratch, thread_count
        )


@kernel
def rebuild_block(restored: RestoredStreams, data: Bytes, scratch: Arena, thread_count: int = 1) -> None:
    """Write the block to `data`, which must hold `restored.size + PADDING` bytes and need not be initialised.

    `restored` is not modified.
    """
    block = local(Block)
    block.data, block.segments = data, restored.segments
    fill(data[restored.size :], 0)
    for segment in block.segments:
        if WRITES_FIELDS[segment.codec]:
            fill(data[segment.start :][: segment.size], 0)
    generic.rebuild_segments(block, _get_codec_streams(restored, Codec.BYTES))
    if _uses_codec(restored, Codec.INSTRUCTIONS):
        assemble_block(block, Codec.INSTRUCTIONS, restored.code, scratch, thread_count)
    if _uses_codec(restored, Codec.PTX):
        ptx.rebuild_segments(block, _get_codec_streams(restored, Codec.PTX), scratch)
    if _uses_codec(restored, Codec.BITCODE):
        bitcode.rebuild_segments(block, _get_codec_streams(restored, Codec.BITCODE), scratch)
    if _uses_codec(restored, Codec.ELF):
        elf.rebuild_segments(block, _get_codec_streams(restored, Codec.ELF), scratch)
    if _uses_codec(restored, Codec.DWARF):
        dwarf.rebuild_segments(block, _get_codec_streams(restored, Codec.DWARF), scratch)
    if _uses_codec(restored, Codec.CUBIN):
        cubin.rebuild_segments(block, _get_codec_streams(restored, Codec.CUBIN), scratch)
