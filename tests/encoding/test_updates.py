"""Tests for updates: archives that store only what their base lacks."""

import hashlib
import itertools
import json
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import multidiff
from multidiff.encoding.plan import sketch
from multidiff.encoding.plan.splitting import Piece
from multidiff.encoding.scan import decompression
from multidiff.encoding.updating.base import BasePiece
from multidiff.encoding.updating.predecessors import PredecessorIndex
from multidiff.runtime.limits import MAX_PARENT_DEPTH
from multidiff.runtime.ranges import Range
from tests.builders import (
    FIXTURES,
    ROOT,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    read_cubin,
    read_hsaco,
    read_tree,
    write_tree,
)
from tests.forging import disassemble_archive
from tests.golden.updates.generate import CHAIN, build_releases, flip_bit

NOISE = random.Random(16).randbytes(120_000)


@pytest.fixture
def encode_release(tmp_path):
    """Return a function that encodes files, checks their round trip, and returns the archive's path."""
    counter = itertools.count()

    def encode_files(files, base=None, **options):
        index = next(counter)
        inputs = write_tree(tmp_path / f"input{index}" / "lib", files)
        inputs.mkdir(parents=True, exist_ok=True)
        path = multidiff.encode(inputs, tmp_path / f"r{index}.mdiff", base=base, **options).path
        with multidiff.open(path, base=base) as archive:
            archive.verify()
            archive.extract(tmp_path / f"out{index}")
        assert read_tree(tmp_path / f"out{index}" / "lib") == files
        return path

    return encode_files


def get_stored_size(path):
    with multidiff.open(path) as archive:
        return sum(archive.costs.values())


@pytest.mark.parametrize("length", [2, 3])
def test_golden_updates_extract_correctly(length, tmp_path):
    *bases, update = CHAIN[:length]
    with multidiff.open(update, base=bases[::-1]) as archive:
        archive.verify()
        archive.extract(tmp_path)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in read_tree(tmp_path).items()}
    assert digests == json.loads(update.with_suffix(".json").read_text())


@pytest.mark.parametrize("effort", ["fast", "default", "best"])
def test_every_codec_uses_format_1_base(encode_release, effort):
    files = build_releases()[0]
    assert get_stored_size(encode_release(files, CHAIN[0], effort=effort)) < CHAIN[0].stat().st_size / 8


@pytest.mark.parametrize(("old", "new"), [("default", "default"), ("best", "fast"), ("fast", "best"), ("best", "best")])
def test_small_change_gives_small_update_at_any_effort(encode_release, old, new):
    files = {
        "k.hsaco": read_hsaco("gfx90a"),
        "k.cubin": read_cubin(90),
        "k.ptx": (FIXTURES / "other/clang.ptx").read_bytes(),
    }
    base = encode_release(files, effort=old)
    update = encode_release({name: flip_bit(data) for name, data in files.items()}, base, effort=new)
    assert get_stored_size(update) < get_stored_size(base) / 5


def test_renamed_base_content_is_not_stored(encode_release):
    base = encode_release({"a": NOISE, "b": read_hsaco("gfx90a"), "gone": NOISE[::-1]})
    assert get_stored_size(encode_release({"moved/c": NOISE, "d": read_hsaco("gfx90a"), "link": "d"}, base)) == 0


def test_one_change_to_many_targets_is_stored_once(encode_release):
    variants = {f"k{n}-gfx{gpu}.hsaco": read_hsaco(f"gfx{gpu}") for n, gpu in enumerate(["906", "90a", "942", "1030"])}
    update = encode_release({name: data + NOISE[:30_000] for name, data in variants.items()}, encode_release(variants))
    assert get_stored_size(update) < 50_000


def test_predecessor_is_found_among_overlapping_pieces():
    def build_piece(data):
        sampled = sketch.compute_sketch(data, sketch.compute_threshold(len(data)), False)
        return Piece(SimpleNamespace(target=None), Range(0, len(data)), (), sampled, None)

    parts = [NOISE[start : start + 1000] for start in range(0, 12_000, 1000)]
    contents = [bytes(9).join(chosen) for chosen in itertools.combinations(parts, 4)]
    old = [BasePiece(build_piece(data), None, index) for index, data in enumerate(contents)]
    predecessors = PredecessorIndex(old)
    assert [predecessors.find_predecessor(build_piece(flip_bit(data))).offset for data in contents] == list(
        range(len(contents))
    )


