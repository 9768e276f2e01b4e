"""Tests the stream codings that format 2 added: LZ, MIXED and TABLES."""

import lzma
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multidiff.core.codecs.generic import DATA, SEGMENT_TABLE
from multidiff.core.codecs.interface import STREAMS_PER_CODEC, Codec
from multidiff.core.codecs.segment_table import COLUMNS
from multidiff.core.storage.streams import Coding
from multidiff.core.storage.tables import Arrangement
from multidiff.encoding.codecs.interface import SEGMENT_ROW
from multidiff.encoding.tuning import ARCHIVE_TUNINGS
from multidiff.encoding.write import table_detection
from multidiff.encoding.write.block_decoder import RestoredBlock
from multidiff.encoding.write.coding_selection import encode_streams
from multidiff.encoding.write.columns import encode_table, encode_varint
from multidiff.encoding.write.stream_coding import CodedStream, encode_as_tables, encode_with_model, join_streams
from multidiff.runtime.errors import Malformed
from scripts.fuzzing.mutation import mutate_bytes
from tests import reference_decoders
from tests.builders import FIXTURES, SAMPLE

for_each_modelled_coding = pytest.mark.parametrize("coding", [Coding.LZ, Coding.MIXED], ids=lambda coding: coding.name)
TEXT = (SAMPLE / "nvidia/kernels-compute_80.ptx").read_bytes()
PHRASES = st.lists(st.binary(min_size=1, max_size=40), min_size=1, max_size=6)
REPETITIVE = PHRASES.flatmap(lambda phrases: st.lists(st.sampled_from(phrases), max_size=80)).map(b"".join)


def make_raw_stream(data):
    return CodedStream(Coding.RAW, data)


def build_block(coded, size, parent=None):
    segments = np.zeros(1, SEGMENT_ROW)
    segments["size"] = size
    streams = {SEGMENT_TABLE: make_raw_stream(encode_table(segments, COLUMNS, ())), DATA: coded}
    return RestoredBlock(join_streams(streams), size, parent)


def decode_stream(coded, size, parent=b""):
    return (
        build_block(coded, size, build_block(make_raw_stream(parent), len(parent)) if parent else None)
        .rebuild()
        .tobytes()
    )


@for_each_modelled_coding
@given(REPETITIVE, REPETITIVE, st.integers(1, 5000))
def test_round_trip(coding, parent, new_bytes, run_length):
    stream = new_bytes + parent[3:] + bytes(run_length + 20) + new_bytes
    coded = encode_with_model(stream, parent, coding)
    assert coded.coding == coding or len(stream) < 200
    assert decode_stream(coded, len(stream), parent) == stream


@for_each_modelled_coding
def test_match_can_span_parent_and_stream(coding):
    parent = random.Random(0).randbytes(300_000)
    stream = parent[-1000:] * 3 + parent[:1000]
    coded = encode_with_model(stream, parent, coding)
    assert len(coded.stored) < 100
    assert decode_stream(coded, len(stream), parent) == stream


@for_each_modelled_coding
def test_random_bytes_are_stored_raw(coding):
    noise = random.Random(0).randbytes(20_000)
    assert encode_with_model(noise, b"", coding) == make_raw_stream(noise)


@pytest.mark.parametrize(("coding", "max_ratio"), [(Coding.LZ, 1.02), (Coding.MIXED, 0.97)])
@pytest.mark.parametrize(
    "path", [FIXTURES / "other/clang.ptx", FIXTURES / "debug/gcc-dwarf5.so"], ids=lambda path: path.name
)
def test_compressed_size_relative_to_lzma(coding, max_ratio, path):
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 6 | lzma.PRESET_EXTREME}]
    data = path.read_bytes()
    assert len(encode_with_model(data, b"", coding).stored) < max_ratio * len(
        lzma.compress(data, lzma.FORMAT_RAW, filters=filters)
    )


@for_each_modelled_coding
def test_corrupted_stream_is_usually_rejected_and_never_crashes(coding):
    parent, stream, rng = TEXT[:3000], TEXT[2000:6000], random.Random(0)
    stored = encode_with_model(stream, parent, coding).stored
    for corrupted in (stored + b"\0", stored[:-4], encode_varint(1 << 40) + stored[2:]):
        with pytest.raises(Malformed):
            decode_stream(CodedStream(coding, corrupted), len(stream), parent)
    rejected_count = 0
    for _ in range(200):
        try:
            decode_stream(CodedStream(coding, mutate_bytes(stored, rng)), len(stream), parent)
        except Malformed:
            rejected_count += 1
    assert rejected_count > 150


