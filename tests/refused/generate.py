"""Generates the archives in this directory: `python -m tests.refused.generate`. An existing one is never rewritten.

Each holds the single file `a` and has one defect. A reader must report a `bad-*` archive as damaged, with the cause
given here, and must report that an `unsupported-*` archive needs a newer multidiff.
"""

import tempfile
from pathlib import Path

import numpy as np

import multidiff
from multidiff.core.codecs.interface import STREAMS_PER_CODEC, Codec
from multidiff.core.storage.streams import Coding
from multidiff.encoding.write import frames
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.columns import encode_varint
from multidiff.encoding.write.index_builder import serialize_index
from multidiff.encoding.write.stream_coding import CodedStream, join_streams
from tests.forging import disassemble_archive

DIRECTORY = Path(__file__).parent
CONTENTS = b"The same code, built for many targets. " * 9
SEGMENT_TABLE, DATA = 0, 1


def override_column(table, column, value):
    def forge(parts):
        parts.tables[table][column] = value
        return parts.assemble()

    return forge


def override_stream(key, stored, coding=Coding.RAW):
    def forge(parts):
        segments = RestoredBlock(parts.blocks[0], len(CONTENTS), None).get_stream(SEGMENT_TABLE)
        streams = {SEGMENT_TABLE: CodedStream(Coding.RAW, segments), DATA: CodedStream(Coding.RAW, CONTENTS)}
        parts.replace_block(0, join_streams(streams | {key: CodedStream(coding, stored)}))
        return parts.assemble()

    return forge


def corrupt_both_headers(parts):
    data = bytearray(parts.assemble())
    data[20] ^= 1
    data[-20] ^= 1
    return data


def chain_nine_blocks(parts):
    parts.tables["blocks"] = np.repeat(parts.tables["blocks"], 9)
    return override_column("blocks", "parent", range(-1, 8))(parts)


def build_script_without_parent():
    steps, corrections = (
        frames.compress(encode_varint(0) + encode_varint(len(CONTENTS)) + encode_varint(0), 1),
        frames.compress(CONTENTS, 1),
    )
    return encode_varint(len(steps)) + steps + encode_varint(0) + encode_varint(len(corrections)) + corrections


BAD = {
    "headers": (corrupt_both_headers, "no valid index copy"),
    "version-0": (lambda parts: parts.assemble(version=0), "format version 0 is invalid"),
    "cut-short": (
        lambda parts: parts.assemble()[: 50 + len(parts.serialize_index())],
        r"block 0 at offset \d+ is truncated",
    ),
    "index-leftover": (
        lambda parts: parts.assemble(frames.compress(serialize_index(parts.index) + b"!", 1)),
        "left over",
    ),
    "index-bomb": (
        lambda parts: parts.assemble(frames.compress(bytes(40_000_000), 1)),
        "frame size 40000000 is outside",
    ),
    "name-number": (override_column("files", "name", 1000), "files.name is out of range: 1000"),
    "block-size": (override_column("blocks", "size", 1 << 40), "blocks.size is out of range"),
    "own-parent": (override_column("blocks", "parent", 0), "block 0 has invalid parent 0"),
    "deep-parents": (chain_nine_blocks, "block 5 has more than 4 ancestors"),
    "piece-overrun": (override_column("pieces", "size", 1 << 30), "piece end 1073741824 exceeds block size 351"),
    "link-with-bytes": (override_column("files", "type", 1), "link target of file 0 contradicts type 1"),
    "block-checksum": (override_column("blocks", "checksum", 1), "fails its checksum"),
    "block-digest": (override_stream(DATA, CONTENTS.upper()), "fails its digest"),
    "stream-short": (override_stream(DATA, CONTENTS[:-1]), "stream 1 is truncated: 351 bytes requested"),
    "stream-leftover": (override_stream(DATA, CONTENTS + b"!"), "stream 1 has 1 unused bytes"),
    "stream-of-no-segment": (
        override_stream(Codec.PTX * STREAMS_PER_CODEC, b"!"),
        "codec 2: unexpected stream of 1 bytes",
    ),
    "stream-of-no-codec": (override_stream(31 * STREAMS_PER_CODEC, b"!"), "stream key 1984 exceeds limit"),
    "stream-bomb": (
        override_stream(DATA, frames.compress(bytes(50_000_000), 1), Coding.ZSTD),
        "frame size 50000000 is outside",
    ),
    "frame-leftover": (override_stream(DATA, frames.compress(CONTENTS, 1) + b"!", Coding.ZSTD), "left over"),
    "script-source": (
        override_stream(DATA, build_script_without_parent(), Coding.SCRIPT),
        "copy at offset 0 exceeds parent size 0",
    ),
}
UNSUPPORTED = {
    "version": lambda parts: parts.assemble(version=1000),
    "codec": lambda parts: parts.assemble(features=1 << 20),
    "feature": lambda parts: parts.assemble(features=1 << 31),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "a").write_bytes(CONTENTS)
        valid = multidiff.encode(Path(directory, "a"), Path(directory, "valid.mdiff")).path.read_bytes()
    generators = {f"bad-{name}": forge for name, (forge, _) in BAD.items()}
    for name, forge in (generators | {f"unsupported-{name}": forge for name, forge in UNSUPPORTED.items()}).items():
        if not (DIRECTORY / f"{name}.mdiff").exists():
            (DIRECTORY / f"{name}.mdiff").write_bytes(forge(disassemble_archive(valid)))
