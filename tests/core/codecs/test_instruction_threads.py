"""Checks that the pipeline and the assembler give the same result, or the same error, on any number of threads."""

import random
import struct

import numpy as np
import pytest

import multidiff
from multidiff.core.codecs.instructions.assembler import CHUNK_RECORD_COUNT
from multidiff.core.codecs.instructions.decoder import SCRIPT
from multidiff.core.codecs.instructions.pipeline import CHUNK_STEP_COUNT, MIN_THREADED_SIZE
from multidiff.core.codecs.interface import STREAMS_PER_CODEC, Codec
from multidiff.encoding.segments import Kind, Segment
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.columns import encode_varint
from multidiff.encoding.write.stream_coding import CodedStream, Coding, join_streams
from multidiff.runtime.errors import Malformed
from tests.builders import ROOT, SAMPLE
from tests.core.codecs.plain.conventions import Stream
from tests.core.codecs.test_every_codec import encode_and_check
from tests.core.codecs.test_instructions import read_largest_code_segment

SCRIPT_KEY = Codec.INSTRUCTIONS * STREAMS_PER_CODEC + SCRIPT
THREAD_COUNTS = (1, 2, 3, 8)


@pytest.fixture(scope="module")
def large_block():
    """Return the bytes and streams of a block with segments of SASS, data and x86 code that span several chunks."""
    rng, sass = np.random.default_rng(0), read_largest_code_segment(SAMPLE / "nvidia/kernels-sm_86.cubin")
    instructions = np.resize(np.frombuffer(sass, np.uint8), (3 * CHUNK_RECORD_COUNT, 16))
    instructions[rng.integers(0, len(instructions), 4 * CHUNK_STEP_COUNT), 2] ^= 4
    x86 = read_largest_code_segment(SAMPLE / "cpu/x86-64-v3/libkernels.so")
    x86 *= 16 * CHUNK_RECORD_COUNT // len(x86)
    data, segments = b"", []
    for contents, kind in ((instructions.tobytes(), Kind.SASS), (b"data" * 3, Kind.DATA), (x86, Kind.X86_64)):
        segments.append(Segment(len(data), len(contents), kind))
        data += contents
    _, codecs, state = encode_and_check(data, segments)
    assert codecs == [Codec.INSTRUCTIONS, Codec.BYTES, Codec.INSTRUCTIONS]
    streams = {key: state.restored.get_stream(key) for key in range(len(state.restored.streams))}
    assert len(streams[SCRIPT_KEY]) > MIN_THREADED_SIZE and len(state.restored.code.records) > 4 * CHUNK_RECORD_COUNT
    return data, {key: stream for key, stream in streams.items() if stream}


def decode_block(streams, size, thread_count):
    """Return the block's bytes, or the message of its error."""
    stored = join_streams({key: CodedStream(Coding.RAW, stream) for key, stream in streams.items()})
    try:
        return RestoredBlock(stored, size, None, thread_count).rebuild(thread_count).tobytes()
    except Malformed as error:
        return str(error)


@pytest.mark.parametrize("thread_count", THREAD_COUNTS)
def test_block_decodes_on_any_number_of_threads(large_block, thread_count):
    data, streams = large_block
    assert decode_block(streams, len(data), thread_count) == data


@pytest.mark.parametrize("damaged_passes", [(0,), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("damage", ["flip", "truncate", "extend"])
def test_damaged_pass_gives_the_same_error_on_any_number_of_threads(large_block, damaged_passes, damage):
    data, streams = large_block
    script, rng = Stream(streams[SCRIPT_KEY]), random.Random(0)
    record_count = script.varint()
    passes = [bytearray(script.take(script.varint())) for _ in range(2)] + [bytearray(script.data[script.position :])]
    for words in (passes[pass_index] for pass_index in damaged_passes):
        if damage == "flip":
            words[rng.randrange(len(words) // 2)] ^= 0x10
        else:
            words[-4:] = b"" if damage == "truncate" else words[-4:] * 2
    sized_passes = b"".join(encode_varint(len(words)) + words for words in passes[:2])
    streams = streams | {SCRIPT_KEY: encode_varint(record_count) + sized_passes + passes[2]}
    (result,) = {decode_block(streams, len(data), thread_count) for thread_count in THREAD_COUNTS}
    assert isinstance(result, str)


@pytest.mark.parametrize(
    ("directory", "effort", "expected_version"),
    [("amdgpu", "fast", 3), ("amdgpu", "default", 3), ("cpu", "best", 2), ("bitcode", "default", 2)],
)
def test_only_archives_with_a_three_pass_script_have_version_3(tmp_path, directory, effort, expected_version):
    multidiff.encode(sorted((SAMPLE / directory).iterdir())[0], tmp_path / "a.mdiff", effort=effort)
    assert struct.unpack_from("<I", (tmp_path / "a.mdiff").read_bytes(), 8) == (expected_version,)


def test_update_of_a_format_2_base_uses_its_records(tmp_path):
    base, name = ROOT / "tests/golden/machine-code.mdiff", "nvidia/kernels-sm_90.cubin"
    changed, code = bytearray((SAMPLE / name).read_bytes()), read_largest_code_segment(SAMPLE / name)
    changed[changed.index(code) + 16 * 100 + 2] ^= 1
    (tmp_path / "nvidia").mkdir()
    (tmp_path / name).write_bytes(changed)
    update = multidiff.encode(tmp_path / "nvidia", tmp_path / "update.mdiff", base=base)
    assert update.archive_size < multidiff.encode(tmp_path / "nvidia", tmp_path / "whole.mdiff").archive_size / 4
    with multidiff.open(update.path, base=base) as archive:
        assert archive.read(name) == changed
