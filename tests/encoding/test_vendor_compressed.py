"""Tests that vendor-compressed code is decompressed by default, and that its files still round-trip exactly."""

import random
import threading

import pytest
import zstandard

import multidiff
from multidiff.encoding.scan import recipes
from multidiff.runtime import thinning
from multidiff.runtime.containers import compression
from multidiff.runtime.containers.model import Compression, Predictor
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE
from tests import builders
from tests.builders import FIXTURES, ROOT, ZSTD, build_fatbin, build_fatbin_entry, parse_fatbin, read_cubin, read_hsaco
from tests.forging import disassemble_archive
from tests.golden.recipes import run_bundler
from tests.vendors import CODE

CUBINS = {sm: read_cubin(sm) for sm in (80, 86, 90)}
CODE_OBJECTS = {gpu: read_hsaco(gpu) for gpu in ("gfx906", "gfx90a", "gfx942")}
SLOW_FATBIN = build_fatbin(*(build_fatbin_entry(sm, code, flags=ZSTD, level=19) for sm, code in CUBINS.items()))
PROGBITS, WRITE_AND_ALLOC = 1, 3


def build_pinning_host(container):
    return builders.build_elf([(".ldata", PROGBITS, WRITE_AND_ALLOC, container)])


def read_recipes(source):
    with Reader(source) as reader:
        return [reader.read_blob(blob) for blob in dict.fromkeys(reader.index.entries.recipe) if blob != NONE]


@pytest.fixture
def applied_predictors(monkeypatch):
    """Record the predictor of each recipe that extraction applies."""
    predictors, follow = [], compression.apply_recipe

    def record_call(recipe, content, size):
        predictors.append(recipe[0])
        return follow(recipe, content, size)

    for module in (compression, thinning):
        monkeypatch.setattr(module, "apply_recipe", record_call)
    return predictors


@pytest.mark.parametrize(("name", "predictor"), [("size", Predictor.ZSTD_19), ("speed", Predictor.LZ4_TABLES)])
def test_nvcc_compression_is_predicted(tmp_path, name, predictor):
    source = FIXTURES / "containers" / f"{name}.fatbin"
    summary = multidiff.encode(source, tmp_path / "k.mdiff")
    assert summary.vendor_compressed_size == 0
    assert {(recipe[0], len(recipe) < 40) for recipe in read_recipes(summary.path)} == {(predictor, True)}
    with multidiff.open(summary.path) as archive:
        assert all(member.exact for member in archive.members)
        assert archive.read(source.name) == source.read_bytes()
        assert archive.extract_file(tmp_path / "back").path.read_bytes() == source.read_bytes()


def test_bundler_compression_is_predicted(tool, tmp_path):
    bundle = run_bundler(tool, tmp_path, CODE_OBJECTS)
    (recipe,) = read_recipes(multidiff.encode(bundle, tmp_path / "k.mdiff").path)
    assert "DISTANT" in Predictor(recipe[0]).name and len(recipe) < bundle.stat().st_size / 20
    with multidiff.open(tmp_path / "k.mdiff") as archive:
        assert archive.read("k.hipfb") == bundle.read_bytes()


@pytest.mark.parametrize(
    ("options", "predictor"),
    [
        ({"compression_level": 3}, Predictor.ZSTD_3),
        ({"compression_level": 3, "enable_ldm": True}, Predictor.ZSTD_3_DISTANT),
        ({"compression_level": 5}, Predictor.ZSTD_5),
        ({"compression_level": 6}, Predictor.ZSTD_5),
    ],
)
def test_closest_predictor_is_selected(options, predictor):
    parameters = zstandard.ZstdCompressionParameters(**options, write_content_size=True)
    stored = zstandard.ZstdCompressor(compression_params=parameters).compress(CODE)
    assert recipes.find_recipe(Compression.ZSTD, stored, CODE, True, lambda _: None)[0] == predictor


def test_payload_without_useful_recipe_stays_compressed(tmp_path):
    text = bytes(random.Random(1).choices(b"abc", k=30_000))
    files = {
        "odd.fatbin": build_fatbin(build_fatbin_entry(80, text, flags=ZSTD, level=12)),
        "zlib.hipfb": builders.build_compressed_bundle(builders.build_hip_bundle(CODE_OBJECTS), method="zlib"),
    }
    for name, data in files.items():
        summary = multidiff.encode(builders.write_tree(tmp_path, files) / name, tmp_path / f"{name}.mdiff")
        assert summary.vendor_compressed_size > 0.9 * len(data) and not read_recipes(summary.path)


def test_noncanonical_frame_stays_compressed(encoded):
    # The frame has one literal and no sequences, with the sequence count in two bytes where one is enough.
    data = build_fatbin(build_fatbin_entry(80, b"x", flags=ZSTD, stored=b"\x28\xb5\x2f\xfd\x20\x01\x25\0\0\x08x\x80\0"))
    archive = encoded({"k.fatbin": data})
    assert list(archive._index.entries.opened) == [0]
    assert (archive.read("k.fatbin"), archive.read(arch="sm_80")) == (data, b"x")


def test_fast_effort_skips_slow_predictors(encoded):
    data = build_fatbin(*(build_fatbin_entry(80, CUBINS[80], flags=ZSTD, level=level) for level in (5, 19)))
    archive = encoded({"k.fatbin": data}, effort="fast")
    assert list(archive._index.entries.opened) == [1, 0]
    assert archive.read("k.fatbin") == data


