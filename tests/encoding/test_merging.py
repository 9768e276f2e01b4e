"""Tests that `merge` produces the same archive as encoding all the files at once."""

import itertools
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import multidiff
from multidiff.encoding.merging import name_collisions
from multidiff.encoding.scan import decompression
from tests import builders
from tests.builders import (
    FIXTURES,
    LZ4,
    ROOT,
    SAMPLE,
    ZSTD,
    build_fatbin,
    build_fatbin_entry,
    read_cubin,
    read_hsaco,
    read_tree,
    write_tree,
)
from tests.forging import disassemble_archive

GOLDEN = ROOT / "tests/golden"
SLOW_FATBIN = build_fatbin(
    build_fatbin_entry(80, read_cubin(80), flags=ZSTD, level=19), build_fatbin_entry(86, read_cubin(86))
)
FILES = {
    "gfx90a/k.hsaco": read_hsaco("gfx90a"),
    "gfx942/k.hsaco": read_hsaco("gfx942"),
    "slow.fatbin": SLOW_FATBIN,
    "lz4.fatbin": build_fatbin(build_fatbin_entry(90, read_cubin(90), flags=LZ4)),
    "k.hipfb": builders.build_compressed_bundle(
        builders.build_hip_bundle({"gfx906": read_hsaco("gfx906"), "gfx1030": b"code"}, 8)
    ),
    "zlib.hipfb": builders.build_compressed_bundle(builders.build_hip_bundle({"gfx906": b"code" * 9}, 8), 1, "zlib"),
    "gfx90a/link": "k.hsaco",
    "empty": b"",
} | {path.name: path.read_bytes() for path in FIXTURES.glob("containers/*.o")}


@pytest.fixture
def encode_job(tmp_path):
    """Return a function that encodes files in a directory named `out`, as one build job would."""
    counter = itertools.count()

    def encode_files(files, modes=None, label=None, **options):
        job_index = next(counter)
        (directory := tmp_path / f"job{job_index}" / "out").mkdir(parents=True)
        write_tree(directory, files)
        for name, mode in (modes or {}).items():
            if name not in files:
                (directory / name).mkdir(exist_ok=True)
            (directory / name).chmod(mode)
        return multidiff.encode(
            {label: directory} if label else directory, tmp_path / f"job{job_index}.mdiff", **options
        ).path

    return encode_files


@pytest.fixture
def merge_archives(tmp_path):
    return lambda *archives, **options: multidiff.merge(archives, tmp_path / "all.mdiff", force=True, **options).path


def fail_if_called(*_):
    raise AssertionError("unexpected call to apply or search for a recipe")


@settings(max_examples=10)
@given(st.lists(st.sets(st.sampled_from(sorted(FILES)), max_size=5), min_size=1, max_size=3))
def test_merge_equals_encoding_all_files(encode_job, merge_archives, jobs):
    archives = [encode_job({name: FILES[name] for name in names}) for names in jobs]
    expected = encode_job({name: FILES[name] for names in jobs for name in names})
    assert merge_archives(*archives).read_bytes() == expected.read_bytes()


def test_merging_per_gpu_archives_forms_families(encode_job, merge_archives):
    gpus = ["gfx906", "gfx90a", "gfx1030"]
    path = merge_archives(*(encode_job({f"{gpu}/k.hsaco": read_hsaco(gpu), "README": b"shared"}) for gpu in gpus))
    with multidiff.open(path) as archive:
        assert [archive.read("k.hsaco", gpu) for gpu in gpus] == list(map(read_hsaco, gpus))
        assert sum(member.parent is not None for member in archive.members) == 2


def test_merge_copies_recipes_without_recompressing(encode_job, merge_archives, monkeypatch):
    names = ["slow.fatbin", "lz4.fatbin", "k.hipfb"]
    archives, expected = (
        [encode_job({name: FILES[name]}) for name in names * 2],
        encode_job({name: FILES[name] for name in names}),
    )
    duplicate = encode_job({"slow.fatbin": SLOW_FATBIN}, {".": 0o755, "slow.fatbin": 0o664})
    monkeypatch.setattr(decompression, "find_recipe", fail_if_called)
    monkeypatch.setattr(name_collisions, "apply_recipe", fail_if_called)
    assert merge_archives(*archives, duplicate).read_bytes() == expected.read_bytes()


def test_merge_preserves_labels_modes_and_empty_directories(tmp_path, merge_archives):
    write_tree(tmp_path, {"a/k.so": b"quick", "a/doc": b"1", "b/k.so": b"little", "b/doc": b"2"})
    (tmp_path / "a/void").mkdir(0o500)
    (tmp_path / "b/k.so").chmod(0o400)
    (tmp_path / "a/k.so").chmod(0o751)
    labelled = {"fast": tmp_path / "a", "small": tmp_path / "b"}
    archives = [multidiff.encode({label: path}, tmp_path / f"{label}.mdiff").path for label, path in labelled.items()]
    path = merge_archives(*archives)
    assert path.read_bytes() == multidiff.encode(labelled, tmp_path / "together.mdiff").path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    with multidiff.open(path) as archive:
        assert archive.read("k.so", "small") == b"little"


