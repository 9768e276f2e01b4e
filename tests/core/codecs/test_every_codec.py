"""Tests that apply to every codec. A segment kind is covered here as soon as it is in the registry."""

import functools
import random

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from multidiff.core.codecs.dwarf import state as dwarf
from multidiff.core.codecs.interface import CODEC_OF_KIND, STREAMS_PER_CODEC, Codec
from multidiff.encoding.arrays import copy_with_padding
from multidiff.encoding.codecs.interface import SEGMENT_ROW
from multidiff.encoding.codecs.registry import ENCODERS
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.segmenter import find_segments
from multidiff.encoding.segments import Kind, Segment
from multidiff.encoding.tuning import ARCHIVE_TUNINGS
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.block_encoder import encode_block
from multidiff.encoding.write.stream_coding import CodedStream, Coding, join_streams
from multidiff.runtime.codec_table import CODECS, get_codec
from multidiff.runtime.errors import Malformed
from scripts.fuzzing.mutation import mutate_bytes
from tests.builders import FIXTURES, SAMPLE

REAL_FILES = sorted(path for root in (SAMPLE, FIXTURES) for path in root.rglob("*") if path.is_file())


@functools.cache
def get_fixture_segments():
    with ForeignReader() as foreign_reader:
        return {path: find_segments(memoryview(path.read_bytes()), foreign_reader) for path in REAL_FILES}


def encode_and_check(data, input_segments, parent=None, disabled_codec=None):
    """Encode one block and check its round trip. Return the stored size, each segment's final codec, and the parent
    state.
    """
    segments = np.array([(*segment[:5], CODEC_OF_KIND[segment.kind]) for segment in input_segments], SEGMENT_ROW)
    segments["codec"][segments["codec"] == disabled_codec] = Codec.BYTES
    codec_contexts = [segment.codec_context for segment in input_segments]
    stored, parent_state = encode_block(
        copy_with_padding(data), segments, codec_contexts, parent, ARCHIVE_TUNINGS["default"]
    )
    assert parent_state.restored.rebuild().tobytes() == data
    return len(stored), segments["codec"].tolist(), parent_state


@pytest.mark.parametrize("kind", Kind)
@settings(max_examples=15)
@given(st.binary(min_size=1, max_size=2000), st.binary(min_size=1, max_size=200))
def test_random_bytes_round_trip_as_any_kind(kind, first, second):
    _, _, parent = encode_and_check(first, [Segment(0, len(first), kind)])
    encode_and_check(second + first, [Segment(0, len(second), kind), Segment(len(second), len(first), kind)], parent)


@pytest.mark.parametrize("kind", Kind)
@settings(max_examples=10)
@given(st.randoms(use_true_random=True))
def test_file_with_one_mutated_segment_round_trips(kind, rng):
    candidate_paths = [
        path
        for path, input_segments in get_fixture_segments().items()
        if any(segment.kind == kind for segment in input_segments)
    ]
    path = rng.choice(candidate_paths)
    data, input_segments = bytearray(path.read_bytes()), get_fixture_segments()[path]
    segment = rng.choice([segment for segment in input_segments if segment.kind == kind])
    changed = mutate_bytes(data[segment.start : segment.end], rng)
    data[segment.start : segment.end] = changed[: segment.size].ljust(segment.size, b"\0")
    encode_and_check(bytes(data), input_segments, encode_and_check(path.read_bytes(), input_segments)[2])


@pytest.mark.parametrize("path", REAL_FILES, ids=lambda path: path.name)
def test_real_files_never_fall_back(path):
    input_segments = get_fixture_segments()[path]
    assert encode_and_check(path.read_bytes(), input_segments)[1] == [
        CODEC_OF_KIND[segment.kind] for segment in input_segments
    ]


