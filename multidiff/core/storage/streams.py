"""Decodes a stored block into its streams, each of which has one of several codings."""

from enum import IntEnum

from multidiff.core.codecs.interface import STREAMS_PER_CODEC
from multidiff.core.language import Bytes, Ref, Span, Struct, helper, kernel
from multidiff.core.language.primitives import attempt, fail, local
from multidiff.core.storage.byte_script import apply_script
from multidiff.core.storage.frames import decode_frame
from multidiff.core.storage.lz.decoder import decode_lz
from multidiff.core.storage.mixed.decoder import decode_mixed
from multidiff.core.storage.tables import merge_tables
from multidiff.core.support.arena import (
    Arena,
    allocate_padded,
    allocate_span,
    copy_with_padding,
    release_arena,
    reset_arena,
)
from multidiff.core.support.cursor import Cursor, require_end, take_bytes, take_varint
from multidiff.core.support.failures import require
from multidiff.runtime.codec_table import CODECS

STREAM_KEY_COUNT = len(CODECS) * STREAMS_PER_CODEC


class Coding(IntEnum):
    RAW = 0
    ZSTD = 1
    PREFIXED = 2
    """A zstd frame with the parent's stream as its raw-content dictionary."""
    SCRIPT = 3
    """A byte-level edit script against the parent's stream."""
    LZ = 4
    MIXED = 5
    TABLES = 6
    """Tables in column-major order, and the bytes between them, each stored with one of the codings above."""


INLINE_CODING_COUNT = 4
"""Codings below this share a varint with the key. Any other is escaped by an empty RAW stream before its own varint."""


class _DecoderArenas(Struct):
    scratch: Ref[Arena]
    models: Arena
    """The arena for LZ and mixing models. It is reused between streams, because a model takes megabytes."""


@helper
def _read_length_prefixed(cursor: Cursor) -> Bytes:
    return take_bytes(cursor, take_varint(cursor))


@helper
def _decode_script_part(script: Cursor, max_size: int, scratch: Arena) -> Bytes:
    frame = _read_length_prefixed(script)
    return decode_frame(frame, frame[:0], max_size, scratch, scratch) if frame else frame


@helper
def _decode_script(script: Cursor, parent: Bytes, max_size: int, result_arena: Arena, scratch: Arena) -> Bytes:
    commands = _decode_script_part(script, max_size, scratch)
    literals = _decode_script_part(script, max_size - len(commands), scratch)
    corrections = _decode_script_part(script, max_size - len(commands) - len(literals), scratch)
    require_end(script)
    stream = allocate_padded(result_arena, len(literals) + len(corrections))
    apply_script(commands, literals, corrections, parent, stream)
    return stream


@helper
def _decode_stream(
    coding: int, stored: Bytes, parent: Bytes, max_size: int, result_arena: Arena, arenas: _DecoderArenas
) -> Bytes:
    if coding == Coding.RAW:
        return copy_with_padding(result_arena, stored)
    if coding in (Coding.ZSTD, Coding.PREFIXED):
        return decode_frame(
            stored, parent if coding == Coding.PREFIXED else parent[:0], max_size, result_arena, arenas.scratch
        )
    cursor = local(Cursor)
    cursor.rest = stored
    if coding == Coding.SCRIPT:
        return _decode_script(cursor, parent, max_size, result_arena, arenas.scratch)
    require(coding in (Coding.LZ, Coding.MIXED), "unknown stream coding {}", coding)
    size = take_varint(cursor)
    require(0 < size <= max_size, "stream size {} is outside 1 to {}", size, max_size)
    stream = allocate_padded(result_arena, size)
    if coding == Coding.LZ:
        decode_lz(cursor.rest, parent, stream, arenas.models)
    else:
        decode_mixed(cursor.rest, parent, stream, arenas.models)
    reset_arena(arenas.models)
    return stream


@helper
def _decode_tables(stored: Bytes, parent: Bytes, max_size: int, result_arena: Arena, arenas: _DecoderArenas) -> Bytes:
    cursor = local(Cursor)
    cursor.rest = stored
    layout = _read_length_prefixed(cursor)
    other_bytes = _decode_stream(
        take_varint(cursor), _read_length_prefixed(cursor), parent, max_size, arenas.scratch, arenas
    )
    columns = _decode_stream(
        take_varint(cursor),
        _read_length_prefixed(cursor),
        parent[:0],
        max_size - len(other_bytes),
        arenas.scratch,
        arenas,
    )
    require_end(cursor)
    stream = allocate_padded(result_arena, len(other_bytes) + len(columns))
    merge_tables(layout, other_bytes, columns, stream)
    return stream


@helper
def _decode_all_streams(
    cursor: Cursor,
    parent: Span[Bytes],
    streams: Span[Bytes],
    max_size: int,
    result_arena: Arena,
    arenas: _DecoderArenas,
) -> None:
    key = -1
    while cursor.rest:
        key_gap, coding = divmod(take_varint(cursor), INLINE_CODING_COUNT)
        key += key_gap + 1
        require(key < STREAM_KEY_COUNT, "stream key {} exceeds limit {}", key, STREAM_KEY_COUNT)
        stored, parent_stream = _read_length_prefixed(cursor), parent[key] if parent else streams[key]
        if coding == Coding.RAW and not stored:
            coding, stored = take_varint(cursor), _read_length_prefixed(cursor)
        if coding == Coding.TABLES:
            streams[key] = _decode_tables(stored, parent_stream, max_size, result_arena, arenas)
        else:
            streams[key] = _decode_stream(coding, stored, parent_stream, max_size, result_arena, arenas)
        max_size -= len(streams[key])


@kernel
def decode_streams(
    stored: Bytes, parent: Span[Bytes], max_size: int, result_arena: Arena, scratch: Arena
) -> Span[Bytes]:
    """Return all streams, padded and allocated in `result_arena`. `parent` has a stream for every key, or is empty."""
    streams: Span[Bytes] = allocate_span(result_arena, Bytes, STREAM_KEY_COUNT)
    empty = allocate_padded(result_arena, 0)
    for key in range(STREAM_KEY_COUNT):
        streams[key] = empty
    cursor, arenas = local(Cursor), local(_DecoderArenas)
    cursor.rest, arenas.scratch = stored, scratch
    failure = attempt(_decode_all_streams, cursor, parent, streams, max_size, result_arena, arenas)
    release_arena(arenas.models)
    fail(failure)
    return streams
