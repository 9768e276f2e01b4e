"""The archive in a packed file: its blocks, the preferred GPU, and `--repack`."""

import random
import zlib

import pytest

import multidiff
from multidiff.encoding.scan import decompression
from multidiff.encoding.scan.container_search import find_containers
from multidiff.encoding.scan.foreign import ForeignReader
from multidiff.encoding.scan.inputs import InputFile
from multidiff.encoding.tuning import PACKED_FILE_TUNINGS
from multidiff.packing.libraries import archiving
from multidiff.packing.libraries.archiving import archive_containers
from multidiff.packing.libraries.preference import parse_preference
from multidiff.packing.settings import Settings
from multidiff.runtime.errors import SelectionError
from multidiff.runtime.reader import Reader
from multidiff.runtime.schema import NONE
from tests.builders import (
    PTX,
    SAMPLE,
    ZSTD,
    build_compressed_bundle,
    build_fatbin,
    build_fatbin_entry,
    build_hip_bundle,
    pad_bytes,
    read_cubin,
    read_hsaco,
)
from tests.hosts import START, extract_code, select_code

SIZE = 40_000


def create_random_bytes(seed, size=SIZE):
    return random.Random(seed).randbytes(size)


def create_similar_entries(seed, capabilities, size=SIZE):
    """Return entries that have nine tenths of their bytes in common."""
    return [
        build_fatbin_entry(
            sm, create_random_bytes(seed, size - size // 10) + create_random_bytes(f"{seed} {sm}", size // 10)
        )
        for sm in capabilities
    ]


def open_archived_containers(tmp_path, containers, prefer=None):
    path = tmp_path / "code"
    path.write_bytes(b"".join(pad_bytes(container, 4096) for container in containers))
    file = InputFile(path.name, path, path.stat(), None, "")
    with ForeignReader() as foreign:
        moved_containers = [(file, find_containers(file.map(), foreign))]
    archive_containers(
        moved_containers, tmp_path / "archive", Settings("default", 1, None, prefer=parse_preference(prefer))
    )
    return Reader(tmp_path / "archive")


def list_required_blocks(index, entry):
    """Return the blocks that must be decoded to read `entry`."""
    blocks = []
    for piece in index.get_rows("pieces", index.entries.blob[entry]):
        block = index.pieces.block[piece]
        while block != NONE:
            blocks.append(block)
            block = index.blocks.parent[block]
    return blocks


def list_independent_targets(reader):
    """Return the targets that can be read without decoding any other target's code."""
    index, required_targets = reader.index, {}
    for entry, target in enumerate(index.entries.target):
        required_targets.setdefault(target, set()).update(
            index.blocks.target[block] for block in list_required_blocks(index, entry)
        )
    return {
        index.strings[target] for target, needed in required_targets.items() if needed == {target} and target != NONE
    }


@pytest.mark.parametrize(
    ("capabilities", "prefer", "root"),
    [
        ((75, 80, 86, 90, 120), None, "sm_90"),
        ((70, 75, 80, 86), None, "sm_80"),
        ((75, 80, 86, 90, 120), "12.0", "sm_120"),
        ((75, 80, 86, 90, 120), "sm_89", "sm_86"),
        ((75, 80, 86, 90, 120), "gfx90a; 7.5+PTX", "sm_75"),
        ((75, 80, 86, 90, 120), "gfx90a", "sm_90"),
    ],
)
def test_the_preferred_gpu_needs_no_other_code(tmp_path, capabilities, prefer, root):
    with open_archived_containers(tmp_path, [build_fatbin(*create_similar_entries(1, capabilities))], prefer) as reader:
        assert list_independent_targets(reader) == {root}


def test_machine_code_is_preferred_to_ptx_that_would_have_to_be_compiled(tmp_path):
    container = build_fatbin(*create_similar_entries(1, (75, 86)), build_fatbin_entry(86, b".version 8.0\n", PTX))
    with open_archived_containers(tmp_path, [container]) as reader:
        assert "sm_75" not in list_independent_targets(reader)


@pytest.mark.parametrize(("prefer", "root"), [(None, "gfx90a:xnack-"), ("gfx1030", "gfx1030")])
def test_an_amd_gpu_can_be_preferred(tmp_path, prefer, root):
    bundle = build_hip_bundle(
        {gpu: create_random_bytes(1) + create_random_bytes(gpu, 4000) for gpu in ("gfx906", "gfx90a:xnack-", "gfx1030")}
    )
    with open_archived_containers(tmp_path, [bundle], prefer) as reader:
        assert list_independent_targets(reader) == {root}


@pytest.mark.parametrize("prefer", ["", "haswell", "hopperr", "compute_90", "9.0,nonsense"])
def test_only_a_gpu_can_be_preferred(prefer):
    with pytest.raises(SelectionError):
        parse_preference(prefer)


def test_the_command_names_an_invalid_preference(cli, tmp_path):
    (tmp_path / "in").write_bytes(b"text")
    assert "sm90x is not the name of a GPU" in cli("pack", "in", "-o", "out", "--prefer", "sm90x", status=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.fixture
def small_tuning(monkeypatch):
    tuning = PACKED_FILE_TUNINGS["default"]._replace(block_size=1 << 20, lazy_block_size=1 << 18)
    monkeypatch.setitem(PACKED_FILE_TUNINGS, "default", tuning)
    return tuning


def test_reading_one_container_decodes_few_unrelated_ones(tmp_path, small_tuning):
    with open_archived_containers(
        tmp_path, [build_fatbin(*create_similar_entries(seed, (80, 90), 100_000)) for seed in range(12)]
    ) as reader:
        index = reader.index
        for entry in range(len(index.entries)):
            seed, capability = entry // 2, (80, 90)[entry % 2]
            assert reader.read_member(0, entry) == create_random_bytes(seed, 90_000) + create_random_bytes(
                f"{seed} {capability}", 10_000
            )
            blocks = list_required_blocks(index, entry)
            assert (
                len(blocks) <= 2 and max(index.blocks.size[block] for block in blocks) <= small_tuning.lazy_block_size
            )


def test_similar_containers_share_a_block(tmp_path, small_tuning):
    similar_containers = [
        build_fatbin(build_fatbin_entry(90, create_random_bytes(0, 90_000) + create_random_bytes(seed, 10_000)))
        for seed in range(1, 17)
    ]
    with open_archived_containers(tmp_path, similar_containers) as reader:
        assert max(reader.index.blocks.size) > 2 * small_tuning.lazy_block_size


@pytest.mark.parametrize(
    ("shared_size", "unrelated_count", "has_parent"), [(90_000, 24, False), (90_000, 0, True), (270_000, 24, True)]
)
def test_a_preferred_block_keeps_its_parent_only_if_that_saves_much(
    tmp_path, monkeypatch, shared_size, unrelated_count, has_parent
):
    monkeypatch.setitem(PACKED_FILE_TUNINGS, "default", PACKED_FILE_TUNINGS["default"]._replace(block_size=300_000))
    codes = [create_random_bytes(0, shared_size) + create_random_bytes(seed, 300_000 - shared_size) for seed in (1, 2)]
    codes += [create_random_bytes(f"unrelated {seed}", 140_000) for seed in range(unrelated_count)]
    with open_archived_containers(tmp_path, [build_fatbin(build_fatbin_entry(90, code)) for code in codes]) as reader:
        assert sum(len(list_required_blocks(reader.index, entry)) for entry in (0, 1)) == 2 + has_parent


def test_the_loader_checks_the_content_of_each_block(hosts, tmp_path, monkeypatch):
    original = hosts.build(tmp_path / "host", [build_fatbin(build_fatbin_entry(90, read_cubin(90)))] * 20)
    monkeypatch.setattr(archiving, "crc32", lambda content: zlib.crc32(content) ^ 1)
    assert "fails its digest" in multidiff.pack(original, tmp_path / "packed", effort="fast").libraries[0].reason


def test_a_small_container_never_depends_on_a_huge_one(tmp_path, small_tuning):
    huge = create_random_bytes(0, 1_200_000)
    with open_archived_containers(
        tmp_path, [build_fatbin(build_fatbin_entry(90, huge)), build_fatbin(build_fatbin_entry(90, huge[:100_000]))]
    ) as reader:
        assert sum(reader.index.blocks.size[block] for block in list_required_blocks(reader.index, 1)) == 100_000


@pytest.mark.parametrize("kind", ["ld", "lld-pie"])
def test_a_repacked_library_loads_verifies_and_extracts_equivalently(hosts, tmp_path, monkeypatch, kind):
    units = [
        build_fatbin(
            *(
                build_fatbin_entry(sm, read_cubin(sm) + create_random_bytes(sm + unit, 30_000), flags=ZSTD, level=19)
                for sm in (80, 90)
            )
        )
        for unit in (0, 10, 0, 10, 0, 10)
    ] + [build_compressed_bundle(build_hip_bundle({gpu: read_hsaco(gpu) for gpu in ("gfx906", "gfx90a")}), level=19)]
    original = hosts.build(tmp_path / "host", units, kind)
    monkeypatch.setattr(decompression, "find_recipe", lambda *_: pytest.fail("recompression data was searched for"))
    result = multidiff.pack(original, tmp_path / "packed", repack=True)
    assert [(outcome.reason, outcome.closed_size) for outcome in result.libraries] == [(None, 0)]
    assert hosts.get_registered_code(result.path, MULTIDIFF_ARCH="9.0,gfx90a") == select_code("sm_90 gfx90a", units)
    with multidiff.open(result.path) as archive:
        archive.verify()
        (whole,), (thin,) = archive.extract(tmp_path / "whole"), archive.extract(tmp_path / "thin", "8.0,gfx906")
    assert hosts.read_interface(whole.path) == hosts.read_interface(original)
    assert hosts.get_registered_code(whole.path) == [extract_code(unit) for unit in units]
    assert hosts.get_registered_code(thin.path) == select_code("sm_80 gfx906", units)


def test_an_unmovable_container_forces_no_recompression_data(hosts, tmp_path, monkeypatch):
    # Recompressed at a fast level, this code exceeds its section.
    text = (SAMPLE / "nvidia/kernels-compute_80.ptx").read_bytes()
    units = [
        build_fatbin(build_fatbin_entry(80, text + create_random_bytes(n % 2, 60_000), flags=ZSTD, level=19))
        for n in range(12)
    ]
    source = " ".join(f"FATBIN(unit{n})" for n in range(len(units))) + START % "print_container(unit2)"
    original = hosts.build(tmp_path / "host", units, source=source)
    monkeypatch.setattr(decompression, "find_recipe", lambda *_: pytest.fail("recompression data was searched for"))
    result = multidiff.pack(original, tmp_path / "packed", repack=True)
    assert [(outcome.reason, outcome.unmoved_size) for outcome in result.libraries] == [(None, len(units[2]))]
    with multidiff.open(result.path) as archive:
        (whole,) = archive.extract(tmp_path / "whole")
    assert len(find_containers(memoryview(whole.path.read_bytes()), None)) >= len(units)
    for variant in (whole.path, *hosts.iter_edited_copies(whole.path)):
        assert hosts.get_registered_code(variant) == hosts.get_registered_code(original), variant.name