@pytest.mark.parametrize(
    ("codec", "parent", "child", "max_ratio"),
    [
        ("instructions", SAMPLE / "amdgpu/kernels-gfx90a.hsaco", SAMPLE / "amdgpu/kernels-gfx942.hsaco", 0.9),
        ("instructions", SAMPLE / "nvidia/kernels-sm_80.cubin", SAMPLE / "nvidia/kernels-sm_86.cubin", 0.9),
        ("instructions", SAMPLE / "cpu/x86-64-v3/libkernels.so", SAMPLE / "cpu/x86-64-v4/libkernels.so", 0.97),
        ("ptx", FIXTURES / "other/clang.ptx", SAMPLE / "nvidia/kernels-compute_80.ptx", 0.7),
        ("bitcode", SAMPLE / "bitcode/kernels-gfx906.bc", SAMPLE / "bitcode/kernels-gfx1100.bc", 0.75),
        ("bitcode", FIXTURES / "bitcode/clang19-debug.bc", FIXTURES / "bitcode/clang22-debug.bc", 0.5),
        ("elf", SAMPLE / "nvidia/kernels-sm_80.cubin", SAMPLE / "nvidia/kernels-sm_90.cubin", 0.96),
        ("dwarf", FIXTURES / "debug/clang-dwarf4.hsaco", FIXTURES / "debug/clang-dwarf5.hsaco", 0.75),
        ("dwarf", FIXTURES / "debug/gcc-dwarf4.so", FIXTURES / "debug/gcc-dwarf5.so", 0.85),
    ],
)
def test_each_codec_is_smaller_than_bytes_codec(codec, parent, child, max_ratio):
    def measure_child_size(disabled_codec):
        parent_state = encode_and_check(parent.read_bytes(), get_fixture_segments()[parent], None, disabled_codec)[2]
        return encode_and_check(child.read_bytes(), get_fixture_segments()[child], parent_state, disabled_codec)[0]

    assert measure_child_size(None) < max_ratio * measure_child_size(Codec[codec.upper()])


@pytest.fixture
def faulty_ptx_codec(monkeypatch):
    def encode_wrongly(job, encode=ENCODERS[Codec.PTX].encode):
        output = encode(job)
        output.streams[1] = output.streams[1].replace(b"add", b"sub")
        return output

    monkeypatch.setitem(ENCODERS, Codec.PTX, ENCODERS[Codec.PTX]._replace(encode=encode_wrongly))
    path = SAMPLE / "nvidia/kernels-compute_80.ptx"
    return lambda: encode_and_check(path.read_bytes(), get_fixture_segments()[path])[1]


def test_faulty_codec_raises_in_tests(faulty_ptx_codec):
    with pytest.raises(AssertionError, match="rebuilt wrong bytes"):
        faulty_ptx_codec()


def test_faulty_codec_falls_back_to_bytes_codec(faulty_ptx_codec, with_demotion):
    assert faulty_ptx_codec() == [Codec.BYTES]


@pytest.mark.parametrize(
    "path",
    [SAMPLE / "nvidia/kernels-compute_80.ptx", SAMPLE / "bitcode/kernels-gfx906.bc", FIXTURES / "debug/gcc-dwarf5.so"],
    ids=lambda path: path.name,
)
def test_trailing_byte_in_any_stream_is_rejected(path):
    block = encode_and_check(path.read_bytes(), get_fixture_segments()[path])[2].restored
    streams = {key: block.get_stream(key) for key in range(len(block.streams))}

    def rebuild_with_streams(changed):
        stored = join_streams({key: CodedStream(Coding.RAW, data) for key, data in (streams | changed).items() if data})
        return RestoredBlock(stored, block.size, None).rebuild().tobytes()

    assert rebuild_with_streams({}) == path.read_bytes()
    for key in streams:
        with pytest.raises(Malformed):
            rebuild_with_streams({key: streams[key] + b"\0"})


@pytest.mark.parametrize("name", ["clang-dwarf5.hsaco", "gcc-dwarf5.so"])
def test_compiler_generated_dwarf_lists_are_staged(name):
    path = FIXTURES / "debug" / name
    block = encode_and_check(path.read_bytes(), get_fixture_segments()[path])[2].restored
    assert block.get_stream(Codec.DWARF * STREAMS_PER_CODEC + dwarf.FLAGS) == bytes([dwarf.IN_SERIES | dwarf.STAGED])


def test_kind_without_codec_is_rejected(monkeypatch):
    monkeypatch.setitem(CODECS, Codec.PTX, CODECS[Codec.PTX]._replace(kinds=()))
    with pytest.raises(LookupError, match="PTX"):
        get_codec(Kind.PTX)


def test_random_code_section_falls_back_to_bytes_codec():
    noise = random.Random(0).randbytes(200_000)
    size, codecs, _ = encode_and_check(noise, [Segment(0, len(noise), Kind.SASS)])
    assert codecs == [Codec.BYTES]
    assert size < len(noise) + 100


def test_code_without_a_front_end_is_no_worse_than_zstd():
    data = bytearray((FIXTURES / "other/aarch64.o").read_bytes())
    data[18] = 243  # e_machine: RISC-V
    assert encode_and_check(bytes(data), find_segments(memoryview(data), None))[0] < 1.1 * len(
        zstandard.compress(data, 19)
    )


@pytest.mark.parametrize("name", ["pe.dll", "mach-o.o"])
def test_pe_and_mach_o_are_split_by_section(name):
    assert Kind.X86_64 in [segment.kind for segment in get_fixture_segments()[FIXTURES / "other" / name]]