def test_large_file_is_split_like_its_predecessor(encode_release, small_blocks):
    small_blocks(16_000)
    base = encode_release({"large": NOISE})
    assert get_stored_size(encode_release({"large": NOISE[::-1][:5000] + NOISE[:70_000] + NOISE[71_000:]}, base)) < 6500


def test_split_bitcode_is_coded_against_predecessor(encode_release, small_blocks):
    small_blocks(8192)
    old, new = ((FIXTURES / f"bitcode/clang{version}-debug.bc").read_bytes() for version in (14, 16))
    base = encode_release({"k.bc": old})
    assert get_stored_size(encode_release({"k.bc": old.replace(b"amdhsa", b"amdpal")[:-4] + bytes(4)}, base)) < 1000
    assert get_stored_size(encode_release({"k.bc": new}, base)) < get_stored_size(encode_release({"k.bc": new}))


def test_chain_longer_than_max_parent_depth_stays_small(encode_release):
    data, chain = NOISE, [encode_release({"a": NOISE})]
    for step in range(MAX_PARENT_DEPTH + 3):
        data = flip_bit(data, step)
        chain.append(encode_release({"a": data}, chain[::-1]))
        assert get_stored_size(chain[-1]) < 500


def test_recipes_of_the_base_are_not_searched_for_again(encode_release, monkeypatch):
    entries = [
        build_fatbin_entry(capability, read_cubin(capability), flags=ZSTD, level=19) for capability in (80, 86, 90)
    ]
    base, searched, find_recipe = (
        encode_release({"k.fatbin": build_fatbin(*entries[:2])}),
        [],
        decompression.find_recipe,
    )
    monkeypatch.setattr(
        decompression, "find_recipe", lambda *arguments: searched.append(arguments[2]) or find_recipe(*arguments)
    )
    recompressed = build_fatbin_entry(80, read_cubin(80), flags=ZSTD, level=5)
    encode_release({"k.fatbin": build_fatbin(recompressed, *entries[1:])}, base)
    assert sorted(searched) == sorted([read_cubin(80), read_cubin(90)])


@st.composite
def histories(draw):
    slices = st.builds(lambda start, size: NOISE[start : start + size], st.integers(0, 3000), st.integers(0, 9000))
    contents = st.one_of(st.lists(slices, max_size=3).map(b"".join), st.sampled_from([read_hsaco("gfx906"), "a"]))
    return draw(st.lists(st.dictionaries(st.sampled_from(["a", "b", "c/d", "e"]), contents), min_size=2, max_size=4))


@settings(max_examples=15)
@given(histories())
def test_any_history_round_trips_and_merges_to_last_release(encode_release, small_blocks, tmp_path, history):
    small_blocks(4000)
    chain = []
    for files in history:
        chain.append(encode_release(files, chain))
    merged = multidiff.merge(chain[::-1], tmp_path / "merged.mdiff", force=True).path
    assert merged.read_bytes() == encode_release(history[-1]).read_bytes()


def test_a_missing_base_is_named_and_only_listing_works_without_it(encode_release, tmp_path):
    base = encode_release({"a": NOISE})
    update = encode_release({"a": NOISE, "b": b"new"}, base)
    with multidiff.open(base) as old, multidiff.open(update) as archive:
        assert archive.bases == (multidiff.Base(base.name, base.stat().st_size, old.id),) and not old.bases
        assert [(member.name, member.size) for member in archive.members] == [("lib/a", len(NOISE)), ("lib/b", 3)]
        for read in (archive.verify, lambda: archive.read("lib/b"), lambda: archive.extract(tmp_path / "none")):
            with pytest.raises(multidiff.WrongBaseError, match=rf"needs the base r0\.mdiff .*{old.id}") as error:
                read()
            assert error.value.needed == archive.bases
    assert not (tmp_path / "none").exists()
    with multidiff.open(update.read_bytes(), base=base.read_bytes()) as archive:
        assert archive.read("lib/a") == NOISE


