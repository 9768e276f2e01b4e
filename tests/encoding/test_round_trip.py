import random

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import multidiff
from multidiff.encoding import pipeline
from multidiff.runtime.files.publishing import create_staging_directory
from multidiff.runtime.limits import MAX_PARENT_DEPTH
from tests import builders
from tests.builders import FIXTURES, SAMPLE, read_tree
from tests.forging import disassemble_archive
from tests.strategies import draw_mutations

ELF_FILES = [*SAMPLE.glob("amdgpu/*"), *SAMPLE.glob("nvidia/*.cubin"), *SAMPLE.glob("cpu/*/*")]


def assert_round_trip(encoded, contents, **options):
    files = {f"file{index}": data for index, data in enumerate(contents)}
    archive = encoded(files, **options)
    assert {name: archive.read(name) for name in files} == files
    return archive


@given(st.lists(st.binary(max_size=3000), min_size=1, max_size=5), st.sampled_from(["fast", "default", "best"]))
def test_arbitrary_bytes_round_trip(encoded, contents, effort):
    assert_round_trip(encoded, contents, effort=effort)


@given(st.lists(draw_mutations(ELF_FILES), min_size=1, max_size=3))
def test_mutated_elf_files_round_trip(encoded, contents):
    assert_round_trip(encoded, contents)


@given(st.sampled_from(sorted(ELF_FILES)), st.floats(0, 1))
def test_truncated_and_complete_elf_files_round_trip(encoded, path, fraction):
    data = path.read_bytes()
    assert_round_trip(encoded, [data, data[: int(fraction * len(data))]])


@given(st.permutations(range(5)), st.integers(0, 5), st.binary(max_size=300))
def test_moved_and_inserted_sections_add_few_bytes(encoded, order, insert_index, inserted):
    sections = [(f".part{index}", 1, 0, random.Random(index).randbytes(4000)) for index in range(5)]
    moved = [sections[index] for index in order]
    moved.insert(insert_index, (".new", 1, 0, inserted))
    assert assert_round_trip(encoded, [builders.build_elf(sections), builders.build_elf(moved)]).size < 22_000


@pytest.mark.parametrize("contents", [[b""], [b"", b""], [b"x"], [b"", b"one"]])
def test_empty_and_tiny_inputs_round_trip(encoded, contents):
    assert_round_trip(encoded, contents)


def test_leftover_staging_directory_is_not_an_input(tmp_path):
    files = {"code": b"code", ".multidiff-notes/text": b"a user's directory"}
    source = builders.write_tree(tmp_path / "input", files)
    with create_staging_directory(source, source) as staging:
        (staging / "partial").write_bytes(b"unfinished output")
        path = multidiff.encode(source, tmp_path / "k.mdiff").path
    with multidiff.open(path) as archive:
        archive.extract(tmp_path / "out")
    assert read_tree(tmp_path / "out/input") == files


def test_identical_inputs_are_stored_once(encoded):
    noise = random.Random(0).randbytes(50_000)
    assert assert_round_trip(encoded, [noise] * 20).size < 51_000


def test_sample_round_trips_and_is_smaller_than_solid_zstd(sample_archive, tmp_path):
    with multidiff.open(sample_archive) as archive:
        archive.extract(tmp_path)
        files = read_tree(SAMPLE)
        assert read_tree(tmp_path / "sample") == files
        assert archive.size < 0.85 * len(zstandard.compress(b"".join(files[name] for name in sorted(files)), 19))


def test_every_fixture_round_trips(tmp_path):
    with multidiff.open(multidiff.encode(FIXTURES, tmp_path / "all.mdiff").path) as archive:
        archive.extract(tmp_path)
    assert read_tree(tmp_path / "fixtures") == read_tree(FIXTURES)


def test_archive_does_not_depend_on_threads_or_input_order(tmp_path):
    inputs = sorted(SAMPLE.iterdir())
    first = multidiff.encode(inputs, tmp_path / "first", threads=1).path.read_bytes()
    assert multidiff.encode(inputs[::-1], tmp_path / "second", threads=5).path.read_bytes() == first