def test_merge_preserves_exactness_of_each_file(encode_job, merge_archives):
    compressed = {name: FILES[name] for name in ("slow.fatbin", "k.hipfb")}
    repacked = encode_job(compressed, repack=True)
    assert merge_archives(repacked).read_bytes() == repacked.read_bytes()
    with multidiff.open(merge_archives(repacked, encode_job({"lz4.fatbin": FILES["lz4.fatbin"]}))) as archive:
        assert {member.name for member in archive.members if not member.exact} == {"out/slow.fatbin", "out/k.hipfb"}
    assert merge_archives(repacked, exact := encode_job(compressed)).read_bytes() == exact.read_bytes()


def test_equal_files_merge_despite_different_decompression(encode_job, merge_archives):
    still_compressed, decompressed = encode_job({"k": SLOW_FATBIN}, effort="fast"), encode_job({"k": SLOW_FATBIN})
    assert not disassemble_archive(still_compressed).tables["entries"]["opened"].any()
    assert merge_archives(still_compressed, decompressed).read_bytes() == decompressed.read_bytes()
    other = encode_job({"k": SLOW_FATBIN[:-9] + b"different"}, effort="fast")
    with pytest.raises(multidiff.InputError, match="differs"):
        merge_archives(decompressed, other)


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ({"k": b"one"}, {"k": b"two"}, {}, r"out/k: differs between .*job\d\.mdiff and .*job\d\.mdiff"),
        ({"k": b"one"}, {"k": b"longer"}, {}, "differs"),
        ({"k": "here"}, {"k": "there"}, {}, "differs"),
        ({"k": b""}, {"k/inner": b""}, {}, "differs"),
        ({"k": b"one"}, {"k": b"one"}, {"modes": {"k": 0o755}}, "executable in only one"),
        ({"k": b"one"}, {"k": b"one"}, {"label": "fast"}, "different labels"),
        (
            *({"k": build_fatbin(build_fatbin_entry(80, text * 99, flags=ZSTD))} for text in (b"abc", b"abd")),
            {},
            "differs",
        ),
    ],
    ids=["bytes", "size", "links", "types", "modes", "labels", "decompressed code"],
)
def test_name_collision_is_an_error(encode_job, merge_archives, tmp_path, first, second, options, message):
    with pytest.raises(multidiff.InputError, match=message):
        merge_archives(encode_job(first), encode_job(second, **options))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job0", "job0.mdiff", "job1", "job1.mdiff"]


def test_update_supersedes_base_in_any_order(encode_job, merge_archives):
    old, other = encode_job({"changed": b"old", "dropped": b"old", "kept": b"kept"}), encode_job({"other": b"other"})
    update = encode_job(new := {"changed": b"new", "kept": b"kept"}, base=old)
    expected = encode_job(new | {"other": b"other"}).read_bytes()
    assert all(
        merge_archives(*order).read_bytes() == expected for order in itertools.permutations([old, update, other])
    )
    with pytest.raises(multidiff.WrongBaseError, match=r"needs the base job0\.mdiff"):
        merge_archives(update, other)
    with pytest.raises(multidiff.InputError, match="out/changed: differs"):
        merge_archives(old, update, encode_job({"changed": b"rival"}, base=old))


@pytest.mark.parametrize("name", ["containers", "repacked", "plain", "sample"])
def test_format_1_keeps_its_members_and_labels(name, merge_archives, tmp_path):
    def describe_archive(path, directory):
        with multidiff.open(path) as archive:
            archive.extract(tmp_path / directory)
            return read_tree(tmp_path / directory), [
                (member.name, member.target, member.size, member.exact) for member in archive.members
            ]

    assert describe_archive(merge_archives(GOLDEN / f"{name}.mdiff"), "new") == describe_archive(
        GOLDEN / f"{name}.mdiff", "old"
    )


def test_unsafe_format_1_families_do_not_become_labels(merge_archives, extracted):
    with multidiff.open(merge_archives(ROOT / "tests/format1/alternatives.mdiff")) as archive:
        assert {"blur.ptx", "gemm.cubin", "app/libdsp_avx512.so"} <= set(extracted(archive, "haswell sm_90"))


def test_merged_format_1_archive_matches_current_size(merge_archives, tmp_path):
    fresh = multidiff.encode(sorted(SAMPLE.iterdir()), tmp_path / "fresh.mdiff")
    assert merge_archives(GOLDEN / "sample.mdiff").stat().st_size <= 1.02 * fresh.archive_size


def test_overwriting_input_requires_force_and_valid_archives(encode_job, tmp_path):
    first, second = encode_job({"a": b"first"}), encode_job({"b": b"second" * 99})
    with pytest.raises(multidiff.OutputError):
        multidiff.merge([first, second], first)
    parts, before = disassemble_archive(second), first.read_bytes()
    parts.tables["blocks"]["checksum"] += 1
    (tmp_path / "damaged.mdiff").write_bytes(parts.assemble())
    with pytest.raises(multidiff.DamagedArchiveError, match=r"damaged\.mdiff.*lost: out/b"):
        multidiff.merge([first, tmp_path / "damaged.mdiff"], first, force=True)
    assert first.read_bytes() == before
    assert multidiff.merge([first, second], first, force=True).file_count == 2
