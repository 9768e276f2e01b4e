"""Recipes reproduce the vendors' compressed bytes, and the predictors keep recipes small."""

import contextlib
import random

import lz4.block
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from multidiff.core.support.arena import ScopedArena
from multidiff.core.vendor import recording
from multidiff.encoding.scan.recipes import find_long_distance_hints
from multidiff.runtime.containers.compression import apply_recipe, compress
from multidiff.runtime.containers.model import Compression, Predictor
from multidiff.runtime.errors import Malformed
from tests.vendors import CODE, draw_content, draw_lz4_block, draw_zstd_frame

LZ4_PREDICTORS = [Predictor.LZ4_CHAINS, Predictor.LZ4_TABLES]
ZSTD_PREDICTORS = [predictor for predictor in Predictor if predictor not in LZ4_PREDICTORS]


def record_recipe(predictor, stored, content):
    with ScopedArena() as arena:
        recorder = recording.start_recording(
            predictor, stored, content, find_long_distance_hints(content, arena), arena
        )
        recording.continue_recording(recorder, len(stored) + 1)
        return bytes(recording.get_recorded_recipe(recorder)[0])


def compress_lz4_block(content, level):
    return lz4.block.compress(content, mode="high_compression", compression=level, store_size=False)


@given(draw_zstd_frame(), st.sampled_from(ZSTD_PREDICTORS), st.binary(max_size=4))
def test_any_frame_round_trips_with_any_predictor(case, predictor, tail):
    content, stored = case[0], case[1] + tail
    assert apply_recipe(record_recipe(predictor, stored, content), content, len(stored)) == stored


@given(draw_lz4_block(), st.sampled_from(LZ4_PREDICTORS))
def test_any_lz4_block_round_trips_with_any_predictor(case, predictor):
    content, stored = case
    assert apply_recipe(record_recipe(predictor, stored, content), content, len(stored)) == stored


@pytest.mark.parametrize("size", [900, 16 << 10, (16 << 10) + 1, 128 << 10, 200_000, len(CODE)])
@pytest.mark.parametrize(
    ("level", "predictor"), [(3, Predictor.ZSTD_3), (5, Predictor.ZSTD_5), (19, Predictor.ZSTD_19)]
)
def test_matching_predictor_gives_a_tiny_recipe(size, level, predictor):
    content = CODE[-size:]
    stored = zstandard.ZstdCompressor(level=level).compress(content)
    assert len(record_recipe(predictor, stored, content)) <= 20 + len(stored) // 200


@given(draw_content())
def test_one_lz4_predictor_needs_no_corrections(content):
    stored = compress_lz4_block(content, 2)
    assert min(len(record_recipe(predictor, stored, content)) for predictor in LZ4_PREDICTORS) == 10


@pytest.mark.parametrize("predictor", Predictor)
def test_damaged_recipe_or_content_is_rejected(predictor):
    content, rng = CODE[:6000], random.Random(1)
    stored = compress_lz4_block(content, 9) if predictor in LZ4_PREDICTORS else zstandard.compress(content, 9)
    recipe = record_recipe(predictor, stored, content)
    for other, size in ((content[1:], len(stored)), (b"?" + content[1:], len(stored)), (content, len(stored) + 1)):
        with pytest.raises(Malformed):
            apply_recipe(recipe, other, size)
    for _ in range(150):
        damaged = bytearray(recipe[: rng.choice([len(recipe), rng.randrange(1, len(recipe))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        with contextlib.suppress(Malformed):
            assert apply_recipe(bytes(damaged), content, len(stored)) == stored


@given(draw_content(), st.booleans())
def test_reference_libraries_decompress_our_output(content, strong):
    frame = compress(Compression.ZSTD, content, strong)
    assert zstandard.frame_content_size(frame) == len(content)
    assert zstandard.ZstdDecompressor().decompressobj().decompress(frame) == content
    block = compress(Compression.LZ4, content, strong)
    assert not content or lz4.block.decompress(block, uncompressed_size=len(content)) == content


@pytest.mark.parametrize(("strong", "level"), [(False, 3), (True, 19)])
def test_compressed_size_is_within_5_percent_of_libzstd(strong, level):
    assert len(compress(Compression.ZSTD, CODE, strong)) < 1.05 * len(zstandard.compress(CODE, level))