def test_open_rejects_wrong_base(encode_release):
    base, other = encode_release({"a": NOISE}), encode_release({"a": flip_bit(NOISE)})
    first = encode_release({"a": NOISE[1:]}, base)
    second = encode_release({"a": NOISE[2:]}, [base, first])
    for update, given_bases, message in (
        (first, other, r"needs r0\.mdiff .*, not .*r1\.mdiff"),
        (second, first, r"needs the base r0\.mdiff"),
        (second, base, r"needs the base r2\.mdiff"),
        (base, other, "is not an update"),
    ):
        with pytest.raises(multidiff.WrongBaseError, match=message):
            multidiff.open(update, base=given_bases)
    for given_bases, message in ((first, r"needs the base r0\.mdiff"), ([base, other], "not one chain")):
        with pytest.raises(multidiff.WrongBaseError, match=message):
            encode_release({"a": b""}, given_bases)


def test_damaged_base_is_reported_and_intact_files_are_extracted(encode_release, tmp_path):
    base = encode_release({"a": NOISE})
    update = encode_release({"a": NOISE, "b": b"new"}, base)
    base.write_bytes(flip_bit(base.read_bytes()))
    with multidiff.open(update, base=base) as archive, pytest.raises(multidiff.DamagedArchiveError) as error:
        archive.extract(tmp_path / "saved")
    assert f"its base {base} is damaged" in str(error.value) and error.value.members == ("lib/a",)
    assert read_tree(tmp_path / "saved") == {"lib/b": b"new"}
    with pytest.raises(multidiff.DamagedArchiveError, match=r"r0\.mdiff: the archive is damaged"):
        encode_release({"a": NOISE}, base)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [("origin", 1, "its base lacks"), ("base", 1, "out of range"), ("stored_size", 1, "block 0 has stored size 1")],
)
def test_invalid_borrowed_block_is_rejected(encode_release, column, value, cause):
    base = encode_release({"a": NOISE})
    parts = disassemble_archive(encode_release({"a": NOISE}, base))
    parts.tables["blocks"][column] = value
    with pytest.raises(multidiff.DamagedArchiveError, match=cause):
        multidiff.open(parts.assemble(), base=base)


def test_a_base_is_never_overwritten(encode_release, tmp_path):
    base = encode_release({"r0.mdiff": NOISE})
    original_bytes, update = base.read_bytes(), encode_release({"r0.mdiff": NOISE[1:]}, base)
    with pytest.raises(multidiff.OutputError, match="is the base"):
        multidiff.encode(tmp_path / "input0", base, base=base, force=True)
    with multidiff.open(update, base=base) as archive, pytest.raises(multidiff.OutputError):
        archive.extract_file(base, force=True)
    (tmp_path / "link").symlink_to(base)
    with multidiff.open(update, base=tmp_path / "link") as archive, pytest.raises(multidiff.OutputError):
        archive.extract_file(tmp_path / "link", force=True)
    with pytest.raises(multidiff.OutputError, match="is a base"):
        multidiff.merge([base, update], base, force=True)
    assert base.read_bytes() == original_bytes


def test_commands_accept_base_option(cli, tmp_path):
    write_tree(tmp_path, {"1/lib/a": NOISE, "2/lib/a": flip_bit(NOISE)})
    cli("encode", "1/lib", "-o", "old.mdiff")
    cli("encode", "2/lib", "--base", "old.mdiff", "-o", "up.mdiff")
    assert b"An update, which needs old.mdiff" in cli("list", "up.mdiff").stdout
    old, update = (json.loads(cli("list", name, "--json").stdout) for name in ("old.mdiff", "up.mdiff"))
    assert update["bases"] == [{"name": "old.mdiff", "size": old["size"], "id": old["id"]}]
    assert "needs the base old.mdiff" in cli("extract", "up.mdiff", status=1).stderr
    assert "not up.mdiff" in cli("list", "up.mdiff", "--base", "up.mdiff", status=1).stderr
    assert "absent.mdiff: No such file" in cli("verify", "up.mdiff", "--base", "absent.mdiff", status=1).stderr
    cli("verify", "up.mdiff", "--base", "old.mdiff")
    cli("merge", "old.mdiff", "up.mdiff", "-o", "new.mdiff")
    assert cli("extract", "new.mdiff", "-c").stdout == flip_bit(NOISE)
    runtime = [sys.executable, "-S", "-m", "runtime", "extract", tmp_path / "up.mdiff", "-c"]
    assert subprocess.check_output([*runtime, "--base", tmp_path / "old.mdiff"], cwd=ROOT / "multidiff") == flip_bit(
        NOISE
    )
