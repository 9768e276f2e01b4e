"""Encodes one stream against the parent's stream, with any of the format's codings."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from multidiff.core.matching.byte_matcher import INDEX_STRIDE, MIN_COPY_LENGTH, match_bytes
from multidiff.core.storage.lz.encoder import encode_lz
from multidiff.core.storage.mixed.encoder import encode_mixed
from multidiff.core.storage.streams import INLINE_CODING_COUNT, Coding
from multidiff.core.support.arena import ScopedArena
from multidiff.core.support.words import MAX_VARINT_SIZE
from multidiff.encoding.write import frames
from multidiff.encoding.write.columns import encode_varint


class CodedStream(NamedTuple):
    coding: Coding
    stored: bytes

    def serialize(self, key_gap: int = 0) -> bytes:
        if self.coding < INLINE_CODING_COUNT:
            return encode_varint(key_gap * INLINE_CODING_COUNT + self.coding) + _prefix_length(self.stored)
        return (
            CodedStream(Coding.RAW, b"").serialize(key_gap) + encode_varint(self.coding) + _prefix_length(self.stored)
        )


class ByteScript(NamedTuple):
    commands: bytes
    literals: bytes
    corrections: bytes


def _prefix_length(data: bytes) -> bytes:
    return encode_varint(len(data)) + data


def join_streams(streams: Mapping[int, CodedStream]) -> bytes:
    """Return the stored block for `streams`, which maps stream keys to coded streams."""
    keys = sorted(streams)
    return b"".join(
        streams[key].serialize(key - previous_key - 1) for previous_key, key in zip([-1, *keys], keys, strict=False)
    )


def build_byte_script(stream: bytes, parent: bytes) -> ByteScript:
    table_bits = max((len(parent) // INDEX_STRIDE).bit_length() + 1, 8)
    commands = np.empty((len(stream) // MIN_COPY_LENGTH + 1) * 3 * MAX_VARINT_SIZE, np.uint8)
    literals, corrections = np.empty(len(stream), np.uint8), np.empty(len(stream), np.uint8)
    table = np.zeros(1 << table_bits, np.int32)
    command_size, literal_size = match_bytes(stream, parent, table, table_bits, commands, literals, corrections)
    copy_size = len(stream) - literal_size
    return ByteScript(
        commands[:command_size].tobytes(), literals[:literal_size].tobytes(), corrections[:copy_size].tobytes()
    )


def encode_as_frame(stream: bytes, parent: bytes, level: int) -> CodedStream:
    return CodedStream(Coding.PREFIXED if parent else Coding.ZSTD, frames.compress(stream, level, parent))


def encode_as_script(script: ByteScript, level: int) -> CodedStream:
    return CodedStream(
        Coding.SCRIPT, b"".join(_prefix_length(part and frames.compress(part, level)) for part in script)
    )


def encode_with_model(stream: bytes, parent: bytes, coding: Coding) -> CodedStream:
    """Encode `stream` with `coding`, which is LZ or MIXED. Fall back to RAW if that does not reduce the size."""
    with ScopedArena() as scratch:
        coded = np.asarray((encode_lz if coding == Coding.LZ else encode_mixed)(stream, parent, scratch)).tobytes()
    return CodedStream(coding, encode_varint(len(stream)) + coded) if coded else CodedStream(Coding.RAW, stream)


def encode_as_tables(layout: bytes, other_bytes: CodedStream, columns: CodedStream) -> CodedStream:
    parts = (encode_varint(part.coding) + _prefix_length(part.stored) for part in (other_bytes, columns))
    return CodedStream(Coding.TABLES, b"".join([_prefix_length(layout), *parts]))