def test_duplicate_frames_are_predicted_once(encoded, monkeypatch):
    started, start = [], recipes.recording.start_recording
    monkeypatch.setattr(
        recipes.recording, "start_recording", lambda *arguments: started.append(arguments[0]) or start(*arguments)
    )
    encoded({"a.fatbin": SLOW_FATBIN, "b.fatbin": SLOW_FATBIN})
    assert started.count(Predictor.ZSTD_19) == len(CUBINS)


def test_only_exact_extraction_runs_level_19(encoded, tmp_path, applied_predictors):
    other_fatbin = build_fatbin(
        build_fatbin_entry(80, CUBINS[86], flags=ZSTD, level=19),
        build_fatbin_entry(75, CUBINS[90], flags=ZSTD, level=5),
    )
    archive = encoded({"k.fatbin": SLOW_FATBIN + other_fatbin})
    archive.extract(tmp_path / "members", members=True)
    thin = archive.extract_file(tmp_path / "thin", arch="7.5,8.0").path.read_bytes()
    repacked = archive.extract_file(tmp_path / "quick", repack=True).path.read_bytes()
    assert applied_predictors == [Predictor.ZSTD_5] * 2
    assert parse_fatbin(thin) == [(80, ZSTD, CUBINS[80])]
    assert repacked != SLOW_FATBIN + other_fatbin and parse_fatbin(repacked) == parse_fatbin(SLOW_FATBIN)
    assert archive.extract_file(tmp_path / "whole").path.read_bytes() == SLOW_FATBIN + other_fatbin
    assert applied_predictors.count(Predictor.ZSTD_19) == 4


def test_extract_command_accepts_repack(cli, tmp_path):
    builders.write_tree(tmp_path, {"k.fatbin": SLOW_FATBIN})
    cli("encode", "k.fatbin")
    repacked = cli("extract", "k.mdiff", "--repack", "-c").stdout
    assert repacked != SLOW_FATBIN and parse_fatbin(repacked) == parse_fatbin(SLOW_FATBIN)


def test_repack_reproduces_pinned_entries_exactly(encoded, tmp_path):
    data = build_pinning_host(SLOW_FATBIN)
    assert encoded({"k.o": data}).extract_file(tmp_path / "quick", repack=True).path.read_bytes() == data


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_pinned_bundle_uses_stronger_level_or_is_not_thinned(encoded, tmp_path, effort, monkeypatch):
    dropped = random.Random(1).randbytes(1000)
    data = build_pinning_host(
        builders.build_compressed_bundle(builders.build_hip_bundle(CODE_OBJECTS | {"gfx1100": dropped}), level=19)
    )
    archive, requested_targets = encoded({"k.o": data}, effort=effort), list(CODE_OBJECTS)
    thin = archive.extract_file(tmp_path / "thin", arch=requested_targets).path.read_bytes()
    assert list(builders.parse_bundle(thin[thin.index(b"CCOB") :]).values())[-3:] == list(CODE_OBJECTS.values())
    monkeypatch.setitem(compression._PREDICTORS, Compression.ZSTD, (Predictor.ZSTD_3, Predictor.ZSTD_3))
    assert archive.extract_file(tmp_path / "whole", arch=requested_targets).path.read_bytes() == data


def test_progress_covers_the_predictors_on_the_calling_thread(tmp_path):
    reports = []

    def record_progress(done, total):
        reports.append((done, total, threading.get_ident()))

    def check_reports():
        done, totals, threads = zip(*reports, strict=True)
        assert sorted(done) == list(done) and set(totals) == {done[-1]} and set(threads) == {threading.get_ident()}
        assert done[-1] > 2 * sum(map(len, CUBINS.values()))
        reports.clear()

    source = builders.write_tree(tmp_path, {"k.fatbin": SLOW_FATBIN}) / "k.fatbin"
    with multidiff.open(
        multidiff.encode(source, tmp_path / "k.mdiff", threads=2, progress=record_progress).path
    ) as archive:
        check_reports()
        archive.extract(tmp_path / "out", threads=2, progress=record_progress)
        check_reports()
        archive.verify(threads=2, progress=record_progress)
        check_reports()


def test_wrong_recipe_fails_file_but_not_its_members(tmp_path):
    source = builders.write_tree(tmp_path, {"k.fatbin": SLOW_FATBIN, "note": b"intact"})
    parts = disassemble_archive(multidiff.encode([source / "k.fatbin", source / "note"], tmp_path / "k.mdiff").path)
    parts.tables["entries"]["recipe"][0] = parts.tables["entries"]["recipe"][1]
    with multidiff.open(parts.assemble()) as archive:
        for action in (archive.verify, lambda: archive.read("k.fatbin"), lambda: archive.extract(tmp_path / "out")):
            with pytest.raises(multidiff.DamagedArchiveError, match=r"lost: k\.fatbin"):
                action()
        assert builders.read_tree(tmp_path / "out") == {"note": b"intact"}
        assert archive.read("k.fatbin", "sm_80") == CUBINS[80]


def test_golden_archives_freeze_every_predictor():
    assert {recipe[0] for recipe in read_recipes(ROOT / "tests/golden/recipes-large.mdiff")} == set(Predictor)