@pytest.mark.parametrize("arrangement", Arrangement)
@given(st.integers(1, 40), st.integers(1, 5), st.binary(max_size=9), st.randoms(use_true_random=True))
def test_each_table_arrangement_round_trips(arrangement, row_size, group_count, padding, rng):
    table = rng.randbytes(8 * group_count * row_size)
    columns = table_detection.transpose_rows(np.frombuffer(table, np.uint8).reshape(-1, row_size), arrangement)
    layout = bytes([len(padding), row_size, group_count, arrangement])
    assert (
        decode_stream(
            encode_as_tables(layout, make_raw_stream(padding * 2), make_raw_stream(columns)),
            len(table) + 2 * len(padding),
        )
        == padding + table + padding
    )


@pytest.mark.parametrize("layout", [(0, 0, 1, 0), (0, 2, 1, 3), (0, 2, 2, 0), (0, 1, 1, 0), (3, 2, 1, 0), (0, 2, 1)])
def test_invalid_table_layout_is_rejected(layout):
    with pytest.raises(Malformed):
        decode_stream(encode_as_tables(bytes(layout), make_raw_stream(b"ab"), make_raw_stream(bytes(16))), 18)


@pytest.mark.parametrize("words_per_row", [3, 25, 64])
def test_table_inside_text_is_detected(words_per_row):
    rng = np.random.default_rng(words_per_row)
    widths = rng.integers(1, 20, words_per_row)
    rows = rng.integers(0, 1 << widths, (400_000 // (4 * words_per_row), words_per_row)) + rng.integers(
        0, 1 << 11, words_per_row
    ) * (1 << 20)
    stream = TEXT[:20_001] + rows.astype("<u4").tobytes() + TEXT[:5000]
    coded = encode_streams({DATA: stream}, {DATA: b""}, len(stream), ARCHIVE_TUNINGS["default"], False)[DATA]
    assert coded.coding == Coding.TABLES
    assert len(coded.stored) < 0.9 * len(lzma.compress(stream, preset=1))
    assert decode_stream(coded, len(stream)) == stream


@pytest.mark.parametrize(("effort", "coding"), [("fast", Coding.ZSTD), ("default", Coding.LZ), ("best", Coding.MIXED)])
def test_effort_level_selects_the_coding_of_generic_streams(effort, coding):
    assert (
        encode_streams({DATA: TEXT}, {DATA: b""}, 2 * len(TEXT), ARCHIVE_TUNINGS[effort], False)[DATA].coding == coding
    )


@pytest.mark.parametrize("codec", [Codec.ELF, Codec.DWARF])
@pytest.mark.parametrize(("is_host", "coding"), [(False, Coding.ZSTD), (True, Coding.LZ)])
def test_codec_streams_use_lz_only_in_host_code(codec, is_host, coding):
    key = codec * STREAMS_PER_CODEC
    assert (
        encode_streams({key: TEXT}, {key: b""}, 2 * len(TEXT), ARCHIVE_TUNINGS["default"], is_host)[key].coding
        == coding
    )


@pytest.mark.parametrize(
    ("coding", "decoder"), [(Coding.LZ, reference_decoders.LzDecoder), (Coding.MIXED, reference_decoders.MixedDecoder)]
)
def test_reference_decoder_matches_the_encoder(coding, decoder):
    parent = TEXT[:2500] + bytes(131_000)
    stream = TEXT[:300] + TEXT[320:4000].replace(b"%r1", b"%r2") + bytes(5000) + TEXT[:99]
    stored = encode_with_model(stream, parent, coding).stored.removeprefix(encode_varint(len(stream)))
    assert decoder(stored).decode(parent, len(stream)) == stream


def test_specification_examples_decode():
    stored = bytes.fromhex("12 06 13 43 10 BB 0F 18")
    assert (
        decode_stream(CodedStream(Coding.LZ, stored), 18)
        == (reference := reference_decoders.LzDecoder(stored[1:])).decode(b"", 18)
        == b"abc" * 6
    )
    assert reference.packets == [(1, 15, 3)]
    parent = b"mov r1, r2; mov r3, r5; ret"
    assert decode_stream(CodedStream(Coding.MIXED, bytes.fromhex("1B FF FC 7D CA")), 27, parent) == parent.replace(
        b"5", b"4"
    )
    columns = bytes.fromhex("05 01 01 01 01 01 01 01 80 00 00 00 00 00 00 00")
    rows = b"".join(bytes([first, 0x80]) for first in range(5, 13))
    assert (
        decode_stream(encode_as_tables(bytes([1, 2, 1, 1]), make_raw_stream(b"<>"), make_raw_stream(columns)), 18)
        == b"<" + rows + b">"
    )