def generate_variants(size, edit_count):
    """Return four variants, each of which differs from the previous one by `edit_count` edits."""
    rng = random.Random(size)
    variants = [bytearray(rng.randbytes(size))]
    for _ in range(3):
        variants.append(bytearray(variants[-1]))
        for _ in range(edit_count):
            position = rng.randrange(size)
            variants[-1][position : position + rng.randrange(40)] = rng.randbytes(rng.randrange(60))
    return [bytes(variant) for variant in variants]


def encode_labelled(tmp_path, variants):
    builders.write_tree(tmp_path, variants)
    return multidiff.encode({name: tmp_path / name for name in variants}, tmp_path / "out.mdiff", force=True).path


def test_parents_follow_content_not_names(tmp_path):
    first_family, second_family = generate_variants(30_000, 10), generate_variants(31_000, 10)
    with multidiff.open(
        encode_labelled(
            tmp_path, {"a": first_family[0], "b": second_family[0], "c": second_family[1], "d": first_family[1]}
        )
    ) as archive:
        pairs = {frozenset((member.name, member.parent)) for member in archive.members if member.parent}
    assert pairs == {frozenset("ad"), frozenset("bc")}


def test_reading_a_member_decodes_only_its_blocks_and_their_ancestors(tmp_path, small_blocks):
    small_blocks(40_000)
    variants = dict(zip("abcdef", generate_variants(200_000, 50) + generate_variants(30_000, 5), strict=False))
    path = encode_labelled(tmp_path, variants)
    for index, name in enumerate(variants):
        parts, needed = disassemble_archive(path), set()
        parents, pieces = parts.tables["blocks"]["parent"], parts.tables["pieces"]
        for block in pieces["block"][pieces["blob"] == parts.tables["files"]["blob"][index]]:
            chain = [block]
            while parents[chain[-1]] >= 0:
                chain.append(parents[chain[-1]])
            assert len(chain) <= min(3, MAX_PARENT_DEPTH)
            needed.update(chain)
        parts.blocks = [stored if block in needed else bytes(len(stored)) for block, stored in enumerate(parts.blocks)]
        assert multidiff.open(parts.assemble()).read(name) == variants[name]
        assert len(needed) < len(parents)


def test_variant_overhead_is_independent_of_block_count(tmp_path, small_blocks):
    small_blocks(64_000)
    overheads = []
    for size in (60_000, 2_000_000):
        base, variant = generate_variants(size, size // 3000)[:2]
        # An insertion at the start shifts every later byte relative to the base's block boundaries.
        variant = bytes(size // 20) + variant
        with multidiff.open(encode_labelled(tmp_path, {"base": base, "variant": variant})) as archive:
            assert archive.read("variant") == variant
            overheads.append(archive.size / size - 1)
    assert overheads[1] < 1.5 * overheads[0] < 0.06


def test_distant_similar_units_share_a_block(encoded, small_blocks):
    small_blocks(45_000)
    rng = random.Random(3)
    shared = [rng.randbytes(20_000) for _ in range(12)]
    units = [code + rng.randbytes(2000) for _ in range(2) for code in shared]
    library = b"".join(builders.pad_bytes(builders.build_hip_bundle({"gfx90a": unit}), 4096) for unit in units)
    archive = encoded({"library": library})
    assert archive.read("library") == library
    assert archive.size < 12 * 20_000 + 24 * 2000 + 5000


def test_cubin_is_not_split_like_larger_unrelated_blob(encoded, small_blocks):
    small_blocks(8000)
    code = (SAMPLE / "nvidia/kernels-sm_90.cubin").read_bytes()
    archive = encoded({"k.cubin": code, "other.bin": code[: len(code) // 2] + random.Random(1).randbytes(200_000)})
    assert archive.members[0].codecs == encoded({"k.cubin": code}).members[0].codecs
    assert archive.members[0].codecs["cubin"]


def test_progress_completes_only_after_read_back(tmp_path, monkeypatch):
    fractions, fractions_at_read_back = [], []
    verify_archive = pipeline._verify_written_archive

    def record_and_verify(*arguments):
        fractions_at_read_back.append(fractions[-1])
        verify_archive(*arguments)

    monkeypatch.setattr(pipeline, "_verify_written_archive", record_and_verify)
    source = SAMPLE / "nvidia/kernels-compute_80.ptx"
    multidiff.encode(source, tmp_path / "k.mdiff", progress=lambda done, total: fractions.append(done / total))
    assert fractions_at_read_back[0] < fractions[-1] == 1
