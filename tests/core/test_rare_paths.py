"""Code paths that real inputs rarely take, and that `scripts/kernel_coverage.py` found no other test to cover."""

import os
import struct

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from multidiff.runtime.containers.compression import apply_recipe
from multidiff.runtime.containers.model import Compression
from tests import builders
from tests.core.test_recipes import ZSTD_PREDICTORS, record_recipe
from tests.core.test_vendor_decompression import decompress_with_guards

_RUN, _COMPRESSED = 1, 2
_MIN_THREE_BYTE_COUNT = 0x7F00


def build_rle_frame(sequence_count):
    """Return a frame with an RLE block, then a block of identical sequences that each produce four bytes."""

    def pack_block_header(size, kind, is_last):
        return (size << 3 | kind << 1 | is_last).to_bytes(3, "little")

    literals = (sequence_count << 4 | 0b1100 | _RUN).to_bytes(3, "little") + b"b"
    if sequence_count >= _MIN_THREE_BYTE_COUNT:
        count = b"\xff" + struct.pack("<H", sequence_count - _MIN_THREE_BYTE_COUNT)
    else:
        count = struct.pack(">H", 0x8000 | sequence_count)
    all_runs, one_literal, last_offset, shortest_match, end_of_bits = 0b01010100, 1, 0, 0, 1
    body = literals + count + bytes([all_runs, one_literal, last_offset, shortest_match, end_of_bits])
    start = zstandard.FRAME_HEADER + struct.pack("<BI", 0xA0, 1000 + 4 * sequence_count)
    return start + pack_block_header(1000, _RUN, False) + b"a" + pack_block_header(len(body), _COMPRESSED, True) + body


@pytest.mark.parametrize("count", [_MIN_THREE_BYTE_COUNT - 1, _MIN_THREE_BYTE_COUNT, _MIN_THREE_BYTE_COUNT + 5])
def test_zstd_runs_and_long_counts_are_read_and_rebuilt(count):
    frame = build_rle_frame(count)
    content = zstandard.decompress(frame)
    assert content == b"a" * 1000 + b"b" * 4 * count
    assert decompress_with_guards(Compression.ZSTD, frame, len(content)) == (content, len(frame))
    for predictor in ZSTD_PREDICTORS:
        assert apply_recipe(record_recipe(predictor, frame, content), content, len(frame)) == frame


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file names that are invalid UTF-8")
@given(
    st.lists(st.text("é€😀a").map(str.encode) | st.sampled_from([b"\xff", b"\xe2\x82", b"\xed\xa0\x80"]), max_size=40)
)
def test_entry_name_is_truncated_at_a_character_boundary(encoded, parts):
    name = b"k" + b"".join(parts)[:240]
    archive = encoded({os.fsdecode(name): builders.build_hip_bundle({"gfx90a": b"code"}, 8)}, effort="fast")
    portable = "".join(
        "_" if "\udc80" <= character <= "\udcff" else character for character in name.decode(errors="surrogateescape")
    )
    stem = portable.encode()[:160].decode(errors="ignore")
    assert [member.name.partition("-0-")[0] for member in archive.members if member.target == "gfx90a"][-1] == stem


def test_code_stored_compressed_is_extracted_decompressed(encoded, tmp_path):
    code = builders.read_cubin(90)
    entry = builders.build_fatbin_entry(90, code, flags=builders.ZSTD, level=19)
    archive = encoded({"k.fatbin": builders.build_fatbin(entry)}, effort="fast")
    assert "cubin" not in archive.members[1].codecs
    (written,) = archive.extract(tmp_path / "out", members=True)
    assert written.path.read_bytes() == code
